#include "kernels/conv/planner/search.h"

#include <bitset>

namespace mkldnn_ext::kernels {
namespace {

// When a walk gives up.
struct Patience {
  // It ends if it costs that many times the best plan so far: at its start, at a tuned start, after one turn, and
  // before its last steps.
  double hopeless, hopeless_if_tuned, far_behind, behind;
  // Rounding makes the costs uneven, so it goes on over a hill of this height.
  double low_hill;
};

// On random layers these find a plan that costs 0.4% more than the best in the mean, and 2% at the 95th percentile.
constexpr Patience kThorough{1.6, 1.3, 1.15, 1.02, 0.1};
// These take half the time, which counts beside a pass of less than a millisecond.
constexpr Patience kQuick{1.3, 1.03, 1.08, 1, 0.02};
constexpr double kShortPassCycles = 3e6;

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

  Point from(const Point& start, bool is_tuned) {
    // A point that has no plan overflows the cache, so look among the smaller ones.
    for (int d = 0; d < kMostAxes; d++) here_[d] = std::min(start[d], sizes_[d] - 1);
    for (int d = 0; visit(here_) == HUGE_VAL; d = (d + 1) % kMostAxes) {
      if (here_ == Point{}) return start;
      here_[d] = std::max(here_[d] - 1, 0);
    }
    const Patience& patience = std::min(cost_, rival_) < kShortPassCycles ? kQuick : kThorough;
    const double hopeless = is_tuned && here_ == start ? patience.hopeless_if_tuned : patience.hopeless;
    if (cost_ > hopeless * rival_ && plan_->tasks >= search_.threads_) return here_;
    while (true) {
      const bool moved = turn(patience.low_hill);
      if (cost_ > patience.far_behind * rival_) break;
      if (!moved && !(cost_ < patience.behind * rival_ && trade())) break;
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
  bool turn(double low_hill) {
    const double before = cost_;
    for (int d = 0; d < kMostAxes; d++) {
      for (const int first = here_[d]; const int step : {1, -1}) {
        if (here_[d] != first) break;
        for (Point at = here_; at[d] += step, at[d] >= 0 && at[d] < sizes_[d];) {
          if (const double cost = visit(at); cost > cost_ + low_hill * std::abs(cost_)) break;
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

Search::Point Search::walk(Point sizes, const Point& start, bool is_tuned, const Estimator& estimate) {
  for (int& size : sizes) size = std::max(size, 1);
  Walk walk(*this, sizes, estimate);
  return list_ ? (walk.list_all(), start) : walk.from(start, is_tuned);
}

}  // namespace mkldnn_ext::kernels
