// The plan and the scratch of depthwise.h.
#pragma once

#include "kernels/conv/planner/problem.h"

namespace mkldnn_ext::kernels {

struct DepthwisePlan : WeightPlan {
  int64_t channels;  // of a task

  const char* name() const { return "depthwise"; }
};

// Rows of the input are staged as they are first needed, into a ring of slots. So the kernel touches few lines between
// two uses of one, however tall its box is.
struct DepthwiseScratch : ScratchLayout {
  DepthwiseScratch(const DepthwisePlan& plan, Registers r, const Gather& gather, int64_t taps, bool sums_weights)
      : pitch(staged_pitch(plan.channels, r.lanes)),
        channels(whole_vectors(plan.channels, r.panel())),
        run(channels <= 32   ? 56
            : channels <= 64 ? 28
                             : 14),
        depth(gather.axes[0].staged(1)),
        height(gather.axes[1].staged(depth > 1 ? plan.box.size[1] : 1)),
        row(staged_floats(gather.axes[2].staged(plan.box.size[2]), pitch)),
        ring(take(depth * height * row)),
        values(take(run * channels)),
        x(take(sums_weights ? staged_floats(plan.box.size[2] * volume(gather.result_step), pitch) : 0)),
        sums(take(sums_weights ? taps * channels : 0)) {}

  const int64_t pitch, channels;
  const int64_t run;                 // of pixels whose results stay in the first cache
  const int64_t depth, height, row;  // the ring's slots, and the floats in each
  const ScratchPart ring, values, x, sums;
};

}  // namespace mkldnn_ext::kernels
