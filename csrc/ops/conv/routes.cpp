// torch's own convolutions, on our passes.
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/constant_pad_nd.h>

#include "kernels/conv/planner/planner.h"
#include "lazy/scope.h"
#include "ops/conv/layer.h"
#include "ops/norm.h"

namespace mkldnn_ext {
namespace {

using kernels::Pass;

// Inputs: activation, weight, bias. Saved: activation and weight, each only if the other's gradient needs it.
class ConvolutionBackward final : public KernelNode {
 public:
  ConvolutionBackward(Geometry geometry, bool transposed, const Layer& layer, at::MemoryFormat format)
      : KernelNode("convolution", {layer.input, layer.trained, layer.bias}),
        geometry_(std::move(geometry)),
        input_pass_{transposed ? Pass::forward : Pass::input_gradient, layer.input.scalar_type(), flags,
                    format != at::MemoryFormat::Contiguous},
        weight_pass_(layer.weight_pass(input_pass_.channels_last)),
        weight_strides_(strides_in(geometry_.weight, format)),
        bias_dtype_(layer.bias.defined() ? layer.bias.scalar_type() : at::kFloat) {
    input_strides_ = strides_in(layer.input.sizes(), format);
    save(layer.weight.requires_grad() ? layer.input : Tensor());
    save(layer.input.requires_grad() ? layer.weight : Tensor());
  }

 private:
  template <class T>
  std::array<T, 3> arranged(T grad, T input, T weight) const {
    if (input_pass_.pass == Pass::forward) return {input, grad, weight};
    return {grad, input, weight};
  }

  bool verifies_itself() const override { return true; }

  bool reads_formulas() const override { return true; }

  // Whether the passes had better follow a norm's formula as they read, than have it written out first.
  bool follows(const Recipe& formula, const Factor& x, const Factor& weight) const {
    const auto cost = [&](const Factor& grad) {
      const auto operands = arranged(grad, x, weight);
      if (wanted(0) && wanted(1)) return cost_of_both(geometry_, input_pass_, weight_pass_, operands);
      return wanted(0) || wanted(1) ? cost_of(geometry_, wanted(0) ? input_pass_ : weight_pass_, operands) : 0;
    };
    const Tensor& data = formula.main.data;
    return cost(Factor(formula)) <
           cost(Operand{data}) + kernels::cost_of_writing(data.numel(), 2, kernels::machine_for(kernels::table()));
  }

  variable_list gradients(Tensor given, const variable_list& saved) override {
    const Factor x = saved[0].defined() ? Factor::of(saved[0]) : Factor();
    const Factor weight = wanted(0) ? memory_of(saved[1]) : Operand{};
    Recipe grad = recipe_of(given).value_or(Recipe{});
    if (!grad.has_residual() || !grad.known<GradientSums>()) {
      grad = {consume(given), {}, grad.fact};
    } else if (given.reset(); !follows(grad, x, weight)) {
      const Trace trace("norm", "apply", "fused", grad.main.data);
      Tensor out = reuse_or_allocate(grad.residual);
      kernels::table().apply(Factor(grad).source(), {}, {}, image_of(out));
      grad = {{std::move(out)}, {}, grad.fact};
    }
    variable_list result(3);
    if (wanted(2)) result[2] = bias_gradient(grad, bias_dtype_);
    const auto operands = arranged(Factor(grad), x, weight);
    if (wanted(0)) {
      ConvolutionPass pass = input_pass_;
      pass.may_fuse =
          pass.pass == Pass::input_gradient && x.affine && is_channels_last(x.data) && may_relieve(0, saved[0], x);
      Recipe values;
      if (wanted(1)) {
        std::tie(values, result[1]) = convolve_both(geometry_, pass, weight_pass_, operands);
      } else {
        values = convolve(geometry_, pass, operands);
      }
      if (values.known<GradientSums>()) relieve(0);
      result[0] = deferred(std::move(values), input_strides_);
    } else if (wanted(1)) {
      result[1] = convolve(geometry_, weight_pass_, operands).main.data;
    }
    if (wanted(1)) result[1] = restrided(result[1], geometry_.weight, weight_strides_, 0);
    return result;
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    auto operands = arranged(grad, saved[0], saved[1]);
    const bool ordinary = std::ranges::all_of(operands, [](const Tensor& t) { return !t.defined() || is_ordinary(t); });
    for (Tensor& t : operands) t = ordinary || !t.defined() ? t : t.to(at::kFloat);
    const auto run = [&](const ConvolutionPass& pass) {
      return ordinary ? convolve_with_history(geometry_, pass, operands)
                      : convolve_dense(geometry_, pass.pass, operands);
    };
    at::DimVector others{0};
    for (int64_t d = 2; d < grad.dim(); d++) others.push_back(d);
    return {wanted(0) ? run(input_pass_) : Tensor(), wanted(1) ? run(weight_pass_) : Tensor(),
            wanted(2) ? grad.sum(others, false, at::kFloat) : Tensor()};
  }

