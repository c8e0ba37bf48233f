// Losses that compare two tensors element by element. Each is a formula, which is summed as it is read, or else stays
// lazy. torch differentiates binary_cross_entropy_with_logits with pointwise operators, so that one has no backward
// formula.
//
// A formula reads all operands in one order of memory, so it would begin by copying a contiguous target. For a reduced
// regression loss, that copy costs more than the loss, and a kernel reads the two orders at once.
#include <ATen/core/Reduction.h>

#include "ops/formula.h"
#include "ops/node.h"

namespace mkldnn_ext::formulas {
namespace {

double total_of(const Term& term) {
  const std::vector<double> sums = channel_sums(term.expression, *term.grid, /*per_sample=*/false);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

bool is_sum_or_mean(int64_t reduction) { return reduction == at::Reduction::Sum || reduction == at::Reduction::Mean; }

Tensor reduced_loss(double total, int64_t reduction, int64_t count) {
  Tensor result = pooled({}, at::kFloat);
  *result.mutable_data_ptr<float>() = reduction == at::Reduction::Mean ? total / count : total;
  return result;
}

// Whether the input, which is argument `input`, and the target after it are f32, and neither is broadcast.
bool is_plain_loss(Args args, size_t input) {
  const auto has_all_sizes = [&](size_t i) { return args.argument(i).toTensor().sizes() == args.grid().sizes; };
  return args.dtype == at::kFloat && has_all_sizes(input) && has_all_sizes(input + 1);
}

// The arguments of a loss begin with the input and the target.
template <Formula Loss, size_t ReductionArgument>
Results loss(const CapturedCall& call) {
  const int64_t reduction = call.arguments[ReductionArgument].toInt();
  constexpr Formula kCheckedLoss = [](Args args) { return is_plain_loss(args, 0) ? Loss(args) : Term(); };
  if (reduction == at::Reduction::None) return extend(call, arithmetic, {kCheckedLoss});
  Operands operands(call);
  if (!is_sum_or_mean(reduction) || !operands.gather()) return {};
  const Term term = kCheckedLoss(operands);
  if (!term.expression) return {};
  return {reduced_loss(total_of(term), reduction, operands.grid().numel())};
}

// The arguments of its backward operator begin with the gradient, the input and the target.
template <Formula Derivative, size_t ReductionArgument>
Term loss_backward(Args args) {
  const Term derivative = is_plain_loss(args, 1) ? Derivative(args) : Term();
  if (!derivative.expression) return {};
  const bool is_mean = args.argument(ReductionArgument).toInt() == at::Reduction::Mean;
  return is_mean ? derivative * (1.0 / args.grid().numel()) * args[0] : derivative * args[0];
}

// The regression losses. Arguments: the input, the target, the reduction, and for all but the squared error the
// threshold at which the loss turns from a parabola into a straight line. The backward operators take the gradient
// first.
enum class Regression { squared_error, huber, smooth_l1 };

template <Regression Kind>
Term regression_formula(Args args) {
  const Term error = args[0] - args[1];
  if (Kind == Regression::squared_error) return error * error;
  if (!(args.number(3) > 0)) return {};
  const Term threshold = args[3];
  const Term magnitude = apply(Op::abs, {error});
  const Term parabola = 0.5 * magnitude * magnitude;
  const Term line = magnitude - 0.5 * args.number(3);
  const Term is_small = greater(threshold, magnitude);
  return Kind == Regression::huber ? select(is_small, parabola, threshold * line)
                                   : select(is_small, parabola / threshold, line);
}

template <Regression Kind>
Term regression_derivative(Args args) {
  const Term error = args[1] - args[2];
  if (Kind == Regression::squared_error) return error * 2.0;
  const double threshold = args.number(4);
  if (!(threshold > 0)) return {};
  const Term clamped = activate(Act::clamp, error, -threshold, threshold);
  return Kind == Regression::huber ? clamped : clamped / args[4];
}

// The kernel's arguments but for x, if the call is one for the kernel. `arguments` begin with the input.
std::optional<kernels::RegressionLoss> kernel_arguments(Regression kind, Arguments arguments) {
  const Tensor& x = arguments[0].toTensor();
  const Tensor& target = arguments[1].toTensor();
  if (!is_sum_or_mean(arguments[2].toInt()) || x.scalar_type() != at::kFloat || target.scalar_type() != at::kFloat ||
      target.sizes() != x.sizes() || is_lazy(target) || !target.is_contiguous() || !is_reordered_image(x)) {
    return std::nullopt;
  }
  // The kernel transposes whole vectors of one sample's pixels.
  constexpr int64_t kFewestPixels = 16;
  if (x.numel() < kFewestPixels * x.size(0) * x.size(1)) return std::nullopt;
  const float* const target_values = values_of(target).const_data_ptr<float>();
  if (kind == Regression::squared_error)
    return kernels::RegressionLoss{{}, target_values, std::numeric_limits<float>::infinity(), 1, 1};
  const float threshold = arguments[3].toDouble();
  if (!std::isnormal(threshold) || threshold < 0) return std::nullopt;  // the kernel multiplies by its inverse
  return kind == Regression::huber ? kernels::RegressionLoss{{}, target_values, threshold, 0.5f, threshold}
                                   : kernels::RegressionLoss{{}, target_values, threshold, 0.5f / threshold, 1};
}

template <Regression Kind>
Results regression_loss(const CapturedCall& call) {
  auto raw = kernel_arguments(Kind, call.arguments);
  if (!raw) return loss<regression_formula<Kind>, 2>(call);
  const Tensor& x = call.arguments[0].toTensor();
  const Reader reader(readable(expression_of(x)));
  raw->x = reader.input();
  return {reduced_loss(kernels::table().regression_loss(*raw), call.arguments[2].toInt(), x.numel())};
}

template <Regression Kind>
Results regression_loss_backward(const CapturedCall& call) {
  const Tensor& grad = call.arguments[0].toTensor();
  const bool has_one_gradient = grad.dim() == 0 && grad.scalar_type() == at::kFloat;
  auto raw = has_one_gradient ? kernel_arguments(Kind, call.arguments.slice(1)) : std::nullopt;
  if (!raw) return extend(call, arithmetic, {loss_backward<regression_derivative<Kind>, 3>});
  const Tensor& x = call.arguments[1].toTensor();
  const Reader reader(readable(expression_of(x)));
  raw->x = reader.input();
  const float scale = call.arguments[3].toInt() == at::Reduction::Mean ? 1.0 / x.numel() : 1;
  Tensor grad_x = pooled_channels_last(x.sizes(), at::kFloat);
  kernels::table().regression_loss_backward(*raw, scale, *values_of(grad).const_data_ptr<float>(), image_of(grad_x));
  return {lazy(std::move(grad_x), contiguous_strides(x.sizes()))};
}

// Multiplies by the optional argument number `weight`.
Term weighted(const Term& term, Args args, size_t weight) { return args.has(weight) ? term * args[weight] : term; }

// Arguments: the input, the target, the weight and the reduction.
Term binary_cross_entropy(Args args) {
  const Term x = args[0], target = args[1];
  // Stock raises an error unless all values are probabilities.
  const auto is_probability = [](const Term& value) { return at_least(value, 0.0) * at_least(1.0, value); };
  if (total_of(1.0 - is_probability(x) * is_probability(target)) != 0) return {};
  constexpr double kLeastLogarithm = -100;  // torch's bound, which nn.BCELoss documents
  const Term log_positive = maximum(apply(Op::log, {x}), kLeastLogarithm);
  const Term log_negative = maximum(apply(Op::log1p, {x * -1.0}), kLeastLogarithm);
  return weighted((target - 1.0) * log_negative - target * log_positive, args, 2);
}

Term binary_cross_entropy_derivative(Args args) {
  constexpr double kLeastDenominator = 1e-12;  // torch's bound
  const Term x = args[1], target = args[2];
  return weighted((x - target) / maximum((1.0 - x) * x, kLeastDenominator), args, 3);
}

// Arguments: the input, the target, the weight, the weight of the positive examples and the reduction.
Term binary_cross_entropy_with_logits(Args args) {
  const Term x = args[0], target = args[1];
  const Term log_positive = args.has(3) ? log_sigmoid(x) * ((args[3] - 1.0) * target + 1.0) : log_sigmoid(x);
  return weighted((1.0 - target) * x - log_positive, args, 2);
}

const RegisterCaptures loss_captures{
    {"mse_loss", regression_loss<Regression::squared_error>},
    {"mse_loss_backward", regression_loss_backward<Regression::squared_error>},
    {"huber_loss", regression_loss<Regression::huber>},
    {"huber_loss_backward", regression_loss_backward<Regression::huber>},
    {"smooth_l1_loss", regression_loss<Regression::smooth_l1>},
    {"smooth_l1_loss_backward", regression_loss_backward<Regression::smooth_l1>},
    {"binary_cross_entropy", loss<binary_cross_entropy, 3>},
    {"binary_cross_entropy_backward", formula(loss_backward<binary_cross_entropy_derivative, 4>)},
    {"binary_cross_entropy_with_logits", loss<binary_cross_entropy_with_logits, 4>},
};

}  // namespace
}  // namespace mkldnn_ext::formulas
