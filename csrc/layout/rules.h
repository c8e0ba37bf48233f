// What the fallback does with each operator.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "runtime/routes.h"

namespace mkldnn_ext {

struct Rule {
  enum Kind {
    dense,     // unwrap, run the dense operator or a route, wrap
    stock,     // made for MKLDNN tensors, so torch's own kernel gets them
    identity,  // about the tensor object and not its values
    refused,   // exposes strides or storage
    detach,
    detach_in_place,
    to_dense,
    to_mkldnn,
    view,     // must succeed whatever the order of memory
    reshape,  // is a view of contiguous memory
  };

  c10::OperatorName name{"", ""};
  Kind kind = dense;
  Route route;
  // The operator to run in its place.
  std::optional<c10::OperatorHandle> substitute;
  bool densifies = false;         // sparse operands and gradients
  bool widens_mixed = false;      // runs in f32 if given f32 and bf16, which torch refuses
  bool widens_bf16 = false;       // has no bf16 kernel in torch
  bool needs_contiguous = false;  // torch's kernel fails on channels-last memory
  bool returns_view = false;      // by its schema
  int layout_argument = -1;
  uint64_t written = 0;  // a bit for each argument that is modified
  // For each result, a bit for each argument that makes it an MKLDNN tensor by being one.
  std::array<uint64_t, 3> sets_layout{};
};

const Rule& rule_for(const c10::OperatorHandle& op);

// Every operator of torch's that has a rule or a route of its own, or that we call by name.
std::vector<std::string> watched_operators();

}  // namespace mkldnn_ext
