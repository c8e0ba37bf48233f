// Linear maps that treat each axis alone: average pooling, interpolation, mirrored padding, and their gradients. A task
// is a piece of one row of results. It adds up the input rows that it reads, and then combines that row's pixels. A
// large window takes several such rounds, whose results are added in double precision.
#pragma once

#include "kernels/io/pixels.h"

namespace mkldnn_ext::kernels::TIER {

class Resampler {
 public:
  Resampler(const Input& x, const std::array<Stencil, 3>& stencils, const Image& y)
      : x_(x), stencils_(stencils), y_(y) {}

  void run() const {
    const int64_t pieces = ceil_div(y_.size[2], length_), rows = y_.pixels() / y_.size[2];
    const int64_t threads = threads_for(1.0 * (x_.pixels() + y_.pixels()) * x_.channels);
    parallel_tasks(threads, rows * pieces, (2 * round_pixels_ + length_) * pitch_, [&](int64_t task, float* scratch) {
      run_task(task / pieces, piece(y_.size[2], length_, task % pieces), scratch);
    });
  }

 private:
  static constexpr int64_t kPieceFloats = 4096, kRoundRows = 64;

  void run_task(int64_t row, Range own, float* sums) const {
    float *const values = sums + round_pixels_ * pitch_, *const results = values + round_pixels_ * pitch_;
    const int64_t sample = row / y_.size[1] / y_.size[0], floats = own.count * pitch_;
    const Extent at{row / y_.size[1] % y_.size[0], row % y_.size[1], own.first};
    int64_t low = x_.size[2], high = 0, rounds = 0;
    for (int64_t i = own.first; i < own.end(); i++) {
      for (const auto& run : stencils_[2][i])
        low = std::min(low, run.positions.first), high = std::max(high, run.positions.end());
    }
    std::vector<double> totals;
    const auto add_results = [&] {
      totals.resize(floats, -0.0);
      for (int64_t i = 0; i < floats; i++) totals[i] += results[i];
    };
    for_blocks({low, high - low}, round_pixels_, [&](Range span) {
      int64_t rows = 0;
      double total_weight = 0;
      // Interpolation rounds the running total of the rows' weights, so that they too add up to exactly 1.
      const auto rounded = [&](double weight) {
        if (!stencils_[1].interpolates()) return weight;
        const double before = std::exchange(total_weight, total_weight + weight);
        return Stencil::summable(total_weight) - Stencil::summable(before);
      };
      const auto end_round = [&] {
        if (rounds++) add_results();
        combine(sums, span, own, results);
        rows = 0;
      };
      for_positions(0, at[0], [&](int64_t depth, double depth_weight) {
        for_positions(1, at[1], [&](int64_t height, float height_weight) {
          load_pixels(x_, {sample, pixel_at(x_, {depth, height, span.first}), span.count}, {0, x_.channels}, values,
                      pitch_);
          add_row(values, span, rounded(depth_weight * height_weight), rows == 0, sums);
          if (++rows == kRoundRows) end_round();
        });
      });
      if (rows) end_round();
    });
    if (rounds == 0) fill(results, 0, floats);
    if (rounds > 1) add_results(), std::ranges::copy(totals, results);
    if (stencils_[2].averages()) divide(at, own, results);
    store_pixels(results, pitch_, y_, {sample, pixel_at(y_, at), own.count}, {0, y_.channels}, streamed_);
  }

  void divide(const Extent& at, Range own, float* results) const {
    const double rows = static_cast<double>(stencils_[0].divisor(at[0])) * stencils_[1].divisor(at[1]);
    for (int64_t i = own.first; i < own.end(); i++, results += pitch_) {
      const Vec divisor = splat(rows * stencils_[2].divisor(i));
      for (int64_t c = 0; c < pitch_; c += kLanes) store(results + c, load(results + c) / divisor);
    }
  }

  template <class F>
  ALWAYS_INLINE void for_positions(int d, int64_t result, F body) const {
    for (const auto& run : stencils_[d][result]) {
      for (int64_t i = run.positions.first; i < run.positions.end(); i++) body(i, run.weight * stencils_[d].scale(i));
    }
  }

  ALWAYS_INLINE void add_row(const float* values, Range span, float weight, bool first, float* sums) const {
    const int64_t pitch = pitch_;
    for (int64_t i = 0; i < span.count; i++, values += pitch, sums += pitch) {
      const Vec factor = splat(weight * stencils_[2].scale(span.first + i));
      for (int64_t c = 0; c < pitch; c += kLanes)
        store(sums + c, first ? load(values + c) * factor : load(values + c) * factor + load(sums + c));
    }
  }

  // Writes what the pixels of `span` add to the results `own`.
  [[gnu::noinline]] void combine(const float* sums, Range span, Range own, float* results) const {
    const int64_t pitch = pitch_;
    for (int64_t i = own.first; i < own.end(); i++, results += pitch) {
      bool first = true;
      for (const auto& run : stencils_[2][i]) {
        const Range part = overlap(run.positions, span);
        if (part.count == 0) continue;
        const float* const from = sums + (part.first - span.first) * pitch;
        const Vec weight = splat(run.weight);
        for (int64_t c = 0; c < pitch; c += kLanes) {
          Vec sum = load(from + c);
          int64_t j = 1;
          for (const float* next = from + pitch + c; j + 4 <= part.count; j += 4, next += 4 * pitch)
            sum += load(next) + load(next + pitch) + (load(next + 2 * pitch) + load(next + 3 * pitch));
          for (; j < part.count; j++) sum += load(from + j * pitch + c);
          store(results + c, first ? sum * weight : sum * weight + load(results + c));
        }
        first = false;
      }
      if (first) fill(results, 0, pitch);
    }
  }

  const Input& x_;
  const std::array<Stencil, 3>& stencils_;
  const Image& y_;
  const bool streamed_ = streams(y_);
  const int64_t pitch_ = round_up(x_.channels, kLanes);
  const int64_t length_ =
      even_size(y_.size[2], 1.0 * kPieceFloats / pitch_ * y_.size[2] / std::max(x_.size[2], y_.size[2]));
  const int64_t round_pixels_ = std::min(std::max<int64_t>(2 * kPieceFloats / pitch_, 16), x_.size[2]);
};

inline void resample(const Input& x, const std::array<Stencil, 3>& stencils, const Image& y) {
  Resampler(x, stencils, y).run();
}

}  // namespace mkldnn_ext::kernels::TIER
