// The plans of pointwise.h and masked.h, and their scratch.
#pragma once

#include "kernels/conv/planner/problem.h"

namespace mkldnn_ext::kernels {

constexpr int kSparseVectors = 8;  // the fewest sums that hide the FMA's latency

// The rows that fit in three quarters of the first cache, and in a 64-bit mask.
constexpr int sparse_depth(int lanes) { return lanes == 16 ? 48 : 64; }

struct SparsePlan : CommonPlan {
  int64_t results;  // the channels of a task, in whole panels

  const char* name() const { return "sparse"; }
};

struct SparseScratch : ScratchLayout {
  SparseScratch(const SparsePlan& plan, int64_t lanes, int64_t inputs)
      : pitch(staged_pitch(inputs, lanes)),
        staged(take(staged_floats(plan.box.points(), pitch))),
        sums(take(plan.box.points() * kSparseVectors * lanes)) {}

  const int64_t pitch;
  const ScratchPart staged, sums;
};

struct SparseGradientPlan : WeightPlan {
  int64_t x_channels, y_channels;  // of a block

  const char* name() const { return "sparse"; }
};

struct SparseGradientScratch : ScratchLayout {
  SparseGradientScratch(const SparseGradientPlan& plan, int64_t lanes)
      : pitch(staged_pitch(plan.x_channels, lanes)),
        x(take(staged_floats(plan.box.points(), pitch))),
        transposed(take(plan.x_channels * sparse_depth(lanes))),
        y(take(staged_floats(plan.box.points(), kSparseVectors * lanes))) {}

  const int64_t pitch;
  const ScratchPart x, transposed, y;  // y is staged a panel at a time
};

// The channels of x that share a mask. Their weights for one panel of y stay in the first cache.
constexpr int64_t kMaskedStrip = 64;

struct MaskedPlan : CommonPlan {
  int64_t results;  // the channels of a task, in whole strips

  const char* name() const { return "masked"; }
};

struct MaskedScratch : ScratchLayout {
  MaskedScratch(const MaskedPlan& plan, Registers r, int64_t outputs)
      : pitch(staged_pitch(outputs, r.lanes)),
        staged(take(staged_floats(plan.box.points(), pitch))),
        values(take(plan.box.points() * kMaskedStrip)),
        sums(take((plan.box.points() * kMaskedStrip + r.lanes) * r.lanes)) {}

  const int64_t pitch;
  const ScratchPart staged, values, sums;  // a vector of sums for each result that is not masked
};

}  // namespace mkldnn_ext::kernels
