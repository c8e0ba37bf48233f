// The input gradient of a layer with so few channels of x that they would leave most lanes empty. The GEMM's lanes are
// a whole row of the kernel times those channels. Its rows are pixels of y, and each adds its lanes to the run of
// results that it reaches. Along depth and height the kernel gathers, as the direct one does.
#pragma once

#include "kernels/conv/driver.h"
#include "kernels/conv/scatter/plan.h"
#include "kernels/conv/tap_lists.h"

namespace mkldnn_ext::kernels::TIER {

class Scatter final : public BoxKernel {
 public:
  using BoxKernel::BoxKernel;

  Verdict run() {
    weights_.share(plan_.threads);
    return write_image({boxes_, boxes_, 1, layout_.floats}, /*fuses=*/false);
  }

 private:
  struct Adder final : RowConsumer {
    Adder(float* first, int64_t count) : sums(first), lanes(count) {}

    // Rows overlap, so each is finished before the next is read.
    void take(float* values, const int64_t* rows, int64_t count) override {
      for (int64_t i = 0; i < count; i++) {
        for (int64_t j = 0; j < lanes; j += kLanes)
          add_to(sums + rows[i] + j, first_lanes(load(values + i * kPanel + j), lanes - j));
      }
    }

    float* const sums;
    const int64_t lanes;
  };

  // The weights as those of a layer whose taps are the kernel's rows. They have to be channels-last for that.
  Weights by_kernel_rows() {
    Weights w = conv_.weights;
    if (w.c_stride != 1 && results_ > 1) {
      transposed_ = Scratch(inputs_ * w.k_stride);
      transpose_batch({w.data, w.dtype, inputs_, results_, taps_, w.k_stride, w.c_stride}, transposed_.data());
      w.data = transposed_.data();
    }
    return {w.data, w.dtype, 1, w.k_stride, lanes_};
  }

  // It reads y where it lies.
  void stage(const Task&) const override {}
  void look_ahead(const Task&) const override {}

  void compute(const Task& task) const override {
    float* const sums = layout_.sums.in(task.scratch);
    const int64_t stride = w_.stride[2], reach = w_.kernel[2] - 1, count = task.box.axis[2].count;
    // A row of sums starts `reach` positions before the box's own. That is where the first pixel of y begins in it.
    const int64_t origin = reach - task.box.axis[2].first - w_.padding[2];
    const Range columns = inside(origin, stride, input_.size[2], count + reach);
    thread_local std::vector<int64_t> a_rows, c_rows;
    for (const TapList& list : lists_) {
      const Box part = list.within(task.box);
      if (part.points() == 0) continue;
      a_rows.clear();
      c_rows.clear();
      int64_t filled = 0;
      boxes_.for_rows(part, [&](const Point& row) {
        const int64_t a = dot({row.sample * input_.size[0] + row.at[0], row.at[1], 0}, strides_);
        for (int64_t j = columns.first; j < columns.end(); j++) {
          a_rows.push_back(a + j * strides_[2]);
          c_rows.push_back(filled + (origin + j * stride) * results_);
        }
        filled += layout_.row;
      });
      fill(sums, 0, filled);
      for (int64_t p = 0; p * width_ < lanes_ && !list.segments.empty(); p++) {
        Adder adder(sums + p * width_, piece(lanes_, width_, p).count);
        gemm(ListedGemm{.format = plan_.format,
                        .a = {y_.words(), std::ssize(a_rows), a_rows.data()},
                        .b = {weights_.get(p), adder.lanes, width_},
                        .c = {.values = nullptr, .offsets = c_rows.data(), .consumer = &adder},
                        .sum = {plan_.words(inputs_), list.segments},
                        .ahead = &task.ahead,
                        .copies = layout_.copies.in(task.scratch)});
      }
      float* values = sums + reach * results_;
      boxes_.for_rows(part, [&](const Point& row) {
        for (size_t i = 0; i < biases_.size(); i += kLanes) add_to(values + i, load(&biases_[i]));
        const Run run{row.sample, pixel_at(result_, list.result_of(gather_, row.at)), count};
        store_pixels(values, results_, result_, run, {0, results_});
        values += layout_.row;
      });
    }
  }

  // The bias along a whole row of a box.
  std::vector<float> repeated_bias() const {
    std::vector<float> values(conv_.bias ? round_up(plan_.box.size[2] * results_, kLanes) : 0);
    for (size_t i = 0; i < values.size(); i++) values[i] = conv_.bias[i % results_];
    return values;
  }

  const Window& w_ = conv_.window;
  const int64_t lanes_ = w_.kernel[2] * results_, width_ = round_up(std::min<int64_t>(lanes_, kPanel), kLanes);
  const ScatterScratch layout_{plan_, kRegisters, w_.kernel, results_, inputs_};
  const Plain y_{input_, is_bf16(plan_.format) ? Dtype::bf16 : Dtype::f32};
  const Extent strides_ = dense_strides(input_.size, y_.word_pitch());
  const Gather gather_ = gather_of_rows(w_, result_.size, input_.size);
  const Boxes boxes_{result_.batch, gather_.axes, plan_.box, 1};
  Scratch transposed_{0};
  PackedWeights weights_{
      {ceil_div(lanes_, width_), taps_ / w_.kernel[2], inputs_, width_, plan_.format},
      [this, rows = by_kernel_rows()](int64_t p) { return WeightPanel{rows, piece(lanes_, width_, p), {0, inputs_}}; }};
  const std::vector<TapList> lists_ =
      tap_lists(gather_, {w_.kernel[0], w_.kernel[1], 1}, strides_, 0, weights_.tap_floats(inputs_));
  const std::vector<float> biases_ = repeated_bias();
};

}  // namespace mkldnn_ext::kernels::TIER
