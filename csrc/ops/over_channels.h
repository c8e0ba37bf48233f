// What softmax, maxima and cross entropy over the channels have in common.
#pragma once

#include "lazy/expression.h"

namespace mkldnn_ext {

// Each channel's number, as an operand on the grid.
Expression channel_numbers(const Grid& grid);

// Whether our passes over such a grid are faster than torch's kernel.
bool gains_over_channels(const Grid& grid);

}  // namespace mkldnn_ext
