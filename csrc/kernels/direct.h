// Direct convolution of any kernel, stride, dilation and grouping, depthwise included, as GEMMs over staged boxes.
#pragma once

#include "kernels/direct_gradient.h"
#include "kernels/moments.h"

namespace mkldnn_ext::kernels::TIER {

// The forward pass, or with `backward` the input gradient. A task is one box of results for one block of panels.
class DirectGather {
 public:
  DirectGather(const Convolution& conv, bool backward)
      : conv_(conv),
        backward_(backward),
        from_(backward ? conv.y : conv.x),
        to_(backward ? conv.x : conv.y),
        panels_(from_.channels, to_.channels, conv.groups),
        gather_(conv.window, to_.size, backward) {}

  void run() const {
    if (prepacked_) {
      parallel_tasks(threads_for(1.0 * panels_.count() * panel_floats_), panels_.count(), 0,
                     [&](int64_t p, float*) { pack(p, packed_.data() + p * panel_floats_); });
    }
    // Sums are kept for each part, and a part is a fixed run of tasks, so that results repeat.
    const int64_t tasks = boxes_.count() * blocks_, parts = measures_ || gate_ ? std::min(tasks, 16 * threads_) : tasks;
    std::vector<MomentSums> moments(measures_ ? parts : 0, MomentSums(to_.channels));
    std::vector<double> sums(gate_ ? parts * kSums * to_.channels : 0);
    const int64_t scratch_floats = staged_floats_ + boxes_.most_points() * kPanel + (prepacked_ ? 0 : panel_floats_);
    parallel_tasks(threads_, parts, scratch_floats, [&](int64_t part, float* scratch) {
      const Range own = share(tasks, parts, part);
      for (int64_t task = own.first; task < own.end(); task++) {
        run_task(task, scratch, measures_ ? &moments[part] : nullptr,
                 gate_ ? &sums[part * kSums * to_.channels] : nullptr);
      }
    });
    if (measures_) MomentSums::merge(moments, *conv_.moments);
    if (!gate_) return;
    conv_.gate->sums.resize(kSums * to_.channels);
    add_up(sums.data(), parts, kSums * to_.channels, conv_.gate->sums.data());
  }

 private:
  // Where each row of the GEMM reads and writes. Phase i has the rows from starts[i] to starts[i + 1].
  struct RowTables {
    std::vector<int64_t> a, c, starts{0};
  };

  RowTables row_tables(const Box& box) const {
    RowTables tables{std::vector<int64_t>(box.points() * phases_.size()),
                     std::vector<int64_t>(box.points() * phases_.size())};
    const Extent& step = gather_.result_step;
    const int64_t a_step = boxes_.point_stride(2), c_step = step[2] * to_.pitch;
    for (const Walk& walk : phases_) {
      int64_t rows = tables.starts.back();
      const int64_t count =
          std::min(box.axis[2].end(), ceil_div(to_.size[2] - walk.first[2], step[2])) - box.axis[2].first;
      boxes_.for_rows(box, [&](const Point& point) INLINE_LAMBDA {
        Extent at;
        for (int d = 0; d < 3; d++) at[d] = point.at[d] * step[d] + walk.first[d];
        if (at[0] >= to_.size[0] || at[1] >= to_.size[1]) return;
        const int64_t a = point.staged, c = (point.sample * volume(to_.size) + pixel_at(to_, at)) * to_.pitch;
        for (int64_t i = 0; i < count; i++, rows++) tables.a[rows] = a + i * a_step, tables.c[rows] = c + i * c_step;
      });
      tables.starts.push_back(rows);
    }
    return tables;
  }

