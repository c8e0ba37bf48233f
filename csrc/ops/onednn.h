// Convolution passes on oneDNN, reached through ATen.
#pragma once

#include "ops/geometry.h"

namespace mkldnn_ext {

// Whether oneDNN can be trusted with this layer at all.
bool onednn_takes(const Geometry& geometry);

// Whether oneDNN's bf16 kernels can be trusted with this layer. Otherwise it has to be given f32.
bool onednn_takes_bf16(const Geometry& geometry);

// All tensors share one dtype; the one that `pass` computes is undefined.
Tensor onednn_convolution(const Geometry& geometry, kernels::Pass pass, Tensor x, Tensor y, Tensor weight,
                          const Tensor& bias);

}  // namespace mkldnn_ext
