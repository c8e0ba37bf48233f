// Draws the mask that stock's dropout would draw, but on vectors and as bits. The generator ends in stock's state too.
#pragma once

#include "lazy/expression.h"

namespace mkldnn_ext {

// Whether torch's bernoulli_ draws from its Mersenne Twister. Some builds use MKL instead, and then the functions below
// must not be used.
bool stock_uses_twister();

// Draws the mask of a contiguous [sample][channel][pixel] tensor, and returns it as [sample][pixel][channel], with the
// channels padded to a multiple of 16.
Tensor transposed_dropout_bits(double keep_probability, const kernels::Extent& shape);

// What dropout multiplies by: 0, or 1 / keep_probability. Each pixel's bits begin `pitch` after the previous pixel's.
Expression dropout_noise(const Tensor& bits, const Grid& grid, int64_t pitch, double keep_probability,
                         at::ScalarType dtype);

}  // namespace mkldnn_ext
