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
  Arguments arguments;         // Their tensors are ordinary dense CPU tensors, which may be lazy
  int64_t rank;                // the number of spatial dimensions, or 0 if the table gives none
  bool is_transposed = false;  // the table says that the operator is a transposed convolution
};

// A call of torch's own operator that a node can repeat later on other tensors. It keeps all arguments but the first
// `tensors`, which each repetition supplies.
class RepeatableCall {
 public:
  RepeatableCall(const RouteCall& call, size_t tensors)
      : op_(call.op), arguments_(call.arguments.begin(), call.arguments.end()) {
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

// A route's answer to a call: null accepts it, and a string declines it and gives the reason for the report. An empty
// string leaves it to the operator's other routes to give a reason.
struct Acceptance {
  Acceptance(const char* why_not = nullptr) : refusal(why_not) {}
  explicit operator bool() const { return !refusal; }
  const char* refusal;
};

// One call of an operator that has any number of results. Most have one, and their routes derive from Route.
class MultiOutputRoute : protected RouteCall {
 public:
  // Whether the route saves for backward the tensors that stock would save, or different ones.
  enum class Saves { as_stock, other_tensors };

  // `name` is the operator's in report() and verify(). It is null if the kernels trace and verify each of their passes.
  MultiOutputRoute(const RouteCall& call, const char* name, Saves saves)
      : RouteCall(call), name_(name), saves_(saves) {}
  virtual ~MultiOutputRoute() = default;

  virtual Acceptance accepts() = 0;

  // Runs, traces and verifies a call that was accepted.
  std::vector<Tensor> drive();

 protected:
  // Computes the results, with the strides that stock's would have.
  virtual std::vector<Tensor> run_all() = 0;

  // Returns the results that verify() expects, in float64. It is called before `run_all`.
  virtual std::vector<Tensor> references() { return in_float64(op, arguments); }

  // Tells verify() of the terms that each element of a result sums.
  virtual Terms terms() const { return {}; }

  // Whether `accepts` may depend on which operands are lazy, and on their order in memory. A checkpoint has to save the
  // same tensors when it recomputes, whatever is lazy by then. So under saved-tensor hooks, a route that saves other
  // tensors than stock must decide by sizes and dtypes alone.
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
  virtual Tensor reference() { return in_float64(op, arguments)[0]; }

 private:
  std::vector<Tensor> run_all() final { return {run()}; }
  std::vector<Tensor> references() final { return {reference()}; }
};

using MakeRoute = std::unique_ptr<MultiOutputRoute> (*)(const RouteCall&);

// All routes, under the names by which the operator table refers to them.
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

// What routes need to know about their caller.
struct RouteState {
  bool autocast = false;                // the call is under bf16 autocast, whose own flag is off inside a route
  bool stock_nodes = false;             // a hook will look at torch's own autograd nodes, so no route may run
  size_t outer_saved_tensor_hooks = 0;  // how many such hooks were installed before the model was entered
};
inline thread_local RouteState route_state;

bool has_saved_tensor_hooks();

// Turns routing back on for the operators that a composite calls. Both NoRoutingGuard and the fallback turn it off.
class RoutingGuard {
  const Override<RouteState> same_state_{route_state, route_state};
  const c10::impl::LocalDispatchKeySet keys_ = c10::impl::tls_local_dispatch_key_set();
  const c10::impl::ForceDispatchKeyGuard guard_{keys_.included_, keys_.excluded_.remove(kRouteKey)};
};

}  // namespace mkldnn_ext
