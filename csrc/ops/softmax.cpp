// The operator mkldnn_ext::softmax_backward_into, which writes or adds a softmax's gradient to a caller's buffer.
#include <ATen/ops/_softmax_backward_data.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/library.h>

#include "diagnostics/report.h"
#include "diagnostics/verify.h"
#include "lazy/storage.h"
#include "ops/buffers.h"

namespace mkldnn_ext {
namespace {

constexpr const char* kSoftmaxBackward = "softmax_backward_into";

void run_softmax_backward(const Tensor& grad_output, const Tensor& output, int64_t dim, const Tensor& grad_input,
                          bool accumulate) {
  const Trace trace(kSoftmaxBackward, "backward", "fused", output);
  // The kernel walks all three tensors in one order, which is the buffer's if that has no gaps. An operand may be the
  // buffer itself, but may not overlap it otherwise.
  const bool in_place = grad_input.is_non_overlapping_and_dense();
  const Tensor out = in_place ? grad_input : as_contiguous(grad_input);
  const auto in_order_of_out = [&](const Tensor& t) {
    const bool usable =
        t.strides() == out.strides() && (!t.is_alias_of(out) || t.const_data_ptr() == out.const_data_ptr());
    return usable ? t : pooled(out.sizes(), out.strides(), out.scalar_type()).copy_(t);
  };
  const Tensor grad = in_order_of_out(grad_output);
  const Tensor y = in_order_of_out(output);
  const int64_t size = out.dim() ? out.size(dim) : 1;
  const int64_t inner = size > 1 ? out.stride(dim) : 1;
  kernels::table().softmax_backward(grad.const_data_ptr(), y.const_data_ptr(), out.mutable_data_ptr(), dtype_of(out),
                                    {out.numel() / size / inner, size, inner}, accumulate);
  if (!in_place) grad_input.copy_(out);
}

void softmax_backward_into(const Tensor& given_grad, const Tensor& given_output, int64_t dim, const Tensor& grad_input,
                           bool accumulate) {
  const NoRoutingGuard no_routing;
  TORCH_CHECK(is_f32_or_bf16(given_output), kSoftmaxBackward, ": the dtype of output must be float32 or bfloat16, got ",
              given_output.scalar_type());
  TORCH_CHECK(given_grad.sym_sizes() == given_output.sym_sizes(), kSoftmaxBackward, ": grad_output must have size ",
              given_output.sym_sizes(), ", got ", given_grad.sym_sizes());
  check_buffer(kSoftmaxBackward, "grad_input", grad_input, given_output.sym_sizes(), given_output);
  for (const auto& [name, t] : {std::pair{"grad_output", &given_grad}, std::pair{"grad_input", &grad_input}}) {
    TORCH_CHECK(t->dtype() == given_output.dtype() && t->device() == given_output.device(), kSoftmaxBackward,
                ": the dtype and device of ", name, " must be those of output (", given_output.scalar_type(), "), got ",
                t->scalar_type(), " on ", t->device());
  }
  const int64_t rank = std::max<int64_t>(given_output.dim(), 1);
  TORCH_CHECK_INDEX(dim >= -rank && dim < rank, kSoftmaxBackward, ": dim must be in [", -rank, ", ", rank - 1,
                    "], got ", dim);
  if (grad_input.is_meta() || grad_input.numel() == 0) return;
  TORCH_CHECK(grad_input.is_cpu(), kSoftmaxBackward, ": grad_input must be on the CPU, got ", grad_input.device());

  const at::NoGradGuard no_grad;
  const Tensor grad = densified(given_grad);
  const Tensor output = densified(given_output);
  for (const Tensor* t : {&grad, &output, &grad_input}) {
    materialize(*t);
    check_allocated(*t);
  }
  Tensor expected;
  Terms terms;
  if (verifying(kSoftmaxBackward)) {
    expected = at::_softmax_backward_data(grad.to(at::kDouble), output.to(at::kDouble), dim, at::kDouble);
    if (accumulate) expected += grad_input;
    terms.magnitude = root_mean_square(grad * output);
  }
  run_softmax_backward(grad, output, dim, grad_input, accumulate);
  if (!grad_input.is_inference()) torch::autograd::impl::bump_version(grad_input);
  if (expected.defined()) verify(kSoftmaxBackward, "backward", output, grad_input, expected, terms);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mkldnn_ext, m) {
  m.def(
      "softmax_backward_into(Tensor grad_output, Tensor output, int dim, Tensor(a!) grad_input, bool accumulate) -> ()",
      {at::Tag::pt2_compliant_tag});
  m.impl(kSoftmaxBackward, c10::DispatchKey::CompositeExplicitAutograd, &softmax_backward_into);
  m.impl(kSoftmaxBackward, c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());  // it records no history
}

}  // namespace mkldnn_ext
