// Lazy tensors. Kernels work in channels-last memory and skip passes over it, while user code has to see the sizes,
// strides and aliasing that stock would give it. So a kernel's result is a tensor with stock's strides, on a storage
// that has no memory yet. The storage holds an expression instead, over memory of our own.
//
// The invariants:
//  1. The storage owns the expression, so views, `.data`, saved tensors and other threads all see one state.
//  2. Whoever does not know of expressions materializes the tensor first, which gives the storage real memory in
//     stock's order. Operators are stopped by kGuardKey, and requests for the pointer by the tensor (guarded_tensor.h).
//     A request that goes round both raises an error. A materialized storage is ordinary for good.
//  3. No user can reach the memory that an expression reads, and it is never written while two hold it. So a write to a
//     tensor cannot change an expression that has read it: the tensor gets other memory, or another expression.
//  4. Backward saves the user's tensor, not its expression, and reads whatever the storage holds by then.
//  5. What Python still holds is materialized when the forward or backward pass ends, but see scope.h.
//  6. An expression that is all that keeps more memory alive than its values would take is written out (retention.h).
#pragma once

#include "lazy/evaluation.h"

namespace mkldnn_ext {

// A storage whose memory does not always hold its values. Its tensors carry kOurKeys.
class GuardedStorage : public c10::StorageImpl {
 public:
  using c10::StorageImpl::StorageImpl;

  // Puts the values in the memory. Returns whether they stay there, so that the storage needs no more guarding.
  virtual bool materialize() = 0;

  // Whether the memory is known to hold the values.
  virtual bool is_current() = 0;

  // While the result lives, a request for missing memory gives null and no error. `is_alias_of` makes such a request.
  virtual std::shared_ptr<void> inspection() { return nullptr; }

  // Follows an operator that has used the memory, and has kept no pointer to it if `released`.
  virtual void used(bool /*released*/) {}
};

GuardedStorage* guarded_storage(const c10::Storage& storage);
inline GuardedStorage* guarded_storage(const Tensor& tensor) { return guarded_storage(storage_of(tensor)); }

// Throws if the storage is too small. FSDP and reversible networks free it while the tensor lives on.
void check_allocated(const Tensor& tensor);

// Makes the tensor's own memory hold its values.
void materialize(const Tensor& tensor);

// A tensor with these strides, which leave no gaps, and the expression's values. Where nothing may be lazy, or the
// expression reads borrowed memory, the values are written at once.
Tensor lazy(Expression expression, at::IntArrayRef strides);
inline Tensor lazy(Tensor memory, at::IntArrayRef strides) { return lazy(buffer(std::move(memory)), strides); }

// The same for new memory that holds the values already. If it is contiguous as asked, it is the result.
Tensor presented(Tensor values, at::IntArrayRef strides);

bool is_lazy(const Tensor& tensor);

// Whether the tensor is lazy, and is no view that changes or leaves out something.
bool is_whole(const Tensor& tensor);

// Whether its storage holds more than a buffer, so that stock's kernels would need a pass to get the values.
bool is_unevaluated(const Tensor& tensor);

// Whether each byte of the storage belongs to just one element.
inline bool fills_storage(const Tensor& t) {
  return t.nbytes() == storage_of(t).nbytes() && t.is_non_overlapping_and_dense();
}

// Gives new values to a lazy tensor that fills its storage.
void rewrite(const Tensor& tensor, Expression expression);

// Any ordinary tensor's values, with as little as possible written out.
Expression expression_of(const Tensor& tensor);

// Plain memory that holds them, in whatever order they lie.
inline Tensor values_of(const Tensor& tensor) { return materialized(expression_of(tensor)); }

// Runs `write` on plain memory that holds the values of `tensor` and of nothing else, in whatever order. Returns false,
// having done nothing, unless the tensor is lazy and covers its whole storage.
bool write_in_place(const Tensor& tensor, const std::function<void(const Tensor&)>& write);

// Whether `values_of` would give channels-last memory, or with `sliced` a slice of such memory's channels.
bool lies_channels_last(const Tensor& tensor, bool sliced = false);

// A tensor's elements as floats, with the slack that kernels need; or `missing` in each channel if it is undefined.
std::vector<float> channel_values(const Tensor& tensor, int64_t channels, float missing = 0);

// A tensor's values as contiguous rows of that width.
Tensor matrix_of(const Tensor& tensor, int64_t width);

}  // namespace mkldnn_ext
