// When tensors may be lazy, and when that ends: inside a converted model's forward, in a backward pass, and behind
// an MKLDNN tensor, which only the bridge can open. Under enable(), those with history stay lazy after the forward
// pass.
#pragma once

#include <atomic>

#include "lazy/keys.h"

namespace mkldnn_ext {

// Whether a converted model is running on this thread.
inline bool in_model() { return c10::impl::tls_is_dispatch_key_included(kRouteKey); }

bool in_backward();

// Whether enable() is in force, so that all of a training step is ours: the loss, and the memory of the update.
inline std::atomic<bool> follows_whole_steps = false;

// Set while the bridge runs an operator on MKLDNN tensors.
inline thread_local bool in_bridge = false;

bool may_be_lazy();

// Remembers a guarded tensor until the current pass ends. A backward pass then materializes it.
void watch(const Tensor& tensor);

void begin_forward();

// Materializes the tensors that Python holds, unless a loss may go on from them. Those that only the graph holds stay
// lazy. One that is not contiguous keeps kRouteKey, so that a feature which a hook has kept can still be given any
// view.
void end_forward();

}  // namespace mkldnn_ext
