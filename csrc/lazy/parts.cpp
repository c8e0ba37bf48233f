#include "lazy/parts.h"

#include <ATen/EmptyTensor.h>

namespace mkldnn_ext {

Parts::Parts(std::vector<Operand> operands) : operands_(std::move(operands)) {
  at::DimVector sizes(operands_[0].data.sizes());
  sizes[1] = 0;
  auto dtype = at::kBFloat16;
  for (const Operand& part : operands_) {
    sources_.push_back(part.source());
    sizes[1] += part.data.size(1);
    if (part.data.scalar_type() == at::kFloat) dtype = at::kFloat;
  }
  shape_ = at::detail::empty_strided_meta(sizes, channels_last_strides(sizes), dtype);
}

bool Parts::may_stay_apart() const {
  constexpr int64_t kFewestChannels = 8;  // with fewer, most of each vector that is read stays empty
  return std::ranges::all_of(operands_, [&](const Operand& part) {
    return !part.borrowed && part.data.dtype() == shape_.dtype() && part.data.size(1) >= kFewestChannels;
  });
}

kernels::Source Parts::source() const {
  const kernels::Image& first = sources_[0];
  kernels::Source whole{{nullptr, first.dtype, first.batch, first.size, shape_.size(1)}};
  whole.parts = sources_.data();
  return whole;
}

Tensor Parts::joined(std::optional<at::ScalarType> dtype) const {
  const Undisturbed undisturbed;
  const auto type = dtype.value_or(shape_.scalar_type());
  const Tensor whole = pooled_channels_last(shape_.sizes(), type == at::kDouble ? at::kFloat : type);
  int64_t first = 0;
  for (const Operand& part : operands_) {
    Recipe{part}.write({}, restrided(whole, part.data.sizes(), whole.strides(), first));
    first += part.data.size(1);
  }
  return whole.to(type);
}

}  // namespace mkldnn_ext
