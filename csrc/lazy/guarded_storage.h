// Storages whose memory does not always hold their values. A LazyStorage holds an expression in place of memory. The
// other kind, the storage of a forced view, is in mkldnn/forced_view.cpp. storage.h has the operations on lazy tensors.
#pragma once

#include <atomic>
#include <mutex>

#include "lazy/expression.h"

namespace mkldnn_ext {

// The tensors on such a storage carry kOurKeys.
class GuardedStorage : public c10::StorageImpl {
 public:
  using c10::StorageImpl::StorageImpl;

  // Puts the values in the memory. Returns whether they stay there, so that the storage needs no more guarding.
  virtual bool materialize() = 0;

  // Whether the memory is known to hold the values.
  virtual bool is_current() = 0;

  // While the returned token lives, asking for missing memory gives a null pointer in place of an error. torch's
  // `is_alias_of` asks for the pointer, but only to compare it.
  virtual std::shared_ptr<void> allow_null_pointer() { return nullptr; }

  // The guard calls this after an operator has used the memory.
  virtual void after_operator(bool /*may_keep_pointer*/) {}
};

// The values of a lazy storage.
struct LazyContents {
  Strides strides;  // the strides that stock would give a tensor of the expression's sizes
  Expression expression;

  at::IntArrayRef sizes() const { return expression->sizes(); }

  // Whether the tensor is the whole expression, with nothing left out, permuted or reinterpreted.
  bool is_all_of(const Tensor& tensor) const;

  // If the view is a slice along the channels and is whole otherwise, returns those channels.
  std::optional<kernels::Range> channels_in(const Tensor& view) const;

  // Whether `memory`, the caller's handle on the expression's buffer, may be overwritten or given away.
  bool owns(const Tensor& memory) const;

  // Returns the values at stock's strides, at the start of a storage that nothing else shares.
  Tensor in_stock_order() const;
};

class LazyStorage final : public GuardedStorage {
 public:
  LazyStorage(LazyContents initial, size_t bytes);

  bool materialize() override;
  bool is_current() override { return is_materialized_; }
  std::shared_ptr<void> allow_null_pointer() override;
  void release_resources() override;

  std::recursive_mutex mutex;            // guards `contents`
  std::optional<LazyContents> contents;  // empty once the storage is materialized

 private:
  void refuse_pointer();
  void return_token();

  std::atomic<bool> is_materialized_ = false;
  int live_tokens_ = 0;  // from allow_null_pointer
};

// Returns null for any other kind of storage. Every operator asks several times, and dynamic_cast would be slow.
inline LazyStorage* as_lazy(c10::StorageImpl* storage) {
  return storage && &typeid(*storage) == &typeid(LazyStorage) ? static_cast<LazyStorage*>(storage) : nullptr;
}

// These return null if the storage is an ordinary one.
GuardedStorage* guarded_storage(const c10::Storage& storage);
inline GuardedStorage* guarded_storage(const Tensor& tensor) { return guarded_storage(storage_of(tensor)); }

// Makes the tensor's own memory hold its values.
void materialize(const Tensor& tensor);

}  // namespace mkldnn_ext
