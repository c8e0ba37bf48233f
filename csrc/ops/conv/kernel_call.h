// Runs one plan on tensors.
#pragma once

#include "ops/conv/algorithm.h"

namespace mkldnn_ext {

// It has results only if the verdict is `done`, except that an input gradient stands when the weight gradient that came
// with it does not.
struct Outcome {
  kernels::Verdict verdict = kernels::Verdict::done;
  Computed result = {};
  Tensor weight_gradient = {};  // of a plan that gives both gradients
  int64_t repaired = 0;         // elements that a guard has computed again
};

// The algorithm is one for the Trimmed geometry.
Outcome run_plan(const Geometry& geometry, const ConvolutionPass& pass, const Algorithm& algorithm,
                 ConvolutionOperands operands, const Tensor& bias = {});

// For a plan that gives both gradients.
Outcome run_plan(const Geometry& geometry, const ConvolutionPass& input_pass, const ConvolutionPass& weight_pass,
                 const Algorithm& algorithm, ConvolutionOperands operands);

// The arguments of a kernel, and the memory that they point to.
class KernelCall {
 public:
  // The weight has to be contiguous or channels-last.
  KernelCall(const Geometry& geometry, const ConvolutionPass& pass, const Algorithm& algorithm,
             const ConvolutionOperands& operands, const Tensor& bias = {}, const Tensor& weight_gradient = {});
  KernelCall(const KernelCall&) = delete;

  // This touches no tensor, so any thread may call it.
  void run() { verdict_ = plan_.method->run(conv_, plan_); }

  Outcome take_outcome();

 private:
  const ConvolutionPass& pass_;
  const kernels::Plan& plan_;
  const Tensor result_, weight_gradient_;
  const Reader x_, y_;
  const std::vector<float> biases_;
  kernels::Moments moments_;
  kernels::FusedBackward fused_;
  kernels::Convolution conv_;
  kernels::Verdict verdict_ = {};
  std::atomic<int64_t> repaired_ = 0;
};

inline Tensor readable_weight(const Tensor& weight) {
  return is_channels_last(weight) ? weight : as_contiguous(weight);
}

// y, x and the weight as dense tensors. The one that the pass computes is undefined.
std::array<Tensor, 3> dense_operands(const ConvolutionOperands& operands, kernels::Pass pass, at::ScalarType dtype);

}  // namespace mkldnn_ext
