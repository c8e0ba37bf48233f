// torch's own convolutions and linear layers, on our passes.
#include <ATen/ops/constant_pad_nd.h>

#include "ops/algorithm.h"
#include "ops/convolution.h"
#include "ops/node.h"
#include "runtime/routes.h"

namespace mkldnn_ext {
namespace {

using kernels::Pass;

// Inputs: activation, weight, bias. Saved: activation and weight, each only if the other's gradient needs it.
class ConvolutionBackward final : public KernelNode {
 public:
  ConvolutionBackward(Geometry geometry, bool transposed, const Tensor& input, const Tensor& weight, const Tensor& bias)
      : KernelNode("convolution", {input, weight, bias}),
        geometry_(std::move(geometry)),
        input_pass_{transposed ? Pass::forward : Pass::input_gradient, input.scalar_type(), thread_state.winograd},
        weight_pass_{Pass::weight_gradient, weight.scalar_type(), thread_state.winograd,
                     !weight.is_contiguous() && is_channels_last(weight)},
        bias_dtype_(bias.defined() ? bias.scalar_type() : at::kFloat) {
    save(weight.requires_grad() ? input : Tensor());
    save(input.requires_grad() ? weight : Tensor());
  }

 private:
  template <class T>
  std::array<T, 3> arranged(T grad, T input, T weight) const {
    if (input_pass_.pass == Pass::forward) return {input, grad, weight};
    return {grad, input, weight};
  }

  bool verifies_itself() const override { return true; }

  variable_list gradients(Tensor grad, const Operands& saved) override {
    const auto operands = arranged(Operand{grad}.prepared(), saved[0], saved[1]);
    variable_list result(3);
    if (wanted(1)) result[1] = convolve(geometry_, weight_pass_, operands);
    if (wanted(2)) result[2] = bias_gradient(operands[input_pass_.pass == Pass::forward].data, bias_dtype_);
    if (!wanted(0)) return result;
    // A clamp's derivative only zeroes values. If this gradient is added to another and the sum passes through the
    // activation's own backward, no harm is done.
    const Operand& x = saved[0];
    ConvolutionPass pass = input_pass_;
    pass.may_gate = pass.pass == Pass::input_gradient && x.act.kind == kernels::Act::clamp && x.affine &&
                    !x.affine->sample_stride && x.data.scalar_type() == at::kFloat && is_channels_last(x.data) &&
                    passes_unseen(0, x);
    result[0] = tagged_if_reordered(convolve(geometry_, pass, operands));
    return result;
  }

  variable_list dense_gradients(const Tensor& grad, const Operands& saved) override {
    const bool ordinary = is_ordinary(grad);
    const auto input = [&](int i) {
      const Tensor values = saved[i].data.defined() ? as_input(i, saved[i].values()) : Tensor();
      return ordinary || !values.defined() ? values : values.to(grad.scalar_type());
    };
    const auto operands = arranged(grad, input(0), input(1));
    const auto run = [&](const ConvolutionPass& pass) {
      return ordinary ? convolve_with_history(geometry_, pass, operands)
                      : convolve_dense(geometry_, pass.pass, operands);
    };
    at::DimVector others{0};
    for (int64_t d = 2; d < grad.dim(); d++) others.push_back(d);
    return {wanted(0) ? tagged_if_reordered(run(input_pass_)) : Tensor(), wanted(1) ? run(weight_pass_) : Tensor(),
            wanted(2) ? grad.sum(others, false, at::kFloat) : Tensor()};
  }

  const Geometry geometry_;
  const ConvolutionPass input_pass_, weight_pass_;
  const at::ScalarType bias_dtype_;
};

struct Layer {
  Tensor input, weight, bias;

  explicit Layer(Arguments a) : input(a[0].toTensor()), weight(a[1].toTensor()), bias(optional_tensor(a[2])) {}

  bool has_kernel_dtypes() const {
    return is_f32_or_bf16(input) && is_f32_or_bf16(weight) && (!bias.defined() || is_f32_or_bf16(bias));
  }

