// The sizes that a search chooses among. Each ladder is in rising order, and has one rung at least.
#pragma once

#include "kernels/conv/planner/estimate.h"

namespace mkldnn_ext::kernels {

class Ladder {
 public:
  static constexpr int kMostRungs = 14;

  Ladder(std::initializer_list<int64_t> rungs) {
    for (const int64_t rung : rungs) add(rung);
  }

  // `least`, twice as much, ... up to `most`.
  static Ladder doubling(int64_t least, int64_t most);

  // Even cuts of `total` into pieces of about those sizes, in multiples of `unit`.
  static Ladder cutting(int64_t total, int64_t least, int64_t most, int64_t unit = 1);

  int size() const { return size_; }
  int64_t operator[](int rung) const { return rungs_[rung]; }

  // The highest rung that is at most `value`, or else the first.
  int below(double value) const;

 private:
  void add(int64_t value) {
    if (size_ == 0 || value > rungs_[size_ - 1]) rungs_[size_++] = value;
  }

  std::array<int64_t, kMostRungs> rungs_;
  int size_ = 0;
};

// Into how many parts a weight gradient's boxes are cut: one on the first rung, and then enough to give each thread 1,
// 2, 4 or 8 tasks.
constexpr int kPartRungs = 5;
int64_t parts_for(const Machine& machine, int64_t blocks, double block_floats, int64_t boxes, int rung);

// A grid that is cut into boxes.
struct Cut {
  BoxSize box;
  int64_t count;
  double points, staged;  // of one box; the second counts pixels
  double pixels, rows;    // that all boxes stage together
};

// Boxes of at most so many points, each worked out when it is first asked for.
class BoxLadder {
 public:
  BoxLadder(int64_t batch, const Axes& axes, const Ladder& points);

  int size() const { return size_; }
  int below(double points) const { return std::min(points_.below(points), size_ - 1); }

  // Null if a box stages more than that many pixels, except on the first rung.
  const Cut* at(int rung, double most_staged = HUGE_VAL) {
    if (!(known_ >> rung & 1)) work_out(rung, most_staged);
    return rung == 0 || cuts_[rung].staged <= most_staged ? &cuts_[rung] : nullptr;
  }

 private:
  void work_out(int rung, double most_staged);

  const int64_t batch_;
  const Axes& axes_;
  const Ladder points_;
  int size_ = 1;
  unsigned known_ = 0;
  union {  // which leaves them uninitialised
    Cut cuts_[Ladder::kMostRungs];
  };
};

}  // namespace mkldnn_ext::kernels
