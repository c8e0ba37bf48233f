// A linear layer is a 1x1 convolution over a row of pixels.
#include "ops/conv/layer.h"
#include "ops/matrices.h"

namespace mkldnn_ext {
namespace {

using kernels::Pass;

// Inputs: x, weight, bias. Saved: x and the weight, each only if the other's gradient needs it.
class LinearBackward final : public KernelNode {
 public:
  LinearBackward(Geometry geometry, const Layer& layer)
      : KernelNode("linear", {layer.input, layer.trained, layer.bias}),
        geometry_(std::move(geometry)),
        x_sizes_(layer.input.sizes()),
        weight_pass_(layer.weight_pass(false)),
        bias_dtype_(layer.bias.defined() ? layer.bias.scalar_type() : at::kFloat) {
    weight_pass_.is_linear = true;
    input_strides_ = is_column_major(layer.input) ? Strides(layer.input.strides()) : contiguous_strides(x_sizes_);
    save(layer.weight.requires_grad() ? layer.input : Tensor());
    save(layer.input.requires_grad() ? layer.weight : Tensor());
  }

 private:
  bool checks_itself() const override { return true; }

  variable_list gradients(Tensor grad, const variable_list& saved) override {
    const ConvolutionOperands operands{as_pixels(grad), wanted(1) ? as_pixels(saved[0]) : ConvolutionInput(),
                                       wanted(0) ? as_filters(saved[1]) : Tensor()};
    variable_list result(3);
    if (wanted(1)) {
      result[1] = as_rows(convolve(geometry_, weight_pass_, operands), at::IntArrayRef(geometry_.weight).slice(0, 2));
    }
    if (wanted(2)) result[2] = bias_gradient(operands.y.expression, bias_dtype_, /*is_linear=*/true);
    if (wanted(0)) {
      Tensor rows = as_rows(
          convolve(geometry_,
                   {.pass = Pass::input_gradient, .dtype = grad.scalar_type(), .flags = flags_, .is_linear = true},
                   operands),
          x_sizes_);
      result[0] = result_of(std::move(rows), input_strides_);
    }
    return result;
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    const auto matrix = [](const Tensor& t) { return t.to(at::kFloat).reshape({-1, t.size(-1)}); };
    const Tensor rows = matrix(grad);
    return {wanted(0) ? rows.mm(matrix(saved[1])).view(x_sizes_) : Tensor(),
            wanted(1) ? rows.t().mm(matrix(saved[0])) : Tensor(), wanted(2) ? rows.sum(0) : Tensor()};
  }

  const Geometry geometry_;
  const at::DimVector x_sizes_;
  ConvolutionPass weight_pass_;
  const at::ScalarType bias_dtype_;
};

class Linear final : public Route {
 public:
  explicit Linear(const RouteCall& call) : Route(call, nullptr, Saves::other_tensors) {}

  Acceptance accepts() override {
    const auto& [x, w, bias, trained] = layer_;
    if (!layer_.has_kernel_dtypes()) return "the dtype is not float32 or bfloat16";
    if (w.dim() != 2 || x.dim() < 1 || x.size(-1) != w.size(1) || x.numel() == 0 || w.numel() == 0 ||
        !w.is_contiguous() || (bias.defined() && bias.sizes() != w.sizes().slice(0, 1))) {
      return "the shapes are unusual";
    }
    const int64_t rows = x.numel() / w.size(1);
    const bool bf16 = route_state.autocast || x.scalar_type() == at::kBFloat16 || w.scalar_type() == at::kBFloat16;
    const kernels::Machine machine = kernels::this_machine();
    const bool emulated = bf16 && machine.onednn_bf16_forward == 0;  // torch's own is then very slow
    // With few rows the time goes into moving the weights. Then we gain only by a large weight's gradient, whose pages
    // come from the pool.
    const bool few_rows = needs_history(w) ? rows <= 2 || (rows < 32 && w.numel() < 1 << 19) : rows < 64;
    if (flags.onednn || (bf16 && machine.bf16_matrix_instructions) ||
        (!emulated && (few_rows || std::min(w.size(0), w.size(1)) == 1)))
      return "torch's matrix product is as fast";
    // Whether stock folds these dimensions into a matrix, and so the gradient's strides, differs between its versions.
    if (x.dim() > 2 && !x.is_contiguous() && is_column_major(x) && needs_history(x) && !w.requires_grad())
      return "the weight is frozen and the input is transposed";
    return {};
  }

 private:
  Tensor run() override {
    const auto& [x, w, bias, trained] = layer_;
    layer_.cast();
    if (!matrix_strides(x)) layer_.input = x.contiguous();  // stock saves a copy too, so x may be written afterwards
    layer_.check_dtypes("linear", w.size(0));
    const int64_t rows = x.numel() / w.size(1);
    const Geometry g = linear_geometry(rows, w.sizes());
    const auto node = needs_history({x, w, bias}) ? c10::make_intrusive<LinearBackward>(g, layer_) : nullptr;
    at::DimVector sizes(x.sizes());
    sizes.back() = w.size(0);
    Tensor result =
        as_rows(convolve(g, {.pass = Pass::forward, .dtype = x.scalar_type(), .flags = flags, .is_linear = true},
                         {{}, as_pixels(x), as_filters(w)}, bias),
                sizes);
    result = result_of(std::move(result), contiguous_strides(sizes));
    if (node) node->attach(result);
    return result;
  }

  Layer layer_{arguments};
};

const RegisterRoute<Linear> linear_route("linear");

}  // namespace
}  // namespace mkldnn_ext
