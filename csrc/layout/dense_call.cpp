#include "layout/dense_call.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <span>
#include <unordered_set>

#include "runtime/image.h"
#include "runtime/report.h"

namespace mkldnn_ext {
namespace {

namespace autograd = torch::autograd;
using Values = std::span<c10::IValue>;

template <class F>
void visit_all(Values values, const F& body) {
  for (c10::IValue& value : values) visit_tensors(value, body);
}

Values last(torch::jit::Stack& stack, size_t count) { return Values(stack).last(count); }

// Tracers, transforms and dispatch modes have to see torch's own operators.
bool is_observed() {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kObservers({Key::Tracer, Key::FuncTorchDynamicLayerFrontMode,
                                            Key::FuncTorchDynamicLayerBackMode, Key::Functionalize, Key::PreDispatch,
                                            Key::PythonDispatcher});
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(kObservers) ||
         c10::impl::TorchDispatchModeTLS::stack_len() > 0;
}

Routed try_route(const DenseCall& call, Values arguments) {
  const Route& route = call.rule.route;
  if (!route.run || (route.needs_mkldnn_input && !call.mkldnn_input)) return "no kernel of ours";
  bool ordinary = true;
  visit_all(arguments, [&](const Tensor& t) { ordinary &= is_ordinary(t); });
  if (!ordinary || is_observed()) return "traced, transformed or not a plain CPU tensor";
  thread_state.autocast = at::autocast::is_autocast_enabled(at::kCPU);
  if (thread_state.autocast && at::autocast::get_autocast_dtype(at::kCPU) != at::kBFloat16)
    return "autocast is not to bfloat16";
  // A checkpoint must save the same tensors when it recomputes, whatever was deferred the first time.
  if (!at::SavedTensorDefaultHooks::get_tls_state().stack.empty()) visit_all(arguments, settle);
  const Unrouted unrouted;
  return route.run(Arguments(arguments.data(), arguments.size()));
}

// If torch would refuse the call for its dtypes, casts the arguments to f32 and returns the dtype for the results.
std::optional<at::ScalarType> widen(const DenseCall& call, Values arguments) {
  const Rule& rule = call.rule;
  if ((!rule.widens_mixed && !rule.widens_bf16) || at::autocast::is_autocast_enabled(at::kCPU)) return std::nullopt;
  std::optional<at::ScalarType> first;
  visit_all(arguments, [&](const Tensor& t) { first = first.value_or(t.scalar_type()); });
  // Stock's MKLDNN kernels also take float16 activations with f32 weights.
  const auto narrow = first == at::kHalf && call.mkldnn_input ? at::kHalf : at::kBFloat16;
  bool has_f32 = false, has_narrow = false;
  visit_all(arguments, [&](const Tensor& t) {
    has_f32 |= t.scalar_type() == at::kFloat;
    has_narrow |= t.scalar_type() == narrow;
  });
  if (!has_narrow || !(has_f32 || rule.widens_bf16) || !(first == narrow || thread_state.in_model)) return std::nullopt;
  visit_all(arguments, [&](const Tensor& t) { return t.scalar_type() == narrow ? t.to(at::kFloat) : t; });
  return first == narrow && rule.name.name.find("loss") == std::string::npos ? narrow : at::kFloat;
}

// Several of torch's kernels fill an `out=` tensor as if it were contiguous, and others as if it were ordered like the
// input. So both are made contiguous.
class ContiguousOutputs {
 public:
  ContiguousOutputs(const DenseCall& call, Values arguments) {
    const auto& declared = call.op.schema().arguments();
    if (!call.accelerate || !call.rule.written || !declared.back().is_out()) return;
    for (size_t i = 0; i < arguments.size(); i++) {
      visit_tensors(arguments[i], [&](const Tensor& t) {
        if (!is_ordinary(t) || t.is_contiguous()) return t;
        if (declared[i].is_out()) return pairs_.emplace_back(t, t.contiguous()).second;
        return !declared[i].alias_info() && is_channels_last(t) ? t.contiguous() : t;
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

struct DensifyGradients : autograd::FunctionPreHook {
  autograd::variable_list operator()(const autograd::variable_list& grads) override {
    autograd::variable_list result;
    for (const Tensor& grad : grads) result.push_back(densified(grad));
    return result;
  }
};

struct StartClock : autograd::FunctionPreHook {
  std::shared_ptr<Clock::time_point> start = std::make_shared<Clock::time_point>();

  autograd::variable_list operator()(const autograd::variable_list& grads) override {
    *start = Clock::now();
    return grads;
  }
};

struct StopClock : autograd::FunctionPostHook {
  Call call;
  std::shared_ptr<Clock::time_point> start;

  autograd::variable_list operator()(const autograd::variable_list& results, const autograd::variable_list&) override {
    record(call, *start);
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
  after->call = {call.name, "backward", call.shapes, call.implementation, call.reason};
  after->start = before->start;
  node->add_pre_hook(std::move(before));
  node->add_post_hook(std::move(after));
  for (const auto& edge : node->next_edges()) report_backward(edge.function.get(), first, call, seen);
}

void call_torch(const DenseCall& call, torch::jit::Stack& stack, const char* reason) {
  const Values arguments = last(stack, call.op.schema().arguments().size());
  std::optional<Call> reported;
  if (reporting() && call.accelerate && !call.rule.returns_view) {
    std::vector<Tensor> tensors;
    visit_all(arguments, [&](const Tensor& t) {
      if (tensors.size() < 2) tensors.push_back(t);
    });
    const std::string& name = call.rule.name.name;
    if (!tensors.empty() && !name.starts_with("mkldnn_ext::") && !name.starts_with("_mkldnn_ext::")) {
      reported = Call{name.substr(name.find("::") + 2), "forward", describe(tensors), "dense fallback", reason};
    }
  }
  bool reordered = false;
  visit_all(arguments, [&](const Tensor& t) {
    settle(t);
    reordered |= is_tagged(t);
  });
  const auto start = reported ? Clock::now() : Clock::time_point();
  const uint64_t first_node = at::sequence_number::peek();
  const auto narrow_to = call.accelerate ? widen(call, arguments) : std::nullopt;
  if (call.rule.needs_contiguous && (reordered || call.accelerate)) {
    visit_all(arguments, [](const Tensor& t) { return t.contiguous(); });
  }
  const ContiguousOutputs outputs(call, arguments);
  call.remaining ? call.op.redispatchBoxed(*call.remaining, &stack) : call.op.callBoxed(&stack);

  const Values results = last(stack, call.op.schema().returns().size());
  outputs.copy_back(results);
  if (narrow_to)
    visit_all(results, [&](const Tensor& t) { return t.scalar_type() == at::kFloat ? t.to(*narrow_to) : t; });
  if (reported) record(*reported, start);
  std::unordered_set<autograd::Node*> seen;
  visit_all(results, [&](const Tensor& t) {
    // torch's kernels pass our channels-last order on, so the tag has to go with it.
    if (reordered && !call.rule.written && is_ordinary(t) && t.dim() >= 3 && !t.is_contiguous() &&
        is_channels_last(t) && !t.is_view()) {
      tag(t);
    }
    if (!call.accelerate || !(reported || call.rule.densifies) || !t.grad_fn()) return;
    if (call.rule.densifies && !is_observed()) t.grad_fn()->add_pre_hook(std::make_unique<DensifyGradients>());
    if (reported) report_backward(t.grad_fn().get(), first_node, *reported, seen);
  });
}

}  // namespace

void call_dense(DenseCall call, torch::jit::Stack& stack) {
  const size_t count = call.op.schema().arguments().size();
  if (!call.accelerate) return call_torch(call, stack, "");

  Tensor sparse_target;
  if (call.rule.densifies) {
    const Values arguments = last(stack, count);
    if (call.rule.written && arguments[0].isTensor()) sparse_target = arguments[0].toTensor();
    visit_all(arguments, [&](const Tensor& t) {
      if (t.layout() == at::kStrided || t.is_nested()) return t;
      call.remaining.reset();
      Tensor dense = densified(t);
      count_layout_copy(dense);
      return dense;
    });
  }
  Routed routed = try_route(call, last(stack, count));
  if (routed.result.defined()) {
    torch::jit::drop(stack, count);
    stack.emplace_back(std::move(routed.result));
  } else {
    call_torch(call, stack, routed.reason);
  }
  if (sparse_target.defined() && sparse_target.layout() != at::kStrided) {
    const Tensor& result = stack.back().toTensor();
    sparse_target.is_sparse() ? sparse_target.copy_(result.to_sparse(sparse_target.sparse_dim()))
                              : sparse_target.resize_as_sparse_(result.to_sparse(sparse_target.layout()))
                                    .copy_(result.to_sparse(sparse_target.layout()));
  }
}

}  // namespace mkldnn_ext
