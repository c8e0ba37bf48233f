// Depthwise convolution, whose time goes into moving memory. So both gradients come from one staged copy of grad_y: a
// row of x gathers its own gradient from it, and adds what it gives to the weight's.
#pragma once

#include "kernels/conv/depthwise/slides.h"
#include "kernels/conv/direct/walks.h"
#include "kernels/conv/weight_blocks.h"
#include "kernels/gemm/packing.h"

namespace mkldnn_ext::kernels::TIER {

class Depthwise {
 public:
  Depthwise(const Convolution& conv, Pass pass, const DepthwisePlan& plan)
      : conv_(conv),
        plan_(plan),
        from_(pass == Pass::forward ? conv.x : conv.y),
        to_(pass == Pass::forward ? conv.y : conv.x),
        saved_x_(pass == Pass::weight_gradient ? conv.x : conv.saved_x),
        gradient_(pass == Pass::weight_gradient ? conv.weights : conv.weight_gradient),
        gather_(conv.window, to_.size, pass != Pass::forward) {
    if (pass != Pass::weight_gradient) epilogue_.emplace(conv, to_, boxes_.count(), plan.box.samples == 1);
    for (const Walk& walk : walks_) {
      list_slides(walk, slides_.emplace_back());
      for (const Slide& slide : slides_.back()) reaches_.push_back(slide.reach);
    }
    std::ranges::sort(reaches_);
    reaches_.erase(std::unique(reaches_.begin(), reaches_.end()), reaches_.end());
  }

  void run() {
    if (epilogue_) {
      const int64_t panels = ceil_div(to_.channels, kPanel);
      packed_ = Scratch(panels * panel_floats_);
      parallel_tasks(threads_for(3.0 * panels * panel_floats_, plan_.threads), panels, 0, [&](int64_t p, float*) {
        pack_panel(conv_.weights, taps_, piece(to_.channels, kPanel, p), {0, 1}, packed_.data() + p * panel_floats_,
                   kPanel);
      });
    }
    const int64_t blocks = ceil_div(to_.channels, plan_.channels), panels = ceil_div(plan_.channels, kPanel);
    if (!gradient_.data) {
      parallel_tasks(plan_.threads, blocks * boxes_.count(), layout_.floats, [&](int64_t task, float* scratch) {
        run_box(task / blocks, block(task % blocks), (task + 1) / blocks, block((task + 1) % blocks), scratch, nullptr);
      });
    } else {
      reduce_weight_blocks(
          plan_, {blocks, panels * panel_floats_, layout_.floats, panels}, boxes_.count(),
          [&](int64_t b, Range boxes, float* result, float* scratch) {
            fill(result, 0, panels * panel_floats_);
            for (int64_t i = boxes.first; i < boxes.end(); i++) run_box(i, block(b), i + 1, block(b), scratch, result);
          },
          [&](int64_t b, int64_t p, const float* result) {
            const Range k = overlap(block(b), {block(b).first + p * kPanel, kPanel});
            if (k.count) unpack_panel(result + p * panel_floats_, kPanel, kPanel, taps_, k, {0, 1}, gradient_);
          });
    }
    if (epilogue_) epilogue_->finish();
  }

 private:
  static constexpr int64_t kGroupWork = 12;  // a group of eight pixels takes as long as staging so many vectors

  // What a thread keeps while it runs a box.
  struct Progress {
    Lookahead ahead;
    std::vector<int64_t> staged;                   // the number of the input's row in each slot of the ring
    std::vector<std::pair<Box, int64_t>> claimed;  // the rows that a line has yet to stage, and their slots
    std::vector<Slide> slides;
    std::vector<PanelWriter> writers;
  };

  Range block(int64_t i) const { return piece(to_.channels, plan_.channels, i); }

