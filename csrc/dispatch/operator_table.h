// What is known of each operator: its line in torch_mkldnn_ext/_routing/operator_table.py, which describes the fields,
// and what follows from its schema.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "dispatch/capture.h"
#include "dispatch/casts.h"
#include "dispatch/routes.h"

namespace mkldnn_ext {

struct Rule {
  enum Kind { dense, stock, identity, refused, detach, detach_in_place, to_dense, to_mkldnn, view };
  enum Reading { materializes, passes, captured, pointwise, copies, reduces, rows, image };
  enum OperandOrder { unknown, declared, swapped, like_first, like_second, contiguous };

  c10::OperatorName name{"", ""};
  Kind kind = dense;
  Reading reading = materializes;
  OperandOrder order = unknown;
  int rank = 0;
  const Capture* capture = nullptr;
  std::string reported;
  std::vector<MakeRoute> routes;
  std::optional<c10::OperatorHandle> substitute;
  CastRule casts;
  bool promotes = false, needs_mkldnn_input = false, updates = false, densifies = false, needs_contiguous = false,
       routes_inside = false, uninitialized = false;

  bool returns_view = false;
  int shape_only = -1;  // an argument whose values are not read
  int layout_argument = -1;
  uint64_t written = 0;     // a bit for each argument that is modified
  uint64_t statistics = 0;  // and for each that is, although the schema does not say so
  // For each result, a bit for each argument that makes it an MKLDNN tensor by being one.
  std::array<uint64_t, 3> sets_layout{};

  bool writes(size_t argument) const { return has_bit(written, argument); }
};

// Stock's strides for a pointwise result. Empty if they depend on an order of operands that the table does not give.
std::optional<Strides> result_strides(const Rule& rule, at::ArrayRef<Tensor> operands);

// Adds a line to the table. Python does so at import, before any operator reaches the fallback.
void define_operator(std::string name, c10::Dict<std::string, std::string> fields);

const Rule& rule_for(const c10::OperatorHandle& op);

}  // namespace mkldnn_ext
