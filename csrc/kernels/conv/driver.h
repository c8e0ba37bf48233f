// The one driver of all convolution kernels. A kernel derives from BoxKernel, and its `run` calls one of two loop
// nests.
//
//   write_image                                      sum_weight_gradient
//     for each box, and each block of channels:        for each block of the gradient, and each part of the boxes:
//       stage the input, prefetch the next task's        for each box of the part:
//       compute, and hand over to the epilogue             stage the input, prefetch the next box of x and y
//     add up the epilogue's sums                           compute, into the block's sums
//                                                      add up the parts, and unpack the gradient
//
// The kernel supplies `compute`, and overrides the other steps where it differs.
#pragma once

#include "kernels/conv/packed_weights.h"
#include "kernels/conv/weight_blocks.h"
#include "kernels/gemm/microkernel.h"

namespace mkldnn_ext::kernels::TIER {

// They keep their memory from one task to the next.
inline Lookahead* thread_lookaheads() {
  thread_local Lookahead lookaheads[2];
  return lookaheads;
}

class BoxKernel {
 public:
  BoxKernel(const Convolution& conv, const Plan& plan) : conv_(conv), plan_(plan) {}

 protected:
  // How a pass is cut into tasks.
  struct Grid {
    const Boxes& input;    // as it is staged
    const Boxes& results;  // the same boxes in the image that is written or, for a weight gradient, in y
    int64_t blocks, scratch_floats;
    int64_t boxes_per_task = 1;  // which may be more in a weight gradient
  };

  struct Place {
    int64_t box, block;
    bool operator==(const Place&) const = default;
  };

  struct Task {
    const Grid& grid;
    Place place, next;  // the second is where the thread is likely to go on
    float* scratch;
    // A weight gradient adds to the sums of its block, or overwrites them at the part's first box.
    float* sums = nullptr;
    bool is_first = false, is_last = false;
    const Box box = grid.input[place.box];
    // What the next task reads, and a list for what this one reads later on.
    Lookahead &ahead = thread_lookaheads()[0], &soon = thread_lookaheads()[1];
  };

  // The sums of a weight gradient's block are that many panels, each of them [tap][row][lane].
  struct GradientShape {
    int64_t panels, panel_floats;
    int64_t rows = 1;  // the most in a panel
  };

  // A kernel that does not `fuse` stores its results by itself, and gives no sums to a neighbouring norm.
  Verdict write_image(const Grid& grid, bool fuses = true) {
    if (fuses) open_epilogue(grid.input);
    const auto place_of = [&](int64_t task) { return Place{task / grid.blocks, task % grid.blocks}; };
    run_tasks(grid, grid.input.count() * grid.blocks, place_of);
    if (fuses) epilogue_->finish();
    return Verdict::done;
  }

  void run_tasks(const Grid& grid, int64_t count, const auto& place_of) const {
    parallel_tasks(plan_.threads, count, grid.scratch_floats, [&](int64_t task, float* scratch) {
      run_task({grid, place_of(task), place_of(task + 1), scratch});
    });
  }

  // A kernel that writes the input gradient too opens the epilogue beforehand.
  void sum_weight_gradient(const Grid& grid, const GradientShape& shape) const {
    const int64_t step = grid.boxes_per_task, piece_rows = plan_.parts > 1 ? kUnpackedRows : shape.rows;
    const int64_t pieces = ceil_div(shape.rows, piece_rows);
    const auto sum = [&](int64_t block, Range turns, float* sums, float* scratch) {
      for (int64_t i = turns.first; i < turns.end(); i++) {
        const bool is_first = i == turns.first, is_last = i + 1 == turns.end();
        run_task({grid, {i * step, block}, {(i + 1) * step, block}, scratch, sums, is_first, is_last});
      }
    };
    const auto unpack = [&](int64_t block, int64_t index, const float* sums) {
      const auto [panel, width] = gradient_panel(block, index / pieces);
      const Range rows = piece(panel.rows.count, piece_rows, index % pieces);
      if (panel.lanes.count == 0 || rows.count <= 0) return;
      unpack_panel(sums + index / pieces * shape.panel_floats + rows.first * width, width, panel.rows.count * width,
                   panel.taps, panel.lanes, {panel.rows.first + rows.first, rows.count}, panel.weights);
    };
    const WeightBlocks blocks{grid.blocks, shape.panels * shape.panel_floats, grid.scratch_floats,
                              shape.panels * pieces};
    reduce_weight_blocks(plan_, blocks, ceil_div(grid.input.count(), step), sum, unpack);
    if (epilogue_) epilogue_->finish();
  }

