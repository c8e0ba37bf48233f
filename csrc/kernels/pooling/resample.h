// Separable linear maps of a channels-last image: average pooling, interpolation, mirrored padding, and their
// gradients. Each axis has a Stencil. Lanes are channels.
//
//   in parallel: rows of results, pieces of a row
//     for each span of the input's columns that the piece reads
//       column_sums = the weighted sum of the input's rows that the stencils of depth and height name
//       results = the stencil of the width, applied to column_sums
//
// One span with up to kRoundRows rows is a round. Most tasks have one. The results of several rounds, which a large
// window needs, are added in double precision.
#pragma once

#include "kernels/io/pixels.h"

namespace mkldnn_ext::kernels::TIER {

class Resampler {
 public:
  Resampler(const Input& x, const std::array<Stencil, 3>& stencils, const Image& y)
      : x_(x), stencils_(stencils), y_(y) {}

  void run() const {
    const int64_t pieces = ceil_div(y_.size[2], piece_pixels_);
    const int64_t rows = y_.pixels() / y_.size[2];
    const int64_t threads = threads_for(1.0 * (x_.pixels() + y_.pixels()) * x_.channels);
    const int64_t scratch_floats = (2 * span_pixels_ + piece_pixels_) * pitch_;
    parallel_tasks(threads, rows * pieces, scratch_floats, [&](int64_t task, float* scratch) {
      run_task(task / pieces, piece(y_.size[2], piece_pixels_, task % pieces), scratch);
    });
  }

 private:
  static constexpr int64_t kPieceFloats = 4096;  // 16 KB of a row, of the input or the result, whichever is wider
  static constexpr int64_t kRoundRows = 64;      // keeps the relative error of an f32 sum near sqrt(64) * 2^-24

  void run_task(int64_t row, Range columns, float* scratch) const {
    float* const column_sums = scratch;
    float* const input_row = column_sums + span_pixels_ * pitch_;
    float* const results = input_row + span_pixels_ * pitch_;
    const int64_t result_floats = columns.count * pitch_;
    const int64_t sample = row / y_.size[1] / y_.size[0];
    const Extent first_result{row / y_.size[1] % y_.size[0], row % y_.size[1], columns.first};

    int64_t rounds = 0;
    std::vector<double> totals;
    const auto add_results_to_totals = [&] {
      totals.resize(result_floats, -0.0);
      for (int64_t i = 0; i < result_floats; i++) totals[i] += results[i];
    };
    for_blocks(input_columns(columns), span_pixels_, [&](Range span) {
      int64_t summed_rows = 0;
      double total_weight = 0;
      // Interpolation rounds the running total of the rows' weights, so that they too add up to exactly 1.
      const auto rounded = [&](double weight) {
        if (!stencils_[1].interpolates()) return weight;
        const double before = total_weight;
        total_weight += weight;
        return Stencil::summable(total_weight) - Stencil::summable(before);
      };
      const auto end_round = [&] {
        if (rounds > 0) add_results_to_totals();
        apply_width_stencil(column_sums, span, columns, results);
        rounds++;
        summed_rows = 0;
      };
      for_positions(0, first_result[0], [&](int64_t depth, double depth_weight) {
        for_positions(1, first_result[1], [&](int64_t height, float height_weight) {
          const Run run{sample, pixel_at(x_, {depth, height, span.first}), span.count};
          load_pixels(x_, run, {0, x_.channels}, input_row, pitch_);
          add_row(input_row, span, rounded(depth_weight * height_weight), summed_rows == 0, column_sums);
          summed_rows++;
          if (summed_rows == kRoundRows) end_round();
        });
      });
      if (summed_rows > 0) end_round();
    });

    if (rounds == 0) fill(results, 0, result_floats);
    if (rounds > 1) {
      add_results_to_totals();
      std::ranges::copy(totals, results);
    }
    if (stencils_[2].averages()) divide_by_window_sizes(first_result, columns, results);
    store_pixels(results, pitch_, y_, {sample, pixel_at(y_, first_result), columns.count}, {0, y_.channels}, streamed_);
  }

