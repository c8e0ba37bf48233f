#include "ops/conv/kernel_call.h"

#include "lazy/storage.h"
#include "ops/conv/onednn.h"

namespace mkldnn_ext {

using kernels::Pass;

namespace {

bool has_contiguous_result(const ConvolutionPass& pass) {
  return pass.pass == Pass::weight_gradient && !pass.channels_last;
}

Tensor allocate_result(const Geometry& g, const ConvolutionPass& pass) {
  const auto sizes = g.sizes_of(pass.pass);
  return has_contiguous_result(pass) ? pooled(sizes, pass.dtype) : pooled_channels_last(sizes, pass.dtype);
}

Tensor run_onednn(const Geometry& g, const ConvolutionPass& pass, const kernels::Plan& plan,
                  const ConvolutionOperands& operands, const Tensor& bias) {
  const BelowAutogradGuard below_autograd;
  const auto dtype = is_bf16(plan.format) ? at::kBFloat16 : at::kFloat;
  const auto [y, x, weight] = dense_operands(operands, pass.pass, dtype);
  const Tensor offsets = bias.defined() ? values_of(bias).to(dtype) : bias;
  const Tensor values = onednn_convolution(g, pass.pass, x, y, weight, offsets).to(pass.dtype);
  return has_contiguous_result(pass) ? as_contiguous(values) : as_channels_last(values);
}

}  // namespace

std::array<Tensor, 3> dense_operands(const ConvolutionOperands& operands, Pass pass, at::ScalarType dtype) {
  const BelowAutogradGuard below_autograd;
  return {pass == Pass::forward ? Tensor() : evaluated(operands.y.expression, dtype),
          pass == Pass::input_gradient ? Tensor() : evaluated(operands.x.expression, dtype),
          pass == Pass::weight_gradient ? Tensor() : operands.weight.to(dtype)};
}

Outcome run_plan(const Geometry& whole, const ConvolutionPass& pass, const Algorithm& algorithm,
                 ConvolutionOperands operands, const Tensor& bias) {
  const Trimmed trimmed(whole, pass.flags);
  if (pass.pass != Pass::weight_gradient) operands.weight = trimmed.live_part(readable_weight(operands.weight));
  Outcome outcome;
  if (algorithm.is_onednn()) {
    outcome.result = {run_onednn(trimmed.geometry, pass, algorithm.plan, operands, bias)};
  } else {
    KernelCall call(trimmed.geometry, pass, algorithm, operands, bias);
    call.run();
    outcome = call.take_outcome();
  }
  if (pass.pass == Pass::weight_gradient && !trimmed.first.empty() && outcome.result.memory.defined()) {
    const Tensor gradient = allocate_result(whole, pass);
    trimmed.restore(outcome.result.memory, gradient);
    outcome.result = {gradient};
  }
  return outcome;
}

Outcome run_plan(const Geometry& g, const ConvolutionPass& input_pass, const ConvolutionPass& weight_pass,
                 const Algorithm& algorithm, ConvolutionOperands operands) {
  operands.weight = as_contiguous(operands.weight);
  KernelCall call(g, input_pass, algorithm, operands, {}, allocate_result(g, weight_pass));
  call.run();
  return call.take_outcome();
}

KernelCall::KernelCall(const Geometry& g, const ConvolutionPass& pass, const Algorithm& algorithm,
                       const ConvolutionOperands& operands, const Tensor& bias, const Tensor& weight_gradient)
    : pass_(pass),
      plan_(algorithm.plan),
      result_(allocate_result(g, pass)),
      weight_gradient_(weight_gradient),
      x_(pass.pass != Pass::input_gradient || weight_gradient.defined() ? operands.x.expression : nullptr),
      y_(pass.pass != Pass::forward ? operands.y.expression : nullptr),
      biases_(bias.defined() ? channel_values(bias, result_.size(1)) : std::vector<float>()),
      conv_{pass.pass, algorithm.problem.window, g.groups} {
  // The problem may see the pixels of a 1x1 layer as one row.
  const kernels::Problem& p = algorithm.problem;
  const auto sized = [](auto image, const kernels::Extent& size) {
    image.size = size;
    return image;
  };
  if (pass.pass == Pass::weight_gradient) {
    conv_.weight_gradient = weights_of(result_);
  } else {
    conv_.weights = weights_of(operands.weight);
    conv_.result = sized(image_of(result_), pass.pass == Pass::forward ? p.y_size : p.x_size);
  }
  if (weight_gradient.defined()) conv_.weight_gradient = weights_of(weight_gradient);
  conv_.x =
      conv_.weight_gradient.data || !conv_.backward() ? sized(x_.input(), p.x_size) : kernels::Input{conv_.result};
  conv_.y = pass.pass != Pass::forward ? sized(y_.input(), p.y_size) : kernels::Input{conv_.result};
  conv_.precision = pass.dtype == at::kBFloat16 ? kernels::Precision::bf16 : p.precision;
  conv_.budget = algorithm.budget;
  conv_.repaired = &repaired_;
  if (bias.defined()) conv_.bias = biases_.data();
  if (pass.expects_norm) conv_.moments = &moments_;
  if (pass.epilogue) {
    const auto& [activation, residual] = *pass.epilogue;
    fused_.x = sized(activation.raw(), p.x_size);
    if (residual) {
      fused_.residual = {sized(image_of(residual->skip_gradient), p.x_size),
                         sized(image_of(residual->norm_input), p.x_size), residual->centre.data()};
    }
    conv_.fused = &fused_;
  }
}

Outcome KernelCall::take_outcome() {
  const bool is_done = verdict_ == kernels::Verdict::done;
  if (!is_done && !weight_gradient_.defined()) return {verdict_};
  Computed result{result_};
  if (!moments_.mean.empty()) result.facts.moments = std::make_shared<kernels::Moments>(std::move(moments_));
  if (!fused_.sums.empty()) {
    const auto& [activation, residual] = *pass_.epilogue;
    const std::vector<float>& mean = residual ? residual->centre : activation.mean;
    result.facts.sums =
        std::make_shared<GradientSums>(std::move(fused_.sums), residual ? residual->norm_node : activation.x_node,
                                       std::vector(mean.begin(), mean.end() - kernels::kChannelSlack));
  }
  return {verdict_, std::move(result), is_done ? weight_gradient_ : Tensor(), repaired_};
}

}  // namespace mkldnn_ext
