// Activations and residual additions: the operators that extend a norm's recipe.
#include "lazy/scope.h"
#include "ops/node.h"
#include "ops/norm.h"
#include "ops/rows.h"

namespace mkldnn_ext {
namespace {

using kernels::Act;

struct ActivationCall {
  const char* name;
  Activation act;
  // torch keeps the result and not the input for backward. We do the same, so the same later writes are legal.
  bool keeps_result = false;
  Tensor slopes = {};
};

Activation leaky(std::vector<float> slopes) {
  return {Act::leaky, 0, 0, std::make_shared<std::vector<float>>(std::move(slopes))};
}

std::shared_ptr<const Affine> identity(int64_t channels) {
  const auto all = [&](float value) { return std::vector(channels + kernels::kChannelSlack, value); };
  return std::make_shared<Affine>(Affine{all(0), all(1), all(-0.f)});
}

// Inputs: x, and PReLU's slopes. Saved: x, or the result where that tells as much; and the slopes.
class ActivationBackward final : public KernelNode {
 public:
  ActivationBackward(const ActivationCall& call, at::ArrayRef<Tensor> inputs, Operand norm)
      : KernelNode(call.name, inputs), act_(call.act), keeps_result_(call.keeps_result), norm_(std::move(norm)) {}

  void release_variables() override {
    KernelNode::release_variables();
    const std::lock_guard lock(mutex_);
    norm_ = {};
  }

 private:
  // Whether the activation's input, or what tells as much, is just the operand's norm.
  bool reads_norm(const Operand& saved) const {
    return saved.affine && (saved.act.kind == Act::none || (keeps_result_ && saved.act.kind == act_.kind));
  }

  bool made(const Operand& operand) const override {
    const auto recipe = peek(0).defined() && num_outputs() == 1 ? recipe_of(peek(0)) : std::nullopt;
    return recipe && !recipe->has_residual() && reads_norm(recipe->main) && recipe->main.affine == operand.affine &&
           operand.act == act_;
  }

  bool verifies_itself() const override { return is_relieved(); }

  Strides gradient_strides(const Tensor& grad, const Tensor& saved) const {
    const bool saved_first = act_.kind == Act::leaky || keeps_result_;  // in the operands of torch's kernel
    return saved_first ? pointwise_strides({saved, grad}) : pointwise_strides({grad, saved});
  }

  variable_list gradients(Tensor given, const variable_list& saved) override {
    const Strides strides = gradient_strides(given, saved[0]);
    const Trace trace(operator_name_, "backward", is_relieved() ? "in convolution" : "fused", saved[0]);
    if (is_relieved()) {
      const std::optional<Recipe> recipe = recipe_of(given);
      return {deferred(recipe ? *recipe : Recipe{memory_of(given)}, strides)};
    }
    Operand input = operand_of(saved[0]);
    input = (reads_norm(input) ? input : memory_of(saved[0])).prepared();
    variable_list result(num_outputs());
    Recipe terms = recipe_of(given).value_or(Recipe{});
    if (!terms.has_residual() || terms.main.affine || terms.residual.affine) terms = {}, terms.main = consume(given);
    given.reset();
    const Operand &grad = terms.main, &other = terms.residual;
    const int64_t channels = grad.data.size(1);
    input.act = saved[1].defined() ? leaky(channel_values(saved[1], channels)) : act_;
    const Operand norm = input.affine ? input : held_norm();
    Tensor out = wanted(0) ? reuse_or_allocate(terms.has_residual() && other.is_sole_owner() ? other : grad) : Tensor();
    const auto sums = sweep_with_sums(
        {image_of(grad.data), input.source(), image_of(out), {}, false, nullptr, image_of(other.data)}, norm);
    if (wanted(0)) result[0] = deferred({{std::move(out)}, {}, sums}, strides);
    if (!saved[1].defined() || !wanted(1)) return result;
    std::vector<double> totals(saved[1].numel());
    for (size_t set = 0; set < sums->values.size(); set += kernels::kSums * channels) {
      for (int64_t c = 0; c < channels; c++)
        totals[c % totals.size()] += sums->values[set + kernels::kSumSlopeGradient * channels + c];
    }
    result[1] = channel_tensor(totals, saved[1].scalar_type()).view(saved[1].sizes());
    return result;
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    return differentiate(grad, saved, [&](const variable_list& in) { return act_.dense(in[0], in[1]); });
  }

