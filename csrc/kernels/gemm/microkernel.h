// The one GEMM microkernel: of direct convolutions, of Winograd's planes and of attention.
#pragma once

#include "kernels/gemm/formats.h"
#include "kernels/io/epilogue.h"

namespace mkldnn_ext::kernels::TIER {

struct Segment {
  int64_t a, b;
};

// Where row i and term k of a lie, and row i of c. With B = block_words, and the lanes rounded up to a width W:
//   listed   a[a_rows[i] + k * a_step]           c[c_rows[i]]   any matrix, window or image
//   columns  a[i + k * a_step]                   c[i * W]
//   blocks   a[i * B + k / B * a_step + k % B]   c[i * W]
// The last two need no pointer for each row, which matters where the sums are short.
enum class Layout { listed, columns, blocks };

// For each row i and lane j:
//   c(i)[j] = start[i * start_pitch + j] + sum over segments s and k < length of
//             a(i, k)[s.a] * b[s.b + k * b_step + j]
// Whole vectors of b, start and c are touched. Elements of a and b are words of the product's format.
struct Gemm {
  const float* a;
  const int64_t* a_rows = nullptr;
  int64_t a_step;
  const float* b;
  int64_t b_step;
  float* c;
  const int64_t* c_rows = nullptr;
  int64_t rows;
  int64_t lanes;  // at most kPanel
  const Segment* segments;
  int64_t segment_count, length;
  Lookahead* ahead;
  Product product = Product::f32;
  const float* start = nullptr;  // a bias has a pitch of 0
  int64_t start_pitch = 0;
  bool streams = false;             // c is written past the caches
  RowConsumer* consumer = nullptr;  // gets the results in place of c
  int group = 0;                    // see narrow_groups.h
  // These are for the other layouts than listed, as the last three are for that one. There `start` is c or null.
  Lookahead* also_ahead = nullptr;
  const float *row_units = nullptr, *lane_units = nullptr;
};

// Sends the results to channels `k` of an epilogue. Whole f32 vectors with nothing fused go there straight from the
// registers.
inline void deliver(Gemm& g, const Epilogue& epilogue, PanelWriter& writer, Range k) {
  if (!epilogue.is_plain() || k.count % kLanes || (g.start && epilogue.bias) || g.group) {
    g.consumer = &writer;
    return;
  }
  g.c = static_cast<float*>(epilogue.to.data) + k.first;
  g.streams = epilogue.streamed && (k.first | k.count) % 16 == 0;
  if (epilogue.bias) g.start = epilogue.bias + k.first;
}

// The rows to take next. The last two steps share what is left, since a short step runs slowly.
constexpr int64_t next_rows(int64_t left, int64_t most) {
  return left >= 2 * most ? most : left > most ? (left + 1) / 2 : left;
}

constexpr int64_t kFetchPeriod = 16;  // steps of the sum between two fetches of what lies ahead

// The lines that each lookahead fetches in one period, or once for each tile if the sums are short.
struct Fetches {
  int in_period = 0, also_in_period = 0, at_start = 0;
};

// Computes Rows x Vectors results in registers.
template <Layout L, Product P, int Rows, int Vectors>
ALWAYS_INLINE void gemm_tile(const Gemm& g, int64_t row, Fetches lines) {
  constexpr bool kListed = L == Layout::listed, kBlocks = L == Layout::blocks;
  constexpr int kRowStride = kBlocks ? block_words(P) : 1, kWidth = Vectors * kLanes;
  const auto for_results = [](auto body) INLINE_LAMBDA {
    UNROLL for (int i = 0; i < Rows; i++) { UNROLL for (int v = 0; v < Vectors; v++) body(i, v); }
  };
  float* const first_c = kListed ? nullptr : g.c + row * kWidth;
  const auto c_of = [&](int i) INLINE_LAMBDA { return kListed ? g.c + g.c_rows[row + i] : first_c + i * kWidth; };
  Vec sum[Rows][Vectors];
  const float* a[Rows];
  UNROLL for (int i = 0; i < Rows; i++) a[i] = g.a + (kListed ? g.a_rows[row + i] : (row + i) * kRowStride);
  for_results([&](int i, int v) INLINE_LAMBDA { sum[i][v] = Vec{}; });
  if (!kListed || (!g.consumer && !g.streams)) {
    for_results([&](int i, int v) INLINE_LAMBDA {
      if ((!kListed * i * kWidth + v * kLanes) % 16 == 0) __builtin_prefetch(c_of(i) + v * kLanes);
    });
  }

  // Listed rows share an offset. The others share a pointer, which saves the indexed loads.
  const auto term_at = [&](int64_t offset) INLINE_LAMBDA {
    if constexpr (kListed) {
      return offset;
    } else {
      return a[0] + offset;
    }
  };
  const auto multiply = [&](auto term, const float* b) INLINE_LAMBDA {
    Vec column[Vectors];
    UNROLL for (int v = 0; v < Vectors; v++) column[v] = load(b + v * kLanes);
    UNROLL for (int i = 0; i < Rows; i++) {
      Vec factor;
      if constexpr (kListed) {
        factor = broadcast(a[i] + term);
      } else {
        factor = broadcast(term + i * kRowStride);
      }
      UNROLL for (int v = 0; v < Vectors; v++) sum[i][v] = Format<P>::multiply_add(sum[i][v], factor, column[v]);
    }
  };
  if (kListed && lines.at_start) g.ahead->fetch(lines.at_start);
  const int64_t a_step = g.a_step, b_step = g.b_step;
  const Segment* const last = g.segments + g.segment_count;
  if (kListed && g.length == 1) {
    for (const Segment* s = g.segments; s != last; s++) multiply(term_at(s->a), g.b + s->b);
  } else {
    for (const Segment* s = g.segments; s != last; s++) {
      auto term = term_at(s->a);
      const float* b = g.b + s->b;
      const int64_t period = kBlocks ? kRowStride : !kListed || lines.in_period ? kFetchPeriod : g.length;
      for (int64_t left = g.length; left > 0; left -= period) {
        if (lines.in_period) g.ahead->fetch(lines.in_period);
        if (!kListed && lines.also_in_period) g.also_ahead->fetch(lines.also_in_period);
        const float* const end = b + std::min(left, period) * b_step;
        do {
          multiply(term, b);
          term += kBlocks ? 1 : a_step;
          b += b_step;
        } while (b != end);
        if (kBlocks) term += a_step - period;
      }
    }
  }

  const auto result = [&](int i, int v) INLINE_LAMBDA {
    return Format<P>::rescale(sum[i][v], g.row_units, row + i, g.lane_units, v * kLanes);
  };
  if (g.start) {
    for_results([&](int i, int v) INLINE_LAMBDA {
      sum[i][v] = result(i, v) + load((kListed ? g.start + (row + i) * g.start_pitch : c_of(i)) + v * kLanes);
    });
  } else {
    for_results([&](int i, int v) INLINE_LAMBDA { sum[i][v] = result(i, v); });
  }
  if (kListed && g.consumer) {
    alignas(64) float values[Rows * kPanel];
    for_results([&](int i, int v) INLINE_LAMBDA { store(values + i * kPanel + v * kLanes, sum[i][v]); });
    return g.consumer->take(values, g.c_rows + row, Rows);
  }
  const bool streams = kListed && g.streams;
  UNROLL for (int i = 0; i < Rows; i++) {
    float* const c = c_of(i);
    if (streams) {
      UNROLL for (int v = 0; v < Vectors; v++) stream(c + v * kLanes, sum[i][v]);
    } else {
      UNROLL for (int v = 0; v < Vectors; v++) store(c + v * kLanes, sum[i][v]);
    }
  }
}

template <Layout L, Product P, int Vectors>
[[gnu::noinline]] void gemm_panel(const Gemm& g) {
  // Eight sums are the fewest that hide the FMA's latency. More listed rows would not have a register each.
  constexpr bool kListed = L == Layout::listed;
  constexpr int kRows = Vectors == 1 ? (kListed ? 8 : 12) : !kListed && 2 * Vectors <= kPanelVectors ? 8 : 6;
  Fetches lines;
  if (const int64_t steps = g.segment_count * g.length; !kListed) {
    const int64_t work =
        kRows * Vectors * std::min<int64_t>(g.length, L == Layout::blocks ? block_words(P) : kFetchPeriod);
    lines = {g.ahead->lines_during(work), g.also_ahead->lines_during(work)};
  } else if (g.length >= 8 && steps > kFetchPeriod) {
    lines.in_period = g.ahead->lines_during(kRows * Vectors * (g.length / ceil_div(g.length, kFetchPeriod)));
  } else {
    lines.at_start = g.ahead->lines_during(kRows * Vectors * steps);
  }
  for (int64_t row = 0; row < g.rows;) {
    const int64_t rows = next_rows(g.rows - row, kRows);
    with_constant<kRows>(rows, [&](auto n) INLINE_LAMBDA { gemm_tile<L, P, n(), Vectors>(g, row, lines); });
    row += rows;
  }
}

// Besides f32, each layout is compiled for the one format that its callers use.
template <Layout L = Layout::listed>
ALWAYS_INLINE void gemm(const Gemm& g) {
  constexpr Product kNarrow = L == Layout::listed ? Product::bf16 : Product::int16;
  with_constant<kPanelVectors>(ceil_div(g.lanes, kLanes), [&](auto vectors) INLINE_LAMBDA {
    g.product == Product::f32 ? gemm_panel<L, Product::f32, vectors()>(g) : gemm_panel<L, kNarrow, vectors()>(g);
  });
}

}  // namespace mkldnn_ext::kernels::TIER
