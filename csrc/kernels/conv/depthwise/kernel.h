// Depthwise convolution, whose time goes into moving memory. So both gradients come from one staged copy of grad_y: a
// row of x gathers its own gradient from it, and adds what it gives to the weight's.
//
//   for each line of the box: stage the input's rows that the ring lacks
//     for each tap list, and each run of the line's pixels: slide the kernel's rows along it (slides.h)
#pragma once

#include "kernels/conv/depthwise/plan.h"
#include "kernels/conv/depthwise/slides.h"
#include "kernels/conv/driver.h"
#include "kernels/conv/tap_lists.h"

namespace mkldnn_ext::kernels::TIER {

class Depthwise final : public BoxKernel {
 public:
  using BoxKernel::BoxKernel;

  Verdict run() {
    for (const TapList& list : lists_) {
      list_slides(list, slides_.emplace_back());
      for (const Slide& slide : slides_.back()) reaches_.push_back(slide.reach);
    }
    std::ranges::sort(reaches_);
    reaches_.erase(std::unique(reaches_.begin(), reaches_.end()), reaches_.end());
    const Grid grid{boxes_, boxes_, ceil_div(conv_.groups, plan_.result_block), layout_.floats};
    if (conv_.result.data) weights_.share(plan_.threads);
    if (!sums_weights_) return write_image(grid);
    if (conv_.result.data) open_epilogue(boxes_);
    sum_weight_gradient(grid, {ceil_div(plan_.result_block, kPanel), weights_.floats});
    return check_finite_gradient();
  }

 private:
  static constexpr int64_t kGroupWork = 12;  // a group of eight pixels takes as long as staging so many vectors

  // What a thread keeps while it runs a box.
  struct Progress {
    std::vector<int64_t> staged;                   // the number of the input's row in each slot of the ring
    std::vector<std::pair<Box, int64_t>> claimed;  // the rows that a line has yet to stage, and their slots
    std::vector<Slide> slides;
    std::vector<PanelWriter> writers;
  };

  std::pair<WeightPanel, int64_t> gradient_panel(int64_t block, int64_t p) const override {
    return {{conv_.weight_gradient, piece_of(writes(block), kPanel, p), {0, 1}, taps_}, kPanel};
  }

  void list_slides(const TapList& list, std::vector<Slide>& slides) const {
    const auto& row = list.phases[2]->taps;
    const int64_t count = std::ssize(row), step = gather_.axes[2].step;
    const bool adjacent = count > 1 && row[1].offset - row[0].offset == 1;
    const int64_t classes = adjacent ? step : 1, most = adjacent ? even_size(ceil_div(count, step), kMostSlideTaps) : 1;
    const Segment* segments = list.segments.data();
    for (const auto& depth : list.phases[0]->taps) {
      for (const auto& height : list.phases[1]->taps) {
        for (int64_t start = 0; start < count; start += most * classes) {
          for (int64_t t = start; t < std::min(start + classes, count); t++) {
            const int taps = std::min(most, ceil_div(count - t, classes));
            const int64_t weight_step = taps > 1 ? segments[t + classes].b - segments[t].b : 0;
            slides.push_back({segments[t].a, segments[t].b, weight_step, taps, {depth.offset, height.offset}});
          }
        }
        segments += count;
      }
    }
  }

  // A box of one row of the grid.
  static Box line_at(const Point& row, Range columns) {
    return {{row.sample, 1}, {{{row.at[0], 1}, {row.at[1], 1}, columns}}};
  }

  // Calls body(the input's row, its number, its slot) unless the row that `line` finds at that reach is padding.
  template <class F>
  ALWAYS_INLINE void with_input_row(Box line, const std::array<int64_t, 2>& reach, F body) const {
    for (int i = 0; i < 2; i++) line.axis[i].first = line.axis[i].first * gather_.axes[i].step + reach[i];
    const int64_t d = line.axis[0].first, h = line.axis[1].first;
    if (d < 0 || d >= from_.size[0] || h < 0 || h >= from_.size[1]) return;
    body(line, (line.samples.first * from_.size[0] + d) * from_.size[1] + h,
         d % layout_.depth * layout_.height + h % layout_.height);
  }

