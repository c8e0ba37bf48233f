// A sparse matrix from the input's positions along one axis to the results along it. Each result has a list of runs,
// which are neighbouring positions that share a weight. So its size follows the length of the axis, whatever the
// window.
#pragma once

#include <numeric>
#include <span>

#include "kernels/grid.h"

namespace mkldnn_ext::kernels {

// Build it result by result: add the result's terms, and call `end_result`. A stencil has either single positions
// alone, or one window for each result. A window neither begins nor ends before the previous one does.
class Stencil {
 public:
  struct Run {
    Range positions;
    float weight;
  };

  void add(int64_t position, double weight) { runs_.push_back({{position, 1}, static_cast<float>(weight)}); }

  // The result is the window's sum, divided by `divisor`. Multiplying by the inverse could take a mean of ones above 1.
  void add_window(Range positions, int64_t divisor) {
    runs_.push_back({positions, 1});
    divisors_.push_back(divisor);
  }

  // Interpolates between two positions, with weights that add up to exactly 1.
  void add_between(int64_t first, int64_t second, double second_weight) {
    add(first, 1 - summable(second_weight));
    add(second, summable(second_weight));
    interpolates_ = true;
  }

  void end_result() { first_runs_.push_back(runs_.size()); }

  std::span<const Run> operator[](int64_t result) const {
    return {runs_.data() + first_runs_[result], runs_.data() + first_runs_[result + 1]};
  }

  bool averages() const { return !divisors_.empty(); }
  bool interpolates() const { return interpolates_; }
  float divisor(int64_t result) const { return averages() ? divisors_[result] : 1; }

  // Rounds to the nearest multiple of 2^-24. f32 adds such weights without rounding, up to a total of 1.
  static double summable(double weight) { return static_cast<int64_t>(weight * 0x1p24 + 0.5) * 0x1p-24; }

  // A factor of the position itself, besides the weight of any run that reads it. The gradient of an average has these.
  float scale(int64_t position) const { return scales_.empty() ? 1 : scales_[position]; }

  // The stencil of the gradient, for an input of so many positions.
  Stencil transposed(int64_t positions) const {
    return averages() ? transposed_windows(positions) : transposed_positions(positions);
  }

 private:
  // The windows that cover a position are neighbours, so they make one run.
  Stencil transposed_windows(int64_t positions) const {
    Stencil transpose;
    for (const float divisor : divisors_) transpose.scales_.push_back(1 / divisor);
    int64_t first = 0, end = 0;
    for (int64_t position = 0; position < positions; position++) {
      while (first < std::ssize(runs_) && runs_[first].positions.end() <= position) first++;
      while (end < std::ssize(runs_) && runs_[end].positions.first <= position) end++;
      if (first < end) transpose.runs_.push_back({{first, end - first}, 1});
      transpose.end_result();
    }
    return transpose;
  }

  // A counting sort of the runs by their position.
  Stencil transposed_positions(int64_t positions) const {
    Stencil transpose;
    std::vector<std::size_t>& first_runs = transpose.first_runs_;
    first_runs.resize(positions + 1);
    for (const Run& run : runs_) first_runs[run.positions.first + 1]++;
    std::partial_sum(first_runs.begin(), first_runs.end(), first_runs.begin());
    std::vector<std::size_t> next_free = first_runs;
    transpose.runs_.resize(runs_.size());
    for (int64_t result = 0; result + 1 < std::ssize(first_runs_); result++) {
      for (const Run& run : (*this)[result]) {
        std::size_t& index = next_free[run.positions.first];
        transpose.runs_[index] = {{result, 1}, run.weight};
        index++;
      }
    }
    return transpose;
  }

  std::vector<Run> runs_;
  std::vector<std::size_t> first_runs_{0};  // the index of each result's first run, and then the number of runs
  std::vector<float> scales_, divisors_;
  bool interpolates_ = false;
};

}  // namespace mkldnn_ext::kernels
