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

// Which of an operator's arguments are MKLDNN tensors, and what they became.
class Crossing {
 public:
  Crossing(const c10::OperatorHandle& op, Stack& stack)
      : op_(op), rule_(rule_for(op)), stack_(stack), first_(stack.size() - op.schema().arguments().size()) {
    for (size_t i = first_; i < stack.size(); i++) {
      visit_tensors(stack[i], [&](const Tensor& t) {
        if (t.is_mkldnn()) mkldnn_arguments_ |= bit(i);
      });
    }
  }

  void run(c10::DispatchKeySet remaining) {
    if (rule_.kind == Rule::identity) return run_as_given();
    if (rule_.kind == Rule::stock) return run_stock();
    if (!mkldnn_arguments_) return run_dense(remaining);
    TORCH_CHECK(rule_.kind != Rule::refused, rule_.name.name,
                " is not supported on an MKLDNN tensor, which has no strides or storage; call to_dense() first");
    if (rule_.kind == Rule::to_dense) return convert_to_dense();
    if (rule_.kind == Rule::to_mkldnn) return convert_dtype();
    if (rule_.kind == Rule::detach_in_place) unlink_view(self());
    if (rule_.kind == Rule::detach_in_place || (rule_.kind == Rule::detach && is_stock_owned(self())))
      return op_.callBoxed(&stack_);
    run_dense(std::nullopt);
  }

 private:
  struct Pair {
    Tensor mkldnn, dense;
  };

  uint64_t bit(size_t position) const { return uint64_t{1} << std::min<size_t>(position - first_, 63); }
  const Tensor& self() const { return stack_[first_].toTensor(); }

  void finish(Tensor result) {
    stack_.resize(first_);
    stack_.emplace_back(std::move(result));
  }

  void run_as_given() {
    // `x.data = y` makes this check, and then puts y's storage in x's TensorImpl, which may not guard it.
    if (rule_.name.name == "aten::_has_compatible_shallow_copy_type") materialize(stack_.back().toTensor());
    op_.callBoxed(&stack_);
  }

  void convert_to_dense() {
    if (!self().is_mkldnn()) return finish(self());
    const c10::IValue& like = stack_[first_ + 1];
    const auto dtype = like.isTensor() ? like.toTensor().scalar_type()
                       : like.isNone() ? self().scalar_type()
                                       : like.toScalarType();
    const Trace trace("to_dense", "forward", "copy", self());
    const Tensor dense = unwrap(self());
    std::optional<LayoutCopy> counted;
    if (!is_lazy(dense)) counted.emplace(dense);
    finish(dense.to(dtype, false, /*copy=*/!is_stock_owned(self()), at::MemoryFormat::Contiguous).contiguous());
  }

  void convert_dtype() {
    const auto dtype = stack_[first_ + 1].toOptional<at::ScalarType>().value_or(self().scalar_type());
    finish(dtype == self().scalar_type() ? self() : unwrap(self()).to_mkldnn(dtype));
  }

  void run_stock() {
    std::vector<Pair> copied;
    for (size_t i = first_; i < stack_.size(); i++) {
      visit_tensors(stack_[i], [&](const Tensor& t) {
        if (!t.is_mkldnn()) return materialize(t), t;
        Tensor given = readable_by_stock(t);
        if (rule_.written & bit(i) && !given.is_same(t)) copied.push_back({t, given});
        return given;
      });
    }
    op_.callBoxed(&stack_);
    for (const auto& [target, copy] : copied) {
      const Write write(target);
      write.dense().copy_(unwrap(copy));
      write.commit();
    }
    for (size_t i = first_; i < stack_.size(); i++) {
      visit_tensors(stack_[i], [](const Tensor& t) {
        if (t.is_mkldnn()) add_keys(t, kRouteKeys);
      });
    }
  }

  void run_dense(std::optional<c10::DispatchKeySet> remaining) {
    std::optional<bool> asked_for_mkldnn;
    if (mkldnn_arguments_ && rule_.layout_argument >= 0) {
      c10::IValue& layout = stack_[first_ + rule_.layout_argument];
      if (!layout.isNone()) asked_for_mkldnn = layout.toLayout() == at::kMkldnn;
      if (asked_for_mkldnn.value_or(false)) layout = at::kStrided;
    }
    const Override bridging(in_bridge, mkldnn_arguments_ != 0);
    if (mkldnn_arguments_) open_arguments();
    if (rule_.kind != Rule::view || !force_view()) {
      const bool substitutes = rule_.substitute && mkldnn_arguments_;
      call_dense({substitutes ? *rule_.substitute : op_, rule_, (mkldnn_arguments_ & 1) != 0,
                  mkldnn_arguments_ || in_model(), remaining},
                 stack_);
    }
    for (const Write& write : writes_) write.commit();
    for (const Pair& pair : statistics_) return_values(pair.mkldnn, pair.dense);
    for (size_t i = first_; mkldnn_arguments_ && i < stack_.size(); i++) {
      const bool wanted =
          asked_for_mkldnn.value_or(mkldnn_arguments_ & rule_.sets_layout[std::min<size_t>(i - first_, 2)]);
      visit_tensors(stack_[i], [&](const Tensor& t) {
        Tensor result = close_result(t, wanted);
        if (!result.is_mkldnn() && !in_model() && !in_backward()) materialize(result);
        return result;
      });
    }
  }

