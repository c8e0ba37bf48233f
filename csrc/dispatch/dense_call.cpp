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
#include "lazy/scope.h"

namespace mkldnn_ext {
namespace {

namespace autograd = torch::autograd;

// The results of the first route that accepts the call. If there is none, `reason` says why.
std::vector<Tensor> try_routes(const DenseCall& call, Values arguments, const char*& reason) {
  const auto decline = [&](const char* why) { return reason = why, std::vector<Tensor>(); };
  if (call.rule.routes.empty() || (call.rule.needs_mkldnn_input && !call.mkldnn_input))
    return decline(call.rule.capture ? kNotCaptured : "no kernel of ours");
  if (!all_ordinary(arguments) || is_observed()) return decline("traced, transformed or not a plain CPU tensor");
  if (route_state.stock_nodes) return decline("the module has a hook from register_backward_hook");
  route_state.autocast = at::autocast::is_autocast_enabled(at::kCPU);
  if (route_state.autocast && at::autocast::get_autocast_dtype(at::kCPU) != at::kBFloat16)
    return decline("autocast is not to bfloat16");
  const NoRoutingGuard no_routing;
  for (const MakeRoute make : call.rule.routes) {
    const auto route = make({call.op, Arguments(arguments.data(), arguments.size()), call.rule.rank});
    const Acceptance acceptance = route->accepts();
    if (acceptance) return route->drive();
    if (*acceptance.refusal) reason = acceptance.refusal;
  }
  return {};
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
    const bool needs_contiguous =
        call.rule.needs_contiguous || (call.mkldnn_input && call.rule.rank == 3 && arguments[0].toTensor().dim() == 4);
    for (size_t i = 0; (fills_out || needs_contiguous) && i < arguments.size(); i++) {
      visit_tensors(arguments[i], [&](const Tensor& t) {
        if (!is_ordinary(t) || t.is_contiguous()) return t;
        if (declared[i].is_out()) return pairs_.emplace_back(t, t.contiguous()).second;
        const bool fails = fills_out ? is_channels_last(t) : t.stride(-1) != 1;
        return !declared[i].alias_info() && fails ? t.contiguous() : t;
      });
    }
  }

  void copy_back(Values results) const {
    for (const auto& [out, stand_in] : pairs_) {
      (out.sizes() == stand_in.sizes() ? out : out.resize_(stand_in.sizes())).copy_(stand_in);
      visit_all(results, [&](const Tensor& t) { return t.is_same(stand_in) ? out : t; });
    }
  }

 private:
  std::vector<std::pair<Tensor, Tensor>> pairs_;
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

thread_local const void* timed_node = nullptr;

struct StartClock : EagerOnly<autograd::FunctionPreHook> {
  std::shared_ptr<Clock::time_point> start = std::make_shared<Clock::time_point>();

  autograd::variable_list operator()(const autograd::variable_list& grads) override {
    *start = Clock::now(), timed_node = autograd::get_current_node().get();
    return grads;
  }
};

struct StopClock : EagerOnly<autograd::FunctionPostHook> {
  Call call;
  std::shared_ptr<Clock::time_point> start;

