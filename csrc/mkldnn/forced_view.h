// Views that the strides do not allow, such as `x.view(n, -1)` of a channels-last tensor. Stock refuses them, but they
// work in a converted model and on MKLDNN tensors. A forced view has memory of its own, which only stages its source's
// values: it is filled before each use and copied back after a write. To autograd it is an ordinary view.
#pragma once

#include "lazy/keys.h"

namespace mkldnn_ext {

// `source` must be an ordinary tensor, and `sizes` must give as many elements as it has.
Tensor forced_view(const Tensor& source, at::IntArrayRef sizes);

// For a tensor on a forced view's storage, returns that view's source. For any other it returns an undefined tensor.
Tensor forced_source(const Tensor& tensor);

// Copies back whatever has been written through raw pointers to forced views. Nothing tells us of such a write, so the
// fallback calls this before each operator.
void flush_raw_writes();

}  // namespace mkldnn_ext
