// One pass of a convolution, by whichever algorithm is fastest.
#pragma once

#include "deferred/recipe.h"
#include "ops/geometry.h"
#include "runtime/flags.h"

namespace mkldnn_ext {

// sum(y * conv(x, weight)) is linear in each of the three, and each pass is its derivative by one of them. So the
// passes are each other's gradients, and a transposed convolution is an input gradient. Indexed by kernels::Pass: y, x,
// weight.
using ConvolutionOperands = std::array<Operand, 3>;

struct ConvolutionPass {
  kernels::Pass pass;
  at::ScalarType dtype;  // of the result
  Flags flags;
  bool channels_last = true;  // the order of a weight gradient; other results always have it
  bool expects_norm = false;  // so the result's moments are worth gathering on the way
  bool may_gate = false;      // an input gradient may include the derivative of x's activation, which is a clamp
};

// Computes the operand that `pass` names from the other two, into new memory and without history. `bias` is optional.
Recipe convolve(const Geometry& geometry, const ConvolutionPass& pass, const ConvolutionOperands& operands,
                const Tensor& bias = {});

// The same through the dispatcher, and so with history.
Tensor convolve_with_history(const Geometry& geometry, const ConvolutionPass& pass,
                             const std::array<Tensor, 3>& operands);

// The same in dense operators, in the operands' dtype.
Tensor convolve_dense(const Geometry& geometry, kernels::Pass pass, std::array<Tensor, 3> operands);

// Sums over all dimensions but the channels.
Tensor bias_gradient(const Tensor& grad, at::ScalarType dtype);

}  // namespace mkldnn_ext
