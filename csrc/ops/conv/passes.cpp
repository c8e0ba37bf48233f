#include "ops/conv/passes.h"

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "diagnostics/report.h"
#include "diagnostics/verify.h"
#include "lazy/storage.h"
#include "ops/conv/dense_epilogue.h"
#include "ops/conv/kernel_call.h"

namespace mkldnn_ext {
namespace {

using kernels::Pass;

constexpr const char* kPassNames[] = {"forward", "input gradient", "weight gradient"};

Shapes shapes_read(const ConvolutionOperands& operands, Pass pass) {
  const Expression &image = (pass == Pass::input_gradient ? operands.y : operands.x).expression,
                   &y = operands.y.expression;
  if (pass == Pass::weight_gradient) return {image->sizes(), image->dtype, y->sizes(), y->dtype};
  return {image->sizes(), image->dtype, operands.weight.sizes(), operands.weight.scalar_type()};
}

// Completes the record of a plan's run. The result is undefined if the kernel asks for another plan.
Computed conclude(Outcome outcome, const Algorithm& algorithm, Trace& trace) {
  if (outcome.verdict != kernels::Verdict::done) trace.cancel();
  if (outcome.repaired > 0) trace.explain("some results were computed again, directly and in f32");
  if (outcome.repaired > 0 || algorithm.has_fallen_back) trace.blame_guard();
  return std::move(outcome.result);
}

// A linear layer's images are [1, features, rows], and reports show them as the user's matrices.
std::array<int64_t, 2> as_matrix(at::IntArrayRef image) { return {image.back(), image[1]}; }

Trace trace_of(const ConvolutionPass& pass, const Algorithm& algorithm, const ConvolutionOperands& operands) {
  const char* const name = kPassNames[static_cast<int>(pass.pass)];
  const Shapes shapes = shapes_read(operands, pass.pass);
  if (!pass.is_linear) return {"convolution", name, algorithm.name(), shapes, algorithm.reason};
  const auto& [first, second] = shapes.others;
  const auto other =
      pass.pass == Pass::weight_gradient ? as_matrix(second.first) : std::array{second.first[0], second.first[1]};
  return {"linear",
          name,
          algorithm.name(),
          {as_matrix(first.first), first.second, other, second.second},
          algorithm.plan.format == kernels::Format::f32 && !algorithm.is_onednn() ? "" : algorithm.reason};
}

Computed run_pass(const Geometry& g, const ConvolutionPass& pass, const ConvolutionOperands& operands,
                  const Tensor& bias) {
  const auto start = Clock::now();
  Algorithm algorithm = choose_algorithm(Trimmed(g, pass.flags).geometry, pass, operands);
  while (true) {
    Trace trace = trace_of(pass, algorithm, operands);
    trace.backdate(start);
    Outcome outcome = run_plan(g, pass, algorithm, operands, bias);
    if (outcome.verdict == kernels::Verdict::done) return conclude(std::move(outcome), algorithm, trace);
    trace.cancel();
    algorithm.fall_back(outcome.verdict);
  }
}

// Whether the padding's zeros are multiplied differs between stock's own kernels. So where a weight, or for a weight
// gradient a gradient, is not finite, the results that meet it only through padding may be finite or not.
Tensor undecided_results(const Geometry& g, Pass pass, std::array<Tensor, 3> values) {
  const int partner = pass == Pass::weight_gradient ? 0 : 2;
  if (std::ranges::max(g.padding) == 0 && pass != Pass::input_gradient) return {};
  if (values[partner].isfinite().all().item<bool>()) return {};
  for (int i = 0; i < 3; i++) {
    if (!values[i].defined()) continue;
    values[i] =
        i == partner ? values[i].isfinite().logical_not().to(at::kDouble) : values[i].new_ones(values[i].sizes());
  }
  const Tensor met = convolve_dense(g, pass, values);
  const Tensor in_channel = met.transpose(0, pass == Pass::weight_gradient ? 0 : 1).flatten(1).any(1);
  at::DimVector sizes(met.dim(), 1);
  sizes[pass == Pass::weight_gradient ? 0 : 1] = -1;
  return met.eq(0).logical_and(in_channel.view(sizes));
}

void verify_pass(const Geometry& g, const ConvolutionPass& call, const ConvolutionOperands& operands,
                 const Tensor& bias, const Computed& computed) {
  if (!verifying("convolution")) return;
  const Pass pass = call.pass;
  const Tensor& result = computed.memory;
  const auto values = dense_operands(operands, pass, at::kDouble);
  Tensor expected = convolve_dense(g, pass, values);
  if (computed.facts.sums) expected = dense_epilogue(expected, *call.epilogue);
  if (bias.defined()) expected.movedim(1, -1).add_(bias);
  if (const Tensor undecided = undecided_results(g, pass, values); undecided.defined())
    expected = result.to(at::kDouble).where(undecided, expected);
  Terms terms{1, g.products() / result.numel()};
  terms.tolerance = tolerance_for(allowed_precision(call));
  for (const Tensor& operand : values) terms.magnitude *= operand.defined() ? root_mean_square(operand) : 1;
  verify("convolution", kPassNames[static_cast<int>(pass)], shapes_read(operands, pass), result, expected, terms);
}

// The weight gradient's pass, with what a plan saves if it gives the input gradient too. Empty if none could.
std::optional<ConvolutionPass> joint_pass(const Geometry& g, const ConvolutionPass& input_pass,
                                          ConvolutionPass weight_pass, const ConvolutionOperands& operands) {
  const bool depthwise = g.groups == g.x[1] && g.groups == g.y[1];
  if (input_pass.pass != Pass::input_gradient || (!depthwise && !g.window().is_pointwise()) || g.x[0] == 0 ||
      !Trimmed(g, input_pass.flags).first.empty())
    return std::nullopt;
  const kernels::Problem of_input = problem_of(g, input_pass, operands);
  if (of_input.is_one_row_of_pixels() && of_input.bf16 == problem_of(g, weight_pass, operands).bf16)
    weight_pass.input_gradient_cost = plan_for(of_input).cost;
  return weight_pass;
}

using Gradients = std::pair<Computed, Tensor>;

// From one pass over memory, if the best plan gives both. The weight gradient is undefined if it needs another plan.
std::optional<Gradients> run_jointly(const Geometry& g, const ConvolutionPass& input_pass,
                                     const ConvolutionPass& weight_pass, const ConvolutionOperands& operands) {
  const auto pass = joint_pass(g, input_pass, weight_pass, operands);
  if (!pass) return std::nullopt;
  const Algorithm joint = choose_algorithm(g, *pass, operands);
  if (!joint.plan.gives_both_gradients) return std::nullopt;
  const Trace trace("convolution", "both gradients", joint.name(), shapes_read(operands, Pass::weight_gradient));
  Outcome outcome = run_plan(g, input_pass, weight_pass, joint, operands);
  return {{std::move(outcome.result), std::move(outcome.weight_gradient)}};
}

// Each on half of the threads, if the layer is too small to keep all of them busy. Either may be undefined, as above.
std::optional<Gradients> run_side_by_side(const Geometry& g, const ConvolutionPass& input_pass,
                                          const ConvolutionPass& weight_pass, ConvolutionOperands operands) {
  const auto halves = choose_side_by_side(g, input_pass, weight_pass, operands);
  if (!halves) return std::nullopt;
  const auto& [of_input, of_weight] = *halves;
  operands.weight = readable_weight(operands.weight);
  Trace weight_trace = trace_of(weight_pass, of_weight, operands);
  if (reporting() && *of_weight.reason)
    weight_trace.explain(c10::str(of_weight.reason, "; the two gradients ran side by side").c_str());
  Trace input_trace = trace_of(input_pass, of_input, operands);
  const auto start = Clock::now();
  KernelCall input_call(g, input_pass, of_input, operands), weight_call(g, weight_pass, of_weight, operands);
  side_by_side([&] { input_call.run(); }, [&] { weight_call.run(); });
  input_trace.backdate(start + (Clock::now() - start) / 2);  // which leaves the other half to the outer one
  return {{conclude(input_call.take_outcome(), of_input, input_trace),
           conclude(weight_call.take_outcome(), of_weight, weight_trace).memory}};
}

}  // namespace

Computed convolve(const Geometry& g, const ConvolutionPass& pass, const ConvolutionOperands& operands,
                  const Tensor& bias) {
  const at::NoGradGuard no_grad;
  if (g.x[0] == 0) return {pooled(g.sizes_of(pass.pass), pass.dtype).zero_()};
  Computed result = run_pass(g, pass, operands, bias);
  verify_pass(g, pass, operands, bias, result);
  return result;
}

std::optional<std::pair<Computed, Tensor>> convolve_both(const Geometry& g, const ConvolutionPass& input_pass,
                                                         const ConvolutionPass& weight_pass,
                                                         const ConvolutionOperands& operands) {
  const at::NoGradGuard no_grad;
  auto both = run_jointly(g, input_pass, weight_pass, operands);
  if (!both) both = run_side_by_side(g, input_pass, weight_pass, operands);
  if (!both) return both;
  auto& [input_gradient, weight_gradient] = *both;
  if (!input_gradient.memory.defined()) input_gradient = run_pass(g, input_pass, operands, {});
  if (!weight_gradient.defined()) weight_gradient = run_pass(g, weight_pass, operands, {}).memory;
  verify_pass(g, input_pass, operands, {}, input_gradient);
  verify_pass(g, weight_pass, operands, {}, {weight_gradient});
  return both;
}

double cycles_of(const Geometry& g, const ConvolutionPass& pass, const ConvolutionOperands& operands) {
  return plan_for(problem_of(Trimmed(g, pass.flags).geometry, pass, operands)).cost;
}

double cycles_of_both(const Geometry& g, const ConvolutionPass& input_pass, const ConvolutionPass& weight_pass,
                      const ConvolutionOperands& operands) {
  const double of_input = cycles_of(g, input_pass, operands);
  if (g.groups > 1 && g.groups == g.x[1] && g.groups == g.y[1]) return of_input;  // whose staging serves both
  return of_input + cycles_of(g, joint_pass(g, input_pass, weight_pass, operands).value_or(weight_pass), operands);
}

Tensor convolve_dense(const Geometry& g, Pass pass, std::array<Tensor, 3> operands) {
  const auto& [y, x, weight] = operands;
  const std::vector<int64_t> none(g.rank(), 0);
  if (pass == Pass::forward)
    return at::convolution(x, weight, {}, g.stride, g.padding, g.dilation, false, none, g.groups);
  operands[static_cast<int>(pass)] = y.new_empty({1}).expand(g.sizes_of(pass));
  const std::array mask{pass == Pass::input_gradient, pass == Pass::weight_gradient, false};
  const auto gradients = at::convolution_backward(y.contiguous(), x.contiguous(), weight.contiguous(), std::nullopt,
                                                  g.stride, g.padding, g.dilation, false, none, g.groups, mask);
  return mask[0] ? std::get<0>(gradients) : std::get<1>(gradients);
}

Tensor bias_gradient(const Expression& grad, at::ScalarType dtype, bool is_linear) {
  const auto rows = as_matrix(grad->sizes());
  const Shapes shapes(is_linear ? at::IntArrayRef(rows) : grad->sizes(), grad->dtype);
  const Trace trace(is_linear ? "linear" : "convolution", "bias gradient", "fused", shapes);
  const int64_t channels = grad->sizes()[1], numel = grad->grid.numel();
  const auto known = numel ? gradient_sums(grad) : nullptr;
  std::vector<double> sums(channels);
  for (size_t set = 0; known && set < known->values.size(); set += kernels::kSums * channels) {
    for (int64_t c = 0; c < channels; c++) sums[c] += known->values[set + kernels::kSumOut * channels + c];
  }
  Tensor result = channel_tensor(sums, dtype);
  if (verifying("convolution") && numel) {
    const Tensor values = evaluated(grad, at::kDouble);
    verify("convolution", "bias gradient", shapes, result, values.transpose(0, 1).flatten(1).sum(1),
           {root_mean_square(values), 1.0 * numel / channels});
  }
  return result;
}

kernels::Weights weights_of(const Tensor& weight) {
  const int64_t channels = weight.size(1), row = weight.numel() / weight.size(0);
  void* data = const_cast<void*>(weight.const_data_ptr());
  if (weight.is_contiguous()) return {data, dtype_of(weight), row, row / channels, 1};
  return {data, dtype_of(weight), row, 1, channels};
}

}  // namespace mkldnn_ext
