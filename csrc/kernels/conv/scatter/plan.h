// The plans of the scatter method, and their scratch.
#pragma once

#include "kernels/conv/planner/plan.h"

namespace mkldnn_ext::kernels {

void search_scatter(Search& search);

// Clipped phases along depth and height, and a plain row of results along the width.
inline Gather gather_of_rows(Window w, const Extent& x_size, const Extent& y_size) {
  w.kernel[2] = w.stride[2] = 1;
  w.padding[2] = 0;
  Gather gather(w, x_size, /*backward=*/true);
  for (int d = 0; d < 2; d++) gather.clip(d, y_size[d]);
  return gather;
}

struct ScatterScratch : ScratchLayout {
  // A row of sums reaches beyond the box on both sides.
  ScatterScratch(const Plan& plan, Registers r, const Extent& kernel, int64_t x_channels, int64_t y_channels)
      : row(round_up((plan.box.size[2] + 2 * (kernel[2] - 1)) * x_channels + r.lanes, kLineFloats)),
        sums(take(plan.box.points() / plan.box.size[2] * row)),
        copies(take(amx_copy_floats(plan.format, kernel[0] * kernel[1] * plan.words(y_channels), r.panel(), r.lanes))) {
  }

  const int64_t row;
  const ScratchPart sums, copies;
};

}  // namespace mkldnn_ext::kernels
