// The choice of convolution algorithm. It depends only on shape, dtype and CPU, so results repeat bit for bit.
#pragma once

#include "ops/geometry.h"
#include "runtime/flags.h"

namespace mkldnn_ext {

struct Algorithm {
  enum Kind { winograd, direct, onednn } kind;
  const char* name;
  const char* reason;  // why not a faster one
  int tile = 0;
  at::ScalarType dtype = at::kFloat;  // in which oneDNN computes
};

// Whether oneDNN multiplies bf16 in hardware here.
bool has_native_bf16();

// `all_bf16` says that both operands and the result are bf16.
Algorithm choose_algorithm(const Geometry& geometry, kernels::Pass pass, bool all_bf16, Flags flags);

}  // namespace mkldnn_ext
