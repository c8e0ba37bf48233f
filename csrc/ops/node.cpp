#include "ops/node.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include "runtime/report.h"
#include "runtime/routes.h"

namespace mkldnn_ext {

namespace autograd = torch::autograd;

bool needs_history(at::ArrayRef<Tensor> inputs) {
  return at::GradMode::is_enabled() &&
         std::ranges::any_of(inputs, [](const Tensor& t) { return t.defined() && t.requires_grad(); });
}

bool may_overwrite(const Tensor& tensor) {
  return !tensor.is_view() && !(needs_history(tensor) && tensor.is_leaf()) &&
         (!tensor.is_inference() || c10::InferenceMode::is_enabled());
}

KernelNode::KernelNode(const char* operator_name, at::ArrayRef<Tensor> inputs) : operator_name_(operator_name) {
  set_next_edges(autograd::collect_next_edges(inputs));
  for (const Tensor& input : inputs) was_contiguous_.push_back(input.defined() && input.is_contiguous());
}

void KernelNode::save(const Tensor& tensor) {
  if (!tensor.defined()) return save(Operand{});
  const Operand operand = operand_of(tensor);
  if (operand.affine && operand.affine->input_is_saved) return save(operand);
  settle(tensor);
  // A tensor whose history is this very node must not own it in turn.
  save(Operand{tensor.grad_fn().get() == this ? tensor.tensor_data() : tensor});
}

void KernelNode::save(const Operand& operand) {
  saved_.push_back({autograd::SavedVariable(operand.data, false), {Tensor(), operand.affine, operand.act}});
}

void KernelNode::attach(const Tensor& output) {
  autograd::impl::rebase_history(output, {getptr(), add_input_metadata(output)});
}

std::string KernelNode::name() const { return c10::str("mkldnn_ext::", operator_name_, "_backward"); }

void KernelNode::release_variables() {
  const std::lock_guard lock(mutex_);
  for (Saved& saved : saved_) {
    saved.data.reset_data();
    saved.recipe = {};
  }
}

Terms KernelNode::terms(size_t, int64_t size, const Tensor& grad, const Operands&) const {
  return {root_mean_square(grad), 1.0 * grad.numel() / size};
}

bool KernelNode::passes_unseen(size_t index, const Operand& operand) const {
  auto* next = dynamic_cast<KernelNode*>(next_edge(index).function.get());
  if (!next || !next->is_activation() || !post_hooks().empty() || !next->pre_hooks().empty() ||
      !next->post_hooks().empty() || !next->tensor_pre_hooks().empty() || !next->retains_grad_hooks().empty()) {
    return false;
  }
  const auto* plan = autograd::get_current_graph_task_exec_info();
  if (!plan || (plan->contains(next) && plan->at(next).captures_)) return false;
  const std::lock_guard lock(next->mutex_);
  return next->saved_[0].recipe.affine == operand.affine;
}

Tensor KernelNode::reuse_or_allocate(const Tensor& grad) {
  const bool alone = grad.use_count() == 1 && grad.storage().use_count() == 1 && !grad.requires_grad();
  if (alone && is_pooled(grad) && is_channels_last(grad)) return grad;
  return pooled_channels_last(grad.sizes(), grad.scalar_type());
}

Tensor KernelNode::as_input(size_t index, const Tensor& values) const {
  Tensor input = values.tensor_data();
  if (next_edge(index).is_valid()) autograd::impl::set_gradient_edge(input, next_edge(index));
  return input;
}

variable_list KernelNode::differentiate(const Tensor& grad, const Operands& inputs,
                                        const std::function<Tensor(const variable_list&)>& forward) const {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode record(true);
  const auto dtype = grad.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  variable_list values(inputs.size()), targets;
  for (size_t i = 0; i < inputs.size(); i++) {
    if (!inputs[i].data.defined()) continue;
    // The alias stops differentiation here, short of the input's hooks and of its other paths to this node.
    values[i] =
        as_input(i, inputs[i].values(inputs[i].affine ? dtype : inputs[i].data.scalar_type())).to(dtype).alias();
    if (wanted(i)) targets.push_back(values[i]);
  }
  variable_list result(num_outputs());
  if (targets.empty()) return result;
  const variable_list found = autograd::grad({forward(values)}, targets, {grad.to(dtype)}, create_graph, create_graph);
  for (size_t i = 0, next = 0; i < inputs.size(); i++) {
    if (values[i].defined() && wanted(i)) result[i] = found[next++];
  }
  return result;
}

variable_list KernelNode::apply(variable_list&& grads) {
  if (!grads[0].defined()) return variable_list(num_outputs());
  Operands saved;
  {
    const std::lock_guard lock(mutex_);
    for (const Saved& entry : saved_) saved.push_back({entry.data.unpack(), entry.recipe.affine, entry.recipe.act});
  }
  const Unrouted unrouted;
  for (const Operand& operand : saved) {
    if (operand.data.defined()) settle(operand.data);  // a checkpoint's recomputation may have deferred it
  }
  Tensor grad = densified(std::exchange(grads[0], {}));
  settle(grad);
  if (at::GradMode::is_enabled() || !is_ordinary(grad)) {
    const Trace trace(operator_name_, "backward", "dense fallback", {grad}, "the backward pass is itself transformed");
    return dense_gradients(grad, saved);
  }

  const Tensor kept = verifying(operator_name_) && !verifies_itself() ? grad : Tensor();
  variable_list result = gradients(std::move(grad), saved);
  if (kept.defined()) {
    const variable_list expected = dense_gradients(kept.to(at::kDouble), saved);
    for (size_t i = 0; i < result.size(); i++) {
      if (!wanted(i)) continue;
      verify(operator_name_, c10::str("gradient ", i), {kept}, result[i], expected[i],
             terms(i, expected[i].numel(), kept, saved));
    }
  }
  for (size_t i = 0; i < result.size(); i++) {
    if (!result[i].defined() || !was_contiguous_[i] || result[i].is_contiguous()) continue;
    const Trace trace("contiguous", "backward", "copy", result[i], "the gradient is that of a contiguous tensor");
    result[i] = as_contiguous(result[i]);
  }
  return result;
}

}  // namespace mkldnn_ext
