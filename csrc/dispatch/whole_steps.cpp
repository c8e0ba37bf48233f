#include "dispatch/whole_steps.h"

#include <torch/library.h>

#include "dispatch/dense_call.h"
#include "lazy/scope.h"
#include "runtime/pool.h"

namespace mkldnn_ext {
namespace {

// Saved-tensor hooks rule it out: a checkpoint has to save the same tensors when it recomputes, and by then other
// tensors would be lazy.
bool may_route_outside_modules() {
  return follows_whole_steps && !in_model() && !in_backward() && !has_saved_tensor_hooks();
}

// Whether a convolution or a warp of plain tensors, outside any module, is to run on our kernels.
bool starts_step(Values arguments) {
  const Tensor& input = arguments[0].toTensor();
  return !c10::impl::tls_is_dispatch_key_excluded(kRouteKey) && may_route_outside_modules() && !is_observed() &&
         all_ordinary(arguments) && input.defined() && is_f32_or_bf16(input) && input.numel() >= kSmallestActivation;
}

// Runs the composite operator that the user called, with routing on as it would be inside a module.
void call_routed(const std::string& name, const char* overload, Stack& stack) {
  {
    const c10::impl::IncludeDispatchKeyGuard routing(kRouteKey);
    c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload).callBoxed(stack);
  }
  // A call without history may be preprocessing, or may come from compiled code, which takes the result's memory.
  const Tensor& result = stack.back().toTensor();
  if (result.requires_grad()) {
    pool::serves_torch = true;
  } else {
    materialize(result);
  }
}

// Turns `convolution` back into the conv1d, conv_transpose2d or the like that has called it, since those have routes.
void enter_convolution(const c10::OperatorHandle& op, Stack* stack) {
  // The positions of the arguments that matter here, and the number of all.
  enum { kWeight = 1, kDilation = 5, kTransposed, kOutputPadding, kGroups, kCount };
  const Values arguments = last(*stack, kCount);
  const Tensor& weight = arguments[kWeight].toTensor();
  const int64_t rank = weight.defined() ? weight.dim() - 2 : 0;
  if (!starts_step(arguments) || rank < 1 || rank > 3 || arguments[0].toTensor().dim() != rank + 2)
    return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  const Stack given = torch::jit::pop(*stack, kCount);
  stack->insert(stack->end(), given.begin(), given.begin() + kDilation);
  if (given[kTransposed].toBool()) {
    torch::jit::push(*stack, given[kOutputPadding], given[kGroups], given[kDilation]);
    call_routed(c10::str("aten::conv_transpose", rank, "d"), rank == 1 ? "" : "input", *stack);
  } else {
    torch::jit::push(*stack, given[kDilation], given[kGroups]);
    call_routed(c10::str("aten::conv", rank, "d"), "", *stack);
  }
}

template <int kRank>
void enter_grid_sampler(const c10::OperatorHandle& op, Stack* stack) {
  const Values arguments = last(*stack, op.schema().arguments().size());
  if (!starts_step(arguments) || arguments[0].toTensor().dim() != kRank + 2)
    return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  call_routed("aten::grid_sampler", "", *stack);
}

// Plain tensors have no key of ours, and a key on the thread would slow down every small operator. So these few kernels
// stand in front of torch's autograd kernels. They are not on the composite operators that users call, because
// torch.export decides by their kernels whether to decompose those.
bool register_entries() {
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::AutogradCPU, __FILE__, __LINE__);
  library.impl("convolution", torch::CppFunction::makeFromBoxedFunction<&enter_convolution>());
  library.impl("grid_sampler_2d", torch::CppFunction::makeFromBoxedFunction<&enter_grid_sampler<2>>());
  library.impl("grid_sampler_3d", torch::CppFunction::makeFromBoxedFunction<&enter_grid_sampler<3>>());
  return true;
}

}  // namespace

void follow_whole_steps(bool on) {
  if (on) {
    [[maybe_unused]] static const bool registered = register_entries();
  } else if (follows_whole_steps) {
    pool::serves_torch = false;
  }
  follows_whole_steps = on;
}

bool continues_step(Values arguments) {
  const auto is_lazy_dense = [](const Tensor& t) { return is_guarded(t) && is_lazy(t); };
  return may_route_outside_modules() && any_tensor(arguments, is_lazy_dense) && all_ordinary(arguments);
}

}  // namespace mkldnn_ext
