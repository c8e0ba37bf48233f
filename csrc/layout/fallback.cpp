// The one boxed kernel that every operator on a tagged tensor, and every operator inside a converted model, passes
// through. It sits above autograd, so it sees the outermost call, before composite operators branch on the layout.
#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/to_mkldnn_native.h>
#include <torch/library.h>

#include "layout/bridge.h"
#include "layout/dense_call.h"
#include "layout/mirror.h"
#include "runtime/image.h"
#include "runtime/report.h"

namespace mkldnn_ext {
namespace {

using torch::jit::Stack;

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
    if (rule_.kind == Rule::identity) return op_.callBoxed(&stack_);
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

  void convert_to_dense() {
    if (!self().is_mkldnn()) return finish(self());
    const c10::IValue& like = stack_[first_ + 1];
    const auto dtype = like.isTensor() ? like.toTensor().scalar_type()
                       : like.isNone() ? self().scalar_type()
                                       : like.toScalarType();
    const Trace trace("to_dense", "forward", "copy", self());
    const Tensor dense = unwrap(self());
    count_layout_copy(dense);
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
        if (!t.is_mkldnn()) return settle(t), t;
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
        if (t.is_mkldnn()) tag(t);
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
    const bool reshapes = rule_.kind == Rule::view || rule_.kind == Rule::reshape;
    const Tensor original = reshapes ? self() : Tensor();
    open_arguments();

    // Memory whose order we chose has to behave as if it were contiguous.
    const Tensor source = reshapes ? self() : Tensor();
    const bool hidden_order =
        reshapes && (original.is_mkldnn() || is_tagged(original)) && is_ordinary(source) && !source.is_contiguous();
    const bool must_alias = hidden_order && (rule_.kind == Rule::view || is_channels_last(source));
    const bool substitutes = rule_.substitute && (hidden_order || (mkldnn_arguments_ && rule_.kind == Rule::reshape));
    call_dense({substitutes ? *rule_.substitute : op_, rule_, (mkldnn_arguments_ & 1) != 0,
                mkldnn_arguments_ || thread_state.in_model, substitutes ? std::nullopt : remaining},
               stack_);
    const bool mirrors = must_alias && !self().is_alias_of(source);
    if (mirrors) {
      const Trace trace("view", "forward", "copy", source, "channels-last memory has no such view");
      count_layout_copy(source);
      tag(self());
    }

    for (const Write& write : writes_) write.commit();
    for (const Tensor& target : written_) update_mirrors(target);
    for (size_t i = first_; mkldnn_arguments_ && i < stack_.size(); i++) {
      const bool wanted =
          asked_for_mkldnn.value_or(mkldnn_arguments_ & rule_.sets_layout[std::min<size_t>(i - first_, 2)]);
      visit_tensors(stack_[i], [&](const Tensor& t) { return close_result(t, wanted); });
    }
    if (mirrors) link_mirror(original, self());
  }

  // Written arguments go first, so that a tensor which is read as well stays one tensor.
  void open_arguments() {
    for (size_t i = first_; rule_.written && i < stack_.size(); i++) {
      if (!(rule_.written & bit(i))) continue;
      visit_tensors(stack_[i], [&](const Tensor& t) {
        written_.push_back(t);
        if (t.is_mkldnn()) pairs_.push_back({t, writes_.emplace_back(t).dense()});
        settle_readers_of(t.is_mkldnn() ? pairs_.back().dense : t);
      });
    }
    for (size_t i = first_; mkldnn_arguments_ && i < stack_.size(); i++) {
      visit_tensors(stack_[i], [&](const Tensor& t) {
        if (!t.is_mkldnn()) return dense_arguments_.emplace_back(t);
        for (const Pair& pair : pairs_) {
          if (pair.mkldnn.is_same(t)) return pair.dense;
        }
        if (!is_tagged(t)) tag(t);
        if (rule_.returns_view) adopt(t);
        return pairs_.emplace_back(Pair{t, unwrap(t)}).dense;
      });
    }
  }

