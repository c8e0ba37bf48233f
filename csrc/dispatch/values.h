// The tensors among an operator's boxed arguments or results.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <span>

#include "lazy/keys.h"

namespace mkldnn_ext {

using torch::jit::Stack;
using Values = std::span<c10::IValue>;
using Arguments = c10::ArrayRef<c10::IValue>;  // in the order of the schema

inline bool has_bit(uint64_t bits, size_t position) { return position < 64 && (bits >> position & 1); }

inline Tensor optional_tensor(const c10::IValue& value) { return value.isNone() ? Tensor() : value.toTensor(); }

inline Values last(Stack& stack, size_t count) { return Values(stack).last(count); }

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

template <class F>
void visit_all(Values values, const F& body) {
  for (c10::IValue& value : values) visit_tensors(value, body);
}

template <class Predicate>
bool any_tensor(Values values, const Predicate& predicate) {
  bool found = false;
  visit_all(values, [&](const Tensor& t) { found = found || predicate(t); });
  return found;
}

inline bool all_ordinary(Values values) {
  return !any_tensor(values, [](const Tensor& t) { return !is_ordinary(t); });
}

// For verify(): a tensor's values in float64, which leaves it as lazy as it is, and the operator's results on float64
// copies of its arguments.
Tensor exact_values(const Tensor& tensor);
std::vector<Tensor> in_float64(const c10::OperatorHandle& op, Arguments arguments);

}  // namespace mkldnn_ext
