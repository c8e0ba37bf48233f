// Losses that compare two tensors element by element. Each is a formula, which is summed as it is read or else stays
// lazy. torch differentiates binary_cross_entropy_with_logits with pointwise operators, so that one has no backward
// formula.
#include <ATen/core/Reduction.h>
#include <ATen/ops/scalar_tensor.h>

#include "ops/formula.h"

namespace mkldnn_ext::formulas {
namespace {

double total_of(const Term& term) {
  const std::vector<double> sums = channel_sums(term.expression, *term.grid, /*per_sample=*/false);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

// Whether the input, which is argument `first`, and the target after it are f32, and give the result its sizes.
bool is_plain_loss(A a, size_t first) {
  const auto has_all_sizes = [&](size_t i) { return a.argument(i).toTensor().sizes() == a.grid().sizes; };
  return a.dtype == at::kFloat && has_all_sizes(first) && has_all_sizes(first + 1);
}

// `reduction` is the number of that argument.
template <Formula Loss, size_t Reduction>
Results loss(const CapturedCall& call) {
  const int64_t reduction = call.a[Reduction].toInt();
  constexpr Formula kChecked = [](A a) { return is_plain_loss(a, 0) ? Loss(a) : Term(); };
  if (reduction == at::Reduction::None) return extend(call, arithmetic, {kChecked});
  Operands operands(call);
  const Term term = operands.gather() ? kChecked(operands) : Term();
  if (!term.expression || (reduction != at::Reduction::Mean && reduction != at::Reduction::Sum)) return {};
  const BelowAutogradGuard below_autograd;
  const double divisor = reduction == at::Reduction::Mean ? operands.grid().numel() : 1;
  return {at::scalar_tensor(total_of(term) / divisor, at::kDouble).to(at::kFloat)};
}

// The arguments begin with the gradient, the input and the target.
template <Formula Derivative, size_t Reduction>
Term loss_backward(A a) {
  const Term derivative = is_plain_loss(a, 1) ? Derivative(a) : Term();
  if (!derivative.expression) return {};
  const bool is_mean = a.argument(Reduction).toInt() == at::Reduction::Mean;
  return is_mean ? derivative * (1.0 / a.grid().numel()) * a[0] : derivative * a[0];
}

Term weighted(const Term& term, A a, size_t weight) { return a.has(weight) ? term * a[weight] : term; }

Term squared_error(A a) {
  const Term error = a[0] - a[1];
  return error * error;
}

// Half the square of the error up to the size in argument 3, and beyond that a straight line.
Term huber(A a) {
  if (!(a.number(3) > 0)) return {};
  const Term size = apply(Op::abs, {a[0] - a[1]});
  return select(greater(a[3], size), 0.5 * size * size, a[3] * (size - 0.5 * a.number(3)));
}

Term huber_derivative(A a) {
  return a.number(4) > 0 ? activate(Act::clamp, a[1] - a[2], -a.number(4), a.number(4)) : Term();
}

Term smooth_l1(A a) {
  if (!(a.number(3) > 0)) return {};
  const Term size = apply(Op::abs, {a[0] - a[1]});
  return select(greater(a[3], size), 0.5 * size * size / a[3], size - 0.5 * a.number(3));
}

Term smooth_l1_derivative(A a) { return a.number(4) > 0 ? huber_derivative(a) / a[4] : Term(); }

// Stock raises unless all values are probabilities. It bounds each logarithm, and the denominator of the derivative.
Term binary_cross_entropy(A a) {
  const auto is_probability = [](const Term& x) { return at_least(x, 0.0) * at_least(1.0, x); };
  if (total_of(1.0 - is_probability(a[0]) * is_probability(a[1])) != 0) return {};
  constexpr double kLeastLogarithm = -100;
  const Term of_yes = maximum(apply(Op::log, {a[0]}), kLeastLogarithm);
  const Term of_no = maximum(apply(Op::log1p, {a[0] * -1.0}), kLeastLogarithm);
  return weighted((a[1] - 1.0) * of_no - a[1] * of_yes, a, 2);
}

Term binary_cross_entropy_derivative(A a) {
  constexpr double kLeastDenominator = 1e-12;
  return weighted((a[1] - a[2]) / maximum((1.0 - a[1]) * a[1], kLeastDenominator), a, 3);
}

// Argument 3 is the weight of the positive examples.
Term binary_cross_entropy_with_logits(A a) {
  const Term of_yes = a.has(3) ? log_sigmoid(a[0]) * ((a[3] - 1.0) * a[1] + 1.0) : log_sigmoid(a[0]);
  return weighted((1.0 - a[1]) * a[0] - of_yes, a, 2);
}

Term squared_error_derivative(A a) { return (a[1] - a[2]) * 2.0; }

const RegisterCaptures loss_captures{
    {"mse_loss", loss<squared_error, 2>},
    {"mse_loss_backward", formula(loss_backward<squared_error_derivative, 3>)},
    {"huber_loss", loss<huber, 2>},
    {"huber_loss_backward", formula(loss_backward<huber_derivative, 3>)},
    {"smooth_l1_loss", loss<smooth_l1, 2>},
    {"smooth_l1_loss_backward", formula(loss_backward<smooth_l1_derivative, 3>)},
    {"binary_cross_entropy", loss<binary_cross_entropy, 3>},
    {"binary_cross_entropy_backward", formula(loss_backward<binary_cross_entropy_derivative, 4>)},
    {"binary_cross_entropy_with_logits", loss<binary_cross_entropy_with_logits, 4>},
};

}  // namespace
}  // namespace mkldnn_ext::formulas
