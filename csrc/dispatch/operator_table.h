// What we know about each operator: its line in torch_mkldnn_ext/_routing/operator_table.py, and what follows from its
// schema and from torch's naming conventions. Other code reads these fields, and never tests an operator's name.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "dispatch/capture.h"
#include "dispatch/casts.h"
#include "dispatch/routes.h"

namespace mkldnn_ext {

// operator_table.py documents these enumerations and the fields of a Line. The enumerators have the same numbers there.
enum class Reading { by_default, materialized, pass_through, capture_only, pointwise, copy, any_order, rows, image };
enum class ResultOrder { unknown, declared, swapped, like_first, like_second, contiguous };
enum class MkldnnKind {
  by_default,
  dense,
  stock,
  identity,
  shallow_copy_check,
  refused,
  detach,
  detach_in_place,
  to_dense,
  to_mkldnn,
  view
};
enum class PlainReduction { none, sum, mean };

// One line of the table, which covers all overloads of an operator.
struct Line {
  std::vector<MakeRoute> routes;
  std::vector<std::string> overloads;
  int rank = 0;
  bool transposed = false;
  bool needs_mkldnn_input = false;
  bool routes_inside = false;

  const Capture* capture = nullptr;
  std::vector<std::string> captured_overloads;
  std::string reported;
  bool uninitialized = false;
  bool promotes = false;
  ResultOrder order = ResultOrder::unknown;

  Reading reading = Reading::by_default;
  PlainReduction reduction = PlainReduction::none;
  bool assigns = false;
  bool needs_contiguous = false;
  bool densifies = false;

  MkldnnKind kind = MkldnnKind::by_default;
  std::optional<c10::OperatorHandle> substitute;
  std::vector<int> layout_follows;
  bool returns_view = false;

  CastRule cast;
  bool updates = false;
  bool clones = false;
};

// The line as it applies to one overload. The defaults are resolved, and the fields of other overloads are cleared.
struct Rule : Line {
  c10::OperatorName name{"", ""};
  std::string short_name;    // without the namespace and the overload
  bool is_aten = false;      // torch's own kernels keep no pointer to an operand once they return
  bool is_ours = false;      // our own operators add their rows to a report themselves
  bool is_backward = false;  // its first operand is a gradient

  int shape_only_argument = -1;  // an argument whose values are not read
  int layout_argument = -1;      // the argument that is named `layout`

  // These sets have a bit for each argument.
  uint64_t written = 0;     // the schema says that it is modified
  uint64_t statistics = 0;  // it holds running statistics, which are modified although the schema does not say so
  // A result is an MKLDNN tensor if any of these arguments is one. The last set serves all further results.
  std::array<uint64_t, 3> layout_sources{};

  bool writes(size_t argument) const { return has_bit(written, argument); }
};

// Adds a line to the table. Python does so at import, before any operator reaches the fallback.
void define_operator(std::string name, Line line);

const Rule& rule_for(const c10::OperatorHandle& op);

// Whether the operator is another library's, and its schema shows that it may be given copies of what it reads.
bool is_castable_foreign(const c10::FunctionSchema& schema);

// Returns stock's strides for a pointwise result, or nothing if the table does not determine them for these operands.
std::optional<Strides> result_strides(const Rule& rule, at::ArrayRef<Tensor> operands);

}  // namespace mkldnn_ext
