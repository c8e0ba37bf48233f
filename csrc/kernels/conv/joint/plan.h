// The plans of the joint method, and their scratch. They are a weight gradient's, so their input is x.
#pragma once

#include "kernels/conv/planner/plan.h"

namespace mkldnn_ext::kernels {

void search_joint(Search& search);

class JointScratch : public ScratchLayout {
 public:
  // A box of x or of y. In bf16 a word of `pixels` holds two channels, and a word of `columns` two pixels. In f32 they
  // are the same memory.
  struct Operand {
    int64_t pixel_pitch, column_pitch;
    ScratchPart pixels, columns;
  };

  JointScratch(const Plan& plan, Registers r, int64_t y_channels)
      : y(operand(plan, r, y_channels)),
        x(operand(plan, r, plan.input_block)),
        copies(take(
            amx_copy_floats(plan.format, plan.words(std::max(plan.box.points(), y_channels)), r.panel(), r.lanes))),
        x_has_lanes(cost_as_lanes(plan.input_block, r) <= cost_as_lanes(y_channels, r)),
        rows(x_has_lanes ? y_channels : plan.input_block),
        lanes(x_has_lanes ? plan.input_block : y_channels),
        width(whole_vectors(std::min(lanes, r.panel()), r.lanes)),
        panels(ceil_div(lanes, r.panel())) {}

  const Operand y, x;
  const ScratchPart copies;
  // A block of the weight gradient is [panel][row][width]. Its lanes are the side with fewer idle ones and broadcasts.
  const bool x_has_lanes;
  const int64_t rows, lanes, width, panels;

 private:
  // A broadcast takes about a quarter of a multiplication's time.
  static double cost_as_lanes(int64_t channels, Registers r) {
    return (4 * r.vectors(channels) + ceil_div(channels, r.panel())) / channels;
  }

  Operand operand(const Plan& plan, Registers r, int64_t channels) {
    const int64_t pitch = staged_pitch(plan.words(channels), r.lanes), column_pitch = staged_pitch(channels, r.lanes);
    const ScratchPart pixels = take(staged_floats(plan.box.points(), pitch));
    return {pitch, column_pitch, pixels,
            is_bf16(plan.format) ? take(plan.words(plan.box.points()) * column_pitch) : pixels};
  }
};

}  // namespace mkldnn_ext::kernels
