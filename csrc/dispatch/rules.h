// What the fallback does with each operator.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "dispatch/casts.h"
#include "dispatch/reading.h"
#include "dispatch/routes.h"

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
    view,  // succeeds whatever the strides
  };

  c10::OperatorName name{"", ""};
  Kind kind = dense;
  Route route;
  Reading reading;
  // The operator to run in its place on MKLDNN tensors.
  std::optional<c10::OperatorHandle> substitute;
  CastRule casts;
  bool updates = false;           // optimizers and moving averages use it
  bool densifies = false;         // sparse operands and gradients
  bool needs_contiguous = false;  // torch's kernel fails on channels-last memory
  bool returns_view = false;      // by its schema
  uint64_t statistics = 0;        // a bit for each argument that is modified although the schema does not say so
  int layout_argument = -1;
  uint64_t written = 0;  // a bit for each argument that is modified
  // For each result, a bit for each argument that makes it an MKLDNN tensor by being one.
  std::array<uint64_t, 3> sets_layout{};

  bool writes(size_t argument) const { return argument < 64 && (written >> argument & 1); }
};

const Rule& rule_for(const c10::OperatorHandle& op);

// Every operator of torch's that has a rule or a route of its own, or that we call by name.
std::vector<std::string> watched_operators();

}  // namespace mkldnn_ext
