#include "lazy/guarded_tensor.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include "lazy/scope.h"
#include "lazy/storage.h"

namespace mkldnn_ext {
namespace {

// Whether a node or a hook is ours, or one of torch's derivative formulas. Those read through the dispatcher alone.
template <class T>
bool is_known_code(const T& object) {
  const std::string_view mangled = typeid(object).name();
  return mangled.starts_with("N10mkldnn_ext") || mangled.starts_with("N5torch8autograd9generated");
}

// A write to a view has a node around the operator's own, which it may have let go.
bool is_known_node(const torch::autograd::Node& node) {
  const auto* const on_view = dynamic_cast<const torch::autograd::CopySlices*>(&node);
  return on_view ? !on_view->fn || is_known_code(*on_view->fn) : is_known_code(node);
}

// Before the engine adds two gradients, it asks for the storage of the one that it alone holds, to see whether it can
// add in place. No flag marks that moment, so this rules out every other caller: our code, a custom Function, a hook,
// any Python code, and a checkpoint that recomputes.
bool is_engine_asking(const c10::TensorImpl& tensor) {
  const auto node = torch::autograd::get_current_node();
  if (!node || OwnCode::running() || c10::raw::intrusive_ptr::use_count(const_cast<c10::TensorImpl*>(&tensor)) != 1 ||
      c10::impl::check_python_gil() || !at::SavedTensorDefaultHooks::get_tls_state().stack.empty()) {
    return false;
  }
  const auto known = [](const auto& hooks) {
    return std::ranges::all_of(hooks, [](const auto& hook) { return is_known_code(*hook); });
  };
  return is_known_node(*node) && known(node->tensor_pre_hooks()) && known(node->pre_hooks()) &&
         known(node->post_hooks());
}

class GuardedTensor final : public c10::TensorImpl {
 public:
  using c10::TensorImpl::TensorImpl;

  // Every request for the tensor's pointer begins here, our own too.
  bool has_storage() const override {
    if (GuardedStorage* storage = unmaterialized(); storage && !is_engine_asking(*this)) storage->materialize();
    return TensorImpl::has_storage();
  }

  const c10::Storage& storage() const override {
    if (GuardedStorage* storage = unmaterialized()) {
      if (OwnCode* own = OwnCode::running()) {
        own->keep(storage->inspection());
      } else if (!is_engine_asking(*this)) {
        storage->materialize();
      }
    }
    return TensorImpl::storage();
  }

  // `detach()`, `.data` and saved tensors come from these two.
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override {
    Tensor copy = guarded(Tensor(TensorImpl::shallow_copy_and_detach(version, may_change)));
    // `.data` does not pass the dispatcher. A copy that is made inside an operator is saved for backward, and stays
    // lazy.
    if (unmaterialized() && !c10::impl::tls_is_dispatch_key_excluded(kRouteKey)) watch(copy);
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
  GuardedStorage* unmaterialized() const {
    GuardedStorage* storage = key_set_.has(kGuardKey) ? guarded_storage(unsafe_storage()) : nullptr;
    return storage && !storage->is_current() ? storage : nullptr;
  }
};

}  // namespace

Tensor guarded(Tensor fresh) {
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
