// The microkernel that does every convolution's multiplications.
#pragma once

#include "kernels/vector.h"

namespace mkldnn_ext::kernels::TIER {

// A panel is the block of result channels that one microkernel call holds in registers, six rows at a time.
constexpr int kPanelVectors = TIER_REGISTERS / 8;
constexpr int kPanel = kPanelVectors * kLanes;

struct Segment {
  int64_t a, b;
};

// For each row i and lane j:
//   c[c_rows[i] + j] (+)= bias[j] + sum over segments s and k < length of
//                         a[a_rows[i] + s.a + k * a_step (+ j if lanewise)] * b[s.b + k * b_step + j]
// Whole vectors of b, bias and c are touched. Offset tables let one kernel walk a matrix, a window or an image.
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
  const float* bias = nullptr;
  bool accumulate = false;
  bool lanewise = false;  // depthwise: each lane has its own a
};

template <int Rows, int Vectors, bool Lanewise>
ALWAYS_INLINE void gemm_rows_by_vectors(const Gemm& g, int64_t row) {
  Vec sum[Rows][Vectors];
  const float* a[Rows];
  UNROLL for (int i = 0; i < Rows; i++) {
    a[i] = g.a + g.a_rows[row + i];
    UNROLL for (int v = 0; v < Vectors; v++) sum[i][v] = Vec{};
    UNROLL for (int j = 0; j < Vectors * kLanes; j += 16) __builtin_prefetch(g.c + g.c_rows[row + i] + j, 1);
  }
  const int64_t a_step = g.a_step, b_step = g.b_step;
  for (const Segment* s = g.segments; s != g.segments + g.segment_count; s++) {
    int64_t at = s->a;
    const float* b = g.b + s->b;
    const float* const end = b + g.length * b_step;
    do {
      Vec column[Vectors];
      UNROLL for (int v = 0; v < Vectors; v++) column[v] = load(b + v * kLanes);
      UNROLL for (int i = 0; i < Rows; i++) {
        UNROLL for (int v = 0; v < Vectors; v++) {
          sum[i][v] += (Lanewise ? load(a[i] + at + v * kLanes) : splat(a[i][at])) * column[v];
        }
      }
      at += a_step;
      b += b_step;
    } while (b != end);
  }
  if (g.bias) {
    UNROLL for (int v = 0; v < Vectors; v++) {
      UNROLL for (int i = 0; i < Rows; i++) sum[i][v] += load(g.bias + v * kLanes);
    }
  }
  if (g.accumulate) {
    UNROLL for (int i = 0; i < Rows; i++) {
      UNROLL for (int v = 0; v < Vectors; v++) sum[i][v] += load(g.c + g.c_rows[row + i] + v * kLanes);
    }
  }
  UNROLL for (int i = 0; i < Rows; i++) {
    UNROLL for (int v = 0; v < Vectors; v++) store(g.c + g.c_rows[row + i] + v * kLanes, sum[i][v]);
  }
}

template <int Vectors, bool Lanewise>
[[gnu::noinline]] void gemm_panel(const Gemm& g) {
  constexpr int kRows = Vectors == 1 ? 8 : 6;  // eight sums are the fewest that hide the FMA's latency
  for (int64_t row = 0; row < g.rows;) {
    const int64_t left = g.rows - row;
    const int64_t rows = left >= 2 * kRows ? kRows : left > kRows ? (left + 1) / 2 : left;
    with_constant<kRows>(rows, [&](auto n) INLINE_LAMBDA { gemm_rows_by_vectors<n(), Vectors, Lanewise>(g, row); });
    row += rows;
  }
}

ALWAYS_INLINE void gemm(const Gemm& g) {
  with_constant<kPanelVectors>(ceil_div(g.lanes, kLanes), [&](auto vectors) INLINE_LAMBDA {
    g.lanewise ? gemm_panel<vectors(), true>(g) : gemm_panel<vectors(), false>(g);
  });
}

// Offsets 0, step, 2 * step, ...
inline std::vector<int64_t> multiples(int64_t count, int64_t step) {
  std::vector<int64_t> result(count);
  for (int64_t i = 0; i < count; i++) result[i] = i * step;
  return result;
}

}  // namespace mkldnn_ext::kernels::TIER
