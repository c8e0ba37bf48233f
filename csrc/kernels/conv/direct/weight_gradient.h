// The direct weight gradient. The GEMM's rows are pairs of a tap and a channel of x, its lanes are channels of y, and
// its sum runs over the pixels of a box, with a segment for each row of them. A clipped plan has a GEMM for each tap,
// on the pixels at which that tap meets no padding.
//
// In a 16-bit format a task has two boxes, and each word holds the same place of both. Paired products need a
// window of one tap, so that a channel has one correction. Their sum is the whole box, filled up with zeros.
#pragma once

#include "kernels/conv/direct/narrow_groups.h"
#include "kernels/conv/direct/plan.h"
#include "kernels/conv/driver.h"
#include "kernels/conv/guards/witnesses.h"
#include "kernels/conv/tap_lists.h"

namespace mkldnn_ext::kernels::TIER {

class DirectWeightGradient final : public BoxKernel {
 public:
  using BoxKernel::BoxKernel;

  Verdict run() {
    if (is_clipped(plan_)) input_ = plain_.emplace(conv_.x, Dtype::f32).image();
    const auto multiply = [&] {
      const int64_t blocks = ceil_div(panels_.count(), plan_.result_block) * x_blocks_;
      sum_weight_gradient({x_boxes_, y_boxes_, blocks, layout_.floats, terms_per_word(plan_.format)},
                          {plan_.result_block, panel_floats_, plan_.input_block});
    };
    if (is_scaled(plan_.format)) {
      const int64_t boxes = terms_per_word(plan_.format), pixels = boxes * plan_.box.points();
      const PatchGrid patches{y_boxes_, {1, 1, 1}, pixels, plan_.box.points()};
      x_energies_.emplace(conv_.x.channels, patches, boxes * plan_.box.staged_pixels(axes_));
      y_energies_.emplace(conv_.y.channels, patches, pixels);
      const float limit = patch_contrast_limit(plan_.format, pixels, conv_.precision);
      return Witnesses(conv_, plan_, *x_energies_, *y_energies_, limit).guard(multiply);
    }
    multiply();
    // In a pointwise layer, x is filled up with zeros wherever y is.
    return is_bf16(plan_.format) && !conv_.window.is_pointwise() ? check_finite_gradient() : Verdict::done;
  }

 private:
  Range panels_of(int64_t block) const { return piece(panels_.count(), plan_.result_block, block / x_blocks_); }
  Range rows_of(int64_t block) const { return piece(inputs_, plan_.input_block, block % x_blocks_); }
  Range writes(int64_t block) const override { return panels_.writes(panels_of(block)); }
  Range reads(int64_t block) const override {
    return conv_.groups > 1 ? panels_.reads(panels_of(block)) : rows_of(block);
  }

  std::pair<WeightPanel, int64_t> gradient_panel(int64_t block, int64_t i) const override {
    const Range panels = panels_of(block), lanes = i < panels.count ? panels_.writes(panels.first + i) : Range{};
    return {{conv_.weight_gradient, lanes, rows_of(block), taps_}, width_};
  }

  void stage(const Task& task) const override {
    const int64_t block = task.place.block;
    const Range panels = panels_of(block);
    // One block of the other operand measures the energies.
    const Energies* const of_x = x_energies_ && block < x_blocks_ ? &*x_energies_ : nullptr;
    const Energies* const of_y = y_energies_ && block % x_blocks_ == 0 ? &*y_energies_ : nullptr;
    if (!plain_) stage_words(task, x_boxes_, input_, reads(block), task.scratch, x_units(task), of_x);
    for (int64_t i = 0; i < panels.count && !reads_y_in_place_; i++) {
      stage_words(task, y_boxes_, conv_.y, panels_.writes(panels.first + i),
                  layout_.y.in(task.scratch) + i * layout_.y_panel, y_units(task, i), of_y);
    }
  }

  // Those of one pixel's pitch are followed by as many corrections.
  float* x_units(const Task& task) const { return layout_.x_units.in(task.scratch); }
  float* y_units(const Task& task, int64_t panel) const {
    return layout_.y_units.in(task.scratch) + panel * scale_floats(plan_.format) * width_;
  }

