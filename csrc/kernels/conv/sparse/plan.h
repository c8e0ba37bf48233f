// The plans of pointwise.h, weight_gradient.h and masked.h, and their scratch.
#pragma once

#include "kernels/conv/winograd/tiling.h"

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

struct PointwiseGradientPlan : WeightPlan {
  int64_t x_channels, y_channels;  // of a block

  const char* name() const { return "sparse"; }
};

struct PointwiseGradientScratch : ScratchLayout {
  PointwiseGradientScratch(const PointwiseGradientPlan& plan, int64_t lanes)
      : pitch(staged_pitch(plan.x_channels, lanes)),
        x(take(staged_floats(plan.box.points(), pitch))),
        transposed(take(plan.x_channels * sparse_depth(lanes))),
        y(take(staged_floats(plan.box.points(), kSparseVectors * lanes))) {}

  const int64_t pitch;
  const ScratchPart x, transposed, y;  // y is staged a panel at a time
};

struct SparseGradientPlan : WeightPlan {
  bool lists_y;              // and not x
  int64_t channels, panels;  // of a block: listed channels, and panels of the other operand's

  const char* name() const { return "sparse"; }
};

// The time of its products over that of a direct kernel's, since each needs a load.
constexpr double kSparseSlowdown = 1.3;

// How a sparse weight gradient cuts its operands. The listed one has that `size`, and the other has that many channels
// in a group.
struct SparseGradientShape {
  static constexpr int64_t kMostPixels = 256;     // of a box, so that a byte can number them
  static constexpr int64_t kMostChannels = 256;   // that a block lists
  static constexpr int64_t kStagedChannels = 64;  // that are transposed at a time

  SparseGradientShape(Registers r, const Window& window, int64_t batch, const Extent& size, int64_t others,
                      bool lists_y);

  std::vector<Tiling> tilings;                       // one for each phase, whose results are the listed pixels
  int64_t width, panels;                             // of the other operand
  int64_t boxes = 1, pixels = 1, staged_pixels = 1;  // the most of any phase
};

struct SparseGradientScratch : ScratchLayout {
  SparseGradientScratch(const SparseGradientShape& shape, int64_t channels)
      : row(odd_lines(shape.pixels + 8)),
        staged(take(staged_floats(shape.pixels, staged_pitch(shape.kStagedChannels, 16)))),
        values(take(channels * row)),
        lists(take(channels * row / 4)),
        other(take(staged_floats(shape.staged_pixels, shape.width))) {}

  const int64_t row;  // the floats in a channel's values, and the bytes in its list
  const ScratchPart staged, values, lists, other;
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
