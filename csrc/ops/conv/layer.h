// What convolutions and linear layers have in common: their first three arguments, and the casts to bf16.
#pragma once

#include "ops/accumulation.h"
#include "ops/conv/passes.h"
#include "ops/node.h"

namespace mkldnn_ext {

struct Layer {
  Tensor input, weight, bias;
  Tensor trained = weight;  // that gets the weight's gradient, which so is never rounded to bf16 and widened again

  explicit Layer(Arguments arguments)
      : input(arguments[0].toTensor()), weight(arguments[1].toTensor()), bias(optional_tensor(arguments[2])) {
    widen_gradient_sum(weight);
    widen_gradient_sum(bias);
  }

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

  // The engine casts any other dtype to this one, which is f32 for a bf16 weight under master_weights.
  at::ScalarType weight_gradient_dtype() const {
    const auto edge = torch::autograd::impl::gradient_edge(trained);
    const bool wide = edge.is_valid() && edge.function->input_metadata(edge.input_nr).grad_dtype() == at::kFloat;
    return wide ? at::kFloat : trained.scalar_type();
  }

  ConvolutionPass weight_pass(bool channels_last) const {
    return {.pass = kernels::Pass::weight_gradient,
            .dtype = weight_gradient_dtype(),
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
