// Pointwise operators, as the steps that they add to an expression.
#include "ops/formula.h"

namespace mkldnn_ext::formulas {
namespace {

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

// Without vector instructions, stock rounds to bf16 inside some operators too.
bool rounds_inside(A a) { return a.dtype == at::kBFloat16 && std::string_view(kernels::table().name) == "portable"; }

Term rounded_to(at::ScalarType dtype, Term step) {
  step.expression->dtype = dtype;
  return step;
}

Term inverse_root(A a) { return 1.0 / rounded_to(rounds_inside(a) ? a.dtype : at::kFloat, apply(Op::sqrt, {a[0]})); }

// a[first] + sign * a[2] * a[second]
Term scaled_sum(A a, size_t first, size_t second, double sign) {
  if (a.argument(2).isBool()) return {};
  if (a.number(2) == 1) return sign > 0 ? a[first] + a[second] : a[first] - a[second];
  const double factor = sign * a[2].expression->value;
  if (rounds_inside(a)) return rounded_to(a.dtype, a[second] * factor) + a[first];
  return apply(Op::multiply_add, {a[second], factor, a[first]});
}

// The exponents for which stock does not call pow.
Term power(A a) {
  const double exponent = a.argument(1).isScalar() ? a.number(1) : kNoBound;
  const double size = std::abs(exponent);
  if (size != 0.5 && size != 1 && size != 2 && exponent != 3) return {};
  if (exponent == -0.5) return inverse_root(a);
  const Term x = a[0], square = rounded_to(a.dtype, x * x);  // stock rounds each product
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

// Stock refuses a mask of numbers, and a value that is a tensor with dimensions. It does not promote.
Term masked_fill(A a) {
  const bool is_usual = a.argument(1).toTensor().scalar_type() == at::kBool && a.argument(2).isScalar() &&
                        a.argument(0).toTensor().scalar_type() == a.dtype;
  return is_usual ? select(a[1], a[2], a[0]) : Term();
}

// The third argument is e^-|x|, which the forward pass has saved.
Term log_sigmoid_backward(A a) {
  const Term share = a[2] / (a[2] + 1.0);
  return select(greater(0.0, a[1]), 1.0 - share, share) * a[0];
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
    {"rsqrt", formula(inverse_root)},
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
    {"masked_fill", formula(masked_fill, masking)},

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
    {"log_sigmoid_forward",
     formula([](A a) { return log_sigmoid(a[0]); }, arithmetic, [](A a) { return decay(a[0]); })},
    {"log_sigmoid_backward", formula(log_sigmoid_backward)},
    {"softplus", formula(softplus)},
    {"softplus_backward", formula(softplus_backward)},
};

}  // namespace
}  // namespace mkldnn_ext::formulas
