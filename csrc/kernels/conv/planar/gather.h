// The planar forward pass or input gradient. The GEMM's rows are a group's result channels and its lanes are pixels, so
// f32 weights are read where they lie.
#pragma once

#include "kernels/conv/direct/walks.h"
#include "kernels/conv/planar/planes.h"

namespace mkldnn_ext::kernels::TIER {

class PlanarGather {
 public:
  PlanarGather(const Convolution& conv, bool backward, const PlanarPlan& plan)
      : conv_(conv), plan_(plan), backward_(backward) {
    const Weights& w = conv.weights;
    const Extent& kernel = conv.window.kernel;
    if (w.dtype == Dtype::bf16) convert(static_cast<const Bf16*>(w.data), widened_.data(), weight_count_);
    filters_ = multiples(plan.filters, filter_stride_);
    for (Walk& walk : walks_) {
      walk.segments.clear();
      for (int64_t c = 0; c < reduced_; c += length_) {
        for (const auto& i : walk.phases[0]->taps) {
          for (const auto& j : walk.phases[1]->taps) {
            for (const auto& k : walk.phases[2]->taps) {
              const int64_t tap = (i.index * kernel[1] + j.index) * kernel[2] + k.index;
              walk.segments.push_back(
                  {c * channel_stride_ + tap * w.tap_stride, planes_.offset({i.offset, j.offset, k.offset}, c)});
            }
          }
        }
      }
    }
  }

  void run() const {
    parallel_tasks(plan_.threads, planes_.boxes.count() * blocks_, layout_.floats,
                   [&](int64_t task, float* scratch) { run_task(task, scratch); });
  }

 private:
  Range groups_of(int64_t task) const { return piece(conv_.groups, plan_.groups, task % blocks_ / pieces_); }
  Range reads(int64_t task) const { return {groups_of(task).first * reduced_, groups_of(task).count * reduced_}; }

  void run_task(int64_t task, float* scratch) const {
    float *const staged = layout_.staged.in(scratch), *const planes = layout_.planes.in(scratch);
    float *const sums = layout_.sums.in(scratch), *const pixels = staged;
    const float* const weights = widened_.data() ? widened_.data() : static_cast<const float*>(conv_.weights.data);
    const Box box = planes_.boxes[task / blocks_];
    const Range groups = groups_of(task), k = piece(results_, plan_.filters, task % pieces_);
    const Range written{groups.first * results_ + k.first, groups.count * k.count};
    float* const biases = layout_.biases.in(scratch);
    for (int64_t i = 0; conv_.bias && i < written.count; i++)
      fill(biases + i * kPanel, conv_.bias[written.first + i], kPanel);
    planes_.stage(from_, box, reads(task), staged, planes);
    thread_local Lookahead ahead;
    ahead.clear();
    planes_.boxes.look_ahead(from_, (task + 1) / blocks_, reads(task + 1), ahead);
    ahead.pace(1.0 * box.points() * weight_count_ / blocks_ / kLanes);

    // The phases along the width follow each other, and are written together.
    planes_.for_lines(box, [&](const Point& point, int64_t place, int64_t rows) {
      const int64_t length = planes_.lines.length(rows, box.axis[2].count);
      for (size_t w = 0; w < walks_.size(); w++) {
        const Walk& walk = walks_[w];
        for (int64_t group = 0; group < groups.count; group++) {
          const int64_t first_filter = (groups.first + group) * (backward_ ? reduced_ : results_);
          for (int64_t i = 0; i < length; i += kPanel) {
            gemm({.a = weights + first_filter * conv_.weights.k_stride + k.first * filter_stride_,
                  .a_rows = filters_.data(),
                  .a_step = channel_stride_,
                  .b = planes + group * reduced_ * planes_.pitch + place + i,
                  .b_step = planes_.pitch,
                  .c = sums + (w % fold_ * written.count + group * results_) * line_pitch_ + i,
                  .c_rows = lines_.data(),
                  .rows = k.count,
                  .lanes = std::min<int64_t>(length - i, kPanel),
                  .segments = walk.segments.data(),
                  .segment_count = std::ssize(walk.segments),
                  .length = length_,
                  .ahead = &ahead,
                  .start = conv_.bias ? biases + group * results_ * kPanel : nullptr,
                  .start_pitch = kPanel});
          }
        }
        if ((w + 1) % fold_) continue;
        const int64_t count = fold_ * written.count;
        if (count > 1) transpose_matrix(count, length, sums, line_pitch_, pixels, count);
        Extent at;
        for (int d = 0; d < 3; d++) at[d] = point.at[d] * gather_.result_step[d] + (d < 2 ? walk.phases[d]->first : 0);
        const int64_t columns = std::min(box.axis[2].count * fold_, to_.size[2] - at[2]);
        for (int64_t row = 0; row < rows && at[0] < to_.size[0] && at[1] < to_.size[1];
             row++, at[1] += gather_.result_step[1]) {
          store_pixels((count > 1 ? pixels : sums) + row * planes_.lines.steps[1] * count, written.count, to_,
                       {point.sample, pixel_at(to_, at), columns}, written);
        }
      }
    });
  }

  const Convolution& conv_;
  const PlanarPlan& plan_;
  const bool backward_;
  const Input& from_ = backward_ ? conv_.y : conv_.x;
  const Image& to_ = backward_ ? conv_.x : conv_.y;
  const int64_t reduced_ = from_.channels / conv_.groups, results_ = to_.channels / conv_.groups;
  const int64_t pieces_ = ceil_div(results_, plan_.filters), blocks_ = ceil_div(conv_.groups, plan_.groups) * pieces_;
  const int64_t filter_stride_ = backward_ ? conv_.weights.c_stride : conv_.weights.k_stride;
  const int64_t channel_stride_ = backward_ ? conv_.weights.k_stride : conv_.weights.c_stride;
  const int64_t length_ = segment_length(reduced_, volume(conv_.window.kernel));
  const Gather gather_{conv_.window, to_.size, backward_};
  const int64_t fold_ = std::ssize(gather_.phases[2]);
  const PlanarScratch layout_{plan_, kRegisters, gather_.axes, fold_, reduced_};
  const Planes planes_{to_.batch, plan_.box, layout_};
  const int64_t line_pitch_ = layout_.line_pitch;
  const std::vector<int64_t> lines_ = multiples(plan_.filters, line_pitch_);
  std::vector<Walk> walks_ = walks(gather_, conv_.window.kernel, {}, 0, 0);
  const int64_t weight_count_ = conv_.groups * reduced_ * results_ * volume(conv_.window.kernel);
  const Scratch widened_{conv_.weights.dtype == Dtype::bf16 ? weight_count_ : 0};
  std::vector<int64_t> filters_;
};

}  // namespace mkldnn_ext::kernels::TIER
