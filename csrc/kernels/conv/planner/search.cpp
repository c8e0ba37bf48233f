#include "kernels/conv/planner/search.h"

#include <bitset>

namespace mkldnn_ext::kernels {
namespace {

// When a climb gives up. It ends if it costs that many times the best plan so far: at its start, at a start that it has
// inherited, after a pass over the axes, and before it trades one size for another.
struct Patience {
  double at_start, at_inherited_start, after_pass, before_trade;
  double uphill_tolerance;  // rounding makes the costs uneven, so it goes on over a rise of this share
};

// On random layers these find a plan that costs 0.4% more than the best in the mean, and 2% at the 95th percentile.
constexpr Patience kThorough{1.6, 1.3, 1.15, 1.02, 0.1};
// These take half the time, which counts beside a pass of less than a millisecond.
constexpr Patience kQuick{1.3, 1.03, 1.08, 1, 0.02};
constexpr double kShortPassCycles = 3e6;

}  // namespace

class Search::HillClimb {
 public:
  HillClimb(Search& search, const Point& sizes, const Estimator& estimate)
      : search_(search), sizes_(sizes), estimate_(estimate), rival_(search.best_.cost) {}

  void visit_all() {
    for (Point at{}; at.back() < sizes_.back();) {
      evaluate(at);
      for (int d = 0; ++at[d] == sizes_[d] && d + 1 < kMostAxes; d++) at[d] = 0;
    }
  }

  // Returns where it has ended.
  Point from(const Point& start, bool is_inherited) {
    // A point that has no plan overflows the cache, so look among the smaller ones.
    for (int d = 0; d < kMostAxes; d++) here_[d] = std::min(start[d], sizes_[d] - 1);
    for (int d = 0; visit(here_) == HUGE_VAL; d = (d + 1) % kMostAxes) {
      if (here_ == Point{}) return start;
      here_[d] = std::max(here_[d] - 1, 0);
    }
    const Patience& patience = std::min(cost_, rival_) < kShortPassCycles ? kQuick : kThorough;
    const double hopeless = is_inherited && here_ == start ? patience.at_inherited_start : patience.at_start;
    if (cost_ > hopeless * rival_ && keeps_threads_busy_) return here_;
    while (true) {
      const double before = cost_;
      follow_axes(patience.uphill_tolerance);
      if (cost_ > patience.after_pass * rival_) return here_;
      if (cost_ == before && cost_ < patience.before_trade * rival_) trade();
      if (cost_ == before) return here_;
    }
  }

 private:
  // Returns the point's cost, or infinity if it has no plan.
  double evaluate(const Point& at) {
    Estimate estimate(search_);
    std::optional<Plan> plan = estimate_(at, estimate);
    if (!plan) return HUGE_VAL;
    estimate.finish(*plan);
    plan->method = search_.method_;
    keeps_threads_busy_ = plan->tasks >= search_.m.threads;
    if (search_.list_) search_.list_->push_back({*plan, estimate.counts()});
    if (plan->cost < search_.best_.cost) search_.best_ = *plan;
    return plan->cost;
  }

  // Moves to the point if it is cheaper. Returns its cost, or infinity if it is not new.
  double visit(const Point& at) {
    size_t index = 0;
    for (int d = 0; d < kMostAxes; d++) index = (index * sizes_[d] + at[d]) % seen_.size();
    if (seen_[index]) return HUGE_VAL;
    seen_[index] = true;
    const double cost = evaluate(at);
    if (cost < cost_) here_ = at;
    cost_ = std::min(cost, cost_);
    return cost;
  }

  void follow_axes(double uphill_tolerance) {
    for (int d = 0; d < kMostAxes; d++) {
      const int first = here_[d];
      for (int step = 1; step >= -1 && here_[d] == first; step -= 2) {
        Point at = here_;
        for (at[d] += step; at[d] >= 0 && at[d] < sizes_[d]; at[d] += step) {
          if (const double cost = visit(at); cost > cost_ + uphill_tolerance * std::abs(cost_)) break;
        }
      }
    }
  }

  // Sizes compete for the cache, so one may have to shrink for another to grow.
  void trade() {
    for (int up = 0; up < kMostAxes; up++) {
      for (int down = 0; down < kMostAxes; down++) {
        Point at = here_;
        at[up]++;
        at[down]--;
        if (up != down && at[up] < sizes_[up] && at[down] >= 0) visit(at);
      }
    }
  }

  Search& search_;
  const Point sizes_;
  const Estimator& estimate_;
  const double rival_;
  std::bitset<8192> seen_;
  Point here_;
  double cost_ = HUGE_VAL;
  bool keeps_threads_busy_ = false;  // at the last point
};

void Search::climb(Point sizes, const Point& start, const Estimator& estimate, std::optional<Point>* end) {
  for (int& size : sizes) size = std::max(size, 1);
  HillClimb hill(*this, sizes, estimate);
  if (list_) return hill.visit_all();
  const bool is_inherited = end && *end;
  const Point reached = hill.from(is_inherited ? **end : start, is_inherited);
  if (end) *end = reached;
}

}  // namespace mkldnn_ext::kernels
