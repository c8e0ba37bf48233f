// The plans of gather.h and weight_gradient.h, and their scratch. Lanes are pixels here. That suits layers with so few
// channels in a group that a vector of them would be mostly empty, and those with so few pixels that packing the
// weights would not pay. A staged box is transposed into a plane for each channel, and for each position within a
// stride.
//
// Plan::input_block counts groups, and result_block filters. A task has either one group or all filters of each.
#pragma once

#include <numeric>

#include "kernels/conv/planner/plan.h"

namespace mkldnn_ext::kernels {

void search_planar(Search& search);

// This variant treats the rows of a box as one line.
inline constexpr char kJoinsRows[] = "joins_rows";

// Where a box's grid points lie in a plane. They make up lines, which are its rows or, if those are joined, whole
// slices with the overlap between the rows.
struct Lines {
  Axes axes;
  int64_t fold;    // neighbouring pixels that go to different planes
  Extent steps;    // between grid points
  int64_t sample;  // the same between samples
  int64_t rows;    // in a line
  int64_t floats;  // in a plane

  Lines(const Axes& given, const Plan& plan) : axes(given), fold(given[2].staged_step()) {
    const BoxSize& box = plan.box;
    if (fold > 1) axes[2].high = axes[2].low + round_up(axes[2].high - axes[2].low + 1, fold) - 1;
    const int64_t row = axes[2].staged(box.size[2]) / fold, slice = row * axes[1].staged(box.size[1]);
    steps = {slice * axes[0].staged_step(), row * axes[1].staged_step(), 1};
    sample = slice * axes[0].staged(box.size[0]);
    rows = plan.variant == +kJoinsRows ? box.size[1] : 1;
    floats = box.samples * sample;
  }

  int64_t length(int64_t row_count, int64_t columns) const { return (row_count - 1) * steps[1] + columns; }
};

// Where an image's box is staged, and transposed to.
class PlanesScratch : public ScratchLayout {
 public:
  PlanesScratch(const Lines& given, int64_t lanes, int64_t count)
      : lines(given),
        channels(count),
        pitch(odd_lines(lines.floats + lanes)),
        planes(take(lines.fold * channels * pitch)) {}

  const Lines lines;
  const int64_t channels, pitch;
  const ScratchPart planes;

 protected:
  int64_t staged_size() const { return staged_floats(lines.floats * lines.fold, channels); }
};

// The channels that the microkernel takes for one tap, before it turns to the next. The weights and planes that all
// taps of so many channels read stay in the first cache.
inline int64_t segment_length(int64_t inputs, int64_t taps) {
  const int64_t length = taps == 1 ? inputs : std::gcd(inputs, 32);
  return length < 8 ? 1 : length;
}

struct PlanarScratch : PlanesScratch {
  // `phases` are along the width.
  PlanarScratch(const Plan& plan, Registers r, const Axes& axes, int64_t phases, int64_t inputs)
      : PlanesScratch({axes, plan}, r.lanes, plan.input_block * inputs),
        line_pitch(odd_lines(lines.length(lines.rows, plan.box.size[2]))),
        sums(take(phases * plan.input_block * plan.result_block * line_pitch)),
        staged(take(std::max(staged_size(), sums.floats))),
        biases(take(plan.input_block * plan.result_block * r.panel())) {}

  const int64_t line_pitch;
  const ScratchPart sums, staged;  // the second also takes the results, once they are transposed back
  const ScratchPart biases;        // each fills a row of a panel
};

struct PlanarGradientScratch : PlanesScratch {
  PlanarGradientScratch(const Plan& plan, int64_t lanes, const Axes& axes, int64_t inputs, int64_t results,
                        int64_t taps)
      : PlanesScratch({axes, plan}, lanes, plan.input_block * inputs),
        y_pitch(odd_lines(plan.box.points() / plan.box.size[2] / lines.rows *
                          whole_vectors(lines.length(lines.rows, plan.box.size[2]), lanes))),
        y(take(plan.input_block * results * y_pitch)),
        sums(take(plan.input_block * results * inputs * taps * lanes)),
        staged(take(std::max(staged_size(), y.floats))) {}

  const int64_t y_pitch;
  const ScratchPart y, sums, staged;  // each weight has a vector of sums
};

}  // namespace mkldnn_ext::kernels
