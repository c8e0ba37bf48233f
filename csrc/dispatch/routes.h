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

// One call of an operator that has any number of results. Most have one, and their routes derive from Route.
class MultiOutputRoute : protected RouteCall {
 public:
  enum class Saves { as_stock, own };

  // `name` is the operator's in report() and verify(). It is null if the kernels trace and verify each of their passes.
  MultiOutputRoute(const RouteCall& call, const char* name, Saves saves)
      : RouteCall(call), name_(name), saves_(saves) {}
  virtual ~MultiOutputRoute() = default;

  virtual Acceptance accepts() = 0;

  // Runs, traces and verifies a call that was accepted.
  std::vector<Tensor> drive();

 protected:
  // The results have the strides that stock's would have.
  virtual std::vector<Tensor> run_all() = 0;

  // The results in float64, by default from torch's own operator. It is called before `run_all`.
  virtual std::vector<Tensor> references() { return in_float64(op, a); }
  virtual Terms terms() const { return {}; }

  // Whether `accepts` may go by where the values lie. A checkpoint has to save the same tensors when it recomputes,
  // whatever is lazy by then. So under saved-tensor hooks, a route that saves its own goes by sizes and dtypes alone.
  bool may_choose() const;

  const char* const name_;

 private:
  const Saves saves_;
};

// One call of an operator that has one result.
class Route : public MultiOutputRoute {
 public:
  using MultiOutputRoute::MultiOutputRoute;

 protected:
  // These are `run_all` and `references` for that result.
  virtual Tensor run() = 0;
  virtual Tensor reference() { return in_float64(op, a)[0]; }

 private:
  std::vector<Tensor> run_all() final { return {run()}; }
  std::vector<Tensor> references() final { return {reference()}; }
};

using MakeRoute = std::unique_ptr<MultiOutputRoute> (*)(const RouteCall&);

inline std::map<std::string, MakeRoute>& routes() {
  static std::map<std::string, MakeRoute> by_name;
  return by_name;
}

template <class R>
struct RegisterRoute {
  explicit RegisterRoute(const char* name) {
    routes()[name] = [](const RouteCall& call) -> std::unique_ptr<MultiOutputRoute> {
      return std::make_unique<R>(call);
    };
  }
};

struct RouteState {
  bool autocast = false;                // to bf16, for the call being routed; torch's own flag is off inside a route
  bool stock_nodes = false;             // a hook will look at torch's own autograd nodes, so no route may run
  size_t outer_saved_tensor_hooks = 0;  // installed before the model was entered
};
inline thread_local RouteState route_state;

bool has_saved_tensor_hooks();

// Undoes NoRoutingGuard, and the fallback's own guard, for the operators that a composite calls.
class RoutingGuard {
  const Override<RouteState> same_state_{route_state, route_state};
  const c10::impl::LocalDispatchKeySet keys_ = c10::impl::tls_local_dispatch_key_set();
  const c10::impl::ForceDispatchKeyGuard guard_{keys_.included_, keys_.excluded_.remove(kRouteKey)};
};

}  // namespace mkldnn_ext
