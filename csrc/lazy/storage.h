// Deferred tensors. Kernels work in channels-last memory and skip passes over it, while user code has to see the sizes,
// strides and aliasing that stock would give it. So a kernel's result is a tensor with stock's strides, on a storage
// that has no memory yet. The storage holds a note instead: a recipe for the values, over memory of our own.
//
// The invariants:
//  1. The storage owns the note, so views, `.data`, saved tensors and other threads all see one state.
//  2. Whoever does not know of notes closes the note first, which gives the storage real memory in stock's order.
//     Operators are stopped by kGuardKey, and requests for the pointer by the tensor (guarded_tensor.h). A request that
//     goes round both raises an error. A closed storage is ordinary for good.
//  3. No user can reach the memory that a recipe reads, and it is never written while two hold it. So a write to a
//     recipe's source cannot change the recipe: it either closes the source's own note or replaces it.
//  4. Backward saves the user's tensor, not its recipe, and reads whatever the storage holds by then.
//  5. What Python still holds is closed when the forward or backward pass ends (scope.h).
#pragma once

#include "lazy/parts.h"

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

// A tensor with these strides, which leave no gaps, and the recipe's values. Where nothing may be deferred, or the
// recipe reads borrowed memory, the values are written at once.
Tensor deferred(Recipe recipe, at::IntArrayRef strides);
Tensor deferred(std::shared_ptr<const Parts> parts, at::IntArrayRef strides);

// The same for new memory that holds the values already. If it is contiguous as asked, it is the result.
Tensor presented(Tensor values, at::IntArrayRef strides);

bool is_lazy(const Tensor& tensor);

// The recipe of a deferred tensor, unless it is a view that changes or leaves out something.
std::optional<Recipe> recipe_of(const Tensor& tensor);

// The parts of such a tensor, until something other than a convolution has needed them joined.
std::shared_ptr<const Parts> parts_of(const Tensor& tensor);

// Gives new values to a tensor that has a recipe.
void rewrite(const Tensor& tensor, Recipe recipe);

// Plain memory that holds a tensor's values, in whatever order they lie. A formula is computed, once.
Operand memory_of(const Tensor& tensor);
inline Tensor values_of(const Tensor& tensor) { return memory_of(tensor).data; }

// How to read a tensor, with as little as possible written out.
Operand operand_of(const Tensor& tensor);

// Runs `write` on plain memory that holds the values of `tensor` and of nothing else, in whatever order. Returns false,
// having done nothing, unless the tensor is deferred and covers its whole storage.
bool write_in_place(const Tensor& tensor, const std::function<void(const Tensor&)>& write);

// Whether `memory_of` would give channels-last memory, or with `sliced` a slice of such memory's channels.
bool lies_channels_last(const Tensor& tensor, bool sliced = false);

// A tensor's elements as floats, with the slack that kernels need. One value is repeated to fill `channels`.
std::vector<float> channel_values(const Tensor& tensor, int64_t channels);

// The same, or `missing` in each channel if the tensor is undefined.
std::vector<float> channel_values_or(const Tensor& tensor, int64_t channels, float missing);

// A tensor's values as contiguous rows of that width.
Tensor matrix_of(const Tensor& tensor, int64_t width);

}  // namespace mkldnn_ext
