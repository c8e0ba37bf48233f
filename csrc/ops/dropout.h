// Dropout's mask as stock draws it, but on vectors and as bits. Drawing leaves the generator as bernoulli_ would.
#pragma once

#include "lazy/expression.h"

namespace mkldnn_ext {

// Some builds of torch draw with MKL instead, and then nothing else here may be used.
bool stock_uses_twister();

// Draws for contiguous [sample][channel][pixel], and returns [sample][pixel][channel] with the channels padded to 16.
Tensor transposed_dropout_bits(double kept, const kernels::Extent& shape);

// The factor that dropout multiplies by.
Expression dropout_noise(const Tensor& bits, const Grid& grid, int64_t pitch, double kept, at::ScalarType dtype);

}  // namespace mkldnn_ext