  // Under autocast, and at a converted model's bf16 weights, activations are bf16. Weights are cast only for the sake
  // of bf16 hardware, since our kernels compute in f32 anyway.
  void cast() {
    if (thread_state.autocast || (thread_state.in_model && weight.scalar_type() == at::kBFloat16)) {
      if (input.scalar_type() != at::kBFloat16) settle(input), input = input.to(at::kBFloat16);
    }
    if (thread_state.autocast && has_native_bf16()) weight = weight.to(at::kBFloat16);
  }

  Tensor run(const Geometry& g, bool transposed) const {
    check_convolution_dtypes("convolution", "the input", input.scalar_type(), weight.scalar_type());
    check_bias("convolution", bias, (transposed ? g.x : g.y)[1], input.scalar_type());
    settle(weight);
    const auto node = needs_history({input, weight, bias})
                          ? c10::make_intrusive<ConvolutionBackward>(g, transposed, input, weight, bias)
                          : nullptr;
    const Operand operand = operand_of(input);
    ConvolutionPass pass{transposed ? Pass::input_gradient : Pass::forward, input.scalar_type(), thread_state.winograd};
    pass.expects_norm = thread_state.in_model && node && !bias.defined();  // a batch norm makes a bias pointless
    Tensor result = convolve(g, pass, {operand, operand, {weight}}, bias);
    if (node) node->attach(result);
    return tagged_if_reordered(std::move(result));
  }
};

struct Parameters {
  at::DimVector stride, padding, dilation;
  int64_t groups;
  std::optional<at::DimVector> output_padding = std::nullopt;  // for a transposed convolution
};

Routed convolution(Layer layer, const Parameters& p, int64_t rank = 0) {
  if (!layer.has_kernel_dtypes()) return "the dtype is not float32 or bfloat16";
  if (rank && layer.weight.dim() != rank + 2) return "the weight has the wrong rank";
  if (layer.weight.numel() == 0) return "the weight is empty";
  if (layer.input.numel() == 0 && layer.input.size(0) != 0) return "the input is empty";
  if (rank && layer.input.dim() == rank + 1) {
    settle(layer.input);
    layer.input = layer.input.unsqueeze(0);
    const Routed batched = convolution(layer, p);
    return batched.result.defined() ? Routed(batched.result.squeeze(0)) : batched;
  }
  const auto x = layer.input.sizes(), w = layer.weight.sizes();
  const Geometry g = p.output_padding
                         ? Geometry::checked_transposed("convolution", x, w, p.padding, *p.output_padding, p.stride,
                                                        p.dilation, p.groups)
                         : Geometry::checked("convolution", x, w, p.padding, p.stride, p.dilation, p.groups);
  for (size_t d = 0; p.output_padding && d < g.rank(); d++) {
    if ((*p.output_padding)[d % p.output_padding->size()] >= g.stride[d]) return "output_padding reaches the stride";
  }
  layer.cast();
  return layer.run(g, p.output_padding.has_value());
}

template <int Rank>
Routed conv(Arguments a) {
  return convolution(Layer(a), {a[3].toDimVector(), a[4].toDimVector(), a[5].toDimVector(), a[6].toInt()}, Rank);
}

template <int Rank>
Routed conv_named_padding(Arguments a) {
  Layer layer(a);
  Parameters p{a[3].toDimVector(), at::DimVector(Rank, 0), a[5].toDimVector(), a[6].toInt()};
  if (a[4].toStringView() == "valid") return convolution(layer, p, Rank);
  const auto in_range = [](int64_t value) { return value > 0 && value <= INT32_MAX; };
  if (a[4].toStringView() != "same" || layer.weight.dim() != Rank + 2 || layer.input.dim() <= Rank ||
      std::ranges::any_of(p.stride, [](int64_t s) { return s != 1; }) || !std::ranges::all_of(p.dilation, in_range) ||
      (p.dilation.size() != 1 && p.dilation.size() != Rank)) {
    return "the padding is invalid";
  }
  at::DimVector extra;  // an even kernel needs one more position after the input than before it
  for (int d = Rank - 1; d >= 0; d--) {
    const int64_t total = (layer.weight.size(d + 2) - 1) * p.dilation[d % p.dilation.size()];
    p.padding[d] = total / 2;
    extra.append({0, total % 2});
  }
  if (std::ranges::max(extra) > 0) settle(layer.input), layer.input = at::constant_pad_nd(layer.input, extra);
  return convolution(layer, p, Rank);
}

template <int Rank>
Routed conv_transpose(Arguments a) {
  return convolution(
      Layer(a), {a[3].toDimVector(), a[4].toDimVector(), a[7].toDimVector(), a[6].toInt(), a[5].toDimVector()}, Rank);
}

Routed general_convolution(Arguments a) {
  return convolution(Layer(a), {a[3].toDimVector(), a[4].toDimVector(), a[5].toDimVector(), a[8].toInt(),
                                a[6].toBool() ? std::optional(a[7].toDimVector()) : std::nullopt});
}

// The public operator keeps a dense input's order. An MKLDNN result has no order to keep, so it stays channels-last.
Routed mkldnn_convolution(Arguments a) {
  const Layer layer(a);
  const Geometry g = Geometry::checked("mkldnn_convolution", layer.input.sizes(), layer.weight.sizes(),
                                       a[3].toDimVector(), a[4].toDimVector(), a[5].toDimVector(), a[6].toInt());
  check_convolution_dtypes("mkldnn_convolution", "self", layer.input.scalar_type(), layer.weight.scalar_type());
  return layer.run(g, false);
}

// A linear layer is a 1x1 convolution over a row of pixels.
Routed linear(Arguments a) {
  Layer layer(a);
  const Tensor &x = layer.input, &w = layer.weight;
  if (!layer.has_kernel_dtypes()) return "the dtype is not float32 or bfloat16";
  if (w.dim() != 2 || x.dim() < 1 || x.size(-1) != w.size(1) || x.numel() == 0 || w.numel() == 0 ||
      (layer.bias.defined() && layer.bias.sizes() != w.sizes().slice(0, 1))) {
    return "the shapes are unusual";
  }
  const int64_t rows = x.numel() / w.size(1);
  const bool bf16 = thread_state.autocast || x.scalar_type() == at::kBFloat16 || w.scalar_type() == at::kBFloat16;
  if (bf16 ? has_native_bf16() : rows < 64) return "torch's matrix product is as fast";
  layer.cast();
  at::DimVector sizes(x.sizes());
  sizes.back() = w.size(0);
  settle(x);
  settle(w);
  layer.input = x.reshape({1, rows, w.size(1)}).transpose(1, 2);
  layer.weight = w.unsqueeze(2);
  const Tensor y = layer.run(Geometry::checked("linear", x.sizes(), w.sizes(), {0}, {1}, {1}, 1), false);
  untag(y);
  return y.transpose(1, 2).view(sizes);
}

const RegisterRoutes registered{
    {"aten::conv1d", {conv<1>}},
    {"aten::conv2d", {conv<2>}},
    {"aten::conv3d", {conv<3>}},
    {"aten::conv1d.padding", {conv_named_padding<1>}},
    {"aten::conv2d.padding", {conv_named_padding<2>}},
    {"aten::conv3d.padding", {conv_named_padding<3>}},
    {"aten::conv_transpose1d", {conv_transpose<1>}},
    {"aten::conv_transpose2d.input", {conv_transpose<2>}},
    {"aten::conv_transpose3d.input", {conv_transpose<3>}},
    {"aten::convolution", {general_convolution, true}},
    {"aten::_convolution", {general_convolution, true}},
    {"mkldnn_ext::mkldnn_convolution", {mkldnn_convolution, true}},
    {"aten::linear", {linear}},
};

}  // namespace
}  // namespace mkldnn_ext
