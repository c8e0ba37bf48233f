// The kernel of kGuardKey, which runs between autograd and torch's CPU kernels. Autograd has by then recorded the
// operator on the user's tensors, exactly as in stock. An operator is captured (capture.h) if possible. Otherwise, if
// the table says how it reads, it runs on the buffers behind its lazy operands, and its results are lazy in turn. Any
// other operator has its operands materialized, and runs as stock does.
#pragma once

#include "dispatch/values.h"

namespace mkldnn_ext {

// Materializes every tensor and storage among the arguments.
void materialize_all(Values arguments);

}  // namespace mkldnn_ext
