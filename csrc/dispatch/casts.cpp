#include "dispatch/casts.h"

#include <ATen/autocast_mode.h>

#include "dispatch/dense_call.h"
#include "dispatch/vanishing.h"
#include "lazy/scope.h"

namespace mkldnn_ext {
namespace {

// torch's own libraries. Their collectives write after they return, so a copy of an operand would lose the values.
constexpr std::string_view kTorchNamespaces =
    " _c10d_functional _c10d_functional_autograd _dtensor _mkldnn_ext _quantized aten c10d c10d_functional debugprims "
    "export fsdp inductor mkl mkldnn mkldnn_ext mkldnn_prepacked onednn prim prims quantized quantized_decomposed "
    "rngprims symm_mem ";

bool is_autocast() { return at::autocast::is_autocast_enabled(at::kCPU); }

// The dtypes among one call's operands. `low` is the 16-bit dtype.
struct OperandDtypes {
  int low = 0, f32 = 0;
  bool first_is_low = false, writes_low = false, lacks_weight = false;

  // The dtype that all of them take, if they are cast.
  std::optional<at::ScalarType> common(const CastRule& rule, at::ScalarType low_dtype) const {
    if (!low || (!in_model() && !first_is_low)) return std::nullopt;
    if (rule.policy == CastRule::foreign) return writes_low ? std::nullopt : std::optional(at::kFloat);
    if (rule.policy == CastRule::f32 && low_dtype == at::kBFloat16) return at::kFloat;
    if (!f32 || (rule.policy == CastRule::norm && first_is_low && low == 1 && !lacks_weight)) return std::nullopt;
    return rule.in_place && first_is_low ? low_dtype : at::kFloat;
  }
};

// Bits are compared, since NaN differs from itself.
bool was_modified(const Tensor& copy, const Tensor& original) {
  if (!is_ordinary(copy) || is_observed()) return false;
  const at::NoGradGuard no_grad;
  return !copy.view(at::kInt).equal(original.to(at::kFloat).view(at::kInt));
}

}  // namespace

bool is_castable_foreign(const c10::FunctionSchema& schema) {
  const std::string_view name = schema.name();
  if (kTorchNamespaces.find(c10::str(" ", name.substr(0, name.find("::")), " ")) != name.npos) return false;
  const auto is_object = [](const c10::Argument& value) { return value.type()->kind() == c10::TypeKind::ClassType; };
  const auto is_view = [](const c10::Argument& value) { return value.alias_info() && !value.alias_info()->isWrite(); };
  const auto is_plain = [&](const c10::Argument& value) { return !is_object(value) && !is_view(value); };
  // An operator that neither returns nor declares a write is called for an effect that the schema does not show.
  return (!schema.returns().empty() || schema.is_mutable()) && std::ranges::all_of(schema.arguments(), is_plain) &&
         std::ranges::all_of(schema.returns(), is_plain);
}

CastRule cast_rule(const c10::FunctionSchema& schema, CastRule rule, uint64_t written, uint64_t statistics) {
  const std::string& name = schema.name();
  const auto& arguments = schema.arguments();
  const bool fills_out = !arguments.empty() && arguments.back().is_out();
  if (rule.policy == CastRule::none && is_castable_foreign(schema)) rule.policy = CastRule::foreign;
  // Most kernels refuse an `out=` tensor whose dtype is not the result's. A `dtype_out` overload is told that dtype.
  if (fills_out && name.starts_with("aten::") && schema.overload_name() != "dtype_out" && rule.policy != CastRule::f32)
    rule.policy = CastRule::promote;
  rule.is_layer &= !schema.is_mutable();
  rule.is_loss = name.find("loss") != name.npos;
  rule.in_place = name.ends_with('_') && !fills_out;
  rule.needs_weight = name.ends_with("layer_norm");
  rule.per_element = name.starts_with("aten::_foreach_");
  rule.written = written;
  // Many extensions write to an argument without declaring it.
  rule.maybe_written = rule.policy == CastRule::foreign ? ~uint64_t{0} : statistics;
  if (name.starts_with("aten::")) rule.dtype_argument = schema.argumentIndexWithName("dtype").value_or(-1);
  return rule;
}

void cast_layer_operands(const CastRule& rule, Values arguments) {
  if (!rule.is_layer || !in_model() || is_autocast()) return;
  const Tensor &input = arguments[0].toTensor(), &weight = arguments[1].toTensor();
  if (weight.scalar_type() != at::kBFloat16) {
    if (input.scalar_type() == at::kFloat && arguments[2].isTensor() && arguments[2].toTensor().defined() &&
        arguments[2].toTensor().scalar_type() == at::kBFloat16)
      arguments[2] = arguments[2].toTensor().to(at::kFloat);
    return;
  }
  if (weight.requires_grad() && weight.is_leaf()) watch_updates(weight);  // one that was loaded from a file
  if (input.scalar_type() == at::kFloat) arguments[0] = input.to(at::kBFloat16);
}

Casts::Casts(const CastRule& rule, bool mkldnn_input, Values arguments) {
  if (rule.policy == CastRule::none) return;
  // Another library's operator may be written for bf16, so it is given f32 only where the bf16 is our doing.
  if (rule.policy == CastRule::foreign && !(has_bf16_weights && in_model())) return;
  // Stock's MKLDNN kernels also take float16 activations with f32 weights.
  const bool is_half = mkldnn_input && arguments[0].isTensor() && arguments[0].toTensor().scalar_type() == at::kHalf;
  const auto low = is_half ? at::kHalf : at::kBFloat16;
  const auto is_low = [&](const Tensor& t) { return t.scalar_type() == low && t.is_cpu(); };
  if (!any_tensor(arguments, is_low) || is_autocast()) return;

  // Calls body(argument, call, tensor), where `call` is the position in a _foreach_ operator's lists, or else 0.
  const auto visit = [&](const auto& body) {
    for (size_t i = 0; i < arguments.size(); i++) {
      size_t position = 0;
      if (rule.per_element && !arguments[i].isList()) continue;
      visit_tensors(arguments[i], [&](const Tensor& t) { return body(i, rule.per_element ? position++ : 0, t); });
    }
  };
  c10::SmallVector<OperandDtypes, 1> calls;
  visit([&](size_t i, size_t call, const Tensor& t) {
    if (call == calls.size()) calls.emplace_back().first_is_low = is_low(t);
    calls[call].low += is_low(t);
    calls[call].f32 += t.scalar_type() == at::kFloat;
    calls[call].writes_low |= is_low(t) && has_bit(rule.written, i);
  });
  if (rule.needs_weight)
    calls[0].lacks_weight = !any_tensor(arguments.subspan(2, 1), [](const Tensor&) { return true; });
  if (std::ranges::none_of(calls, [&](const OperandDtypes& call) { return call.common(rule, low).has_value(); }))
    return;

  visit([&](size_t i, size_t call, const Tensor& t) {
    const auto dtype = calls[call].common(rule, low);
    if (!dtype || t.scalar_type() == *dtype || !(is_low(t) || t.scalar_type() == at::kFloat)) return t;
    const bool declared = has_bit(rule.written, i);
    if (!declared && !has_bit(rule.maybe_written, i)) return t.to(*dtype);
    return stand_ins_.emplace_back(StandIn{t, t.to(*dtype), declared}).copy;
  });
  bool narrows = calls[0].first_is_low && (rule.keeps_dtype || (!in_model() && !rule.is_loss && !rule.per_element));
  if (rule.dtype_argument >= 0 && !arguments[rule.dtype_argument].isNone()) {
    narrows = arguments[rule.dtype_argument].toScalarType() == low;
    if (narrows) arguments[rule.dtype_argument] = at::kFloat;
  }
  if (narrows && !rule.written) result_dtype_ = low;
}

void Casts::finish(Values results) const {
  for (const auto& [original, copy, declared] : stand_ins_) {
    if (declared || was_modified(copy, original)) {
      (original.sizes() == copy.sizes() ? original : original.resize_(copy.sizes())).copy_(copy);
    }
    visit_all(results, [&](const Tensor& t) { return t.is_same(copy) ? original : t; });
  }
  if (!result_dtype_) return;
  visit_all(results, [&](const Tensor& t) { return t.scalar_type() == at::kFloat ? t.to(*result_dtype_) : t; });
}

}  // namespace mkldnn_ext
