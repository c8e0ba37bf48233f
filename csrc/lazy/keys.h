// The two dispatch keys through which operators reach us. torch itself sets neither.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <c10/util/DeadlockDetection.h>

#include "runtime/flags.h"

namespace mkldnn_ext {

using at::Tensor;

// Above autograd and autocast, where dispatch/fallback.cpp sees an operator as the user called it. It is set for the
// thread while a converted model runs, and on MKLDNN tensors, on bf16 weights and on guarded tensors.
constexpr auto kRouteKey = c10::DispatchKey::DeferredInit;

// Just above the CPU's kernels, where dispatch/guard.cpp sees whatever is about to read memory. It is set on the
// tensors of a GuardedStorage. Views inherit it, and nothing in torch turns it off.
constexpr auto kGuardKey = c10::DispatchKey::FPGA;

constexpr c10::DispatchKeySet kOurKeys({kRouteKey, kGuardKey});

void add_keys(const Tensor& tensor, c10::DispatchKeySet keys);
void remove_keys(const Tensor& tensor, c10::DispatchKeySet keys);
inline bool is_guarded(const Tensor& tensor) { return tensor.key_set().has(kGuardKey); }

// A tensor's storage, if it has one. Unlike `storage()` and `is_alias_of`, these never materialize it.
inline const c10::Storage& storage_of(const Tensor& tensor) { return tensor.unsafeGetTensorImpl()->unsafe_storage(); }
inline bool same_storage(const Tensor& a, const Tensor& b) {
  return storage_of(a) && storage_of(a).unsafeGetStorageImpl() == storage_of(b).unsafeGetStorageImpl();
}

// Marks code that may look at a lazy tensor's storage without materializing it, because it takes no pointer. Python
// code that it calls, such as a dispatch mode, is not covered: that shows by its taking the GIL.
class OwnCode {
 public:
  explicit OwnCode(bool own = true) : own_(own), scope_(innermost_, this) {}

  // The innermost mark, if it covers the code that is running.
  static OwnCode* running() {
    OwnCode* const mark = innermost_;
    return mark && mark->own_ && (mark->has_gil_ || !c10::impl::check_python_gil()) ? mark : nullptr;
  }

  // Keeps an object until the marked code ends.
  void keep(std::shared_ptr<void> object) { kept_.push_back(std::move(object)); }

 private:
  static inline thread_local OwnCode* innermost_ = nullptr;
  const bool own_, has_gil_ = c10::impl::check_python_gil();
  const Override<OwnCode*> scope_;
  c10::SmallVector<std::shared_ptr<void>, 2> kept_;
};

// Keeps the fallback and autocast out of the ATen calls that our own code makes.
struct NoRoutingGuard {
  OwnCode own;
  c10::impl::ExcludeDispatchKeyGuard guard{c10::DispatchKeySet({kRouteKey, c10::DispatchKey::AutocastCPU})};
};

// Keeps out autograd, tracers, transforms and dispatch modes as well: for work on values that is no part of the
// user's program.
struct BelowAutogradGuard {
  c10::impl::ExcludeDispatchKeyGuard guard{
      c10::DispatchKeySet(c10::DispatchKeySet::FULL) -
      c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Python)};
};

// Whether raw kernels may read the tensor: it is no subclass, transform wrapper, lazy negation or dual number.
inline bool is_ordinary(const Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr auto kAllowed =
      c10::DispatchKeySet({Key::CPU, Key::ADInplaceOrView, Key::AutogradCPU, Key::AutocastCPU}) | kOurKeys;
  return tensor.key_set().has(Key::CPU) && (tensor.key_set() | kAllowed) == kAllowed && !tensor._fw_grad(0).defined();
}

inline bool is_f32_or_bf16(const Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kBFloat16;
}

// Sparse tensors become dense, with a gradient for every element.
inline Tensor densified(const Tensor& tensor) {
  const bool sparse = tensor.defined() && tensor.layout() != at::kStrided && !tensor.is_mkldnn();
  return sparse ? tensor.to_dense(std::nullopt, /*masked_grad=*/false) : tensor;
}

}  // namespace mkldnn_ext
