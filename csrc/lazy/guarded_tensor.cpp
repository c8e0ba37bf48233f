#include "lazy/guarded_tensor.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include "lazy/guarded_storage.h"
#include "lazy/lifetime.h"

namespace mkldnn_ext {
namespace {

// Why the engine is recognised by elimination
//
// Before the engine adds two gradients, it checks whether it may add in place (can_accumulate_inplace, in torch's
// input_buffer.cpp). If it holds the last reference to the first gradient, it calls `has_storage()` and then
// `storage().use_count()`. It takes no pointer, and materializing there would cost every residual connection a pass
// over memory. But a request for the pointer begins with the same two calls, and torch offers nothing that tells the
// callers apart:
//
//  - The engine sets no flag while it accumulates. The current node is still the one that has just run.
//  - StorageImpl::set_materializer would let us wait for the pointer itself, but only a request for a writable pointer
//    calls that hook. `const_data_ptr()` does not.
//  - The check stops earlier for a tensor subclass, for strides with gaps and for a second reference. But torch's
//    derivative formulas take other paths for a subclass, everybody would see the false strides, and a second reference
//    would keep each gradient's memory alive.
//  - torch's generated nodes have no base class or flag that sets them apart from a user's node in C++. Their namespace
//    does, and the Itanium C++ ABI, which GCC and clang follow, fixes how that is spelled in a type's name.
//
// A wrong guess cannot give a wrong value. If the engine is taken for another caller, a tensor is materialized without
// need. If another caller is taken for the engine, a lazy storage refuses its request for the pointer with an error.
// test/semantics/test_native_code.py tries the callers that we know.

// Whether a node or a hook is ours, or one of torch's derivative formulas. Those read through the dispatcher alone.
template <class T>
bool is_known_code(const T& object) {
  constexpr std::string_view kOurNamespace = "N10mkldnn_ext";                   // mkldnn_ext::
  constexpr std::string_view kFormulaNamespace = "N5torch8autograd9generated";  // torch::autograd::generated::
  const std::string_view type = typeid(object).name();
  return type.starts_with(kOurNamespace) || type.starts_with(kFormulaNamespace);
}

bool runs_only_known_code(torch::autograd::Node& node) {
  // After a write to a view, CopySlices wraps the operator's node. It releases that node once it has run.
  const auto* const wrapper = dynamic_cast<const torch::autograd::CopySlices*>(&node);
  const torch::autograd::Node* const inner = wrapper ? wrapper->fn.get() : &node;
  if (inner && !is_known_code(*inner)) return false;
  const auto are_known = [](const auto& hooks) {
    return std::ranges::all_of(hooks, [](const auto& hook) { return is_known_code(*hook); });
  };
  return are_known(node.tensor_pre_hooks()) && are_known(node.pre_hooks()) && are_known(node.post_hooks());
}

bool is_engine_asking(const c10::TensorImpl& tensor) {
  const auto node = torch::autograd::get_current_node();
  if (!node || MetadataOnlyScope::running()) return false;
  // A forced view's storage would hand out a pointer to stale values, so no guess is made for it.
  if (!as_lazy(tensor.unsafe_storage().unsafeGetStorageImpl())) return false;
  const bool is_last_reference = c10::raw::intrusive_ptr::use_count(const_cast<c10::TensorImpl*>(&tensor)) == 1;
  if (!is_last_reference) return false;
  if (c10::impl::check_python_gil()) return false;                                // Python code is running
  if (!at::SavedTensorDefaultHooks::get_tls_state().stack.empty()) return false;  // a checkpoint may be recomputing
  return runs_only_known_code(*node);
}

class GuardedTensor final : public c10::TensorImpl {
 public:
  using c10::TensorImpl::TensorImpl;

  // Every request for the tensor's pointer begins here, our own too.
  bool has_storage() const override {
    GuardedStorage* const storage = unmaterialized();
    if (storage && !is_engine_asking(*this)) storage->materialize();
    return TensorImpl::has_storage();
  }

  const c10::Storage& storage() const override {
    if (GuardedStorage* const storage = unmaterialized()) {
      if (MetadataOnlyScope* const scope = MetadataOnlyScope::running()) {
        scope->keep(storage->allow_null_pointer());
      } else if (!is_engine_asking(*this)) {
        storage->materialize();
      }
    }
    return TensorImpl::storage();
  }

  // `detach()`, `.data` and saved tensors come from these two.
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override {
    Tensor copy = with_guarded_impl(Tensor(TensorImpl::shallow_copy_and_detach(version, may_change)));
    // `.data` does not pass the dispatcher, so its result is tracked here. A copy that is made inside an operator is
    // being saved for backward, and stays lazy.
    const bool is_inside_operator = c10::impl::tls_is_dispatch_key_excluded(kRouteKey);
    if (unmaterialized() && !is_inside_operator) track_until_pass_ends(copy);
    return copy.unsafeReleaseIntrusivePtr();
  }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override {
    return shallow_copy_and_detach(std::as_const(version), may_change);
  }

  static Tensor copy_of(const c10::TensorImpl& plain) {
    Tensor copy = at::detail::make_tensor<GuardedTensor>(VIEW, c10::Storage(plain.unsafe_storage()), plain.key_set(),
                                                         plain.dtype());
    copy_tensor_metadata(&plain, copy.unsafeGetTensorImpl(), plain.version_counter(),
                         plain.allow_tensor_metadata_change());
    return copy;
  }

 private:
  // Returns the tensor's storage if its memory may not hold the values, and otherwise null.
  GuardedStorage* unmaterialized() const {
    GuardedStorage* storage = key_set_.has(kGuardKey) ? guarded_storage(unsafe_storage()) : nullptr;
    return storage && !storage->is_current() ? storage : nullptr;
  }
};

}  // namespace

Tensor with_guarded_impl(Tensor fresh) {
  const c10::TensorImpl& impl = *fresh.unsafeGetTensorImpl();
  const bool is_plain = typeid(impl) == typeid(c10::TensorImpl) && fresh.use_count() == 1 && !impl.autograd_meta() &&
                        !impl.pyobj_slot()->load_pyobj();
  return is_plain && guarded_storage(fresh) ? GuardedTensor::copy_of(impl) : fresh;
}

Tensor guarded_tensor(c10::Storage storage, caffe2::TypeMeta dtype) {
  Tensor tensor =
      at::detail::make_tensor<GuardedTensor>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), dtype);
  add_keys(tensor, kOurKeys);
  return tensor;
}

}  // namespace mkldnn_ext
