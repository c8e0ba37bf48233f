// Pointwise operators, as the steps that they add to an expression.
#include <ATen/ExpandUtils.h>
#include <ATen/native/TypeProperties.h>

#include "dispatch/operator_table.h"
#include "lazy/scope.h"

namespace mkldnn_ext {
namespace {

using kernels::Act;
using kernels::Op;

// A value in a formula. A null one declines the call.
struct Term {
  Term(Expression given = nullptr, const Grid* on = nullptr) : expression(std::move(given)), grid(on) {}
  Term(double number) : expression(constant(number)) {}

  Expression expression;
  const Grid* grid = nullptr;  // null for a number in the formula
};

Term apply(Op op, std::initializer_list<Term> terms, Act act = Act::none) {
  c10::SmallVector<Expression, 4> operands;
  for (const Term& term : terms) operands.push_back(term.expression);
  const Grid* const grid = std::ranges::find_if(terms, &Term::grid)->grid;
  return {step(*grid, at::kFloat, op, operands, act), grid};
}

Term operator+(const Term& a, const Term& b) { return apply(Op::add, {a, b}); }
Term operator-(const Term& a, const Term& b) { return apply(Op::subtract, {a, b}); }
Term operator*(const Term& a, const Term& b) { return apply(Op::multiply, {a, b}); }
Term operator/(const Term& a, const Term& b) { return apply(Op::divide, {a, b}); }
Term greater(const Term& a, const Term& b) { return apply(Op::greater, {a, b}); }
Term at_least(const Term& a, const Term& b) { return apply(Op::greater_or_equal, {a, b}); }
Term select(const Term& condition, const Term& a, const Term& b) { return apply(Op::select, {condition, a, b}); }

constexpr double kNoBound = std::numeric_limits<double>::quiet_NaN();

Term activate(Act act, const Term& x, const Term& first = 0.0, const Term& second = 0.0) {
  return apply(Op::activate, {x, first, second}, act);
}

Term derivative(Act act, const Term& grad, const Term& x, const Term& first = 0.0, const Term& second = 0.0) {
  return apply(Op::derivative, {grad, x, first, second}, act);
}

// A call's arguments as terms on the grid of its result.
class Operands {
 public:
  explicit Operands(const CapturedCall& call) : call_(call) {}

