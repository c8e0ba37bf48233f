// The microkernel for Winograd's planes. Their layout is ours, so rows are a constant distance apart and need no
// pointer each. That matters because the sums are short.
#pragma once

#include "kernels/gemm.h"

namespace mkldnn_ext::kernels::TIER {

// With width = lanes rounded up to whole vectors, for each row i and j < width:
//   c[i * width + j] (+)= sum over k < length of a[i * RowStride + k / 16 * a_block + k % 16 * a_step] * b[k * b_step +
//   j]
struct PlaneGemm {
  const float* a;
  int64_t a_step, a_block;
  const float* b;
  int64_t b_step;
  float* c;
  int64_t rows, lanes, length;
  bool accumulate;
  Lookahead* ahead;

  double work() const { return 1.0 * rows * length * ceil_div(lanes, kLanes); }
};

template <int RowStride, int Rows, int Vectors>
ALWAYS_INLINE void plane_rows_by_vectors(const PlaneGemm& g, int64_t row, int lines) {
  float* const c = g.c + row * Vectors * kLanes;
  Vec sum[Rows * Vectors];
  UNROLL for (int i = 0; i < Rows * Vectors; i++) {
    sum[i] = Vec{};
    if (i * kLanes % 16 == 0) __builtin_prefetch(c + i * kLanes, 1);
  }
  const int64_t a_step = g.a_step, b_step = g.b_step;
  const float *block = g.a + row * RowStride, *b = g.b;
  for (int64_t left = g.length; left > 0; left -= 16, block += g.a_block) {
    if (lines) g.ahead->fetch(lines);
    const float *a = block, *const end = b + std::min<int64_t>(left, 16) * b_step;
    do {
      Vec column[Vectors];
      UNROLL for (int v = 0; v < Vectors; v++) column[v] = load(b + v * kLanes);
      UNROLL for (int i = 0; i < Rows; i++) {
        UNROLL for (int v = 0; v < Vectors; v++) sum[i * Vectors + v] += splat(a[i * RowStride]) * column[v];
      }
      a += a_step;
      b += b_step;
    } while (b != end);
  }
  if (g.accumulate) {
    UNROLL for (int i = 0; i < Rows * Vectors; i++) sum[i] += load(c + i * kLanes);
  }
  UNROLL for (int i = 0; i < Rows * Vectors; i++) store(c + i * kLanes, sum[i]);
}

template <int RowStride, int Vectors>
[[gnu::noinline]] void plane_panel(const PlaneGemm& g) {
  constexpr int kRows = std::min(16, 6 * kPanelVectors / Vectors);
  const int lines = g.ahead->lines_during(kRows * Vectors * 16);
  for (int64_t row = 0; row < g.rows;) {
    const int64_t rows = next_rows(g.rows - row, kRows);
    with_constant<kRows>(rows,
                         [&](auto n) INLINE_LAMBDA { plane_rows_by_vectors<RowStride, n(), Vectors>(g, row, lines); });
    row += rows;
  }
}

template <int RowStride>
ALWAYS_INLINE void plane_gemm(const PlaneGemm& g) {
  with_constant<kPanelVectors>(ceil_div(g.lanes, kLanes),
                               [&](auto vectors) INLINE_LAMBDA { plane_panel<RowStride, vectors()>(g); });
}

}  // namespace mkldnn_ext::kernels::TIER
