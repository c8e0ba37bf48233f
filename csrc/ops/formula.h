// The language in which a capture says what an operator computes: a formula of its arguments, whose terms are the steps
// of an expression. The steps inside a formula are in f32, and only its result is rounded to the operator's dtype.
#pragma once

#include "dispatch/operator_table.h"

namespace mkldnn_ext::formulas {

using kernels::Act;
using kernels::Op;

// A value in a formula. A null one declines the call.
struct Term {
  Term(Expression given = nullptr, const Grid* on = nullptr) : expression(std::move(given)), grid(on) {}
  Term(double number) : expression(constant(number)) {}

  Expression expression;
  const Grid* grid = nullptr;  // null for a number in the formula
};

inline Term apply(Op op, std::initializer_list<Term> terms, Act act = Act::none) {
  c10::SmallVector<Expression, 4> operands;
  for (const Term& term : terms) operands.push_back(term.expression);
  const Grid* const grid = std::ranges::find_if(terms, &Term::grid)->grid;
  return {step(*grid, at::kFloat, op, operands, act), grid};
}

inline Term operator+(const Term& a, const Term& b) { return apply(Op::add, {a, b}); }
inline Term operator-(const Term& a, const Term& b) { return apply(Op::subtract, {a, b}); }
inline Term operator*(const Term& a, const Term& b) { return apply(Op::multiply, {a, b}); }
inline Term operator/(const Term& a, const Term& b) { return apply(Op::divide, {a, b}); }
inline Term greater(const Term& a, const Term& b) { return apply(Op::greater, {a, b}); }
inline Term at_least(const Term& a, const Term& b) { return apply(Op::greater_or_equal, {a, b}); }
inline Term select(const Term& condition, const Term& a, const Term& b) { return apply(Op::select, {condition, a, b}); }

constexpr double kNoBound = std::numeric_limits<double>::quiet_NaN();

inline Term activate(Act act, const Term& x, const Term& first = 0.0, const Term& second = 0.0) {
  return apply(Op::activate, {x, first, second}, act);
}

inline Term derivative(Act act, const Term& grad, const Term& x, const Term& first = 0.0, const Term& second = 0.0) {
  return apply(Op::derivative, {grad, x, first, second}, act);
}

inline Term maximum(const Term& a, const Term& b) { return apply(Op::maximum, {a, b}); }
inline Term minimum(const Term& a, const Term& b) { return apply(Op::minimum, {a, b}); }

// e^-|x|
inline Term decay(const Term& x) { return apply(Op::exp, {apply(Op::abs, {x}) * -1.0}); }
inline Term log_sigmoid(const Term& x) { return minimum(x, 0.0) - apply(Op::log1p, {decay(x)}); }

// A call's arguments as terms on the grid of its result.
class Operands {
 public:
  explicit Operands(const CapturedCall& call) : call_(call) {}

  // Whether kernels can read them all.
  bool gather();

  // A number is cast to the dtype of the tensors, as stock casts an operand.
  Term operator[](size_t i) const {
    const bool is_number = operands_[i]->kind == ExpressionNode::constant;
    return is_number && dtype == at::kBFloat16 ? Term(constant(at::BFloat16(number(i))), &grid_) : parameter(i);
  }

  // A number stays in f32, as do the parameters of stock's kernels, and the second operand of a product or quotient.
  Term parameter(size_t i) const { return {operands_[i], &grid_}; }

  const c10::IValue& argument(size_t i) const { return call_.a[i]; }
  bool has(size_t i) const { return i < operands_.size() && operands_[i]; }
  const Grid& grid() const { return grid_; }

  // NaN unless the argument is one number.
  double number(size_t i) const {
    return !argument(i).isTensor() || argument(i).toTensor().numel() == 1 ? operands_[i]->value : kNoBound;
  }

  void release() { operands_.clear(); }

  at::ScalarType dtype = at::kFloat;

 private:
  bool find_dtype();
  bool find_grid();
  bool separates_samples(const Tensor& operand) const;

  const CapturedCall& call_;
  Grid grid_;
  c10::SmallVector<Expression, 6> operands_;
};

using Args = const Operands&;
using Formula = Term (*)(Args);

// What a formula takes and gives. A truth value may stand for a number only where stock accepts that.
enum Typing { arithmetic, masking, comparing, logical, converting };

// Answers a call with a lazy tensor for each formula, or for an in-place call by giving its operand a new expression.
Results extend(const CapturedCall& call, Typing typing, std::array<Formula, 2> formulas);

inline Capture formula(Formula first, Typing typing = arithmetic, Formula second = nullptr) {
  return [=](const CapturedCall& call) { return extend(call, typing, {first, second}); };
}

}  // namespace mkldnn_ext::formulas
