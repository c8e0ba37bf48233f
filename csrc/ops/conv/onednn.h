// Convolution passes on oneDNN, reached through ATen.
#pragma once

#include "ops/conv/geometry.h"

namespace mkldnn_ext {

// All tensors share one dtype; the one that `pass` computes is undefined.
Tensor onednn_convolution(const Geometry& geometry, kernels::Pass pass, Tensor x, Tensor y, Tensor weight,
                          const Tensor& bias);

}  // namespace mkldnn_ext
