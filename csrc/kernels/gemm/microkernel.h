// The microkernel of direct convolutions.
#pragma once

#include "kernels/io/epilogue.h"

namespace mkldnn_ext::kernels::TIER {

struct Segment {
  int64_t a, b;
};

// For each row i and lane j:
//   c[c_rows[i] + j] = start[i * start_pitch + j] + sum over segments s and k < length of
//                      a[a_rows[i] + s.a + k * a_step] * b[s.b + k * b_step + j]
// Whole vectors of b, start and c are touched. Offset tables let one kernel walk a matrix, a window or an image. With
// 16-bit products each element of a and b is a pair.
struct Gemm {
  const float* a;
  const int64_t* a_rows;
  int64_t a_step;
  const float* b;
  int64_t b_step;
  float* c;
  const int64_t* c_rows;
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

template <Product P, int Rows, int Vectors>
ALWAYS_INLINE void gemm_rows_by_vectors(const Gemm& g, int64_t row, int lines_per_period, int lines_at_start) {
  Vec sum[Rows][Vectors];
  const float* a[Rows];
  UNROLL for (int i = 0; i < Rows; i++) {
    a[i] = g.a + g.a_rows[row + i];
    UNROLL for (int v = 0; v < Vectors; v++) sum[i][v] = Vec{};
  }
  if (!g.consumer && !g.streams) {
    UNROLL for (int i = 0; i < Rows; i++) {
      UNROLL for (int j = 0; j < Vectors * kLanes; j += 16) __builtin_prefetch(g.c + g.c_rows[row + i] + j);
    }
  }
  const auto multiply = [&](int64_t at, const float* b) INLINE_LAMBDA {
    Vec column[Vectors];
    UNROLL for (int v = 0; v < Vectors; v++) column[v] = load(b + v * kLanes);
    UNROLL for (int i = 0; i < Rows; i++) {
      const Vec factor = broadcast(a[i] + at);
      UNROLL for (int v = 0; v < Vectors; v++) sum[i][v] = multiply_add<P>(sum[i][v], factor, column[v]);
    }
  };
  if (lines_at_start) g.ahead->fetch(lines_at_start);
  const int64_t a_step = g.a_step, b_step = g.b_step;
  const Segment* const last = g.segments + g.segment_count;
  if (g.length == 1) {
    for (const Segment* s = g.segments; s != last; s++) multiply(s->a, g.b + s->b);
  } else {
    for (const Segment* s = g.segments; s != last; s++) {
      int64_t at = s->a;
      const float* b = g.b + s->b;
      const int64_t period = lines_per_period ? kFetchPeriod : g.length;
      for (int64_t left = g.length; left > 0; left -= period) {
        if (lines_per_period) g.ahead->fetch(lines_per_period);
        const float* const end = b + std::min(left, period) * b_step;
        do {
          multiply(at, b);
          at += a_step;
          b += b_step;
        } while (b != end);
      }
    }
  }
  if (g.start) {
    UNROLL for (int i = 0; i < Rows; i++) {
      const float* const start = g.start + (row + i) * g.start_pitch;
      UNROLL for (int v = 0; v < Vectors; v++) sum[i][v] += load(start + v * kLanes);
    }
  }
  if (g.consumer) {
    alignas(64) float values[Rows * kPanel];
    UNROLL for (int i = 0; i < Rows; i++) {
      UNROLL for (int v = 0; v < Vectors; v++) store(values + i * kPanel + v * kLanes, sum[i][v]);
    }
    return g.consumer->take(values, g.c_rows + row, Rows);
  }
  const bool streams = g.streams;
  UNROLL for (int i = 0; i < Rows; i++) {
    float* const c = g.c + g.c_rows[row + i];
    if (streams) {
      UNROLL for (int v = 0; v < Vectors; v++) stream(c + v * kLanes, sum[i][v]);
    } else {
      UNROLL for (int v = 0; v < Vectors; v++) store(c + v * kLanes, sum[i][v]);
    }
  }
}

template <Product P, int Vectors>
[[gnu::noinline]] void gemm_panel(const Gemm& g) {
  constexpr int kRows = Vectors == 1 ? 8 : 6;  // eight sums are the fewest that hide the FMA's latency
  const int64_t steps = g.segment_count * g.length;
  const bool periodic = g.length >= 8 && steps > kFetchPeriod;
  const int64_t steps_per_fetch = periodic ? g.length / ceil_div(g.length, kFetchPeriod) : steps;
  const int lines = g.ahead->lines_during(kRows * Vectors * steps_per_fetch);
  for (int64_t row = 0; row < g.rows;) {
    const int64_t rows = next_rows(g.rows - row, kRows);
    with_constant<kRows>(rows, [&](auto n) INLINE_LAMBDA {
      gemm_rows_by_vectors<P, n(), Vectors>(g, row, periodic ? lines : 0, periodic ? 0 : lines);
    });
    row += rows;
  }
}

ALWAYS_INLINE void gemm(const Gemm& g) {
  with_product<Product::bf16>(g.product, [&](auto product) INLINE_LAMBDA {
    with_constant<kPanelVectors>(ceil_div(g.lanes, kLanes),
                                 [&](auto vectors) INLINE_LAMBDA { gemm_panel<product(), vectors()>(g); });
  });
}

}  // namespace mkldnn_ext::kernels::TIER
