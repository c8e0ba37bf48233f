#include "ops/convolution.h"

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "ops/algorithm.h"
#include "ops/norm.h"
#include "ops/onednn.h"
#include "runtime/report.h"
#include "runtime/verify.h"

namespace mkldnn_ext {
namespace {

using kernels::Pass;

constexpr const char* kPassNames[] = {"forward", "input gradient", "weight gradient"};

kernels::Weights weights_of(const Tensor& weight) {
  const int64_t channels = weight.size(1), row = weight.numel() / weight.size(0);
  void* data = const_cast<void*>(weight.const_data_ptr());
  if (weight.is_contiguous()) return {data, dtype_of(weight), row, row / channels, 1};
  return {data, dtype_of(weight), row, 1, channels};
}

Tensor run_kernel(const Geometry& g, const ConvolutionPass& pass, const Algorithm& algorithm,
                  ConvolutionOperands operands, const Tensor& bias) {
  const auto sizes = g.sizes_of(pass.pass);
  const bool contiguous = pass.pass == Pass::weight_gradient && !pass.channels_last;
  const Tensor result = contiguous ? pooled(sizes, pass.dtype) : pooled_channels_last(sizes, pass.dtype);
  const Operand read = operands[1];
  std::optional<kernels::Gate> gate;
  if (pass.may_gate) gate = {read.source()};
  operands[static_cast<int>(pass.pass)] = {result};
  const Operand y = operands[0].prepared(), x = operands[1].prepared();
  const Tensor weight = is_channels_last(operands[2].data) ? operands[2].data : as_contiguous(operands[2].data);
  const std::vector<float> biases = bias.defined() ? channel_values(bias, sizes[1]) : std::vector<float>();
  const auto note = pass.expects_norm ? std::make_shared<KnownMoments>() : nullptr;
  const kernels::Convolution conv{x.source(),
                                  y.source(),
                                  weights_of(weight),
                                  bias.defined() ? biases.data() : nullptr,
                                  g.window(),
                                  g.groups,
                                  algorithm.tile,
                                  note ? &note->moments : nullptr,
                                  gate ? &*gate : nullptr};
  const kernels::Table& table = kernels::table_for((pass.pass == Pass::input_gradient ? g.x : g.y)[1]);
  (algorithm.kind == Algorithm::winograd ? table.winograd : table.direct)(conv, pass.pass);
  if (note && !note->moments.mean.empty()) set_note(result, note);
  if (gate && !gate->sums.empty()) {
    const auto sums = std::make_shared<GradientSums>();
    sums->affine = read.affine, sums->values = std::move(gate->sums), sums->before_activation = true;
    set_note(result, sums);
  }
  return result;
}

std::array<Tensor, 3> values_of(const ConvolutionOperands& operands, Pass pass, at::ScalarType dtype) {
  std::array<Tensor, 3> values;
  for (int i = 0; i < 3; i++) {
    if (i != static_cast<int>(pass)) values[i] = operands[i].values(dtype);
  }
  return values;
}

void verify_pass(const Geometry& g, Pass pass, const ConvolutionOperands& operands, const Tensor& bias,
                 at::ArrayRef<Tensor> shown, const Tensor& result) {
  const auto values = values_of(operands, pass, at::kDouble);
  Tensor expected = convolve_dense(g, pass, values);
  if (std::dynamic_pointer_cast<const GradientSums>(note_of(result))) {
    const Tensor clamped = operands[1].values();
    expected = expected.masked_fill(clamped.le(operands[1].act.low).logical_or(clamped.ge(operands[1].act.high)), 0);
  }
  if (bias.defined()) expected.movedim(1, -1).add_(bias);
  Terms terms{1, 1.0 * c10::multiply_integers(g.y) * c10::multiply_integers(g.weight) / g.weight[0] / result.numel()};
  for (const Tensor& operand : values) terms.magnitude *= operand.defined() ? root_mean_square(operand) : 1;
  verify("convolution", kPassNames[static_cast<int>(pass)], shown, result, expected, terms);
}

}  // namespace

Tensor convolve(const Geometry& g, const ConvolutionPass& pass, const ConvolutionOperands& given, const Tensor& bias) {
  const at::NoGradGuard no_grad;
  if (g.x[0] == 0) return pooled(g.sizes_of(pass.pass), pass.dtype).zero_();
  const int index = static_cast<int>(pass.pass);
  const std::array shown{given[index == 1 ? 0 : 1].data, given[index == 2 ? 0 : 2].data};
  const bool all_bf16 = pass.dtype == at::kBFloat16 && shown[0].dtype() == pass.dtype && shown[1].dtype() == pass.dtype;
  const Algorithm algorithm = choose_algorithm(g, pass.pass, all_bf16, pass.winograd);
  Tensor result;
  {
    const Trace trace("convolution", kPassNames[index], algorithm.name, shown, algorithm.reason);
    if (algorithm.kind == Algorithm::onednn) {
      const auto dtype = all_bf16 && has_native_bf16() ? at::kBFloat16 : at::kFloat;
      const auto [y, x, weight] = values_of(given, pass.pass, dtype);
      result = onednn_convolution(g, pass.pass, x, y, weight, bias.defined() ? bias.to(dtype) : bias).to(pass.dtype);
    } else {
      result = run_kernel(g, pass, algorithm, given, bias);
    }
    result = pass.channels_last ? as_channels_last(result) : as_contiguous(result);
  }
  if (verifying("convolution")) verify_pass(g, pass.pass, given, bias, shown, result);
  return result;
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

Tensor bias_gradient(const Tensor& grad, at::ScalarType dtype) {
  const Trace trace("convolution", "bias gradient", "fused", {grad});
  const int64_t channels = grad.size(1);
  std::vector<double> sums(kernels::kSums * channels);
  if (grad.numel() > 0) {
    const Tensor data = readable(grad);
    kernels::table().gradient_sweep({image_of(data), {}, {}, {}, false, sums.data()});
  }
  Tensor result = channel_tensor({sums.data(), static_cast<size_t>(channels)}, dtype);
  if (verifying("convolution") && grad.numel() > 0) {
    verify("convolution", "bias gradient", {grad}, result, grad.to(at::kDouble).transpose(0, 1).flatten(1).sum(1),
           {root_mean_square(grad), 1.0 * grad.numel() / channels});
  }
  return result;
}

}  // namespace mkldnn_ext
