// The planar forward pass or input gradient. The GEMM's rows are a group's result channels and its lanes are pixels. A
// task is one box for `result_block` groups.
#pragma once

#include "kernels/conv/direct/walks.h"
#include "kernels/conv/planar/planes.h"

namespace mkldnn_ext::kernels::TIER {

class PlanarGather {
 public:
  PlanarGather(const Convolution& conv, bool backward, const Plan& plan)
      : conv_(conv), plan_(plan), backward_(backward) {
    const Weights& w = conv.weights;
    const Extent& kernel = conv.window.kernel;
    with_type(w.dtype,
              [&]<class T>(T) { convert(static_cast<const T*>(w.data), weights_.data(), std::ssize(weights_)); });
    filters_ = multiples(results_, backward ? w.c_stride : w.k_stride);
    for (Walk& walk : walks_) {
      walk.segments.clear();
      for (int64_t c = 0; c < reduced_; c++) {
        for (const auto& i : walk.phases[0]->taps) {
          for (const auto& j : walk.phases[1]->taps) {
            for (const auto& k : walk.phases[2]->taps) {
              const int64_t tap = (i.index * kernel[1] + j.index) * kernel[2] + k.index;
              walk.segments.push_back({c * (backward ? w.k_stride : w.c_stride) + tap * w.tap_stride,
                                       planes_.offset({i.offset, j.offset, k.offset}, c)});
            }
          }
        }
      }
    }
    for (int64_t k = 0; conv.bias && k < to_.channels; k++) biases_.insert(biases_.end(), kPanel, conv.bias[k]);
  }

  void run() const {
    const int64_t floats = planes_.boxes.staged_floats() + planes_.floats() + 2 * fold_ * block_results_ * line_pitch_;
    parallel_tasks(plan_.threads, planes_.boxes.count() * blocks_, floats,
                   [&](int64_t task, float* scratch) { run_task(task, scratch); });
  }

 private:
  Range groups_of(int64_t task) const { return piece(conv_.groups, plan_.result_block, task % blocks_); }
  Range reads(int64_t task) const { return {groups_of(task).first * reduced_, groups_of(task).count * reduced_}; }

  void run_task(int64_t task, float* staged) const {
    float *const planes = staged + planes_.boxes.staged_floats(), *const sums = planes + planes_.floats();
    float* const pixels = sums + fold_ * block_results_ * line_pitch_;
    const Box box = planes_.boxes[task / blocks_];
    const Range groups = groups_of(task), written{groups.first * results_, groups.count * results_};
    planes_.stage(from_, box, reads(task), staged, planes);
    thread_local Lookahead ahead;
    ahead.clear();
    planes_.boxes.look_ahead(from_, (task + 1) / blocks_, reads(task + 1), ahead);
    ahead.pace(1.0 * box.points() * weights_.size() / blocks_ / kLanes);

    // The phases along the width follow each other, and are written together.
    planes_.for_lines(box, [&](const Point& point, int64_t place, int64_t rows) {
      const int64_t length = planes_.lines.length(rows, box.axis[2].count);
      for (size_t w = 0; w < walks_.size(); w++) {
        const Walk& walk = walks_[w];
        for (int64_t group = 0; group < groups.count; group++) {
          const int64_t first_filter = (groups.first + group) * (backward_ ? reduced_ : results_);
          for (int64_t i = 0; i < length; i += kPanel) {
            gemm({.a = weights_.data() + first_filter * conv_.weights.k_stride,
                  .a_rows = filters_.data(),
                  .a_step = 0,
                  .b = planes + group * reduced_ * planes_.pitch + place + i,
                  .b_step = 0,
                  .c = sums + (w % fold_ * written.count + group * results_) * line_pitch_ + i,
                  .c_rows = lines_.data(),
                  .rows = results_,
                  .lanes = std::min<int64_t>(length - i, kPanel),
                  .segments = walk.segments.data(),
                  .segment_count = std::ssize(walk.segments),
                  .length = 1,
                  .ahead = &ahead,
                  .start = conv_.bias ? &biases_[(written.first + group * results_) * kPanel] : nullptr,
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
  const Plan& plan_;
  const bool backward_;
  const Input& from_ = backward_ ? conv_.y : conv_.x;
  const Image& to_ = backward_ ? conv_.x : conv_.y;
  const int64_t reduced_ = from_.channels / conv_.groups, results_ = to_.channels / conv_.groups;
  const int64_t blocks_ = ceil_div(conv_.groups, plan_.result_block), block_results_ = plan_.result_block * results_;
  const Gather gather_{conv_.window, to_.size, backward_};
  const int64_t fold_ = std::ssize(gather_.phases[2]);
  const Planes planes_{to_.batch, gather_.axes, plan_, plan_.result_block * reduced_};
  const int64_t line_pitch_ = odd_lines(planes_.lines.length(planes_.lines.rows, plan_.box.size[2]));
  const std::vector<int64_t> lines_ = multiples(results_, line_pitch_);
  std::vector<Walk> walks_ = walks(gather_, conv_.window.kernel, {}, 0, 0);
  std::vector<float> weights_ = std::vector<float>(conv_.groups * reduced_ * results_ * volume(conv_.window.kernel)),
                     biases_;
  std::vector<int64_t> filters_;
};

}  // namespace mkldnn_ext::kernels::TIER
