// Helpers for the tensors among an operator's boxed arguments or results, which lie on the dispatcher's stack.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <span>

#include "lazy/keys.h"

namespace mkldnn_ext {

using torch::jit::Stack;
using Values = std::span<c10::IValue>;
using Arguments = c10::ArrayRef<c10::IValue>;  // in the order of the schema

// A set of arguments is a uint64_t with a bit for each. Any arguments beyond the last bit share that bit.
constexpr size_t kArgumentBits = 64;
inline uint64_t argument_bit(size_t argument) { return uint64_t{1} << std::min(argument, kArgumentBits - 1); }
inline bool has_bit(uint64_t bits, size_t argument) { return argument < kArgumentBits && (bits >> argument & 1); }

inline Tensor optional_tensor(const c10::IValue& value) { return value.isNone() ? Tensor() : value.toTensor(); }

// Whether a factory's three options `layout`, `device` and `pin_memory` ask for strided, unpinned memory on the CPU.
inline bool asks_for_plain_memory(Arguments options) {
  return options[0].toOptional<at::Layout>().value_or(at::kStrided) == at::kStrided &&
         options[1].toOptional<at::Device>().value_or(at::kCPU).is_cpu() &&
         !options[2].toOptional<bool>().value_or(false);
}

// The top `count` values of the stack: an operator's arguments before the call, or its results afterwards.
inline Values last(Stack& stack, size_t count) { return Values(stack).last(count); }

// Calls body(tensor) on each defined tensor in `value`, which may be a list. If `body` returns a tensor, the returned
// one takes the visited one's place.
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
    c10::impl::GenericList replaced(value.toList().elementType());  // a new list, since the caller holds the old one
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

// Puts `replacement` wherever `tensor` itself stands among the values.
inline void replace_tensor(Values values, const Tensor& tensor, const Tensor& replacement) {
  visit_all(values, [&](const Tensor& t) { return t.is_same(tensor) ? replacement : t; });
}

// Copies what an operator wrote into a stand-in back to the caller's tensor. `out=` may have resized the stand-in.
inline void copy_resizing(const Tensor& from, const Tensor& to) {
  if (to.sizes() != from.sizes()) to.resize_(from.sizes());
  to.copy_(from);
}

// Returns a tensor's values in float64, for verify(). A lazy tensor stays lazy.
Tensor exact_values(const Tensor& tensor);

// Returns the results of torch's operator on float64 copies of the arguments, for verify().
std::vector<Tensor> in_float64(const c10::OperatorHandle& op, Arguments arguments);

}  // namespace mkldnn_ext
