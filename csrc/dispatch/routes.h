// The table through which the fallback hands ATen operators to our kernels.
#pragma once

#include <ATen/core/ivalue.h>

#include <map>

#include "lazy/keys.h"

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

// A route's result has the strides that stock's would have.
struct Route {
  Routed (*run)(Arguments) = nullptr;
  // Compiled code calls low-level operators and owns their results' memory, so those are left alone on dense input.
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

struct RouteState {
  bool autocast = false;                // to bf16, for the call being routed; torch's own flag is off inside a route
  bool stock_nodes = false;             // a hook will look at torch's own autograd nodes, so no route may run
  size_t outer_saved_tensor_hooks = 0;  // installed before the model was entered
};
inline thread_local RouteState route_state;

// A checkpoint has to save the same tensors when it recomputes, whatever was deferred the first time. So under
// saved-tensor hooks a route must either save what stock saves, or accept or decline by shapes alone.
bool has_saved_tensor_hooks();

inline Tensor optional_tensor(const c10::IValue& value) { return value.isNone() ? Tensor() : value.toTensor(); }

// Sparse tensors become dense, with a gradient for every element.
inline Tensor densified(const Tensor& tensor) {
  const bool sparse = tensor.defined() && tensor.layout() != at::kStrided && !tensor.is_mkldnn();
  return sparse ? tensor.to_dense(std::nullopt, /*masked_grad=*/false) : tensor;
}

}  // namespace mkldnn_ext