  const Geometry geometry_;
  const ConvolutionPass input_pass_, weight_pass_;
  const Strides weight_strides_;
  const at::ScalarType bias_dtype_;
};

// The order of stock's result and gradients, which depends on the backend that it would choose.
at::MemoryFormat stock_format(const Layer& layer, const Geometry& g, bool transposed) {
  // Stock makes a sequence contiguous, and then treats it as an image of one row.
  if (g.rank() == 1 && layer.weight.is_contiguous()) return at::MemoryFormat::Contiguous;
  const Tensor weight = g.rank() == 1 ? layer.weight.detach().unsqueeze(2) : layer.weight;
  const auto is_plain = [](const Tensor& t) { return t.suggest_memory_format() == at::MemoryFormat::Contiguous; };
  if (is_plain(layer.input) && is_plain(weight)) return at::MemoryFormat::Contiguous;
  const auto symbolic = [](at::IntArrayRef values) { return c10::fromIntArrayRefKnownNonNegative(values); };
  const at::DimVector none(g.rank(), 0);
  const auto backend =
      at::native::select_conv_backend(layer.input, layer.weight, std::nullopt, symbolic(g.stride), symbolic(g.padding),
                                      symbolic(g.dilation), transposed, symbolic(none), g.groups, std::nullopt);
  return at::native::_determine_backend_memory_format(g.rank() == 1 ? weight : layer.input, weight, backend);
}

Tensor run(const Layer& layer, const Geometry& g, bool transposed) {
  const auto& [input, weight, bias, trained] = layer;
  const auto sizes = g.sizes_of(transposed ? Pass::input_gradient : Pass::forward);
  layer.check_dtypes("convolution", sizes[1]);
  const auto format = stock_format(layer, g, transposed);
  const auto node = needs_history({input, weight, bias})
                        ? c10::make_intrusive<ConvolutionBackward>(g, transposed, layer, format)
                        : nullptr;
  const Factor operand = Factor::of(input);
  ConvolutionPass pass{transposed ? Pass::input_gradient : Pass::forward, input.scalar_type(), flags};
  // A norm seldom follows a bias, but the moments cost little beside a long sum.
  pass.expects_norm = in_model() && flags.fusion && node && (!bias.defined() || weight.numel() >= 256 * sizes[1]);
  Tensor result = deferred(convolve(g, pass, {operand, operand, memory_of(weight)}, bias), strides_in(sizes, format));
  if (node) node->attach(result);
  return result;
}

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
  const bool f32 =
      !route_state.autocast && layer.input.scalar_type() == at::kFloat && layer.weight.scalar_type() == at::kFloat;
  if (f32 && !flags.onednn && !p.output_padding && g.groups == 1 && g.window().is_pointwise() &&
      layer.input.numel() == g.x[1] && layer.weight.numel() >= 1 << 19)
    return "torch's product of a matrix and a vector is as fast";
  layer.cast();
  return run(layer, g, p.output_padding.has_value());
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
  if (std::ranges::max(extra) > 0) layer.input = at::constant_pad_nd(layer.input, extra);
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

Routed mkldnn_convolution(Arguments a) {
  const Layer layer(a);
  const Geometry g = Geometry::checked("mkldnn_convolution", layer.input.sizes(), layer.weight.sizes(),
                                       a[3].toDimVector(), a[4].toDimVector(), a[5].toDimVector(), a[6].toInt());
  check_convolution_dtypes("mkldnn_convolution", "self", layer.input.scalar_type(), layer.weight.scalar_type());
  return run(layer, g, false);
}

const RegisterRoutes convolution_routes{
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
};

}  // namespace
}  // namespace mkldnn_ext
