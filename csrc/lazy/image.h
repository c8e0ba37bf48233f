// Plain memory as the kernels see it: channels-last images with one to three spatial dimensions, or none. Nothing here
// knows of lazy tensors, so a user's tensor has to go through `values_of` first.
#pragma once

#include "kernels/api.h"
#include "lazy/strides.h"

namespace mkldnn_ext {

inline kernels::Dtype dtype_of(const Tensor& tensor) {
  const auto dtype = tensor.scalar_type();
  return dtype == at::kFloat  ? kernels::Dtype::f32
         : dtype == at::kBool ? kernels::Dtype::boolean
                              : kernels::Dtype::bf16;
}

// The last up to three values, with `missing` in front.
kernels::Extent extent_of(at::IntArrayRef values, int64_t missing = 1);

// The distance between pixels if the tensor is channels-last or a slice of such a tensor's channels; otherwise 0.
// Dimensions of size 1 may have any stride.
int64_t pixel_pitch(const Tensor& tensor);

// Channels-last without gaps.
bool is_channels_last(const Tensor& tensor);

// Whether the tensor fills its storage, and nobody holds either but the caller and `others` that it knows of.
bool is_sole_owner(const Tensor& memory, size_t others = 0);

// Uninitialised tensors. The strides leave no gaps.
Tensor pooled(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype);
Tensor pooled(at::IntArrayRef sizes, at::ScalarType dtype);
Tensor pooled_channels_last(at::IntArrayRef sizes, at::ScalarType dtype);

// Copies to a tensor of the same sizes, without history.
void copy_values(const Tensor& from, const Tensor& to);

// A copy at strides that leave no gaps.
Tensor reordered(const Tensor& tensor, at::IntArrayRef strides);

// These copy only if they must.
Tensor as_channels_last(const Tensor& tensor);
Tensor as_contiguous(const Tensor& tensor);

// The tensor must have a pixel pitch; an undefined one gives an image without data.
kernels::Image image_of(const Tensor& tensor);

// A pooled 1-D tensor of the values.
Tensor channel_tensor(at::ArrayRef<double> values, at::ScalarType dtype);

}  // namespace mkldnn_ext
