// Orders of memory: which strides stock gives a result, and where a view's elements lie under another order.
#pragma once

#include <c10/util/strides.h>

#include "lazy/keys.h"

namespace mkldnn_ext {

using Strides = at::DimVector;

using c10::contiguous_strides;

// For two dimensions or more.
Strides channels_last_strides(at::IntArrayRef sizes);

Strides strides_in(at::IntArrayRef sizes, at::MemoryFormat format);

// Those of a result of `sizes` in the memory format that `model` suggests.
Strides suggested_strides(at::IntArrayRef sizes, const Tensor& model);

// Those of clone() and empty_like().
Strides preserved_strides(const Tensor& model);

// Those of an elementwise kernel's result. The first operand wins where they disagree.
Strides pointwise_strides(at::ArrayRef<Tensor> operands);

// The dimensions from the outermost in memory to the innermost.
at::DimVector memory_order(at::IntArrayRef strides);

// Whether both put every element in the same place, so that they differ only in dimensions of size 1.
bool same_order(at::IntArrayRef sizes, at::IntArrayRef a, at::IntArrayRef b);

// Whether each dimension's stride is at least the next one's, as in a contiguous tensor and its slices.
bool is_row_major(const Tensor& tensor);

// Whether some elements are repeats, by a stride of 0.
bool is_expanded(const Tensor& tensor);

// A tensor without history or keys of ours on the same storage.
Tensor restrided(const Tensor& memory, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset);

// A tensor without memory, for code that reads sizes and strides alone.
Tensor stand_in(const Tensor& model);

// `view` lies on a storage that stands for `values` at `strides`, which leave no gaps. Returns the same elements as a
// view of `values`, or an undefined tensor if no strides describe them there.
Tensor mapped_view(const Tensor& view, at::IntArrayRef strides, const Tensor& values);

}  // namespace mkldnn_ext
