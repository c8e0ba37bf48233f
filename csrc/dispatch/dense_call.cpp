#include "dispatch/dense_call.h"

#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <unordered_set>

#include "diagnostics/report.h"
#include "dispatch/casts.h"
#include "dispatch/guard.h"
#include "dispatch/vanishing.h"
#include "lazy/image.h"
#include "lazy/lifetime.h"
#include "lazy/scope.h"

namespace mkldnn_ext {
namespace {

namespace autograd = torch::autograd;

constexpr const char* kNoKernel = "no kernel of ours";

// Returns why no route may take this call, or null if they may be asked.
const char* why_not_routable(const DenseCall& call, Values arguments) {
  const bool has_routes = !call.rule.routes.empty() && (call.mkldnn_input || !call.rule.needs_mkldnn_input);
  if (!has_routes) return call.rule.capture ? kNotCaptured : kNoKernel;
  if (!all_ordinary(arguments) || is_observed()) return "traced, transformed or not a plain CPU tensor";
  if (route_state.stock_nodes) return "the module has a hook from register_backward_hook";
  if (at::autocast::is_autocast_enabled(at::kCPU) && at::autocast::get_autocast_dtype(at::kCPU) != at::kBFloat16)
    return "autocast is not to bfloat16";
  return nullptr;
}

// The results of a route, or else the reason that a report gives for the fallback.
struct Routed {
  std::vector<Tensor> results;
  const char* reason = kNoKernel;
};

// Runs the first route that accepts the call.
Routed try_routes(const DenseCall& call, Values arguments) {
  if (const char* const reason = why_not_routable(call, arguments)) return {{}, reason};
  route_state.autocast = at::autocast::is_autocast_enabled(at::kCPU);
  const NoRoutingGuard no_routing;
  const RouteCall route_call{call.op, Arguments(arguments.data(), arguments.size()), call.rule.rank,
                             call.rule.transposed};
  Routed routed;
  for (const MakeRoute make_route : call.rule.routes) {
    const auto route = make_route(route_call);
    const Acceptance acceptance = route->accepts();
    if (acceptance) return {route->drive()};
    if (*acceptance.refusal) routed.reason = acceptance.refusal;
  }
  return routed;
}

// Some of torch's kernels fail on channels-last operands. Others fill an `out=` tensor as if it were contiguous, or as
// if it were ordered like the input. They get contiguous stand-ins.
class ContiguousStandIns {
 public:
  ContiguousStandIns(const DenseCall& call, Values arguments) {
    if (!call.accelerate) return;
    const auto& declared = call.op.schema().arguments();
    const bool fills_out = call.rule.written && declared.back().is_out() &&
                           any_tensor(arguments.last(1), [](const Tensor& t) { return t.numel() > 0; });
    // One volume without a batch has as many dimensions as a batch of images, and may have been given their order.
    const bool is_unbatched_volume = call.mkldnn_input && call.rule.rank == 3 && arguments[0].toTensor().dim() == 4;
    if (!fills_out && !call.rule.needs_contiguous && !is_unbatched_volume) return;
    for (size_t i = 0; i < arguments.size(); i++) {
      visit_tensors(arguments[i], [&](const Tensor& t) -> Tensor {
        if (!is_ordinary(t) || t.is_contiguous()) return t;
        if (declared[i].is_out()) {
          outs_.push_back({t, t.contiguous()});
          return outs_.back().stand_in;
        }
        const bool upsets_kernel = fills_out ? is_channels_last(t) : t.stride(-1) != 1;
        return upsets_kernel && !declared[i].alias_info() ? t.contiguous() : t;
      });
    }
  }

  void copy_back(Values results) const {
    for (const auto& [original, stand_in] : outs_) {
      copy_resizing(stand_in, original);
      replace_tensor(results, stand_in, original);
    }
  }

