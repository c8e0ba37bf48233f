#include "kernels/conv/planner/search.h"

#include <bitset>

namespace mkldnn_ext::kernels {
namespace {

// On random layers these find a plan that costs 0.3% more than the best in the mean, and 1.5% at the 95th percentile.
// A walk ends if it costs that many times the best plan so far: at its start, after one turn, and before its last
// steps.
constexpr double kHopeless = 1.6, kFarBehind = 1.15, kBehind = 1.02;
// Rounding makes the costs uneven, so a walk goes on over a hill of this height.
constexpr double kLowHill = 0.1;

}  // namespace

class Search::Walk {
 public:
  Walk(Search& search, const Point& sizes, const Estimator& estimate)
      : search_(search), sizes_(sizes), estimate_(estimate), rival_(search.best_->cost) {}

  void list_all() {
    for (Point at{}; at.back() < sizes_.back();) {
      if (estimate_(at, plan_)) search_.list_->push_back(plan_);
      for (int d = 0; ++at[d] == sizes_[d] && d + 1 < kMostAxes;) at[d++] = 0;
    }
  }

  Point from(const Point& start) {
    // A point that has no plan overflows the cache, so look among the smaller ones.
    for (int d = 0; d < kMostAxes; d++) here_[d] = std::min(start[d], sizes_[d] - 1);
    for (int d = 0; visit(here_) == HUGE_VAL; d = (d + 1) % kMostAxes) {
      if (here_ == Point{}) return start;
      here_[d] = std::max(here_[d] - 1, 0);
    }
    if (cost_ > kHopeless * rival_ && plan_->tasks >= search_.threads_) return here_;
    while (true) {
      const bool moved = turn();
      if (cost_ > kFarBehind * rival_) break;
      if (!moved && !(cost_ < kBehind * rival_ && trade())) break;
    }
    return here_;
  }

 private:
  // Moves to the point if it is cheaper. Returns its cost, or infinity if it is not new.
  double visit(const Point& at) {
    size_t index = 0;
    for (int d = 0; d < kMostAxes; d++) index = index * sizes_[d] + at[d];
    if (seen_[index %= seen_.size()]) return HUGE_VAL;
    seen_[index] = true;
    if (!estimate_(at, plan_)) return HUGE_VAL;
    const double cost = plan_->cost;
    if (cost < cost_) here_ = at, cost_ = cost;
    if (cost == cost_ && cost < search_.best_->cost) search_.best_ = plan_;
    return cost;
  }

  // Follows each axis downhill. Returns whether it has moved.
  bool turn() {
    const double before = cost_;
    for (int d = 0; d < kMostAxes; d++) {
      for (const int first = here_[d]; const int step : {1, -1}) {
        if (here_[d] != first) break;
        for (Point at = here_; at[d] += step, at[d] >= 0 && at[d] < sizes_[d];) {
          if (const double cost = visit(at); cost > cost_ + kLowHill * std::abs(cost_)) break;
        }
      }
    }
    return cost_ < before;
  }

  // Sizes compete for the cache, so one may have to shrink for another to grow.
  bool trade() {
    const double before = cost_;
    for (int up = 0; up < kMostAxes; up++) {
      for (int down = 0; down < kMostAxes; down++) {
        if (up == down || here_[up] + 1 == sizes_[up] || here_[down] == 0) continue;
        Point at = here_;
        at[up]++, at[down]--, visit(at);
      }
    }
    return cost_ < before;
  }

  Search& search_;
  const Point sizes_;
  const Estimator& estimate_;
  const double rival_;
  std::bitset<8192> seen_;
  Point here_;
  double cost_ = HUGE_VAL;
  Plan plan_{};  // the last one
};

Search::Point Search::walk(Point sizes, const Point& start, const Estimator& estimate) {
  for (int& size : sizes) size = std::max(size, 1);
  Walk walk(*this, sizes, estimate);
  return list_ ? (walk.list_all(), start) : walk.from(start);
}

}  // namespace mkldnn_ext::kernels
