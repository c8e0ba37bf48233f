// The two passes of a 1x1 layer that multiply x, without the zeros that a ReLU has left in it.
#pragma once

#include "kernels/conv/sparse/rows.h"
#include "kernels/conv/weight_blocks.h"
#include "kernels/gemm/packing.h"

namespace mkldnn_ext::kernels::TIER {

// The microkernel's rows are pixels, and its sum runs over the channels of x.
class SparseForward {
 public:
  SparseForward(const Convolution& conv, const SparsePlan& plan) : conv_(conv), plan_(plan) {}

  void run() {
    parallel_tasks(threads_for(panels_ * panel_floats_, plan_.threads), panels_ * chunks_, 0,
                   [&](int64_t task, float*) {
                     const Range c = chunk(task % chunks_);
                     float* const to = packed_.data() + task / chunks_ * panel_floats_ + c.first * kSparseWidth;
                     pack_panel(conv_.weights, 1, {task / chunks_ * kSparseWidth, kSparseWidth}, c, to, kSparseWidth);
                     finite_[task] = all_finite(to, c.count * kSparseWidth);
                   });
    parallel_tasks(plan_.threads, boxes_.count() * blocks_, layout_.floats,
                   [&](int64_t task, float* scratch) { run_task(task, scratch); });
    epilogue_.finish();
  }

 private:
  // So few rows are written at a time that their stores drain while the next are multiplied.
  static constexpr int64_t kWrittenRows = 4;

  Range chunk(int64_t i) const { return piece(inputs_, kSparseDepth, i); }

  void run_task(int64_t task, float* scratch) const {
    const Box box = boxes_[task / blocks_];
    const Range own = piece(panels_, plan_.results / kSparseWidth, task % blocks_);
    float *const staged = layout_.staged.in(scratch), *const sums = layout_.sums.in(scratch);
    boxes_.stage(conv_.x, box, {0, inputs_}, staged);
    thread_local std::vector<std::uint64_t> masks;
    masks.resize(chunks_ * box.points());
    for (int64_t i = 0; i < chunks_; i++)
      find_nonzeros(staged + chunk(i).first, layout_.pitch, box.points(), chunk(i).count, &masks[i * box.points()]);

    thread_local Lookahead ahead;
    ahead.clear();
    ahead.add(packed_.data() + own.first * panel_floats_,
              panels_ * panel_floats_ > cache_floats() / 2 ? 4 * own.count * panel_floats_ : 1);
    boxes_.look_ahead(conv_.x, (task + 1) / blocks_, {0, inputs_}, ahead);
    ahead.pace(0.8 * box.points() * inputs_ * own.count * kSparseVectors);
    for (int64_t p = own.first; p < own.end(); p++) {
      for (int64_t i = 0; i < chunks_; i++) {
        const SparseRows rows{.a = staged + chunk(i).first,
                              .masks = &masks[i * box.points()],
                              .a_pitch = layout_.pitch,
                              .b = packed_.data() + p * panel_floats_ + chunk(i).first * kSparseWidth,
                              .c = sums,
                              .c_panel = boxes_.most_points() * kPanel,
                              .length = chunk(i).count,
                              .finite = finite_[p * chunks_ + i] != 0,
                              .accumulate = i > 0};
        i + 1 < chunks_ ? multiply(rows, {0, box.points()}, ahead) : finish_panel(task / blocks_, p, rows, ahead);
      }
    }
  }

  // Adds the last chunk, and writes the results.
  void finish_panel(int64_t index, int64_t p, const SparseRows& last, Lookahead& ahead) const {
    // A box is part of one sample or several whole ones, so its pixels follow each other.
    const Box box = boxes_[index];
    const int64_t base = (box.samples.first * conv_.y.size[2] + box.axis[2].first) * conv_.y.pitch;
    constexpr int kWriters = kSparseWidth / kPanel;
    std::optional<PanelWriter> writers[kWriters];
    for (int j = 0; j < kWriters; j++)
      writers[j].emplace(epilogue_, index, box.samples.first, Range{p * kSparseWidth + j * kPanel, kPanel});
    for_blocks({0, box.points()}, kWrittenRows, [&](Range run) {
      multiply(last, run, ahead);
      for (int j = 0; j < kWriters; j++)
        writers[j]->take(last.c + j * last.c_panel + run.first * kPanel, base, &rows_[run.first], run.count);
    });
    for (auto& writer : writers) writer->finish();
  }

