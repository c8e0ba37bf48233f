// Means and variances from blocks of rows. A block sums f32 distances from a pivot, so that a large mean cancels before
// anything is squared, and blocks are merged in double precision.
#pragma once

#include "kernels/io/pixels.h"

namespace mkldnn_ext::kernels::TIER {

constexpr int kPivotRows = 16;

// The mean of a block's first rows. One row alone would not do: it may be an outlier, far from all the others.
template <class Row>
ALWAYS_INLINE Vec pivot_of(int64_t rows, Row row) {
  const Vec first = row(0);
  Vec distances{};
  for (int64_t i = 1; i < rows; i++) distances += row(i) - first;
  return first + distances * (1.f / rows);
}

// Running totals for each channel, as distances from the first pivot that they saw.
class MomentSums {
 public:
  explicit MomentSums(int64_t channels) : channels_(channels), totals_(3 * channels) {}

  // `block` holds the pivots, the sums and the sums of squares, `step` apart.
  template <class T>
  void add(const T* block, int64_t step, double rows) {
    double* __restrict origin = totals_.data(), * __restrict sum = origin + channels_;
    double* __restrict squares = sum + channels_;
    if (rows_ == 0) std::copy_n(block, channels_, origin);
    rows_ += rows;
    for (int64_t c = 0; c < channels_; c++) {
      const double offset = block[c] - origin[c];
      sum[c] += block[step + c] + rows * offset;
      squares[c] += block[2 * step + c] + offset * (2.0 * block[step + c] + rows * offset);
    }
  }

  // Adds what another has seen of its channels from `first` on.
  void add(const MomentSums& other, int64_t first) {
    if (other.rows_ > 0) add(&other.totals_[first], other.channels_, other.rows_);
  }

  void write(Moments& moments, int64_t first) const {
    for (int64_t c = 0; c < channels_; c++) {
      const double offset = totals_[channels_ + c] / rows_;
      moments.mean[first + c] = totals_[c] + offset;
      moments.variance[first + c] = std::max(totals_[2 * channels_ + c] / rows_ - offset * offset, 0.0);
    }
  }

 private:
  int64_t channels_;
  double rows_ = 0;
  std::vector<double> totals_;
};

}  // namespace mkldnn_ext::kernels::TIER
