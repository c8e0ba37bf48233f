#include "ops/conv/dense_epilogue.h"

#include <ATen/ops/_prelu_kernel_backward.h>
#include <ATen/ops/elu_backward.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/hardswish_backward.h>
#include <ATen/ops/hardtanh_backward.h>
#include <ATen/ops/mish_backward.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/threshold_backward.h>

namespace mkldnn_ext {
namespace {

// A form's values for each channel, or for each channel of each sample, in float64 and broadcast to the pixels of x.
Tensor dense_coefficients(const std::vector<float>& values, const Tensor& x) {
  const Grid grid{at::DimVector(x.sizes())};
  return per_channel(at::ArrayRef(values.data(), values.size() - kernels::kChannelSlack), grid)->memory.to(at::kDouble);
}

// Each step is rounded where the forward pass rounded it, so that a value lies on the same side of a kink.
Tensor dense_activation_input(const FastForm& form) {
  const Tensor& x = form.x;
  const auto rounded = [](const Tensor& t, at::ScalarType dtype) { return t.to(at::kFloat).to(dtype).to(at::kDouble); };
  const Tensor centred = rounded(x.to(at::kDouble).sub(dense_coefficients(form.mean, x)), at::kFloat);
  const Tensor exact = centred.mul(dense_coefficients(form.scale, x)).add_(dense_coefficients(form.shift, x));
  const Tensor input = rounded(exact, x.scalar_type());
  return form.offset.empty() ? input : rounded(input.add(dense_coefficients(form.offset, x)), x.scalar_type());
}

}  // namespace

Tensor dense_epilogue(const Tensor& result, const EpilogueForm& epilogue) {
  using kernels::Act;
  const BelowAutogradGuard below_autograd;
  const auto& [form, residual] = epilogue;
  const Tensor grad = residual ? result.add(residual->skip_gradient) : result;
  const Tensor x = dense_activation_input(form);
  switch (form.act.kind) {
    case Act::none:
      return grad;
    case Act::clamp:
      return std::isnan(form.act.second) ? at::threshold_backward(grad, x, form.act.first)
                                         : at::hardtanh_backward(grad, x, form.act.first, form.act.second);
    case Act::leaky:
      return std::get<0>(at::_prelu_kernel_backward(grad, x, dense_coefficients(form.slopes, x)));
    case Act::silu:
      return at::silu_backward(grad, x);
    case Act::hardswish:
      return at::hardswish_backward(grad, x);
    case Act::elu:
      return at::elu_backward(grad, -form.act.first, 1, 1, /*is_result=*/false, x);
    case Act::mish:
      return at::mish_backward(grad, x);
    case Act::gelu:
      return at::gelu_backward(grad, x);
    case Act::gelu_tanh:
      return at::gelu_backward(grad, x, "tanh");
  }
  TORCH_INTERNAL_ASSERT(false, "unknown activation");
}

}  // namespace mkldnn_ext
