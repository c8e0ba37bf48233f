// Pointwise operators, as the steps that they add to an expression. args[i] is argument i of the operator's schema.
// Each formula does stock's operations in stock's order, so that it rounds as stock does.
#include "ops/formula.h"

namespace mkldnn_ext::formulas {
namespace {

template <Op O>
Term unary(Args args) {
  return apply(O, {args[0]});
}

template <Op O>
Term binary(Args args) {
  return apply(O, {args[0], args[1]});
}

template <Act Kind>
Term activation(Args args) {
  return activate(Kind, args[0]);
}

template <Act Kind>
Term activation_backward(Args args) {
  return derivative(Kind, args[0], args[1]);
}

// Whether stock rounds intermediate results to bf16, as its kernels without vector instructions do in some operators.
bool rounds_inside(Args args) {
  return args.dtype == at::kBFloat16 && std::string_view(kernels::table().name) == "portable";
}

Term rounded_to(at::ScalarType dtype, Term step) {
  step.expression->dtype = dtype;
  return step;
}

Term inverse_root(Args args) {
  return 1.0 / rounded_to(rounds_inside(args) ? args.dtype : at::kFloat, apply(Op::sqrt, {args[0]}));
}

// args[first] + sign * alpha * args[second], where alpha is argument 2.
Term scaled_sum(Args args, size_t first, size_t second, double sign) {
  if (args.argument(2).isBool()) return {};
  if (args.number(2) == 1) return sign > 0 ? args[first] + args[second] : args[first] - args[second];
  const double factor = sign * args[2].expression->value;
  if (rounds_inside(args)) return rounded_to(args.dtype, args[second] * factor) + args[first];
  return apply(Op::multiply_add, {args[second], factor, args[first]});
}

// Covers the exponents for which stock does not call pow, and declines the others.
Term power(Args args) {
  const double exponent = args.argument(1).isScalar() ? args.number(1) : kNoBound;
  const double magnitude = std::abs(exponent);
  if (magnitude != 0.5 && magnitude != 1 && magnitude != 2 && exponent != 3) return {};
  if (exponent == -0.5) return inverse_root(args);
  const Term x = args[0];
  const Term square = rounded_to(args.dtype, x * x);  // stock rounds each product
  const Term value = magnitude == 0.5 ? apply(Op::sqrt, {x})
                     : magnitude == 1 ? x
                     : magnitude == 2 ? square
                                      : square * x;
  return exponent < 0 ? 1.0 / value : value;
}

// `low` and `high` number the bounds' arguments. A bound that is NaN gives NaN, and one that is missing has no effect.
Term clamp(Args args, size_t low, size_t high) {
  if (!args.has(low) && !args.has(high)) return {};
  // Between 0 and -0, the second operand of a maximum or minimum wins. In stock that is the bound if the bound is a
  // tensor, and otherwise x.
  const auto bounded = [&](Op op, const Term& x, size_t bound) {
    if (!args.has(bound)) return x;
    return args.argument(bound).isTensor() ? apply(op, {x, args[bound]}) : apply(op, {args[bound], x});
  };
  return bounded(Op::minimum, bounded(Op::maximum, args[0], low), high);
}

Term hardtanh(Args args) {
  return args.number(1) < args.number(2) ? activate(Act::clamp, args[0], args[1], args[2]) : Term();
}

// The arguments from `first` on are alpha, the scale and the input's scale. Returns scale * with_asymptote(-alpha).
Term elu(Args args, size_t first, const std::function<Term(const Term&)>& with_asymptote) {
  if (args.number(first + 2) != 1 || !(args.number(first) > 0) || !(args.number(first + 1) > 0)) return {};
  const Term value = with_asymptote(-args.number(first));
  return args.number(first + 1) == 1 ? value : value * args.parameter(first + 1);
}

// Arguments: the gradient, alpha, the scale, the input's scale, is_result, and the forward pass's input or result.
Term elu_backward(Args args) {
  if (!args.argument(4).toBool())
    return elu(args, 1, [&](const Term& asymptote) { return derivative(Act::elu, args[0], args[5], asymptote); });
  return elu(args, 1, [&](const Term& asymptote) {
    return select(greater(args[5], 0.0), args[0], args[0] * (args[5] / args.parameter(2) - asymptote));
  });
}

std::optional<Act> gelu_kind(const c10::IValue& approximation) {
  const auto name = approximation.toStringView();
  return name == "none" ? std::optional(Act::gelu) : name == "tanh" ? std::optional(Act::gelu_tanh) : std::nullopt;
}

// Arguments: x, beta and the threshold. The backward operator takes the gradient first.
Term softplus(Args args) {
  const Term beta = args.parameter(1);
  const Term scaled = args[0] * beta;
  return select(greater(scaled, args.parameter(2)), args[0], apply(Op::log1p, {apply(Op::exp, {scaled})}) / beta);
}

Term softplus_backward(Args args) {
  const Term scaled = args[1] * args.parameter(2);
  const Term exponential = apply(Op::exp, {scaled});
  return select(greater(scaled, args.parameter(3)), args[0], args[0] * exponential / (exponential + 1.0));
}

Term where(Args args) {
  const bool has_condition = args.argument(0).toTensor().scalar_type() == at::kBool;
  return has_condition ? select(args[0], args[1], args[2]) : Term();
}

// Stock refuses a mask of numbers, and a value that is a tensor with dimensions. It does not promote.
Term masked_fill(Args args) {
  const bool is_usual = args.argument(1).toTensor().scalar_type() == at::kBool && args.argument(2).isScalar() &&
                        args.argument(0).toTensor().scalar_type() == args.dtype;
  return is_usual ? select(args[1], args[2], args[0]) : Term();
}

// The third argument is e^-|x|, which the forward pass has saved.
Term log_sigmoid_backward(Args args) {
  const Term fraction = args[2] / (args[2] + 1.0);
  return select(greater(0.0, args[1]), 1.0 - fraction, fraction) * args[0];
}

// The bitwise operators also take a number, which is left to stock.
template <Op O>
Term logical_binary(Args args) {
  return args.argument(0).isTensor() && args.argument(1).isTensor() ? binary<O>(args) : Term();
}

// Arguments: x, the dtype, the layout, the device, pin_memory, non_blocking and the memory format.
Results convert_dtype(const CapturedCall& call) {
  const auto dtype = call.arguments[1].toOptional<at::ScalarType>();
  const bool keeps_order = call.arguments[6].toOptional<at::MemoryFormat>().value_or(at::MemoryFormat::Preserve) ==
                           at::MemoryFormat::Preserve;
  if (!keeps_order || (dtype != at::kFloat && dtype != at::kBFloat16) || !has_plain_options(call, 1, *dtype) ||
      dtype == call.tensors[0].scalar_type())
    return {};
  return extend(call, converting, {unary<Op::copy>});
}

const RegisterCaptures pointwise_captures{
    {"_to_copy", convert_dtype},
    {"add", formula([](Args args) { return scaled_sum(args, 0, 1, 1); })},
    {"sub", formula([](Args args) { return scaled_sum(args, 0, 1, -1); })},
    {"rsub", formula([](Args args) { return scaled_sum(args, 1, 0, -1); })},
    {"mul", formula([](Args args) { return args[0] * args.parameter(1); }, masking)},
    {"div", formula([](Args args) { return args.has(2) ? Term() : args[0] / args.parameter(1); })},
    {"addcmul",
     formula([](Args args) { return apply(Op::multiply_add, {args.parameter(3) * args[1], args[2], args[0]}); })},
    {"addcdiv", formula([](Args args) { return args[0] + args.parameter(3) * args[1] / args[2]; })},
    {"neg", formula([](Args args) { return args[0] * -1.0; })},
    {"reciprocal", formula([](Args args) { return 1.0 / args[0]; })},
    {"rsqrt", formula(inverse_root)},
    {"pow", formula(power)},
    {"sign", formula([](Args args) { return greater(args[0], 0.0) - greater(0.0, args[0]); })},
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
    {"clamp", formula([](Args args) { return clamp(args, 1, 2); })},
    {"clamp_min", formula([](Args args) { return clamp(args, 1, 2); })},
    {"clamp_max", formula([](Args args) { return clamp(args, 2, 1); })},
    {"gt", formula([](Args args) { return greater(args[0], args[1]); }, comparing)},
    {"lt", formula([](Args args) { return greater(args[1], args[0]); }, comparing)},
    {"ge", formula([](Args args) { return at_least(args[0], args[1]); }, comparing)},
    {"le", formula([](Args args) { return at_least(args[1], args[0]); }, comparing)},
    {"eq", formula([](Args args) { return apply(Op::equal, {args[0], args[1]}); }, comparing)},
    {"ne", formula([](Args args) { return 1.0 - apply(Op::equal, {args[0], args[1]}); }, comparing)},
    {"and", formula(logical_binary<Op::multiply>, logical)},
    {"or", formula(logical_binary<Op::maximum>, logical)},
    {"not", formula([](Args args) { return 1.0 - args[0]; }, logical)},
    {"where", formula(where, masking)},
    {"masked_fill", formula(masked_fill, masking)},

    {"relu", formula([](Args args) { return activate(Act::clamp, args[0], 0.0, kNoBound); })},
    {"threshold_backward",
     formula([](Args args) { return derivative(Act::clamp, args[0], args[1], args.parameter(2), kNoBound); })},
    {"hardtanh", formula(hardtanh)},
    {"hardtanh_backward",
     formula([](Args args) { return derivative(Act::clamp, args[0], args[1], args.parameter(2), args.parameter(3)); })},
    {"leaky_relu", formula([](Args args) { return activate(Act::leaky, args[0], args.parameter(1)); })},
    // Stock refuses to differentiate an in-place call with a negative slope.
    {"leaky_relu_backward", formula([](Args args) {
       return args.argument(3).toBool() && args.number(2) < 0
                  ? Term()
                  : derivative(Act::leaky, args[0], args[1], args.parameter(2));
     })},
    {"_prelu_kernel", formula([](Args args) { return activate(Act::leaky, args[0], args[1]); })},
    {"_prelu_kernel_backward",
     formula([](Args args) { return derivative(Act::leaky, args[0], args[1], args[2]); }, arithmetic,
             [](Args args) { return select(greater(args[1], 0.0), 0.0, args[1] * args[0]); })},
    {"silu", formula(activation<Act::silu>)},
    {"silu_backward", formula(activation_backward<Act::silu>)},
    {"hardswish", formula(activation<Act::hardswish>)},
    {"hardswish_backward", formula(activation_backward<Act::hardswish>)},
    {"mish", formula(activation<Act::mish>)},
    {"mish_backward", formula(activation_backward<Act::mish>)},
    {"elu", formula([](Args args) {
       return elu(args, 1, [&](const Term& asymptote) { return activate(Act::elu, args[0], asymptote); });
     })},
    {"elu_backward", formula(elu_backward)},
    {"gelu", formula([](Args args) {
       const auto kind = gelu_kind(args.argument(1));
       return kind ? activate(*kind, args[0]) : Term();
     })},
    {"gelu_backward", formula([](Args args) {
       const auto kind = gelu_kind(args.argument(2));
       return kind ? derivative(*kind, args[0], args[1]) : Term();
     })},
    {"hardsigmoid", formula([](Args args) { return activate(Act::clamp, args[0] + 3.0, 0.0, 6.0) / 6.0; })},
    {"hardsigmoid_backward",
     formula([](Args args) { return select(greater(3.0, apply(Op::abs, {args[1]})), args[0] * (1.0 / 6), 0.0); })},
    {"log_sigmoid_forward", formula([](Args args) { return log_sigmoid(args[0]); }, arithmetic,
                                    [](Args args) { return exp_of_negative_magnitude(args[0]); })},
    {"log_sigmoid_backward", formula(log_sigmoid_backward)},
    {"softplus", formula(softplus)},
    {"softplus_backward", formula(softplus_backward)},
};

}  // namespace
}  // namespace mkldnn_ext::formulas