  void run_task(int64_t task, float* staged, MomentSums* moments, double* gate_sums) const {
    float *const spill = staged + staged_floats_, *const own_panel = spill + boxes_.most_points() * kPanel;
    const Box box = boxes_[task / blocks_];
    const Range own = panels_of(task), channels = panels_.reads(own);
    if (!unstaged_) boxes_.stage(from_, box, channels, staged);
    const float* input =
        unstaged_ ? address<float>(from_, box.samples.first, box.axis[2].first) : staged - channels.first;
    const RowTables rows = row_tables(box);
    Lookahead next_task, ahead;
    boxes_.look_ahead(from_, (task + 1) / blocks_, panels_.reads(panels_of(task + 1)), next_task);
    if (gate_) result_boxes_.look_ahead(*gate_, (task + 1) / blocks_, panels_.writes(panels_of(task + 1)), next_task);

    std::vector<Segment> segments;
    for (int64_t p = own.first; p < own.end(); p++) {
      if (!prepacked_) pack(p, own_panel);
      const Range k = panels_.writes(p);
      const int64_t width = round_up(k.count, kLanes);
      ahead.clear();
      if (p + 1 < own.end()) look_ahead_at_panel(p + 1, ahead);
      ahead.take_share(next_task, own.count);
      ahead.pace(1.0 * box.points() * taps_ * panels_.reduced * width / kLanes);
      alignas(64) float sums[3 * kPanel] = {};
      for (size_t i = 0; i < phases_.size(); i++) {
        segments = phases_[i].segments;
        for (Segment& segment : segments) segment.b *= width;
        multiply({.a = input + panels_.reads(p).first,
                  .a_rows = rows.a.data() + rows.starts[i],
                  .a_step = 1,
                  .b = prepacked_ ? packed_.data() + p * panel_floats_ : own_panel,
                  .b_step = width,
                  .c = nullptr,
                  .c_rows = rows.c.data() + rows.starts[i],
                  .rows = rows.starts[i + 1] - rows.starts[i],
                  .lanes = k.count,
                  .segments = segments.data(),
                  .segment_count = std::ssize(segments),
                  .length = phases_[i].length,
                  .bias = conv_.bias ? conv_.bias + k.first : nullptr,
                  .group = panels_.lane_group(),
                  .ahead = &ahead,
                  .moments = moments || gate_ ? sums : nullptr,
                  .gate = gate_,
                  .channel = k.first},
                 spill);
      }
      if (moments) moments->add(sums, kPanel, box.points(), k);
      for (int64_t i = 0; gate_ && i < kSums; i++) {
        for (int64_t c = 0; c < k.count; c++) gate_sums[i * to_.channels + k.first + c] += sums[i * kPanel + c];
      }
    }
  }

  // Anything but whole f32 vectors goes through `spill`.
  void multiply(Gemm g, float* spill) const {
    const bool in_place = to_.dtype == Dtype::f32 && g.lanes % kLanes == 0;
    const int64_t* rows = in_place ? nullptr : std::exchange(g.c_rows, spill_rows_.data());
    g.c = in_place ? static_cast<float*>(to_.data) + g.channel : spill;
    g.streams = in_place && streamed_;
    g.group > 1 ? narrow_gemm<false>(g) : gemm(g);
    with_type(to_.dtype, [&]<class T>(T) {
      T* const to = static_cast<T*>(to_.data) + g.channel;
      for (int64_t i = 0; !in_place && i < g.rows; i++) convert(spill + i * kPanel, to + rows[i], g.lanes);
    });
  }

  Range panels_of(int64_t task) const { return piece(panels_.count(), block_, task % blocks_); }

  // The weights, and their rows, that make up a panel.
  std::pair<Weights, Range> source_of(int64_t p) const {
    if (!backward_ || panels_.lanewise) return {conv_.weights, panels_.writes(p)};
    return {swapped(conv_.weights, panels_.group(p) * panels_.reduced), panels_.in_group(p)};
  }

  void pack(int64_t p, float* packed) const {
    const auto [weights, rows] = source_of(p);
    pack_panel(weights, taps_, rows, {0, panels_.reduced}, packed);
    if (panels_.lane_group() > 1)
      arrange_by_lanes(packed, taps_, panels_.reduced, round_up(rows.count, kLanes), backward_);
  }

