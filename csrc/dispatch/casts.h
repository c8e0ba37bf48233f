// Where bf16 meets f32. Operands are cast before the call, as the operator table says, so an
// operator runs exactly once.
#pragma once

#include <ATen/core/function_schema.h>

#include "dispatch/values.h"

namespace mkldnn_ext {

// One operator's line of the table, with what its schema adds. torch_mkldnn_ext/_routing/casts.py describes the
// policies.
struct CastRule {
  enum Policy { none, promote, norm, f32, foreign };

  Policy policy = none;
  bool keeps_dtype = false;  // results go back to bf16 if the first operand had it
  bool is_layer = false;     // the first two arguments are an input and a weight that to_mkldnn may have cast
  bool is_loss = false;
  bool needs_weight = false;   // layer_norm's backward refuses an f32 bias if argument 2, the weight, is None
  bool in_place = false;       // the first argument is written, and the others take its dtype
  bool per_element = false;    // the arguments are lists, and each position is a call of its own
  uint64_t written = 0;        // a bit for each argument that is modified
  uint64_t maybe_written = 0;  // and for each that may be, although the schema does not say so
  int dtype_argument = -1;
};

// Completes what the table says. `written` and `statistics` are those of the operator's Rule.
CastRule cast_rule(const c10::FunctionSchema& schema, CastRule rule, uint64_t written, uint64_t statistics);

// Whether the operator is another library's, and its schema shows that it may be given copies of what it reads.
bool is_castable_foreign(const c10::FunctionSchema& schema);

// Whether to_mkldnn gave bf16 weights to the model that this thread is running. The value outlasts the forward pass,
// because a checkpoint recomputes later.
inline thread_local bool has_bf16_weights = false;

// Rounds the input of a layer whose weight is bf16, and widens the bias of an f32 layer. Our routes need both.
void cast_layer_operands(const CastRule& rule, Values arguments);

// The casts of one call. The constructor replaces the arguments, and `finish` follows the operator.
class Casts {
 public:
  Casts(const CastRule& rule, bool mkldnn_input, Values arguments);

  // Copies what the operator wrote into the caller's tensors, and gives the results their dtype.
  void finish(Values results) const;

 private:
  struct StandIn {
    Tensor original, copy;
    bool declared;  // by the schema, as written
  };

  std::vector<StandIn> stand_ins_;
  std::optional<at::ScalarType> result_dtype_;
};

}  // namespace mkldnn_ext
