// Where bf16 meets f32. Only what enters a bf16 layer is rounded. Any other operator that torch refuses for bf16, or
// for a mixture, runs in f32.
#pragma once

#include "layout/rules.h"
#include "layout/values.h"

namespace mkldnn_ext {

// Rounds the input of a layer whose weight is bf16.
void round_layer_input(const Rule& rule, Values arguments);

// Casts the arguments to f32 if the rule says so. Returns the dtype that f32 results then go back to, if any.
std::optional<at::ScalarType> widen_listed(const Rule& rule, bool mkldnn_input, Values arguments);

// Whether an operator that fails on these arguments deserves another try after `unify_dtypes`.
bool may_fail_for_bf16(const Rule& rule, Values arguments);

// Casts f32 and bf16 arguments to f32, or to the dtype of the one that is written.
void unify_dtypes(const Rule& rule, Values arguments);

}  // namespace mkldnn_ext
