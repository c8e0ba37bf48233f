#include "dispatch/capture.h"

#include "dispatch/operator_table.h"
#include "lazy/scope.h"

namespace mkldnn_ext {
namespace {

// Looking at a pending convolution would run it without its epilogue, so that epilogue would go unverified instead.
bool may_verify(const Rule& rule, at::ArrayRef<Tensor> tensors) {
  if (rule.uninitialized || !verifying(rule.reported.c_str())) return false;
  const at::NoGradGuard no_grad;
  return !rule.name.name.ends_with("_backward") || !is_whole(tensors[0]) || !is_pending(expression_of(tensors[0]));
}

}  // namespace

bool has_plain_options(const CapturedCall& call, size_t first, at::ScalarType dtype) {
  const Arguments a = call.a.slice(first);
  return a[0].toOptional<at::ScalarType>().value_or(dtype) == dtype &&
         a[1].toOptional<at::Layout>().value_or(at::kStrided) == at::kStrided &&
         a[2].toOptional<at::Device>().value_or(at::kCPU).is_cpu() && !a[3].toOptional<bool>().value_or(false);
}

bool try_capture(const c10::OperatorHandle& op, const Rule& rule, at::ArrayRef<Tensor> tensors, Stack& stack) {
  const auto is_large = [](const Tensor& t) { return t.numel() >= kSmallestActivation; };
  if (std::ranges::none_of(tensors, is_large) && std::ranges::none_of(tensors, is_unevaluated)) return false;
  const Arguments arguments = torch::jit::last(stack, op.schema().arguments().size());
  const char *const name = rule.reported.c_str(), *const pass = in_backward() ? "backward" : "forward";
  const std::vector<Tensor> expected = may_verify(rule, tensors) ? in_float64(op, arguments) : std::vector<Tensor>();
  // A result may be a sum that cancels.
  const Terms terms{expected.empty() ? 0 : root_mean_square(exact_values(tensors[0]))};
  Results results;
  {
    Trace trace(name, pass, "fused", tensors[0]);
    results = (*rule.capture)({rule, arguments, tensors});
    if (results.empty()) return trace.cancel(), false;
  }
  for (size_t i = 0; i < expected.size(); i++) {
    // A comparison rounds its scalar to the tensor's dtype, so float64 may give another answer.
    if (!results[i].is_floating_point()) continue;
    const double count = std::max(1.0, 1.0 * tensors[0].numel() / results[i].numel());
    verify(name, pass, tensors, exact_values(results[i]).to(results[i].dtype()), expected[i],
           {terms.magnitude / (rule.reported == "sum" ? 1 : count), count});
  }
  torch::jit::drop(stack, arguments.size());
  stack.insert(stack.end(), results.begin(), results.end());
  captured_calls++;
  return true;
}

}  // namespace mkldnn_ext
