// The plan and the scratch of depthwise.h.
#pragma once

#include "kernels/conv/planner/problem.h"

namespace mkldnn_ext::kernels {

struct DepthwisePlan : WeightPlan {
  int64_t channels;  // of a task

  const char* name() const { return "depthwise"; }
};

struct DepthwiseScratch : ScratchLayout {
  static constexpr int64_t kRunPixels = 56;  // whose results stay in the first cache; whole groups of 8 or of 7

  // `x_pixels` are those of a box's results if the weight gradient is wanted, and otherwise 0.
  DepthwiseScratch(const DepthwisePlan& plan, Registers r, int64_t staged_pixels, int64_t x_pixels, int64_t taps)
      : pitch(staged_pitch(plan.channels, r.lanes)),
        staged(take(staged_floats(staged_pixels, pitch))),
        values(take(kRunPixels * r.panel())),
        x(take(x_pixels ? staged_floats(x_pixels, pitch) : 0)),
        sums(take(x_pixels ? taps * r.panel() : 0)) {}

  const int64_t pitch;
  const ScratchPart staged, values, x, sums;
};

}  // namespace mkldnn_ext::kernels
