// Activations and residual additions: the operators that extend a norm's recipe.
#include "ops/node.h"
#include "ops/norm.h"
#include "runtime/report.h"
#include "runtime/routes.h"

namespace mkldnn_ext {
namespace {

using kernels::Act;

// Inputs: x and PReLU's slopes. Saved: the gate, which is x, or the result where that tells as much; the slopes; and
// the input of the norm that x came from, if there is one.
class ActivationBackward final : public KernelNode {
 public:
  ActivationBackward(const char* name, Activation act, const Tensor& x, const Tensor& slopes)
      : KernelNode(name, {x, slopes}), act_(std::move(act)) {}

 private:
  bool is_activation() const override { return true; }

  variable_list gradients(Tensor grad, const Operands& saved) override {
    const auto known = std::dynamic_pointer_cast<const GradientSums>(note_of(grad));
    const bool done = known && known->before_activation && known->affine == saved[0].affine;
    const Trace trace(operator_name_, "backward", done ? "in convolution" : "fused", saved[0].data);
    if (done) return {grad, Tensor()};
    grad = readable(grad);
    Operand gate = saved[0].prepared();
    gate.act = act_;
    const Operand norm = gate.affine ? gate : saved[2].affine ? saved[2].prepared() : Operand{};
    variable_list result(2);
    if (wanted(0)) result[0] = tagged_if_reordered(reuse_or_allocate(grad));
    const auto sums = sweep_with_sums({image_of(grad), gate.source(), output_image(result[0]), {}}, norm);
    if (wanted(0) && norm.affine) set_note(result[0], sums);
    if (!wanted(1)) return result;
    const Tensor& slopes = saved[1].data;
    const int64_t channels = grad.size(1);
    std::vector<double> totals(slopes.numel());
    for (size_t set = 0; set < sums->values.size(); set += kernels::kSums * channels) {
      for (int64_t c = 0; c < channels; c++)
        totals[c % totals.size()] += sums->values[set + kernels::kSumSlopeGradient * channels + c];
    }
    result[1] = channel_tensor(totals, slopes.scalar_type()).view(slopes.sizes());
    return result;
  }

  variable_list dense_gradients(const Tensor& grad, const Operands& saved) override {
    return differentiate(grad, {saved[0], saved[1]}, [&](const variable_list& in) { return act_.dense(in[0], in[1]); });
  }

  Terms terms(size_t index, int64_t size, const Tensor& grad, const Operands& saved) const override {
    Terms result = KernelNode::terms(index, size, grad, saved);
    if (index == 1) result.magnitude *= root_mean_square(saved[0].values());
    return result;
  }

