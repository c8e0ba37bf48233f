#include "ops/conv/passes.h"

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <torch/csrc/autograd/autograd.h>

#include "diagnostics/report.h"
#include "diagnostics/verify.h"
#include "lazy/storage.h"
#include "ops/conv/algorithm.h"
#include "ops/conv/onednn.h"
#include "ops/norm.h"

namespace mkldnn_ext {
namespace {

using kernels::Method;
using kernels::Pass;

constexpr const char* kPassNames[] = {"forward", "input gradient", "weight gradient"};

Tensor allocate(const Geometry& g, const ConvolutionPass& pass) {
  const auto sizes = g.sizes_of(pass.pass);
  const bool contiguous = pass.pass == Pass::weight_gradient && !pass.channels_last;
  return contiguous ? pooled(sizes, pass.dtype) : pooled_channels_last(sizes, pass.dtype);
}

std::array<Tensor, 3> dense_operands(const ConvolutionOperands& operands, Pass pass, at::ScalarType dtype) {
  std::array<Tensor, 3> values;
  for (int i = 0; i < 3; i++) {
    if (i != static_cast<int>(pass)) values[i] = operands[i].values(dtype);
  }
  return values;
}

std::array<Tensor, 2> tensors_read(const ConvolutionOperands& operands, Pass pass) {
  return {operands[pass == Pass::input_gradient ? 0 : 1].data, operands[pass == Pass::weight_gradient ? 0 : 2].data};
}

Tensor run_onednn(const Geometry& g, const ConvolutionPass& pass, const kernels::Plan& plan,
                  const ConvolutionOperands& operands, const Tensor& bias) {
  const Undisturbed undisturbed;
  const auto dtype = plan.product == kernels::Product::bf16 ? at::kBFloat16 : at::kFloat;
  const auto [y, x, weight] = dense_operands(operands, pass.pass, dtype);
  const Tensor offsets = bias.defined() ? values_of(bias).to(dtype) : bias;
  const Tensor values = onednn_convolution(g, pass.pass, x, y, weight, offsets).to(pass.dtype);
  return pass.pass == Pass::weight_gradient && !pass.channels_last ? as_contiguous(values) : as_channels_last(values);
}

// A depthwise or joint input gradient also writes `weight_gradient`, if that is given.
std::pair<Recipe, kernels::Verdict> run_kernel(const Geometry& g, const ConvolutionPass& pass,
                                               const Algorithm& algorithm, ConvolutionOperands& operands,
                                               const Tensor& bias, const Tensor& weight_gradient = {}) {
  const Tensor result = allocate(g, pass);
  const auto source = [&](const Factor& factor, const kernels::Extent& size) {
    kernels::Source image = factor.source();
    image.size = size;
    return image;
  };
  const kernels::Problem& p = algorithm.problem;
  const Factor written(Operand{result});
  const std::vector<float> biases = bias.defined() ? channel_values(bias, result.size(1)) : std::vector<float>();
  kernels::Convolution conv{source(pass.pass == Pass::input_gradient ? written : operands[1], p.x_size),
                            source(pass.pass == Pass::forward ? written : operands[0], p.y_size),
                            weights_of(pass.pass == Pass::weight_gradient ? result : operands[2].data),
                            bias.defined() ? biases.data() : nullptr,
                            p.window,
                            p.groups};
  kernels::Moments moments;
  kernels::FusedBackward fused;
  if (pass.expects_norm) conv.moments = &moments;
  if (pass.may_fuse) fused.x = source(operands[1], p.x_size), conv.fused = &fused;
  if (weight_gradient.defined())
    conv.saved_x = source(operands[1], p.x_size), conv.weight_gradient = weights_of(weight_gradient);
  const kernels::Verdict verdict = algorithm.table->convolve(conv, pass.pass, algorithm.plan);
  Recipe recipe{{result}};
  if (!moments.mean.empty()) recipe.fact = std::make_shared<KnownMoments>(std::move(moments));
  if (!fused.sums.empty()) recipe.fact = std::make_shared<GradientSums>(operands[1].affine, std::move(fused.sums));
  return {std::move(recipe), verdict};
}

Recipe run_pass(const Geometry& whole, const ConvolutionPass& pass, ConvolutionOperands& operands, const Tensor& bias) {
  const Trimmed trimmed(whole, pass.flags);
  const Geometry& g = trimmed.geometry;
  const auto start = Clock::now();
  const auto shown = tensors_read(operands, pass.pass);
  if (pass.pass != Pass::forward) operands[0].prepare();
  if (pass.pass != Pass::input_gradient) operands[1].prepare();
  Tensor weight = pass.pass == Pass::weight_gradient ? Tensor() : operands[2].data;
  if (weight.defined()) weight = trimmed.live_part(is_channels_last(weight) ? weight : as_contiguous(weight));
  const Override live_weight(operands[2].data, std::move(weight));
  Algorithm algorithm = choose_algorithm(g, pass, operands);
  Recipe result;
  while (!result.main.data.defined()) {
    Trace trace("convolution", kPassNames[static_cast<int>(pass.pass)], algorithm.name(), shown, algorithm.reason);
    trace.backdate(start);
    if (algorithm.plan.method == Method::onednn) {
      result = {{run_onednn(g, pass, algorithm.plan, operands, bias)}};
    } else if (auto [values, verdict] = run_kernel(g, pass, algorithm, operands, bias); has_result(verdict)) {
      if (verdict == kernels::Verdict::repaired) trace.explain("some results were computed again without transforms");
      result = std::move(values);
    } else {
      trace.cancel();
      algorithm.fall_back(verdict);
    }
  }
  algorithm.note_run(pass.pass);
  if (pass.pass != Pass::weight_gradient || trimmed.first.empty()) return result;
  const Tensor gradient = allocate(whole, pass);
  trimmed.restore(result.main.data, gradient);
  return {{gradient}};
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

void verify_pass(const Geometry& g, Pass pass, const ConvolutionOperands& operands, const Tensor& bias,
                 const Recipe& recipe) {
  if (!verifying("convolution")) return;
  const Tensor& result = recipe.main.data;
  const auto values = dense_operands(operands, pass, at::kDouble);
  Tensor expected = convolve_dense(g, pass, values);
  if (const Operand& x = operands[1]; recipe.known<GradientSums>() && x.act.kind != kernels::Act::none) {
    const at::AutoGradMode record(true);
    const Tensor normalized = Operand{x.data, x.affine}.values(at::kDouble).requires_grad_();
    expected = torch::autograd::grad({x.act.dense(normalized)}, {normalized}, {expected})[0];
  }
  if (bias.defined()) expected.movedim(1, -1).add_(bias);
  if (const Tensor undecided = undecided_results(g, pass, values); undecided.defined())
    expected = result.to(at::kDouble).where(undecided, expected);
  Terms terms{1, 1.0 * c10::multiply_integers(g.y) * c10::multiply_integers(g.weight) / g.weight[0] / result.numel()};
  for (const Tensor& operand : values) terms.magnitude *= operand.defined() ? root_mean_square(operand) : 1;
  verify("convolution", kPassNames[static_cast<int>(pass)], tensors_read(operands, pass), result, expected, terms);
}

Recipe checked_pass(const Geometry& g, const ConvolutionPass& pass, ConvolutionOperands& operands, const Tensor& bias) {
  const at::NoGradGuard no_grad;
  if (g.x[0] == 0) return {{pooled(g.sizes_of(pass.pass), pass.dtype).zero_()}};
  Recipe result = run_pass(g, pass, operands, bias);
  verify_pass(g, pass.pass, operands, bias, result);
  return result;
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
    weight_pass.input_gradient_cost = kernels::choose(of_input).plan.cost;
  return weight_pass;
}

}  // namespace

Recipe convolve(const Geometry& g, const ConvolutionPass& pass, ConvolutionOperands operands, const Tensor& bias) {
  return checked_pass(g, pass, operands, bias);
}

std::pair<Recipe, Tensor> convolve_both(const Geometry& g, const ConvolutionPass& input_pass,
                                        const ConvolutionPass& weight_pass, ConvolutionOperands operands) {
  std::optional<Algorithm> joint;
  if (const auto pass = joint_pass(g, input_pass, weight_pass, operands)) {
    operands[0].prepare(), operands[1].prepare();
    joint = choose_algorithm(g, *pass, operands);
  }
  if (!joint || (joint->plan.method != Method::depthwise && joint->plan.method != Method::joint)) {
    Tensor weight_gradient = checked_pass(g, weight_pass, operands, {}).main.data;
    return {checked_pass(g, input_pass, operands, {}), std::move(weight_gradient)};
  }
  Tensor weight_gradient = allocate(g, weight_pass);
  Recipe input_gradient;
  kernels::Verdict verdict;
  {
    const Trace trace("convolution", "both gradients", joint->name(), tensors_read(operands, Pass::weight_gradient));
    operands[2].data = as_contiguous(operands[2].data);
    std::tie(input_gradient, verdict) = run_kernel(g, input_pass, *joint, operands, {}, weight_gradient);
    joint->note_run(Pass::input_gradient), joint->note_run(Pass::weight_gradient);
  }
  if (!has_result(verdict)) weight_gradient = run_pass(g, weight_pass, operands, {}).main.data;
  verify_pass(g, Pass::input_gradient, operands, {}, input_gradient);
  verify_pass(g, Pass::weight_gradient, operands, {}, {{weight_gradient}});
  return {std::move(input_gradient), weight_gradient};
}

double cost_of(const Geometry& g, const ConvolutionPass& pass, const ConvolutionOperands& operands) {
  return kernels::choose(problem_of(Trimmed(g, pass.flags).geometry, pass, operands)).plan.cost;
}

double cost_of_both(const Geometry& g, const ConvolutionPass& input_pass, const ConvolutionPass& weight_pass,
                    const ConvolutionOperands& operands) {
  const double of_input = cost_of(g, input_pass, operands);
  if (g.groups > 1 && g.groups == g.x[1] && g.groups == g.y[1]) return of_input;  // whose staging serves both
  return of_input + cost_of(g, joint_pass(g, input_pass, weight_pass, operands).value_or(weight_pass), operands);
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

Tensor bias_gradient(const Recipe& grad, at::ScalarType dtype) {
  const Tensor& data = grad.main.data;
  const Trace trace("convolution", "bias gradient", "fused", data);
  const int64_t channels = data.size(1);
  auto known = grad.known<GradientSums>();
  if (!known && data.numel() > 0) {
    const Tensor values = readable(data);
    known = sweep_with_sums({image_of(values), {}, {}, {}}, {});
  }
  std::vector<double> sums(channels);
  for (size_t set = 0; known && set < known->values.size(); set += kernels::kSums * channels) {
    for (int64_t c = 0; c < channels; c++) sums[c] += known->values[set + kernels::kSumOut * channels + c];
  }
  Tensor result = channel_tensor(sums, dtype);
  if (verifying("convolution") && data.numel() > 0) {
    const Tensor values = grad.dense();
    verify("convolution", "bias gradient", {data}, result, values.transpose(0, 1).flatten(1).sum(1),
           {root_mean_square(values), 1.0 * data.numel() / channels});
  }
  return result;
}

}  // namespace mkldnn_ext
