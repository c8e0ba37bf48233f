// How Winograd's F(m, r) covers a convolution, axis by axis. A tile of m results is a sum over branches, each of which
// is a correlation with at most r taps: one for each phase of a stride and each piece of a long kernel. A dilated axis
// is so many interleaved images, and an axis with m = r = 1 is left alone.
#pragma once

#include <cmath>
#include <functional>

#include "kernels/conv/planner/plan.h"

namespace mkldnn_ext::kernels {

// F(m, r) multiplies at n = m + r - 1 points: pairs of opposite ones, then 0 if n is even, then infinity. A search
// over sixteenths found these to have the least rounding error.
struct InterpolationPoints {
  double positive[4];
  double amplification;  // of the products' relative error
};
constexpr int kMostPoints = 10, kMostPlanes = 320;
constexpr InterpolationPoints kPoints[kMostPoints + 1] = {{},
                                                          {{}, 1},
                                                          {},
                                                          {{0.625}, 1.1},
                                                          {{1}, 1.3},
                                                          {{0.375, 1.25}, 1.6},
                                                          {{0.6875, 1.5}, 2.2},
                                                          {{0.3125, 0.875, 1.75}, 3.05},
                                                          {{0.5, 1, 2}, 4.4},
                                                          {{0.25, 0.6875, 1.125, 2.1875}, 6.6},
                                                          {{0.4375, 0.8125, 1.25, 2.375}, 10}};

// How F(m, r) spreads rounding errors: the variance of each result, in units of r squared product errors, if all inputs
// and weights have a size of 1. That of a tile's first and last results is up to ten times that of the middle one.
struct ErrorSpread {
  using Parts = std::array<std::array<float, kMostPoints>, kMostPoints>;
  Parts inputs, taps;  // [result][input or tap]: the part of the variance that grows with its square
  float highest;       // variance
};
const ErrorSpread& error_spread(int64_t m, int64_t r);

// The taps that packed weights need room for, if `fold` pixels count as one.
inline int64_t padded_taps(const Extent& kernel, int64_t fold) {
  return kernel[0] * kernel[1] * round_up(kernel[2], fold);
}

struct Branch {
  int64_t position;  // of its first input, in the staged tile
  int64_t first_tap, tap_step, taps;
};

// One phase of the results along one axis. With `space_to_depth`, the pixels of one stride count as the channels of one
// pixel, and their taps as one tap.
struct AxisTiles {
  int64_t m, r;
  int64_t step;  // between a branch's inputs
  Axis input, results;
  int64_t branch_count = 0, full_branches = 0;

  // Lists the branches, if there is a place for them.
  AxisTiles(const Gather& gather, int d, const Phase& phase, int64_t m, int64_t r, bool space_to_depth,
            std::vector<Branch>* branches = nullptr);

  int64_t n() const { return m + r - 1; }

  // The point at infinity multiplies the last of r taps, so a shorter branch skips it.
  int64_t products() const { return (n() - 1) * branch_count + full_branches; }
};

struct TiledAxis : AxisTiles {
  std::vector<Branch> branches;
  std::vector<Phase::Tap> taps;  // with their offsets from a result's first input, in the staged tile
};

// For the weight gradient, the weight of each position of a staged tile of x or of y. Along one axis, the variance of
// an element's error is at most about the product of the two operands' weighted sums of squares.
std::vector<float> gradient_error_weights(const TiledAxis& axis, bool of_x, int64_t fold);

// What the layouts of scratch need to know of one phase's tiles, and of a box of them.
struct TileCounts {
  int64_t planes, branches, fold, area, padded_taps;
  int64_t tiles, staged_pixels, staged_row;
};

struct Tiling {
  std::array<TiledAxis, 3> axes;
  BoxSize box;
  int64_t fold;  // pixels of a row that count as one

  template <class F>
  Extent each(F value) const {
    return {std::invoke(value, axes[0]), std::invoke(value, axes[1]), std::invoke(value, axes[2])};
  }

  // The taps of this phase: their numbers in the kernel, and their offsets in a staged copy with these strides.
  std::vector<Phase::Tap> staged_taps(const Extent& kernel, const Extent& strides) const;

  Axes input_axes() const { return {axes[0].input, axes[1].input, axes[2].input}; }
  Axes result_axes() const { return {axes[0].results, axes[1].results, axes[2].results}; }
  int64_t planes() const { return volume(each(&TiledAxis::n)); }
  int64_t branches() const { return axes[0].branches.size() * axes[1].branches.size() * axes[2].branches.size(); }
  int64_t taps() const { return axes[0].taps.size() * axes[1].taps.size() * axes[2].taps.size(); }
  TileCounts counts(const Window& window) const;
  std::array<Branch, 3> branch(int64_t index) const;
  bool multiplies(int64_t branch, int64_t plane) const;
};

// One for each phase of the results that has taps, so several for the input gradient of a strided layer.
std::vector<Tiling> tilings(const Gather& gather, const Tiles& tiles, const BoxSize& box);

}  // namespace mkldnn_ext::kernels
