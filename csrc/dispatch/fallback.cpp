// The kernel of kRouteKey, through which every operator passes inside a converted model, or on a tensor with that key.
// It sits above autograd, so it sees the outermost call, before composite operators branch on the layout.
#include <ATen/InferSize.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorUtils.h>
#include <ATen/ops/empty_native.h>
#include <ATen/ops/to_mkldnn_native.h>
#include <torch/library.h>

#include "diagnostics/report.h"
#include "dispatch/dense_call.h"
#include "dispatch/whole_steps.h"
#include "lazy/scope.h"
#include "lazy/storage.h"
#include "mkldnn/bridge.h"
#include "mkldnn/forced_view.h"
#include "runtime/flags.h"

namespace mkldnn_ext {
namespace {

constexpr c10::DispatchKeySet kRouteKeys(kRouteKey);

// One call that has reached the fallback. MKLDNN arguments are unwrapped before the operator runs, and its results are
// wrapped afterwards. An index `i` below counts the arguments before the call, and the results after it.
class BridgedCall {
 public:
  BridgedCall(const c10::OperatorHandle& op, Stack& stack)
      : op_(op), rule_(rule_for(op)), stack_(stack), first_(stack.size() - op.schema().arguments().size()) {
    for (size_t i = 0; i < values().size(); i++) {
      visit_tensors(values()[i], [&](const Tensor& t) {
        if (t.is_mkldnn()) mkldnn_arguments_ |= argument_bit(i);
      });
    }
  }

  void run(c10::DispatchKeySet remaining) {
    switch (rule_.kind) {
      case MkldnnKind::identity:
        return op_.callBoxed(&stack_);
      case MkldnnKind::shallow_copy_check:
        // After this check, `x.data = y` puts y's storage in x's TensorImpl, which may not guard it.
        materialize(stack_.back().toTensor());
        return op_.callBoxed(&stack_);
      case MkldnnKind::stock:
        return run_stock();
      default:
        return mkldnn_arguments_ ? run_on_mkldnn() : run_dense(remaining);
    }
  }

 private:
  // An MKLDNN argument, and the tensor that the operator gets in its place.
  struct Replacement {
    Tensor mkldnn, given;
  };

  Values values() const { return Values(stack_).subspan(first_); }
  const Tensor& self() const { return stack_[first_].toTensor(); }
  bool is_self_mkldnn() const { return has_bit(mkldnn_arguments_, 0); }

  void set_result(Tensor result) {
    stack_.resize(first_);
    stack_.emplace_back(std::move(result));
  }

  void run_on_mkldnn() {
    TORCH_CHECK(rule_.kind != MkldnnKind::refused, rule_.name.name,
                " is not supported on an MKLDNN tensor, which has no strides or storage; call to_dense() first");
    switch (rule_.kind) {
      case MkldnnKind::to_dense:
        return convert_to_dense();
      case MkldnnKind::to_mkldnn:
        return convert_dtype();
      case MkldnnKind::detach_in_place:
        unlink_view(self());
        return op_.callBoxed(&stack_);
      case MkldnnKind::detach:
        return is_stock_owned(self()) ? op_.callBoxed(&stack_) : run_dense(std::nullopt);
      default:
        return run_dense(std::nullopt);
    }
  }

  // The second argument of a conversion is an optional dtype, or a tensor whose dtype is wanted.
  at::ScalarType requested_dtype() const {
    const c10::IValue& argument = values()[1];
    if (argument.isTensor()) return argument.toTensor().scalar_type();
    return argument.isNone() ? self().scalar_type() : argument.toScalarType();
  }

  void convert_to_dense() {
    if (!self().is_mkldnn()) return set_result(self());
    const Trace trace("to_dense", "forward", "copy", self());
    const Tensor dense = unwrap(self());
    std::optional<LayoutCopy> counted;
    if (!is_lazy(dense)) counted.emplace(dense);
    const bool must_copy = !is_stock_owned(self());  // otherwise `unwrap` has made a copy already
    set_result(
        dense.to(requested_dtype(), /*non_blocking=*/false, must_copy, at::MemoryFormat::Contiguous).contiguous());
  }

  void convert_dtype() {
    const auto dtype = requested_dtype();
    set_result(dtype == self().scalar_type() ? self() : unwrap(self()).to_mkldnn(dtype));
  }

