// Layer norm over short rows, such as the channels of each pixel.
#include <ATen/ops/layer_norm.h>

#include "ops/node.h"

namespace mkldnn_ext {
namespace {

constexpr const char* kLayerNorm = "layer_norm";

// The rows as the pixels of one sample.
kernels::Image sample_of(const Tensor& rows) {
  kernels::Image image = image_of(rows);
  image.size[2] = std::exchange(image.batch, 1);
  return image;
}

kernels::RowMoments* moments_in(const Tensor& memory) {
  return static_cast<kernels::RowMoments*>(const_cast<void*>(memory.const_data_ptr()));
}

// `given` is x, the weight and the bias.
Tensor dense_norm(variable_list given, at::IntArrayRef shape, double eps) {
  for (Tensor& t : given) t = t.defined() ? t.to(given[0].scalar_type()) : t;
  return at::layer_norm(given[0], shape, given[1], given[2], eps);
}

// Inputs and saved: x, weight, bias. The rows' moments are saved too.
class LayerNormBackward final : public KernelNode {
 public:
  LayerNormBackward(const variable_list& inputs, const Tensor& moments, at::DimVector shape, double eps)
      : KernelNode(kLayerNorm, inputs), shape_(std::move(shape)), eps_(eps) {
    input_strides_ = contiguous_strides(inputs[0].sizes());
    for (const Tensor& t : inputs) save(t);
    save(moments);
  }

 private:
  variable_list gradients(Tensor given, const variable_list& saved) override {
    const Trace trace(kLayerNorm, "backward", "fused", given);
    const int64_t width = c10::multiply_integers(shape_);
    const Tensor grad = matrix_of(given, width), x = matrix_of(saved[0], width);
    const Tensor out = wanted(0) ? pooled(x.sizes(), x.scalar_type()) : Tensor();
    const std::vector<float> weight = channel_values_or(saved[1], width, 1);
    std::vector<double> sums(2 * width);
    kernels::table().layer_norm_backward({sample_of(x), weight.data(), moments_in(saved[3]), sample_of(out)},
                                         sample_of(grad), sums.data());
    variable_list result(3);
    if (wanted(0)) result[0] = restrided(out, given.sizes(), input_strides_, 0);
    for (const int i : {1, 2}) {
      if (wanted(i))
        result[i] =
            channel_tensor(at::ArrayRef(sums).slice((i - 1) * width, width), saved[i].scalar_type()).view(shape_);
    }
    return result;
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    return differentiate(grad, {saved[0], saved[1], saved[2]},
                         [&](const variable_list& in) { return dense_norm(in, shape_, eps_); });
  }

  Terms terms(size_t index, int64_t size, const Tensor& grad, const variable_list& saved) const override {
    Terms result = KernelNode::terms(index, size, grad, saved);
    if (index == 0)
      result.magnitude *=
          root_mean_square(saved[3].select(1, 2)) * (saved[1].defined() ? root_mean_square(saved[1]) : 1);
    return result;
  }

  const at::DimVector shape_;
  const double eps_;
};

Routed layer_norm(Arguments a) {
  const variable_list inputs{a[0].toTensor(), optional_tensor(a[2]), optional_tensor(a[3])};
  const Tensor &input = inputs[0], &weight = inputs[1], &bias = inputs[2];
  const at::DimVector shape = a[1].toDimVector();
  const double eps = a[4].toDouble();
  if (!is_f32_or_bf16(input)) return "the dtype is not float32 or bfloat16";
  if (input.numel() < 2 * kSmallestActivation) return "the tensor is small";
  if (std::ssize(shape) > input.dim() || input.sizes().slice(input.dim() - shape.size()) != at::IntArrayRef(shape))
    return "the shape does not match the input";
  const int64_t width = c10::multiply_integers(shape);
  if (width < 8 || width > 4096 || input.numel() < 64 * width) return "the rows are few, or very short or long";
  for (const Tensor* t : {&weight, &bias}) {
    if (!t->defined()) continue;
    if (t->sizes() != at::IntArrayRef(shape)) return "a parameter does not match the shape";
    if ((t->scalar_type() != at::kFloat && t->dtype() != input.dtype()) ||
        (weight.defined() && t->dtype() != weight.dtype()))
      return "the dtypes are mixed";
  }
  if (has_saved_tensor_hooks()) return "saved-tensor hooks are on";

  std::optional<Trace> trace(std::in_place, kLayerNorm, "forward", "fused", input);
  const Tensor x = matrix_of(input, width);
  const Tensor out = pooled(x.sizes(), x.scalar_type()), moments = pooled({x.size(0), 3}, at::kFloat);
  const std::vector<float> gain = channel_values_or(weight, width, 1), offset = channel_values_or(bias, width, 0);
  kernels::table().layer_norm({sample_of(x), gain.data(), moments_in(moments), sample_of(out)}, offset.data(), eps);
  Tensor result = restrided(out, input.sizes(), contiguous_strides(input.sizes()), 0);
  trace.reset();
  if (verifying(kLayerNorm)) {
    const at::NoGradGuard no_grad;
    verify(kLayerNorm, "forward", {input}, result,
           dense_norm({x.to(at::kDouble).view(input.sizes()), weight, bias}, shape, eps),
           {weight.defined() ? root_mean_square(weight) : 1});
  }
  if (needs_history(inputs)) c10::make_intrusive<LayerNormBackward>(inputs, moments, shape, eps)->attach(result);
  return result;
}

const RegisterRoutes layer_norm_routes{{"aten::layer_norm", {layer_norm}}};

}  // namespace
}  // namespace mkldnn_ext
