// Stock's own route. It has no kernel here, since it works on tensors (ops/conv/onednn.h).
#pragma once

#include "kernels/conv/planner/plan.h"

namespace mkldnn_ext::kernels {

void search_onednn(Search& search);

// With a stride, the channels-last kernels can corrupt the heap or give a wrong output. The contiguous ones do not.
inline bool onednn_takes_channels_last(const Window& window) { return volume(window.stride) == 1; }

}  // namespace mkldnn_ext::kernels