  Terms terms(size_t index, int64_t size, const Tensor& grad, const variable_list& saved) const override {
    Terms result = KernelNode::terms(index, size, grad, saved);
    if (index == 1) result.magnitude *= root_mean_square(saved[0]);
    return result;
  }

  Operand held_norm() {
    const std::lock_guard lock(mutex_);
    return norm_;
  }

  const Activation act_;
  const bool keeps_result_;
  Operand norm_;  // that was added to a residual to make x, so that its sums can be gathered too
};

const char* obstacle(const Tensor& x) {
  if (!is_f32_or_bf16(x)) return "the dtype is not float32 or bfloat16";
  if (const auto recipe = recipe_of(x); recipe && recipe->is_formula()) return nullptr;
  if (x.numel() < kSmallestActivation) return "the tensor is small";
  if (x.dim() < 2 || x.dim() > 5 || x.size(1) < 8 || !lies_channels_last(x, /*sliced=*/true))
    return "not channels-last with 8 channels or more";
  return nullptr;
}

constexpr const char* kNotOverwritten = "in place on a view, a leaf or memory that is not ours";

// Writes act(terms). In place, that goes to the memory of the first term if only its tensor's note holds it too.
Recipe computed(const Recipe& terms, const Activation& act, bool in_place) {
  const Tensor& first = terms.main.data;
  Tensor out =
      in_place && terms.main.is_sole_owner(1) ? first : pooled_channels_last(first.sizes(), first.scalar_type());
  terms.write(act, out);
  return {{std::move(out)}};
}

Tensor overwritten(const Tensor& x, Recipe recipe) {
  rewrite(x, std::move(recipe));
  if (!x.is_inference()) torch::autograd::impl::bump_version(x);
  return x;
}

// Saved: x.
class RowsBackward final : public KernelNode {
 public:
  RowsBackward(const ActivationCall& call, const Tensor& x) : KernelNode(call.name, x), act_(call.act) { save(x); }

 private:
  variable_list gradients(Tensor grad, const variable_list& saved) override {
    const Trace trace(operator_name_, "backward", "fused", grad);
    // Memory that NumPy has seen is not resizable.
    const bool is_ours =
        !is_lazy(grad) && grad.storage().use_count() == 1 && grad.use_count() == 1 && grad.storage().resizable();
    const Operand rows = rows_of(grad), x = rows_of(saved[0]);
    const Tensor out = is_ours ? rows.data : pooled(rows.data.sizes(), rows.data.scalar_type());
    kernels::table().gradient_sweep({image_of(rows.data), Operand{x.data, nullptr, act_}.source(), image_of(out), {}});
    return {from_rows(out, grad.sizes(), pointwise_strides({grad, saved[0]}))};
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    return differentiate(grad, saved, [&](const variable_list& in) { return act_.dense(in[0]); });
  }

