// The part of float32 gradient accumulation that Python cannot express; see _optim/accumulation.py.
#pragma once

#include <ATen/core/Tensor.h>

namespace mkldnn_ext {

// Makes the engine add up a 16-bit leaf's gradients of one backward pass in f32, if master_weights has marked the leaf.
// The setting lives in the leaf's AccumulateGrad node, and does nothing if there is none: a second use always finds
// one. The leaf's own `grad_dtype` is left alone, since DistributedDataParallel refuses a `.grad` of another dtype.
void widen_gradient_sum(const at::Tensor& tensor);

}  // namespace mkldnn_ext
