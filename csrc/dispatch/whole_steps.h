// Under enable(), operators outside any module's call are routed too, one at a time: those that read a lazy
// tensor, such as a loss, and large convolutions and warps of any tensor. No other operator reaches our code there.
#pragma once

#include "dispatch/values.h"

namespace mkldnn_ext {

// enable() and disable() call this.
void follow_whole_steps(bool on);

// Whether a call outside any module, which has reached the fallback, is to run as it would inside one.
bool continues_step(Values arguments);

}  // namespace mkldnn_ext
