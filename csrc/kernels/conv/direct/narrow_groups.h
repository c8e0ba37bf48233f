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
        panel[undo ? plain : d * width + j] = given[undo ? d * width + j : plain];
      }
    }
  }
}

// values[i * kPanel + j] = sum over s and d of a(i)[s.a + (j ^ d)] * b[s.b + d * step + (j ^ d)]
template <int Group, int Rows>
ALWAYS_INLINE void narrow_gather_rows(const ListedGemm& g, int64_t row, int64_t lane, float* values) {
  Vec sum[Rows][Group] = {};
  const float* a[Rows];
  UNROLL for (int i = 0; i < Rows; i++) a[i] = g.a.words + g.a.offsets[row + i] + lane;
  for (const Segment& s : g.sum.segments) {
    UNROLL for (int d = 0; d < Group; d++) {
      const Vec weights = load(g.b.words + s.b + d * g.b.step + lane);
      UNROLL for (int i = 0; i < Rows; i++) sum[i][d] += load(a[i] + s.a) * weights;
    }
  }
  UNROLL for (int i = 0; i < Rows; i++) {
    Vec total{};
    UNROLL for (int d = 0; d < Group; d++) total += exchange_lanes(sum[i][d], d);
    store(values + i * kPanel + lane, total);
  }
}

// With i a multiple of Group: c(i + d)[j] (+)= sum over s and k of a(i, k)[s.a + j] * b[s.b + k * step + (j ^ d)]
template <int Group, int Rows>
ALWAYS_INLINE void narrow_gradient_rows(const ListedGemm& g, int64_t row, int64_t lane) {
  Vec sum[Rows][Group] = {};
  const float* a[Rows];
  UNROLL for (int i = 0; i < Rows; i++) a[i] = g.a.words + g.a.offsets[(row + i) * Group] + lane;
  for (const Segment& s : g.sum.segments) {
    for (int64_t k = 0; k < g.sum.length; k++) {
      const Vec grad = load(g.b.words + s.b + k * g.b.step + lane);
      UNROLL for (int d = 0; d < Group; d++) {
        const Vec moved = exchange_lanes(grad, d);
        UNROLL for (int i = 0; i < Rows; i++) sum[i][d] += load(a[i] + s.a + k * g.a.step) * moved;
      }
    }
  }
  for_tile<Rows, Group>([&](int i, int d) INLINE_LAMBDA {
    float* const c = g.c.values + g.c.offsets[(row + i) * Group + d] + lane;
    store(c, g.c.start ? load(c) + sum[i][d] : sum[i][d]);
  });
}

constexpr int kMostNarrowRows = 6;

// Calls body(group, rows, first row, lines to fetch) for each tile, with the first two as constants. Each of its
// rows stands for `weight` rows of the GEMM.
template <class Body>
ALWAYS_INLINE void for_narrow_tiles(const ListedGemm& g, int group, int weight, Body body) {
  with_constant<kLanes / 8 + 1>(group / 4 + 1, [&](auto log2) INLINE_LAMBDA {
    constexpr int kGroup = 1 << log2(), kRows = std::min(kMostNarrowRows, 6 * kPanelVectors / kGroup);
    const int lines = g.ahead->lines_during(kRows * std::ssize(g.sum.segments) * g.sum.length * weight);
    for (int64_t row = 0, rows; row < g.a.count / weight; row += rows) {
      rows = next_rows(g.a.count / weight - row, kRows);
      with_constant<kRows>(rows,
                           [&](auto n) INLINE_LAMBDA { body(std::integral_constant<int, kGroup>{}, n, row, lines); });
    }
  });
}

[[gnu::noinline]] inline void narrow_gather(const ListedGemm& g, int group, RowConsumer& consumer) {
  alignas(64) float values[kMostNarrowRows * kPanel];
  for_narrow_tiles(g, group, 1, [&](auto size, auto rows, int64_t row, int lines) INLINE_LAMBDA {
    for (int64_t lane = 0; lane < g.b.lanes; lane += kLanes) {
      g.ahead->fetch(lines);
      narrow_gather_rows<size(), rows()>(g, row, lane, values);
    }
    consumer.take(values, g.c.offsets + row, rows());
  });
}

[[gnu::noinline]] inline void narrow_gradient(const ListedGemm& g, int group) {
  for_narrow_tiles(g, group, group, [&](auto size, auto rows, int64_t row, int lines) INLINE_LAMBDA {
    for (int64_t lane = 0; lane < g.b.lanes; lane += kLanes) {
      g.ahead->fetch(lines);
      narrow_gradient_rows<size(), rows()>(g, row, lane);
    }
  });
}

}  // namespace mkldnn_ext::kernels::TIER
