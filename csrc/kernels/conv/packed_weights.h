// Weights in the order that the microkernels read. They consist of panels, each of them [tap][word][lane]. In a scaled
// format a panel ends in the units, [tap][lane], and then the corrections.
#pragma once

#include "kernels/gemm/gemm.h"
#include "kernels/gemm/packing.h"
#include "kernels/gemm/quantize.h"

namespace mkldnn_ext::kernels::TIER {

// A part of the weights or of their gradient. Its lanes count along Weights::k_stride, and its rows along c_stride.
struct WeightPanel {
  Weights weights;
  Range lanes, rows;
  int64_t taps = 1;
};

// The weights that give some `results` of a group from some of its `inputs`, in a pass that writes an image.
inline WeightPanel filters_of(const Convolution& conv, int64_t group, Range results, Range inputs) {
  const int64_t first_filter = group * (conv.y.channels / conv.groups), taps = volume(conv.window.kernel);
  if (conv.backward()) return {swapped(conv.weights, first_filter), results, inputs, taps};
  return {conv.weights, {first_filter + results.first, results.count}, inputs, taps};
}

class PackedWeights {
 public:
  struct Shape {
    int64_t count;              // of panels
    int64_t taps, rows, width;  // of the largest
    Format format = Format::f32;
  };
  using Source = std::function<WeightPanel(int64_t index)>;
  // Sees each panel in f32 before it is rounded, and may change it.
  using Visitor = std::function<void(int64_t index, float* panel)>;

  PackedWeights(const Shape& shape, Source source, Visitor visitor = {})
      : shape_(shape), source_(std::move(source)), visitor_(std::move(visitor)) {}

  // Packs all panels for all threads. Where they are fewer than the threads, each is packed in slices of its rows.
  void share(int64_t threads) {
    const int64_t count = shape_.count;
    threads = threads_for(1.0 * count * floats, threads);
    const int64_t wanted = visitor_ || is_scaled(shape_.format) ? 1 : ceil_div(threads, count);
    const int64_t size = round_up(ceil_div(shape_.rows, wanted), shape_.taps == 1 ? 8 : 2);
    const int64_t slices = ceil_div(shape_.rows, size);
    const bool is_in_place = slices == 1 && shape_.format == Format::f32;
    shared_ = Scratch(count * floats);
    parallel_tasks(threads, count * slices, is_in_place ? 0 : f32_floats(), [&](int64_t task, float* scratch) {
      const int64_t index = task / slices;
      const WeightPanel panel = source_(index);
      const Range rows = piece(panel.rows.count, size, task % slices);
      if (rows.count <= 0 || panel.lanes.count == 0) return;
      float* const to = shared_.data() + index * floats;
      pack(index, {panel.weights, panel.lanes, {panel.rows.first + rows.first, rows.count}},
           is_in_place ? to : scratch);
      if (is_scaled(shape_.format)) return quantize(panel, scratch, to);
      for (int64_t tap = 0; tap < shape_.taps && !is_in_place; tap++) {
        convert(scratch + tap * tap_floats(rows.count),
                to + tap * tap_floats(panel.rows.count) + tap_floats(rows.first), tap_floats(rows.count));
      }
    });
  }

  // These pack each panel when it is first asked for, and keep it. The format has to be f32.
  static PackedWeights on_demand(const Shape& shape, Source source) {
    PackedWeights weights(shape, std::move(source));
    weights.on_demand_ = std::vector<OnDemand>(shape.count);
    return weights;
  }

  // Unless the panels are shared, this packs one into `scratch`, which has room for it in f32.
  const float* get(int64_t index, float* scratch = nullptr) const {
    if (shared_.data()) return shared_.data() + index * floats;
    if (on_demand_.empty()) return pack(index, source_(index), scratch);
    OnDemand& panel = on_demand_[index];
    std::call_once(panel.is_packed, [&] {
      panel.words = Scratch(floats);
      pack(index, source_(index), panel.words.data());
    });
    return panel.words.data();
  }

  // Lists what packing a panel will read.
  void look_ahead(int64_t index, Lookahead& ahead) const {
    const WeightPanel panel = source_(index);
    TIER::look_ahead(panel.weights, shape_.taps, panel.lanes, panel.rows, ahead);
  }

  // Whether the panels are too many to stay in a core's cache from one task to the next.
  bool overflow_cache() const { return shape_.count * floats > cache_floats() / 2; }

  int64_t width() const { return shape_.width; }
  int64_t tap_floats(int64_t rows) const { return words_for(shape_.format, rows) * shape_.width; }
  Scales scales(const float* panel, int64_t tap) const {
    return {panel + units_offset() + tap * shape_.width, shape_.taps * shape_.width};
  }

 private:
  struct OnDemand {
    std::once_flag is_packed;
    Scratch words{0};
  };

  int64_t units_offset() const { return shape_.taps * tap_floats(shape_.rows); }
  int64_t f32_floats() const { return shape_.taps * shape_.rows * shape_.width; }

  const float* pack(int64_t index, const WeightPanel& panel, float* to) const {
    const auto pack_words = is_bf16(shape_.format) ? pack_pairs : pack_panel;
    pack_words(panel.weights, shape_.taps, panel.lanes, panel.rows, to, shape_.width);
    if (visitor_) visitor_(index, to);
    return to;
  }

  // Each tap is a sum of its own, since each pixel that it meets has its own unit.
  void quantize(const WeightPanel& panel, const float* from, float* to) const {
    const int64_t width = shape_.width, rows = panel.rows.count;
    for (int64_t lane = 0; lane < panel.lanes.count; lane += kLanes) {
      const Vec size = largest_magnitudes(from + lane, width, shape_.taps * rows);
      for (int64_t tap = 0; tap < shape_.taps; tap++) {
        quantize_column(shape_.format, from + tap * rows * width + lane, width, rows, size,
                        to + tap * tap_floats(rows) + lane, width)
            .store_scales(shape_.format, to + units_offset() + tap * width + lane, shape_.taps * width);
      }
    }
  }

  const Shape shape_;
  const Source source_;
  const Visitor visitor_;
  Scratch shared_{0};
  mutable std::vector<OnDemand> on_demand_;

 public:
  const int64_t floats = units_offset() + scale_floats(shape_.format) * shape_.taps * shape_.width;  // of a panel
};

}  // namespace mkldnn_ext::kernels::TIER
