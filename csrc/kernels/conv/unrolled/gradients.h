// The unrolled method's gradients. A panel of y is staged, which fits the first cache. Each pixel of x then meets its
// window of y once, for the gradient of the weights and for its own. The latter goes on through the epilogue's steps.
#pragma once

#include "kernels/conv/tap_lists.h"
#include "kernels/conv/unrolled/kernel.h"

namespace mkldnn_ext::kernels::TIER {

class UnrolledGradients final : public UnrolledKernel {
 public:
  using UnrolledKernel::UnrolledKernel;

  Verdict run() {
    if (conv_.result.data) {
      weights_.share(plan_.threads);
      open_epilogue(boxes_, /*may_differentiate=*/fast_x_ != nullptr);  // staging leaves x's norm behind
    }
    sum_weight_gradient(grid(), {ceil_div(plan_.result_block, kPanel), weights_.floats});
    return check_finite_gradient();
  }

 private:
  static constexpr int64_t kPixelWork = 2;  // a pixel of x takes as long as staging so many of y

  // What a column of a box works on, besides x.
  struct Operands {
    const float* y;
    float* weight_sums;
    PanelWriter* writer;  // null without an input gradient
  };

  std::pair<WeightPanel, int64_t> gradient_panel(int64_t block, int64_t p) const override {
    return {{conv_.weight_gradient, piece_of(writes(block), kPanel, p), {0, 1}, taps_}, kPanel};
  }

  void look_ahead(const Task& task) const override {
    list_memory(task.next, task.ahead);
    const double work = task.box.points() * (1 + volume(gather_.result_step) * kPixelWork);
    task.ahead.pace(work * kRegisters.vectors(writes(task.place.block).count));
  }

  void compute(const Task& task) const override {
    float* const y = layout_.staged.in(task.scratch);
    float* sums = task.sums;
    if (task.is_first) fill(sums, 0, ceil_div(plan_.result_block, kPanel) * weights_.floats);
    for_blocks(writes(task.place.block), kPanel, [&](Range panel) {
      boxes_.stage(conv_.y, task.box, panel, y, 0, &task.ahead);
      std::optional<PanelWriter> writer;
      if (epilogue_) writer.emplace(writer_for(task, panel));
      for_columns(task, panel, result_boxes_, layout_.x.in(task.scratch),
                  [&]<class A, class T>(std::type_identity<A>, T, const Column& column) {
                    const int64_t lane = column.channels.first - panel.first;
                    const int64_t sample = column.box.samples.first - task.box.samples.first;
                    const Operands operands{y + sample * boxes_.sample_stride() + lane, sums + lane,
                                            writer ? &*writer : nullptr};
                    for (const TapList& list : lists_) {
                      // At a stride of 2, the phases have one, two and four taps.
                      const size_t taps = list.segments.size();
                      if (taps == 1) multiply<A, T, 1>(column, operands, list, task.ahead);
                      if (taps == 2) multiply<A, T, 2>(column, operands, list, task.ahead);
                      if (taps == 4) multiply<A, T, 4>(column, operands, list, task.ahead);
                      if (taps == 9) multiply<A, T, 9>(column, operands, list, task.ahead);
                    }
                  });
      if (writer) writer->finish();
      sums += weights_.floats;
    });
  }

  template <class A, class T, int Taps>
  [[gnu::noinline]] void multiply(const Column& column, const Operands& operands, const TapList& list,
                                  Lookahead& ahead) const {
    constexpr int kChains = Taps == 9 ? 3 : 1;  // of one pixel's sum, which hide the FMA's latency
    const Box part = list.within(column.box);
    if (part.axis[1].count <= 0 || part.axis[2].count <= 0) return;
    const auto [channel, sample] = std::pair(column.channels.first, column.box.samples.first);
    const int lanes = column.channels.count;
    const A act(x_form_.act, channel);
    const Normalizer<T> norm = norm_of<T>(column);
    const bool differentiates = operands.writer && epilogue_->fused, streams = is_streamed();
    // Without an input gradient, any values will do for the weights.
    const float* const packed =
        operands.writer ? weights_.get(channel / kPanel) + channel % kPanel : operands.weight_sums;
    Vec weights[Taps], weight_sums[Taps] = {}, sum{}, centred{};
    int64_t offsets[Taps];
    UNROLL for (int t = 0; t < Taps; t++) {
      offsets[t] = list.segments[t].a;
      weights[t] = load(packed + list.segments[t].b);
    }
    const int lines = ahead.lines_during(kPixelsPerFetch * kPixelWork);
    const int64_t stride = Taps == 9 ? 1 : 2, width = part.axis[2].count;
    const int64_t y_step = layout_.pitch, x_step = stride * column.pitch, result_step = stride * conv_.result.pitch;
    const int64_t y_row = boxes_.point_stride(1), x_row = stride * column.row,
                  result_row = conv_.x.size[2] * result_step;
    const Extent corner = list.result_of(gather_, {0, part.axis[1].first, part.axis[2].first});
    const float* y = operands.y;
    const T* x = static_cast<const T*>(column.x) + (column.origin + corner[1] * column.row + corner[2] * column.pitch);
    T* const result = static_cast<T*>(conv_.result.data);
    int64_t place = offset_at(conv_.result, sample, corner) + channel;

    for (int64_t h = 0; h < part.axis[1].count; h++) {
      for (int64_t left = width; left > 0; left -= kPixelsPerFetch) {
        ahead.fetch(lines);
        for (const float* const end = y + std::min(left, kPixelsPerFetch) * y_step; y != end;
             y += y_step, x += x_step) {
          asm("" : "+r"(y));              // or the compiler keeps a pointer for each tap
          __builtin_prefetch(x + x_row);  // the next row comes from the second cache
          const Vec input = load(x, lanes), active = activated(act, norm, input);
          Vec chains[kChains];
          UNROLL for (int t = 0; t < Taps; t++) {
            const Vec value = as_stored<float>(load(y + offsets[t]));
            weight_sums[t] += value * active;
            chains[t % kChains] = t < kChains ? as_stored<float>(value * weights[t])
                                              : multiply_add(value, weights[t], chains[t % kChains]);
          }
          if (!result) [[unlikely]]
            continue;
          Vec grad = chains[0];
          UNROLL for (int i = 1; i < kChains; i++) grad += chains[i];
          if (differentiates) [[likely]] {
            grad = differentiated(act, norm, input, grad);
            sum += grad;
            centred += grad * (input - norm.mean);
          }
          store_result(result + place, grad, lanes, streams);
          place += result_step;
        }
      }
      y += y_row - width * y_step;
      x += x_row - width * x_step;
      place += result_row - width * result_step;
    }
    UNROLL for (int t = 0; t < Taps; t++) add_to(operands.weight_sums + list.segments[t].b, weight_sums[t]);
    if (differentiates) operands.writer->add_gradient_sums(channel, sum, centred, part.points());
  }

  const std::vector<TapList> lists_ =
      tap_lists(gather_, conv_.window.kernel, boxes_.strides(), boxes_.low_offset(), kPanel);
};

}  // namespace mkldnn_ext::kernels::TIER
