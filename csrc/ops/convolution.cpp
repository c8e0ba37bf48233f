#include "ops/convolution.h"

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "deferred/storage.h"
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

// Whether the filters are masked, or are small whole numbers times a power of two. Users count on such filters to give
// exact zeros and to ignore masked pixels altogether, which Winograd's transforms would not. A few stand for all.
bool has_exact_taps(const Tensor& weight) {
  const int64_t filters = weight.size(0), channels = std::min<int64_t>(weight.size(1), 64);
  if (!weight.is_contiguous() && !is_channels_last(weight)) return has_exact_taps(as_contiguous(weight));
  const kernels::Weights w = weights_of(weight);
  const int64_t taps = weight.numel() / filters / weight.size(1);
  const auto bits = [&](int64_t at) {
    return w.dtype == kernels::Dtype::f32 ? static_cast<const uint32_t*>(w.data)[at]
                                          : uint32_t{static_cast<const uint16_t*>(w.data)[at]} << 16;
  };
  constexpr uint32_t kMagnitude = 0x7fffffff, kBeyondFiveDigits = 0x7ffff;
  int64_t used = 0, exact = 0;
  for (const int64_t k : {int64_t{0}, filters / 2, filters - 1}) {
    for (int64_t c = 0; c < channels; c++) {
      uint32_t all = 0;
      bool masked = false;
      for (int64_t t = 0; t < taps; t++) {
        const uint32_t value = bits(k * w.k_stride + c * w.c_stride + t * w.tap_stride) & kMagnitude;
        all |= value, masked |= !value;
      }
      used += all != 0, exact += all && (masked || !(all & kBeyondFiveDigits));
    }
  }
  return 4 * exact > used;
}

Recipe run_kernel(const Geometry& g, const ConvolutionPass& pass, const Algorithm& algorithm,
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
  const auto moments = pass.expects_norm ? std::make_shared<KnownMoments>() : nullptr;
  const kernels::Convolution conv{x.source(),
                                  y.source(),
                                  weights_of(weight),
                                  bias.defined() ? biases.data() : nullptr,
                                  g.window(),
                                  g.groups,
                                  algorithm.tile,
                                  moments ? &moments->moments : nullptr,
                                  gate ? &*gate : nullptr};
  const kernels::Table& table = kernels::table_for((pass.pass == Pass::input_gradient ? g.x : g.y)[1]);
  (algorithm.kind == Algorithm::winograd ? table.winograd : table.direct)(conv, pass.pass);
  if (moments && !moments->moments.mean.empty()) return {{result}, {}, moments};
  if (!gate || gate->sums.empty()) return {{result}};
  const auto sums = std::make_shared<GradientSums>();
  sums->affine = read.affine, sums->values = std::move(gate->sums), sums->before_activation = true;
  return {{result}, {}, sums};
}

std::array<Tensor, 3> dense_operands(const ConvolutionOperands& operands, Pass pass, at::ScalarType dtype) {
  std::array<Tensor, 3> values;
  for (int i = 0; i < 3; i++) {
    if (i != static_cast<int>(pass)) values[i] = operands[i].values(dtype);
  }
  return values;
}

void verify_pass(const Geometry& g, Pass pass, const ConvolutionOperands& operands, const Tensor& bias,
                 at::ArrayRef<Tensor> shown, const Recipe& recipe) {
  const Tensor& result = recipe.main.data;
  const auto values = dense_operands(operands, pass, at::kDouble);
  Tensor expected = convolve_dense(g, pass, values);
  if (recipe.known<GradientSums>()) {
    const Tensor clamped = operands[1].values();
    expected = expected.masked_fill(clamped.le(operands[1].act.low).logical_or(clamped.ge(operands[1].act.high)), 0);
  }
  if (bias.defined()) expected.movedim(1, -1).add_(bias);
  Terms terms{1, 1.0 * c10::multiply_integers(g.y) * c10::multiply_integers(g.weight) / g.weight[0] / result.numel()};
  for (const Tensor& operand : values) terms.magnitude *= operand.defined() ? root_mean_square(operand) : 1;
  verify("convolution", kPassNames[static_cast<int>(pass)], shown, result, expected, terms);
}

}  // namespace

Recipe convolve(const Geometry& g, const ConvolutionPass& pass, const ConvolutionOperands& given, const Tensor& bias) {
  const at::NoGradGuard no_grad;
  if (g.x[0] == 0) return {{pooled(g.sizes_of(pass.pass), pass.dtype).zero_()}};
  const int index = static_cast<int>(pass.pass);
  const std::array shown{given[index == 1 ? 0 : 1].data, given[index == 2 ? 0 : 2].data};
  const bool all_bf16 = pass.dtype == at::kBFloat16 && shown[0].dtype() == pass.dtype && shown[1].dtype() == pass.dtype;
  Algorithm algorithm = choose_algorithm(g, pass.pass, all_bf16, pass.flags);
  if (algorithm.kind == Algorithm::winograd && pass.pass != Pass::weight_gradient && has_exact_taps(given[2].data))
    algorithm = {Algorithm::direct, "direct", "the filters are masked or whole numbers"};
  Recipe result;
  {
    const Trace trace("convolution", kPassNames[index], algorithm.name, shown, algorithm.reason);
    if (algorithm.kind == Algorithm::onednn) {
      const Undisturbed undisturbed;
      const auto [y, x, weight] = dense_operands(given, pass.pass, algorithm.dtype);
      const Tensor offsets = bias.defined() ? values_of(bias).to(algorithm.dtype) : bias;
      const Tensor values = onednn_convolution(g, pass.pass, x, y, weight, offsets).to(pass.dtype);
      const bool contiguous = pass.pass == Pass::weight_gradient && !pass.channels_last;
      result = {{contiguous ? as_contiguous(values) : as_channels_last(values)}};
    } else {
      result = run_kernel(g, pass, algorithm, given, bias);
    }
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
