#include "ops/conv/onednn.h"

#include <ATen/native/ConvUtils.h>
#include <ATen/ops/mkldnn_convolution.h>

#include "kernels/conv/onednn/plan.h"
#include "torch_versions.h"

namespace mkldnn_ext {

// at::convolution would choose a backend, and for small batches it passes over oneDNN for kernels 9 times slower.
Tensor onednn_convolution(const Geometry& geometry, kernels::Pass pass, Tensor x, Tensor y, Tensor weight,
                          const Tensor& bias) {
  using kernels::Pass;
  Geometry g = geometry;
  const auto dtype = (x.defined() ? x : y).scalar_type();
  const bool last = kernels::onednn_takes_channels_last(g.window());
  // The operand that is computed is read for its shape only.
  const auto shape = [&](at::IntArrayRef sizes) {
    return last ? pooled_channels_last(sizes, dtype) : pooled(sizes, dtype);
  };
  if (pass == Pass::input_gradient) x = shape(g.x);
  if (pass == Pass::weight_gradient) weight = shape(g.weight);
  if (geometry.rank() == 1) {
    g.padding.insert(g.padding.begin(), 0);
    g.stride.insert(g.stride.begin(), 1);
    g.dilation.insert(g.dilation.begin(), 1);
  }
  for (Tensor* tensor : {&x, &y, &weight}) {
    if (!tensor->defined()) continue;
    const Tensor image = geometry.rank() == 1 ? tensor->unsqueeze(2) : *tensor;
    // ATen reads the order from the strides, those of dimensions of size 1 included.
    const Tensor values = last ? as_channels_last(image) : as_contiguous(image);
    *tensor = restrided(values, image.sizes(), (last ? channels_last_strides : contiguous_strides)(image.sizes()),
                        values.storage_offset());
  }
  Tensor result;
  if (pass == Pass::forward) {
    result = at::mkldnn_convolution(x, weight, bias.defined() ? bias.contiguous() : bias, g.padding, g.stride,
                                    g.dilation, g.groups);
  } else {
    const std::array mask{pass == Pass::input_gradient, pass == Pass::weight_gradient, false};
    const auto gradients = kernel_of(at::native::mkldnn_convolution_backward_stub)(x, y, weight, g.padding, g.stride,
                                                                                   g.dilation, g.groups, mask);
    result = mask[0] ? std::get<0>(gradients) : std::get<1>(gradients);
    if (bias.defined()) result.movedim(1, -1).add_(bias);
  }
  return geometry.rank() == 1 ? result.squeeze_(2) : result;
}

}  // namespace mkldnn_ext
