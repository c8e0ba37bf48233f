// Tensors as the kernels see them: channels-last images with one to three spatial dimensions, or none.
#pragma once

#include "kernels/api.h"
#include "runtime/buffer.h"

namespace mkldnn_ext {

inline kernels::Dtype dtype_of(const Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat ? kernels::Dtype::f32 : kernels::Dtype::bf16;
}

// The last up to three values, with `missing` in front.
kernels::Extent extent_of(at::IntArrayRef values, int64_t missing = 1);

// Channels-last without gaps. Dimensions of size 1 may have any stride.
bool is_channels_last(const Tensor& tensor);

Tensor pooled_channels_last(at::IntArrayRef sizes, at::ScalarType dtype);

// These copy only if they must, and record no history. A slice of a channels-last tensor's channels is readable.
Tensor readable(const Tensor& tensor);
Tensor as_channels_last(const Tensor& tensor);
Tensor as_contiguous(const Tensor& tensor);

// The tensor must be readable; an undefined one gives an image without data.
kernels::Image image_of(const Tensor& tensor);

// The same, for writing: the tensor's note is closed.
kernels::Image output_image(const Tensor& tensor);

// A 1-D tensor as floats, with the slack that kernels need. One value is repeated to fill `channels`.
std::vector<float> channel_values(const Tensor& tensor, int64_t channels);

// A pooled 1-D tensor of the values.
Tensor channel_tensor(at::ArrayRef<double> values, at::ScalarType dtype);

}  // namespace mkldnn_ext
