// The microkernel for Winograd's planes. Their layout is ours, so rows are a constant distance apart and need no
// pointer each. That matters because the sums are short.
#pragma once

#include "kernels/gemm/microkernel.h"

namespace mkldnn_ext::kernels::TIER {

// The words that hold one vector's worth of channels.
constexpr int block_words(Product product) { return product == Product::f32 ? kLanes : kLanes / 2; }

// With width = lanes rounded up to whole vectors and B = block_words, for each row i and j < width:
//   c[i * width + j] (+)= sum over segments s and k < length of a(s, i, k) * b[s.b + k * b_step + j]
// where a(s, i, k) is a[s.a + i * B + k / B * a_step + k % B] in blocks, and otherwise a[s.a + i + k * a_step].
// An int16 sum is multiplied by row_scales[i] and lane_scales[j].
struct PlaneGemm {
  const float* a;
  int64_t a_step;
  const float* b;
  int64_t b_step;
  float* c;
  int64_t rows, lanes, length;
  std::span<const Segment> segments;
  bool accumulate;
  std::array<Lookahead*, 2> ahead;
  Product product;
  const float *row_scales, *lane_scales;
};

template <Product P, bool InBlocks, int Rows, int Vectors>
ALWAYS_INLINE void plane_rows_by_vectors(const PlaneGemm& g, int64_t row, std::array<int, 2> lines) {
  constexpr int kRowStride = InBlocks ? block_words(P) : 1, kPeriod = InBlocks ? block_words(P) : kFetchPeriod;
  float* const c = g.c + row * Vectors * kLanes;
  Vec sum[Rows * Vectors];
  UNROLL for (int i = 0; i < Rows * Vectors; i++) {
    sum[i] = Vec{};
    if (i * kLanes % 16 == 0) __builtin_prefetch(c + i * kLanes, 1);
  }
  const int64_t a_step = g.a_step, b_step = g.b_step;
  for (const Segment& s : g.segments) {
    const float *a = g.a + s.a + row * kRowStride, *b = g.b + s.b;
    for (int64_t left = g.length; left > 0; left -= kPeriod) {
      if (lines[0]) g.ahead[0]->fetch(lines[0]);
      if (lines[1]) g.ahead[1]->fetch(lines[1]);
      const float* const end = b + std::min<int64_t>(left, kPeriod) * b_step;
      do {
        Vec column[Vectors];
        UNROLL for (int v = 0; v < Vectors; v++) column[v] = load(b + v * kLanes);
        UNROLL for (int i = 0; i < Rows; i++) {
          const Vec factor = broadcast(a + i * kRowStride);
          UNROLL for (int v = 0; v < Vectors; v++) sum[i * Vectors + v] =
              multiply_add<P>(sum[i * Vectors + v], factor, column[v]);
        }
        a += InBlocks ? 1 : a_step;
        b += b_step;
      } while (b != end);
      if (InBlocks) a += a_step - kPeriod;
    }
  }
  const auto result = [&](int i) INLINE_LAMBDA {
    if constexpr (P == Product::f32) return sum[i];
    return __builtin_convertvector(Ints(sum[i]), Vec) * g.row_scales[row + i / Vectors] *
           load(g.lane_scales + i % Vectors * kLanes);
  };
  if (g.accumulate) {
    UNROLL for (int i = 0; i < Rows * Vectors; i++) sum[i] = result(i) + load(c + i * kLanes);
  } else {
    UNROLL for (int i = 0; i < Rows * Vectors; i++) sum[i] = result(i);
  }
  UNROLL for (int i = 0; i < Rows * Vectors; i++) store(c + i * kLanes, sum[i]);
}

template <Product P, bool InBlocks, int Vectors>
[[gnu::noinline]] void plane_panel(const PlaneGemm& g) {
  constexpr int kRows = Vectors == 1 ? 12 : 2 * Vectors <= kPanelVectors ? 8 : 6;
  const int64_t work = kRows * Vectors * std::min<int64_t>(g.length, InBlocks ? block_words(P) : kFetchPeriod);
  const std::array lines{g.ahead[0]->lines_during(work), g.ahead[1]->lines_during(work)};
  for (int64_t row = 0; row < g.rows;) {
    const int64_t rows = next_rows(g.rows - row, kRows);
    with_constant<kRows>(
        rows, [&](auto n) INLINE_LAMBDA { plane_rows_by_vectors<P, InBlocks, n(), Vectors>(g, row, lines); });
    row += rows;
  }
}

template <bool InBlocks>
ALWAYS_INLINE void plane_gemm(const PlaneGemm& g) {
  with_product<Product::int16>(g.product, [&](auto product) INLINE_LAMBDA {
    with_constant<kPanelVectors>(ceil_div(g.lanes, kLanes),
                                 [&](auto vectors) INLINE_LAMBDA { plane_panel<product(), InBlocks, vectors()>(g); });
  });
}

}  // namespace mkldnn_ext::kernels::TIER