  // Whether kernels can read them all.
  bool gather() {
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

  // A number is cast to the dtype of the tensors, as stock casts an operand.
  Term operator[](size_t i) const {
    const bool is_number = operands_[i]->kind == ExpressionNode::constant;
    return is_number && dtype == at::kBFloat16 ? Term(constant(at::BFloat16(number(i))), &grid_) : parameter(i);
  }

  // A number stays in f32, as do the parameters of stock's kernels, and the second operand of a product or quotient.
  Term parameter(size_t i) const { return {operands_[i], &grid_}; }

  const c10::IValue& argument(size_t i) const { return call_.a[i]; }
  bool has(size_t i) const { return i < call_.a.size() && !call_.a[i].isNone(); }

  // NaN unless the argument is one number.
  double number(size_t i) const {
    return !argument(i).isTensor() || argument(i).toTensor().numel() == 1 ? operands_[i]->value : kNoBound;
  }

  void release() { operands_.clear(); }

  at::ScalarType dtype = at::kFloat;

 private:
  bool find_dtype() {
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
  bool separates_samples(const Tensor& operand) const {
    const int64_t channel_dim = grid_.channel_dim() - std::ssize(grid_.sizes);
    const int64_t places = operand.numel() / (-channel_dim <= operand.dim() ? operand.size(channel_dim) : 1);
    return places != 1 && places != grid_.numel() / grid_.channels();
  }

  // The order is that of a lazy operand of the result's size, and channels-last if there is a choice.
  bool find_grid() {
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

  const CapturedCall& call_;
  Grid grid_;
  c10::SmallVector<Expression, 6> operands_;
};

using Formula = Term (*)(const Operands&);

// What a formula takes and gives. A truth value may stand for a number only where stock accepts that.
enum Typing { arithmetic, masking, comparing, logical, converting };

std::optional<at::ScalarType> result_dtype(const CapturedCall& call, Typing typing, at::ScalarType common) {
  const auto is_truth = [](const Tensor& t) { return t.scalar_type() == at::kBool; };
  if (typing == converting) return call.a[1].toScalarType();
  if (typing == logical) return std::ranges::all_of(call.tensors, is_truth) ? std::optional(at::kBool) : std::nullopt;
  if (common == at::kBool || (typing != masking && std::ranges::any_of(call.tensors, is_truth))) return std::nullopt;
  return typing == comparing ? at::kBool : common;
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

Capture formula(Formula first, Typing typing = arithmetic, Formula second = nullptr) {
  return [=](const CapturedCall& call) { return extend(call, typing, {first, second}); };
}

using A = const Operands&;

template <Op O>
Term unary(A a) {
  return apply(O, {a[0]});
}

template <Op O>
Term binary(A a) {
  return apply(O, {a[0], a[1]});
}

template <Act Kind>
Term activation(A a) {
  return activate(Kind, a[0]);
}

template <Act Kind>
Term activation_backward(A a) {
  return derivative(Kind, a[0], a[1]);
}

// a[first] + sign * a[2] * a[second]
Term scaled_sum(A a, size_t first, size_t second, double sign) {
  if (a.argument(2).isBool()) return {};
  if (a.number(2) != 1) return apply(Op::multiply_add, {a[second], sign * a[2].expression->value, a[first]});
  return sign > 0 ? a[first] + a[second] : a[first] - a[second];
}

// The exponents for which stock does not call pow.
Term power(A a) {
  const double exponent = a.argument(1).isScalar() ? a.number(1) : kNoBound;
  const double size = std::abs(exponent);
  if (size != 0.5 && size != 1 && size != 2 && exponent != 3) return {};
  const Term x = a[0];
  const Term square = x * x;
  square.expression->dtype = a.dtype;  // stock rounds each product
  const Term value = size == 0.5 ? apply(Op::sqrt, {x}) : size == 1 ? x : size == 2 ? square : square * x;
  return exponent < 0 ? 1.0 / value : value;
}

// A bound that is NaN gives NaN, and one that is missing has no effect.
Term clamp(A a, size_t low, size_t high) {
  if (!a.has(low) && !a.has(high)) return {};
  // Of two zeros the second wins. Stock lets that be the bound if it is a tensor.
  const auto bounded = [&](Op op, const Term& x, size_t bound) {
    if (!a.has(bound)) return x;
    return a.argument(bound).isTensor() ? apply(op, {x, a[bound]}) : apply(op, {a[bound], x});
  };
  return bounded(Op::minimum, bounded(Op::maximum, a[0], low), high);
}

Term hardtanh(A a) { return a.number(1) < a.number(2) ? activate(Act::clamp, a[0], a[1], a[2]) : Term(); }

// The arguments from `first` on are alpha, the scale and the input's scale.
Term elu(A a, size_t first, const std::function<Term(const Term&)>& with_limit) {
  if (a.number(first + 2) != 1 || !(a.number(first) > 0) || !(a.number(first + 1) > 0)) return {};
  const Term value = with_limit(-a.number(first));
  return a.number(first + 1) == 1 ? value : value * a.parameter(first + 1);
}

Term elu_backward(A a) {
  if (!a.argument(4).toBool())
    return elu(a, 1, [&](const Term& limit) { return derivative(Act::elu, a[0], a[5], limit); });
  return elu(a, 1, [&](const Term& limit) {
    return select(greater(a[5], 0.0), a[0], a[0] * (a[5] / a.parameter(2) - limit));
  });
}

std::optional<Act> gelu_kind(const c10::IValue& approximation) {
  const auto name = approximation.toStringView();
  return name == "none" ? std::optional(Act::gelu) : name == "tanh" ? std::optional(Act::gelu_tanh) : std::nullopt;
}

Term softplus(A a) {
  const Term beta = a.parameter(1), scaled = a[0] * beta;
  return select(greater(scaled, a.parameter(2)), a[0], apply(Op::log1p, {apply(Op::exp, {scaled})}) / beta);
}

Term softplus_backward(A a) {
  const Term scaled = a[1] * a.parameter(2), exponential = apply(Op::exp, {scaled});
  return select(greater(scaled, a.parameter(3)), a[0], a[0] * exponential / (exponential + 1.0));
}

Term where(A a) {
  const bool has_condition = a.argument(0).toTensor().scalar_type() == at::kBool;
  return has_condition ? select(a[0], a[1], a[2]) : Term();
}

Results convert(const CapturedCall& call) {
  const auto dtype = call.a[1].toOptional<at::ScalarType>();
  const bool keeps_order =
      call.a[6].toOptional<at::MemoryFormat>().value_or(at::MemoryFormat::Preserve) == at::MemoryFormat::Preserve;
  if (!keeps_order || (dtype != at::kFloat && dtype != at::kBFloat16) || !has_plain_options(call, 1, *dtype) ||
      dtype == call.tensors[0].scalar_type())
    return {};
  return extend(call, converting, {unary<Op::copy>});
}

const RegisterCaptures pointwise_captures{
    {"_to_copy", convert},
    {"add", formula([](A a) { return scaled_sum(a, 0, 1, 1); })},
    {"sub", formula([](A a) { return scaled_sum(a, 0, 1, -1); })},
    {"rsub", formula([](A a) { return scaled_sum(a, 1, 0, -1); })},
    {"mul", formula([](A a) { return a[0] * a.parameter(1); }, masking)},
    {"div", formula([](A a) { return a.has(2) ? Term() : a[0] / a.parameter(1); })},
    {"addcmul", formula([](A a) { return apply(Op::multiply_add, {a.parameter(3) * a[1], a[2], a[0]}); })},
    {"addcdiv", formula([](A a) { return a[0] + a.parameter(3) * a[1] / a[2]; })},
    {"neg", formula([](A a) { return a[0] * -1.0; })},
    {"reciprocal", formula([](A a) { return 1.0 / a[0]; })},
    {"rsqrt", formula([](A a) { return 1.0 / apply(Op::sqrt, {a[0]}); })},
    {"pow", formula(power)},
    {"sign", formula([](A a) { return greater(a[0], 0.0) - greater(0.0, a[0]); })},
    {"abs", formula(unary<Op::abs>)},
    {"sqrt", formula(unary<Op::sqrt>)},
    {"exp", formula(unary<Op::exp>)},
    {"expm1", formula(unary<Op::expm1>)},
    {"log", formula(unary<Op::log>)},
    {"log1p", formula(unary<Op::log1p>)},
    {"sin", formula(unary<Op::sin>)},
    {"cos", formula(unary<Op::cos>)},
    {"erf", formula(unary<Op::erf>)},
    {"tanh", formula(unary<Op::tanh>)},
    {"tanh_backward", formula(binary<Op::tanh_backward>)},
    {"sigmoid", formula(unary<Op::sigmoid>)},
    {"sigmoid_backward", formula(binary<Op::sigmoid_backward>)},

    {"maximum", formula(binary<Op::maximum>)},
    {"minimum", formula(binary<Op::minimum>)},
    {"clamp", formula([](A a) { return clamp(a, 1, 2); })},
    {"clamp_min", formula([](A a) { return clamp(a, 1, 2); })},
    {"clamp_max", formula([](A a) { return clamp(a, 2, 1); })},
    {"gt", formula([](A a) { return greater(a[0], a[1]); }, comparing)},
    {"lt", formula([](A a) { return greater(a[1], a[0]); }, comparing)},
    {"ge", formula([](A a) { return at_least(a[0], a[1]); }, comparing)},
    {"le", formula([](A a) { return at_least(a[1], a[0]); }, comparing)},
    {"eq", formula([](A a) { return apply(Op::equal, {a[0], a[1]}); }, comparing)},
    {"ne", formula([](A a) { return 1.0 - apply(Op::equal, {a[0], a[1]}); }, comparing)},
    {"and",
     formula([](A a) { return a.argument(0).isTensor() && a.argument(1).isTensor() ? a[0] * a[1] : Term(); }, logical)},
    {"or",
     formula([](A a) { return a.argument(0).isTensor() && a.argument(1).isTensor() ? binary<Op::maximum>(a) : Term(); },
             logical)},
    {"not", formula([](A a) { return 1.0 - a[0]; }, logical)},
    {"where", formula(where, masking)},

    {"relu", formula([](A a) { return activate(Act::clamp, a[0], 0.0, kNoBound); })},
    {"threshold_backward", formula([](A a) { return derivative(Act::clamp, a[0], a[1], a.parameter(2), kNoBound); })},
    {"hardtanh", formula(hardtanh)},
    {"hardtanh_backward",
     formula([](A a) { return derivative(Act::clamp, a[0], a[1], a.parameter(2), a.parameter(3)); })},
    {"leaky_relu", formula([](A a) { return activate(Act::leaky, a[0], a.parameter(1)); })},
    // Stock refuses to differentiate an in-place call with a negative slope.
    {"leaky_relu_backward", formula([](A a) {
       return a.argument(3).toBool() && a.number(2) < 0 ? Term() : derivative(Act::leaky, a[0], a[1], a.parameter(2));
     })},
    {"_prelu_kernel", formula([](A a) { return activate(Act::leaky, a[0], a[1]); })},
    {"_prelu_kernel_backward", formula([](A a) { return derivative(Act::leaky, a[0], a[1], a[2]); }, arithmetic,
                                       [](A a) { return select(greater(a[1], 0.0), 0.0, a[1] * a[0]); })},
    {"silu", formula(activation<Act::silu>)},
    {"silu_backward", formula(activation_backward<Act::silu>)},
    {"hardswish", formula(activation<Act::hardswish>)},
    {"hardswish_backward", formula(activation_backward<Act::hardswish>)},
    {"mish", formula(activation<Act::mish>)},
    {"mish_backward", formula(activation_backward<Act::mish>)},
    {"elu", formula([](A a) { return elu(a, 1, [&](const Term& limit) { return activate(Act::elu, a[0], limit); }); })},
    {"elu_backward", formula(elu_backward)},
    {"gelu", formula([](A a) {
       const auto kind = gelu_kind(a.argument(1));
       return kind ? activate(*kind, a[0]) : Term();
     })},
    {"gelu_backward", formula([](A a) {
       const auto kind = gelu_kind(a.argument(2));
       return kind ? derivative(*kind, a[0], a[1]) : Term();
     })},
    {"hardsigmoid", formula([](A a) { return activate(Act::clamp, a[0] + 3.0, 0.0, 6.0) / 6.0; })},
    {"hardsigmoid_backward",
     formula([](A a) { return select(greater(3.0, apply(Op::abs, {a[1]})), a[0] * (1.0 / 6), 0.0); })},
    {"softplus", formula(softplus)},
    {"softplus_backward", formula(softplus_backward)},
};

}  // namespace
}  // namespace mkldnn_ext
