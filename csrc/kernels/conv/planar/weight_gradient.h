// The planar weight gradient: a dot product of two planes for each weight.
#pragma once

#include "kernels/conv/driver.h"
#include "kernels/conv/planar/planes.h"

namespace mkldnn_ext::kernels::TIER {

// Lane by lane, for rows i and taps t:
//   sums[i * sums_pitch + t * kLanes] +=
//       sum over lines s and k < length of y[i * y_pitch + s.b + k] * x[taps[t] + s.a + k]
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
  for_tile<Rows, Taps>([&](int i, int t) INLINE_LAMBDA { add_to(sums + i * d.sums_pitch + t * kLanes, sum[i][t]); });
}

class PlanarWeightGradient final : public BoxKernel {
 public:
  using BoxKernel::BoxKernel;

  Verdict run() {
    const Weights& gradient = conv_.weight_gradient;
    for (int64_t c = 0; c < inputs_; c++) {
      for (int64_t tap = 0; tap < taps_; tap++)
        offsets_[c * gradient.c_stride + tap * gradient.tap_stride] = x_.offset(conv_.window.reach(tap), c);
    }
    sum_weight_gradient({x_.boxes, y_boxes_, ceil_div(conv_.groups, plan_.input_block), layout_.floats},
                        {1, plan_.input_block * results_ * filter_});
    return check_finite_gradient();
  }

 private:
  Range groups_of(int64_t block) const { return piece(conv_.groups, plan_.input_block, block); }
  Range reads(int64_t block) const override { return times(groups_of(block), inputs_); }
  Range writes(int64_t block) const override { return times(groups_of(block), results_); }
  double multiplications(const Task& task) const override { return writes(task.place.block).count * filter_; }

  // A block's sums lie as the gradient does, so they count as one long row.
  std::pair<WeightPanel, int64_t> gradient_panel(int64_t block, int64_t) const override {
    return {{{conv_.weight_gradient.data, conv_.weight_gradient.dtype, 1}, times(writes(block), filter_), {0, 1}}, 0};
  }

  void stage(const Task& task) const override {
    x_.stage(input_, task.box, reads(task.place.block), layout_.staged.in(task.scratch), task.scratch);
  }

  // Makes planes of y whose lines match those of x. They are zero between a line's rows and after its end. Returns the
  // length of a line.
  int64_t stage_y(const Task& task, std::vector<Segment>& lines) const {
    const Range channels = writes(task.place.block);
    const int64_t count = channels.count, columns = task.box.axis[2].count;
    float* const planes = layout_.y.in(task.scratch);
    float* const pixels = count == 1 ? planes : layout_.staged.in(task.scratch);
    int64_t length = 0;
    x_.for_lines(task.box, [&](Point point, int64_t place, int64_t rows) {
      length = round_up(x_.lines.length(rows, columns), kLanes);
      lines.push_back({place, std::ssize(lines) * length});
      float* const line = pixels + lines.back().b * count;
      const int64_t filled = rows == 1 ? columns : 0;
      fill(line + filled * count, 0, (length - filled) * count);
      for (int64_t row = 0; row < rows; row++, point.at[1]++) {
        load_pixels(conv_.y, {point.sample, pixel_at(conv_.y, point.at), columns}, channels,
                    line + row * x_.lines.steps[1] * count, count);
      }
    });
    if (count > 1) transpose_matrix(std::ssize(lines) * length, count, pixels, count, planes, layout_.y_pitch);
    return length;
  }

  void compute(const Task& task) const override {
    const int64_t weights = writes(task.place.block).count * filter_;
    float* const sums = layout_.sums.in(task.scratch);
    if (task.is_first) fill(sums, 0, weights * kLanes);
    thread_local std::vector<Segment> lines;
    lines.clear();
    const int64_t length = stage_y(task, lines);
    for (int64_t group = 0; group < groups_of(task.place.block).count; group++) {
      multiply(
          {task.scratch + group * inputs_ * x_.pitch, layout_.y.in(task.scratch) + group * results_ * layout_.y_pitch,
           layout_.y_pitch, sums + group * results_ * filter_ * kLanes, filter_ * kLanes, lines, length},
          task.ahead);
    }
    for (int64_t i = 0; i < weights && task.is_last; i++) task.sums[i] = total(load(sums + i * kLanes))[0];
  }

  void multiply(const Dots& d, Lookahead& ahead) const {
    constexpr int kRows = kPanelVectors;
    for (int64_t row = 0, rows; row < results_; row += rows) {
      rows = next_rows(results_ - row, kRows);
      with_constant<kRows>(rows, [&](auto height) {
        constexpr int kTaps = height() == 1 ? 8 : 6;
        for (int64_t t = 0, count; t < filter_; t += count) {
          count = next_rows(filter_ - t, kTaps);
          ahead.fetch(ahead.lines_during(rows * count));
          with_constant<kTaps>(count, [&](auto taps) {
            dots<height(), taps()>(d, row, &offsets_[t], d.sums + row * d.sums_pitch + t * kLanes);
          });
        }
      });
    }
  }

  const int64_t filter_ = inputs_ * taps_;  // weights in a filter
  const PlanarGradientScratch layout_{plan_, kLanes, window_axes(conv_.window, conv_.y.size), inputs_, results_, taps_};
  const Planes x_{conv_.y.batch, plan_.box, layout_};
  const Boxes y_boxes_{conv_.y.batch, window_axes({}, conv_.y.size), plan_.box, 1};
  std::vector<int64_t> offsets_ =
      std::vector<int64_t>(filter_);  // in x's planes, in the order of the gradient's memory
};

}  // namespace mkldnn_ext::kernels::TIER
