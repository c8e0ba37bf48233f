#include "lazy/recipe.h"

#include <ATen/ops/elu.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/mish.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/tensor.h>

#include "diagnostics/report.h"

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
    case Act::elu:
      return at::elu(x, -low);
    case Act::mish:
      return at::mish(x);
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

Operand Operand::prepared() const { return pixel_pitch(data) ? *this : Operand{as_channels_last(data), affine, act}; }

Operand Operand::slice(int64_t first, int64_t count) const {
  const auto rest = [&](const std::vector<float>& values) { return std::vector(values.begin() + first, values.end()); };
  at::DimVector sizes(data.sizes());
  sizes[1] = count;
  Operand part{restrided(data, sizes, data.strides(), data.storage_offset() + first),
               std::make_shared<Affine>(
                   Affine{rest(affine->mean), rest(affine->scale), rest(affine->shift), affine->sample_stride}),
               act, borrowed};
  if (act.slope) part.act.slope = std::make_shared<std::vector<float>>(rest(*act.slope));
  return part;
}

bool Operand::is_sole_owner(size_t others) const {
  return !borrowed && data.use_count() == 1 + others && data.storage().use_count() == 1 &&
         data.is_non_overlapping_and_dense();
}

Tensor Operand::values(std::optional<at::ScalarType> dtype) const {
  const Undisturbed undisturbed;
  const auto type = dtype.value_or(data.scalar_type());
  if (!affine) return data.to(type);
  const Tensor out = pooled_channels_last(data.sizes(), type == at::kDouble ? at::kFloat : type);
  Recipe{*this}.write({}, out);
  return out.to(type);
}

void Recipe::write(const Activation& act, const Tensor& out) const {
  kernels::table().apply(main.source(), residual.source(), act.raw(), image_of(out));
}

Tensor Recipe::evaluate(bool in_place) const {
  const Trace trace(has_residual() ? "add" : "norm", "apply", "fused", {main.data});
  const auto is_free = [&](const Operand& term) { return in_place && term.data.defined() && term.is_sole_owner(); };
  Tensor out = is_free(main)       ? main.data
               : is_free(residual) ? residual.data
                                   : pooled_channels_last(main.data.sizes(), main.data.scalar_type());
  write({}, out);
  return out;
}

Tensor Recipe::dense() const {
  const Undisturbed undisturbed;
  const Tensor first = main.values(at::kDouble);
  return has_residual() ? first.add(residual.values(at::kDouble)) : first;
}

}  // namespace mkldnn_ext
