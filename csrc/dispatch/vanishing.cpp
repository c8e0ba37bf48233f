#include "dispatch/vanishing.h"

#include <atomic>

namespace mkldnn_ext {
namespace {

// A check runs the operator twice more. So the first few updates are all checked, and after them one in each period.
constexpr int64_t kFirstChecks = 16;
constexpr int64_t kCheckPeriod = 251;  // a prime, so that it falls on each of a step's operators in turn

constexpr int64_t kFewestElements = 32;  // in a smaller tensor, a large share of an update may vanish by chance
constexpr double kMostLost = 0.25;       // the share of an update's L1 norm that may vanish without a warning

std::atomic<bool> has_warned{false};
std::atomic<int64_t> updates_seen{0};

// Runs the operator on copies of its arguments, in which bf16 has become `dtype`. Returns its result, or its first
// argument if it has no result.
std::vector<Tensor> updated_copies(const c10::OperatorHandle& op, Values arguments, at::ScalarType dtype) {
  Stack stack(arguments.begin(), arguments.end());
  visit_all(stack, [&](const Tensor& t) {
    if (t.unsafeGetTensorImpl()->is_wrapped_number()) return t;
    return t.to(t.scalar_type() == at::kBFloat16 ? dtype : t.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  });
  c10::IValue first_argument = stack[0];
  op.callBoxed(&stack);
  std::vector<Tensor> tensors;
  visit_tensors(stack.empty() ? first_argument : stack[0], [&](const Tensor& t) { tensors.push_back(t); });
  return tensors;
}

// An operator that autograd records is a part of the model's computation, and is no update.
bool is_updated_weight(const Tensor& t) {
  const bool is_recorded = t.requires_grad() && at::GradMode::is_enabled();
  return is_watched_weight(t) && t.numel() >= kFewestElements && !is_recorded;
}

}  // namespace

void watch_updates(const Tensor& weight) {
  if (weight.key_set().has(kRouteKey) || !is_ordinary(weight)) return;
  add_keys(weight, c10::DispatchKeySet(kRouteKey));
  has_warned = false;
  updates_seen = 0;
}

void check_update(const c10::OperatorHandle& op, Values arguments) {
  if (has_warned) return;
  std::vector<Tensor> weights;
  visit_tensors(arguments[0], [&](const Tensor& t) { weights.push_back(t); });
  if (std::ranges::none_of(weights, is_updated_weight) || !all_ordinary(arguments)) return;
  const int64_t update = updates_seen.fetch_add(1);
  if (update >= kFirstChecks && update % kCheckPeriod != 0) return;

  const BelowAutogradGuard below_autograd;
  const std::vector<Tensor> rounded = updated_copies(op, arguments, at::kBFloat16);
  const std::vector<Tensor> exact = updated_copies(op, arguments, at::kFloat);
  double total = 0, lost = 0;
  for (size_t i = 0; i < weights.size(); i++) {
    if (!is_updated_weight(weights[i]) || rounded[i].sizes() != weights[i].sizes()) continue;
    const Tensor change = exact[i].sub(weights[i]).abs_();
    total += change.sum().item<double>();
    change.mul_(rounded[i].eq(weights[i]));  // leaves the elements that do not move in bf16
    lost += change.sum().item<double>();
  }
  const bool vanishes = lost > kMostLost * total;  // false for NaN
  if (!vanishes || has_warned.exchange(true)) return;
  TORCH_WARN("torch_mkldnn_ext: ", std::lround(100 * lost / total), "% of an update to bfloat16 weights (",
             op.schema().name(),
             ") is too small for bfloat16 to hold, and vanishes. Wrap the optimizer in "
             "torch_mkldnn_ext.master_weights(), and keep a moving average (EMA) of the weights in float32, for "
             "example with ema.float(). Or leave the weights in float32 and train under torch.autocast.");
}

}  // namespace mkldnn_ext
