// The planar weight gradient: a dot product of two planes for each weight.
#pragma once

#include "kernels/conv/planar/planes.h"
#include "kernels/conv/weight_blocks.h"
#include "kernels/gemm/microkernel.h"

namespace mkldnn_ext::kernels::TIER {

// Lane by lane, for rows i and taps t:
//   sums[i * sums_pitch + t * kLanes] += sum over lines s and k < length of y[i * y_pitch + s.b + k] * x[taps[t] + s.a
//   + k]
struct Dots {
  const float *x, *y;
  int64_t y_pitch;
  float* sums;
  int64_t sums_pitch;
  std::span<const Segment> lines;
  int64_t length;
};

template <int Rows, int Taps>
[[gnu::noinline]] void dots(const Dots& d, int64_t row, const int64_t* taps, float* sums) {
  Vec sum[Rows][Taps] = {};
  for (const Segment& line : d.lines) {
    const float *x = d.x + line.a, *y = d.y + row * d.y_pitch + line.b;
    for (const float* const end = x + d.length; x < end; x += kLanes, y += kLanes) {
      Vec grad[Rows];
      UNROLL for (int i = 0; i < Rows; i++) grad[i] = load(y + i * d.y_pitch);
      UNROLL for (int t = 0; t < Taps; t++) {
        const Vec value = load(x + taps[t]);
        UNROLL for (int i = 0; i < Rows; i++) sum[i][t] += grad[i] * value;
      }
    }
  }
  UNROLL for (int i = 0; i < Rows; i++) {
    UNROLL for (int t = 0; t < Taps; t++) add_to(sums + i * d.sums_pitch + t * kLanes, sum[i][t]);
  }
}

class PlanarWeightGradient {
 public:
  PlanarWeightGradient(const Convolution& conv, const PlanarGradientPlan& plan) : conv_(conv), plan_(plan) {
    const Window& w = conv.window;
    const Weights& to = conv.weights;
    for (int64_t c = 0; c < inputs_; c++) {
      for (int64_t t = 0; t < volume(w.kernel); t++) {
        Extent at;
        for (int64_t d = 2, rest = t; d >= 0; rest /= w.kernel[d--])
          at[d] = rest % w.kernel[d] * w.dilation[d] - w.padding[d];
        taps_[c * to.c_stride + t * to.tap_stride] = x_.offset(at, c);
      }
    }
  }

  void run() const {
    const int64_t weights = plan_.groups * outputs_ * row_;
    const WeightBlocks blocks{ceil_div(conv_.groups, plan_.groups), weights, layout_.floats};
    reduce_weight_blocks(
        plan_, blocks, x_.boxes.count(),
        [&](int64_t block, Range boxes, float* result, float* scratch) {
          sum(groups_of(block), boxes, result, scratch);
        },
        [&](int64_t block, int64_t, const float* result) {
          with_type(conv_.weights.dtype, [&]<class T>(T) {
            convert(result, static_cast<T*>(conv_.weights.data) + block * weights,
                    groups_of(block).count * outputs_ * row_);
          });
        });
  }

 private:
  Range groups_of(int64_t block) const { return piece(conv_.groups, plan_.groups, block); }

  void sum(Range groups, Range own_boxes, float* result, float* scratch) const {
    const Range x_channels{groups.first * inputs_, groups.count * inputs_},
        k{groups.first * outputs_, groups.count * outputs_};
    float *const x = layout_.planes.in(scratch), *const y = layout_.y.in(scratch);
    float *const sums = layout_.sums.in(scratch), *const staged = layout_.staged.in(scratch);
    fill(sums, 0, k.count * row_ * kLanes);
    std::vector<Segment> lines;
    thread_local Lookahead ahead;
    for (int64_t index = own_boxes.first; index < own_boxes.end(); index++) {
      const Box box = x_.boxes[index];
      x_.stage(conv_.x, box, x_channels, staged, x);
      // The gradient is zero between a line's rows and after its end.
      float* const dense = k.count == 1 ? y : staged;
      int64_t length = 0;
      lines.clear();
      x_.for_lines(box, [&](Point point, int64_t place, int64_t rows) {
        length = round_up(x_.lines.length(rows, box.axis[2].count), kLanes);
        float* const line = dense + std::ssize(lines) * length * k.count;
        lines.push_back({place, std::ssize(lines) * length});
        const int64_t filled = rows == 1 ? box.axis[2].count : 0;
        fill(line + filled * k.count, 0, (length - filled) * k.count);
        for (int64_t row = 0; row < rows; row++, point.at[1]++) {
          load_pixels(conv_.y, {point.sample, pixel_at(conv_.y, point.at), box.axis[2].count}, k,
                      line + row * x_.lines.steps[1] * k.count, k.count);
        }
      });
      if (k.count > 1) transpose_matrix(std::ssize(lines) * length, k.count, staged, k.count, y, y_pitch_);
      ahead.clear();
      x_.boxes.look_ahead(conv_.x, index + 1, x_channels, ahead);
      y_boxes_.look_ahead(conv_.y, index + 1, k, ahead);
      ahead.pace(k.count * row_);
      for (int64_t group = 0; group < groups.count; group++) {
        multiply({x + group * inputs_ * x_.pitch, y + group * outputs_ * y_pitch_, y_pitch_,
                  sums + group * outputs_ * row_ * kLanes, row_ * kLanes, lines, length},
                 ahead);
      }
    }
    fill(result + (k.count * row_ - 1) / 16 * 16, 0, 16);
    for (int64_t i = 0; i < k.count * row_; i++) result[i] = total(load(sums + i * kLanes))[0];
  }

  void multiply(const Dots& d, Lookahead& ahead) const {
    constexpr int kRows = kPanelVectors == 4 ? 4 : 2;
    for (int64_t row = 0, rows; row < outputs_; row += rows) {
      rows = next_rows(outputs_ - row, kRows);
      with_constant<kRows>(rows, [&](auto height) {
        constexpr int kTaps = height() == 1 ? 8 : 6;
        for (int64_t t = 0, count; t < row_; t += count) {
          count = next_rows(row_ - t, kTaps);
          ahead.fetch(ahead.lines_during(rows * count));
          with_constant<kTaps>(count, [&](auto taps) {
            dots<height(), taps()>(d, row, &taps_[t], d.sums + row * d.sums_pitch + t * kLanes);
          });
        }
      });
    }
  }

  const Convolution& conv_;
  const PlanarGradientPlan& plan_;
  const int64_t inputs_ = conv_.x.channels / conv_.groups, outputs_ = conv_.y.channels / conv_.groups;
  const int64_t row_ = inputs_ * volume(conv_.window.kernel);  // weights in a filter
  const PlanarGradientScratch layout_{plan_,   kLanes,   window_axes(conv_.window, conv_.y.size),
                                      inputs_, outputs_, volume(conv_.window.kernel)};
  const Planes x_{conv_.y.batch, plan_.box, layout_};
  const Boxes y_boxes_{conv_.y.batch, window_axes({}, conv_.y.size), plan_.box, 1};
  const int64_t y_pitch_ = layout_.y_pitch;
  std::vector<int64_t> taps_ = std::vector<int64_t>(row_);  // in the order of the gradient's memory
};

}  // namespace mkldnn_ext::kernels::TIER
