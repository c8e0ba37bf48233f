// What verify() expects of a convolution's epilogue, from torch's own operators.
#pragma once

#include "lazy/lowering.h"

namespace mkldnn_ext {

// A float64 gradient times the derivative of the form's activation.
Tensor dense_epilogue(const Tensor& grad, const FastForm& form);

}  // namespace mkldnn_ext
