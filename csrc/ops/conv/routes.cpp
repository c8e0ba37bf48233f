// torch's own convolutions, on our passes.
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/constant_pad_nd.h>

#include "kernels/conv/planner/planner.h"
#include "lazy/scope.h"
#include "ops/conv/layer.h"

namespace mkldnn_ext {
namespace {

using kernels::Pass;

// Writes an input out, unless the kernels had better evaluate it as they read. `cycles` is their time for an input.
void write_if_faster(ConvolutionInput& input, const std::function<double(const ConvolutionInput&)>& cycles,
                     bool sums = false) {
  const double writing = kernels::cost_of_writing(input.expression->grid.numel(), {input.cost.terms, input.cost.effort},
                                                  kernels::this_machine());
  if (cycles(input) < cycles(input.as_plain()) + writing) return;
  if (sums) gradient_sums(input.expression, nullptr, {}, /*writes=*/true);
  materialized(input.expression);
  input.cost = {};
}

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

  // The input is a residual block's result, and this layer is its first reader. So its gradient is the last to be
  // added.
  bool follows_residual_block = false;

 private:
  template <class Operands, class T>
  Operands arranged(T grad, T input, const Tensor& weight) const {
    if (input_pass_.pass == Pass::forward) return {std::move(input), std::move(grad), weight};
    return {std::move(grad), std::move(input), weight};
  }

  bool checks_itself() const override { return true; }
  bool has_fused_derivatives() const override { return true; }

  variable_list gradients(Tensor given, const variable_list& saved) override {
    const ConvolutionInput x = saved[0].defined() ? expression_of(saved[0]) : ConvolutionInput();
    const Tensor weight = wanted(0) ? values_of(saved[1]) : Tensor();
    ConvolutionInput grad = consume(given);
    const auto cycles = [&](const ConvolutionInput& candidate) {
      const auto operands = arranged<ConvolutionOperands>(candidate, x, weight);
      if (wanted(0) && wanted(1)) return cycles_of_both(geometry_, input_pass_, weight_pass_, operands);
      return wanted(0) || wanted(1) ? cycles_of(geometry_, wanted(0) ? input_pass_ : weight_pass_, operands) : 0;
    };
    variable_list result(3);
    if (grad.cost.terms) write_if_faster(grad, cycles, wanted(2));
    if (wanted(2)) {
      result[2] = bias_gradient(grad.expression, bias_dtype_);
      grad.cost = read_cost(grad.expression);
    }

    const auto operands = arranged<ConvolutionOperands>(grad, x, weight);
    if (wanted(0)) result[0] = lazy(input_gradient(operands, result[1]), input_strides_);
    if (wanted(1) && !result[1].defined()) result[1] = convolve(geometry_, weight_pass_, operands).memory;
    if (wanted(1)) result[1] = restrided(result[1], geometry_.weight, weight_strides_, 0);
    return result;
  }

  // If x is an activation's result that nothing else has read, the gradient is likely to go through its derivative
  // next. So it is left pending, for its reader to run with that epilogue. A pass that gives the weight gradient too
  // cannot wait. It runs with the likely epilogue, and runs again if the reader wants another.
  Expression input_gradient(const ConvolutionOperands& operands, Tensor& weight_gradient) const {
    // A hook may update the weights before the reader comes, so a pending pass has a copy, which has to be worth
    // making.
    const double x_over_weight = 1.0 * c10::multiply_integers(geometry_.x) / operands.weight.numel();
    const bool may_wait = may_be_lazy() && x_over_weight >= 1 && !is_borrowed(operands.y.expression);
    // A residual block's sums are worth the copy and a separate pass only where they would wait for memory.
    const bool is_far = c10::multiply_integers(geometry_.x) >= cache_floats() * thread_count();
    if (follows_residual_block && may_wait && is_far && x_over_weight >= 4) return pending_input_gradient(operands);
    const Expression& x = operands.x.expression;
    std::optional<EpilogueForm> likely;
    if (input_pass_.pass == Pass::input_gradient && x && operands.x.cost.terms && x->recorded_reads == 1) {
      const Graph graph(x);
      if (auto form = FastForm::of(x); form && suits_epilogue(*form)) likely.emplace(*std::move(form));
    }
    const bool activates = likely && likely->activation.act.kind != kernels::Act::none;
    if (likely && (activates ? !may_wait : !likely->activation.is_norm)) likely.reset();

    ConvolutionPass pass = input_pass_;
    pass.epilogue = likely ? &*likely : nullptr;
    if (auto both = wanted(1) ? convolve_both(geometry_, pass, weight_pass_, operands) : std::nullopt) {
      Computed& done = both->first;
      weight_gradient = std::move(both->second);
      if (!activates || !done.facts.sums) return buffer(std::move(done));
      return pending_input_gradient(operands, {{std::move(done), std::move(likely->activation)}});
    }
    return likely && activates ? pending_input_gradient(operands) : buffer(convolve(geometry_, pass, operands));
  }

