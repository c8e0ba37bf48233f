// The weight gradient of a direct convolution.
#pragma once

#include "kernels/direct_plan.h"
#include "kernels/narrow_groups.h"
#include "kernels/transpose.h"
#include "kernels/weight_blocks.h"

namespace mkldnn_ext::kernels::TIER {

// The GEMM's rows are (tap, input channel) pairs, and its sum runs over the pixels of a box.
inline void direct_weight_gradient(const Convolution& conv) {
  const Source &x = conv.x, &y = conv.y;
  const Window& w = conv.window;
  const Panels panels(x.channels, y.channels, conv.groups);
  const int64_t taps = volume(w.kernel), points = y.batch * volume(y.size);
  const int64_t threads = threads_for(1.0 * points * taps * panels.reduced * y.channels / kLanes);
  const int64_t k_block =
      even_size(panels.count(), kBlockChannels / kPanel, panels.groups > 1 ? panels.per_group() : 1);
  const int64_t c_block = conv.groups > 1 ? panels.reduced : even_size(panels.reduced, 576 / taps, 16);
  const int64_t c_blocks = ceil_div(panels.reduced, c_block);
  const int64_t x_pitch = panels.pitch(conv.groups > 1 ? panels.most_read(k_block) : c_block);
  // y is read where it lies, unless it needs converting or its rows would crowd few cache sets.
  const bool y_unstaged = y.dtype == Dtype::f32 && !y.mean && panels.results % kLanes == 0 && y.pitch % 128 != 0;
  const int64_t y_pitch = y_unstaged ? y.pitch : staged_pitch(std::min(k_block * kPanel, y.channels)),
                width = round_up(std::min<int64_t>(panels.results, kPanel), kLanes);
  const int64_t cached = std::clamp<int64_t>(8192 / (x_pitch + y_pitch), 96, 1024);
  const Boxes boxes(y.batch, window_axes(w, y.size), std::min(cached, ceil_div(points, threads)), x_pitch);
  const Boxes y_boxes = boxes.restaged(window_axes({}, y.size), y_pitch);
  const int64_t panel_floats = taps * c_block * width;
  const std::vector<int64_t> c_rows = multiples(taps * c_block, width);

  const auto ranges = [&](int64_t block) {
    return std::pair{piece(panels.count(), k_block, block / c_blocks),
                     piece(panels.reduced, c_block, block % c_blocks)};
  };
  const auto sum = [&](int64_t block, Range own_boxes, float* result, float* staged) {
    const auto [own, c] = ranges(block);
    const Range x_channels = conv.groups > 1 ? panels.reads(own) : c, y_channels = panels.writes(own);
    float* const grads = staged + boxes.staged_floats();
    if (!y_unstaged)
      fill(grads, 0, boxes.most_points() * y_pitch + kLanes);  // lanes past a narrow group are multiplied too
    std::vector<int64_t> a_rows;
    for (int64_t t = 0; t < taps; t++) {
      const int64_t offset = boxes.tap_offset(w, t);
      for (int64_t j = 0; j < c.count; j++) a_rows.push_back(offset + j);
    }
    std::vector<Segment> segments;
    Lookahead ahead;
    for (int64_t b = own_boxes.first; b < own_boxes.end(); b++) {
      const Box box = boxes[b];
      boxes.stage(x, box, x_channels, staged);
      int64_t length = box.axis[2].count;
      segments.clear();
      boxes.for_rows(box, [&](const Point& row) {
        const int64_t at =
            (y_unstaged ? row.sample * volume(y.size) + pixel_at(y, row.at) : std::ssize(segments) * length) * y_pitch;
        if (!y_unstaged) load_pixels(y, {row.sample, pixel_at(y, row.at), length}, y_channels, grads + at, y_pitch);
        segments.push_back({row.staged, at});
      });
      join_segments(segments, length, std::ssize(segments), {boxes.point_stride(2), y_pitch});
      ahead.clear();
      boxes.look_ahead(x, b + 1, x_channels, ahead);
      y_boxes.look_ahead(y, b + 1, y_channels, ahead);
      ahead.pace(1.0 * box.points() * taps * c.count * ceil_div(y_channels.count, kLanes));
      for (int64_t p = own.first; p < own.end(); p++) {
        const Gemm g{.a = staged + panels.reads(p).first + c.first - x_channels.first,
                     .a_rows = a_rows.data(),
                     .a_step = boxes.point_stride(2),
                     .b = (y_unstaged ? address<float>(y, 0, 0) : grads - y_channels.first) + panels.writes(p).first,
                     .b_step = y_pitch,
                     .c = result + (p - own.first) * panel_floats,
                     .c_rows = c_rows.data(),
                     .rows = taps * c.count,
                     .lanes = panels.writes(p).count,
                     .segments = segments.data(),
                     .segment_count = std::ssize(segments),
                     .length = length,
                     .accumulate = b != own_boxes.first,
                     .group = panels.lane_group(),
                     .ahead = &ahead};
        g.group > 1 ? narrow_gemm<true>(g) : gemm(g);
      }
    }
  };
  const auto write = [&](int64_t block, float* result) {
    const auto [own, c] = ranges(block);
    for (int64_t i = 0; i < own.count; i++) {
      if (panels.lane_group() > 1)
        arrange_by_lanes(result + i * panel_floats, taps, c.count, width, false, /*undo=*/true);
      unpack_panel(result + i * panel_floats, width, taps, panels.writes(own.first + i), c, conv.weights);
    }
  };
  const WeightBlocks blocks{ceil_div(panels.count(), k_block) * c_blocks, k_block * panel_floats,
                            boxes.staged_floats() + (y_unstaged ? 0 : boxes.most_points() * y_pitch + kLanes)};
  reduce_weight_blocks(threads, blocks, boxes.count(), sum, write);
}

}  // namespace mkldnn_ext::kernels::TIER
