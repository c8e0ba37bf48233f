// Direct convolution of any kernel, stride, dilation and grouping, depthwise included, as GEMMs over staged boxes.
#pragma once

#include "kernels/moments.h"
#include "kernels/narrow_groups.h"
#include "kernels/transpose.h"
#include "kernels/weight_blocks.h"

namespace mkldnn_ext::kernels::TIER {

// How result channels fall into panels. Groups narrower than a vector, as in a depthwise convolution, lie side by side
// in its lanes and count as one.
struct Panels {
  bool lanewise;
  int64_t groups, reduced, results;  // the last two for each group

  Panels(int64_t from, int64_t to, int64_t group_count)
      : lanewise(group_count > 1 && from == to && kLanes / 2 % (from / group_count) == 0),
        groups(lanewise ? 1 : group_count),
        reduced(from / group_count),
        results(to / groups) {}

  int lane_group() const { return lanewise ? reduced : 0; }
  int64_t per_group() const { return ceil_div(results, kPanel); }
  int64_t count() const { return groups * per_group(); }
  int64_t group(int64_t panel) const { return panel / per_group(); }
  Range in_group(int64_t panel) const { return piece(results, kPanel, panel % per_group()); }
  Range writes(int64_t panel) const { return {group(panel) * results + in_group(panel).first, in_group(panel).count}; }
  Range reads(int64_t panel) const { return lanewise ? writes(panel) : Range{group(panel) * reduced, reduced}; }
  Range writes(Range panels) const { return span(writes(panels.first), writes(panels.end() - 1)); }
  Range reads(Range panels) const { return span(reads(panels.first), reads(panels.end() - 1)); }

  // The most channels that any block of `size` panels reads.
  int64_t most_read(int64_t size) const {
    int64_t most = 0;
    for (int64_t i = 0; i * size < count(); i++) most = std::max(most, reads(piece(count(), size, i)).count);
    return most;
  }

  // Few channels stay unpadded, so that a row of the window is one run of memory.
  int64_t pitch(int64_t channels) const { return !lanewise && channels < kLanes ? channels : staged_pitch(channels); }

  static Range span(Range first, Range last) { return {first.first, last.end() - first.first}; }
};

// Along one axis, results first, first + step, ... share a set of taps. A forward pass has one such phase; the input
// gradient has one for each remainder of the stride, and so multiplies no inserted zeros.
struct Phase {
  struct Tap {
    int64_t index, offset;
  };
  int64_t first;
  std::vector<Tap> taps;
};

struct Gather {
  Axes axes;
  Extent result_step{1, 1, 1};
  std::array<std::vector<Phase>, 3> phases;

