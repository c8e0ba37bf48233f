// Runs pending convolutions. Each is offered the steps that follow it as its epilogue, if nothing else reads the values
// in between.
#pragma once

#include "lazy/lowering.h"

namespace mkldnn_ext {

// What an input gradient g may do before it is stored: it goes through the derivative of an activation, and gathers the
// sums with which a norm's backward pass begins.
struct EpilogueForm {
  // In a residual network the activation's input is a sum. So g first gains the gradient of the skip connection, and
  // the sums are for the norm in the other branch. Both tensors are laid out like g.
  struct Residual {
    Tensor skip_gradient, norm_input;
    std::weak_ptr<ExpressionNode> norm_node;
    std::vector<float> centre;  // followed by kernels::kChannelSlack more
  };

  FastForm activation;
  std::optional<Residual> residual = {};
};

// Runs one of the graph's pending convolutions, and returns false if there is none.
bool run_one_pending(Graph& graph);

void run_all_pending(const Expression& expression);

// The same for the gradient of a norm, whose input is `x` and whose means are `centre`. If it is the gradient of a
// residual block's result, its convolution may do all the rest, and leave it a buffer with the norm's sums.
void run_all_pending(const Expression& grad, const Expression& x, at::ArrayRef<float> centre);

// Whether the expression is a pending convolution, or the sum of one and another gradient.
bool is_pending(const Expression& expression);

// Whether the expression is an activation of a norm's result plus a skip connection.
bool ends_residual_block(const Expression& expression);

}  // namespace mkldnn_ext
