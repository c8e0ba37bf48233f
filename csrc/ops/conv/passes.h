// The passes of a convolution, by whichever algorithm is fastest.
#pragma once

#include "ops/conv/factor.h"
#include "ops/conv/geometry.h"
#include "runtime/flags.h"

namespace mkldnn_ext {

struct ConvolutionPass {
  kernels::Pass pass;
  at::ScalarType dtype;  // of the result
  Flags flags;
  bool channels_last = true;  // the order of a weight gradient; other results always have it
  bool expects_norm = false;  // so the result's moments are worth gathering on the way
  // An input gradient may go on through x's activation. If it does, it comes with the GradientSums of x's norm.
  bool may_fuse = false;
  bool rough = false;              // the result need be no more accurate than bf16, whatever its dtype
  double input_gradient_cost = 0;  // as in kernels::Problem
};

// Computes the operand that `pass` names from the other two, into new memory and without history. `bias` is optional.
Recipe convolve(const Geometry& geometry, const ConvolutionPass& pass, ConvolutionOperands operands,
                const Tensor& bias = {});

// The gradients of a layer's input and of its weight, which share what they can.
std::pair<Recipe, Tensor> convolve_both(const Geometry& geometry, const ConvolutionPass& input_pass,
                                        const ConvolutionPass& weight_pass, ConvolutionOperands operands);

// The cycles that the planner expects.
double cost_of(const Geometry& geometry, const ConvolutionPass& pass, const ConvolutionOperands& operands);
double cost_of_both(const Geometry& geometry, const ConvolutionPass& input_pass, const ConvolutionPass& weight_pass,
                    const ConvolutionOperands& operands);

// One pass through the dispatcher, and so with history.
Tensor convolve_with_history(const Geometry& geometry, const ConvolutionPass& pass,
                             const std::array<Tensor, 3>& operands);

// The same in dense operators, in the operands' dtype.
Tensor convolve_dense(const Geometry& geometry, kernels::Pass pass, std::array<Tensor, 3> operands);

// Sums over all dimensions but the channels, unless its maker has done that.
Tensor bias_gradient(const Recipe& grad, at::ScalarType dtype);

}  // namespace mkldnn_ext
