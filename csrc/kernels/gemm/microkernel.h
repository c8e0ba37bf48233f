// The one GEMM microkernel: of direct convolutions, of Winograd's planes and of attention.
#pragma once

#ifdef TIER_NEON_INTRINSICS
#include "kernels/gemm/by_lane.h"
#else
#include "kernels/gemm/by_broadcast.h"
#include "kernels/gemm/by_tiles.h"
#endif

namespace mkldnn_ext::kernels::TIER {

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

// Computes Rows x Vectors results in registers. If there is a consumer, they go to `values`.
template <Layout L, Product P, int Rows, int Vectors>
ALWAYS_INLINE void gemm_tile(const Gemm& g, int64_t row, Fetches lines, float* values) {
  constexpr bool kListed = L == Layout::listed;
  constexpr int kRowStride = row_stride(L, P), kWidth = Vectors * kLanes;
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

  if (lines.at_start) g.ahead->fetch(lines.at_start);
  add_terms<L, P>(g, a, lines, sum);

  const auto result = [&](int i, int v) INLINE_LAMBDA {
    return rescale<P>(sum[i][v], g.row_units, row + i, g.lane_units, v * kLanes);
  };
  if (g.start) {
    for_results([&](int i, int v) INLINE_LAMBDA {
      sum[i][v] = result(i, v) + load((kListed ? g.start + (row + i) * g.start_pitch : c_of(i)) + v * kLanes);
    });
  } else {
    for_results([&](int i, int v) INLINE_LAMBDA { sum[i][v] = result(i, v); });
  }
  if (kListed && g.consumer) {
    for_results([&](int i, int v) INLINE_LAMBDA { store(values + i * kPanel + v * kLanes, sum[i][v]); });
    return;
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
  if (const int64_t steps = g.segment_count * g.length; kListed && g.length >= 8 && steps > kFetchPeriod) {
    lines = {0, g.ahead->lines_during(kRows * Vectors * (g.length / ceil_div(g.length, kFetchPeriod))), g.ahead};
  } else {
    lines = {g.ahead->lines_during(kRows * Vectors * steps), 0, g.next_plane};
    if (!kListed && g.next_plane)
      lines.in_period = g.next_plane->lines_during(kRows * Vectors * std::min(g.length, fetch_period(L, P)));
  }
  // A consumer takes the rows of several tiles at once, since each call has to load and store its sums.
  constexpr int kMostTaken = 24;
  alignas(64) float values[kListed ? kMostTaken * kPanel : 1];
  for (int64_t row = 0, taken = 0; row < g.rows;) {
    const int64_t rows = next_rows(g.rows - row, kRows);
    float* const own = kListed && g.consumer ? values + (row - taken) * kPanel : nullptr;
    with_constant<kRows>(rows, [&](auto n) INLINE_LAMBDA { gemm_tile<L, P, n(), Vectors>(g, row, lines, own); });
    row += rows;
    if (own && (row == g.rows || row - taken + kRows > kMostTaken)) {
      g.consumer->take(values, g.c_rows + taken, row - taken);
      taken = row;
    }
  }
}

template <Layout L = Layout::listed>
ALWAYS_INLINE void gemm(const Gemm& g) {
#ifndef TIER_NEON_INTRINSICS
  if (L == Layout::listed && g.product == Product::amx) return gemm_by_tiles(g);
#endif
  constexpr Product kNarrow = narrow_product(L);
  with_constant<kPanelVectors>(ceil_div(g.lanes, kLanes), [&](auto vectors) INLINE_LAMBDA {
    g.product == Product::f32 ? gemm_panel<L, Product::f32, vectors()>(g) : gemm_panel<L, kNarrow, vectors()>(g);
  });
}

}  // namespace mkldnn_ext::kernels::TIER