 private:
  struct Out {
    Tensor original, stand_in;
  };
  std::vector<Out> outs_;
};

// Compiled autograd asks each hook what to put in its graph, and never calls the hook itself. Ours add nothing: that
// graph has no nodes to time, and it treats a sparse gradient as stock does.
template <class Hook>
struct EagerOnly : Hook {
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}
};

struct DensifyGradients : EagerOnly<autograd::FunctionPreHook> {
  autograd::variable_list operator()(const autograd::variable_list& grads) override {
    autograd::variable_list result;
    for (const Tensor& grad : grads) result.push_back(densified(grad));
    return result;
  }
};

// A report times the backward node of a fallback between these two hooks. This is the node whose clock is running.
thread_local const void* timed_node = nullptr;

struct StartClock : EagerOnly<autograd::FunctionPreHook> {
  std::shared_ptr<Clock::time_point> start = std::make_shared<Clock::time_point>();

  autograd::variable_list operator()(const autograd::variable_list& grads) override {
    *start = Clock::now();
    timed_node = autograd::get_current_node().get();
    return grads;
  }
};

struct StopClock : EagerOnly<autograd::FunctionPostHook> {
  Call call;
  std::shared_ptr<Clock::time_point> start;

  autograd::variable_list operator()(const autograd::variable_list& results, const autograd::variable_list&) override {
    record(call, *start);
    timed_node = nullptr;
    return results;
  }
};

// Times the backward nodes that an operator made, which are those whose sequence number is `first` or more.
void report_backward(autograd::Node* node, uint64_t first, const Call& call,
                     std::unordered_set<autograd::Node*>& seen) {
  if (!node || node->sequence_nr() < first || dynamic_cast<autograd::AccumulateGrad*>(node)) return;
  if (seen.contains(node)) return;
  seen.insert(node);
  auto before = std::make_unique<StartClock>();
  auto after = std::make_unique<StopClock>();
  after->call = call;
  after->call.pass = "backward";
  after->start = before->start;
  node->add_pre_hook(std::move(before));
  node->add_post_hook(std::move(after));
  for (const auto& edge : node->next_edges()) report_backward(edge.function.get(), first, call, seen);
}

// Hands the call on to the dispatch keys below ours.
void redispatch(const DenseCall& call, Stack& stack) {
  const Values arguments = last(stack, call.op.schema().arguments().size());
  // Composites and other libraries' kernels may read memory without reaching the guard, and observers must see it.
  if (call.rule.reading == Reading::materialized || is_observed() || !all_ordinary(arguments))
    materialize_all(arguments);
  std::optional<RoutingGuard> routing;
  if (call.rule.routes_inside && call.remaining && in_model()) routing.emplace();
  if (!call.remaining) return call.op.callBoxed(&stack);
  // Materializing and casting may have changed whether any argument is guarded.
  const auto keys = call.remaining->remove(kGuardKey);
  call.op.redispatchBoxed(any_tensor(arguments, is_guarded) ? keys.add(kGuardKey) : keys, &stack);
}

// Returns the row that an open report gives to this call of torch's kernel, if it gives one.
std::optional<Call> fallback_row(const DenseCall& call, Values arguments, const char* reason) {
  if (!reporting() || call.rule.returns_view || call.rule.is_ours) return std::nullopt;
  // The derivative of a captured operator has no clock on its node, so what it leaves to torch is timed here.
  const bool is_untimed_backward = in_backward() && timed_node != autograd::get_current_node().get() &&
                                   call.rule.reading != Reading::pass_through && any_tensor(arguments, is_lazy);
  if (!call.accelerate && !is_untimed_backward) return std::nullopt;
  std::vector<Tensor> shown;
  visit_all(arguments, [&](const Tensor& t) {
    if (shown.size() < 2) shown.push_back(t);
  });
  if (shown.empty()) return std::nullopt;
  const char* const pass = is_untimed_backward ? "backward" : "forward";
  return Call{call.rule.short_name, pass, describe(at::ArrayRef(shown)), "dense fallback", reason};
}

// Runs torch's own operator, with the casts and stand-ins that it needs.
void call_torch(const DenseCall& call, Stack& stack, const char* reason) {
  const Values arguments = last(stack, call.op.schema().arguments().size());
  std::optional<Call> row = fallback_row(call, arguments, reason);
  const auto start = row ? Clock::now() : Clock::time_point();
  const uint64_t first_node = at::sequence_number::peek();
  if (call.rule.updates && !call.accelerate) check_update(call.op, arguments);
  const bool clones_weight = call.rule.clones && is_watched_weight(arguments[0].toTensor());
  const Casts casts(call.accelerate ? call.rule.cast : CastRule(), call.mkldnn_input, arguments);
  const ContiguousStandIns stand_ins(call, arguments);
  const int64_t captured_before = captured_calls;
  redispatch(call, stack);
  if (captured_calls != captured_before) row.reset();  // it was no fallback after all

  const Values results = last(stack, call.op.schema().returns().size());
  stand_ins.copy_back(results);
  casts.finish(results);
  if (row) record(*row, start);
  const bool hooks_nodes = call.accelerate && (row || call.rule.densifies);
  std::unordered_set<autograd::Node*> seen;
  visit_all(results, [&](const Tensor& t) {
    if (is_guarded(t)) track_until_pass_ends(t);
    if (clones_weight) add_keys(t, c10::DispatchKeySet(kRouteKey));
    if (!hooks_nodes || !t.grad_fn()) return;
    if (call.rule.densifies && !is_observed()) t.grad_fn()->add_pre_hook(std::make_unique<DensifyGradients>());
    if (row) report_backward(t.grad_fn().get(), first_node, *row, seen);
  });
}

// Replaces sparse arguments by dense copies. Returns the sparse tensor that the operator is to write to, if any.
Tensor densify_arguments(DenseCall& call, Values arguments) {
  Tensor sparse_target;
  for (size_t i = 0; i < arguments.size(); i++) {
    visit_tensors(arguments[i], [&](const Tensor& t) {
      if (t.layout() == at::kStrided || t.is_nested()) return t;
      if (call.rule.writes(i)) sparse_target = t;
      call.remaining.reset();
      const LayoutCopy counted(t);
      return densified(t);
    });
  }
  return sparse_target;
}

void copy_to_sparse(const Tensor& dense, const Tensor& target) {
  if (target.is_sparse()) {  // the COO layout
    target.copy_(dense.to_sparse(target.sparse_dim()));
    return;
  }
  const Tensor compressed = dense.to_sparse(target.layout());
  target.resize_as_sparse_(compressed);
  target.copy_(compressed);
}

}  // namespace

