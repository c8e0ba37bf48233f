// Puts a pass to the planner, and overrules it where the operands' values demand that.
#pragma once

#include "kernels/planner.h"
#include "ops/convolution.h"
#include "ops/trimmed.h"

namespace mkldnn_ext {

struct Algorithm : kernels::Choice {
  kernels::Problem problem;
  const char* reason = "";  // why not a faster one

  const char* name() const;  // in report()
};

kernels::Problem problem_of(const Geometry& geometry, const ConvolutionPass& pass, const ConvolutionOperands& operands);

// The operands have to be prepared.
Algorithm choose_algorithm(const Geometry& geometry, const ConvolutionPass& pass, ConvolutionOperands& operands);

}  // namespace mkldnn_ext