  // It stages and looks ahead line by line.
  void stage(const Task&) const override {}
  void look_ahead(const Task&) const override {}

  void compute(const Task& task) const override {
    thread_local Progress thread_progress;
    Progress& progress = thread_progress;
    const Range channels = writes(task.place.block);
    progress.staged.assign(layout_.depth * layout_.height, -1);
    progress.writers.clear();
    if (epilogue_)
      for_blocks(channels, kPanel, [&](Range panel) { progress.writers.push_back(writer_for(task, panel)); });
    float* const sums = layout_.sums.in(task.scratch);
    fill(sums, 0, layout_.sums.floats);

    // Each line runs once the next is known, whose memory it fetches.
    std::optional<Box> current;
    const auto advance = [&](const std::optional<Box>& next, Range next_channels, bool is_in_box) {
      if (current) {
        claim_slots(*current, progress);
        task.ahead.clear();
        if (next) look_ahead_of_line(*next, next_channels, is_in_box ? &progress : nullptr, task.ahead);
        task.ahead.pace(work_of_line(*current, progress.claimed.size()) * ceil_div(channels.count, kLanes));
        stage_line(task, *current, channels, progress);
        run_line(task, *current, channels, progress);
      }
      current = next;
    };
    boxes_.for_rows(task.box, [&](const Point& row) { advance(line_at(row, task.box.axis[2]), channels, true); });
    const Box after = boxes_[task.next.box];
    const Box first = line_at({after.samples.first, {after.axis[0].first, after.axis[1].first}, 0}, after.axis[2]);
    advance(task.next.box < boxes_.count() ? std::optional(first) : std::nullopt, writes(task.next.block), false);

    for (PanelWriter& writer : progress.writers) writer.finish();
    if (task.is_first) fill(task.sums, 0, layout_.sums.floats);
    for (int64_t i = 0; i < layout_.sums.floats; i += kLanes) add_to(task.sums + i, load(sums + i));
  }

  void claim_slots(const Box& line, Progress& progress) const {
    progress.claimed.clear();
    for (const auto& reach : reaches_) {
      with_input_row(line, reach, [&](const Box& row, int64_t number, int64_t slot) INLINE_LAMBDA {
        if (std::exchange(progress.staged[slot], number) != number) progress.claimed.emplace_back(row, slot);
      });
    }
  }

  // For one vector of channels. Each group of pixels fetches once for its results, and once for each slide of the
  // weight gradient.
  double work_of_line(const Box& line, int64_t staged_rows) const {
    const int64_t fetches =
        epilogue_.has_value() * lists_.size() + sums_weights_ * reaches_.size() * gather_.phases[2].size();
    return kGroupWork * fetches * ceil_div(line.points(), 8) +
           fetches_in_staging_ * staged_rows * gather_.axes[2].step * line.points();
  }

  void stage_line(const Task& task, const Box& line, Range channels, const Progress& progress) const {
    for (const auto& [row, slot] : progress.claimed) {
      input_rows_.stage(from_, row, channels, layout_.ring.in(task.scratch) + slot * layout_.row, 0,
                        fetches_in_staging_ ? &task.ahead : nullptr);
    }
    if (sums_weights_) result_lines_.stage(conv_.x, line, channels, layout_.x.in(task.scratch));
  }

  // It leaves out the rows that the ring has, if it is given that.
  void look_ahead_of_line(const Box& line, Range channels, const Progress* ring, Lookahead& ahead) const {
    for (const auto& reach : reaches_) {
      with_input_row(line, reach, [&](const Box& row, int64_t number, int64_t slot) INLINE_LAMBDA {
        if (!ring || ring->staged[slot] != number) input_rows_.look_ahead(from_, row, channels, ahead);
      });
    }
    if (sums_weights_ && !(epilogue_ && epilogue_->fused)) result_lines_.look_ahead(conv_.x, line, channels, ahead);
    if (epilogue_) epilogue_->look_ahead(result_lines_, line, channels, ahead);
  }

