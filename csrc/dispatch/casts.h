// The casts that let code written for f32 run on bf16 activations. Operands are cast before the call, as the operator
// table says, so an operator runs exactly once. torch_mkldnn_ext/_routing/casts.py describes the policies.
#pragma once

#include "dispatch/values.h"

namespace mkldnn_ext {

struct CastRule {
  // `foreign` is the policy of another library's operator, which runs in f32 unless it writes to a bf16 tensor.
  enum class Policy { none, promote, norm, f32, foreign };

  // These come from the operator's line.
  Policy policy = Policy::none;
  bool keeps_dtype = false;   // results are rounded back to bf16 if the first operand was bf16
  bool is_layer = false;      // the first two arguments are an input and a weight that to_mkldnn may have cast
  bool needs_weight = false;  // if argument 2, the weight, is None, torch's backward refuses an f32 bias

  // These follow from its schema.
  bool is_loss = false;
  bool in_place = false;       // the first argument is written, and the others take its dtype
  bool per_element = false;    // the arguments are lists, and each position in them is a separate call
  uint64_t written = 0;        // a bit for each argument that is modified
  uint64_t maybe_written = 0;  // a bit for each argument that may be modified, although the schema does not say so
  int dtype_argument = -1;
};

// Whether to_mkldnn gave bf16 weights to the model that this thread is running. The value outlasts the forward pass,
// because a checkpoint recomputes later.
inline thread_local bool has_bf16_weights = false;

// Rounds the input of a layer whose weight is bf16, and widens the bias of an f32 layer. Our routes need both.
void cast_layer_operands(const CastRule& rule, Values arguments);

// The casts of one call. Construct it before the operator runs, which replaces the arguments; call `finish` afterwards.
class Casts {
 public:
  Casts(const CastRule& rule, bool mkldnn_input, Values arguments);

  // Copies what the operator wrote into the caller's tensors, and gives the results their dtype.
  void finish(Values results) const;

 private:
  // An operand that the operator may write to, and the cast copy that it gets instead.
  struct StandIn {
    Tensor original, copy;
    bool is_declared_written;
  };

  void choose_result_dtype(const CastRule& rule, at::ScalarType half_dtype, bool first_is_half, Values arguments);

  std::vector<StandIn> stand_ins_;
  std::optional<at::ScalarType> result_dtype_;
};

}  // namespace mkldnn_ext
