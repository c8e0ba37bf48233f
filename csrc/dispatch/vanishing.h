// Warns when an update is so small that it vanishes as the bf16 weight is rounded. A converted model's bf16 weights
// carry kRouteKey, as do their clones, so the fallback sees whatever an optimizer or a moving average does to them. Now
// and then such an operator is run on copies in both precisions, and the results are compared.
#pragma once

#include "dispatch/values.h"

namespace mkldnn_ext {

// Starts watching a weight, and allows one more warning. A weight that is watched already changes nothing.
void watch_updates(const Tensor& weight);

inline bool is_watched_weight(const Tensor& t) {
  return t.key_set().has(kRouteKey) && t.scalar_type() == at::kBFloat16 && !is_guarded(t) && is_ordinary(t);
}

// Call this before running an operator whose line has `updates`.
void check_update(const c10::OperatorHandle& op, Values arguments);

}  // namespace mkldnn_ext