  // The channels of the input and of the result that a block has.
  virtual Range reads(int64_t) const { return {0, input_.channels}; }
  virtual Range writes(int64_t block) const { return piece(result_.channels, plan_.result_block, block); }

  // Copies the box's input to the start of the scratch.
  virtual void stage(const Task& task) const {
    task.grid.input.stage(input_, task.box, reads(task.place.block), task.scratch);
  }

  // Lists the memory of the next task, which `compute` then fetches at an even pace.
  virtual void look_ahead(const Task& task) const {
    const auto [first, block] = task.next;
    for (int64_t box = first; box < first + task.grid.boxes_per_task; box++) {
      task.grid.input.look_ahead(input_, box, reads(block), task.ahead);
      if (task.sums) task.grid.results.look_ahead(conv_.y, box, writes(block), task.ahead);
    }
    if (epilogue_ && !epilogue_->is_plain()) epilogue_->look_ahead(task.grid.results, first, writes(block), task.ahead);
    task.ahead.pace(multiplications(task));
  }

  // Of vectors.
  virtual double multiplications(const Task& task) const {
    const int64_t terms = task.sums ? reads(task.place.block).count : plan_.words(inputs_);
    return 1.0 * task.box.points() * taps_ * std::min(terms, inputs_) *
           kRegisters.vectors(writes(task.place.block).count);
  }

  virtual void compute(const Task& task) const = 0;

  // Where a panel of a block's sums belongs in the weight gradient, and the floats between the panel's rows.
  virtual std::pair<WeightPanel, int64_t> gradient_panel(int64_t, int64_t) const { return {}; }

  void open_epilogue(const Boxes& boxes, bool may_differentiate = true) {
    epilogue_.emplace(conv_, boxes.count(), plan_.box.samples == 1, may_differentiate);
  }

  // For one panel of a task's results. The caller finishes it.
  PanelWriter writer_for(const Task& task, Range channels) const {
    return {*epilogue_, task.place.box, task.box.samples.first, channels};
  }

  // For kernels that also multiply x by the zeros that fill up y's vectors and boxes. A NaN would spread through those.
  Verdict check_finite_gradient() const {
    return is_finite(conv_.weight_gradient, conv_.y.channels, plan_.threads) ? Verdict::done : Verdict::not_finite;
  }

  const Convolution& conv_;
  const Plan& plan_;
  Input input_ = conv_.input();
  const Image& result_ = conv_.output();
  const int64_t inputs_ = input_.channels / conv_.groups, results_ = result_.channels / conv_.groups;  // of one group
  const int64_t taps_ = volume(conv_.window.kernel);
  std::optional<Epilogue> epilogue_;

 private:
  void run_task(const Task& task) const {
    task.ahead.clear();
    stage(task);
    look_ahead(task);
    compute(task);
  }
};

// Sends a GEMM's rows to a writer, after adding `start` to them. Whole f32 vectors with nothing fused go to the image
// straight from the registers.
inline ListedResults results_for(PanelWriter& writer, const int64_t* offsets, const float* start = nullptr,
                                 int64_t start_pitch = 0) {
  const Epilogue& epilogue = writer.epilogue;
  const auto [first, count] = writer.channels;
  if (!epilogue.is_plain() || count % kLanes || (start && epilogue.bias))
    return {nullptr, offsets, start, start_pitch, false, &writer};
  return {static_cast<float*>(epilogue.to.data) + first, offsets, epilogue.bias ? epilogue.bias + first : start,
          start ? start_pitch : 0, epilogue.streamed && (first | count) % kLineFloats == 0};
}

// The offset in an image of a box whose pixels follow each other: part of one row, or several whole samples.
inline int64_t offset_of(const Box& box, const Image& image) {
  return (box.samples.first * image.size[2] + box.axis[2].first) * image.pitch;
}

}  // namespace mkldnn_ext::kernels::TIER
