// Operators that move or make values without arithmetic. Concatenation, copies and zeros become expressions, and write
// nothing. Constant padding has a kernel.
#include <c10/core/Contiguity.h>

#include "dispatch/operator_table.h"
#include "lazy/scope.h"
#include "ops/node.h"

namespace mkldnn_ext {
namespace {

constexpr size_t kMostParts = 64;  // each part needs a separate program, which has a cost for each run of pixels

// Arguments: the tensors and the dimension, which has to be that of the channels.
Results cat(const CapturedCall& call) {
  const auto inputs = call.tensors;
  const auto first_image = std::ranges::find_if(inputs, is_reordered_image);
  if (first_image == inputs.end() || !may_be_lazy() || inputs.size() > kMostParts || !call.arguments[1].isInt())
    return {};
  if (call.arguments[1].toInt() != 1 && call.arguments[1].toInt() != 1 - first_image->dim()) return {};
  auto format = first_image->suggest_memory_format();
  auto dtype = at::kBFloat16;
  for (const Tensor& t : inputs) {
    if (t.dim() != first_image->dim() || t.size(0) != first_image->size(0) || !is_f32_or_bf16(t) ||
        t.sizes().slice(2) != first_image->sizes().slice(2)) {
      return {};
    }
    if (t.suggest_memory_format() != format) format = at::MemoryFormat::Contiguous;
    if (t.scalar_type() == at::kFloat) dtype = at::kFloat;
  }
  std::vector<Expression> parts;
  for (const Tensor& t : inputs) {
    Expression part = as_image(expression_of(t));
    make_room(part);
    const auto subparts = parts_of(part);
    // An operand that is itself a concatenation is flattened into this one, unless the parts would become too many.
    if (parts.size() + subparts.size() + inputs.size() > 2 * kMostParts && subparts.size() > 1) {
      materialized(part);
      parts.push_back(part);
    } else {
      parts.insert(parts.end(), subparts.begin(), subparts.end());
    }
  }
  Expression whole = parts.size() > 1 ? concatenation(parts, dtype) : parts[0];
  const Strides strides = strides_in(whole->sizes(), format);
  parts.clear();  // these references would count as other readers of the parts
  return {lazy(std::move(whole), strides)};
}

Tensor lazy_zeros(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  const BelowAutogradGuard below_autograd;
  const Tensor one_zero = pooled({1}, dtype).zero_();
  return lazy(restrided(one_zero, sizes, Strides(sizes.size(), 0), 0), strides);
}

// torch's derivatives use this for a gradient that is zero. If that were written out, in stock's order, it would draw
// the gradient that it is added to into that order too. Arguments: the prototype, four options, and the memory format.
Results zeros_like(const CapturedCall& call) {
  const Tensor& prototype = call.tensors[0];
  const bool is_alike = has_plain_options(call, 1, prototype.scalar_type()) &&
                        call.arguments[5].toOptional<at::MemoryFormat>().value_or(at::MemoryFormat::Preserve) ==
                            at::MemoryFormat::Preserve;
  if (!in_backward() || !may_be_lazy() || !is_alike || !is_f32_or_bf16(prototype)) return {};
  return {lazy_zeros(prototype.sizes(), preserved_strides(prototype), prototype.scalar_type())};
}

// The backward pass of a write to a view makes new tensors, and copies its gradient into them. Every result of a tensor
// subclass is a view, so this is common. If the new tensor is lazy, then so is the copy (see below). Arguments: the
// gradient, the sizes, for new_empty_strided the strides, and four options.
Results new_zeros(const CapturedCall& call) {
  const Tensor& prototype = call.tensors[0];
  const at::DimVector sizes = call.arguments[1].toDimVector();
  if (!in_backward() || !may_be_lazy() ||
      !has_plain_options(call, call.arguments.size() - 4, prototype.scalar_type()) || !is_f32_or_bf16(prototype) ||
      sizes.empty() || std::ranges::min(sizes) < 1 || c10::multiply_integers(sizes) != prototype.numel()) {
    return {};
  }
  const bool has_strides = call.arguments.size() > 6;
  const Strides strides = has_strides ? call.arguments[2].toDimVector() : contiguous_strides(sizes);
  if (strides.size() != sizes.size() || !c10::_compute_non_overlapping_and_dense<int64_t>(sizes, strides)) return {};
  return {lazy_zeros(sizes, strides, prototype.scalar_type())};
}

// A copy between whole lazy tensors shares the source's expression.
Results copy(const CapturedCall& call) {
  const Tensor& to = call.tensors[0];
  const Tensor& from = call.tensors[1];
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
  PadBackward(const Tensor& x, at::DimVector padding_before)
      : KernelNode("pad", x), padding_before_(std::move(padding_before)), sizes_(x.sizes()) {}

 private:
  variable_list gradients(Tensor grad, const variable_list&) override {
    const Tensor view = without_padding(grad);
    return {lazy(expression_of(view), preserved_strides(view))};
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list&) override {
    return {without_padding(grad).clone()};
  }

  Tensor without_padding(Tensor grad) const {
    for (int64_t d = 2; d < grad.dim(); d++) grad = grad.narrow(d, padding_before_[d], sizes_[d]);
    return grad;
  }

  const at::DimVector padding_before_, sizes_;
};

// Arguments: x, the amounts before and after each dimension from the last one backward, the mode, and the value.
class ConstantPad final : public Route {
 public:
  explicit ConstantPad(const RouteCall& call) : Route(call, "pad", Saves::as_stock) {}

  Acceptance accepts() override {
    if (arguments[2].toStringView() != "constant") return "";
    if (!is_reordered_image(x_)) return "not a channels-last activation";
    const bool is_spatial = !amounts_.empty() && amounts_.size() % 2 == 0 && std::ssize(amounts_) <= 2 * (x_.dim() - 2);
    if (!is_spatial || std::ranges::min(amounts_) < 0 || std::ranges::max(amounts_) > INT32_MAX)
      return "it crops, or pads the channels";
    return {};
  }

 private:
  Tensor run() override {
    at::DimVector padding_before(x_.dim(), 0), sizes(x_.sizes());
    for (size_t i = 0; i < amounts_.size(); i += 2) {
      const size_t d = x_.dim() - 1 - i / 2;
      padding_before[d] = amounts_[i];
      sizes[d] += amounts_[i] + amounts_[i + 1];
    }
    Tensor result;
    if (sizes == x_.sizes()) {
      result = lazy(expression_of(x_), preserved_strides(x_));
    } else {
      Tensor padded = pooled_channels_last(sizes, x_.scalar_type());
      kernels::table().pad(Reader(readable(expression_of(x_))).input(),
                           extent_of(at::IntArrayRef(padding_before).slice(2), 0),
                           arguments[3].isNone() ? 0 : arguments[3].toDouble(), image_of(padded));
      result = lazy(std::move(padded), suggested_strides(sizes, x_));
    }
    if (needs_history(x_)) c10::make_intrusive<PadBackward>(x_, padding_before)->attach(result);
    return result;
  }

  const Tensor& x_ = arguments[0].toTensor();
  const at::DimVector amounts_ = arguments[1].toDimVector();
};

const RegisterRoute<ConstantPad> constant_pad_route("constant_pad");

}  // namespace
}  // namespace mkldnn_ext
