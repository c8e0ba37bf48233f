#include "ops/formula.h"

#include <ATen/ExpandUtils.h>
#include <ATen/native/TypeProperties.h>

#include "lazy/scope.h"

namespace mkldnn_ext::formulas {
namespace {

std::optional<at::ScalarType> result_dtype(const CapturedCall& call, Typing typing, at::ScalarType common) {
  const auto is_bool = [](const Tensor& t) { return t.scalar_type() == at::kBool; };
  if (typing == converting) return call.arguments[1].toScalarType();
  if (typing == logical) return std::ranges::all_of(call.tensors, is_bool) ? std::optional(at::kBool) : std::nullopt;
  if (common == at::kBool || (typing != masking && std::ranges::any_of(call.tensors, is_bool))) return std::nullopt;
  return typing == comparing ? at::kBool : common;
}

}  // namespace

bool Operands::gather() {
  if (!find_dtype() || !find_grid()) return false;
  for (const c10::IValue& value : call_.arguments) {
    const Tensor tensor = value.isTensor() ? value.toTensor() : Tensor();
    Expression& operand = operands_.emplace_back();
    if (tensor.defined() && tensor.numel() > 1) {
      if (grid_.has_tiny_samples() && is_partly_broadcast(tensor)) return false;
      operand = fitted(expression_of(tensor), grid_);
    } else if (tensor.defined() || value.isScalar()) {
      const c10::Scalar scalar = tensor.defined() ? values_of(tensor).item() : value.toScalar();
      if (scalar.isComplex() || scalar.isSymbolic()) return false;
      const double number = scalar.toDouble();
      // For a finite number that overflows the tensors' dtype, some of stock's kernels raise an error.
      constexpr double kLargestNumber = 1e38;
      if (!std::isfinite(number) || std::abs(number) < kLargestNumber) operand = constant(number);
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
bool Operands::is_partly_broadcast(const Tensor& operand) const {
  const int64_t channel_dim = grid_.channel_dim() - std::ssize(grid_.sizes);
  const int64_t pixels = operand.numel() / (-channel_dim <= operand.dim() ? operand.size(channel_dim) : 1);
  return pixels != 1 && pixels != grid_.numel() / grid_.channels();
}

// The grid has the broadcast sizes. Its order is that of an operand with those sizes. A lazy operand comes before a
// plain one, and channels-last before rows.
bool Operands::find_grid() {
  for (const Tensor& t : call_.tensors) {
    if (!at::are_expandable(grid_.sizes, t.sizes())) return false;
    grid_.sizes = at::infer_size_dimvector(grid_.sizes, t.sizes());
  }
  const at::NoGradGuard no_grad;  // so that this look at the operands does not count as a recorded read
  std::optional<Order> order;
  for (const bool wants_lazy : {true, false}) {
    for (const Tensor& t : call_.tensors) {
      if (t.sizes() != grid_.sizes || is_lazy(t) != wants_lazy || order == Order::channels_last) continue;
      if (const auto operand_order = order_of(expression_of(t))) order = operand_order;
    }
    if (order) break;
  }
  grid_.order = order.value_or(Order::rows);
  return order.has_value();
}

Results extend(const CapturedCall& call, Typing typing, std::array<Formula, 2> formulas) {
  const Tensor& self = call.tensors[0];
  const bool in_place = call.rule.written;
  // torch has to see an operand that overlaps the result or does not fit it, to raise its error.
  const auto is_refused_in_place = [&](const Tensor& t) {
    return same_storage(t, self) || !at::is_expandable_to(t.sizes(), self.sizes());
  };
  if (in_place && (!is_whole(self) || std::ranges::any_of(call.tensors.slice(1), is_refused_in_place))) return {};
  if (!in_place && !may_be_lazy()) return {};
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
    // A formula may return one of its operands. That node is shared, so a copy of it takes the result's dtype.
    const bool is_operand = term.expression.use_count() > 1 || term.expression->kind != ExpressionNode::step;
    if (is_operand) term = apply(Op::copy, {term});
    values.push_back(std::move(term.expression));
    values.back()->dtype = in_place ? self.scalar_type() : *dtype;
  }
  operands.release();
  if (in_place) {
    rewrite(self, std::move(values[0]));
    return {self};
  }
  Results results;
  for (Expression& value : values) results.push_back(lazy(std::move(value), *strides));
  return results;
}

}  // namespace mkldnn_ext::formulas
