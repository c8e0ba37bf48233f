// The part of float32 gradient accumulation that Python cannot express; see _optim/accumulation.py.
#pragma once

#include <ATen/core/Tensor.h>

namespace mkldnn_ext {

// Makes the engine add up a 16-bit leaf's gradients of one backward pass in f32, if master_weights has marked the leaf.
// The setting lives in the leaf's AccumulateGrad node. If there is none yet, this is the leaf's first use, and there is
// nothing to add up. The leaf's own `grad_dtype` is left alone, since DistributedDataParallel refuses a `.grad` of
// another dtype.
void widen_gradient_sum(const at::Tensor& tensor);

}  // namespace mkldnn_ext
