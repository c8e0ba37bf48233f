#include "ops/formula.h"

#include <ATen/ExpandUtils.h>
#include <ATen/native/TypeProperties.h>

#include "lazy/scope.h"

namespace mkldnn_ext::formulas {
namespace {

std::optional<at::ScalarType> result_dtype(const CapturedCall& call, Typing typing, at::ScalarType common) {
  const auto is_truth = [](const Tensor& t) { return t.scalar_type() == at::kBool; };
  if (typing == converting) return call.a[1].toScalarType();
  if (typing == logical) return std::ranges::all_of(call.tensors, is_truth) ? std::optional(at::kBool) : std::nullopt;
  if (common == at::kBool || (typing != masking && std::ranges::any_of(call.tensors, is_truth))) return std::nullopt;
  return typing == comparing ? at::kBool : common;
}

}  // namespace

bool Operands::gather() {
  if (!find_dtype() || !find_grid()) return false;
  for (const c10::IValue& value : call_.a) {
    const Tensor tensor = value.isTensor() ? value.toTensor() : Tensor();
    Expression& operand = operands_.emplace_back();
    if (tensor.defined() && tensor.numel() > 1) {
      if (grid_.has_tiny_samples() && separates_samples(tensor)) return false;
      operand = fitted(expression_of(tensor), grid_);
    } else if (tensor.defined() || value.isScalar()) {
      const c10::Scalar scalar = tensor.defined() ? values_of(tensor).item() : value.toScalar();
      if (scalar.isComplex() || scalar.isSymbolic()) return false;
      const double number = scalar.toDouble();
      if (!std::isfinite(number) || std::abs(number) < 1e38) operand = constant(number);
    } else {
      continue;
    }
    if (!operand) return false;
  }
  c10::SmallVector<Expression, 4> given;
  std::ranges::copy_if(operands_, std::back_inserter(given), [](const Expression& e) { return e != nullptr; });
  make_room(given);
  return true;
}

bool Operands::find_dtype() {
  at::native::ResultTypeState state;
  for (const Tensor& t : call_.tensors) {
    if (t.numel() > 1 && !is_f32_or_bf16(t) && t.scalar_type() != at::kBool) return false;
    if (!call_.rule.promotes && t.dtype() != call_.tensors[0].dtype()) return false;
    state = at::native::update_result_type_state(t, state);
  }
  dtype = at::native::result_type(state);
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kBool;
}

// Whether an operand is broadcast along the samples or along the pixels, but not along both.
bool Operands::separates_samples(const Tensor& operand) const {
  const int64_t channel_dim = grid_.channel_dim() - std::ssize(grid_.sizes);
  const int64_t places = operand.numel() / (-channel_dim <= operand.dim() ? operand.size(channel_dim) : 1);
  return places != 1 && places != grid_.numel() / grid_.channels();
}

// The order is that of a lazy operand of the result's size, and channels-last if there is a choice.
bool Operands::find_grid() {
  for (const Tensor& t : call_.tensors) {
    if (!at::are_expandable(grid_.sizes, t.sizes())) return false;
    grid_.sizes = at::infer_size_dimvector(grid_.sizes, t.sizes());
  }
  const at::NoGradGuard not_a_read;
  std::optional<Order> order;
  for (const bool is_ours : {true, false}) {
    for (const Tensor& t : call_.tensors) {
      if (t.sizes() != grid_.sizes || is_lazy(t) != is_ours || order == Order::channels_last) continue;
      if (const auto own = order_of(expression_of(t))) order = own;
    }
    if (order) break;
  }
  grid_.order = order.value_or(Order::rows);
  return order.has_value();
}

Results extend(const CapturedCall& call, Typing typing, std::array<Formula, 2> formulas) {
  const Tensor& self = call.tensors[0];
  const bool in_place = call.rule.written;
  // torch has to see an overlap, to refuse it.
  const auto overlaps = [&](const Tensor& t) {
    return same_storage(t, self) || !at::is_expandable_to(t.sizes(), self.sizes());
  };
  if (in_place ? !is_whole(self) || std::ranges::any_of(call.tensors.slice(1), overlaps) : !may_be_lazy()) return {};
  Operands operands(call);
  if (!operands.gather()) return {};
  const auto dtype = result_dtype(call, typing, operands.dtype);
  const auto strides = in_place ? Strides(self.strides()) : result_strides(call.rule, call.tensors);
  if (!dtype || !strides || (in_place && (*dtype == at::kBool) != (self.scalar_type() == at::kBool))) return {};

  c10::SmallVector<Expression, 2> values;
  for (const Formula formula : formulas) {
    if (!formula) break;
    Term term = formula(operands);
    if (!term.expression) return {};
    // An operand is shared, so its dtype cannot be set.
    const bool is_operand = term.expression.use_count() > 1 || term.expression->kind != ExpressionNode::step;
    values.push_back(std::move((is_operand ? term = apply(Op::copy, {term}) : term).expression));
    values.back()->dtype = in_place ? self.scalar_type() : *dtype;
  }
  operands.release();
  if (in_place) return rewrite(self, std::move(values[0])), Results{self};
  Results results;
  for (Expression& value : values) results.push_back(lazy(std::move(value), *strides));
  return results;
}

}  // namespace mkldnn_ext::formulas
