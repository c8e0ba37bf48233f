#include "dispatch/guard.h"

#include <ATen/WrapDimUtilsMulti.h>
#include <torch/library.h>

#include "diagnostics/report.h"
#include "dispatch/operator_table.h"
#include "lazy/guarded_tensor.h"
#include "lazy/scope.h"
#include "lazy/storage.h"
#include "mkldnn/forced_view.h"

namespace mkldnn_ext {
namespace {

// Materializing tensors of up to this size takes less time than our handling adds to an operator or two.
constexpr size_t kTinyBytes = 4096;

// torch's channels-last kernels have the channels in their lanes. With fewer, its contiguous kernels are faster.
constexpr int64_t kFewestChannelsInLanes = 5;

// Returns `operand` in the memory order of `model`. torch vectorises an elementwise kernel only if its operands agree.
Tensor in_order_of(const Tensor& model, const Tensor& operand) {
  if (operand.sizes() != model.sizes() || is_expanded(operand) || operand.dim() < 2) return operand;
  const Strides order = preserved_strides(model);
  return same_order(model.sizes(), order, preserved_strides(operand)) ? operand : reordered(operand, order);
}

// Returns the values for a copy of `view` that is to have `strides`.
//
// A channel shuffle splits the channels into two dimensions, transposes those, and makes such a copy in order to join
// them again. In that case the two are transposed within each pixel as well, so that the joined channels stay last.
Expression values_for_copy(const Tensor& view, at::IntArrayRef strides) {
  const Expression expression = expression_of(view);
  const Tensor values = materialized(expression);
  const bool is_shuffle = view.dim() >= 4 && view.stride(1) < view.stride(2) && strides[1] > strides[2];
  if (!is_shuffle) return expression;
  const bool are_channels_last = values.stride(1) == 1 && values.stride(2) == values.size(1);
  if (!are_channels_last) return expression;

  const Trace trace("shuffle", "apply", "fused", values);
  at::DimVector joined_sizes(values.sizes());
  joined_sizes[1] *= joined_sizes[2];
  joined_sizes.erase(joined_sizes.begin() + 2);
  Strides split_strides = channels_last_strides(joined_sizes);
  split_strides.insert(split_strides.begin() + 1, values.size(2));
  Tensor result = pooled(values.sizes(), split_strides, values.scalar_type());
  copy_values(values, result);
  return buffer(std::move(result));
}

// One call whose lazy operands are to stay lazy. Either its capture answers it, or torch's kernel runs on the buffers
// behind the operands. Each method that returns a bool returns false, with the stack unchanged, if it does not apply.
class CallOnBuffers {
 public:
  CallOnBuffers(const c10::OperatorHandle& op, const Rule& rule, c10::DispatchKeySet keys, Stack& stack)
      : op_(op), rule_(rule), keys_(keys), stack_(stack), arguments_(last(stack, op.schema().arguments().size())) {
    visit_all(arguments_, [&](const Tensor& t) { tensors_.push_back(t); });
  }

  bool try_run() {
    const auto is_usable = [](const Tensor& t) { return is_ordinary(t) && t.numel() > 0 && !is_forced_view(t); };
    if (!std::ranges::all_of(tensors_, is_usable) || std::ranges::none_of(tensors_, is_lazy)) return false;
    if (rule_.capture && try_capture(op_, rule_, tensors_, stack_)) return true;
    const auto is_tiny = [](const Tensor& t) { return storage_of(t).nbytes() <= kTinyBytes; };
    if (std::ranges::all_of(tensors_, is_tiny)) return false;
    switch (rule_.reading) {
      case Reading::pointwise:
        return rule_.written ? try_pointwise_in_place() : try_pointwise();
      case Reading::copy:
        return try_copy();
      case Reading::image:
        return try_image();
      case Reading::any_order:
      case Reading::rows:
        return try_with_contiguous_results();
      default:
        return false;
    }
  }

 private:
  static bool is_forced_view(const Tensor& t) { return is_guarded(t) && forced_source(t).defined(); }

  // Returns plain memory with the tensor's values, in whatever order they lie.
  static Tensor buffer_of(const Tensor& t) { return is_guarded(t) ? values_of(t) : t; }

  // Runs torch's kernel on the arguments as they now are. Each result is presented with stock_strides(result).
  template <class F>
  void run_kernel(const F& stock_strides) {
    op_.redispatchBoxed(keys_, &stack_);
    for (c10::IValue& value : last(stack_, op_.schema().returns().size())) {
      if (!value.isTensor() || !value.toTensor().defined()) continue;
      Tensor result = std::move(value).toTensor();
      const Strides strides = stock_strides(result);
      value = presented(std::move(result), strides);
    }
  }

  void run_kernel_with_contiguous_results() {
    run_kernel([](const Tensor& result) { return contiguous_strides(result.sizes()); });
  }

