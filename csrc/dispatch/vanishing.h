// The warning about updates that bf16 weights are too coarse to take. A converted model's bf16 weights carry kRouteKey,
// as do their clones, so the fallback sees whatever an optimizer or a moving average does to them. Now and then such an
// operator is run on copies in both precisions, and the results are compared.
#pragma once

#include "dispatch/operator_table.h"
#include "dispatch/values.h"

namespace mkldnn_ext {

// Starts watching a weight, and allows one more warning. A weight that is watched already changes nothing.
void watch_updates(const Tensor& weight);

inline bool is_watched_weight(const Tensor& t) {
  return t.key_set().has(kRouteKey) && t.scalar_type() == at::kBFloat16 && !is_guarded(t) && is_ordinary(t);
}

// Call before an operator with `Rule::updates` runs.
void check_update(const c10::OperatorHandle& op, Values arguments);

}  // namespace mkldnn_ext
