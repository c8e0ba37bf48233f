// Puts a pass to the planner, and overrules it where the operands' values demand that.
#pragma once

#include "kernels/planner.h"
#include "ops/convolution.h"

namespace mkldnn_ext {

struct Algorithm : kernels::Choice {
  kernels::Problem problem;
  const char* reason = "";  // why not a faster one

  const char* name() const;  // in report()
};

// The layer without the taps at the ends of its kernel that meet only padding, if those are many.
struct Trimmed {
  Geometry geometry;
  at::DimVector first;  // tap that is kept; empty if all are

  Trimmed(const Geometry& whole, Flags flags);
  Tensor live_part(Tensor weight) const;
};

kernels::Problem problem_of(const Geometry& geometry, const ConvolutionPass& pass, const ConvolutionOperands& operands);

// The operands have to be prepared.
Algorithm choose_algorithm(const Geometry& geometry, const ConvolutionPass& pass, ConvolutionOperands& operands);

}  // namespace mkldnn_ext
