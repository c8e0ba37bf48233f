#include "lazy/guarded_storage.h"

#include <c10/core/CPUAllocator.h>

#include "diagnostics/report.h"
#include "lazy/evaluation.h"
#include "lazy/scope.h"

namespace mkldnn_ext {

bool LazyContents::is_all_of(const Tensor& tensor) const {
  return tensor.sizes() == sizes() && tensor.scalar_type() == expression->dtype && tensor.storage_offset() == 0 &&
         same_order(sizes(), tensor.strides(), strides);
}

std::optional<kernels::Range> LazyContents::channels_in(const Tensor& view) const {
  if (view.dim() != std::ssize(sizes()) || view.dim() < 2 || view.scalar_type() != expression->dtype)
    return std::nullopt;
  if (view.numel() == 0 || strides[1] == 0) return std::nullopt;
  const kernels::Range channels{view.storage_offset() / strides[1], view.size(1)};
  at::DimVector sizes_with_all_channels(view.sizes());
  sizes_with_all_channels[1] = sizes()[1];
  const bool is_slice = sizes_with_all_channels == sizes() && same_order(view.sizes(), view.strides(), strides) &&
                        view.storage_offset() == channels.first * strides[1] && channels.end() <= sizes()[1];
  return is_slice ? std::optional(channels) : std::nullopt;
}

bool LazyContents::owns(const Tensor& memory) const {
  return expression.use_count() == 1 && is_sole_owner(memory, /*other_handles=*/1);  // the other is the node's
}

Tensor LazyContents::in_stock_order() const {
  const Tensor memory = materialized(expression);
  if (owns(memory) && same_order(sizes(), memory.strides(), strides)) return memory;
  const Trace trace("contiguous", in_backward() ? "backward" : "forward", "copy", memory,
                    "the values are needed in stock's order");
  return reordered(memory, strides);
}

LazyStorage::LazyStorage(LazyContents initial, size_t bytes)
    : GuardedStorage(use_byte_size_t(), static_cast<int64_t>(bytes), c10::DataPtr(nullptr, at::kCPU),
                     c10::GetCPUAllocator(), /*resizable=*/true),
      contents(std::move(initial)) {
  refuse_pointer();
}

bool LazyStorage::materialize() {
  const std::lock_guard lock(mutex);
  if (!contents) return true;
  const Tensor values = contents->in_stock_order();
  c10::DataPtr memory = values.storage().set_data_ptr({});  // takes the memory away from that storage
  set_data_ptr_noswap(std::move(memory));
  contents.reset();
  clear_data_ptr_access_error_msg_();
  is_materialized_ = true;
  return true;
}

std::shared_ptr<void> LazyStorage::allow_null_pointer() {
  const std::lock_guard lock(mutex);
  if (live_tokens_ == 0) clear_data_ptr_access_error_msg_();
  live_tokens_++;
  // A strong reference would hide from a kernel that it holds the last one.
  const c10::weak_intrusive_ptr weak(c10::intrusive_ptr<LazyStorage>::reclaim_copy(this));
  const auto on_destruction = [weak](void*) {
    if (const auto self = weak.lock()) self->return_token();
  };
  return {nullptr, on_destruction};
}

void LazyStorage::return_token() {
  const std::lock_guard lock(mutex);
  live_tokens_--;
  if (live_tokens_ == 0 && contents) refuse_pointer();
}

void LazyStorage::refuse_pointer() {
  release_data_and_set_meta_custom_data_ptr_error_msg_(
      "torch_mkldnn_ext: native code asked a storage for its memory before the values were written. Take the pointer "
      "from the tensor, with const_data_ptr() or data_ptr(), or do so once in Python beforehand.");
}

void LazyStorage::release_resources() {
  contents.reset();
  GuardedStorage::release_resources();
}

GuardedStorage* guarded_storage(const c10::Storage& handle) {
  c10::StorageImpl* storage = handle.unsafeGetStorageImpl();
  if (LazyStorage* const lazy = as_lazy(storage)) return lazy;
  return storage && typeid(*storage) != typeid(c10::StorageImpl) ? dynamic_cast<GuardedStorage*>(storage) : nullptr;
}

void materialize(const Tensor& tensor) {
  GuardedStorage* const storage = guarded_storage(tensor);
  const bool is_ordinary_now = storage ? storage->materialize() : true;
  if (is_ordinary_now && is_guarded(tensor)) remove_keys(tensor, kOurKeys);
}

}  // namespace mkldnn_ext
