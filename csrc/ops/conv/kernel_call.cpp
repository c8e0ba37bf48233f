#include "ops/conv/kernel_call.h"

namespace mkldnn_ext {

using kernels::Pass;

Tensor allocate_result(const Geometry& g, const ConvolutionPass& pass) {
  const auto sizes = g.sizes_of(pass.pass);
  const bool contiguous = pass.pass == Pass::weight_gradient && !pass.channels_last;
  return contiguous ? pooled(sizes, pass.dtype) : pooled_channels_last(sizes, pass.dtype);
}

KernelCall::KernelCall(const Geometry& g, const ConvolutionPass& pass, const Algorithm& algorithm,
                       const ConvolutionOperands& operands, const Tensor& bias, const Tensor& weight_gradient)
    : pass_(pass),
      algorithm_(algorithm),
      result_(allocate_result(g, pass)),
      x_(pass.pass != Pass::input_gradient || weight_gradient.defined() ? operands.x.expression : nullptr),
      y_(pass.pass != Pass::forward ? operands.y.expression : nullptr),
      biases_(bias.defined() ? channel_values(bias, result_.size(1)) : std::vector<float>()) {
  const kernels::Problem& p = algorithm.problem;
  const auto sized = [](auto image, const kernels::Extent& size) { return image.size = size, image; };
  const auto written = [&] { return kernels::Input{image_of(result_)}; };
  conv_ = {sized(pass.pass == Pass::input_gradient ? written() : x_.input(), p.x_size),
           sized(pass.pass == Pass::forward ? written() : y_.input(), p.y_size),
           weights_of(pass.pass == Pass::weight_gradient ? result_ : operands.weight),
           bias.defined() ? biases_.data() : nullptr,
           p.window,
           p.groups,
           pass.dtype == at::kBFloat16 ? kernels::Precision::bf16 : p.precision};
  conv_.repaired = &repaired;
  if (pass.expects_norm) conv_.moments = &moments_;
  if (pass.epilogue) fused_.x = sized(pass.epilogue->raw(), p.x_size), conv_.fused = &fused_;
  if (weight_gradient.defined())
    conv_.saved_x = sized(x_.input(), p.x_size), conv_.weight_gradient = weights_of(weight_gradient);
}

Computed KernelCall::take_result() {
  Computed result{result_};
  if (!moments_.mean.empty()) result.facts.moments = std::make_shared<kernels::Moments>(std::move(moments_));
  if (!fused_.sums.empty()) {
    const std::vector<float>& mean = pass_.epilogue->mean;
    result.facts.sums = std::make_shared<GradientSums>(std::move(fused_.sums), pass_.epilogue->x_node,
                                                       std::vector(mean.begin(), mean.end() - kernels::kChannelSlack));
  }
  return result;
}

}  // namespace mkldnn_ext
