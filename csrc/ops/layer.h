// What convolutions and linear layers have in common: their first three arguments, and the casts to bf16.
#pragma once

#include "ops/convolution.h"
#include "ops/node.h"

namespace mkldnn_ext {

struct Layer {
  Tensor input, weight, bias;
  Tensor trained = weight;  // that gets the weight's gradient, which so is never rounded to bf16 and widened again

  explicit Layer(Arguments a) : input(a[0].toTensor()), weight(a[1].toTensor()), bias(optional_tensor(a[2])) {}

  bool has_kernel_dtypes() const {
    return is_f32_or_bf16(input) && is_f32_or_bf16(weight) && (!bias.defined() || is_f32_or_bf16(bias));
  }

  // Does what autocast would.
  void cast() {
    if (!route_state.autocast) return;
    for (Tensor* t : {&input, &bias}) *t = t->defined() ? t->to(at::kBFloat16) : *t;
    if (weight.scalar_type() != at::kBFloat16)
      weight = pooled(weight.sizes(), preserved_strides(weight), at::kBFloat16).copy_(weight);
  }

  ConvolutionPass weight_pass(bool channels_last) const {
    return {.pass = kernels::Pass::weight_gradient,
            .dtype = trained.scalar_type(),
            .flags = flags,
            .channels_last = channels_last,
            .rough = weight.scalar_type() == at::kBFloat16};
  }

  void check_dtypes(const char* op, int64_t channels) const {
    check_convolution_dtypes(op, "the input", input.scalar_type(), weight.scalar_type());
    check_bias(op, bias, channels, input.scalar_type());
  }
};

}  // namespace mkldnn_ext