  void stage_words(const Task& task, const Boxes& boxes, const Input& image, Range channels, float* to, float* units,
                   const Energies* energies) const {
    const Format format = plan_.format;
    if (format == Format::f32) return boxes.stage(image, task.box, channels, to);
    const int64_t floats = boxes.staged_floats(), box_floats = is_bf16(format) ? floats / 2 : floats;
    float* const first = is_16_bit(format) ? layout_.two_boxes.in(task.scratch) : to;
    for (int64_t i = 0; i < terms_per_word(format); i++) {
      const int64_t index = task.place.box + i;
      float* const copy = first + i * box_floats;
      if (index == boxes.count() || boxes[index].points() < boxes.most_points()) fill(copy, 0, box_floats);
      if (index == boxes.count()) break;
      if (is_scaled(format)) boxes.stage(image, boxes[index], channels, copy);
      if (is_bf16(format)) boxes.in_halves().stage<Bf16>(image, boxes[index], channels, copy);
    }
    if (is_bf16(format))
      return interleave(reinterpret_cast<Bf16*>(first), reinterpret_cast<Bf16*>(first) + floats, to, floats);
    const int64_t pitch = boxes.strides()[2], rows = boxes.staged_pixels();
    for_vectors(channels.count, [&](int64_t c, auto lanes) INLINE_LAMBDA {
      const QuantizedColumn column =
          is_16_bit(format) ? quantize_two_columns(first + c, first + floats + c, pitch, rows, to + c)
                            : quantize_column(format, to + c, pitch, rows, splat(1 / kPrescale), to + c, pitch);
      column.store_scales(format, units + c, pitch);
      if (energies)
        store(energies->of(task.place.box / terms_per_word(format)) + channels.first + c, column.squares, lanes);
    });
  }

  void compute(const Task& task) const override {
    const Range rows = rows_of(task.place.block);
    const int64_t panels = panels_of(task.place.block).count;
    thread_local Lists thread_lists;
    Lists& lists = thread_lists;
    if (task.is_first) list_rows(rows.count, lists);
    const float* const x = task.scratch - reads(task.place.block).first;
    if (plain_) {
      if (task.is_first) fill(task.sums, 0, panels * panel_floats_);
      for (int64_t tap = 0; tap < taps_; tap++) multiply_tap(task, tap, lists);
    } else if (plan_.format == Format::paired) {
      lists.segments.assign(1, {});
      multiply(task, lists, x, layout_.x_pitch, plan_.box.points(), 0);
    } else {
      Box box = task.box;
      if (is_16_bit(plan_.format) && task.place.box + 1 < x_boxes_.count()) widen(box, x_boxes_[task.place.box + 1]);
      lists.segments.clear();
      x_boxes_.for_rows(box, [&](const Point& row) { lists.segments.push_back({row.staged, y_offset(box, row)}); });
      multiply(task, lists, x, x_boxes_.point_stride(2), box.axis[2].count, 0);
    }
    for (int64_t i = 0; i < panels && task.is_last && panels_.is_lanewise; i++) {
      const int64_t lanes = gradient_panel(task.place.block, i).first.lanes.count;
      arrange_by_lanes(task.sums + i * panel_floats_, taps_, inputs_, width_, lanes, false, /*undo=*/true);
    }
  }

  struct Lists {
    std::vector<int64_t> rows, channels;  // of the GEMM: their offsets in x, and their channels in the block
    std::vector<Segment> segments;
  };

  void list_rows(int64_t channels, Lists& lists) const {
    lists.rows.clear();
    lists.channels.clear();
    for (int64_t tap = 0; tap < (plain_ ? 1 : taps_); tap++) {
      const int64_t offset = x_boxes_.tap_offset(conv_.window, tap);
      for (int64_t c = 0; c < channels; c++) lists.rows.push_back(offset + c);
      for (int64_t c = 0; c < channels && x_energies_; c++) lists.channels.push_back(c);
    }
  }

  // Makes a box cover the staged places of another too.
  static void widen(Box& box, const Box& other) {
    box.samples.count = std::max(box.samples.count, other.samples.count);
    for (int d = 0; d < 3; d++) box.axis[d].count = std::max(box.axis[d].count, other.axis[d].count);
  }

