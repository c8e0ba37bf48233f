// What verify() expects of a convolution's epilogue, from torch's own operators.
#pragma once

#include "lazy/pending.h"

namespace mkldnn_ext {

// What the epilogue makes of a convolution's result in float64.
Tensor dense_epilogue(const Tensor& result, const EpilogueForm& epilogue);

}  // namespace mkldnn_ext
