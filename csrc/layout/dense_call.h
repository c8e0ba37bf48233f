// Runs one operator on dense arguments: by a route if one accepts it, otherwise by torch's own kernel.
#pragma once

#include "layout/rules.h"

namespace mkldnn_ext {

// Calls body(tensor) on each defined tensor in `value`, which may be a list. If `body` returns a tensor, that replaces
// it.
template <class F>
void visit_tensors(c10::IValue& value, const F& body) {
  constexpr bool kReplaces = !std::is_void_v<std::invoke_result_t<F, const Tensor&>>;
  if (value.isTensor()) {
    if (!value.toTensor().defined()) return;
    if constexpr (kReplaces) {
      value = body(value.toTensor());
    } else {
      body(value.toTensor());
    }
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList replaced(value.toList().elementType());  // the caller's list is shared
    for (c10::IValue element : value.toListRef()) {
      visit_tensors(element, body);
      if (kReplaces) replaced.push_back(std::move(element));
    }
    if (kReplaces) value = std::move(replaced);
  }
}

struct DenseCall {
  const c10::OperatorHandle& op;
  const Rule& rule;
  bool mkldnn_input;  // the first argument was an MKLDNN tensor
  bool accelerate;    // inside a converted model, or on MKLDNN tensors
  // The keys left to run, unless arguments have been replaced by tensors of another kind.
  std::optional<c10::DispatchKeySet> remaining;
};

// Replaces the arguments on the stack by the results.
void call_dense(DenseCall call, torch::jit::Stack& stack);

}  // namespace mkldnn_ext
