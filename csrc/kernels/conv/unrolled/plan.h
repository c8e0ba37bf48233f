// The plans of the unrolled method, and their scratch.
#pragma once

#include "kernels/conv/planner/plan.h"

namespace mkldnn_ext::kernels {

void search_unrolled(Search& search);

constexpr int kUnrolledSide = 3;  // of the window

struct UnrolledScratch : ScratchLayout {
  UnrolledScratch(const Plan& plan, Registers r, const Gather& gather, bool is_forward)
      : pitch(whole_vectors(std::min(plan.result_block, r.panel()), r.lanes)),
        staged(take(staged_floats(plan.box.staged_pixels(gather.axes), pitch))),
        values(take(is_forward ? plan.box.points() * r.lanes : 0)),
        x(take(is_forward ? 0 : staged_floats(plan.box.points() * volume(gather.result_step), pitch))) {}

  const int64_t pitch;
  // One panel of the box's input, one vector of channels of its results, and one panel of x for the gradients. x is
  // staged only if it cannot be read where it lies.
  const ScratchPart staged, values, x;
};

}  // namespace mkldnn_ext::kernels