  const Activation act_;
};

const char* obstacle(const Tensor& x, bool in_place) {
  if (!is_f32_or_bf16(x)) return "the dtype is not float32 or bfloat16";
  if (in_place && !may_overwrite(x)) return "in place on a view or a leaf";
  if (recipe_of(x)) return nullptr;
  if (x.numel() < kSmallestActivation) return "the tensor is small";
  if (x.dim() < 2 || x.dim() > 5 || !is_channels_last(x) || x.size(1) < 8)
    return "not channels-last with 8 channels or more";
  return nullptr;
}

void count_write(const Tensor& x) {
  if (!x.is_inference()) torch::autograd::impl::bump_version(x);
}

struct ActivationCall {
  const char* name;
  Activation act;
  // torch keeps the result and not the input for backward. We do the same, so the same later writes are legal.
  bool keeps_result = false;
  Tensor slopes = {};
};

Routed activate(const Tensor& x, bool in_place, const ActivationCall& call) {
  if (const char* reason = obstacle(x, in_place)) return reason;
  const bool history = needs_history({x, call.slopes});
  auto recipe = recipe_of(x);
  const bool has_residual = recipe && recipe->residual.data.defined();
  const bool from_norm = recipe && recipe->main.affine && recipe->main.act.kind == Act::none &&
                         (!history || recipe->main.affine->input_is_saved);
  const bool extends = from_norm && !has_residual;
  if (!extends && !(has_residual && (call.keeps_result || !history))) {
    settle(x);
    recipe = std::make_shared<Recipe>(Operand{x});
  }
  const Tensor expected = verifying(call.name) ? call.act.dense(recipe->dense().detach()) : Tensor();
  const auto node = history ? c10::make_intrusive<ActivationBackward>(call.name, call.act, x, call.slopes) : nullptr;

  Operand gate = recipe->main;
  Tensor result = in_place ? x : tagged_if_reordered(pooled_channels_last(x.sizes(), x.scalar_type()));
  if (extends) {
    const Trace trace(call.name, "forward", "fused", x);
    defer(result, Recipe({gate.data, gate.affine, call.act}));
  } else {
    const Trace trace(call.name, "forward", "fused", x);
    if (history && in_place && !call.keeps_result) {
      gate = {pooled_channels_last(x.sizes(), x.scalar_type())};
      recipe->write({}, output_image(gate.data));
    }
    if (is_pooled(result)) set_note(result, nullptr);
    recipe->write(call.act, output_image(result));
  }
  if (in_place) count_write(x);
  if (expected.defined())
    verify(call.name, "forward", {x}, operand_of(result).values(), expected, {root_mean_square(expected) + 1e-2});
  if (!node) return result;
  node->attach(result);
  !extends&& call.keeps_result ? node->save(result) : node->save(gate);
  node->save(call.slopes);
  node->save(from_norm && !extends && call.keeps_result ? recipe->main : Operand{});
  return result;
}

Activation leaky(std::vector<float> slopes) {
  return {Act::leaky, 0, 0, std::make_shared<std::vector<float>>(std::move(slopes))};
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
  if (const char* reason = obstacle(x, InPlace)) return reason;
  if (InPlace && !(slope >= 0)) return "the slope is negative";
  return activate(x, InPlace, {"leaky_relu", leaky(std::vector(x.size(1) + kernels::kChannelSlack, slope)), InPlace});
}

Routed prelu(Arguments a) {
  const Tensor &x = a[0].toTensor(), &slopes = a[1].toTensor();
  if (const char* reason = obstacle(x, false)) return reason;
  if (!is_f32_or_bf16(slopes) || slopes.dim() > 1 || (slopes.numel() != 1 && slopes.numel() != x.size(1))) {
    return "the weight does not match the channels";
  }
  if (thread_state.autocast && x.scalar_type() != at::kBFloat16) return "autocast changes the dtype";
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

Routed gelu(Arguments a) {
  const auto approximate = a[1].toStringView();
  if (approximate != "none" && approximate != "tanh") return "the approximation is unknown";
  return activate(a[0].toTensor(), false, {"gelu", {approximate == "none" ? Act::gelu : Act::gelu_tanh}});
}

class AddBackward final : public KernelNode {
 public:
  using KernelNode::KernelNode;

 private:
  variable_list gradients(Tensor grad, const Operands& saved) override { return dense_gradients(grad, saved); }
  variable_list dense_gradients(const Tensor& grad, const Operands&) override {
    return {wanted(0) ? grad : Tensor(), wanted(1) ? grad : Tensor()};
  }
};

template <bool InPlace>
Routed add(Arguments a) {
  const Tensor &x = a[0].toTensor(), &y = a[1].toTensor();
  if (x.sizes() != y.sizes() || x.dtype() != y.dtype() || !a[2].toScalar().equal(1))
    return "not a plain sum of like tensors";
  if (InPlace && !may_overwrite(x)) return "in place on a view or a leaf";
  if (const char* reason = obstacle(x, false); reason && obstacle(y, false)) return reason;
  if (InPlace && (!is_channels_last(x) || x.is_alias_of(y))) return "not channels-last, or added to itself";
  Operand main = operand_of(x).prepared(), residual = operand_of(y).prepared();
  // The sum can wait for an activation unless it overwrites one of its own terms.
  const bool waits = InPlace ? main.affine != nullptr : main.affine || residual.affine;
  if (!main.affine) std::swap(main, residual);
  const Recipe recipe(main, residual);
  const Tensor expected = verifying("add") ? recipe.dense().detach() : Tensor();
  const auto node =
      needs_history({x, y}) ? c10::make_intrusive<AddBackward>("add", at::ArrayRef<Tensor>{x, y}) : nullptr;
  Tensor result = InPlace ? x : tagged_if_reordered(pooled_channels_last(x.sizes(), x.scalar_type()));
  {
    const Trace trace("add", "forward", "fused", x);
    waits ? defer(result, recipe) : recipe.write({}, output_image(result));
  }
  if (InPlace) count_write(x);
  if (expected.defined()) {
    const Tensor got = waits ? pooled_channels_last(x.sizes(), x.scalar_type()) : result;
    if (waits) recipe.write({}, output_image(got));
    verify("add", "forward", {x, y}, got, expected);
  }
  if (node) node->attach(result);
  return result;
}

const RegisterRoutes registered{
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
    {"aten::gelu", {gelu}},
    {"aten::add.Tensor", {add<false>}},
    {"aten::add_.Tensor", {add<true>}},
};

}  // namespace
}  // namespace mkldnn_ext
