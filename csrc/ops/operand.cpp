#include "ops/operand.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/tensor.h>

#include "runtime/report.h"
#include "runtime/routes.h"
#include "runtime/verify.h"

namespace mkldnn_ext {

using kernels::Act;

Tensor Activation::dense(const Tensor& x, const Tensor& slopes) const {
  switch (kind) {
    case Act::none:
      break;
    case Act::clamp:
      return std::isnan(high) ? x.relu() : at::hardtanh(x, low, high);
    case Act::leaky:
      return x.prelu(slopes.defined() ? slopes : at::tensor(at::ArrayRef(slope->data(), x.size(1))).to(x.dtype()));
    case Act::silu:
      return at::silu(x);
    case Act::hardswish:
      return at::hardswish(x);
    case Act::gelu:
      return at::gelu(x);
    case Act::gelu_tanh:
      return at::gelu(x, "tanh");
  }
  return x;
}

kernels::Source Operand::source() const {
  kernels::Source source{image_of(data), nullptr, nullptr, nullptr, 0, act.raw()};
  if (affine) {
    source.mean = affine->mean.data(), source.scale = affine->scale.data(), source.shift = affine->shift.data();
    source.sample_stride = affine->sample_stride;
  }
  return source;
}

Tensor Operand::values(std::optional<at::ScalarType> dtype) const {
  const auto type = dtype.value_or(data.scalar_type());
  if (!affine) return type == data.scalar_type() ? data : data.detach().to(type);
  const Tensor out = pooled_channels_last(data.sizes(), type == at::kDouble ? at::kFloat : type);
  kernels::table().apply(prepared().source(), {}, {}, image_of(out));
  return out.to(type);
}

void Recipe::write(const Activation& act, const kernels::Image& out) const {
  kernels::table().apply(main.source(), residual.source(), act.raw(), out);
}

void Recipe::close(void* data) const {
  const Trace trace(residual.data.defined() ? "add" : "norm", "apply", "fused", {main.data});
  kernels::Image out = image_of(main.data);
  out.data = data;
  out.pitch = out.channels;
  write({}, out);
}

bool Recipe::reads(const c10::StorageImpl* storage) const {
  return std::ranges::any_of(std::array{&main.data, &residual.data}, [&](const Tensor* data) {
    return data->defined() && data->storage().unsafeGetStorageImpl() == storage;
  });
}

Tensor Recipe::dense() const {
  const Tensor first = main.values(at::kDouble);
  return residual.data.defined() ? first + residual.values(at::kDouble) : first;
}

std::shared_ptr<const Recipe> recipe_of(const Tensor& tensor) {
  auto recipe = std::dynamic_pointer_cast<const Recipe>(note_of(tensor));
  if (!recipe || (tensor.sizes() == recipe->main.data.sizes() && is_channels_last(tensor))) return recipe;
  settle(tensor);
  return nullptr;
}

Operand operand_of(const Tensor& tensor) {
  const auto recipe = recipe_of(tensor);
  if (recipe && !recipe->residual.data.defined()) return recipe->main;
  settle(tensor);
  return {tensor};
}

void defer(const Tensor& out, Recipe recipe) {
  // A recipe holds values only: the tensors that it was given may yet change their shape or history.
  for (Tensor* data : {&recipe.main.data, &recipe.residual.data}) {
    if (data->defined()) *data = data->tensor_data();
  }
  if (thread_state.in_model) return set_note(out, std::make_shared<Recipe>(std::move(recipe)));
  recipe.close(const_cast<void*>(out.const_data_ptr()));
}

bool is_reordered_image(const Tensor& t) {
  return t.dim() >= 3 && t.dim() <= 5 && t.numel() > 0 && is_f32_or_bf16(t) && is_channels_last(t) &&
         !t.is_contiguous();
}

Tensor tagged_if_reordered(Tensor tensor) {
  if (tensor.defined() && !tensor.is_contiguous()) tag(tensor);
  return tensor;
}

}  // namespace mkldnn_ext