  void look_ahead_at_panel(int64_t p, Lookahead& ahead) const {
    const auto [weights, rows] = source_of(p);
    if (large_weights_ && prepacked_) ahead.add(packed_.data() + p * panel_floats_, 4 * panel_floats_);
    if (!prepacked_) look_ahead(weights, taps_, rows, {0, panels_.reduced}, ahead);
  }

  int64_t panels_in_block() const {
    if (few_points_) return ceil_div(panels_.count(), threads_);
    return conv_.groups > 1
               ? even_size(panels_.count(), kBlockChannels / kPanel, panels_.lanewise ? 1 : panels_.per_group())
               : panels_.count();
  }

  // A box stays in cache, and is long enough to pay for a pass over the weights.
  Boxes make_boxes() const {
    const int64_t pitch = unstaged_ ? from_.pitch : panels_.pitch(panels_.most_read(block_));
    int64_t floats = pitch;
    for (const Axis& axis : gather_.axes) floats *= axis.staged_step();
    if (gate_) floats += block_ * kPanel * volume(gather_.result_step);
    const int64_t cached = std::clamp<int64_t>(cache_floats() / 5 / floats, large_weights_ ? 192 : 60, 1024);
    return {to_.batch, gather_.axes, few_points_ ? points_ : std::min(cached, ceil_div(points_ * blocks_, threads_)),
            pitch};
  }

  const Convolution& conv_;
  const bool backward_;
  const Source& from_;
  const Image& to_;
  const Panels panels_;
  const Gather gather_;
  const int64_t taps_ = volume(conv_.window.kernel), panel_floats_ = taps_ * panels_.reduced * kPanel;
  const int64_t points_ = to_.batch * gather_.axes[0].points * gather_.axes[1].points * gather_.axes[2].points;
  const int64_t threads_ =
      threads_for(1.0 * conv_.y.batch * volume(conv_.y.size) * taps_ * panels_.reduced * to_.channels / kLanes +
                  1.0 * panel_floats_ * panels_.count());
  const bool large_weights_ = panels_.count() * panel_floats_ > cache_floats() / 2;
  // With few points the weights are the larger operand: threads then share out the panels and pack each as they go.
  const bool few_points_ = points_ <= (large_weights_ ? 1024 : 256) && panels_.count() >= threads_;
  const bool unstaged_ = is_pointwise(conv_.window) && !panels_.lanewise && from_.dtype == Dtype::f32 && !from_.mean;
  const bool streamed_ = streams(to_) && panels_.results % 16 == 0 && kPanel >= 16;
  // Work in the microkernel's epilogue pays if the result would otherwise be read again from beyond the cache.
  const bool fuses_ = to_.dtype == Dtype::f32 && panels_.lane_group() < 2 &&
                      to_.batch * volume(to_.size) * to_.channels > cache_floats();
  const bool measures_ = fuses_ && !backward_ && conv_.moments;
  const Source* const gate_ = fuses_ && conv_.gate && panels_.results % kLanes == 0 ? &conv_.gate->x : nullptr;
  const int64_t block_ = panels_in_block(), blocks_ = ceil_div(panels_.count(), block_);
  const Boxes boxes_ = make_boxes();
  const Boxes result_boxes_ = boxes_.restaged(gather_.result_axes(), to_.pitch);
  const int64_t staged_floats_ = unstaged_ ? 0 : boxes_.staged_floats();
  const std::vector<Walk> phases_ = walks(gather_, boxes_, conv_.window.kernel, panels_);
  const std::vector<int64_t> spill_rows_ = multiples(boxes_.most_points(), kPanel);
  const bool prepacked_ = boxes_.count() > 1;
  const Scratch packed_{prepacked_ ? panels_.count() * panel_floats_ : 0};
};

inline void direct(const Convolution& given, Pass pass) {
  Convolution conv = given;
  if (is_pointwise(conv.window)) conv.x.size = conv.y.size = {1, 1, volume(conv.x.size)};  // one long row
  pass == Pass::weight_gradient ? direct_weight_gradient(conv) : DirectGather(conv, pass == Pass::input_gradient).run();
}

}  // namespace mkldnn_ext::kernels::TIER