  void list_slides(const Walk& walk, std::vector<Slide>& slides) const {
    const auto& row = walk.phases[2]->taps;
    const int64_t count = std::ssize(row), step = gather_.axes[2].step;
    const bool adjacent = count > 1 && row[1].offset - row[0].offset == 1;
    const int64_t classes = adjacent ? step : 1, most = adjacent ? even_size(ceil_div(count, step), kMostSlideTaps) : 1;
    const Segment* segments = walk.segments.data();
    for (const auto& depth : walk.phases[0]->taps) {
      for (const auto& height : walk.phases[1]->taps) {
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
    const int64_t d = line.axis[0].first = line.axis[0].first * gather_.axes[0].step + reach[0];
    const int64_t h = line.axis[1].first = line.axis[1].first * gather_.axes[1].step + reach[1];
    if (d < 0 || d >= from_.size[0] || h < 0 || h >= from_.size[1]) return;
    body(line, (line.samples.first * from_.size[0] + d) * from_.size[1] + h,
         d % layout_.depth * layout_.height + h % layout_.height);
  }

  void run_box(int64_t index, Range channels, int64_t next, Range next_channels, float* scratch, float* result) const {
    thread_local Progress progress;
    Progress& own = progress;
    const Box box = boxes_[index];
    own.staged.assign(layout_.depth * layout_.height, -1), own.writers.clear();
    if (epilogue_)
      for_blocks(channels, kPanel, [&](Range k) { own.writers.emplace_back(*epilogue_, index, box.samples.first, k); });
    float* const sums = layout_.sums.in(scratch);
    fill(sums, 0, layout_.sums.floats);

    // Each line runs once the next is known, whose memory it fetches.
    std::optional<Box> current;
    const auto advance = [&](const std::optional<Box>& line, Range its_channels, bool in_this_box) {
      if (current) {
        claim_slots(*current, own);
        own.ahead.clear();
        if (line) look_ahead(*line, its_channels, in_this_box, own);
        own.ahead.pace(work_of(*current, own.claimed.size()) * ceil_div(channels.count, kLanes));
        stage(*current, channels, scratch, own);
        run_line(*current, channels, scratch, own);
      }
      current = line;
    };
    boxes_.for_rows(box, [&](const Point& row) { advance(line_at(row, box.axis[2]), channels, true); });
    const Box after = boxes_[next];
    const Point first{after.samples.first, {after.axis[0].first, after.axis[1].first}, 0};
    advance(next < boxes_.count() ? std::optional(line_at(first, after.axis[2])) : std::nullopt, next_channels, false);

    for (PanelWriter& writer : own.writers) writer.finish();
    for (int64_t i = 0; i < layout_.sums.floats; i += kLanes) add_to(result + i, load(sums + i));
  }

  void claim_slots(const Box& line, Progress& own) const {
    own.claimed.clear();
    for (const auto& reach : reaches_) {
      with_input_row(line, reach, [&](const Box& row, int64_t number, int64_t slot) INLINE_LAMBDA {
        if (std::exchange(own.staged[slot], number) != number) own.claimed.emplace_back(row, slot);
      });
    }
  }

  // For one vector of channels. Each group of pixels fetches once for its results, and once for each slide of the
  // weight gradient.
  double work_of(const Box& line, int64_t staged_rows) const {
    const int64_t fetches = !!epilogue_ * walks_.size() + !!gradient_.data * reaches_.size() * gather_.phases[2].size();
    return kGroupWork * fetches * ceil_div(line.points(), 8) +
           fetches_in_staging_ * staged_rows * gather_.axes[2].step * line.points();
  }

  void stage(const Box& line, Range channels, float* scratch, Progress& own) const {
    for (const auto& [row, slot] : own.claimed) {
      input_rows_.stage(from_, row, channels, layout_.ring.in(scratch) + slot * layout_.row, 0,
                        fetches_in_staging_ ? &own.ahead : nullptr);
    }
    if (gradient_.data) result_lines_.stage(saved_x_, line, channels, layout_.x.in(scratch));
  }

  void look_ahead(const Box& line, Range channels, bool in_this_box, Progress& own) const {
    for (const auto& reach : reaches_) {
      with_input_row(line, reach, [&](const Box& row, int64_t number, int64_t slot) INLINE_LAMBDA {
        if (!in_this_box || own.staged[slot] != number) input_rows_.look_ahead(from_, row, channels, own.ahead);
      });
    }
    if (gradient_.data && !(epilogue_ && epilogue_->fused))
      result_lines_.look_ahead(saved_x_, line, channels, own.ahead);
    if (epilogue_) epilogue_->look_ahead(result_lines_, line, channels, own.ahead);
  }

  void run_line(const Box& line, Range channels, float* scratch, Progress& own) const {
    const Extent &step = gather_.result_step, &x_strides = result_lines_.strides();
    const int64_t input_step = input_rows_.point_stride(2), x_step = step[2] * x_strides[2];
    const bool direct = epilogue_ && epilogue_->is_plain() && !epilogue_->streamed && channels.count % kLanes == 0;
    const int lines = own.ahead.lines_during(kGroupWork);
    for (size_t w = 0; w < walks_.size(); w++) {
      const int64_t count = walks_[w].within(line).points();
      if (count == 0) continue;
      own.slides.clear();
      for (const Slide& slide : slides_[w]) {
        with_input_row(line, slide.reach, [&](const Box&, int64_t, int64_t slot) INLINE_LAMBDA {
          own.slides.emplace_back(slide).input += slot * layout_.row;
        });
      }
      Extent at;
      const float* x = layout_.x.in(scratch);
      for (int d = 0; d < 3; d++)
        at[d] = line.axis[d].first * step[d] + walks_[w].phases[d]->first,
        x += walks_[w].phases[d]->first * x_strides[d];
      const int64_t first = (line.samples.first * volume(to_.size) + pixel_at(to_, at)) * to_.pitch;
      for_blocks({0, count}, layout_.run, [&](Range run) {
        const float* const input = layout_.ring.in(scratch) + run.first * input_step;
        if (gradient_.data) {
          correlate_row(input, input_step, run.count, x + run.first * x_step, x_step, own.slides, channels.count,
                        {layout_.sums.in(scratch), panel_floats_}, own.ahead, lines);
        }
        if (!epilogue_) return;
        const int64_t place = first + run.first * to_step_;
        const SlideResults to = direct ? SlideResults{{address<float>(to_, 0, 0) + place + channels.first, kPanel},
                                                      to_step_,
                                                      conv_.bias ? conv_.bias + channels.first : nullptr}
                                       : SlideResults{{layout_.values.in(scratch), layout_.run * kPanel}};
        slide_row(input, input_step, run.count, {packed_.data() + channels.first * taps_, panel_floats_}, own.slides,
                  channels.count, to, own.ahead, lines);
        for (size_t p = 0; p < own.writers.size() && !direct; p++)
          own.writers[p].take(to.values.of(p * kPanel), place, rows_.data(), run.count);
      });
    }
  }

  const Convolution& conv_;
  const DepthwisePlan& plan_;
  const Input& from_;
  const Image& to_;
  const Input& saved_x_;
  const Weights& gradient_;
  const Gather gather_;
  // A forward pass multiplies too briefly to hide the wait for memory.
  const bool fetches_in_staging_ = &from_ == &conv_.x && is_far(from_);
  const int64_t taps_ = volume(conv_.window.kernel), panel_floats_ = taps_ * kPanel;
  const DepthwiseScratch layout_{plan_, kRegisters, gather_, taps_, gradient_.data != nullptr};
  const Boxes boxes_{to_.batch, gather_.axes, plan_.box, 1};
  // These two stage single rows of the input, and the results of single lines.
  const BoxSize line_{1, {1, 1, plan_.box.size[2]}};
  const Boxes input_rows_{
      to_.batch, {Axis{from_.size[0], 1, 0, 0}, Axis{from_.size[1], 1, 0, 0}, gather_.axes[2]}, line_, layout_.pitch};
  const Boxes result_lines_{to_.batch, gather_.result_axes(), line_, layout_.pitch};
  const std::vector<Walk> walks_ =
      walks(gather_, conv_.window.kernel, {0, 0, layout_.pitch}, input_rows_.low_offset(), kPanel);
  const int64_t to_step_ = gather_.result_step[2] * to_.pitch;
  const std::vector<int64_t> rows_ = multiples(layout_.run, to_step_);
  std::vector<std::array<int64_t, 2>> reaches_;  // of all slides, once each
  std::vector<std::vector<Slide>> slides_;
  std::optional<Epilogue> epilogue_;
  Scratch packed_;
};

}  // namespace mkldnn_ext::kernels::TIER
