// A sparse matrix from the positions along one axis to the results along it.
#pragma once

#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

namespace mkldnn_ext::kernels {

class Stencil {
 public:
  struct Tap {
    std::int64_t position;
    float weight;
  };

  void add(std::int64_t position, double weight) { taps_.push_back({position, static_cast<float>(weight)}); }
  void end_result() { starts_.push_back(taps_.size()); }

  std::span<const Tap> operator[](std::int64_t result) const {
    return {taps_.data() + starts_[result], taps_.data() + starts_[result + 1]};
  }

  // That of the gradient.
  Stencil transposed(std::int64_t positions) const {
    Stencil other;
    other.taps_.resize(taps_.size()), other.starts_.resize(positions + 1);
    for (const Tap& tap : taps_) other.starts_[tap.position + 1]++;
    std::partial_sum(other.starts_.begin(), other.starts_.end(), other.starts_.begin());
    std::vector<std::size_t> next = other.starts_;
    for (std::int64_t result = 0; result + 1 < std::ssize(starts_); result++) {
      for (const Tap& tap : (*this)[result]) other.taps_[next[tap.position]++] = {result, tap.weight};
    }
    return other;
  }

 private:
  std::vector<Tap> taps_;
  std::vector<std::size_t> starts_{0};
};

}  // namespace mkldnn_ext::kernels
