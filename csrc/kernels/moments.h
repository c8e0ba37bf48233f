// Means and variances from blocks of rows. A block sums f32 distances from a pivot, so that a large mean cancels before
// anything is squared, and blocks are merged in double precision.
#pragma once

#include "kernels/pixels.h"

namespace mkldnn_ext::kernels::TIER {

constexpr int kPivotRows = 16;

// The mean of a block's first rows. One row alone would not do: it may be an outlier, far from all the others.
template <class Row>
ALWAYS_INLINE Vec pivot_of(int64_t rows, Row row) {
  const Vec first = row(0);
  Vec distances{};
  UNROLL for (int i = 1; i < kPivotRows; i++) {
    if (i < rows) distances += row(i) - first;
  }
  return first + distances * (1.f / rows);
}

// Adds up [part][size] values.
inline void add_up(const double* partial, int64_t parts, int64_t size, double* sums) {
  std::copy_n(partial, size, sums);
  for (int64_t part = 1; part < parts; part++) {
    for (int64_t i = 0; i < size; i++) sums[i] += partial[part * size + i];
  }
}

// One task's running totals for each channel, as distances from the first pivot that it saw.
class MomentSums {
 public:
  explicit MomentSums(int64_t channels) : channels_(channels), totals_(4 * channels) {}

  // `block` holds the pivots, the sums and the sums of squares, `step` apart.
  void add(const float* block, int64_t step, int64_t rows, Range channels) {
    double *const count = &totals_[channels.first], *const origin = count + channels_;
    double *const sum = origin + channels_, *const squares = sum + channels_;
    if (count[0] == 0) std::copy_n(block, channels.count, origin);
    for (int64_t c = 0; c < channels.count; c++) {
      const double offset = block[c] - origin[c];
      count[c] += rows;
      sum[c] += block[step + c] + rows * offset;
      squares[c] += block[2 * step + c] + offset * (2.0 * block[step + c] + rows * offset);
    }
  }

  // Appends the moments of all that the tasks saw.
  static void merge(std::span<const MomentSums> tasks, Moments& moments) {
    const int64_t channels = tasks[0].channels_;
    std::vector<double> count(channels), mean(channels), spread(channels);
    for (const MomentSums& task : tasks) {
      const double* totals = task.totals_.data();
      for (int64_t c = 0; c < channels; c++) {
        const double rows = totals[c], sum = totals[2 * channels + c], offset = sum / std::max(rows, 1.0);
        const double gap = totals[channels + c] + offset - mean[c], weight = rows / std::max(count[c] + rows, 1.0);
        spread[c] += totals[3 * channels + c] - sum * offset + gap * weight * count[c] * gap;
        mean[c] += gap * weight;
        count[c] += rows;
      }
    }
    for (int64_t c = 0; c < channels; c++) {
      moments.mean.push_back(mean[c]);
      moments.variance.push_back(std::max(spread[c] / count[c], 0.0));
    }
  }

 private:
  int64_t channels_;
  std::vector<double> totals_;
};

}  // namespace mkldnn_ext::kernels::TIER
