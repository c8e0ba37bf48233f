// Carries packed weights, [tap][channel][width], to planes that are laid out [branch][channel][width], and their
// gradient back.
#pragma once

#include "kernels/conv/winograd/transform.h"
#include "kernels/gemm/packing.h"

namespace mkldnn_ext::kernels::TIER {

class Filters {
 public:
  Filters(const Window& window, const Tiling& tiling)
      : fold(tiling.fold), kernel_(window.kernel), tiling_(tiling), multiplying_(tiling.planes()) {
    for (int64_t plane = 0; plane < tiling.planes(); plane++) {
      for (int64_t b = 0; b < tiling.branches(); b++) {
        if (tiling.multiplies(b, plane)) multiplying_[plane].push_back(b);
      }
    }
  }

  const int64_t fold;  // pixels that count as one

  const std::vector<int64_t>& branches_of(int64_t plane) const { return multiplying_[plane]; }

  // `tap` is the floats in one packed tap.
  void to_planes(float* packed, int64_t tap, float* planes, int64_t plane, int64_t branch) const {
    const int64_t row = kernel_[2] * tap, padded = round_up(kernel_[2], fold) * tap;
    for (int64_t i = kernel_[0] * kernel_[1] - 1; i >= 0 && padded != row; i--) {
      std::memmove(packed + i * padded, packed + i * row, row * sizeof(float));
      fill(packed + i * padded + row, 0, padded - row);
    }
    carry(Carried::weights, packed, tap, planes, plane, branch);
  }

  // The planes that a branch does not multiply have to be zero.
  void from_planes(float* planes, int64_t plane, int64_t branch, float* packed, int64_t tap) const {
    carry(Carried::weight_gradient, packed, tap, planes, plane, branch);
    const int64_t row = kernel_[2] * tap, padded = round_up(kernel_[2], fold) * tap;
    for (int64_t i = 1; i < kernel_[0] * kernel_[1] && padded != row; i++)
      std::memmove(packed + i * row, packed + i * padded, row * sizeof(float));
  }

 private:
  [[gnu::noinline]] void carry(Carried what, float* packed, int64_t tap, float* planes, int64_t plane,
                               int64_t branch) const {
    const Extent strides = dense_strides({kernel_[0], kernel_[1], ceil_div(kernel_[2], fold)}, tap * fold);
    const Loop vectors{tap * fold / kLanes, kLanes, kLanes};
    for (int64_t b = 0; b < tiling_.branches(); b++, planes += branch) {
      const auto of_axes = tiling_.branch(b);
      float* first = packed;
      Extent taps, steps;
      for (int d = 0; d < 3; d++) {
        first += of_axes[d].first_tap * strides[d];
        taps[d] = of_axes[d].taps;
        steps[d] = of_axes[d].tap_step * strides[d];
      }
      const Transform transform(what, tiling_.each(&TiledAxis::n), taps, steps, plane);
      what == Carried::weights ? transform(first, planes, {}, vectors) : transform(planes, first, {}, vectors);
    }
  }

  const Extent kernel_;
  const Tiling& tiling_;
  std::vector<std::vector<int64_t>> multiplying_;
};

}  // namespace mkldnn_ext::kernels::TIER
