// Under enable(), operators outside any module's call are routed too, one at a time: those that go on from a lazy
// tensor, such as a loss, and large convolutions and warps of any tensor. All others never meet our code.
#pragma once

#include "dispatch/values.h"

namespace mkldnn_ext {

void follow_whole_steps(bool on);

// Whether a call outside any module, which has reached the fallback, is to run as it would inside one.
bool continues_step(Values arguments);

}  // namespace mkldnn_ext