  // `guess` is a result that went through the derivative of that activation.
  Expression pending_input_gradient(const ConvolutionOperands& operands,
                                    std::optional<std::pair<Computed, FastForm>> guess = {}) const {
    const ConvolutionOperands kept{operands.y, {}, reordered(operands.weight, preserved_strides(operands.weight))};
    return pending(
        [geometry = geometry_, pass = input_pass_, kept, guess = std::move(guess),
         module = running_module](const EpilogueForm* epilogue) {
          if (guess && epilogue && !epilogue->residual && epilogue->activation.is_same(guess->second))
            return guess->first;
          const NoRoutingGuard no_routing;
          const BelowAutogradGuard below_autograd;
          const Override same_module(running_module, module);
          ConvolutionPass fused = pass;
          fused.epilogue = epilogue && suits_epilogue(epilogue->activation) ? epilogue : nullptr;
          return convolve(geometry, fused, kept);
        },
        geometry_.x, input_pass_.dtype);
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    auto operands = arranged<std::array<Tensor, 3>>(grad, saved[0], saved[1]);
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
  // Stock makes a sequence contiguous, and then treats it as an image of one row. If it is contiguous already, it keeps
  // the strides of its dimensions of size 1, and those may make the image channels-last.
  const auto as_stock_sees = [&](const Tensor& t, bool is_input) {
    if (g.rank() != 1) return t;
    at::DimVector sizes(t.sizes());
    Strides strides = is_input && !t.is_contiguous() ? contiguous_strides(sizes) : Strides(t.strides());
    strides.insert(strides.begin() + 2, sizes[2] * strides[2]);
    sizes.insert(sizes.begin() + 2, 1);
    return restrided(t, sizes, strides, 0);
  };
  const Tensor input = as_stock_sees(layer.input, true), weight = as_stock_sees(layer.weight, false);
  const auto is_plain = [](const Tensor& t) { return t.suggest_memory_format() == at::MemoryFormat::Contiguous; };
  if (is_plain(input) && is_plain(weight)) return at::MemoryFormat::Contiguous;
  const auto symbolic = [](at::IntArrayRef values) { return c10::fromIntArrayRefKnownNonNegative(values); };
  const at::DimVector none(g.rank(), 0);
  const auto backend =
      at::native::select_conv_backend(layer.input, layer.weight, std::nullopt, symbolic(g.stride), symbolic(g.padding),
                                      symbolic(g.dilation), transposed, symbolic(none), g.groups, std::nullopt);
  return at::native::_determine_backend_memory_format(input, weight, backend);
}

Tensor run_layer(const Layer& layer, const Geometry& g, bool transposed) {
  const auto& [input, weight, bias, trained] = layer;
  const auto sizes = g.sizes_of(transposed ? Pass::input_gradient : Pass::forward);
  layer.check_dtypes("convolution", sizes[1]);
  const auto format = stock_format(layer, g, transposed);
  const auto node = needs_history({input, weight, bias})
                        ? c10::make_intrusive<ConvolutionBackward>(g, transposed, layer, format)
                        : nullptr;
  Expression values = expression_of(input);
  if (node && !transposed) node->follows_residual_block = values->recorded_reads == 1 && ends_residual_block(values);
  ConvolutionInput x = std::move(values);
  const Tensor filters = values_of(weight);
  ConvolutionPass pass{transposed ? Pass::input_gradient : Pass::forward, input.scalar_type(), flags};
  // A norm seldom follows a bias, but the moments cost little beside a long sum.
  pass.expects_norm = in_model() && flags.fusion && node && (!bias.defined() || weight.numel() >= 256 * sizes[1]);
  if (!x.cost.is_fast) {
    write_if_faster(x, [&](const ConvolutionInput& candidate) {
      const ConvolutionInput other = candidate.as_plain();
      const ConvolutionOperands operands{transposed ? candidate : other, transposed ? other : candidate, filters};
      return cycles_of(g, pass, operands) +
             (needs_history(weight) ? cycles_of(g, layer.weight_pass(false), operands) : 0);
    });
  }
  Tensor result = lazy(buffer(convolve(g, pass, {x, x, filters}, bias)), strides_in(sizes, format));
  if (node) node->attach(result);
  return result;
}

// Every one of torch's convolutions, whose arguments are found by name.
class Convolution final : public Route {
 public:
  explicit Convolution(const RouteCall& call) : Route(call, nullptr, Saves::other_tensors) {}

