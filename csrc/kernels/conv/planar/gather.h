// The planar forward pass or input gradient. The GEMM's rows are a group's result channels and its lanes are pixels, so
// f32 weights are read where they lie.
//
//   for each line of the box, each tap list, each group, and each panel of the line's pixels: one GEMM
//   transpose the results back, once all phases along the width have theirs
#pragma once

#include "kernels/conv/driver.h"
#include "kernels/conv/planar/planes.h"
#include "kernels/conv/tap_lists.h"

namespace mkldnn_ext::kernels::TIER {

class PlanarGather final : public BoxKernel {
 public:
  using BoxKernel::BoxKernel;

  Verdict run() {
    const Weights& w = conv_.weights;
    const int64_t count = w.dtype == Dtype::bf16 ? conv_.groups * inputs_ * results_ * taps_ : 0;
    const Scratch widened(count);
    convert(static_cast<const Bf16*>(w.data), widened.data(), count);
    weights_ = count ? widened.data() : static_cast<const float*>(w.data);
    for (TapList& list : lists_) {
      list.segments.clear();
      for (int64_t c = 0; c < inputs_; c += length_) {
        list.for_taps(conv_.window.kernel, [&](int64_t tap, const Extent& at) {
          list.segments.push_back({c * channel_stride_ + tap * w.tap_stride, planes_.offset(at, c)});
        });
      }
    }
    const int64_t blocks = ceil_div(conv_.groups, plan_.input_block) * pieces_;
    return write_image({planes_.boxes, planes_.boxes, blocks, layout_.floats}, /*fuses=*/false);
  }

 private:
  Range groups_of(int64_t block) const { return piece(conv_.groups, plan_.input_block, block / pieces_); }
  Range filters_in(int64_t block) const { return piece(results_, plan_.result_block, block % pieces_); }
  Range reads(int64_t block) const override { return times(groups_of(block), inputs_); }
  Range writes(int64_t block) const override {
    return {groups_of(block).first * results_ + filters_in(block).first,
            groups_of(block).count * filters_in(block).count};
  }

  double multiplications(const Task& task) const override {
    return 1.0 * task.box.points() * inputs_ * taps_ * writes(task.place.block).count / kLanes;
  }

  void stage(const Task& task) const override {
    planes_.stage(input_, task.box, reads(task.place.block), layout_.staged.in(task.scratch), task.scratch);
  }

  void compute(const Task& task) const override {
    const Range groups = groups_of(task.place.block), filters = filters_in(task.place.block);
    const Range written = writes(task.place.block);
    float* const biases = layout_.biases.in(task.scratch);
    for (int64_t i = 0; conv_.bias && i < written.count; i++)
      fill(biases + i * kPanel, conv_.bias[written.first + i], kPanel);
    const int64_t group_stride = conv_.y.channels / conv_.groups * conv_.weights.k_stride;
    planes_.for_lines(task.box, [&](const Point& point, int64_t place, int64_t rows) {
      const int64_t length = planes_.lines.length(rows, task.box.axis[2].count);
      for (size_t l = 0; l < lists_.size(); l++) {
        for (int64_t group = 0; group < groups.count; group++) {
          const float* const weights =
              weights_ + (groups.first + group) * group_stride + filters.first * filter_stride_;
          const float* const planes = task.scratch + group * inputs_ * planes_.pitch + place;
          float* const sums =
              layout_.sums.in(task.scratch) + (l % fold_ * written.count + group * results_) * layout_.line_pitch;
          for_blocks({0, length}, kPanel, [&](Range pixels) {
            gemm(ListedGemm{.format = Format::f32,
                            .a = {weights, filters.count, filters_.data(), channel_stride_},
                            .b = {planes + pixels.first, pixels.count, planes_.pitch},
                            .c = {sums + pixels.first, lines_.data(),
                                  conv_.bias ? biases + group * results_ * kPanel : nullptr, kPanel},
                            .sum = {length_, lists_[l].segments},
                            .ahead = &task.ahead});
          });
        }
        if ((l + 1) % fold_ == 0) write_line(task, lists_[l + 1 - fold_], point, rows, length);
      }
    });
  }

  // `list` is the first of the phases along the width.
  void write_line(const Task& task, const TapList& list, const Point& point, int64_t rows, int64_t length) const {
    const Range written = writes(task.place.block);
    const int64_t count = fold_ * written.count;
    float* const sums = layout_.sums.in(task.scratch);
    float* const pixels = count > 1 ? layout_.staged.in(task.scratch) : sums;
    if (count > 1) transpose_matrix(count, length, sums, layout_.line_pitch, pixels, count);
    Extent at = list.result_of(gather_, point.at);
    const int64_t columns = std::min(task.box.axis[2].count * fold_, result_.size[2] - at[2]);
    for (int64_t row = 0; row < rows && at[0] < result_.size[0] && at[1] < result_.size[1]; row++) {
      store_pixels(pixels + row * planes_.lines.steps[1] * count, written.count, result_,
                   {point.sample, pixel_at(result_, at), columns}, written);
      at[1] += gather_.result_step[1];
    }
  }

  const int64_t pieces_ = ceil_div(results_, plan_.result_block), length_ = segment_length(inputs_, taps_);
  const int64_t filter_stride_ = conv_.backward() ? conv_.weights.c_stride : conv_.weights.k_stride;
  const int64_t channel_stride_ = conv_.backward() ? conv_.weights.k_stride : conv_.weights.c_stride;
  const Gather gather_{conv_.window, result_.size, conv_.backward()};
  const int64_t fold_ = std::ssize(gather_.phases[2]);
  const PlanarScratch layout_{plan_, kRegisters, gather_.axes, fold_, inputs_};
  const Planes planes_{result_.batch, plan_.box, layout_};
  const std::vector<int64_t> lines_ = multiples(plan_.result_block, layout_.line_pitch);
  const std::vector<int64_t> filters_ = multiples(plan_.result_block, filter_stride_);
  std::vector<TapList> lists_ = tap_lists(gather_, conv_.window.kernel, {}, 0, 0);
  const float* weights_ = nullptr;
};

}  // namespace mkldnn_ext::kernels::TIER
