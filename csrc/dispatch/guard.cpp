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

constexpr size_t kTinyBytes = 4096;

// An elementwise kernel is vectorised only if its operands agree on the order.
Tensor in_order_of(const Tensor& model, const Tensor& operand) {
  if (operand.sizes() != model.sizes() || is_expanded(operand) || operand.dim() < 2) return operand;
  const Strides order = preserved_strides(model);
  return same_order(model.sizes(), order, preserved_strides(operand)) ? operand : reordered(operand, order);
}

// A channel shuffle splits the channels in two dimensions, swaps those, and copies that `view` to `strides` in order to
// join them again. Swapping them within each pixel too keeps the joined channels last.
Expression shuffled(const Tensor& view, at::IntArrayRef strides) {
  const Expression memory = expression_of(view);
  const Tensor values = materialized(memory);
  if (view.dim() < 4 || view.stride(1) >= view.stride(2) || strides[1] <= strides[2] || values.stride(1) != 1 ||
      values.stride(2) != values.size(1)) {
    return memory;
  }
  const Trace trace("shuffle", "apply", "fused", values);
  at::DimVector sizes(values.sizes());
  sizes[1] *= sizes[2];
  sizes.erase(sizes.begin() + 2);
  Strides order = channels_last_strides(sizes);
  order.insert(order.begin() + 1, values.size(2));
  Tensor result = pooled(values.sizes(), order, values.scalar_type());
  copy_values(values, result);
  return buffer(std::move(result));
}

// One call. Each way of running it returns false, with the stack unchanged, if it does not apply.
class OnBuffers {
 public:
  OnBuffers(const c10::OperatorHandle& op, const Rule& rule, c10::DispatchKeySet keys, Stack& stack)
      : op_(op), rule_(rule), keys_(keys), stack_(stack), arguments_(last(stack, op.schema().arguments().size())) {
    visit_all(arguments_, [&](const Tensor& t) { tensors_.push_back(t); });
  }

  bool run() {
    const auto usable = [](const Tensor& t) { return is_ordinary(t) && t.numel() > 0 && !is_staged(t); };
    if (!std::ranges::all_of(tensors_, usable) || std::ranges::none_of(tensors_, is_lazy)) return false;
    if (rule_.capture && try_capture(op_, rule_, tensors_, stack_)) return true;
    // Reordering these once takes less time than our handling adds to an operator or two.
    if (std::ranges::all_of(tensors_, [](const Tensor& t) { return storage_of(t).nbytes() <= kTinyBytes; }))
      return false;
    switch (rule_.reading) {
      case Rule::passes:
      case Rule::captured:
        return false;
      case Rule::pointwise:
        return rule_.written ? pointwise_in_place() : pointwise();
      case Rule::copies:
        return copy();
      case Rule::image:
        return image();
      default:
        return contiguous_results();
    }
  }

 private:
  static bool is_staged(const Tensor& t) { return is_guarded(t) && forced_source(t).defined(); }
  static Tensor memory(const Tensor& t) { return is_guarded(t) ? values_of(t) : t; }

  // `strides` gives stock's for a result.
  template <class F>
  bool finish(const F& strides) {
    op_.redispatchBoxed(keys_, &stack_);
    for (c10::IValue& value : last(stack_, op_.schema().returns().size())) {
      if (!value.isTensor() || !value.toTensor().defined()) continue;
      Tensor result = std::move(value).toTensor();
      const Strides wanted = strides(result);
      value = presented(std::move(result), wanted);
    }
    return true;
  }

  bool answer(Tensor result) {
    torch::jit::drop(stack_, arguments_.size());
    stack_.emplace_back(std::move(result));
    return true;
  }

  bool finish_contiguous() {
    return finish([](const Tensor& result) { return contiguous_strides(result.sizes()); });
  }

