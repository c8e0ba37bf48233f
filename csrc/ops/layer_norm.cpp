// Layer norm over short rows, such as the channels of each pixel.
#include <ATen/ops/layer_norm.h>

#include "dispatch/capture.h"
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
    const int64_t width = c10::multiply_integers(shape_);
    const Tensor grad = matrix_of(given, width), x = matrix_of(saved[0], width);
    Tensor out = wanted(0) ? pooled(x.sizes(), x.scalar_type()) : Tensor();
    const std::vector<float> weight = channel_values(saved[1], width, 1);
    const Tensor moments = matrix_of(saved[3], 3);
    std::vector<double> sums(2 * width);
    kernels::table().layer_norm_backward({sample_of(x), weight.data(), moments_in(moments), sample_of(out)},
                                         sample_of(grad), sums.data());
    variable_list result(3);
    if (wanted(0))
      result[0] = lazy(restrided(std::exchange(out, {}), given.sizes(), input_strides_, 0), input_strides_);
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

class LayerNorm final : public Route {
 public:
  explicit LayerNorm(const RouteCall& call) : Route(call, kLayerNorm, Saves::own) {}

  Acceptance accepts() override {
    if (!is_f32_or_bf16(x_)) return "the dtype is not float32 or bfloat16";
    if (x_.numel() < 2 * kSmallestActivation) return "the tensor is small";
    if (std::ssize(shape_) > x_.dim() || x_.sizes().slice(x_.dim() - shape_.size()) != at::IntArrayRef(shape_))
      return "the shape does not match the input";
    if (width_ < 8 || width_ > 4096 || x_.numel() < 64 * width_) return "the rows are few, or very short or long";
    for (const Tensor* t : {&weight_, &bias_}) {
      if (!t->defined()) continue;
      if (t->sizes() != at::IntArrayRef(shape_)) return "a parameter does not match the shape";
      if ((t->scalar_type() != at::kFloat && t->dtype() != x_.dtype()) ||
          (weight_.defined() && t->dtype() != weight_.dtype()))
        return "the dtypes are mixed";
    }
    return {};
  }

 private:
  Tensor run() override {
    const double eps = a[4].toDouble();
    const Tensor x = matrix_of(x_, width_), moments = pooled({x.size(0), 3}, at::kFloat);
    Tensor out = pooled(x_.sizes(), x.scalar_type());
    const std::vector<float> gain = channel_values(weight_, width_, 1), offset = channel_values(bias_, width_);
    kernels::table().layer_norm(
        {sample_of(x), gain.data(), moments_in(moments), sample_of(restrided(out, x.sizes(), x.strides(), 0))},
        offset.data(), eps);
    const Tensor result = lazy(std::move(out), contiguous_strides(x_.sizes()));
    const variable_list inputs{x_, weight_, bias_};
    if (needs_history(inputs)) c10::make_intrusive<LayerNormBackward>(inputs, moments, shape_, eps)->attach(result);
    return result;
  }

  Terms terms() const override { return {weight_.defined() ? root_mean_square(weight_) : 1}; }

  const Tensor x_ = a[0].toTensor(), weight_ = optional_tensor(a[2]), bias_ = optional_tensor(a[3]);
  const at::DimVector shape_ = a[1].toDimVector();
  const int64_t width_ = c10::multiply_integers(shape_);
};

const RegisterRoute<LayerNorm> layer_norm_route("layer_norm");

}  // namespace
}  // namespace mkldnn_ext