  bool try_pointwise() {
    const auto strides = result_strides(rule_, tensors_);
    if (!strides) return false;
    // The largest lazy operand sets the order in which the kernel runs.
    Tensor largest;
    for (const Tensor& t : tensors_) {
      if (!is_lazy(t) || (largest.defined() && largest.numel() >= t.numel())) continue;
      Tensor values = values_of(t);
      if (!is_expanded(values)) largest = std::move(values);
    }
    visit_all(arguments_,
              [&](const Tensor& t) { return largest.defined() ? in_order_of(largest, buffer_of(t)) : buffer_of(t); });
    run_kernel([&](const Tensor&) { return *strides; });
    return true;
  }

  bool try_pointwise_in_place() {
    const Tensor& self = tensors_[0];
    const Values others = arguments_.subspan(1);
    // torch refuses some overlaps between operands, and would not see them in the buffers.
    if (any_tensor(others, [&](const Tensor& t) { return same_storage(t, self); })) return false;
    Stack operands(arguments_.begin(), arguments_.end());
    visit_all(Values(operands).subspan(1), buffer_of);
    const auto write = [&](const Tensor& target) {
      if (rule_.assigns && operands[1].toTensor().sizes() == target.sizes())
        return copy_values(operands[1].toTensor(), target);
      visit_all(Values(operands).subspan(1), [&](const Tensor& t) { return in_order_of(target, t); });
      operands[0] = target;
      op_.redispatchBoxed(keys_, &operands);
    };
    if (!is_lazy(self)) {
      materialize(self);
      write(self);
    } else if (!write_in_place(self, write)) {
      return false;
    }
    torch::jit::drop(stack_, others.size());  // which leaves `self` as the result
    return true;
  }

  // The arguments are (self, memory_format) for a clone. A conversion has (dtype, layout, device, pin_memory,
  // non_blocking) between those two.
  bool try_copy() {
    const Tensor& self = tensors_[0];
    const bool is_conversion = arguments_.size() > 2;
    if (is_conversion && !asks_for_plain_memory(Arguments(&arguments_[2], 3))) return false;
    const auto format = arguments_.back().toOptional<at::MemoryFormat>().value_or(at::MemoryFormat::Preserve);
    if (format == at::MemoryFormat::ChannelsLast && self.dim() != 4) return false;
    if (format == at::MemoryFormat::ChannelsLast3d && self.dim() != 5) return false;
    const Strides strides =
        format == at::MemoryFormat::Preserve ? preserved_strides(self) : strides_in(self.sizes(), format);
    const bool keeps_dtype =
        !is_conversion || arguments_[1].isNone() || arguments_[1].toScalarType() == self.scalar_type();
    if (keeps_dtype && fills_storage(self)) {
      // A copy of a whole storage shares its expression until either is written.
      captured_calls++;
      Tensor copy = lazy(is_whole(self) ? expression_of(self) : values_for_copy(self, strides), strides);
      torch::jit::drop(stack_, arguments_.size());
      stack_.emplace_back(std::move(copy));
      return true;
    }
    arguments_[0] = values_of(self);
    arguments_.back() = at::MemoryFormat::Preserve;
    run_kernel([&](const Tensor&) { return strides; });
    return true;
  }

  bool try_with_contiguous_results() {
    const auto is_reordered = [](const Tensor& t) { return is_lazy(t) && !values_of(t).is_contiguous(); };
    if (rule_.reading == Reading::rows && std::ranges::any_of(tensors_, is_reordered)) return false;
    visit_all(arguments_, buffer_of);
    const bool has_dims = arguments_.size() == 4 && arguments_[1].isIntList() && !arguments_[1].toListRef().empty();
    if (rule_.reduction != PlainReduction::none && has_dims && tensors_[0].dim() > 2) {
      reduce_in_memory_order();
    } else {
      run_kernel_with_contiguous_results();
    }
    return true;
  }

  // torch vectorises a reduction only if its result is ordered like its input. So the input's dimensions are permuted
  // into the order of memory, and the result's are permuted back. The arguments are (self, dim, keepdim, dtype).
  void reduce_in_memory_order() {
    const Tensor values = arguments_[0].toTensor();
    const auto is_reduced = at::dim_list_to_bitset(arguments_[1].toDimVector(), values.dim());
    const bool keeps_dims = arguments_[2].toBool();
    const at::DimVector order = memory_order(values.strides());
    at::DimVector permuted_sizes, permuted_strides, permuted_dims;
    for (const int64_t d : order) {
      if (is_reduced[d]) permuted_dims.push_back(permuted_sizes.size());
      permuted_sizes.push_back(values.size(d));
      permuted_strides.push_back(values.stride(d));
    }
    arguments_[0] = restrided(values, permuted_sizes, permuted_strides, values.storage_offset());
    arguments_[1] = at::IntArrayRef(permuted_dims);
    arguments_[2] = true;
    op_.redispatchBoxed(keys_, &stack_);

    const Tensor permuted_result = std::move(stack_.back()).toTensor();
    at::DimVector sizes, strides;
    for (int64_t d = 0; d < values.dim(); d++) {
      if (is_reduced[d] && !keeps_dims) continue;
      const int64_t permuted_dim = std::ranges::find(order, d) - order.begin();
      sizes.push_back(permuted_result.size(permuted_dim));
      strides.push_back(permuted_result.stride(permuted_dim));
    }
    stack_.back() = presented(restrided(permuted_result, sizes, strides, 0), contiguous_strides(sizes));
  }

