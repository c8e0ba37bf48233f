// Microkernels for groups of 2, 4 or 8 channels that lie side by side in a vector. Lanes j and j ^ d are in one group
// for each d below its size, so a group's matrix is that many lanewise products, and lanes move only outside the sum.
#pragma once

#include "kernels/gemm/microkernel.h"

namespace mkldnn_ext::kernels::TIER {

ALWAYS_INLINE Vec exchange_lanes(Vec v, int d) { return permute(v, lane_numbers() ^ d); }

// Rewrites a panel of weights from [tap][c][k] to [tap][d][j], the weight from input lane j to output lane j ^ d; or
// back. With `backward`, from output lane j to input lane j ^ d.
inline void arrange_by_lanes(float* panel, int64_t taps, int64_t group, int64_t width, int64_t lanes, bool backward,
                             bool undo = false) {
  std::vector<float> given(group * width);
  for (int64_t t = 0; t < taps; t++, panel += group * width) {
    std::copy_n(panel, group * width, given.begin());
    for (int64_t d = 0; d < group; d++) {
      for (int64_t j = 0; j < lanes; j++) {
        const int64_t k = backward ? j : j ^ d, plain = ((k ^ d) & (group - 1)) * width + k;
        undo ? panel[plain] = given[d * width + j] : panel[d * width + j] = given[plain];
      }
    }
  }
}

// values[i * kPanel + j] = sum over s and d of a[a_rows[i] + s.a + (j ^ d)] * b[s.b + d * b_step + (j ^ d)]
template <int Group, int Rows>
ALWAYS_INLINE void narrow_gather_rows(const Gemm& g, int64_t row, int64_t lane, float* values) {
  Vec sum[Rows][Group] = {};
  const float* a[Rows];
  UNROLL for (int i = 0; i < Rows; i++) a[i] = g.a + g.a_rows[row + i] + lane;
  for (const Segment* s = g.segments; s != g.segments + g.segment_count; s++) {
    UNROLL for (int d = 0; d < Group; d++) {
      const Vec weights = load(g.b + s->b + d * g.b_step + lane);
      UNROLL for (int i = 0; i < Rows; i++) sum[i][d] += load(a[i] + s->a) * weights;
    }
  }
  UNROLL for (int i = 0; i < Rows; i++) {
    Vec total{};
    UNROLL for (int d = 0; d < Group; d++) total += exchange_lanes(sum[i][d], d);
    store(values + i * kPanel + lane, total);
  }
}

// With i a multiple of Group:
//   c[c_rows[i + d] + j] (+)= sum over s and k of a[a_rows[i] + s.a + k * a_step + j] * b[s.b + k * b_step + (j ^ d)]
template <int Group, int Rows>
ALWAYS_INLINE void narrow_gradient_rows(const Gemm& g, int64_t row, int64_t lane) {
  Vec sum[Rows][Group] = {};
  const float* a[Rows];
  UNROLL for (int i = 0; i < Rows; i++) a[i] = g.a + g.a_rows[(row + i) * Group] + lane;
  for (const Segment* s = g.segments; s != g.segments + g.segment_count; s++) {
    for (int64_t k = 0; k < g.length; k++) {
      const Vec grad = load(g.b + s->b + k * g.b_step + lane);
      UNROLL for (int d = 0; d < Group; d++) {
        const Vec moved = exchange_lanes(grad, d);
        UNROLL for (int i = 0; i < Rows; i++) sum[i][d] += load(a[i] + s->a + k * g.a_step) * moved;
      }
    }
  }
  UNROLL for (int i = 0; i < Rows; i++) {
    UNROLL for (int d = 0; d < Group; d++) {
      float* const c = g.c + g.c_rows[(row + i) * Group + d] + lane;
      store(c, g.start ? load(c) + sum[i][d] : sum[i][d]);
    }
  }
}

template <bool Gradient>
[[gnu::noinline]] void narrow_gemm(const Gemm& g) {
  with_constant<kLanes / 8 + 1>(g.group / 4 + 1, [&](auto log2) INLINE_LAMBDA {
    constexpr int kGroup = 1 << log2(), kRows = std::min(6, 6 * kPanelVectors / kGroup);
    const int64_t total = Gradient ? g.rows / kGroup : g.rows;
    const int lines = g.ahead->lines_during(kRows * g.segment_count * g.length * (Gradient ? kGroup : 1));
    alignas(64) float values[kRows * kPanel];
    for (int64_t row = 0; row < total;) {
      const int64_t rows = next_rows(total - row, kRows);
      with_constant<kRows>(rows, [&](auto n) INLINE_LAMBDA {
        for (int64_t lane = 0; lane < g.lanes; lane += kLanes) {
          g.ahead->fetch(lines);
          Gradient ? narrow_gradient_rows<kGroup, n()>(g, row, lane)
                   : narrow_gather_rows<kGroup, n()>(g, row, lane, values);
        }
      });
      if (!Gradient) g.consumer->take(values, g.c_rows + row, rows);
      row += rows;
    }
  });
}

}  // namespace mkldnn_ext::kernels::TIER
