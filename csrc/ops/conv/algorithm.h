// Puts a pass to the planner, and overrules it where the operands' values demand that.
#pragma once

#include "kernels/conv/planner/planner.h"
#include "ops/conv/passes.h"
#include "ops/conv/trimmed.h"

namespace mkldnn_ext {

struct Algorithm : kernels::Choice {
  kernels::Problem problem;
  const char* reason = "";  // why not a faster one

  const char* name() const;  // in report()

  // Lets a test see that the plan which it asked for has computed a pass.
  void note_run(kernels::Pass pass) const;

  // Takes the next best plan, after this one has left no result.
  void fall_back(kernels::Verdict verdict);
};

kernels::Problem problem_of(const Geometry& geometry, const ConvolutionPass& pass, const ConvolutionOperands& operands);

Algorithm choose_algorithm(const Geometry& geometry, const ConvolutionPass& pass, const ConvolutionOperands& operands);

}  // namespace mkldnn_ext
