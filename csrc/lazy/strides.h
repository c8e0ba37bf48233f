// Orders of memory: which strides stock gives a result, and where a view's elements lie under another order.
#pragma once

#include <c10/util/strides.h>

#include "lazy/keys.h"

namespace mkldnn_ext {

using Strides = at::DimVector;

using c10::contiguous_strides;

// `sizes` has two dimensions or more.
Strides channels_last_strides(at::IntArrayRef sizes);

Strides strides_in(at::IntArrayRef sizes, at::MemoryFormat format);

// The strides of a result of `sizes` in the memory format that `model` suggests.
Strides suggested_strides(at::IntArrayRef sizes, const Tensor& model);

// The strides that clone() and empty_like() give.
Strides preserved_strides(const Tensor& model);

// The strides of an elementwise kernel's result. Where the operands' orders disagree, the first operand wins.
Strides pointwise_strides(at::ArrayRef<Tensor> operands);

// The dimensions from the outermost in memory to the innermost.
at::DimVector memory_order(at::IntArrayRef strides);

// Whether the strides `a` and `b` put every element in the same place, so that they differ only in dimensions of
// size 1.
bool same_order(at::IntArrayRef sizes, at::IntArrayRef a, at::IntArrayRef b);

// Whether each dimension's stride is at least the next one's, as in a contiguous tensor and its slices.
bool is_row_major(const Tensor& tensor);

// Whether some elements are repeats, by a stride of 0.
bool is_expanded(const Tensor& tensor);

// Returns a tensor on the same storage as `memory`, without history and without our dispatch keys.
Tensor restrided(const Tensor& memory, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset);

// Returns a tensor with the sizes and strides of `model` but no memory, for code that reads nothing else.
Tensor stand_in(const Tensor& model);

// Translates a view from one memory order to another. To the user, the storage of `view` holds `values` laid out at
// `strides`, which leave no gaps. In truth they lie at `values.strides()`. Returns the same elements as a view of
// `values`, or an undefined tensor if no strides describe them there.
Tensor mapped_view(const Tensor& view, at::IntArrayRef strides, const Tensor& values);

}  // namespace mkldnn_ext
