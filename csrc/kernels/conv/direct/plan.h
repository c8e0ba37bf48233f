// The plans of the direct kernels, and their scratch.
#pragma once

#include "kernels/conv/direct/panels.h"

namespace mkldnn_ext::kernels {

// For gather.h.
struct DirectPlan : CommonPlan {
  bool clipped;         // it reads the image where it lies, and leaves out the taps that meet padding
  int64_t panels;       // of a task
  int64_t chunk;        // of the reduced channels, that one pass over the results takes
  bool shares_weights;  // which are then packed once for all threads, and not by each task

  const char* name() const { return clipped ? "clipped" : "direct"; }
};

struct DirectScratch : ScratchLayout {
  // Each point of the box has `phases` results.
  DirectScratch(const DirectPlan& plan, const Panels& panels, int64_t staged_pixels, int64_t phases, int64_t taps)
      : pitch(compact_pitch(plan.words(panels.most_read(plan.panels)), panels.lanes, panels.lanewise)),
        staged(take(plan.clipped ? 0 : staged_floats(staged_pixels, pitch))),
        partial(take(plan.chunk < panels.reduced ? plan.box.points() * phases * panels.width : 0)),
        weights(take(plan.shares_weights ? 0 : taps * plan.chunk * panels.width)),
        copies(take(plan.copied_floats(taps * plan.words(plan.chunk), panels.width, panels.lanes))) {}

  const int64_t pitch;
  const ScratchPart staged, partial, weights, copies;
};

// For weight_gradient.h.
struct DirectGradientPlan : WeightPlan {
  bool clipped;
  int64_t panels, channels;  // of y and of x in a block

  const char* name() const { return clipped ? "clipped" : "direct"; }
};

struct DirectGradientScratch : ScratchLayout {
  DirectGradientScratch(const DirectGradientPlan& plan, const Panels& panels, int64_t x_pixels, bool stages_y)
      : x_channels(panels.groups > 1 || panels.lanewise ? panels.most_read(plan.panels) : plan.channels),
        x_pitch(compact_pitch(x_channels, panels.lanes, panels.lanewise)),
        y_panel(stages_y ? staged_floats(plan.box.points(), panels.width) : 0),
        x(take(plan.clipped ? 0 : staged_floats(x_pixels, x_pitch))),
        y(take(plan.panels * y_panel)),
        x_halves(take(is_bf16(plan.product) ? x.floats : 0)),
        y_halves(take(is_bf16(plan.product) ? y_panel : 0)),
        copies(take(plan.copied_floats(plan.box.points(), panels.width, panels.lanes))) {}

  const int64_t x_channels, x_pitch;
  const int64_t y_panel;  // y is [panel][pixel][width], so that a panel spreads evenly over the first cache
  const ScratchPart x, y, x_halves, y_halves, copies;  // the halves hold a pair of boxes before they are interleaved
};

// For scatter.h.
struct ScatterPlan : CommonPlan {
  const char* name() const { return "scatter"; }
};

struct ScatterScratch : ScratchLayout {
  // A row of sums reaches beyond the box on both sides.
  ScatterScratch(const ScatterPlan& plan, Registers r, const Extent& kernel, int64_t inputs, int64_t outputs)
      : row(round_up((plan.box.size[2] + 2 * (kernel[2] - 1)) * inputs + r.lanes, 16)),
        sums(take(plan.box.points() / plan.box.size[2] * row)),
        copies(take(plan.copied_floats(kernel[0] * kernel[1] * plan.words(outputs), r.panel(), r.lanes))) {}

  const int64_t row;
  const ScratchPart sums, copies;
};

// For joint.h.
struct JointPlan : WeightPlan {
  int64_t channels;  // of x in a block

  const char* name() const { return "joint"; }
};

class JointScratch : public ScratchLayout {
 public:
  // A box of x or of grad_y. With bf16 products a word of `pixels` holds two channels, and a word of `columns` two
  // pixels. Otherwise they are the same.
  struct Operand {
    int64_t pixel_pitch, column_pitch;
    ScratchPart pixels, columns;
  };

  JointScratch(const JointPlan& plan, Registers r, int64_t outputs)
      : y(operand(plan, r, outputs)),
        x(operand(plan, r, plan.channels)),
        copies(take(plan.copied_floats(plan.words(std::max(plan.box.points(), outputs)), r.panel(), r.lanes))),
        lanes_are_inputs(lane_work(plan.channels, r) <= lane_work(outputs, r)),
        rows(lanes_are_inputs ? outputs : plan.channels),
        lanes(lanes_are_inputs ? plan.channels : outputs),
        width(whole_vectors(std::min(lanes, r.panel()), r.lanes)),
        block_floats(ceil_div(lanes, r.panel()) * rows * width) {}

  const Operand y, x;
  const ScratchPart copies;
  // A block of the weight gradient is [panel][row][width]. Its lanes are the side with fewer idle ones and broadcasts.
  const bool lanes_are_inputs;
  const int64_t rows, lanes, width, block_floats;

 private:
  static double lane_work(int64_t channels, Registers r) {
    return (4 * r.vectors(channels) + ceil_div(channels, r.panel())) / channels;
  }

  Operand operand(const JointPlan& plan, Registers r, int64_t channels) {
    const int64_t pitch = staged_pitch(plan.words(channels), r.lanes), column_pitch = staged_pitch(channels, r.lanes);
    const ScratchPart pixels = take(staged_floats(plan.box.points(), pitch));
    return {pitch, column_pitch, pixels,
            is_bf16(plan.product) ? take(plan.words(plan.box.points()) * column_pitch) : pixels};
  }
};

}  // namespace mkldnn_ext::kernels
