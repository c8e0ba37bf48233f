// Views that the strides do not allow, such as `x.view(n, -1)` of a channels-last tensor. Stock refuses them, but they
// work in a converted model and on MKLDNN tensors. A forced view has memory of its own, which only stages its source's
// values: it is filled before each use and copied back after a write. To autograd it is an ordinary view.
#pragma once

#include "lazy/keys.h"

namespace mkldnn_ext {

// `sizes` has as many elements as `source`, which is ordinary.
Tensor forced_view(const Tensor& source, at::IntArrayRef sizes);

// The tensor whose elements the storage of a forced view stands for; undefined for any other tensor.
Tensor forced_source(const Tensor& tensor);

// Copies back what has been written through pointers to forced views, of which nothing tells us.
void pass_on_raw_writes();

}  // namespace mkldnn_ext
