// For layers with so few channels in a group that a vector of them would be mostly empty, lanes are pixels instead. A
// staged box is transposed into a plane for each channel, and for each position within a stride.
#pragma once

#include "kernels/conv/planner/plan.h"

namespace mkldnn_ext::kernels {

// Where a box's grid points lie in a plane. They make up lines, which are its rows or, if those are joined, whole
// slices with the overlap between the rows.
struct Lines {
  Axes axes;
  int64_t fold;    // neighbouring pixels that go to different planes
  Extent steps;    // between grid points
  int64_t sample;  // the same between samples
  int64_t rows;    // in a line
  int64_t floats;  // in a plane

  Lines(const Axes& given, const BoxSize& box, bool joins) : axes(given), fold(given[2].staged_step()) {
    if (fold > 1) axes[2].high = axes[2].low + round_up(axes[2].high - axes[2].low + 1, fold) - 1;
    const int64_t row = axes[2].staged(box.size[2]) / fold, slice = row * axes[1].staged(box.size[1]);
    steps = {slice * axes[0].staged_step(), row * axes[1].staged_step(), 1};
    sample = slice * axes[0].staged(box.size[0]);
    rows = joins ? box.size[1] : 1;
    floats = box.samples * sample;
  }

  int64_t length(int64_t row_count, int64_t columns) const { return (row_count - 1) * steps[1] + columns; }
};

}  // namespace mkldnn_ext::kernels