  const Activation act_;
};

// For the activations that are slow in torch.
bool suits_rows(const Tensor& x, const Activation& act) {
  return act.kind != Act::clamp && act.kind != Act::leaky && has_large_rows(x);
}

Tensor activate_rows(const Tensor& x, const ActivationCall& call) {
  const Trace trace(call.name, "forward", "fused", x);
  const Recipe rows{rows_of(x)};
  const Tensor out = computed(rows, call.act, false).main.data;
  if (verifying(call.name)) {
    const Tensor expected = call.act.dense(rows.dense());
    verify(call.name, "forward", {x}, out, expected, {root_mean_square(expected) + 1e-2});
  }
  Tensor result = restrided(out, x.sizes(), pointwise_strides(x), 0);
  if (needs_history(x)) c10::make_intrusive<RowsBackward>(call, x)->attach(result);
  return result;
}

Routed activate(const Tensor& x, bool in_place, const ActivationCall& call) {
  if (!in_place && suits_rows(x, call.act)) return activate_rows(x, call);
  if (const char* reason = obstacle(x)) return reason;
  if (in_place && !may_overwrite(x)) return kNotOverwritten;
  const bool history = needs_history({x, call.slopes});
  Recipe terms = recipe_of(x).value_or(Recipe{});
  const bool from_norm = terms.main.affine && terms.main.act.kind == Act::none;
  bool extends = from_norm && !terms.has_residual();
  const bool adds = terms.has_residual() && (call.keeps_result || !history);
  if (!extends && !adds) {
    terms = {};
    terms.main = memory_of(x).prepared();
    // A cheap activation is left to whoever reads the result, even without a norm before it.
    extends = (call.act.kind == Act::clamp || call.act.kind == Act::leaky) && x.dim() > 2 && !terms.main.borrowed &&
              in_model();
    if (extends) terms.main.affine = identity(x.size(1));
  }
  const Tensor expected = verifying(call.name) ? call.act.dense(terms.dense()) : Tensor();
  c10::intrusive_ptr<ActivationBackward> node;
  Tensor input = x;
  if (history) {
    const std::array inputs{x, call.slopes};
    node = c10::make_intrusive<ActivationBackward>(
        call, at::ArrayRef(inputs.data(), call.slopes.defined() ? 2 : 1),
        adds && from_norm && !has_saved_tensor_hooks() ? terms.main : Operand{});
    if (in_place && !call.keeps_result) input = deferred(terms, x.strides());
  }

  Tensor result;
  {
    const Trace trace(call.name, "forward", "fused", x);
    Recipe values =
        extends ? Recipe{{terms.main.data, terms.main.affine, call.act}} : computed(terms, call.act, in_place);
    terms = {};
    const bool like_input = call.slopes.defined() || (call.act.kind == Act::clamp && !call.keeps_result);
    result = in_place ? overwritten(x, std::move(values))
                      : deferred(std::move(values), like_input ? preserved_strides(x) : pointwise_strides(x));
  }
  if (expected.defined())
    verify(call.name, "forward", {x}, operand_of(result).values(), expected, {root_mean_square(expected) + 1e-2});
  if (!node) return result;
  node->attach(result);
  node->save(call.keeps_result ? result : input);
  node->save(call.slopes);
  return result;
}

template <bool InPlace>
Routed relu(Arguments a) {
  return activate(a[0].toTensor(), InPlace, {"relu", {Act::clamp, 0, NAN}, true});
}

template <bool InPlace>
Routed hardtanh(Arguments a) {
  const float low = a.size() > 1 ? a[1].toScalar().toFloat() : 0, high = a.size() > 1 ? a[2].toScalar().toFloat() : 6;
  if (!(low < high)) return "the bounds are unusual";
  const Tensor& x = a[0].toTensor();
  if (x.scalar_type() == at::kBFloat16 && (at::BFloat16(low) != low || at::BFloat16(high) != high)) {
    return "the bounds are not bfloat16 numbers";
  }
  return activate(x, InPlace, {"hardtanh", {Act::clamp, low, high}});
}

template <bool InPlace>
Routed leaky_relu(Arguments a) {
  const Tensor& x = a[0].toTensor();
  const float slope = a[1].toScalar().toFloat();
  if (const char* reason = obstacle(x)) return reason;
  if (InPlace && !(slope >= 0)) return "the slope is negative";
  return activate(x, InPlace, {"leaky_relu", leaky(std::vector(x.size(1) + kernels::kChannelSlack, slope)), InPlace});
}

Routed prelu(Arguments a) {
  const Tensor &x = a[0].toTensor(), &slopes = a[1].toTensor();
  if (const char* reason = obstacle(x)) return reason;
  if (has_saved_tensor_hooks()) return "saved-tensor hooks are on";
  if (!is_f32_or_bf16(slopes) || slopes.dim() > 1 || (slopes.numel() != 1 && slopes.numel() != x.size(1))) {
    return "the weight does not match the channels";
  }
  if (route_state.autocast && x.scalar_type() != at::kBFloat16) return "autocast changes the dtype";
  return activate(x, false, {"prelu", leaky(channel_values(slopes, x.size(1))), false, slopes});
}

template <bool InPlace>
Routed silu(Arguments a) {
  return activate(a[0].toTensor(), InPlace, {"silu", {Act::silu}});
}

template <bool InPlace>
Routed hardswish(Arguments a) {
  return activate(a[0].toTensor(), InPlace, {"hardswish", {Act::hardswish}});
}

template <bool InPlace>
Routed elu(Arguments a) {
  const float alpha = a[1].toScalar().toFloat();
  if (!a[2].toScalar().equal(1) || !a[3].toScalar().equal(1) || !(alpha > 0))
    return "it is scaled, or alpha is not positive";
  if (InPlace && has_saved_tensor_hooks()) return "saved-tensor hooks are on";  // stock saves the result
  return activate(a[0].toTensor(), InPlace, {"elu", {Act::elu, -alpha}});
}

template <bool InPlace>
Routed mish(Arguments a) {
  return activate(a[0].toTensor(), InPlace, {"mish", {Act::mish}});
}

Routed gelu(Arguments a) {
  const auto approximate = a[1].toStringView();
  if (approximate != "none" && approximate != "tanh") return "the approximation is unknown";
  return activate(a[0].toTensor(), false, {"gelu", {approximate == "none" ? Act::gelu : Act::gelu_tanh}});
}

class AddBackward final : public KernelNode {
 public:
  using KernelNode::KernelNode;

