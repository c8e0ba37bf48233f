// The table through which the fallback hands ATen operators to our kernels.
#pragma once

#include <ATen/core/ivalue.h>

#include <map>

#include "runtime/buffer.h"

namespace mkldnn_ext {

// A route's answer: the result, or why the dense operator should run instead.
struct Routed {
  Tensor result;
  const char* reason = "";

  Routed(Tensor tensor) : result(std::move(tensor)) {}
  Routed(const char* why) : reason(why) {}
};

// The operator's arguments in schema order. Tensors are ordinary dense CPU tensors, but their values may be deferred.
using Arguments = c10::ArrayRef<c10::IValue>;

struct Route {
  Routed (*run)(Arguments) = nullptr;
  // Compiled code calls low-level operators and asserts their results' strides, so those are left alone on dense input.
  bool needs_mkldnn_input = false;
};

// Keyed by qualified name, such as "aten::conv2d.padding".
inline std::map<std::string, Route>& routes() {
  static std::map<std::string, Route> table;
  return table;
}

struct RegisterRoutes {
  RegisterRoutes(std::initializer_list<std::pair<const std::string, Route>> entries) { routes().insert(entries); }
};

struct ThreadState {
  bool in_model = false;  // inside a converted model's forward
  bool autocast = false;  // to bf16, for the call being routed; torch's own flag is off inside a route
  bool winograd = true;
  size_t outer_saved_tensor_hooks = 0;  // installed before the model was entered
};
inline thread_local ThreadState thread_state;

// Keeps the fallback and autocast out of the ATen calls that our own code makes.
struct Unrouted {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::DispatchKeySet({kKey, c10::DispatchKey::AutocastCPU})};
};

// Whether raw kernels may read the tensor: it is no subclass, transform wrapper, lazy negation or dual number.
inline bool is_ordinary(const Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kAllowed({Key::CPU, Key::ADInplaceOrView, Key::AutogradCPU, Key::AutocastCPU, kKey});
  return tensor.key_set().has(Key::CPU) && (tensor.key_set() | kAllowed) == kAllowed && !tensor._fw_grad(0).defined();
}

inline bool is_f32_or_bf16(const Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kBFloat16;
}

inline Tensor optional_tensor(const c10::IValue& value) { return value.isNone() ? Tensor() : value.toTensor(); }

// Sparse tensors become dense, with a gradient for every element.
inline Tensor densified(const Tensor& tensor) {
  const bool sparse = tensor.defined() && tensor.layout() != at::kStrided && !tensor.is_mkldnn();
  return sparse ? tensor.to_dense(std::nullopt, /*masked_grad=*/false) : tensor;
}

}  // namespace mkldnn_ext
