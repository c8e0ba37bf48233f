#include "dispatch/values.h"

#include "lazy/storage.h"

namespace mkldnn_ext {

Tensor exact_values(const Tensor& tensor) {
  const at::NoGradGuard no_grad;
  return evaluated(expression_of(tensor), at::kDouble);
}

std::vector<Tensor> in_float64(const c10::OperatorHandle& op, Arguments arguments) {
  const BelowAutogradGuard below_autograd;
  Stack stack(arguments.begin(), arguments.end());
  visit_all(stack, [](const Tensor& t) {
    if (t.unsafeGetTensorImpl()->is_wrapped_number()) return t;
    const at::NoGradGuard no_grad;
    const Tensor values = evaluated(expression_of(t), t.scalar_type());
    const auto dtype = t.is_floating_point() ? at::kDouble : t.scalar_type();
    return pooled(t.sizes(), preserved_strides(t), dtype).copy_(values);
  });
  // A `dtype` argument would take the computation out of float64.
  if (const auto index = op.schema().argumentIndexWithName("dtype")) stack[*index] = c10::IValue();
  op.callBoxed(stack);
  std::vector<Tensor> results;
  visit_all(stack, [&](const Tensor& t) { results.push_back(t); });
  return results;
}

}  // namespace mkldnn_ext