  bool pointwise() {
    const auto strides = result_strides(rule_, tensors_);
    if (!strides) return false;
    Tensor lead;
    for (const Tensor& t : tensors_) {
      if (!is_lazy(t) || (lead.defined() && lead.numel() >= t.numel())) continue;
      if (Tensor values = values_of(t); !is_expanded(values)) lead = std::move(values);
    }
    visit_all(arguments_, [&](const Tensor& t) { return lead.defined() ? in_order_of(lead, memory(t)) : memory(t); });
    return finish([&](const Tensor&) { return *strides; });
  }

  bool pointwise_in_place() {
    const Tensor& self = tensors_[0];
    const Values others = arguments_.subspan(1);
    // torch has to see an overlap, to refuse it.
    if (any_tensor(others, [&](const Tensor& t) { return same_storage(t, self); })) return false;
    Stack operands(arguments_.begin(), arguments_.end());
    visit_all(Values(operands).subspan(1), memory);
    const auto write = [&](const Tensor& target) {
      if (rule_.name.name == "aten::copy_" && operands[1].toTensor().sizes() == target.sizes())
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
    torch::jit::drop(stack_, others.size());
    return true;
  }

  bool copy() {
    const Tensor& self = tensors_[0];
    bool same_dtype = true;
    if (arguments_.size() > 2) {  // _to_copy: dtype, layout, device, pin_memory, non_blocking
      if (arguments_[2].toOptional<at::Layout>().value_or(at::kStrided) != at::kStrided ||
          !arguments_[3].toOptional<at::Device>().value_or(at::kCPU).is_cpu() ||
          arguments_[4].toOptional<bool>().value_or(false)) {
        return false;
      }
      same_dtype = arguments_[1].toOptional<at::ScalarType>().value_or(self.scalar_type()) == self.scalar_type();
    }
    const auto format = arguments_.back().toOptional<at::MemoryFormat>().value_or(at::MemoryFormat::Preserve);
    if ((format == at::MemoryFormat::ChannelsLast && self.dim() != 4) ||
        (format == at::MemoryFormat::ChannelsLast3d && self.dim() != 5)) {
      return false;
    }
    const Strides strides =
        format == at::MemoryFormat::Preserve ? preserved_strides(self) : strides_in(self.sizes(), format);
    // A copy of a whole storage shares its expression until either is written.
    if (same_dtype && fills_storage(self)) {
      captured_calls++;
      return answer(lazy(is_whole(self) ? expression_of(self) : shuffled(self, strides), strides));
    }
    arguments_[0] = values_of(self);
    arguments_.back() = at::MemoryFormat::Preserve;
    return finish([&](const Tensor&) { return strides; });
  }

  bool contiguous_results() {
    const auto scattered = [](const Tensor& t) { return is_lazy(t) && !values_of(t).is_contiguous(); };
    if (rule_.reading == Rule::rows && std::ranges::any_of(tensors_, scattered)) return false;
    visit_all(arguments_, memory);
    const std::string& name = rule_.name.name;
    const bool has_dims = arguments_.size() == 4 && arguments_[1].isIntList() && !arguments_[1].toListRef().empty();
    if ((name == "aten::sum" || name == "aten::mean") && has_dims && tensors_[0].dim() > 2)
      return reduce_in_memory_order();
    return finish_contiguous();
  }

  // A reduction is vectorised only if its result is ordered like its input.
  bool reduce_in_memory_order() {
    const Tensor values = arguments_[0].toTensor();
    const auto reduced = at::dim_list_to_bitset(arguments_[1].toDimVector(), values.dim());
    const bool keeps = arguments_[2].toBool();
    const at::DimVector order = memory_order(values.strides());
    at::DimVector sizes, strides, dims;
    for (const int64_t d : order) {
      if (reduced[d]) dims.push_back(sizes.size());
      sizes.push_back(values.size(d)), strides.push_back(values.stride(d));
    }
    arguments_[0] = restrided(values, sizes, strides, values.storage_offset()), arguments_[1] = at::IntArrayRef(dims),
    arguments_[2] = true;
    op_.redispatchBoxed(keys_, &stack_);
    const Tensor result = std::move(stack_.back()).toTensor();
    sizes.clear(), strides.clear();
    for (int64_t d = 0; d < values.dim(); d++) {
      const int64_t place = std::ranges::find(order, d) - order.begin();
      if (keeps || !reduced[d]) sizes.push_back(result.size(place)), strides.push_back(result.stride(place));
    }
    stack_.back() = presented(restrided(result, sizes, strides, 0), contiguous_strides(sizes));
    return true;
  }

  bool image() {
    const int64_t rank = rule_.rank ? rule_.rank + 2 : tensors_[0].dim();
    bool row_major = true, channels_last = true;
    for (const Tensor& t : tensors_) {
      if (t.dim() != rank || rank < 3 || (is_lazy(t) && !lies_channels_last(t, /*sliced=*/true) && !is_spread(t)))
        return false;
      row_major &= is_row_major(t);
      channels_last &= t.suggest_memory_format() != at::MemoryFormat::Contiguous;
    }
    // The gradient of an input is ordered like that input.
    if (rule_.shape_only >= 0) row_major = is_row_major(arguments_[rule_.shape_only].toTensor());
    if (!row_major && !channels_last) return false;
    // torch's channels-last kernels have the channels in their lanes. With so few, its contiguous ones are faster.
    constexpr int64_t kFewestChannels = 5;
    if (row_major && rule_.rank && tensors_[0].size(1) < kFewestChannels) return false;
    for (int i = 0; i < std::ssize(arguments_); i++) {
      visit_tensors(arguments_[i], [&](const Tensor& t) {
        const Strides strides = channels_last_strides(t.sizes());
        if (i == rule_.shape_only) return restrided(t, t.sizes(), strides, 0);
        const Tensor values = as_channels_last(memory(t));
        return restrided(values, t.sizes(), strides, values.storage_offset());
      });
    }
    return row_major ? finish_contiguous() : finish([](const Tensor& result) { return Strides(result.strides()); });
  }

  // The gradient of a mean, for one.
  static bool is_spread(const Tensor& t) { return is_expanded(values_of(t)); }

  const c10::OperatorHandle& op_;
  const Rule& rule_;
  const c10::DispatchKeySet keys_;
  Stack& stack_;
  const Values arguments_;
  c10::SmallVector<Tensor, 4> tensors_;
};

void run_guarded(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const Rule& rule = rule_for(op);
  if (rule.reading != Rule::materializes) {
    const OwnCode own;
    if ((rule.capture || rule.reading != Rule::passes) && OnBuffers(op, rule, keys, *stack).run()) return;
    if (rule.reading == Rule::passes) return op.redispatchBoxed(keys, stack);
  }

  const Values arguments = last(*stack, op.schema().arguments().size());
  materialize_all(arguments);
  c10::SmallVector<Tensor, 2> staged;
  visit_all(arguments, [&](const Tensor& t) {
    if (is_guarded(t)) staged.push_back(t);
  });
  op.redispatchBoxed(keys, stack);
  for (const Tensor& t : staged) {
    if (GuardedStorage* storage = guarded_storage(t)) storage->used(rule.name.name.starts_with("aten::"));
  }
}

// torch's kernels make a view with a plain TensorImpl. Autograd has not seen it yet, so it can still be replaced. An
// operator that returns several views takes each through the dispatcher.
void guard(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  run_guarded(op, keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kGuardKey), stack);
  for (c10::IValue& result : last(*stack, op.schema().returns().size())) {
    if (result.isTensor() && is_guarded(result.toTensor())) result = guarded(std::move(result).toTensor());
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

// To the dispatcher this key is a backend, so a kernel for all backends would take precedence over the fallback.
TORCH_LIBRARY_IMPL(aten, FPGA, m) {
  using Key = c10::DispatchKey;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op) continue;
    if (op->hasKernelForDispatchKey(Key::CompositeExplicitAutograd) ||
        op->hasKernelForDispatchKey(Key::CompositeExplicitAutogradNonFunctional) ||
        (op->hasKernelForDispatchKey(Key::CompositeImplicitAutograd) && op->hasKernelForDispatchKey(Key::CPU))) {
      m.impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&guard>());
    }
  }
}

}  // namespace mkldnn_ext
