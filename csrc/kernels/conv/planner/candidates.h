// The sizes that a search chooses among, along one axis of its grid. They are in rising order, and there is always one.
#pragma once

#include <optional>

#include "kernels/conv/planner/estimate.h"

namespace mkldnn_ext::kernels {

class Candidates {
 public:
  static constexpr int kMost = 14;

  Candidates(std::initializer_list<int64_t> sizes) {
    for (const int64_t size : sizes) add(size);
  }

  // `least`, twice as much, and so on up to `most`.
  static Candidates doubling(int64_t least, int64_t most);

  // Even cuts of `total` into pieces of about those sizes, in multiples of `unit`.
  static Candidates cutting(int64_t total, int64_t least, int64_t most, int64_t unit = 1);

  int size() const { return size_; }
  int64_t operator[](int index) const { return sizes_[index]; }

  // The index of the largest that is at most `value`, or else 0.
  int below(double value) const;

 private:
  void add(int64_t value) {
    if (size_ == 0 || value > sizes_[size_ - 1]) sizes_[size_++] = value;
  }

  std::array<int64_t, kMost> sizes_;
  int size_ = 0;
};

// Into how many parts a weight gradient's boxes are cut. Index 0 gives one part, and the others enough to give each
// thread 1, 2, 4 or 8 tasks.
constexpr int kPartChoices = 5, kLikelyParts = 2;
int64_t parts_for(const Machine& machine, int64_t blocks, double block_floats, int64_t boxes, int index);

// A grid that is cut into boxes.
struct Cut {
  BoxSize box;
  int64_t count;
  double points, staged_pixels;  // of one box
  double all_pixels, all_rows;   // that all boxes stage together
};

// Boxes of at most so many points. Each is worked out when it is first asked for.
class BoxCandidates {
 public:
  BoxCandidates(int64_t batch, const Axes& axes, const Candidates& points);

  int size() const { return size_; }
  int below(double points) const { return std::min(points_.below(points), size_ - 1); }

  // Null if a box stages more than that many pixels, unless it is the smallest.
  const Cut* at(int index, double most_staged = HUGE_VAL) {
    if (!cuts_[index]) cuts_[index] = work_out(index, most_staged);
    return index == 0 || cuts_[index]->staged_pixels <= most_staged ? &*cuts_[index] : nullptr;
  }

 private:
  Cut work_out(int index, double most_staged) const;

  const int64_t batch_;
  const Axes axes_;
  const Candidates points_;
  int size_ = 1;
  std::array<std::optional<Cut>, Candidates::kMost> cuts_;
};

}  // namespace mkldnn_ext::kernels
