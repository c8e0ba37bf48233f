// The input gradient of a layer with few input channels. The GEMM's lanes are a whole row of the kernel times those
// channels, and each pixel of y adds its row to the results that it reaches. Along the other axes it gathers.
#pragma once

#include "kernels/conv/direct/walks.h"
#include "kernels/gemm/packing.h"

namespace mkldnn_ext::kernels::TIER {

class Scatter {
 public:
  Scatter(const Convolution& conv, const ScatterPlan& plan)
      : conv_(conv),
        plan_(plan),
        from_(conv.y, is_bf16(plan.product) ? Dtype::bf16 : Dtype::f32),
        gather_(scatter_gather(conv.window, conv.x.size, conv.y.size)),
        boxes_(conv.x.batch, gather_.axes, plan.box, 1),
        walks_(walks(gather_, {w_.kernel[0], w_.kernel[1], 1}, strides_of(conv.y, from_.word_pitch()), 0,
                     words_ * width_)),
        packed_(panels_ * panel_floats_) {}

  void run() const {
    const int64_t chunks = ceil_div(conv_.y.channels, kChunk);
    parallel_tasks(threads_for(1.0 * panels_ * panel_floats_, plan_.threads), chunks * kernel_rows_, 2 * padded_lanes(),
                   [&](int64_t task, float* scratch) { pack(task / chunks, task % chunks, scratch); });
    parallel_tasks(plan_.threads, boxes_.count(), layout_.floats,
                   [&](int64_t task, float* scratch) { run_box(task, scratch); });
  }

 private:
  static constexpr int64_t kChunk = 16;  // channels of y that one task packs

  struct Adder final : RowConsumer {
    float* sums;
    int64_t lanes;

    // Rows overlap, so each is finished before the next is read.
    void take(float* values, const int64_t* rows, int64_t count) override {
      for (int64_t i = 0; i < count; i++) {
        float* const to = sums + rows[i];
        for (int64_t j = 0; j < lanes; j += kLanes)
          add_to(to + j, first_lanes(load(values + i * kPanel + j), lanes - j));
      }
    }
  };

  int64_t padded_lanes() const { return panels_ * width_; }

  // Writes [panel][row of the kernel][channel of y, or pair][tap along the row, channel of x].
  void pack(int64_t kernel_row, int64_t chunk, float* rows) const {
    const Weights& w = conv_.weights;
    const int64_t taps = w_.kernel[2], channels = conv_.x.channels, per_word = is_bf16(plan_.product) ? 2 : 1;
    const Range own = piece(conv_.y.channels, kChunk, chunk);
    fill(rows, 0, 2 * padded_lanes());
    for (int64_t k = own.first; k < own.end(); k++) {
      float* const row = rows + k % per_word * padded_lanes();
      with_type(w.dtype, [&]<class T>(T) {
        const T* const from = static_cast<const T*>(w.data) + k * w.k_stride + kernel_row * taps * w.tap_stride;
        if (channels == 1 || w.tap_stride == channels) return convert(from, row, lanes_);
        transpose(
            channels, taps, [&](int64_t c) { return from + c * w.c_stride; },
            [&](int64_t t) { return row + t * channels; });
      });
      if (per_word == 2 && k % 2 == 0) {
        if (k + 1 < own.end()) continue;
        fill(rows + padded_lanes(), 0, padded_lanes());
      }
      float* const to = packed_.data() + (kernel_row * words_ + k / per_word) * width_;
      for (int64_t j = 0; j < padded_lanes(); j += kLanes) {
        const Vec first = load(rows + j);
        store(to + j / width_ * panel_floats_ + j % width_,
              per_word == 1 ? first : bf16_pair(first, load(rows + padded_lanes() + j)));
      }
    }
  }

