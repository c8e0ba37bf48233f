// A route takes a call above autograd, and answers it with our kernels and autograd nodes. The operator table lists
// each operator's routes by name, and the first that accepts a call runs.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>

#include "diagnostics/verify.h"
#include "dispatch/values.h"

namespace mkldnn_ext {

struct RouteCall {
  const c10::OperatorHandle& op;
  Arguments a;   // tensors are ordinary dense CPU tensors, which may be lazy
  int64_t rank;  // spatial, if the table gives one
};

// A call of torch's own operator that a node may repeat on other tensors, which are its first arguments.
class RepeatableCall {
 public:
  RepeatableCall(const RouteCall& call, size_t tensors) : op_(call.op), arguments_(call.a.begin(), call.a.end()) {
    std::fill_n(arguments_.begin(), tensors, c10::IValue());
  }

  Arguments arguments() const { return arguments_; }

  Tensor operator()(at::ArrayRef<Tensor> tensors) const {
    Stack stack = arguments_;
    std::ranges::copy(tensors, stack.begin());
    op_.callBoxed(stack);
    return stack[0].toTensor();
  }

 private:
  const c10::OperatorHandle op_;
  Stack arguments_;
};

// Yes, or why not. An empty reason leaves it to the operator's other routes to give one.
struct Acceptance {
  Acceptance(const char* why_not = nullptr) : refusal(why_not) {}
  explicit operator bool() const { return !refusal; }
  const char* refusal;
};

// One call.
class Route : protected RouteCall {
 public:
  enum class Saves { as_stock, own };

  // `name` is the operator's in report() and verify(). It is null if the kernels trace and verify each of their passes.
  Route(const RouteCall& call, const char* name, Saves saves) : RouteCall(call), name_(name), saves_(saves) {}
  virtual ~Route() = default;

  virtual Acceptance accepts() = 0;

  // Runs, traces and verifies a call that was accepted.
  Tensor drive();

 protected:
  // The result has the strides that stock's would have.
  virtual Tensor run() = 0;

  // The result in float64, by default from torch's own operator. It is called before `run`.
  virtual Tensor reference() { return in_float64(op, a)[0]; }
  virtual Terms terms() const { return {}; }

  // Whether `accepts` may go by where the values lie. A checkpoint has to save the same tensors when it recomputes,
  // whatever is lazy by then. So under saved-tensor hooks, a route that saves its own goes by sizes and dtypes alone.
  bool may_choose() const;

  const char* const name_;

 private:
  const Saves saves_;
};

using MakeRoute = std::unique_ptr<Route> (*)(const RouteCall&);

inline std::map<std::string, MakeRoute>& routes() {
  static std::map<std::string, MakeRoute> by_name;
  return by_name;
}

template <class R>
struct RegisterRoute {
  explicit RegisterRoute(const char* name) {
    routes()[name] = [](const RouteCall& call) -> std::unique_ptr<Route> { return std::make_unique<R>(call); };
  }
};

struct RouteState {
  bool autocast = false;                // to bf16, for the call being routed; torch's own flag is off inside a route
  bool stock_nodes = false;             // a hook will look at torch's own autograd nodes, so no route may run
  size_t outer_saved_tensor_hooks = 0;  // installed before the model was entered
};
inline thread_local RouteState route_state;

bool has_saved_tensor_hooks();

}  // namespace mkldnn_ext
