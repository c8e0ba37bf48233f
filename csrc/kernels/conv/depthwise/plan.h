// The plans of the depthwise method, and their scratch.
#pragma once

#include "kernels/conv/planner/plan.h"

namespace mkldnn_ext::kernels {

void search_depthwise(Search& search);

// Rows of the input are staged as they are first needed, into a ring of slots. So the kernel touches few lines between
// two uses of one, however tall its box is.
struct DepthwiseScratch : ScratchLayout {
  DepthwiseScratch(const Plan& plan, Registers r, const Gather& gather, int64_t taps, bool sums_weights)
      : pitch(staged_pitch(plan.result_block, r.lanes)),
        channels(whole_vectors(plan.result_block, r.panel())),
        run(14 * std::clamp<int64_t>(128 / std::bit_ceil<uint64_t>(channels), 1, 4)),
        depth(gather.axes[0].staged(1)),
        height(gather.axes[1].staged(depth > 1 ? plan.box.size[1] : 1)),
        row(staged_floats(gather.axes[2].staged(plan.box.size[2]), pitch)),
        ring(take(depth * height * row)),
        values(take(run * channels)),
        x(take(sums_weights ? staged_floats(plan.box.size[2] * volume(gather.result_step), pitch) : 0)),
        sums(take(sums_weights ? taps * channels : 0)) {}

  const int64_t pitch, channels;
  const int64_t run;                 // pixels whose results stay in the first cache, in groups of seven
  const int64_t depth, height, row;  // the ring's slots, and the floats in each
  const ScratchPart ring, values, x, sums;
};

}  // namespace mkldnn_ext::kernels
