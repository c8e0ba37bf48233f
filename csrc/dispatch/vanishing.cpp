#include "dispatch/vanishing.h"

#include <atomic>

namespace mkldnn_ext {
namespace {

constexpr int64_t kFirstChecks = 16;
constexpr int64_t kCheckPeriod = 251;  // a prime, so that it falls on each of a step's operators in turn
constexpr int64_t kFewestElements = 32;
constexpr double kMostLost = 0.25;  // of an update's L1 norm

std::atomic<bool> warned{false};
std::atomic<int64_t> calls{0};

// The first argument as the operator leaves it, or its result, if all that is bf16 has `dtype`.
std::vector<Tensor> outcome(const c10::OperatorHandle& op, Values arguments, at::ScalarType dtype) {
  Stack stack(arguments.begin(), arguments.end());
  visit_all(stack, [&](const Tensor& t) {
    return t.unsafeGetTensorImpl()->is_wrapped_number()
               ? t
               : t.to(t.scalar_type() == at::kBFloat16 ? dtype : t.scalar_type(), false, /*copy=*/true);
  });
  c10::IValue updated = stack[0];
  op.callBoxed(&stack);
  std::vector<Tensor> tensors;
  visit_tensors(stack.empty() ? updated : stack[0], [&](const Tensor& t) { tensors.push_back(t); });
  return tensors;
}

}  // namespace

void watch_updates(const Tensor& weight) {
  if (weight.key_set().has(kRouteKey) || !is_ordinary(weight)) return;
  add_keys(weight, c10::DispatchKeySet(kRouteKey));
  warned = false;
  calls = 0;
}

void check_update(const c10::OperatorHandle& op, Values arguments) {
  if (warned) return;
  std::vector<Tensor> before;
  visit_tensors(arguments[0], [&](const Tensor& t) { before.push_back(t); });
  const auto counts = [](const Tensor& t) {
    return is_watched_weight(t) && t.numel() >= kFewestElements && !(t.requires_grad() && at::GradMode::is_enabled());
  };
  if (std::ranges::none_of(before, counts) || !all_ordinary(arguments)) return;
  if (const int64_t call = calls++; call >= kFirstChecks && call % kCheckPeriod) return;

  const BelowAutogradGuard below_autograd;
  const auto rounded = outcome(op, arguments, at::kBFloat16), exact = outcome(op, arguments, at::kFloat);
  double whole = 0, lost = 0;
  for (size_t i = 0; i < before.size(); i++) {
    if (!counts(before[i]) || rounded[i].sizes() != before[i].sizes()) continue;
    const Tensor change = exact[i].sub(before[i]).abs_();
    whole += change.sum().item<double>();
    lost += change.mul_(rounded[i].eq(before[i])).sum().item<double>();
  }
  if (!(lost > kMostLost * whole) || warned.exchange(true)) return;
  TORCH_WARN("torch_mkldnn_ext: ", std::lround(100 * lost / whole), "% of an update to bfloat16 weights (",
             op.schema().name(),
             ") is too small for bfloat16 to hold, and vanishes. Wrap the optimizer in "
             "torch_mkldnn_ext.master_weights(), and keep a moving average (EMA) of the weights in float32, for "
             "example with ema.float(). Or leave the weights in float32 and train under torch.autocast.");
}

}  // namespace mkldnn_ext
