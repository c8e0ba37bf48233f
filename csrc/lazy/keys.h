// The two dispatch keys through which operators reach us, which torch itself never sets, and the guards that keep our
// own calls of torch from reaching us again.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <c10/util/DeadlockDetection.h>

#include "runtime/flags.h"

namespace mkldnn_ext {

using at::Tensor;

// This key lies above autograd and autocast, where dispatch/fallback.cpp sees an operator as the user called it. It is
// set for the thread while a converted model runs, and on MKLDNN tensors, on bf16 weights and on guarded tensors.
constexpr auto kRouteKey = c10::DispatchKey::DeferredInit;

// This key lies just above the CPU's kernels, where dispatch/guard.cpp sees whatever is about to read memory. It is set
// on the tensors of a GuardedStorage. Views inherit it, and nothing in torch turns it off.
constexpr auto kGuardKey = c10::DispatchKey::FPGA;

constexpr c10::DispatchKeySet kOurKeys({kRouteKey, kGuardKey});

void add_keys(const Tensor& tensor, c10::DispatchKeySet keys);
void remove_keys(const Tensor& tensor, c10::DispatchKeySet keys);
inline bool is_guarded(const Tensor& tensor) { return tensor.key_set().has(kGuardKey); }

// Unlike `storage()` and `is_alias_of`, these two never materialize a tensor, and accept one without a storage.
inline const c10::Storage& storage_of(const Tensor& tensor) { return tensor.unsafeGetTensorImpl()->unsafe_storage(); }
inline bool same_storage(const Tensor& a, const Tensor& b) {
  return storage_of(a) && storage_of(a).unsafeGetStorageImpl() == storage_of(b).unsafeGetStorageImpl();
}

// Marks code that may look at a lazy tensor's storage without materializing it, because it takes no pointer. The mark
// does not cover Python code that is called from there, such as a dispatch mode, which shows by its taking the GIL.
// MetadataOnlyScope(false) suspends an outer mark.
class MetadataOnlyScope {
 public:
  explicit MetadataOnlyScope(bool is_on = true) : is_on_(is_on), scope_(innermost_, this) {}

  // Returns the innermost mark if it covers the code that is running, and otherwise null.
  static MetadataOnlyScope* running() {
    MetadataOnlyScope* const mark = innermost_;
    if (!mark || !mark->is_on_) return nullptr;
    const bool has_entered_python = !mark->began_with_gil_ && c10::impl::check_python_gil();
    return has_entered_python ? nullptr : mark;
  }

  // Keeps an object alive until the marked code ends.
  void keep(std::shared_ptr<void> object) { kept_.push_back(std::move(object)); }

 private:
  static inline thread_local MetadataOnlyScope* innermost_ = nullptr;
  const bool is_on_;
  const bool began_with_gil_ = c10::impl::check_python_gil();
  const Override<MetadataOnlyScope*> scope_;
  c10::SmallVector<std::shared_ptr<void>, 2> kept_;
};

// Keeps the fallback and autocast out of the ATen calls that our own code makes.
struct NoRoutingGuard {
  MetadataOnlyScope takes_no_pointer;
  c10::impl::ExcludeDispatchKeyGuard guard{c10::DispatchKeySet({kRouteKey, c10::DispatchKey::AutocastCPU})};
};

// Keeps out autograd, tracers, transforms and dispatch modes as well. It is for work on values that is not a part of
// the user's program.
struct BelowAutogradGuard {
  c10::impl::ExcludeDispatchKeyGuard guard{
      c10::DispatchKeySet(c10::DispatchKeySet::FULL) -
      c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Python)};
};

// Whether raw kernels may read the tensor: it is a dense CPU tensor, and not a subclass, a transform's wrapper, a
// view with the negation bit or a dual number of forward-mode AD.
inline bool is_ordinary(const Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr auto kAllowed =
      c10::DispatchKeySet({Key::CPU, Key::ADInplaceOrView, Key::AutogradCPU, Key::AutocastCPU}) | kOurKeys;
  return tensor.key_set().has(Key::CPU) && (tensor.key_set() | kAllowed) == kAllowed && !tensor._fw_grad(0).defined();
}

inline bool is_f32_or_bf16(const Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kBFloat16;
}

// Returns a sparse tensor as a dense one, with a gradient for every element. Any other is returned as it is.
inline Tensor densified(const Tensor& tensor) {
  const bool sparse = tensor.defined() && tensor.layout() != at::kStrided && !tensor.is_mkldnn();
  return sparse ? tensor.to_dense(std::nullopt, /*masked_grad=*/false) : tensor;
}

}  // namespace mkldnn_ext
