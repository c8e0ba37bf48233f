// The weight gradient of a direct convolution. The GEMM's rows are (tap, input channel) pairs, its lanes are output
// channels, and its sum runs over the pixels of a box. For bf16 products, two boxes are summed side by side.
#pragma once

#include "kernels/conv/direct/narrow_groups.h"
#include "kernels/conv/direct/walks.h"
#include "kernels/conv/weight_blocks.h"
#include "kernels/gemm/packing.h"

namespace mkldnn_ext::kernels::TIER {

class DirectWeightGradient {
 public:
  DirectWeightGradient(const Convolution& conv, const DirectGradientPlan& plan)
      : conv_(conv), plan_(plan), panels_(conv.x.channels, conv.y.channels, conv.groups, kRegisters) {
    if (plan.clipped) plain_x_.emplace(conv.x, Dtype::f32);
  }

  void run() const {
    const WeightBlocks blocks{ceil_div(panels_.count(), plan_.panels) * c_blocks_, plan_.panels * panel_floats_,
                              layout_.floats, plan_.panels * pieces_};
    reduce_weight_blocks(
        plan_, blocks, ceil_div(x_boxes_.count(), paired() ? 2 : 1),
        [&](int64_t block, Range boxes, float* result, float* scratch) { sum(block, boxes, result, scratch); },
        [&](int64_t block, int64_t i, float* result) {
          write(block, i / pieces_, i % pieces_, result + i / pieces_ * panel_floats_);
        });
  }

 private:
  bool paired() const { return is_bf16(plan_.product); }
  Range panels_of(int64_t block) const { return piece(panels_.count(), plan_.panels, block / c_blocks_); }
  Range channels_of(int64_t block) const { return piece(panels_.reduced, plan_.channels, block % c_blocks_); }

  // Stages boxes `index` and `index + 1` so that each float holds the same place of both.
  static void stage_pair(const Boxes& boxes, const Input& x, int64_t index, Range channels, float* to, float* halves) {
    const int64_t floats = boxes.staged_floats();
    const Boxes narrow = boxes.in_halves();
    for (int64_t i = 0; i < 2; i++) {
      float* const half = halves + i * floats / 2;
      const bool exists = index + i < boxes.count();
      if (!exists || boxes[index + i].points() < boxes.most_points()) fill(half, 0, floats / 2);
      if (exists) narrow.stage<Bf16>(x, boxes[index + i], channels, half);
    }
    const Bf16* const first = reinterpret_cast<const Bf16*>(halves);
    interleave(first, first + floats, to, floats);
  }

