// Runs one operator on dense arguments: by a route if one accepts it, otherwise by torch's own kernel.
#pragma once

#include "dispatch/operator_table.h"
#include "dispatch/values.h"

namespace mkldnn_ext {

struct DenseCall {
  const c10::OperatorHandle& op;
  const Rule& rule;
  bool mkldnn_input;  // the first argument was an MKLDNN tensor
  bool accelerate;    // the call is inside a converted model, or had MKLDNN arguments
  // The dispatch keys that have yet to run. It is empty if arguments have been replaced by tensors of another layout,
  // in which case the dispatch starts afresh.
  std::optional<c10::DispatchKeySet> remaining;
};

// Whether a tracer, a transform or a dispatch mode is on. They have to see torch's own operators.
bool is_observed();

// Replaces the arguments on the stack by the results.
void call_dense(DenseCall call, Stack& stack);

}  // namespace mkldnn_ext
