// The routes of resampling.cpp that share an operator with another file's.
#pragma once

#include "dispatch/routes.h"

namespace mkldnn_ext {

Routed adaptive_average_pool(Arguments arguments, size_t rank);

// aten::pad in the modes "reflect" and "replicate".
Routed pad_from_inside(Arguments arguments);

}  // namespace mkldnn_ext
