// What softmax, maxima and cross entropy over the channels have in common.
#pragma once

#include "lazy/keys.h"

namespace mkldnn_ext {

// Whether x is a kernel's result with that dimension innermost, and our pass over it is faster than torch's.
bool gains_over_dimension(const Tensor& x, int64_t dim);

}  // namespace mkldnn_ext