  void run_line(const Task& task, const Box& line, Range channels, Progress& progress) const {
    const int64_t input_step = input_rows_.point_stride(2), x_step = gather_.result_step[2] * layout_.pitch;
    const bool is_direct = epilogue_ && epilogue_->is_plain() && !epilogue_->streamed && channels.count % kLanes == 0;
    const int lines = task.ahead.lines_during(kGroupWork);
    for (size_t l = 0; l < lists_.size(); l++) {
      const int64_t count = lists_[l].within(line).points();
      if (count == 0) continue;
      progress.slides.clear();
      for (const Slide& slide : slides_[l]) {
        with_input_row(line, slide.reach, [&](const Box&, int64_t, int64_t slot) INLINE_LAMBDA {
          progress.slides.emplace_back(slide).input += slot * layout_.row;
        });
      }
      const float* const x =
          layout_.x.in(task.scratch) + dot(lists_[l].result_of(gather_, {}), result_lines_.strides());
      const Extent at = lists_[l].result_of(gather_, {line.axis[0].first, line.axis[1].first, line.axis[2].first});
      for_blocks({0, count}, layout_.run, [&](Range run) {
        const float* const input = layout_.ring.in(task.scratch) + run.first * input_step;
        if (sums_weights_) {
          correlate_row(input, input_step, run.count, x + run.first * x_step, x_step, progress.slides, channels.count,
                        {layout_.sums.in(task.scratch), weights_.floats}, task.ahead, lines);
        }
        if (!epilogue_) return;
        const int64_t place = offset_at(result_, line.samples.first, at) + run.first * result_step_;
        SlideResults to{{layout_.values.in(task.scratch), layout_.run * kPanel}};
        if (is_direct) {
          to = {{static_cast<float*>(result_.data) + place + channels.first, kPanel},
                result_step_,
                conv_.bias ? conv_.bias + channels.first : nullptr};
        }
        slide_row(input, input_step, run.count, {weights_.get(channels.first / kPanel), weights_.floats},
                  progress.slides, channels.count, to, task.ahead, lines);
        for (size_t p = 0; p < progress.writers.size() && !is_direct; p++)
          progress.writers[p].take(to.values.of(p * kPanel), place, offsets_.data(), run.count);
      });
    }
  }

  const bool is_forward_ = conv_.pass == Pass::forward, sums_weights_ = conv_.weight_gradient.data != nullptr;
  const Input& from_ = is_forward_ ? conv_.x : conv_.y;
  const Gather gather_{conv_.window, (is_forward_ ? conv_.y : conv_.x).size, !is_forward_};
  // A forward pass multiplies too briefly to hide the wait for memory.
  const bool fetches_in_staging_ = is_forward_ && is_far(from_);
  const DepthwiseScratch layout_{plan_, kRegisters, gather_, taps_, sums_weights_};
  const Boxes boxes_{from_.batch, gather_.axes, plan_.box, 1};
  // These two stage single rows of the input, and the results of single lines.
  const BoxSize line_{1, {1, 1, plan_.box.size[2]}};
  const Boxes input_rows_{
      from_.batch, {Axis{from_.size[0], 1, 0, 0}, Axis{from_.size[1], 1, 0, 0}, gather_.axes[2]}, line_, layout_.pitch};
  const Boxes result_lines_{from_.batch, gather_.result_axes(), line_, layout_.pitch};
  const std::vector<TapList> lists_ =
      tap_lists(gather_, conv_.window.kernel, {0, 0, layout_.pitch}, input_rows_.low_offset(), kPanel);
  const int64_t result_step_ = gather_.result_step[2] * result_.pitch;
  const std::vector<int64_t> offsets_ = multiples(layout_.run, result_step_);
  std::vector<std::array<int64_t, 2>> reaches_;  // of all slides, once each
  std::vector<std::vector<Slide>> slides_;
  PackedWeights weights_{{ceil_div(conv_.groups, kPanel), taps_, 1, kPanel}, [this](int64_t p) {
                           return WeightPanel{conv_.weights, piece(conv_.groups, kPanel, p), {0, 1}};
                         }};
};

}  // namespace mkldnn_ext::kernels::TIER
