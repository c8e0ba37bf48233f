// The search for the cheapest plan. A method's plans are the points of a small grid, with an axis for each choice, such
// as the size of a box. There can be thousands, so the search walks downhill from a likely one and looks at about a
// hundred.
#pragma once

#include "kernels/conv/planner/ladders.h"

namespace mkldnn_ext::kernels {

class Search {
 public:
  static constexpr int kMostAxes = 5;
  using Point = std::array<int, kMostAxes>;

  // A search that has somewhere to `list` the plans looks at all of them.
  explicit Search(const Machine& machine, std::vector<Plan>* list = nullptr) : threads_(machine.threads), list_(list) {}

  // `estimate(point)` returns the point's plan, if it has one. `sizes` may leave out axes. Walks over similar plans can
  // share an `end`: each starts where the last has ended, and gives up sooner since little is left to gain.
  template <class F>
  void explore(const Point& sizes, const Point& start, const F& estimate, std::optional<Point>* end = nullptr) {
    const bool is_tuned = end && *end;
    const Point reached = walk(sizes, is_tuned ? **end : start, is_tuned, [&](const Point& at, Plan& plan) {
      const auto found = estimate(at);
      if (found) plan.method = *found;
      return found.has_value();
    });
    if (end) *end = reached;
  }

  // Whether plans that cost this much at the least are worth a look.
  bool has_room_for(double cost) const { return list_ || cost < best_->cost; }

  const Plan& best() const { return best_; }

 private:
  class Walk;
  using Estimator = std::function<bool(const Point&, Plan&)>;

  Point walk(Point sizes, const Point& start, bool is_tuned, const Estimator& estimate);

  const int64_t threads_;
  std::vector<Plan>* const list_;
  Plan best_{};
};

// Each method's plans.
void search_direct(const Costs&, Search&);
void search_scatter(const Costs&, Search&);
void search_joint(const Costs&, Search&);
void search_sparse(const Costs&, Search&);
void search_planar(const Costs&, Search&);
void search_depthwise(const Costs&, Search&);
void search_winograd(const Costs&, Search&);
void search_onednn(const Costs&, Search&);

}  // namespace mkldnn_ext::kernels