  autograd::variable_list operator()(const autograd::variable_list& results, const autograd::variable_list&) override {
    record(call, *start), timed_node = nullptr;
    return results;
  }
};

// Times the backward nodes that an operator made, which are those numbered `first` and up.
void report_backward(autograd::Node* node, uint64_t first, const Call& call,
                     std::unordered_set<autograd::Node*>& seen) {
  if (!node || node->sequence_nr() < first || dynamic_cast<autograd::AccumulateGrad*>(node) ||
      !seen.insert(node).second)
    return;
  auto before = std::make_unique<StartClock>();
  auto after = std::make_unique<StopClock>();
  after->call = call;
  after->call.pass = "backward";
  after->start = before->start;
  node->add_pre_hook(std::move(before));
  node->add_post_hook(std::move(after));
  for (const auto& edge : node->next_edges()) report_backward(edge.function.get(), first, call, seen);
}

void dispatch(const DenseCall& call, Stack& stack) {
  const Values arguments = last(stack, call.op.schema().arguments().size());
  // Composites and other libraries' kernels may read memory without reaching the guard, and observers must see it.
  if (call.rule.reading == Rule::materializes || is_observed() || !all_ordinary(arguments)) materialize_all(arguments);
  std::optional<RoutingGuard> routing;
  if (call.rule.routes_inside && call.remaining && in_model()) routing.emplace();
  if (!call.remaining) return call.op.callBoxed(&stack);
  const auto keys = call.remaining->remove(kGuardKey);
  call.op.redispatchBoxed(any_tensor(arguments, is_guarded) ? keys.add(kGuardKey) : keys, &stack);
}

void call_torch(const DenseCall& call, Stack& stack, const char* reason) {
  const Values arguments = last(stack, call.op.schema().arguments().size());
  std::optional<Call> reported;
  // In a backward pass, what a captured operator's derivative leaves to stock has no node to time it.
  const bool is_untimed = reporting() && in_backward() && timed_node != autograd::get_current_node().get() &&
                          call.rule.reading != Rule::passes && any_tensor(arguments, is_lazy);
  if (reporting() && (call.accelerate || is_untimed) && !call.rule.returns_view) {
    std::vector<Tensor> tensors;
    visit_all(arguments, [&](const Tensor& t) {
      if (tensors.size() < 2) tensors.push_back(t);
    });
    const std::string& name = call.rule.name.name;
    if (!tensors.empty() && !name.starts_with("mkldnn_ext::") && !name.starts_with("_mkldnn_ext::")) {
      reported = Call{name.substr(name.find("::") + 2), is_untimed ? "backward" : "forward",
                      describe(at::ArrayRef(tensors)), "dense fallback", *reason ? reason : "no kernel of ours"};
    }
  }
  const auto start = reported ? Clock::now() : Clock::time_point();
  const uint64_t first_node = at::sequence_number::peek();
  if (call.rule.updates && !call.accelerate) check_update(call.op, arguments);
  const bool clones_weight = call.rule.name.name == "aten::clone" && is_watched_weight(arguments[0].toTensor());
  const Casts casts(call.accelerate ? call.rule.casts : CastRule(), call.mkldnn_input, arguments);
  const ContiguousStandIns stand_ins(call, arguments);
  const int64_t captured_before = captured_calls;
  dispatch(call, stack);
  if (captured_calls != captured_before) reported.reset();

  const Values results = last(stack, call.op.schema().returns().size());
  stand_ins.copy_back(results);
  casts.finish(results);
  if (reported) record(*reported, start);
  std::unordered_set<autograd::Node*> seen;
  visit_all(results, [&](const Tensor& t) {
    if (is_guarded(t)) watch(t);
    if (clones_weight) add_keys(t, c10::DispatchKeySet(kRouteKey));
    if (!call.accelerate || !(reported || call.rule.densifies) || !t.grad_fn()) return;
    if (call.rule.densifies && !is_observed()) t.grad_fn()->add_pre_hook(std::make_unique<DensifyGradients>());
    if (reported) report_backward(t.grad_fn().get(), first_node, *reported, seen);
  });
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
  const size_t count = call.op.schema().arguments().size();
  if (!call.accelerate) return call_torch(call, stack, "");

  Tensor sparse_target;
  if (call.rule.densifies) {
    const Values arguments = last(stack, count);
    for (size_t i = 0; i < count; i++) {
      visit_tensors(arguments[i], [&](const Tensor& t) {
        if (t.layout() == at::kStrided || t.is_nested()) return t;
        if (call.rule.writes(i)) sparse_target = t;
        call.remaining.reset();
        const LayoutCopy counted(t);
        return densified(t);
      });
    }
  }
  cast_layer_operands(call.rule.casts, last(stack, count));
  const char* reason = "";
  if (std::vector<Tensor> results = try_routes(call, last(stack, count), reason); !results.empty()) {
    torch::jit::drop(stack, count);
    for (Tensor& result : results) {
      if (is_guarded(result) && result.is_view()) watch(result);
      stack.emplace_back(std::move(result));
    }
  } else {
    call_torch(call, stack, reason);
  }
  if (sparse_target.defined()) {
    const Tensor result = stack.back().toTensor();
    const Tensor sparse = sparse_target.is_sparse() ? result.to_sparse(sparse_target.sparse_dim())
                                                    : result.to_sparse(sparse_target.layout());
    stack.back() = (sparse_target.is_sparse() ? sparse_target : sparse_target.resize_as_sparse_(sparse)).copy_(sparse);
  }
}

}  // namespace mkldnn_ext
