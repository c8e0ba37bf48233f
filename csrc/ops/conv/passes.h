// The passes of a convolution, by whichever algorithm is fastest.
#pragma once

#include "lazy/evaluation.h"
#include "ops/conv/geometry.h"
#include "runtime/flags.h"

namespace mkldnn_ext {

// One of a convolution's images, as its kernels read it.
struct ConvolutionInput {
  ConvolutionInput() = default;
  ConvolutionInput(Expression values) : expression(readable(std::move(values))), cost(read_cost(expression)) {}

  // For asking what a pass would cost if the values were in memory.
  ConvolutionInput as_plain() const {
    ConvolutionInput plain;
    plain.expression = expression;
    return plain;
  }

  Expression expression;
  ReadCost cost;
};

// sum(y * conv(x, weight)) is linear in each of the three, and each pass is its derivative by one of them. So the
// passes are each other's gradients, and a transposed convolution is an input gradient.
struct ConvolutionOperands {
  ConvolutionInput y, x;
  Tensor weight;  // plain memory
};

struct ConvolutionPass {
  kernels::Pass pass;
  at::ScalarType dtype;  // of the result
  Flags flags;
  bool channels_last = true;  // the order of a weight gradient; other results always have it
  bool expects_norm = false;  // so the result's moments are worth gathering on the way
  // An input gradient may go on through the derivative of this. If it does, it comes with GradientSums.
  const EpilogueForm* epilogue = nullptr;
  bool rough = false;              // the result need be no more accurate than bf16, whatever its dtype
  bool is_linear = false;          // so it follows fp32_precision for matrix products
  double input_gradient_cost = 0;  // as in kernels::Problem
};

inline bool suits_epilogue(const FastForm& form) { return !form.addend.defined() && is_channels_last(form.x); }

// Computes the operand that `pass` names from the other two, into new memory and without history. `bias` is optional.
Computed convolve(const Geometry& geometry, const ConvolutionPass& pass, const ConvolutionOperands& operands,
                  const Tensor& bias = {});

// The gradients of a layer's input and of its weight, if it is faster to compute them at once: in one pass over memory,
// or side by side.
std::optional<std::pair<Computed, Tensor>> convolve_both(const Geometry& geometry, const ConvolutionPass& input_pass,
                                                         const ConvolutionPass& weight_pass,
                                                         const ConvolutionOperands& operands);

// The cycles that the planner expects.
double cycles_of(const Geometry& geometry, const ConvolutionPass& pass, const ConvolutionOperands& operands);
double cycles_of_both(const Geometry& geometry, const ConvolutionPass& input_pass, const ConvolutionPass& weight_pass,
                      const ConvolutionOperands& operands);

// One pass through the dispatcher, and so with history.
Tensor convolve_with_history(const Geometry& geometry, const ConvolutionPass& pass,
                             const std::array<Tensor, 3>& operands);

// The same in dense operators, in the operands' dtype.
Tensor convolve_dense(const Geometry& geometry, kernels::Pass pass, std::array<Tensor, 3> operands);

// Sums over all dimensions but the channels, unless its maker has done that.
Tensor bias_gradient(const Expression& grad, at::ScalarType dtype, bool is_linear = false);

// The weight has to be contiguous or channels-last.
kernels::Weights weights_of(const Tensor& weight);

}  // namespace mkldnn_ext
