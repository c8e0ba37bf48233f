#include "layout/precision.h"

#include <ATen/autocast_mode.h>

#include "deferred/scope.h"
#include "layout/vanishing.h"

namespace mkldnn_ext {
namespace {

bool has_dtype(Values arguments, at::ScalarType dtype) {
  return any_tensor(arguments, [&](const Tensor& t) { return t.scalar_type() == dtype; });
}

bool is_autocast() { return at::autocast::is_autocast_enabled(at::kCPU); }

}  // namespace

void round_layer_input(const Rule& rule, Values arguments) {
  if (!rule.is_layer || !in_model() || is_autocast()) return;
  const Tensor &input = arguments[0].toTensor(), &weight = arguments[1].toTensor();
  if (weight.scalar_type() != at::kBFloat16) return;
  if (weight.requires_grad() && weight.is_leaf()) watch_updates(weight);  // one that was loaded from a file
  if (input.scalar_type() == at::kFloat) arguments[0] = input.to(at::kBFloat16);
}

std::optional<at::ScalarType> widen_listed(const Rule& rule, bool mkldnn_input, Values arguments) {
  if (rule.widens == Rule::never || is_autocast()) return std::nullopt;
  std::optional<at::ScalarType> first;
  visit_all(arguments, [&](const Tensor& t) { first = first.value_or(t.scalar_type()); });
  // Stock's MKLDNN kernels also take float16 activations with f32 weights.
  const auto low = first == at::kHalf && mkldnn_input ? at::kHalf : at::kBFloat16;
  const bool refused = has_dtype(arguments, at::kFloat) || (rule.widens == Rule::always && low == at::kBFloat16);
  if (!refused || !has_dtype(arguments, low) || !(first == low || in_model())) return std::nullopt;
  visit_all(arguments, [&](const Tensor& t) { return t.scalar_type() == low ? t.to(at::kFloat) : t; });
  return first == low && (rule.keeps_dtype || (!in_model() && !rule.is_loss)) ? std::optional(low) : std::nullopt;
}

bool may_fail_for_bf16(const Rule& rule, Values arguments) {
  return in_model() && !rule.returns_view && has_dtype(arguments, at::kBFloat16) && !is_autocast();
}

void unify_dtypes(const Rule& rule, Values arguments) {
  auto dtype = at::kFloat;
  for (size_t i = 0; i < arguments.size(); i++) {
    if (rule.writes(i) && has_dtype(arguments.subspan(i, 1), at::kBFloat16)) dtype = at::kBFloat16;
  }
  for (size_t i = 0; i < arguments.size(); i++) {
    if (!rule.writes(i))
      visit_tensors(arguments[i], [&](const Tensor& t) { return is_f32_or_bf16(t) ? t.to(dtype) : t; });
  }
}

}  // namespace mkldnn_ext