  int64_t y_offset(const Box& box, const Point& row) const {
    if (reads_y_in_place_) return offset_at(conv_.y, row.sample, row.at);
    int64_t pixel = row.sample - box.samples.first;
    for (int d = 0; d < 3; d++) pixel = pixel * plan_.box.size[d] + row.at[d] - box.axis[d].first;
    return pixel * width_;
  }

  void multiply_tap(const Task& task, int64_t tap, Lists& lists) const {
    const Extent &stride = conv_.window.stride, reach = conv_.window.reach(tap);
    Box part = task.box;
    for (int d = 0; d < 3; d++)
      part.axis[d] = overlap(part.axis[d], inside(reach[d], stride[d], conv_.y.size[d], input_.size[d]));
    if (part.points() == 0) return;
    lists.segments.clear();
    x_boxes_.for_rows(part, [&](const Point& row) {
      Extent at = reach;
      for (int d = 0; d < 3; d++) at[d] += row.at[d] * stride[d];
      lists.segments.push_back({offset_at(input_, row.sample, at), y_offset(task.box, row)});
    });
    multiply(task, lists, plain_->words(), stride[2] * input_.pitch, part.axis[2].count, tap * std::ssize(lists.rows));
  }

  // One GEMM for each panel, into the sums from `first_row` on. Pixels of x are `x_step` apart.
  void multiply(const Task& task, Lists& lists, const float* x, int64_t x_step, int64_t length,
                int64_t first_row) const {
    const int64_t y_step = reads_y_in_place_ ? conv_.y.pitch : width_;
    length = join_segments(lists.segments, length, std::ssize(lists.segments), {x_step, y_step});
    const Range panels = panels_of(task.place.block);
    for (int64_t i = 0; i < panels.count; i++) {
      const Range lanes = panels_.writes(panels.first + i);
      const int64_t first_channel = panels_.reads(panels.first + i).first + rows_of(task.place.block).first;
      const float* const y = reads_y_in_place_ ? static_cast<const float*>(conv_.y.data) + lanes.first
                                               : layout_.y.in(task.scratch) + i * layout_.y_panel;
      float* const sums = task.sums + i * panel_floats_ + first_row * width_;
      const ListedGemm g{.format = plan_.format,
                         .a = {x + first_channel,
                               std::ssize(lists.rows),
                               lists.rows.data(),
                               x_step,
                               {x_units(task), layout_.x_pitch},
                               lists.channels.data()},
                         .b = {y, lanes.count, y_step, {y_units(task, i), width_}},
                         .c = {sums, sum_rows_.data(), task.is_first && !plain_ ? nullptr : sums, width_},
                         .sum = {length, lists.segments},
                         .ahead = &task.ahead,
                         .copies = layout_.copies.in(task.scratch)};
      panels_.is_lanewise ? narrow_gradient(g, inputs_) : gemm(g);
    }
  }

  const Panels panels_{inputs_, results_, conv_.groups, kRegisters};
  // Unless it needs converting, or its rows would crowd few cache sets.
  const bool reads_y_in_place_ = plan_.format == Format::f32 && conv_.y.dtype == Dtype::f32 && conv_.y.is_plain() &&
                                 panels_.results % kLanes == 0 && conv_.y.pitch % kCrowdedPitch != 0;
  const Axes axes_ = window_axes(conv_.window, conv_.y.size);
  const DirectGradientScratch layout_{plan_, panels_, plan_.box.staged_pixels(axes_), !reads_y_in_place_};
  const Boxes x_boxes_{conv_.y.batch, axes_, plan_.box, layout_.x_pitch};
  const Boxes y_boxes_{conv_.y.batch, window_axes({}, conv_.y.size), plan_.box, panels_.width};
  const int64_t width_ = panels_.width, x_blocks_ = ceil_div(inputs_, plan_.input_block);
  const int64_t panel_floats_ = taps_ * plan_.input_block * width_;
  const std::vector<int64_t> sum_rows_ = multiples(taps_ * plan_.input_block, width_);
  std::optional<Plain> plain_;
  std::optional<Energies> x_energies_, y_energies_;
};

}  // namespace mkldnn_ext::kernels::TIER