  const Convolution& conv_;
  const SparsePlan& plan_;
  const int64_t inputs_ = conv_.x.channels, panel_floats_ = inputs_ * kSparseWidth;
  const int64_t panels_ = conv_.y.channels / kSparseWidth, chunks_ = ceil_div(inputs_, kSparseDepth);
  const int64_t blocks_ = ceil_div(conv_.y.channels, plan_.results);
  const SparseScratch layout_{plan_, kLanes, inputs_};
  const Boxes boxes_{conv_.y.batch, window_axes({}, conv_.y.size), plan_.box, layout_.pitch};
  const Epilogue epilogue_{conv_, conv_.y, boxes_.count(), plan_.box.samples == 1};
  const Scratch packed_{panels_ * panel_floats_};
  const std::vector<int64_t> rows_ = multiples(boxes_.most_points(), conv_.y.pitch);
  std::vector<char> finite_ = std::vector<char>(panels_ * chunks_);
};

// The microkernel's rows are channels of x, and its sum runs over a box of at most kSparseDepth pixels. With one
// tap, lists as in weight_gradient.h would be used too few times to repay making them.
inline void pointwise_weight_gradient(const Convolution& conv, const PointwiseGradientPlan& plan) {
  const PointwiseGradientScratch layout(plan, kLanes);
  const Axes axes = window_axes({}, conv.y.size);
  const int64_t pitch = layout.pitch, x_blocks = ceil_div(conv.x.channels, plan.x_channels);
  const Boxes x_boxes(conv.y.batch, axes, plan.box, pitch), y_boxes(conv.y.batch, axes, plan.box, kSparseWidth);
  const int64_t c_panel = plan.x_channels * kPanel, panels = plan.y_channels / kPanel;
  const auto inputs = [&](int64_t block) { return piece(conv.x.channels, plan.x_channels, block % x_blocks); };
  const auto outputs = [&](int64_t block) { return piece(conv.y.channels, plan.y_channels, block / x_blocks); };
  const auto sum = [&](int64_t block, Range own, float* result, float* scratch) {
    float *const x = layout.x.in(scratch), *const transposed = layout.transposed.in(scratch),
                 *const grad = layout.y.in(scratch);
    const Range c = inputs(block), k = outputs(block);
    fill(transposed, 0, layout.transposed.floats);
    thread_local Lookahead ahead;
    std::vector<std::uint64_t> masks(c.count);
    for (int64_t index = own.first; index < own.end(); index++) {
      const Box box = x_boxes[index];
      x_boxes.stage(conv.x, box, c, x);
      transpose_matrix(box.points(), c.count, x, pitch, transposed, kSparseDepth);
      find_nonzeros(transposed, kSparseDepth, c.count, box.points(), masks.data());
      ahead.clear();
      x_boxes.look_ahead(conv.x, index + 1, c, ahead), y_boxes.look_ahead(conv.y, index + 1, k, ahead);
      ahead.pace(1.0 * box.points() * c.count * k.count / kLanes);
      for (int64_t j = 0; j < k.count; j += kSparseWidth) {
        y_boxes.stage(conv.y, box, {k.first + j, kSparseWidth}, grad);
        multiply({transposed, masks.data(), kSparseDepth, grad, result + j / kPanel * c_panel, c_panel, box.points(),
                  all_finite(grad, box.points() * kSparseWidth), index > own.first},
                 {0, c.count}, ahead);
      }
    }
  };
  const WeightBlocks blocks{x_blocks * ceil_div(conv.y.channels, plan.y_channels), panels * c_panel, layout.floats,
                            panels};
  reduce_weight_blocks(plan, blocks, x_boxes.count(), sum, [&](int64_t block, int64_t p, const float* result) {
    const Range k = overlap(outputs(block), {outputs(block).first + p * kPanel, kPanel});
    if (k.count) unpack_panel(result + p * c_panel, kPanel, 0, 1, k, inputs(block), conv.weights);
  });
}

}  // namespace mkldnn_ext::kernels::TIER