  void run_box(int64_t index, float* scratch) const {
    float* const sums = layout_.sums.in(scratch);
    const Image& to = conv_.x;
    const Box box = boxes_[index];
    const int64_t channels = to.channels, stride = w_.stride[2], reach = w_.kernel[2] - 1;
    // The pixels of y that reach the box. A row of sums starts `reach` positions before the box's own.
    const int64_t start = box.axis[2].first - reach;
    const Range columns = inside(-w_.padding[2] - start, stride, conv_.y.size[2], box.axis[2].count + reach);
    const Extent strides = strides_of(conv_.y, from_.word_pitch());
    thread_local std::vector<int64_t> a_rows, c_rows;
    thread_local Lookahead nothing;
    for (const Walk& walk : walks_) {
      const Box part = walk.within(box);
      if (part.points() == 0) continue;
      a_rows.clear(), c_rows.clear();
      int64_t rows = 0;
      boxes_.for_rows(part, [&](const Point& row) {
        const int64_t a = (row.sample * conv_.y.size[0] + row.at[0]) * strides[0] + row.at[1] * strides[1];
        for (int64_t j = columns.first; j < columns.end(); j++) {
          a_rows.push_back(a + j * strides[2]);
          c_rows.push_back(rows * layout_.row + (j * stride - w_.padding[2] - start) * channels);
        }
        rows++;
      });
      fill(sums, 0, rows * layout_.row);
      for (int64_t p = 0; p < panels_ && !walk.segments.empty(); p++) {
        Adder adder;
        adder.sums = sums + p * width_, adder.lanes = piece(lanes_, width_, p).count;
        gemm({.a = from_.words(),
              .a_rows = a_rows.data(),
              .a_step = 1,
              .b = packed_.data() + p * panel_floats_,
              .b_step = width_,
              .c = nullptr,
              .c_rows = c_rows.data(),
              .rows = std::ssize(a_rows),
              .lanes = adder.lanes,
              .segments = walk.segments.data(),
              .segment_count = std::ssize(walk.segments),
              .length = words_,
              .ahead = &nothing,
              .product = plan_.product,
              .consumer = &adder,
              .copies = layout_.copies.in(scratch)});
      }
      float* values = sums + reach * channels;
      boxes_.for_rows(part, [&](const Point& row) {
        Extent at = row.at;
        for (int d = 0; d < 2; d++) at[d] = at[d] * gather_.result_step[d] + walk.phases[d]->first;
        for (size_t i = 0; i < biases_.size(); i += kLanes) add_to(values + i, load(&biases_[i]));
        store_pixels(values, channels, to, {row.sample, pixel_at(to, at), box.axis[2].count}, {0, channels});
        values += layout_.row;
      });
    }
  }

  // The bias along a whole row of a box.
  std::vector<float> repeated_bias() const {
    std::vector<float> values(conv_.bias ? round_up(plan_.box.size[2] * conv_.x.channels, kLanes) : 0);
    for (size_t i = 0; i < values.size(); i++) values[i] = conv_.bias[i % conv_.x.channels];
    return values;
  }

  const Convolution& conv_;
  const ScatterPlan& plan_;
  const Window& w_ = conv_.window;
  const int64_t lanes_ = w_.kernel[2] * conv_.x.channels, kernel_rows_ = w_.kernel[0] * w_.kernel[1];
  const int64_t width_ = round_up(std::min<int64_t>(lanes_, kPanel), kLanes), panels_ = ceil_div(lanes_, width_);
  const int64_t words_ = plan_.words(conv_.y.channels);
  const int64_t panel_floats_ = kernel_rows_ * words_ * width_;
  const ScatterScratch layout_{plan_, kRegisters, w_.kernel, conv_.x.channels, conv_.y.channels};
  const Plain from_;
  const Gather gather_;
  const Boxes boxes_;
  const std::vector<Walk> walks_;
  const Scratch packed_;
  const std::vector<float> biases_ = repeated_bias();
};

}  // namespace mkldnn_ext::kernels::TIER
