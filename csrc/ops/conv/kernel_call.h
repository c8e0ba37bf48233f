// One run of a convolution kernel: its arguments, and the memory that they point to.
#pragma once

#include "ops/conv/algorithm.h"

namespace mkldnn_ext {

// New memory for a pass's result.
Tensor allocate_result(const Geometry& geometry, const ConvolutionPass& pass);

class KernelCall {
 public:
  // A depthwise or joint input gradient also writes `weight_gradient`, if that is given.
  KernelCall(const Geometry& geometry, const ConvolutionPass& pass, const Algorithm& algorithm,
             const ConvolutionOperands& operands, const Tensor& bias = {}, const Tensor& weight_gradient = {});
  KernelCall(const KernelCall&) = delete;

  // This touches no tensor, so any thread may call it.
  void run() { verdict = algorithm_.table->convolve(conv_, pass_.pass, algorithm_.plan); }

  Computed take_result();

  bool has_result() const { return verdict == kernels::Verdict::done; }

  kernels::Verdict verdict = {};
  std::atomic<int64_t> repaired = 0;  // elements that a guard has computed again

 private:
  const ConvolutionPass& pass_;
  const Algorithm& algorithm_;
  const Tensor result_;
  const Reader x_, y_;
  const std::vector<float> biases_;
  kernels::Moments moments_;
  kernels::FusedBackward fused_;
  kernels::Convolution conv_;
};

}  // namespace mkldnn_ext
