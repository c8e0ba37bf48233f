// Layer norm over short rows, such as the channels of each pixel.
#include <ATen/ops/layer_norm.h>

#include "dispatch/capture.h"
#include "ops/node.h"

namespace mkldnn_ext {
namespace {

constexpr const char* kLayerNorm = "layer_norm";

// The rows of a matrix as the pixels of one sample.
kernels::Image rows_as_image(const Tensor& rows) {
  kernels::Image image = image_of(rows);
  image.size[2] = image.batch;
  image.batch = 1;
  return image;
}

// The moments are saved as an f32 matrix, with a row for each RowMoments.
constexpr int64_t kMomentFloats = sizeof(kernels::RowMoments) / sizeof(float);

kernels::RowMoments* moments_in(const Tensor& memory) {
  return static_cast<kernels::RowMoments*>(const_cast<void*>(memory.const_data_ptr()));
}

// `given` is x, the weight and the bias.
Tensor dense_layer_norm(variable_list given, at::IntArrayRef shape, double eps) {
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
    const Tensor grad = matrix_of(given, width);
    const Tensor x = matrix_of(saved[0], width);
    Tensor out = wanted(0) ? pooled(x.sizes(), x.scalar_type()) : Tensor();
    const std::vector<float> weight = channel_values(saved[1], width, 1);
    const Tensor moments = matrix_of(saved[3], kMomentFloats);
    std::vector<double> sums(2 * width);  // the weight's gradient, and then the bias's
    kernels::table().layer_norm_backward({rows_as_image(x), weight.data(), moments_in(moments), rows_as_image(out)},
                                         rows_as_image(grad), sums.data());
    variable_list result(3);
    if (wanted(0))
      result[0] = lazy(restrided(std::exchange(out, {}), given.sizes(), input_strides_, 0), input_strides_);
    for (const int i : {1, 2}) {
      if (!wanted(i)) continue;
      const at::ArrayRef<double> values = at::ArrayRef(sums).slice((i - 1) * width, width);
      result[i] = channel_tensor(values, saved[i].scalar_type()).view(shape_);
    }
    return result;
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    return differentiate(grad, {saved[0], saved[1], saved[2]},
                         [&](const variable_list& inputs) { return dense_layer_norm(inputs, shape_, eps_); });
  }

  Terms terms(size_t index, int64_t size, const Tensor& grad, const variable_list& saved) const override {
    Terms result = KernelNode::terms(index, size, grad, saved);
    if (index > 0) return result;
    const Tensor inverse_deviations = saved[3].select(1, kMomentFloats - 1);
    result.magnitude *= root_mean_square(inverse_deviations) * (saved[1].defined() ? root_mean_square(saved[1]) : 1);
    return result;
  }

  const at::DimVector shape_;
  const double eps_;
};

// Arguments: x, the normalised shape, the weight, the bias and eps.
class LayerNorm final : public Route {
 public:
  explicit LayerNorm(const RouteCall& call) : Route(call, kLayerNorm, Saves::other_tensors) {}

  Acceptance accepts() override {
    if (!is_f32_or_bf16(x_)) return "the dtype is not float32 or bfloat16";
    if (x_.numel() < 2 * kSmallestActivation) return "the tensor is small";
    if (std::ssize(shape_) > x_.dim() || x_.sizes().slice(x_.dim() - shape_.size()) != at::IntArrayRef(shape_))
      return "the shape does not match the input";
    // A row should fill half a vector, and stay in the L1 cache. Many rows have to share the cost of copying the
    // parameters.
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
    const double eps = arguments[4].toDouble();
    const Tensor x = matrix_of(x_, width_);
    const Tensor moments = pooled({x.size(0), kMomentFloats}, at::kFloat);
    Tensor out = pooled(x_.sizes(), x.scalar_type());
    const std::vector<float> weight = channel_values(weight_, width_, /*missing=*/1);
    const std::vector<float> bias = channel_values(bias_, width_);
    kernels::table().layer_norm({rows_as_image(x), weight.data(), moments_in(moments),
                                 rows_as_image(restrided(out, x.sizes(), x.strides(), 0))},
                                bias.data(), eps);
    const Tensor result = lazy(std::move(out), contiguous_strides(x_.sizes()));
    const variable_list inputs{x_, weight_, bias_};
    if (needs_history(inputs)) c10::make_intrusive<LayerNormBackward>(inputs, moments, shape_, eps)->attach(result);
    return result;
  }

  Terms terms() const override { return {weight_.defined() ? root_mean_square(weight_) : 1}; }

  const Tensor x_ = arguments[0].toTensor();
  const Tensor weight_ = optional_tensor(arguments[2]);
  const Tensor bias_ = optional_tensor(arguments[3]);
  const at::DimVector shape_ = arguments[1].toDimVector();
  const int64_t width_ = c10::multiply_integers(shape_);
};

const RegisterRoute<LayerNorm> layer_norm_route("layer_norm");

}  // namespace
}  // namespace mkldnn_ext