bool is_observed() {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kObservers({Key::Tracer, Key::FuncTorchDynamicLayerFrontMode,
                                            Key::FuncTorchDynamicLayerBackMode, Key::Functionalize, Key::PreDispatch,
                                            Key::PythonDispatcher});
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(kObservers) ||
         c10::impl::TorchDispatchModeTLS::stack_len() > 0;
}

void call_dense(DenseCall call, Stack& stack) {
  if (!call.accelerate) return call_torch(call, stack, kNoKernel);

  const Values arguments = last(stack, call.op.schema().arguments().size());
  const Tensor sparse_target = call.rule.densifies ? densify_arguments(call, arguments) : Tensor();
  cast_layer_operands(call.rule.cast, arguments);
  Routed routed = try_routes(call, arguments);
  if (routed.results.empty()) {
    call_torch(call, stack, routed.reason);
  } else {
    torch::jit::drop(stack, arguments.size());
    for (Tensor& result : routed.results) {
      if (is_guarded(result) && result.is_view()) track_until_pass_ends(result);
      stack.emplace_back(std::move(result));
    }
  }
  if (sparse_target.defined()) {
    copy_to_sparse(stack.back().toTensor(), sparse_target);
    stack.back() = sparse_target;
  }
}

}  // namespace mkldnn_ext