  // Runs one of torch's MKLDNN kernels. It gets a copy of any tensor whose memory oneDNN cannot describe.
  void run_stock() {
    std::vector<Replacement> written_copies;
    for (size_t i = 0; i < values().size(); i++) {
      visit_tensors(values()[i], [&](const Tensor& t) -> Tensor {
        if (!t.is_mkldnn()) {
          materialize(t);
          return t;
        }
        Tensor given = readable_by_stock(t);
        if (rule_.written & argument_bit(i) && !given.is_same(t)) written_copies.push_back({t, given});
        return given;
      });
    }
    op_.callBoxed(&stack_);
    for (const auto& [target, copy] : written_copies) {
      const MkldnnWrite write(target);
      write.dense().copy_(unwrap(copy));
      write.commit();
    }
    visit_all(values(), [](const Tensor& t) {
      if (t.is_mkldnn()) add_keys(t, kRouteKeys);
    });
  }

  void run_dense(std::optional<c10::DispatchKeySet> remaining) {
    const bool is_bridged = mkldnn_arguments_ != 0;
    const Override bridging(in_bridge, is_bridged);
    if (is_bridged) {
      take_layout_argument();
      unwrap_arguments();
    }
    const bool is_answered = rule_.kind == MkldnnKind::view && try_forced_view();
    if (!is_answered) {
      const c10::OperatorHandle& op = is_bridged && rule_.substitute ? *rule_.substitute : op_;
      call_dense({op, rule_, is_self_mkldnn(), /*accelerate=*/is_bridged || in_model(), remaining}, stack_);
    }
    if (!is_bridged) return;
    for (const MkldnnWrite& write : writes_) write.commit();
    for (const auto& [mkldnn, dense] : statistics_) publish_values(mkldnn, dense);
    wrap_results();
  }

  // A factory such as zeros_like may be told its result's layout. The dense operator is always asked for a dense one.
  void take_layout_argument() {
    if (rule_.layout_argument < 0) return;
    c10::IValue& layout = values()[rule_.layout_argument];
    if (layout.isNone()) return;
    asks_for_mkldnn_ = layout.toLayout() == at::kMkldnn;
    if (*asks_for_mkldnn_) layout = at::kStrided;
  }

  // Gives an image, or an MKLDNN tensor, a view that its strides do not allow. Returns false if torch is to try.
  bool try_forced_view() {
    const Tensor source = self();
    if (!is_ordinary(source) || source.is_contiguous()) return false;
    const bool is_image = (source.is_view() ? source._base().dim() : source.dim()) >= 3;
    if (!is_self_mkldnn() && (!is_image || is_observed())) return false;
    const c10::IValue& shape = values()[1];  // sizes for `view`, and a tensor for `view_as`
    const at::DimVector given_sizes = shape.isTensor() ? at::DimVector(shape.toTensor().sizes()) : shape.toDimVector();
    const at::DimVector sizes = at::infer_size_dv(given_sizes, source.numel());
    if (at::detail::computeStride(source.sizes(), source.strides(), sizes)) return false;
    set_result(forced_view(source, sizes));
    return true;
  }

  // Written arguments are unwrapped first, so that a tensor which is both written and read becomes one dense tensor.
  void unwrap_arguments() {
    for (size_t i = 0; i < values().size(); i++) {
      if (!(rule_.written & argument_bit(i))) continue;
      visit_tensors(values()[i], [&](const Tensor& t) {
        if (!t.is_mkldnn()) return;
        writes_.emplace_back(t);
        unwrapped_.push_back({t, writes_.back().dense()});
      });
    }
    for (size_t i = 0; i < values().size(); i++)
      visit_tensors(values()[i], [&](const Tensor& t) { return unwrap_argument(i, t); });
  }

  Tensor unwrap_argument(size_t i, const Tensor& tensor) {
    if (!tensor.is_mkldnn()) {
      dense_arguments_.push_back(tensor);
      return tensor;
    }
    for (const auto& [mkldnn, dense] : unwrapped_) {
      if (mkldnn.is_same(tensor)) return dense;
    }
    add_keys(tensor, kRouteKeys);
    if (rule_.returns_view) move_to_dense_memory(tensor);
    unwrapped_.push_back({tensor, unwrap(tensor)});
    if (rule_.statistics & argument_bit(i)) statistics_.push_back(unwrapped_.back());
    return unwrapped_.back().given;
  }

  void wrap_results() {
    for (size_t i = 0; i < values().size(); i++) {
      const uint64_t sources = rule_.layout_sources[std::min(i, rule_.layout_sources.size() - 1)];
      const bool wants_mkldnn = asks_for_mkldnn_.value_or((mkldnn_arguments_ & sources) != 0);
      visit_tensors(values()[i], [&](const Tensor& dense) {
        Tensor result = users_result(dense, wants_mkldnn);
        // Outside any pass, nothing would materialize a dense result later.
        if (!result.is_mkldnn() && !in_model() && !in_backward()) materialize(result);
        return result;
      });
    }
  }

