// Operators that move or make values without arithmetic: concatenation, copies and zeros, which write nothing, and
// constant padding.
#include <c10/core/Contiguity.h>

#include "dispatch/operator_table.h"
#include "lazy/scope.h"
#include "ops/node.h"

namespace mkldnn_ext {
namespace {

constexpr size_t kMostParts = 64;  // each has a program of its own

Results cat(const CapturedCall& call) {
  const auto inputs = call.tensors;
  const auto model = std::ranges::find_if(inputs, is_reordered_image);
  if (model == inputs.end() || !may_be_lazy() || inputs.size() > kMostParts || !call.a[1].isInt()) return {};
  if (call.a[1].toInt() != 1 && call.a[1].toInt() != 1 - model->dim()) return {};
  auto format = model->suggest_memory_format();
  auto dtype = at::kBFloat16;
  for (const Tensor& t : inputs) {
    if (t.dim() != model->dim() || t.size(0) != model->size(0) || !is_f32_or_bf16(t) ||
        t.sizes().slice(2) != model->sizes().slice(2)) {
      return {};
    }
    if (t.suggest_memory_format() != format) format = at::MemoryFormat::Contiguous;
    if (t.scalar_type() == at::kFloat) dtype = at::kFloat;
  }
  std::vector<Expression> parts;
  for (const Tensor& t : inputs) {
    Expression part = as_image(expression_of(t));
    make_room(part);
    const auto own = parts_of(part);
    if (parts.size() + own.size() + inputs.size() > 2 * kMostParts && own.size() > 1) {
      materialized(part), parts.push_back(part);
    } else {
      parts.insert(parts.end(), own.begin(), own.end());
    }
  }
  Expression whole = parts.size() > 1 ? concatenation(parts, dtype) : parts[0];
  const Strides strides = strides_in(whole->sizes(), format);
  parts.clear();
  return {lazy(std::move(whole), strides)};
}

Tensor lazy_zeros(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  const BelowAutogradGuard below_autograd;
  return lazy(restrided(pooled({1}, dtype).zero_(), sizes, Strides(sizes.size(), 0), 0), strides);
}

// A derivative that is zero would otherwise be written out, and then added to another in stock's order.
Results zeros_like(const CapturedCall& call) {
  const Tensor& model = call.tensors[0];
  const bool is_alike =
      has_plain_options(call, 1, model.scalar_type()) &&
      call.a[5].toOptional<at::MemoryFormat>().value_or(at::MemoryFormat::Preserve) == at::MemoryFormat::Preserve;
  if (!in_backward() || !may_be_lazy() || !is_alike || !is_f32_or_bf16(model)) return {};
  return {lazy_zeros(model.sizes(), preserved_strides(model), model.scalar_type())};
}

// The backward pass of a write to a view copies its gradient to new memory, twice. Every result of a tensor subclass is
// a view. Arguments: the gradient, the sizes, perhaps the strides, and the options.
Results new_zeros(const CapturedCall& call) {
  const Tensor& model = call.tensors[0];
  const at::DimVector sizes = call.a[1].toDimVector();
  if (!in_backward() || !may_be_lazy() || !has_plain_options(call, call.a.size() - 4, model.scalar_type()) ||
      !is_f32_or_bf16(model) || sizes.empty() || std::ranges::min(sizes) < 1 ||
      c10::multiply_integers(sizes) != model.numel()) {
    return {};
  }
  const Strides strides = call.a.size() > 6 ? call.a[2].toDimVector() : contiguous_strides(sizes);
  if (strides.size() != sizes.size() || !c10::_compute_non_overlapping_and_dense<int64_t>(sizes, strides)) return {};
  return {lazy_zeros(sizes, strides, model.scalar_type())};
}

Results copy(const CapturedCall& call) {
  const Tensor &to = call.tensors[0], &from = call.tensors[1];
  if (!call.rule.written || !is_lazy(to) || !fills_storage(to) || !is_whole(from) || same_storage(to, from) ||
      to.sizes() != from.sizes() || to.dtype() != from.dtype()) {
    return {};
  }
  rewrite(to, expression_of(from));
  return {to};
}

const RegisterCaptures assembly_captures{
    {"cat", cat}, {"copy", copy}, {"new_zeros", new_zeros}, {"zeros_like", zeros_like}};

// The gradient is a copy of the part that is not padding.
class PadBackward final : public KernelNode {
 public:
  PadBackward(const Tensor& x, at::DimVector first)
      : KernelNode("pad", x), first_(std::move(first)), sizes_(x.sizes()) {}

 private:
  variable_list gradients(Tensor grad, const variable_list&) override {
    const Tensor view = inside(grad);
    return {lazy(expression_of(view), preserved_strides(view))};
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list&) override { return {inside(grad).clone()}; }

  Tensor inside(Tensor grad) const {
    for (int64_t d = 2; d < grad.dim(); d++) grad = grad.narrow(d, first_[d], sizes_[d]);
    return grad;
  }

  const at::DimVector first_, sizes_;
};

class ConstantPad final : public Route {
 public:
  explicit ConstantPad(const RouteCall& call) : Route(call, "pad", Saves::as_stock) {}

  Acceptance accepts() override {
    if (a[2].toStringView() != "constant") return "";
    if (!is_reordered_image(x_)) return "not a channels-last activation";
    const bool is_spatial = !amounts_.empty() && amounts_.size() % 2 == 0 && std::ssize(amounts_) <= 2 * (x_.dim() - 2);
    if (!is_spatial || std::ranges::min(amounts_) < 0 || std::ranges::max(amounts_) > INT32_MAX)
      return "it crops, or pads the channels";
    return {};
  }

 private:
  Tensor run() override {
    at::DimVector first(x_.dim(), 0), sizes(x_.sizes());
    for (size_t i = 0, d = x_.dim() - 1; i < amounts_.size(); i += 2, d--)
      first[d] = amounts_[i], sizes[d] += amounts_[i] + amounts_[i + 1];
    Tensor result;
    if (sizes == x_.sizes()) {
      result = lazy(expression_of(x_), preserved_strides(x_));
    } else {
      Tensor padded = pooled_channels_last(sizes, x_.scalar_type());
      kernels::table().pad(Reader(readable(expression_of(x_))).input(), extent_of(at::IntArrayRef(first).slice(2), 0),
                           a[3].isNone() ? 0 : a[3].toDouble(), image_of(padded));
      result = lazy(std::move(padded), suggested_strides(sizes, x_));
    }
    if (needs_history(x_)) c10::make_intrusive<PadBackward>(x_, first)->attach(result);
    return result;
  }

  const Tensor& x_ = a[0].toTensor();
  const at::DimVector amounts_ = a[1].toDimVector();
};

const RegisterRoute<ConstantPad> constant_pad_route("constant_pad");

}  // namespace
}  // namespace mkldnn_ext
