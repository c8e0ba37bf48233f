// How long tensors stay lazy. Each forward and backward pass keeps a list of the guarded tensors that were made in it.
// When the pass ends, it materializes those that the user's code can still reach.
#pragma once

#include "lazy/keys.h"

namespace mkldnn_ext {

// Adds a guarded tensor to the list of the current pass, without keeping it alive. Outside any pass it does nothing.
void track_until_pass_ends(const Tensor& tensor);

// These two enclose the outermost call of a converted model.
void begin_forward();

// Materializes the tensors that Python holds. Those that only the autograd graph holds stay lazy. Under enable(), those
// with history stay lazy too, so that the loss can extend their expressions.
void end_forward();

}  // namespace mkldnn_ext
