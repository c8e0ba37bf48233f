// The language in which a capture says what an operator computes: a formula of its arguments, whose terms are the steps
// of an expression. The steps inside a formula are in f32, and only its result is rounded to the operator's dtype.
#pragma once

#include "dispatch/operator_table.h"

namespace mkldnn_ext::formulas {

using kernels::Act;
using kernels::Op;

// A value in a formula. A formula that returns an empty one declines the call.
struct Term {
  Term(Expression expression = nullptr, const Grid* grid = nullptr) : expression(std::move(expression)), grid(grid) {}
  Term(double number) : expression(constant(number)) {}

  Expression expression;
  const Grid* grid = nullptr;  // null for a number in the formula
};

// Adds one step. At least one of the terms is not a number.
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

inline Term exp_of_negative_magnitude(const Term& x) { return apply(Op::exp, {apply(Op::abs, {x}) * -1.0}); }
inline Term log_sigmoid(const Term& x) { return minimum(x, 0.0) - apply(Op::log1p, {exp_of_negative_magnitude(x)}); }

// A call's arguments as terms on the grid of its result. They are numbered as in the operator's schema.
class Operands {
 public:
  explicit Operands(const CapturedCall& call) : call_(call) {}

  // Makes the terms. Returns false if the kernels cannot read one of the arguments.
  bool gather();

  // An argument as an operand. If it is a number, it is rounded to the dtype of the tensors, as in stock.
  Term operator[](size_t i) const {
    const bool is_number = operands_[i]->kind == ExpressionNode::constant;
    return is_number && dtype == at::kBFloat16 ? Term(constant(at::BFloat16(number(i))), &grid_) : parameter(i);
  }

  // An argument that stays in f32 if it is a number. Stock treats its kernels' parameters so, and the second operand of
  // a product or a quotient.
  Term parameter(size_t i) const { return {operands_[i], &grid_}; }

  const c10::IValue& argument(size_t i) const { return call_.arguments[i]; }
  bool has(size_t i) const { return i < operands_.size() && operands_[i]; }
  const Grid& grid() const { return grid_; }

  // An argument's value, or NaN unless it is one number.
  double number(size_t i) const {
    return !argument(i).isTensor() || argument(i).toTensor().numel() == 1 ? operands_[i]->value : kNoBound;
  }

  // Drops the references to the operands, so that their memory may be reused for the result.
  void release() { operands_.clear(); }

  at::ScalarType dtype = at::kFloat;  // to which stock promotes the tensors

 private:
  bool find_dtype();
  bool find_grid();
  bool is_partly_broadcast(const Tensor& operand) const;

  const CapturedCall& call_;
  Grid grid_;
  c10::SmallVector<Expression, 6> operands_;
};

using Args = const Operands&;
using Formula = Term (*)(Args);

// The dtypes that a formula takes and gives.
enum Typing {
  arithmetic,  // numbers to a number
  masking,     // numbers and truth values to a number
  comparing,   // numbers to a truth value
  logical,     // truth values to a truth value
  converting,  // anything to the dtype in argument 1
};

// Answers a call with a lazy tensor for each formula. An in-place call gives its first operand a new expression
// instead.
Results extend(const CapturedCall& call, Typing typing, std::array<Formula, 2> formulas);

// The capture of an operator with one or two results.
inline Capture formula(Formula first, Typing typing = arithmetic, Formula second = nullptr) {
  return [=](const CapturedCall& call) { return extend(call, typing, {first, second}); };
}

}  // namespace mkldnn_ext::formulas
