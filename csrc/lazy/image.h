// Plain memory as the kernels see it: channels-last images with one to three spatial dimensions, or none. Nothing here
// knows of lazy tensors, so a user's tensor has to go through `values_of` first.
#pragma once

#include "kernels/api.h"
#include "lazy/strides.h"

namespace mkldnn_ext {

// The tensor must be f32, bf16 or bool.
inline kernels::Dtype dtype_of(const Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return kernels::Dtype::f32;
  return tensor.scalar_type() == at::kBool ? kernels::Dtype::boolean : kernels::Dtype::bf16;
}

// Pads up to three values to (depth, height, width), with `missing` in front.
kernels::Extent extent_of(at::IntArrayRef values, int64_t missing = 1);

// Returns the distance between pixels if the tensor is channels-last or a slice of such a tensor's channels; otherwise
// 0. Dimensions of size 1 may have any stride.
int64_t pixel_pitch(const Tensor& tensor);

// Whether the tensor is channels-last without gaps.
bool is_channels_last(const Tensor& tensor);

// Whether the tensor fills its storage, and is held only by the caller and by `other_handles` known references.
bool is_sole_owner(const Tensor& memory, size_t other_handles = 0);

// These return uninitialised tensors from the buffer pool. The strides must leave no gaps.
Tensor pooled(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype);
Tensor pooled(at::IntArrayRef sizes, at::ScalarType dtype);
Tensor pooled_channels_last(at::IntArrayRef sizes, at::ScalarType dtype);

// Copies to a tensor of the same sizes, without history.
void copy_values(const Tensor& from, const Tensor& to);

// Returns a copy at these strides, which must leave no gaps.
Tensor reordered(const Tensor& tensor, at::IntArrayRef strides);

// These copy only if they must.
Tensor as_channels_last(const Tensor& tensor);
Tensor as_contiguous(const Tensor& tensor);

// The tensor must have a pixel pitch; an undefined one gives an image without data.
kernels::Image image_of(const Tensor& tensor);

// Returns the values as a 1-D tensor.
Tensor channel_tensor(at::ArrayRef<double> values, at::ScalarType dtype);

}  // namespace mkldnn_ext