  void sum(int64_t block, Range own_boxes, float* result, float* scratch) const {
    const Input &x = conv_.x, &y = conv_.y;
    const Range own = panels_of(block), c = channels_of(block);
    const Range x_channels = conv_.groups > 1 ? panels_.reads(own) : c, y_channels = panels_.writes(own);
    float *const staged = layout_.x.in(scratch), *const grads = layout_.y.in(scratch);
    if (paired()) fill(grads, 0, layout_.floats - layout_.y.first);
    if (plain_x_) fill(result, 0, own.count * panel_floats_);
    std::vector<int64_t> a_rows;
    for (int64_t t = 0; t < (plain_x_ ? 1 : taps_); t++) {
      const int64_t offset = x_boxes_.tap_offset(conv_.window, t);
      for (int64_t j = 0; j < c.count; j++) a_rows.push_back(offset + j);
    }
    std::vector<Segment> segments;
    thread_local Lookahead ahead;
    const int64_t step = paired() ? 2 : 1, y_pitch = reads_y_in_place_ ? y.pitch : width_;
    const auto y_panel = [&](int64_t p) {
      return reads_y_in_place_ ? address<float>(y, 0, 0) + panels_.writes(p).first
                               : grads + (p - own.first) * layout_.y_panel;
    };

    // One GEMM for each panel, into the rows from `first_row` on.
    const auto multiply = [&](const float* a, int64_t a_step, int64_t length, int64_t first_row, bool accumulate) {
      join_segments(segments, length, std::ssize(segments), {a_step, y_pitch});
      for (int64_t p = own.first; p < own.end(); p++) {
        float* const sums = result + (p - own.first) * panel_floats_ + first_row * width_;
        const Gemm g{.a = a + panels_.reads(p).first + c.first,
                     .a_rows = a_rows.data(),
                     .a_step = a_step,
                     .b = y_panel(p),
                     .b_step = y_pitch,
                     .c = sums,
                     .c_rows = c_rows_.data(),
                     .rows = std::ssize(a_rows),
                     .lanes = panels_.writes(p).count,
                     .segments = segments.data(),
                     .segment_count = std::ssize(segments),
                     .length = length,
                     .ahead = &ahead,
                     .product = plan_.product,
                     .start = accumulate ? sums : nullptr,
                     .start_pitch = width_,
                     .group = panels_.lane_group(),
                     .copies = layout_.copies.in(scratch)};
        g.group ? narrow_gemm<true>(g) : gemm(g);
      }
    };

    for (int64_t index = own_boxes.first * step; index < own_boxes.end() * step; index += step) {
      Box box = x_boxes_[index];
      if (paired()) {
        stage_pair(x_boxes_, x, index, x_channels, staged, layout_.x_halves.in(scratch));
        for (int64_t p = own.first; p < own.end(); p++)
          stage_pair(y_boxes_, y, index, panels_.writes(p), y_panel(p), layout_.y_halves.in(scratch));
        box = index + 1 < x_boxes_.count() ? union_of(box, x_boxes_[index + 1]) : box;
      } else {
        if (!plain_x_) x_boxes_.stage(x, box, x_channels, staged);
        for (int64_t p = own.first; p < own.end() && !reads_y_in_place_; p++)
          y_boxes_.stage(y, box, panels_.writes(p), y_panel(p));
      }
      ahead.clear();
      for (int64_t next = index + step; next < index + 2 * step; next++) {
        x_boxes_.look_ahead(plain_x_ ? plain_x_->image() : x, next, x_channels, ahead);
        y_boxes_.look_ahead(y, next, y_channels, ahead);
      }
      ahead.pace(1.0 * box.points() * taps_ * c.count * ceil_div(y_channels.count, kLanes));
      const auto y_offset = [&](const Point& row) {
        if (reads_y_in_place_) return (row.sample * volume(y.size) + pixel_at(y, row.at)) * y.pitch;
        int64_t pixel = row.sample - box.samples.first;
        for (int d = 0; d < 3; d++) pixel = pixel * plan_.box.size[d] + row.at[d] - box.axis[d].first;
        return pixel * width_;
      };
      if (!plain_x_) {
        segments.clear();
        x_boxes_.for_rows(box, [&](const Point& row) { segments.push_back({row.staged, y_offset(row)}); });
        multiply(staged - x_channels.first, x_boxes_.point_stride(2), box.axis[2].count, 0,
                 index != own_boxes.first * step);
        continue;
      }
      const Window& w = conv_.window;
      const Extent strides = strides_of(x, plain_x_->word_pitch());
      for (int64_t t = 0; t < taps_; t++) {
        Box part = box;
        Extent reach;
        for (int64_t d = 2, tap = t; d >= 0; tap /= w.kernel[d--]) {
          reach[d] = tap % w.kernel[d] * w.dilation[d] - w.padding[d];
          part.axis[d] = overlap(part.axis[d], inside(reach[d], w.stride[d], y.size[d], x.size[d]));
        }
        if (part.points() == 0) continue;
        segments.clear();
        x_boxes_.for_rows(part, [&](const Point& row) {
          int64_t a = row.sample * x.size[0] * strides[0];
          for (int d = 0; d < 3; d++) a += (row.at[d] * w.stride[d] + reach[d]) * strides[d];
          segments.push_back({a, y_offset(row)});
        });
        multiply(plain_x_->words(), w.stride[2] * strides[2], part.axis[2].count, t * c.count, true);
      }
    }
  }

  // The staged places that either of two boxes fills.
  static Box union_of(Box first, const Box& second) {
    first.samples.count = std::max(first.samples.count, second.samples.count);
    for (int d = 0; d < 3; d++) first.axis[d].count = std::max(first.axis[d].count, second.axis[d].count);
    return first;
  }

  void write(int64_t block, int64_t i, int64_t index, float* panel) const {
    const Range own = panels_of(block), c = channels_of(block);
    const Range part = pieces_ > 1 ? piece(c.count, kPieceChannels, index) : Range{0, c.count};
    if (i >= own.count || part.count <= 0) return;
    const Range k = panels_.writes(own.first + i);
    if (panels_.lanewise) arrange_by_lanes(panel, taps_, c.count, width_, k.count, false, /*undo=*/true);
    unpack_panel(panel + part.first * width_, width_, c.count * width_, taps_, k, {c.first + part.first, part.count},
                 conv_.weights);
  }

  const Convolution& conv_;
  const DirectGradientPlan& plan_;
  const Panels panels_;
  // Unless it needs converting, or its rows would crowd few cache sets.
  const bool reads_y_in_place_ = !paired() && conv_.y.dtype == Dtype::f32 && conv_.y.is_plain() &&
                                 panels_.results % kLanes == 0 && conv_.y.pitch % 128 != 0;
  const Axes axes_ = window_axes(conv_.window, conv_.y.size);
  const DirectGradientScratch layout_{plan_, panels_, plan_.box.staged_pixels(axes_), !reads_y_in_place_};
  const Boxes x_boxes_{conv_.y.batch, axes_, plan_.box, layout_.x_pitch};
  const Boxes y_boxes_{conv_.y.batch, window_axes({}, conv_.y.size), plan_.box, panels_.width};
  const int64_t taps_ = volume(conv_.window.kernel), width_ = panels_.width;
  const int64_t c_blocks_ = ceil_div(panels_.reduced, plan_.channels);
  const int64_t pieces_ = plan_.parts > 1 ? ceil_div(plan_.channels, kPieceChannels) : 1;  // of a panel
  const int64_t panel_floats_ = taps_ * plan_.channels * width_;
  const std::vector<int64_t> c_rows_ = multiples(taps_ * plan_.channels, width_);
  std::optional<Plain> plain_x_;
};

}  // namespace mkldnn_ext::kernels::TIER