 private:
  // A contiguous gradient is reordered once here, and not by each layer along a chain of residuals.
  variable_list gradients(Tensor grad, const variable_list& saved) override {
    if (grad.dim() > 2 && grad.is_contiguous() && !lies_channels_last(grad) && !is_lazy(grad))
      grad = deferred({memory_of(grad).prepared()}, grad.strides());
    return dense_gradients(grad, saved);
  }
  variable_list dense_gradients(const Tensor& grad, const variable_list&) override {
    return {wanted(0) ? grad : Tensor(), wanted(1) ? grad : Tensor()};
  }
};

template <bool InPlace>
Routed add(Arguments a) {
  const Tensor &x = a[0].toTensor(), &y = a[1].toTensor();
  if (x.sizes() != y.sizes() || x.dtype() != y.dtype() || !a[2].toScalar().equal(1))
    return "not a plain sum of like tensors";
  if (const char* reason = obstacle(x); reason && obstacle(y)) return reason;
  if (InPlace && (!may_overwrite(x) || x.is_alias_of(y))) return kNotOverwritten;
  Recipe terms{operand_of(x).prepared(), operand_of(y).prepared()};
  const bool waits = terms.main.affine || terms.residual.affine;  // for an activation
  if (waits && !terms.main.affine) std::swap(terms.main, terms.residual);
  const Tensor expected = verifying("add") ? terms.dense() : Tensor();
  const auto node =
      needs_history({x, y}) ? c10::make_intrusive<AddBackward>("add", at::ArrayRef<Tensor>{x, y}) : nullptr;
  const Trace trace("add", "forward", "fused", x);
  if (!waits) terms = computed(terms, {}, InPlace);
  if (expected.defined()) verify("add", "forward", {x, y}, waits ? terms.evaluate() : terms.main.data, expected);
  Tensor result = InPlace ? overwritten(x, std::move(terms)) : deferred(std::move(terms), pointwise_strides({x, y}));
  if (node) node->attach(result);
  return result;
}

const RegisterRoutes elementwise_routes{
    {"aten::relu", {relu<false>}},
    {"aten::relu_", {relu<true>}},
    {"aten::relu6", {hardtanh<false>}},
    {"aten::relu6_", {hardtanh<true>}},
    {"aten::hardtanh", {hardtanh<false>}},
    {"aten::hardtanh_", {hardtanh<true>}},
    {"aten::leaky_relu", {leaky_relu<false>}},
    {"aten::leaky_relu_", {leaky_relu<true>}},
    {"aten::prelu", {prelu}},
    {"aten::silu", {silu<false>}},
    {"aten::silu_", {silu<true>}},
    {"aten::hardswish", {hardswish<false>}},
    {"aten::hardswish_", {hardswish<true>}},
    {"aten::elu", {elu<false>}},
    {"aten::elu_", {elu<true>}},
    {"aten::mish", {mish<false>}},
    {"aten::mish_", {mish<true>}},
    {"aten::gelu", {gelu}},
    {"aten::add.Tensor", {add<false>}},
    {"aten::add_.Tensor", {add<true>}},
};

}  // namespace
}  // namespace mkldnn_ext