  // Returns what the user gets for one dense result of the operator.
  Tensor users_result(const Tensor& result, bool wants_mkldnn) const {
    // An argument that the operator returns is the user's own tensor again.
    for (const auto& [mkldnn, dense] : unwrapped_) {
      if (dense.is_same(result) && (wants_mkldnn || rule_.written)) return mkldnn;
    }
    if (!wants_mkldnn || !is_ordinary(result) || !has_mkldnn_dtype(result)) return result;
    // A view has the layout of its base.
    for (const Tensor& argument : dense_arguments_) {
      if (same_storage(argument, result)) return result;
    }
    for (const auto& [mkldnn, dense] : unwrapped_) {
      if (!shares_values(dense, result) || is_stock_owned(mkldnn)) continue;
      const Tensor view = wrap(result);
      if (rule_.kind != MkldnnKind::detach && result.dtype() == dense.dtype()) link_view(view, mkldnn);
      return view;
    }
    // Integers and scalars stay dense, unless an MKLDNN operand was the same kind of tensor.
    bool suits_dtype = false, has_scalar_operand = false;
    for (const auto& [mkldnn, dense] : unwrapped_) {
      suits_dtype |= result.is_floating_point() || result.dtype() == dense.dtype();
      has_scalar_operand |= dense.dim() == 0;
    }
    return suits_dtype && (result.dim() > 0 || has_scalar_operand) ? wrap_result(result) : result;
  }

  const c10::OperatorHandle& op_;
  const Rule& rule_;
  Stack& stack_;
  const size_t first_;                   // where the arguments begin on the stack, and later the results
  uint64_t mkldnn_arguments_ = 0;        // a bit for each argument that is or holds an MKLDNN tensor
  std::optional<bool> asks_for_mkldnn_;  // set if the caller gave a `layout`
  c10::SmallVector<Replacement, 4> unwrapped_;
  c10::SmallVector<Replacement, 4> statistics_;  // those of `unwrapped_` that hold running statistics
  c10::SmallVector<MkldnnWrite, 1> writes_;
  c10::SmallVector<Tensor, 4> dense_arguments_;
};

// A checkpoint inside a converted model recomputes after the model has returned. So any saved-tensor hooks that the
// model has installed are wrapped, to turn routing on again while they unpack; see _routing/scope.py.
void adopt_saved_tensor_hooks() {
  if (at::SavedTensorDefaultHooks::get_tls_state().stack.size() <= route_state.outer_saved_tensor_hooks) return;
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("_mkldnn_ext::adopt_saved_tensor_hooks", "");
  op.typed<void()>().call();
}

void fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_reentry(kRouteKey);
  flush_raw_writes();
  if (in_model()) adopt_saved_tensor_hooks();
  std::optional<c10::impl::IncludeDispatchKeyGuard> routing;
  if (continues_step(last(*stack, op.schema().arguments().size()))) routing.emplace(kRouteKey);
  BridgedCall(op, *stack).run(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kRouteKey));
}

Tensor to_mkldnn(const Tensor& self, std::optional<at::ScalarType> requested) {
  if (!self.is_cpu() || self.layout() != at::kStrided) return at::native::dense_to_mkldnn(self, requested);  // raises
  const NoRoutingGuard no_routing;
  const Trace trace("to_mkldnn", "forward", "copy", self);
  const Tensor copy = pooled(self.sizes(), requested.value_or(self.scalar_type()));
  const bool is_valid_cast = self.is_floating_point() || copy.dtype() == self.dtype();
  TORCH_CHECK(has_mkldnn_dtype(self) && has_mkldnn_dtype(copy) && is_valid_cast,
              "to_mkldnn: the dtype must be float32, bfloat16 or float16, or else stay uint8 or int8; got ",
              self.scalar_type(), " to ", copy.scalar_type());
  const LayoutCopy counted(copy);
  copy.copy_(self);
  return wrap(copy);
}

// torch.empty(layout=torch._mkldnn), which torch.zeros also calls, has no tensor argument that would bring it to the
// fallback. So its result gets our key here.
Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
             std::optional<at::Device> device, std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  Tensor result = at::native::empty_mkldnn(sizes, dtype, layout, device, pinned, format);
  add_keys(result, kRouteKeys);
  return result;
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

TORCH_LIBRARY_IMPL(_, DeferredInit, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }

// torch has no kernel of its own for this operator on this key.
TORCH_LIBRARY_IMPL(aten, BackendSelect, m) { m.impl("to_mkldnn", TORCH_FN(to_mkldnn)); }

// This kernel overrides torch's, and the dispatcher would warn of that at every import.
TORCH_LIBRARY_IMPL(aten, MkldnnCPU, m) {
  IgnoreWarnings handler;
  const c10::WarningUtils::WarningHandlerGuard guard(&handler);
  m.impl("empty.memory_format", TORCH_FN(empty));
}

}  // namespace mkldnn_ext
