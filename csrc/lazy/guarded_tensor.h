// Native code can read a tensor's memory without passing the dispatcher. Every accessor of torch's first asks the
// TensorImpl for its storage, through a virtual function. So the tensors of a GuardedStorage have a TensorImpl of our
// own, which materializes the storage when anyone asks, other than our code (OwnCode) and the autograd engine.
#pragma once

#include "lazy/keys.h"

namespace mkldnn_ext {

// The same tensor with that TensorImpl, if it lies on a GuardedStorage. Nobody else may hold `fresh` yet.
Tensor guarded(Tensor fresh);

// A new tensor with that TensorImpl and with kOurKeys, whose sizes are yet to be set.
Tensor guarded_tensor(c10::Storage storage, caffe2::TypeMeta dtype);

}  // namespace mkldnn_ext