  // The input's columns that these columns of the result read. The count is negative if they read none.
  Range input_columns(Range columns) const {
    int64_t first = x_.size[2], end = 0;
    for (int64_t i = columns.first; i < columns.end(); i++) {
      for (const Stencil::Run& run : stencils_[2][i]) {
        first = std::min(first, run.positions.first);
        end = std::max(end, run.positions.end());
      }
    }
    return {first, end - first};
  }

  void divide_by_window_sizes(const Extent& first_result, Range columns, float* results) const {
    const double rows = 1.0 * stencils_[0].divisor(first_result[0]) * stencils_[1].divisor(first_result[1]);
    for (int64_t i = 0; i < columns.count; i++) {
      const Vec divisor = splat(rows * stencils_[2].divisor(columns.first + i));
      float* const pixel = results + i * pitch_;
      for (int64_t c = 0; c < pitch_; c += kLanes) store(pixel + c, load(pixel + c) / divisor);
    }
  }

  // Calls body(position, weight) for the input's positions along axis d that a result reads.
  template <class F>
  ALWAYS_INLINE void for_positions(int d, int64_t result, F body) const {
    for (const Stencil::Run& run : stencils_[d][result]) {
      for (int64_t i = run.positions.first; i < run.positions.end(); i++) body(i, run.weight * stencils_[d].scale(i));
    }
  }

  ALWAYS_INLINE void add_row(const float* row, Range span, float weight, bool is_first, float* sums) const {
    const int64_t pitch = pitch_;
    for (int64_t i = 0; i < span.count; i++) {
      const Vec factor = splat(weight * stencils_[2].scale(span.first + i));
      const float* const pixel = row + i * pitch;
      float* const sum = sums + i * pitch;
      for (int64_t c = 0; c < pitch; c += kLanes)
        store(sum + c, is_first ? load(pixel + c) * factor : load(pixel + c) * factor + load(sum + c));
    }
  }

  // Sums one vector of channels over `count` pixels. Four at a time shortens the chain of dependent additions.
  ALWAYS_INLINE static Vec sum_of_pixels(const float* first, int64_t count, int64_t pitch) {
    Vec sum = load(first);
    int64_t i = 1;
    for (; i + 4 <= count; i += 4) {
      const float* const next = first + i * pitch;
      sum += load(next) + load(next + pitch) + (load(next + 2 * pitch) + load(next + 3 * pitch));
    }
    for (; i < count; i++) sum += load(first + i * pitch);
    return sum;
  }

  // Writes what the input's columns in `span` contribute to the result's `columns`.
  [[gnu::noinline]] void apply_width_stencil(const float* column_sums, Range span, Range columns,
                                             float* results) const {
    const int64_t pitch = pitch_;
    for (int64_t i = 0; i < columns.count; i++) {
      float* const result = results + i * pitch;
      bool is_unwritten = true;
      for (const Stencil::Run& run : stencils_[2][columns.first + i]) {
        const Range positions = overlap(run.positions, span);
        if (positions.count == 0) continue;
        const float* const first = column_sums + (positions.first - span.first) * pitch;
        const Vec weight = splat(run.weight);
        for (int64_t c = 0; c < pitch; c += kLanes) {
          const Vec sum = sum_of_pixels(first + c, positions.count, pitch);
          store(result + c, is_unwritten ? sum * weight : sum * weight + load(result + c));
        }
        is_unwritten = false;
      }
      if (is_unwritten) fill(result, 0, pitch);
    }
  }

  const Input& x_;
  const std::array<Stencil, 3>& stencils_;
  const Image& y_;
  const bool streamed_ = streams(y_);
  const int64_t pitch_ = round_up(x_.channels, kLanes);
  const int64_t piece_pixels_ =
      even_size(y_.size[2], 1.0 * kPieceFloats / pitch_ * y_.size[2] / std::max(x_.size[2], y_.size[2]));
  // Twice a piece's share of the input leaves room for the overlap of the windows.
  const int64_t span_pixels_ = std::min(std::max<int64_t>(2 * kPieceFloats / pitch_, 16), x_.size[2]);
};

inline void resample(const Input& x, const std::array<Stencil, 3>& stencils, const Image& y) {
  Resampler(x, stencils, y).run();
}

}  // namespace mkldnn_ext::kernels::TIER