  // Gives an image, or an MKLDNN tensor, a view that its strides do not allow.
  bool force_view() {
    const Tensor source = self();
    if (!is_ordinary(source) || source.is_contiguous()) return false;
    const bool is_image = (source.is_view() ? source._base().dim() : source.dim()) >= 3;
    if (!(mkldnn_arguments_ & 1) && (!is_image || is_observed())) return false;
    const c10::IValue& shape = stack_[first_ + 1];
    const at::DimVector sizes = at::infer_size_dv(
        shape.isTensor() ? at::DimVector(shape.toTensor().sizes()) : shape.toDimVector(), source.numel());
    if (at::detail::computeStride(source.sizes(), source.strides(), sizes)) return false;
    finish(forced_view(source, sizes));
    return true;
  }

  // Written arguments go first, so that a tensor which is read as well stays one tensor.
  void open_arguments() {
    for (size_t i = first_; rule_.written && i < stack_.size(); i++) {
      if (!(rule_.written & bit(i))) continue;
      visit_tensors(stack_[i], [&](const Tensor& t) {
        if (t.is_mkldnn()) pairs_.push_back({t, writes_.emplace_back(t).dense()});
      });
    }
    for (size_t i = first_; i < stack_.size(); i++) {
      visit_tensors(stack_[i], [&](const Tensor& t) {
        if (!t.is_mkldnn()) return dense_arguments_.emplace_back(t);
        for (const Pair& pair : pairs_) {
          if (pair.mkldnn.is_same(t)) return pair.dense;
        }
        add_keys(t, kRouteKeys);
        if (rule_.returns_view) adopt(t);
        const Pair& pair = pairs_.emplace_back(Pair{t, unwrap(t)});
        if (rule_.statistics & bit(i)) statistics_.push_back(pair);
        return pair.dense;
      });
    }
  }

  Tensor close_result(const Tensor& result, bool wanted) const {
    for (const Pair& pair : pairs_) {
      if (pair.dense.is_same(result) && (wanted || rule_.written)) return pair.mkldnn;
    }
    if (!wanted || !is_ordinary(result) || !has_mkldnn_dtype(result)) return result;
    for (const Tensor& argument : dense_arguments_) {
      if (same_storage(argument, result)) return result;
    }
    bool same_kind = false, scalar_operand = false;
    for (const Pair& pair : pairs_) {
      if (shares_values(pair.dense, result) && !is_stock_owned(pair.mkldnn)) {
        const Tensor view = wrap(result);
        if (rule_.kind != Rule::detach && result.dtype() == pair.dense.dtype()) link_view(view, pair.mkldnn);
        return view;
      }
      same_kind |= result.is_floating_point() || result.dtype() == pair.dense.dtype();
      scalar_operand |= pair.dense.dim() == 0;
    }
    return same_kind && (result.dim() > 0 || scalar_operand) ? wrap_result(result) : result;
  }

  const c10::OperatorHandle& op_;
  const Rule& rule_;
  Stack& stack_;
  const size_t first_;
  uint64_t mkldnn_arguments_ = 0;
  c10::SmallVector<Pair, 4> pairs_, statistics_;
  c10::SmallVector<Write, 1> writes_;
  c10::SmallVector<Tensor, 4> dense_arguments_;
};

// A checkpoint inside a converted model recomputes after the model has returned; see _routing/scope.py.
void adopt_saved_tensor_hooks() {
  if (at::SavedTensorDefaultHooks::get_tls_state().stack.size() <= route_state.outer_saved_tensor_hooks) return;
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("_mkldnn_ext::adopt_saved_tensor_hooks", "");
  op.typed<void()>().call();
}

void fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(kRouteKey);
  pass_on_raw_writes();
  if (in_model()) adopt_saved_tensor_hooks();
  std::optional<c10::impl::IncludeDispatchKeyGuard> routing;
  if (continues_step(last(*stack, op.schema().arguments().size()))) routing.emplace(kRouteKey);
  Crossing(op, *stack).run(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kRouteKey));
}

Tensor to_mkldnn(const Tensor& self, std::optional<at::ScalarType> requested) {
  if (!self.is_cpu() || self.layout() != at::kStrided) return at::native::dense_to_mkldnn(self, requested);  // raises
  const NoRoutingGuard no_routing;
  const Trace trace("to_mkldnn", "forward", "copy", self);
  const Tensor copy = pooled(self.sizes(), requested.value_or(self.scalar_type()));
  TORCH_CHECK(
      has_mkldnn_dtype(self) && has_mkldnn_dtype(copy) && (self.is_floating_point() || copy.dtype() == self.dtype()),
      "to_mkldnn: the dtype must be float32, bfloat16 or float16, or else stay uint8 or int8; got ", self.scalar_type(),
      " to ", copy.scalar_type());
  const LayoutCopy counted(copy);
  return wrap(copy.copy_(self));
}

// torch.empty(layout=torch._mkldnn), and through it torch.zeros, has no argument to bring it to the fallback.
Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
             std::optional<at::Device> device, std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  Tensor result = at::native::empty_mkldnn(sizes, dtype, layout, device, pinned, format);
  add_keys(result, kRouteKeys);
  return result;
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

TORCH_LIBRARY_IMPL(_, DeferredInit, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }

// torch has no kernel of its own for this operator on this key.
TORCH_LIBRARY_IMPL(aten, BackendSelect, m) { m.impl("to_mkldnn", TORCH_FN(to_mkldnn)); }

// This one stands in front of torch's, which the dispatcher would announce at every import.
TORCH_LIBRARY_IMPL(aten, MkldnnCPU, m) {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  m.impl("empty.memory_format", TORCH_FN(empty));
}

}  // namespace mkldnn_ext
