// Lazy tensors. Kernels work in channels-last memory and skip passes over it, while user code has to see the sizes,
// strides and aliasing that stock would give it. So a kernel's result is a tensor with stock's strides, on a storage
// that has no memory yet. The storage holds an expression instead, over memory of our own.
//
// The invariants:
//  1. The storage owns the expression, so views, `.data`, saved tensors and other threads all see one state.
//  2. Code that does not know of expressions finds the tensor materialized: its storage then has real memory, in
//     stock's order, and is ordinary for good. kGuardKey intercepts operators, and guarded_tensor.h intercepts requests
//     for the pointer. A request that avoids both raises an error.
//  3. No user can reach the memory that an expression reads, and that memory is never written while it has two holders.
//     So a write to a tensor cannot change an expression that has read it. The tensor gets other memory, or another
//     expression.
//  4. Backward saves the user's tensor, not its expression, and reads whatever the storage holds by then.
//  5. Tensors that Python still holds are materialized when the forward or backward pass ends (lifetime.h).
//  6. An expression is written out if it alone keeps more memory alive than its values would take (retention.h).
//
// Each file in this folder uses only those that stand before it here: keys, scope, strides, image, expression, graph,
// lowering, pending, evaluation, retention, guarded_storage, lifetime, guarded_tensor, storage, extension_node.
#pragma once

#include "lazy/evaluation.h"
#include "lazy/guarded_storage.h"

namespace mkldnn_ext {

// Throws if the tensor's storage is too small for it. FSDP and reversible networks free a storage while its tensor
// lives.
void check_allocated(const Tensor& tensor);

// Returns a tensor with the expression's values and these strides, which must leave no gaps. The values are written at
// once where nothing may be lazy, or if the expression reads borrowed memory.
Tensor lazy(Expression expression, at::IntArrayRef strides);
inline Tensor lazy(Tensor memory, at::IntArrayRef strides) { return lazy(buffer(std::move(memory)), strides); }

// Like `lazy`, for new memory that holds the values already. If that memory is contiguous and so are the strides, the
// result is an ordinary tensor on it.
Tensor presented(Tensor values, at::IntArrayRef strides);

bool is_lazy(const Tensor& tensor);

// Whether the tensor is lazy, and is its storage's whole expression with nothing left out or permuted.
bool is_whole(const Tensor& tensor);

// Whether the tensor is lazy and its expression is more than a buffer, so that stock's kernels would need a pass to get
// the values.
bool is_unevaluated(const Tensor& tensor);

// Whether each byte of the storage belongs to exactly one of the tensor's elements.
inline bool fills_storage(const Tensor& t) {
  return t.nbytes() == storage_of(t).nbytes() && t.is_non_overlapping_and_dense();
}

// Gives new values to a lazy tensor that fills its storage.
void rewrite(const Tensor& tensor, Expression expression);

// Returns the values of any ordinary tensor, lazy or not, and writes out as little as possible to do so.
Expression expression_of(const Tensor& tensor);

// Returns plain memory that holds the tensor's values, in whatever order they lie.
inline Tensor values_of(const Tensor& tensor) { return materialized(expression_of(tensor)); }

// Runs `write` on plain memory that holds the values of `tensor` and of nothing else, in whatever order. Returns false,
// having done nothing, unless the tensor is lazy and covers its whole storage.
bool write_in_place(const Tensor& tensor, const std::function<void(const Tensor&)>& write);

// Whether `values_of` would give channels-last memory, or with `sliced` a slice of such memory's channels.
bool lies_channels_last(const Tensor& tensor, bool sliced = false);

// Returns a tensor's elements as floats, followed by the slack that kernels need. An undefined tensor gives `missing`
// for each channel.
std::vector<float> channel_values(const Tensor& tensor, int64_t channels, float missing = 0);

// Returns a tensor's values as a contiguous matrix with rows of that width.
Tensor matrix_of(const Tensor& tensor, int64_t width);

}  // namespace mkldnn_ext
