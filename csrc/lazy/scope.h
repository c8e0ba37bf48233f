// Where the calling thread is, and so whether a new tensor may be lazy. It may inside a converted model's forward pass,
// in a backward pass, and behind an MKLDNN tensor, which only the bridge can open. lifetime.h says when that ends.
#pragma once

#include <atomic>

#include "lazy/keys.h"

namespace mkldnn_ext {

// Whether a converted model is running on this thread.
inline bool in_model() { return c10::impl::tls_is_dispatch_key_included(kRouteKey); }

bool in_backward();

// Whether enable() is in force. The loss then runs on our kernels too, and the optimizer's memory comes from the pool.
inline std::atomic<bool> follows_whole_steps = false;

// Set while the bridge runs an operator on MKLDNN tensors.
inline thread_local bool in_bridge = false;

bool may_be_lazy();

}  // namespace mkldnn_ext
