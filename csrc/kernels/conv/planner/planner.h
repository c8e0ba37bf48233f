// The planner: a pure function from a convolution's shape and a machine to the way of computing one pass. Each method
// estimates its plans, and the cheapest wins. Nothing is timed, so results repeat.
#pragma once

#include <string>

#include "kernels/conv/planner/plan.h"

namespace mkldnn_ext::kernels {

// Each thread remembers the answers.
Plan best_plan(const Problem& problem, const Machine& machine, std::span<const Method> methods);

struct CountedPlan {
  Plan plan;
  Counts counts;  // on the thread that ends last
};

// Every plan of one method, the cheapest first. This can take milliseconds.
std::vector<CountedPlan> all_plans(const Problem& problem, const Machine& machine, const Method& method);

// One line of text, which tells any two plans apart.
std::string describe(const Plan& plan);

// The cycles that it takes to write an image of this many floats from an expression.
double cost_of_writing(double floats, const ImageTraits& expression, const Machine& machine);

// The cycles that the multiplications of a direct convolution take in f32. Guards state their costs in this unit.
double cost_of_direct_products(const Problem& problem, const Machine& machine);

}  // namespace mkldnn_ext::kernels
