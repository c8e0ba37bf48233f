// Both gradients of a 1x1 layer from one pass over memory. A task takes a block of x's channels through some boxes:
//
//   stage y and x
//   the block of the weight gradient += x^T y
//   the box of the input gradient = y w, through the epilogue
#pragma once

#include "kernels/conv/driver.h"
#include "kernels/conv/joint/plan.h"

namespace mkldnn_ext::kernels::TIER {

class JointGradients final : public BoxKernel {
 public:
  using BoxKernel::BoxKernel;

  Verdict run() {
    weights_.share(plan_.threads);
    open_epilogue(x_boxes_);
    sum_weight_gradient({y_boxes_, x_boxes_, ceil_div(results_, plan_.input_block), layout_.floats},
                        {layout_.panels, layout_.rows * layout_.width, layout_.rows});
    return Verdict::done;
  }

 private:
  Range writes(int64_t block) const override { return piece(results_, plan_.input_block, block); }

  // Orders an (x, y) pair as (GEMM rows, GEMM lanes) of the weight gradient.
  template <class T>
  std::pair<T, T> rows_and_lanes(T x, T y) const {
    return layout_.x_has_lanes ? std::pair(y, x) : std::pair(x, y);
  }

  std::pair<WeightPanel, int64_t> gradient_panel(int64_t block, int64_t p) const override {
    const auto [rows, lanes] = rows_and_lanes(writes(block), reads(block));
    const Weights& gradient = conv_.weight_gradient;
    return {{layout_.x_has_lanes ? swapped(gradient, 0) : gradient, piece_of(lanes, kPanel, p), rows}, layout_.width};
  }

  void stage(const Task& task) const override {
    stage_operand(task, y_boxes_, conv_.y, reads(task.place.block), layout_.y);
    stage_operand(task, x_boxes_, conv_.x, writes(task.place.block), layout_.x);
  }

  void stage_operand(const Task& task, const Boxes& boxes, const Input& image, Range channels,
                     const JointScratch::Operand& layout) const {
    float* const pixels = layout.pixels.in(task.scratch);
    if (!is_bf16(plan_.format)) return boxes.stage(image, task.box, channels, pixels);
    boxes.stage<Bf16>(image, task.box, channels, pixels);
    for (int64_t i = 0; i < task.box.points(); i += 2) {
      const Bf16* const first = reinterpret_cast<const Bf16*>(pixels + i * layout.pixel_pitch);
      interleave(first, i + 1 < task.box.points() ? first + 2 * layout.pixel_pitch : nullptr,
                 layout.columns.in(task.scratch) + i / 2 * layout.column_pitch, channels.count);
    }
  }

  void look_ahead(const Task& task) const override {
    const Range channels = writes(task.place.block);
    y_boxes_.look_ahead(conv_.y, task.next.box, reads(task.place.block), task.ahead);
    if (!epilogue_->fused) x_boxes_.look_ahead(conv_.x, task.next.box, channels, task.ahead);
    epilogue_->look_ahead(x_boxes_, task.next.box, channels, task.ahead);
    task.ahead.pace(2.0 * task.box.points() * plan_.words(inputs_) * kRegisters.vectors(channels.count));
  }

  void compute(const Task& task) const override {
    const Range channels = writes(task.place.block);
    float* const copies = layout_.copies.in(task.scratch);
    const auto [a, b] = rows_and_lanes(layout_.x, layout_.y);
    const auto [rows, lanes] = rows_and_lanes(channels.count, inputs_);
    for (int64_t p = 0; p * kPanel < lanes; p++) {
      float* const sums = task.sums + p * layout_.rows * layout_.width;
      gemm(ListedGemm{.format = plan_.format,
                      .a = {a.columns.in(task.scratch), rows, channel_rows_.data(), a.column_pitch},
                      .b = {b.columns.in(task.scratch) + p * kPanel, piece(lanes, kPanel, p).count, b.column_pitch},
                      .c = {sums, sum_rows_.data(), task.is_first ? nullptr : sums, layout_.width},
                      .sum = {plan_.words(task.box.points())},
                      .ahead = &task.ahead,
                      .copies = copies});
    }

    thread_local std::vector<int64_t> thread_offsets;
    std::vector<int64_t>& offsets = thread_offsets;
    offsets.resize(task.box.points());
    for (size_t i = 0; i < offsets.size(); i++) offsets[i] = offset_of(task.box, result_) + i * result_.pitch;
    for_blocks(channels, kPanel, [&](Range panel) {
      PanelWriter writer = writer_for(task, panel);
      gemm(ListedGemm{.format = plan_.format,
                      .a = {layout_.y.pixels.in(task.scratch), task.box.points(), pixel_rows_.data()},
                      .b = {weights_.get(panel.first / kPanel), panel.count, x_width_},
                      .c = results_for(writer, offsets.data()),
                      .sum = {plan_.words(inputs_)},
                      .ahead = &task.ahead,
                      .copies = copies});
      writer.finish();
    });
  }

  const JointScratch layout_{plan_, kRegisters, inputs_};
  const Axes axes_ = window_axes({}, input_.size);
  const Boxes x_boxes_{input_.batch, axes_, plan_.box, layout_.x.pixel_pitch};
  const Boxes y_boxes_{input_.batch, axes_, plan_.box, layout_.y.pixel_pitch};
  const int64_t x_width_ = round_up(std::min<int64_t>(results_, kPanel), kLanes);
  PackedWeights weights_{{ceil_div(results_, kPanel), 1, inputs_, x_width_, plan_.format},
                         [this](int64_t p) { return filters_of(conv_, 0, piece(results_, kPanel, p), {0, inputs_}); }};
  const std::vector<int64_t> channel_rows_ = multiples(layout_.rows, 1);
  const std::vector<int64_t> sum_rows_ = multiples(layout_.rows, layout_.width);
  const std::vector<int64_t> pixel_rows_ = multiples(plan_.box.points(), layout_.y.pixel_pitch);
};

}  // namespace mkldnn_ext::kernels::TIER
