// Native code can read a tensor's memory without passing the dispatcher. But each of torch's accessors first asks the
// TensorImpl for its storage, through a virtual function. So the tensors on a GuardedStorage have a subclass of
// TensorImpl, which materializes the storage at that point. It makes an exception for two callers that take no pointer:
// our own code (MetadataOnlyScope), and the autograd engine.
#pragma once

#include "lazy/keys.h"

namespace mkldnn_ext {

// Returns `fresh` with that subclass as its TensorImpl, if it lies on a GuardedStorage and nobody else holds it yet.
Tensor with_guarded_impl(Tensor fresh);

// Returns a new tensor of that subclass, with kOurKeys. The caller sets its sizes.
Tensor guarded_tensor(c10::Storage storage, caffe2::TypeMeta dtype);

}  // namespace mkldnn_ext
