// The plans of the masked method, and their scratch.
#pragma once

#include "kernels/conv/sparse/plan.h"

namespace mkldnn_ext::kernels {

void search_masked(Search& search);

// The channels of x that share a mask. Their weights for one sparse panel of y stay in the first cache.
constexpr int64_t kMaskedStrip = 64;

struct MaskedScratch : ScratchLayout {
  MaskedScratch(const Plan& plan, Registers r, int64_t y_channels)
      : pitch(staged_pitch(y_channels, r.lanes)),
        y(take(staged_floats(plan.box.points(), pitch))),
        values(take(plan.box.points() * kMaskedStrip)),
        sums(take((plan.box.points() * kMaskedStrip + r.lanes) * r.lanes)) {}

  const int64_t pitch;
  const ScratchPart y, values, sums;  // the last has a vector for each result that is not masked
};

}  // namespace mkldnn_ext::kernels
