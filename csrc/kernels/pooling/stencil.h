// A sparse matrix from the positions along one axis to the results along it. It holds runs of positions that share a
// weight, so its size follows the length of the axis whatever the window.
#pragma once

#include <numeric>
#include <span>

#include "kernels/grid.h"

namespace mkldnn_ext::kernels {

class Stencil {
 public:
  struct Run {
    Range positions;
    float weight;
  };

  // A stencil is made of single positions alone, or of one window for each result. Windows never move back.
  void add(int64_t position, double weight) { runs_.push_back({{position, 1}, static_cast<float>(weight)}); }

  // The result is the window's sum over the divisor. A product with its inverse could take a mean of ones above 1.
  void add_window(Range positions, int64_t divisor) {
    runs_.push_back({positions, 1});
    divisors_.push_back(divisor);
  }

  // A mixture of two positions, whose weights add up to exactly 1.
  void add_between(int64_t first, int64_t second, double second_weight) {
    add(first, 1 - summable(second_weight));
    add(second, summable(second_weight));
    interpolates_ = true;
  }

  void end_result() { starts_.push_back(runs_.size()); }

  std::span<const Run> operator[](int64_t result) const {
    return {runs_.data() + starts_[result], runs_.data() + starts_[result + 1]};
  }

  bool averages() const { return !divisors_.empty(); }
  bool interpolates() const { return interpolates_; }
  float divisor(int64_t result) const { return averages() ? divisors_[result] : 1; }

  // The nearest multiple of 2^-24. f32 adds such weights without rounding, up to a total of 1.
  static double summable(double weight) { return static_cast<int64_t>(weight * 0x1p24 + 0.5) * 0x1p-24; }

  // A further factor for a position, in whichever run it is read.
  float scale(int64_t position) const { return scales_.empty() ? 1 : scales_[position]; }

  // The stencil of the gradient.
  Stencil transposed(int64_t positions) const {
    Stencil other;
    if (averages()) {
      for (const float divisor : divisors_) other.scales_.push_back(1 / divisor);
      for (int64_t position = 0, first = 0, end = 0; position < positions; position++) {
        while (first < std::ssize(runs_) && runs_[first].positions.end() <= position) first++;
        while (end < std::ssize(runs_) && runs_[end].positions.first <= position) end++;
        if (first < end) other.runs_.push_back({{first, end - first}, 1});
        other.end_result();
      }
      return other;
    }
    other.runs_.resize(runs_.size()), other.starts_.resize(positions + 1);
    for (const Run& run : runs_) other.starts_[run.positions.first + 1]++;
    std::partial_sum(other.starts_.begin(), other.starts_.end(), other.starts_.begin());
    std::vector<std::size_t> next = other.starts_;
    for (int64_t result = 0; result + 1 < std::ssize(starts_); result++) {
      for (const Run& run : (*this)[result]) other.runs_[next[run.positions.first]++] = {{result, 1}, run.weight};
    }
    return other;
  }

 private:
  std::vector<Run> runs_;
  std::vector<std::size_t> starts_{0};
  std::vector<float> scales_, divisors_;
  bool interpolates_ = false;
};

}  // namespace mkldnn_ext::kernels