  Acceptance accepts() override {
    Tensor &input = layer_.input, &weight = layer_.weight;
    if (!layer_.has_kernel_dtypes()) return "the dtype is not float32 or bfloat16";
    if (rank && weight.dim() != rank + 2) return "the weight has the wrong rank";
    if (weight.numel() == 0) return "the weight is empty";
    if (input.numel() == 0 && input.size(0) != 0) return "the input is empty";
    const at::DimVector stride = named("stride").toDimVector(), dilation = named("dilation").toDimVector();
    const int64_t groups = named("groups").toInt();
    at::DimVector padding(rank, 0);
    if (!named("padding").isString()) {
      padding = named("padding").toDimVector();
    } else if (named("padding").toStringView() != "valid" && !pad_to_same_size(stride, dilation, padding)) {
      return "the padding is invalid";
    }
    if (is_unbatched_) input = input.unsqueeze(0);
    if (transposed_) {
      const at::DimVector extra = named("output_padding").toDimVector();
      g_ = Geometry::checked_transposed("convolution", input.sizes(), weight.sizes(), padding, extra, stride, dilation,
                                        groups);
      for (size_t d = 0; d < g_->rank(); d++) {
        if (extra[d % extra.size()] >= g_->stride[d]) return "output_padding reaches the stride";
      }
    } else {
      g_ = Geometry::checked("convolution", input.sizes(), weight.sizes(), padding, stride, dilation, groups);
    }
    const bool f32 = !route_state.autocast && input.scalar_type() == at::kFloat && weight.scalar_type() == at::kFloat;
    return f32 && !flags.onednn && groups == 1 ? why_stock_is_as_fast() : nullptr;
  }

 private:
  // The limits are from benchmarks/shapes.py.
  const char* why_stock_is_as_fast() const {
    const Tensor &x = layer_.input, &weight = layer_.weight;
    const kernels::Window window = g_->window();
    if (!transposed_ && window.is_pointwise() && x.numel() == g_->x[1] && weight.numel() >= 1 << 19)
      return "torch's product of a matrix and a vector is as fast";
    if (kernels::volume(window.dilation) > 1 && !window.is_pointwise()) return nullptr;
    if (!transposed_ && g_->rank() == 1 && window.stride[2] == 1 && x.size(1) >= 32 * g_->y[1] &&
        g_->products() <= 24 * x.numel() && x.numel() >= 1 << 19 && may_choose() && !is_lazy(x) && x.is_contiguous())
      return "torch's kernel is as fast as changing the input's order";
    return nullptr;
  }

  const c10::IValue& named(std::string_view name) const { return arguments[*op.schema().argumentIndexWithName(name)]; }

  // An even kernel needs one more position after the input than before it.
  bool pad_to_same_size(at::IntArrayRef stride, at::IntArrayRef dilation, at::DimVector& padding) {
    const auto in_range = [](int64_t value) { return value > 0 && value <= INT32_MAX; };
    if (named("padding").toStringView() != "same" || layer_.input.dim() <= rank ||
        std::ranges::any_of(stride, [](int64_t s) { return s != 1; }) || !std::ranges::all_of(dilation, in_range) ||
        (dilation.size() != 1 && std::ssize(dilation) != rank)) {
      return false;
    }
    at::DimVector extra;
    for (int64_t d = rank - 1; d >= 0; d--) {
      const int64_t total = (layer_.weight.size(d + 2) - 1) * dilation[d % dilation.size()];
      padding[d] = total / 2;
      extra.append({0, total % 2});
    }
    if (std::ranges::max(extra) > 0) layer_.input = at::constant_pad_nd(layer_.input, extra);
    return true;
  }

  Tensor run() override {
    layer_.cast();
    const Tensor result = run_layer(layer_, *g_, transposed_);
    return is_unbatched_ ? result.squeeze(0) : result;
  }

  Layer layer_{arguments};
  const bool is_unbatched_ = rank && layer_.input.dim() == rank + 1;
  const bool transposed_ = rank ? is_transposed : named("transposed").toBool();
  std::optional<Geometry> g_;
};

class MkldnnConvolution final : public Route {
 public:
  explicit MkldnnConvolution(const RouteCall& call) : Route(call, nullptr, Saves::other_tensors) {}

  Acceptance accepts() override { return {}; }

 private:
  Tensor run() override {
    const Layer layer(arguments);
    const Geometry g =
        Geometry::checked("mkldnn_convolution", layer.input.sizes(), layer.weight.sizes(), arguments[3].toDimVector(),
                          arguments[4].toDimVector(), arguments[5].toDimVector(), arguments[6].toInt());
    check_convolution_dtypes("mkldnn_convolution", "self", layer.input.scalar_type(), layer.weight.scalar_type());
    return run_layer(layer, g, false);
  }
};

const RegisterRoute<Convolution> convolution_route("convolution");
const RegisterRoute<MkldnnConvolution> mkldnn_convolution_route("mkldnn_convolution");

}  // namespace
}  // namespace mkldnn_ext
