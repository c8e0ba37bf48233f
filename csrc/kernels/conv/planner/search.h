// The search for the cheapest plan. A method's plans are the points of a small grid, with an axis for each choice, such
// as the size of a box. There can be thousands, so the search walks downhill from a likely one and looks at about a
// hundred.
#pragma once

#include <optional>

#include "kernels/conv/planner/candidates.h"

namespace mkldnn_ext::kernels {

class Search : public Context {
 public:
  static constexpr int kMostAxes = 5;
  using Point = std::array<int, kMostAxes>;
  // Returns the point's plan, if it has one, and counts its work.
  using Estimator = std::function<std::optional<Plan>(const Point&, Estimate&)>;

  // A search that has a `list` for the plans looks at all of them.
  Search(const Problem& problem, const Machine& machine, std::vector<CountedPlan>* list = nullptr)
      : Context(problem, machine), list_(list) {}

  void look_at(const Method& method) {
    method_ = &method;
    method.search(*this);
  }

  // `sizes` may leave out axes. Searches over similar plans can share an `end`. Each then starts where the last has
  // ended, and gives up sooner since little is left to gain.
  template <class F>
  void explore(const Point& sizes, const Point& start, const F& estimate, std::optional<Point>* end = nullptr) {
    climb(sizes, start, std::cref(estimate), end);
  }

  // Whether plans are worth a look, if all their threads together need that many cycles at the least.
  bool has_room_for(double cycles) const { return list_ || prices.calls + cycles / m.threads < best_.cost; }

  // Whether the machine has a format, and the problem allows it.
  bool allows(Format format) const {
    if (is_scaled(format))
      return m.has(format) && p.allows_scaled_formats && is_16_bit(format) == (p.precision != Precision::f32);
    return m.has(format) && (!is_16_bit(format) || p.precision == Precision::bf16);
  }

  const Plan& best() const { return best_; }

 private:
  class HillClimb;
  void climb(Point sizes, const Point& start, const Estimator& estimate, std::optional<Point>* end);

  std::vector<CountedPlan>* const list_;
  const Method* method_ = nullptr;
  Plan best_;
};

}  // namespace mkldnn_ext::kernels
