#include "dispatch/capture.h"

#include "dispatch/operator_table.h"
#include "lazy/scope.h"

namespace mkldnn_ext {
namespace {

bool should_verify(const Rule& rule, at::ArrayRef<Tensor> tensors) {
  if (rule.uninitialized || !verifying(rule.reported.c_str())) return false;
  // Reading a gradient that is a pending convolution would run it without this operator as its epilogue. The epilogue
  // would then never be verified, so the convolution's own check takes the place of this one.
  const at::NoGradGuard no_grad;
  const auto waits = [](const Tensor& t) { return is_whole(t) && is_pending(expression_of(t)); };
  if (rule.is_backward) return !waits(tensors[0]);
  const bool may_add_gradients = tensors.size() == 2 && in_backward();
  return !may_add_gradients || std::ranges::none_of(tensors, waits);
}

}  // namespace

bool has_plain_options(const CapturedCall& call, size_t first, at::ScalarType dtype) {
  return call.arguments[first].toOptional<at::ScalarType>().value_or(dtype) == dtype &&
         asks_for_plain_memory(call.arguments.slice(first + 1));
}

bool try_capture(const c10::OperatorHandle& op, const Rule& rule, at::ArrayRef<Tensor> tensors, Stack& stack) {
  const auto is_large = [](const Tensor& t) { return t.numel() >= kSmallestActivation; };
  if (std::ranges::none_of(tensors, is_large) && std::ranges::none_of(tensors, is_unevaluated)) return false;
  const Arguments arguments = torch::jit::last(stack, op.schema().arguments().size());
  const char* const name = rule.reported.c_str();
  const char* const pass = in_backward() ? "backward" : "forward";

  // The references come first, because the capture may overwrite its first operand.
  std::vector<Tensor> expected;
  double input_magnitude = 0;
  if (should_verify(rule, tensors)) {
    expected = in_float64(op, arguments);
    input_magnitude = root_mean_square(exact_values(tensors[0]));
  }
  Results results;
  {
    Trace trace(name, pass, "fused", tensors[0]);
    results = (*rule.capture)({rule, arguments, tensors});
    if (results.empty()) {
      trace.cancel();
      return false;
    }
  }
  for (size_t i = 0; i < expected.size(); i++) {
    // A comparison rounds its scalar to the tensor's dtype, so float64 may give another answer.
    if (!results[i].is_floating_point()) continue;
    // A reduction's terms may cancel. Those of a sum are the inputs, and any other reduction counts as a mean of them.
    const double count = std::max(1.0, 1.0 * tensors[0].numel() / results[i].numel());
    const Terms terms{rule.reduction == PlainReduction::sum ? input_magnitude : input_magnitude / count, count};
    verify(name, pass, tensors, exact_values(results[i]).to(results[i].dtype()), expected[i], terms);
  }
  torch::jit::drop(stack, arguments.size());
  stack.insert(stack.end(), results.begin(), results.end());
  captured_calls++;
  return true;
}

}  // namespace mkldnn_ext