  // Runs torch's channels-last kernel. Stock's strides for the results are known if the user sees all operands as
  // contiguous, or all as channels-last.
  bool try_image() {
    const int64_t dims = rule_.rank ? rule_.rank + 2 : tensors_[0].dim();
    if (dims < 3) return false;
    bool seems_row_major = true, seems_channels_last = true;
    for (const Tensor& t : tensors_) {
      if (t.dim() != dims) return false;
      // An expanded buffer, such as the gradient of a mean, has no order and suits any.
      if (is_lazy(t) && !lies_channels_last(t, /*sliced=*/true) && !is_expanded(values_of(t))) return false;
      seems_row_major &= is_row_major(t);
      seems_channels_last &= t.suggest_memory_format() != at::MemoryFormat::Contiguous;
    }
    // The gradient of an input is ordered like that input.
    if (rule_.shape_only_argument >= 0)
      seems_row_major = is_row_major(arguments_[rule_.shape_only_argument].toTensor());
    if (!seems_row_major && !seems_channels_last) return false;
    if (seems_row_major && rule_.rank && tensors_[0].size(1) < kFewestChannelsInLanes) return false;
    for (int i = 0; i < std::ssize(arguments_); i++) {
      visit_tensors(arguments_[i], [&](const Tensor& t) {
        const Strides strides = channels_last_strides(t.sizes());
        if (i == rule_.shape_only_argument) return restrided(t, t.sizes(), strides, 0);
        const Tensor values = as_channels_last(buffer_of(t));
        return restrided(values, t.sizes(), strides, values.storage_offset());
      });
    }
    if (seems_row_major) {
      run_kernel_with_contiguous_results();
    } else {
      run_kernel([](const Tensor& result) { return Strides(result.strides()); });
    }
    return true;
  }

  const c10::OperatorHandle& op_;
  const Rule& rule_;
  const c10::DispatchKeySet keys_;
  Stack& stack_;
  const Values arguments_;
  c10::SmallVector<Tensor, 4> tensors_;  // the tensors among the arguments, as the caller gave them
};

void run_guarded(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const Rule& rule = rule_for(op);
  if (rule.reading != Reading::materialized) {
    const MetadataOnlyScope takes_no_pointer;
    const bool passes_through = rule.reading == Reading::pass_through;
    if ((rule.capture || !passes_through) && CallOnBuffers(op, rule, keys, *stack).try_run()) return;
    if (passes_through) return op.redispatchBoxed(keys, stack);
  }

  const Values arguments = last(*stack, op.schema().arguments().size());
  materialize_all(arguments);
  // Only forced views are still guarded once they are materialized.
  c10::SmallVector<Tensor, 2> forced_views;
  visit_all(arguments, [&](const Tensor& t) {
    if (is_guarded(t)) forced_views.push_back(t);
  });
  op.redispatchBoxed(keys, stack);
  for (const Tensor& t : forced_views) {
    if (GuardedStorage* storage = guarded_storage(t)) storage->after_operator(/*may_keep_pointer=*/!rule.is_aten);
  }
}

// torch's kernels give a view a plain TensorImpl, which would not guard the storage. Autograd has not seen the view
// yet, so it can still be replaced. An operator that returns a list of views makes each of them through the dispatcher.
void guard(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  run_guarded(op, keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kGuardKey), stack);
  for (c10::IValue& result : last(*stack, op.schema().returns().size())) {
    if (result.isTensor() && is_guarded(result.toTensor())) result = with_guarded_impl(std::move(result).toTensor());
  }
}

}  // namespace

void materialize_all(Values arguments) {
  for (c10::IValue& value : arguments) {
    visit_tensors(value, materialize);
    if (!value.isStorage()) continue;
    if (auto* storage = guarded_storage(value.toStorage())) storage->materialize();
  }
}

TORCH_LIBRARY_IMPL(_, FPGA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&guard>()); }

// To the dispatcher this key is a backend, so an operator's kernel for all backends would take precedence over the
// fallback. Each such operator of ATen's gets the guard as its own kernel.
TORCH_LIBRARY_IMPL(aten, FPGA, m) {
  using Key = c10::DispatchKey;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op) continue;
    const auto has = [&](Key key) { return op->hasKernelForDispatchKey(key); };
    const bool has_explicit_kernel =
        has(Key::CompositeExplicitAutograd) || has(Key::CompositeExplicitAutogradNonFunctional);
    const bool would_skip_cpu_kernel = has(Key::CompositeImplicitAutograd) && has(Key::CPU);
    if (has_explicit_kernel || would_skip_cpu_kernel)
      m.impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&guard>());
  }
}

}  // namespace mkldnn_ext
