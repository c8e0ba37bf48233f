#include "lazy/keys.h"

namespace mkldnn_ext {
namespace {

// TensorImpl has no public way to change its keys. A pointer to the protected member, taken in a subclass, reaches
// them.
struct KeyAccess : c10::TensorImpl {
  static c10::DispatchKeySet& of(const Tensor& tensor) { return tensor.unsafeGetTensorImpl()->*&KeyAccess::key_set_; }
};

}  // namespace

void add_keys(const Tensor& tensor, c10::DispatchKeySet keys) { KeyAccess::of(tensor) = tensor.key_set() | keys; }

void remove_keys(const Tensor& tensor, c10::DispatchKeySet keys) { KeyAccess::of(tensor) = tensor.key_set() - keys; }

}  // namespace mkldnn_ext
