// Depthwise convolution, whose time goes into moving memory. So both gradients come from one staged copy of grad_y: a
// box of x gathers its own gradient from it, and adds what it gives to the weight's.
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
    for (const Walk& walk : walks_) list_slides(walk, slides_.emplace_back());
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
  static constexpr int64_t kRunPixels = DepthwiseScratch::kRunPixels;

  Range block(int64_t i) const { return piece(to_.channels, plan_.channels, i); }

  // A 1x1 layer reads each value once, so a copy would gain nothing.
  bool reads_in_place(const Input& image) const {
    return conv_.window.is_pointwise() && from_.size == to_.size && image.dtype == Dtype::f32 && image.is_plain() &&
           image.channels % kLanes == 0;
  }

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

  // A piece of a row of results, at a block's first channel.
  struct RowRun {
    int64_t input, x, result, count;  // offsets into the two staged copies and the result
    const std::vector<Slide>* list;
    Range slides;
  };

  // The runs of a box, which all its panels share. A run leaves out the slides whose whole row is padding.
  void list_runs(const Box& box, std::vector<RowRun>& runs, std::vector<Slide>& kept) const {
    runs.clear(), kept.clear();
    const Extent &step = gather_.result_step, &x_strides = result_boxes_.strides();
    boxes_.for_rows(box, [&](const Point& row) {
      const auto is_inside = [&](const Slide& s) {
        const int64_t depth = row.at[0] * gather_.axes[0].step + s.reach[0],
                      height = row.at[1] * gather_.axes[1].step + s.reach[1];
        return depth >= 0 && depth < from_.size[0] && height >= 0 && height < from_.size[1];
      };
      for (size_t w = 0; w < walks_.size(); w++) {
        const auto& phases = walks_[w].phases;
        const int64_t count = overlap(box.axis[2], phases[2]->points).count;
        if (count == 0 || row.at[0] >= phases[0]->points.count || row.at[1] >= phases[1]->points.count) continue;
        const std::vector<Slide>& all = slides_[w];
        const bool whole = all.empty() || (is_inside(all.front()) && is_inside(all.back()));
        const int64_t before = kept.size();
        if (!whole) std::ranges::copy_if(all, std::back_inserter(kept), is_inside);
        const Range slides = whole ? Range{0, std::ssize(all)} : Range{before, std::ssize(kept) - before};
        Extent at;
        int64_t x = (row.sample - box.samples.first) * plan_.box.size[0] * step[0] * x_strides[0];
        for (int d = 0; d < 3; d++) {
          at[d] = row.at[d] * step[d] + phases[d]->first;
          x += (at[d] - box.axis[d].first * step[d]) * x_strides[d];
        }
        const int64_t pixel = row.sample * volume(to_.size) + pixel_at(to_, at);
        const int64_t input = plain_input_ ? pixel * from_.pitch : row.staged;
        if (plain_x_) x = pixel * saved_x_.pitch;
        for_blocks({0, count}, kRunPixels, [&](Range run) {
          runs.push_back({input + run.first * input_step_, x + run.first * x_step_,
                          pixel * to_.pitch + run.first * to_step_, run.count, whole ? &all : &kept, slides});
        });
      }
    });
  }

  void run_box(int64_t index, Range channels, int64_t next, Range next_channels, float* scratch, float* result) const {
    float *const staged = layout_.staged.in(scratch), *const values = layout_.values.in(scratch);
    float *const staged_x = layout_.x.in(scratch), *const sums = layout_.sums.in(scratch);
    const Box box = boxes_[index];
    if (!plain_input_) boxes_.stage(from_, box, channels, staged);
    if (result && !plain_x_) result_boxes_.stage(saved_x_, box, channels, staged_x);
    const float* const input = plain_input_ ? address<float>(from_, 0, 0) + channels.first : staged;
    const float* const x = plain_x_ ? address<float>(saved_x_, 0, 0) + channels.first : staged_x;
    thread_local struct {
      Lookahead ahead;
      std::vector<RowRun> runs;
      std::vector<Slide> kept;
    } own;
    auto& [ahead, runs, kept] = own;
    list_runs(box, runs, kept);
    ahead.clear();
    boxes_.look_ahead(from_, next, next_channels, ahead);
    if (result && !(epilogue_ && epilogue_->fused)) result_boxes_.look_ahead(saved_x_, next, next_channels, ahead);
    if (epilogue_) epilogue_->look_ahead(result_boxes_, next, next_channels, ahead);
    ahead.pace(1.0 * box.points() * walks_.size() * ceil_div(channels.count, kLanes) * (!!result + !!epilogue_));
    const int lines = ahead.lines_during(8);

    for (int64_t c = 0; c < channels.count; c += kPanel) {
      const Range k = overlap(channels, {channels.first + c, kPanel});
      std::optional<PanelWriter> writer;
      if (epilogue_) writer.emplace(*epilogue_, index, box.samples.first, k);
      const bool direct = writer && epilogue_->is_plain() && !epilogue_->streamed && k.count % kLanes == 0;
      const float* const bias = conv_.bias ? conv_.bias + k.first : nullptr;
      if (result) fill(sums, 0, panel_floats_);
      for (const RowRun& run : runs) {
        const std::span<const Slide> slides(run.list->data() + run.slides.first, run.slides.count);
        const float* const first = input + run.input + c;
        if (result)
          correlate_row(first, input_step_, run.count, x + run.x + c, x_step_, slides, k.count, sums, ahead, lines);
        if (!writer) continue;
        const SlideResults to = direct ? SlideResults{address<float>(to_, 0, 0) + run.result + k.first, to_step_, bias}
                                       : SlideResults{values};
        slide_row(first, input_step_, run.count, packed_.data() + k.first * taps_, slides, k.count, to, ahead, lines);
        if (!direct) writer->take(values, run.result, rows_.data(), run.count);
      }
      if (writer) writer->finish();
      for (int64_t i = 0; result && i < panel_floats_; i += kLanes) add_to(result + c * taps_ + i, load(sums + i));
    }
  }

  const Convolution& conv_;
  const DepthwisePlan& plan_;
  const Input& from_;
  const Image& to_;
  const Input& saved_x_;
  const Weights& gradient_;
  const Gather gather_;
  const int64_t taps_ = volume(conv_.window.kernel), panel_floats_ = taps_ * kPanel;
  const DepthwiseScratch layout_{plan_, kRegisters, plan_.box.staged_pixels(gather_.axes),
                                 gradient_.data ? plan_.box.staged_pixels(gather_.result_axes()) : 0, taps_};
  const Boxes boxes_{to_.batch, gather_.axes, plan_.box, layout_.pitch};
  const Boxes result_boxes_{to_.batch, gather_.result_axes(), plan_.box, layout_.pitch};
  const std::vector<Walk> walks_ = walks(gather_, conv_.window.kernel, boxes_.strides(), boxes_.low_offset(), kPanel);
  const bool plain_input_ = reads_in_place(from_), plain_x_ = gradient_.data && reads_in_place(saved_x_);
  // From one result of a row to the next.
  const int64_t input_step_ = plain_input_ ? from_.pitch : boxes_.point_stride(2),
                x_step_ = plain_x_ ? saved_x_.pitch : gather_.result_step[2] * result_boxes_.strides()[2],
                to_step_ = gather_.result_step[2] * to_.pitch;
  const std::vector<int64_t> rows_ = multiples(kRunPixels, to_step_);
  std::vector<std::vector<Slide>> slides_;
  std::optional<Epilogue> epilogue_;
  Scratch packed_;
};

}  // namespace mkldnn_ext::kernels::TIER
