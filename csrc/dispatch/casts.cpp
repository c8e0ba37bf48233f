#include "dispatch/casts.h"

#include <ATen/autocast_mode.h>

#include "dispatch/dense_call.h"
#include "dispatch/vanishing.h"
#include "lazy/scope.h"

namespace mkldnn_ext {
namespace {

bool is_autocast() { return at::autocast::is_autocast_enabled(at::kCPU); }

// The dtypes among one call's operands. "Half" is the 16-bit dtype: bf16, or float16 on MKLDNN tensors.
struct OperandDtypes {
  int half_count = 0, f32_count = 0;
  bool first_is_half = false, writes_half = false, lacks_weight = false;

  // Returns the dtype to which all the operands are cast, or nothing if they stay as they are.
  std::optional<at::ScalarType> common(const CastRule& rule, at::ScalarType half_dtype) const {
    using Policy = CastRule::Policy;
    if (half_count == 0) return std::nullopt;
    if (!in_model() && !first_is_half) return std::nullopt;
    if (rule.policy == Policy::foreign) return writes_half ? std::nullopt : std::optional(at::kFloat);
    if (rule.policy == Policy::f32 && half_dtype == at::kBFloat16) return at::kFloat;
    if (f32_count == 0) return std::nullopt;
    const bool only_input_is_half = first_is_half && half_count == 1;
    if (rule.policy == Policy::norm && only_input_is_half && !lacks_weight) return std::nullopt;
    return rule.in_place && first_is_half ? half_dtype : at::kFloat;
  }
};

// Calls body(argument, call, tensor) for each operand. `argument` is its index in the schema, and `call` is its
// position in a _foreach_ operator's lists, or else 0. A tensor that `body` returns replaces the operand.
template <class F>
void visit_operands(const CastRule& rule, Values arguments, const F& body) {
  for (size_t argument = 0; argument < arguments.size(); argument++) {
    if (rule.per_element && !arguments[argument].isList()) continue;
    size_t position = 0;
    visit_tensors(arguments[argument], [&](const Tensor& t) {
      const size_t call = rule.per_element ? position : 0;
      position++;
      return body(argument, call, t);
    });
  }
}

// Whether an operator has changed the f32 `copy` of `original`. Bits are compared, since NaN differs from itself.
bool was_modified(const Tensor& copy, const Tensor& original) {
  if (!is_ordinary(copy) || is_observed()) return false;
  const at::NoGradGuard no_grad;
  return !copy.view(at::kInt).equal(original.to(at::kFloat).view(at::kInt));
}

}  // namespace

void cast_layer_operands(const CastRule& rule, Values arguments) {
  if (!rule.is_layer || !in_model() || is_autocast()) return;
  const Tensor& input = arguments[0].toTensor();
  const Tensor& weight = arguments[1].toTensor();
  if (weight.scalar_type() == at::kBFloat16) {
    // to_mkldnn has not seen a weight that was loaded from a file.
    if (weight.requires_grad() && weight.is_leaf()) watch_updates(weight);
    if (input.scalar_type() == at::kFloat) arguments[0] = input.to(at::kBFloat16);
  } else if (input.scalar_type() == at::kFloat && arguments[2].isTensor()) {
    const Tensor& bias = arguments[2].toTensor();
    if (bias.defined() && bias.scalar_type() == at::kBFloat16) arguments[2] = bias.to(at::kFloat);
  }
}

Casts::Casts(const CastRule& rule, bool mkldnn_input, Values arguments) {
  if (rule.policy == CastRule::Policy::none) return;
  // Another library's operator may be written for bf16, so it is given f32 only where the bf16 is our doing.
  if (rule.policy == CastRule::Policy::foreign && !(has_bf16_weights && in_model())) return;
  // Stock's MKLDNN kernels also take float16 activations with f32 weights.
  const bool is_float16 = mkldnn_input && arguments[0].isTensor() && arguments[0].toTensor().scalar_type() == at::kHalf;
  const auto half_dtype = is_float16 ? at::kHalf : at::kBFloat16;
  const auto is_half = [&](const Tensor& t) { return t.scalar_type() == half_dtype && t.is_cpu(); };
  if (!any_tensor(arguments, is_half) || is_autocast()) return;

  c10::SmallVector<OperandDtypes, 1> calls;
  visit_operands(rule, arguments, [&](size_t argument, size_t call, const Tensor& t) {
    if (call == calls.size()) calls.push_back({.first_is_half = is_half(t)});
    calls[call].half_count += is_half(t);
    calls[call].f32_count += t.scalar_type() == at::kFloat;
    calls[call].writes_half |= is_half(t) && has_bit(rule.written, argument);
  });
  if (rule.needs_weight) calls[0].lacks_weight = !optional_tensor(arguments[2]).defined();
  const auto is_cast = [&](const OperandDtypes& call) { return call.common(rule, half_dtype).has_value(); };
  if (std::ranges::none_of(calls, is_cast)) return;

  visit_operands(rule, arguments, [&](size_t argument, size_t call, const Tensor& t) -> Tensor {
    const auto dtype = calls[call].common(rule, half_dtype);
    const bool is_castable = is_half(t) || t.scalar_type() == at::kFloat;
    if (!dtype || !is_castable || t.scalar_type() == *dtype) return t;
    Tensor copy = t.to(*dtype);
    const bool is_declared_written = has_bit(rule.written, argument);
    if (is_declared_written || has_bit(rule.maybe_written, argument))
      stand_ins_.push_back({t, copy, is_declared_written});
    return copy;
  });
  choose_result_dtype(rule, half_dtype, calls[0].first_is_half, arguments);
}

void Casts::choose_result_dtype(const CastRule& rule, at::ScalarType half_dtype, bool first_is_half, Values arguments) {
  // Outside a converted model the operands are MKLDNN tensors, whose results have the first operand's dtype.
  const bool follows_mkldnn_input = !in_model() && !rule.is_loss && !rule.per_element;
  bool rounds_results = first_is_half && (rule.keeps_dtype || follows_mkldnn_input);
  if (rule.dtype_argument >= 0 && !arguments[rule.dtype_argument].isNone()) {  // the caller chose the results' dtype
    rounds_results = arguments[rule.dtype_argument].toScalarType() == half_dtype;
    if (rounds_results) arguments[rule.dtype_argument] = at::kFloat;
  }
  if (rounds_results && !rule.written) result_dtype_ = half_dtype;
}

void Casts::finish(Values results) const {
  for (const auto& [original, copy, is_declared_written] : stand_ins_) {
    if (is_declared_written || was_modified(copy, original)) copy_resizing(copy, original);
    replace_tensor(results, copy, original);
  }
  if (!result_dtype_) return;
  visit_all(results, [&](const Tensor& t) { return t.scalar_type() == at::kFloat ? t.to(*result_dtype_) : t; });
}

}  // namespace mkldnn_ext
