// One of a convolution's three tensors, as a pass reads it.
#pragma once

#include "lazy/parts.h"

namespace mkldnn_ext {

struct Factor : Operand {
  Factor(Operand operand = {}) : Operand(std::move(operand)) {}

  // A norm's input gradient, whose residual is only scaled.
  explicit Factor(const Recipe& terms) : Operand(terms.main), addend(terms.residual) {}

  // How to read a user's tensor, with as little as possible written out.
  static Factor of(const Tensor& tensor);

  Operand addend;
  std::shared_ptr<const Parts> parts;  // if these hold the values, `data` is only their shape

  // The tensors that its formula reads for each value; 0 for plain memory.
  int64_t terms() const { return addend.affine ? 2 : affine || parts ? 1 : 0; }

  // The share of the channels whose activation passes the test.
  double share(bool (*test)(const Activation&)) const;

  // Makes `data` readable by kernels.
  void prepare();

  kernels::Source source() const;
  Tensor values(at::ScalarType dtype) const;

  // The share of the values that are not zero, judged by a few pixels.
  double density() const;
};

// sum(y * conv(x, weight)) is linear in each of the three, and each pass is its derivative by one of them. So the
// passes are each other's gradients, and a transposed convolution is an input gradient. Indexed by kernels::Pass: y, x,
// weight.
using ConvolutionOperands = std::array<Factor, 3>;

// The weight has to be contiguous or channels-last.
kernels::Weights weights_of(const Tensor& weight);

}  // namespace mkldnn_ext
