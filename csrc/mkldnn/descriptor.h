// Makes real torch._mkldnn tensors on dense memory. This is the only code that knows the bytes of oneDNN's descriptor.
#pragma once

#include "lazy/keys.h"

namespace mkldnn_ext {

// Returns an MKLDNN tensor that stock's kernels can read in place, or an undefined tensor if oneDNN cannot describe
// `dense`. The caller keeps `dense` alive.
Tensor describe_to_onednn(const Tensor& dense);

// Returns an MKLDNN tensor with the sizes and dtype of `dense`, but with no memory for stock's kernels to read.
Tensor placeholder_like(const Tensor& dense);

// These copy between dense tensors and MKLDNN tensors that own their memory, by stock's kernels and without history.
Tensor copy_to_stock(const Tensor& dense);
Tensor copy_from_stock(const Tensor& mkldnn);
void write_to_stock(const Tensor& dense, Tensor mkldnn);

}  // namespace mkldnn_ext
