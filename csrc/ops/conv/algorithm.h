// Puts a pass to the planner, and asks again where a kernel turns the operands' values down.
#pragma once

#include "kernels/conv/planner/planner.h"
#include "ops/conv/passes.h"
#include "ops/conv/trimmed.h"

namespace mkldnn_ext {

struct Algorithm {
  kernels::Problem problem;
  kernels::Plan plan = {};
  kernels::GuardBudget budget = {};
  const char* reason = "";  // why not a faster one
  bool has_fallen_back = false;

  const char* name() const { return plan.method->reported_as; }
  bool is_onednn() const { return !plan.method->run; }

  // Takes the next best plan, after this one has left no result.
  void fall_back(kernels::Verdict verdict);
};

// What torch's fp32_precision says now. As in stock, a backward pass goes by the setting at its own time.
kernels::Precision allowed_precision(const ConvolutionPass& pass);

// The error that verify() allows such products, if that is more than their dtypes explain.
inline double tolerance_for(kernels::Precision precision) {
  return std::array{0.0, 5e-4, 1e-2}[static_cast<int>(precision)];
}

kernels::Problem problem_of(const Geometry& geometry, const ConvolutionPass& pass, const ConvolutionOperands& operands);

Algorithm choose_algorithm(const Geometry& geometry, const ConvolutionPass& pass, const ConvolutionOperands& operands,
                           int64_t threads = thread_count());

// Those of a layer's two gradients for side_by_side, if that is faster than one after the other.
std::optional<std::pair<Algorithm, Algorithm>> choose_side_by_side(const Geometry& geometry,
                                                                   const ConvolutionPass& input_pass,
                                                                   const ConvolutionPass& weight_pass,
                                                                   const ConvolutionOperands& operands);

}  // namespace mkldnn_ext