  Gather(const Window& w, const Extent& results, bool backward) : axes(window_axes(w, results)) {
    for (int d = 0; d < 3; d++) {
      const int64_t step = result_step[d] = backward ? w.stride[d] : 1;
      int64_t low = INT64_MAX, high = INT64_MIN;
      for (int64_t first = 0; first < std::min(step, results[d]); first++) {
        auto& taps = phases[d].emplace_back(Phase{first, {}}).taps;
        for (int64_t t = 0; t < w.kernel[d]; t++) {
          const int64_t reach = t * w.dilation[d] - w.padding[d], offset = backward ? first - reach : reach;
          if (offset % step) continue;
          taps.push_back({t, offset / step});
          low = std::min(low, offset / step), high = std::max(high, offset / step);
        }
      }
      if (backward) axes[d] = {ceil_div(results[d], step), 1, low > high ? 0 : low, low > high ? 0 : high};
    }
  }
};

// One phase of each axis, as the microkernel walks it. Segment::b counts rows of the packed panel.
struct Walk {
  Extent first;
  std::vector<Segment> segments;
  int64_t length;
};

// Joins each run of `run` segments into one, if they follow each other in memory.
inline void join_segments(std::vector<Segment>& segments, int64_t& length, int64_t run, Segment step) {
  const int64_t count = std::ssize(segments);
  if (run < 2 || (length == 1 && run < 8)) return;  // single steps have a leaner loop
  for (int64_t i = 0; i < count; i++) {
    if (i % run == 0) continue;
    const Segment &before = segments[i - 1], &now = segments[i];
    if (now.a != before.a + length * step.a || now.b != before.b + length * step.b) return;
  }
  for (int64_t i = 0; i < count / run; i++) segments[i] = segments[i * run];
  segments.resize(count / run);
  length *= run;
}

inline std::vector<Walk> walks(const Gather& gather, const Boxes& boxes, const Extent& kernel, const Panels& panels) {
  std::vector<Walk> result;
  for (const Phase& d : gather.phases[0]) {
    for (const Phase& h : gather.phases[1]) {
      for (const Phase& w : gather.phases[2]) {
        Walk& walk = result.emplace_back(Walk{{d.first, h.first, w.first}, {}, panels.reduced});
        for (const auto& i : d.taps) {
          for (const auto& j : h.taps) {
            for (const auto& k : w.taps) {
              walk.segments.push_back(
                  {boxes.staged_offset(0, i.offset) + boxes.staged_offset(1, j.offset) + boxes.staged_offset(2, k.offset),
                   ((i.index * kernel[1] + j.index) * kernel[2] + k.index) * panels.reduced});
            }
          }
        }
        if (!panels.lanewise) join_segments(walk.segments, walk.length, std::ssize(w.taps), {1, 1});
      }
    }
  }
  return result;
}

// Runs `g` for the result channels `k`, whose rows start at g.c_rows in `to`. Anything but whole f32 vectors goes
// through `spill`.
inline void gemm_to_image(Gemm g, const Image& to, Range k, float* spill, const int64_t* spill_rows) {
  const auto multiply = [&] { g.group > 1 ? narrow_gemm<false>(g) : gemm(g); };
  if (to.dtype == Dtype::f32 && k.count % kLanes == 0) {
    g.c = static_cast<float*>(to.data) + k.first;
    return multiply();
  }
  const int64_t* rows = std::exchange(g.c_rows, spill_rows);
  g.c = spill;
  g.streams = false;
  multiply();
  with_type(to.dtype, [&]<class T>(T) {
    for (int64_t i = 0; i < g.rows; i++) convert(spill + i * kPanel, static_cast<T*>(to.data) + rows[i] + k.first, k.count);
  });
}

inline bool is_pointwise(const Window& w) {
  return volume(w.kernel) == 1 && volume(w.stride) == 1 && w.padding == Extent{};
}

// The forward pass, or with `backward` the input gradient.
inline void direct_gather(const Convolution& conv, bool backward) {
  const Source& from = backward ? conv.y : conv.x;
  const Image& to = backward ? conv.x : conv.y;
  const Panels panels(from.channels, to.channels, conv.groups);
  const Gather gather(conv.window, to.size, backward);
  const int64_t taps = volume(conv.window.kernel), panel_floats = taps * panels.reduced * kPanel;
  const int64_t points = to.batch * gather.axes[0].points * gather.axes[1].points * gather.axes[2].points;
  const double products = 1.0 * conv.y.batch * volume(conv.y.size) * taps * panels.reduced * to.channels;
  const int64_t threads = threads_for(products / kLanes + 1.0 * panel_floats * panels.count());

  // With few points the weights are the larger operand: threads then share out the panels and pack each as they go.
  const bool large_weights = panels.count() * panel_floats > cache_floats() / 2;
  const bool few_points = points <= (large_weights ? 1024 : 256) && panels.count() >= threads;
  const int64_t block = few_points        ? ceil_div(panels.count(), threads)
                        : conv.groups > 1 ? even_size(panels.count(), TUNE(GB, 256) / kPanel, panels.lanewise ? 1 : panels.per_group())
                                          : panels.count();
  const int64_t blocks = ceil_div(panels.count(), block);
  const bool unstaged = TUNE(US, 1) && is_pointwise(conv.window) && !panels.lanewise && from.dtype == Dtype::f32 && !from.mean;
  const int64_t pitch = unstaged ? from.pitch : panels.pitch(panels.most_read(block));
  const bool streamed = streams(to) && panels.results % 16 == 0 && kPanel >= 16;
  const int64_t staged_per_point = pitch * gather.axes[0].staged_step() * gather.axes[1].staged_step() * gather.axes[2].staged_step();
  const int64_t cached = std::clamp<int64_t>(TUNE(DS, cache_floats() / 5) / staged_per_point, large_weights ? TUNE(DMIN, 192) : 60, 1024);
  const int64_t most = few_points ? points : std::min(cached, ceil_div(points * blocks, threads));
  const Boxes boxes(to.batch, gather.axes, most, pitch);
  const std::vector<Walk> phases = walks(gather, boxes, conv.window.kernel, panels);

  const bool swaps = backward && !panels.lanewise;
  const auto weights_for = [&](int64_t p) { return swaps ? swapped(conv.weights, panels.group(p) * panels.reduced) : conv.weights; };
  const auto rows_for = [&](int64_t p) { return swaps ? panels.in_group(p) : panels.writes(p); };
  const auto pack = [&](int64_t p, float* packed) {
    pack_panel(weights_for(p), taps, rows_for(p), {0, panels.reduced}, packed);
    if (panels.lane_group() > 1) arrange_by_lanes(packed, taps, panels.reduced, round_up(panels.writes(p).count, kLanes), backward);
  };
  const bool prepack = boxes.count() > 1;
  const Scratch packed(prepack ? panels.count() * panel_floats : 0);
  if (prepack) {
    parallel_tasks(threads_for(1.0 * panels.count() * panel_floats), panels.count(), 0,
                   [&](int64_t p, float*) { pack(p, packed.data() + p * panel_floats); });
  }

  const std::vector<int64_t> spill_rows = multiples(boxes.most_points(), kPanel);
  const int64_t spill_floats = boxes.most_points() * kPanel;
  const int64_t scratch_floats = boxes.staged_floats() + spill_floats + (prepack ? 0 : panel_floats);
  const bool measures = conv.moments && !backward && to.dtype == Dtype::f32 && panels.lane_group() < 2 && TUNE(MO, 1) &&
                        points * to.channels > cache_floats() * threads;
  const auto run = [&](int64_t task, float* staged, MomentSums* sums) {
    alignas(64) float moments[3 * kPanel];
    float* const spill = staged + boxes.staged_floats();
    float* const own_panel = spill + spill_floats;
    const Box box = boxes[task / blocks];
    const Range own = piece(panels.count(), block, task % blocks), channels = panels.reads(own);
    const float* input = staged;
    if (unstaged) {
      input = address<float>(from, box.samples.first, box.axis[2].first) + channels.first;
    } else {
      boxes.stage(from, box, channels, staged);
    }
    Lookahead next_box, ahead;
    boxes.look_ahead(from, (task + 1) / blocks, panels.reads(piece(panels.count(), block, (task + 1) % blocks)), next_box);

    std::vector<int64_t> a_rows(box.points() * phases.size()), c_rows(a_rows.size()), starts{0};
    for (const Walk& walk : phases) {
      int64_t rows = starts.back();
      boxes.for_points(box, [&](int64_t, const Point& point) INLINE_LAMBDA {
        Extent at;
        UNROLL for (int d = 0; d < 3; d++) at[d] = point.at[d] * gather.result_step[d] + walk.first[d];
        if (at[0] >= to.size[0] || at[1] >= to.size[1] || at[2] >= to.size[2]) return;
        a_rows[rows] = point.staged;
        c_rows[rows++] = (point.sample * volume(to.size) + pixel_at(to, at)) * to.pitch;
      });
      starts.push_back(rows);
    }
    std::vector<Segment> segments;
    for (int64_t p = own.first; p < own.end(); p++) {
      if (!prepack) pack(p, own_panel);
      const Range k = panels.writes(p);
      const int64_t width = round_up(k.count, kLanes);
      ahead.clear();
      if (p + 1 < own.end() && TUNE(WPF, 1)) {
        if (prepack && large_weights) ahead.add(packed.data() + (p + 1) * panel_floats, 4 * panel_floats);
        if (!prepack) look_ahead(weights_for(p + 1), taps, rows_for(p + 1), {0, panels.reduced}, ahead);
      }
      ahead.take_share(next_box, own.count);
      ahead.pace(1.0 * box.points() * taps * panels.reduced * width / kLanes);
      const float* a = input + panels.reads(p).first - channels.first;
      for (size_t i = 0; i < phases.size(); i++) {
        segments = phases[i].segments;
        for (Segment& segment : segments) segment.b *= width;
        gemm_to_image({.a = a,
                       .a_rows = a_rows.data() + starts[i],
                       .a_step = 1,
                       .b = prepack ? packed.data() + p * panel_floats : own_panel,
                       .b_step = width,
                       .c = nullptr,
                       .c_rows = c_rows.data() + starts[i],
                       .rows = starts[i + 1] - starts[i],
                       .lanes = k.count,
                       .segments = segments.data(),
                       .segment_count = std::ssize(segments),
                       .length = phases[i].length,
                       .bias = conv.bias ? conv.bias + k.first : nullptr,
                       .streams = streamed,
                       .group = panels.lane_group(),
                       .ahead = &ahead,
                       .moments = sums ? moments : nullptr},
                      to, k, spill, spill_rows.data());
      }
      if (sums) sums->add(moments, kPanel, box.points(), k);
    }
  };
  const int64_t tasks = boxes.count() * blocks, parts = measures ? std::min(tasks, 16 * threads) : tasks;
  std::vector<MomentSums> sums(measures ? parts : 0, MomentSums(to.channels));
  parallel_tasks(threads, parts, scratch_floats, [&](int64_t part, float* staged) {
    const Range own = share(tasks, parts, part);
    for (int64_t task = own.first; task < own.end(); task++) run(task, staged, measures ? &sums[part] : nullptr);
  });
  if (measures) MomentSums::merge(sums, *conv.moments);
}

// The GEMM's rows are (tap, input channel) pairs, and its sum runs over the pixels of a box.
inline void direct_weight_gradient(const Convolution& conv) {
  const Source &x = conv.x, &y = conv.y;
  const Window& w = conv.window;
  const Panels panels(x.channels, y.channels, conv.groups);
  const int64_t taps = volume(w.kernel), points = y.batch * volume(y.size);
  const int64_t threads = threads_for(1.0 * points * taps * panels.reduced * y.channels / kLanes);
  const int64_t k_block = even_size(panels.count(), TUNE(WK, 256) / kPanel, panels.groups > 1 ? panels.per_group() : 1);
  const int64_t c_block = conv.groups > 1 ? panels.reduced : even_size(panels.reduced, TUNE(WC, 576) / taps, 16);
  const int64_t c_blocks = ceil_div(panels.reduced, c_block);
  const int64_t x_pitch = panels.pitch(conv.groups > 1 ? panels.most_read(k_block) : c_block);
  // y is read where it lies, unless it needs converting or its rows would crowd few cache sets.
  const bool y_unstaged = y.dtype == Dtype::f32 && !y.mean && panels.results % kLanes == 0 && y.pitch % TUNE(YP, 128) != 0;
  const int64_t y_pitch = y_unstaged ? y.pitch : staged_pitch(std::min(k_block * kPanel, y.channels)), width = round_up(std::min<int64_t>(panels.results, kPanel), kLanes);
  const int64_t cached = std::clamp<int64_t>(TUNE(WS, 8192) / (x_pitch + y_pitch), TUNE(WP, 96), 1024);
  const Boxes boxes(y.batch, window_axes(w, y.size), std::min(cached, ceil_div(points, threads)), x_pitch);
  const Boxes y_boxes = boxes.restaged(window_axes({}, y.size), y_pitch);
  const int64_t panel_floats = taps * c_block * width;
  const std::vector<int64_t> c_rows = multiples(taps * c_block, width);

  const auto ranges = [&](int64_t block) {
    return std::pair{piece(panels.count(), k_block, block / c_blocks), piece(panels.reduced, c_block, block % c_blocks)};
  };
  const auto sum = [&](int64_t block, Range own_boxes, float* result, float* staged) {
    const auto [own, c] = ranges(block);
    const Range x_channels = conv.groups > 1 ? panels.reads(own) : c, y_channels = panels.writes(own);
    float* const grads = staged + boxes.staged_floats();
    if (!y_unstaged) fill(grads, 0, boxes.most_points() * y_pitch + kLanes);  // lanes past a narrow group are multiplied too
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
        const int64_t at = (y_unstaged ? row.sample * volume(y.size) + pixel_at(y, row.at) : std::ssize(segments) * length) * y_pitch;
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
      if (panels.lane_group() > 1) arrange_by_lanes(result + i * panel_floats, taps, c.count, width, false, /*undo=*/true);
      unpack_panel(result + i * panel_floats, width, taps, panels.writes(own.first + i), c, conv.weights);
    }
  };
  const WeightBlocks blocks{ceil_div(panels.count(), k_block) * c_blocks, k_block * panel_floats,
                            boxes.staged_floats() + (y_unstaged ? 0 : boxes.most_points() * y_pitch + kLanes)};
  reduce_weight_blocks(threads, blocks, boxes.count(), sum, write);
}

inline void direct(const Convolution& given, Pass pass) {
  Convolution conv = given;
  TUNE_PF = TUNE(PF, 1);
  if (is_pointwise(conv.window)) conv.x.size = conv.y.size = {1, 1, volume(conv.x.size)};  // one long row
  pass == Pass::weight_gradient ? direct_weight_gradient(conv) : direct_gather(conv, pass == Pass::input_gradient);
}

}  // namespace mkldnn_ext::kernels::TIER
