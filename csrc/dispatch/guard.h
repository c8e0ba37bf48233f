// The kernel of kGuardKey, which runs between autograd and torch's CPU kernels. Autograd has by then recorded the
// operator on the user's tensors, exactly as in stock. A listed operator (reading.h) runs on the memory behind their
// notes, and its results are deferred in turn; any other closes the notes and runs as stock does.
#pragma once

#include "dispatch/values.h"

namespace mkldnn_ext {

// Settles every tensor and storage among the arguments.
void materialize_all(Values arguments);

}  // namespace mkldnn_ext
