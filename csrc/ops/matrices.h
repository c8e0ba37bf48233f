// Matrices as the operands and results of `convolve`, for which a linear layer is a 1x1 convolution over a row of
// pixels.
#pragma once

#include <ATen/TensorUtils.h>

#include "dispatch/capture.h"
#include "lazy/storage.h"
#include "ops/conv/passes.h"

namespace mkldnn_ext {

// `weight` has the sizes [output features, input features].
inline Geometry linear_geometry(int64_t rows, at::IntArrayRef weight) {
  return Geometry::checked("linear", {1, weight[1], rows}, {weight[0], weight[1], 1}, {0}, {1}, {1}, 1);
}

// Views contiguous [..., features] as one channels-last sequence, [1, features, rows].
inline Tensor as_sequence(const Tensor& rows) {
  const int64_t features = rows.size(-1);
  return restrided(rows, {1, features, rows.numel() / features}, {rows.numel(), 1, features}, rows.storage_offset());
}

// Any tensor [..., features] as an image of `convolve`.
inline ConvolutionInput as_pixels(const Tensor& tensor) {
  return buffer(as_sequence(matrix_of(tensor, tensor.size(-1))));
}

// Any matrix [output features, input features] as the weight of `convolve`.
inline Tensor as_filters(const Tensor& weight) {
  const Tensor values = matrix_of(weight, weight.size(1));
  return restrided(values, {weight.size(0), weight.size(1), 1}, {weight.size(1), 1, 1}, values.storage_offset());
}

// Views a result of `convolve` as a contiguous tensor of these sizes.
inline Tensor as_rows(const Computed& result, at::IntArrayRef sizes) {
  return restrided(result.memory, sizes, contiguous_strides(sizes), 0);
}

// A large result is lazy, so that the operators after it are captured.
inline Tensor result_of(Tensor rows, at::IntArrayRef strides) {
  return rows.numel() >= kSmallestActivation ? lazy(std::move(rows), strides) : presented(std::move(rows), strides);
}

// The strides of the tensor viewed as [rows, last dimension], if it has such a view.
inline std::optional<Strides> matrix_strides(const Tensor& t) {
  return at::detail::computeStride(t.sizes(), t.strides(), at::DimVector{t.numel() / t.size(-1), t.size(-1)});
}

// Whether that view is column-major. Stock then gives the tensor a column-major gradient.
inline bool is_column_major(const Tensor& t) { return matrix_strides(t) == Strides{1, t.numel() / t.size(-1)}; }

}  // namespace mkldnn_ext
