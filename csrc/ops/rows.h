// Contiguous memory as rows of its last dimension, which holds the channels after a linear layer.
#pragma once

#include "ops/node.h"

namespace mkldnn_ext {

inline bool has_large_rows(const Tensor& x) {
  return is_f32_or_bf16(x) && x.numel() >= kSmallestActivation && x.size(-1) >= 32 && x.is_contiguous() && !is_lazy(x);
}

inline Operand rows_of(const Tensor& tensor) { return {matrix_of(tensor, tensor.size(-1)), nullptr, {}, true}; }

inline Tensor from_rows(const Tensor& rows, at::IntArrayRef sizes, at::IntArrayRef strides) {
  return presented(restrided(rows, sizes, contiguous_strides(sizes), 0), strides);
}

}  // namespace mkldnn_ext