  Tensor close_result(const Tensor& result, bool wanted) const {
    for (const Pair& pair : pairs_) {
      if (pair.dense.is_same(result) && (wanted || rule_.written)) return pair.mkldnn;
    }
    if (!wanted || !is_ordinary(result) || !has_mkldnn_dtype(result)) return result;
    for (const Tensor& argument : dense_arguments_) {
      if (argument.has_storage() && argument.is_alias_of(result)) return result;
    }
    bool same_kind = false, scalar_operand = false;
    for (const Pair& pair : pairs_) {
      if (pair.dense.is_alias_of(result) && !is_stock_owned(pair.mkldnn)) {
        const Tensor view = wrap(result);
        if (rule_.kind != Rule::detach && result.dtype() == pair.dense.dtype()) link_view(view, pair.mkldnn);
        return view;
      }
      same_kind |= result.is_floating_point() || result.dtype() == pair.dense.dtype();
      scalar_operand |= pair.dense.dim() == 0;
    }
    return same_kind && (result.dim() > 0 || scalar_operand) ? wrap(result) : result;
  }

  const c10::OperatorHandle& op_;
  const Rule& rule_;
  Stack& stack_;
  const size_t first_;
  uint64_t mkldnn_arguments_ = 0;
  c10::SmallVector<Pair, 4> pairs_;
  c10::SmallVector<Write, 1> writes_;
  c10::SmallVector<Tensor, 4> written_, dense_arguments_;
};

// A checkpoint inside a converted model recomputes after the model has returned; see _scope.py.
void adopt_saved_tensor_hooks() {
  if (at::SavedTensorDefaultHooks::get_tls_state().stack.size() <= thread_state.outer_saved_tensor_hooks) return;
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("_mkldnn_ext::adopt_saved_tensor_hooks", "");
  op.typed<void()>().call();
}

void fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(kKey);
  if (thread_state.in_model) adopt_saved_tensor_hooks();
  Crossing(op, *stack).run(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey));
}

Tensor to_mkldnn(const Tensor& self, std::optional<at::ScalarType> requested) {
  if (!self.is_cpu() || self.layout() != at::kStrided) return at::native::dense_to_mkldnn(self, requested);  // raises
  const Unrouted unrouted;
  const Trace trace("to_mkldnn", "forward", "copy", self);
  const Tensor copy = pooled(self.sizes(), requested.value_or(self.scalar_type()));
  TORCH_CHECK(
      has_mkldnn_dtype(self) && has_mkldnn_dtype(copy) && (self.is_floating_point() || copy.dtype() == self.dtype()),
      "to_mkldnn: the dtype must be float32, bfloat16 or float16, or else stay uint8 or int8; got ", self.scalar_type(),
      " to ", copy.scalar_type());
  count_layout_copy(copy);
  return wrap(copy.copy_(self));
}

// torch.empty(layout=torch._mkldnn), and through it torch.zeros, has no tagged argument to bring it to the fallback.
Tensor empty(c10::DispatchKeySet keys, c10::SymIntArrayRef sizes, std::optional<at::ScalarType> dtype,
             std::optional<at::Layout> layout, std::optional<at::Device> device, std::optional<bool> pinned,
             std::optional<at::MemoryFormat> format) {
  Tensor result = at::_ops::empty_memory_format::redispatch(keys & c10::after_ADInplaceOrView_keyset, sizes, dtype,
                                                            layout, device, pinned, format);
  if (layout == at::kMkldnn && !result.key_set().has(c10::DispatchKey::Python)) tag(result);
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(_, DeferredInit, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }

// torch has no kernel of its own for these operators on these keys, so nothing is overridden.
TORCH_LIBRARY_IMPL(aten, BackendSelect, m) { m.impl("to_mkldnn", TORCH_FN(to_mkldnn)); }
TORCH_LIBRARY_IMPL(aten, ADInplaceOrView, m) { m.impl("empty.memory_format", TORCH_FN(empty)); }

}  // namespace mkldnn_ext
