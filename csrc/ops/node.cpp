#include "ops/node.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/variable.h>

namespace mkldnn_ext {

namespace autograd = torch::autograd;

bool is_reordered_image(const Tensor& t) {
  return t.dim() >= 3 && t.dim() <= 5 && is_f32_or_bf16(t) && t.size(1) > 1 && t.numel() > t.size(0) * t.size(1) &&
         lies_channels_last(t, /*sliced=*/true);
}

bool needs_history(at::ArrayRef<Tensor> inputs) {
  return at::GradMode::is_enabled() &&
         std::ranges::any_of(inputs, [](const Tensor& t) { return t.defined() && t.requires_grad(); });
}

Tensor snapshot(const Tensor& tensor) { return lazy(expression_of(tensor), preserved_strides(tensor)); }

MultiOutputNode::MultiOutputNode(const char* operator_name, at::ArrayRef<Tensor> inputs)
    : operator_name_(operator_name) {
  set_next_edges(autograd::collect_next_edges(inputs));
}

void MultiOutputNode::save(const Tensor& tensor) {
  const bool is_output = tensor.defined() && !tensor.is_view() && autograd::impl::grad_fn_unsafe(tensor) == this;
  const MetadataOnlyScope in_pack_hook(false);  // a saved-tensor hook is the user's code
  saved_.emplace_back(tensor, is_output);
  saved_shapes_.push_back(tensor.defined() ? Shape{at::DimVector(tensor.sizes()), tensor.scalar_type()} : Shape{});
}

void MultiOutputNode::attach(const Tensor& output) {
  autograd::impl::rebase_history(output, {getptr(), add_input_metadata(output)});
}

std::string MultiOutputNode::name() const { return c10::str("mkldnn_ext::", operator_name_, "_backward"); }

void MultiOutputNode::release_variables() {
  const std::lock_guard lock(mutex_);
  for (autograd::SavedVariable& saved : saved_) saved.reset_data();
}

Terms MultiOutputNode::terms(size_t, int64_t size, const Tensor& grad, const variable_list&) const {
  return {root_mean_square(grad), 1.0 * grad.numel() / size};
}

Expression MultiOutputNode::consume(Tensor& grad) {
  Expression values = expression_of(grad);
  grad.reset();
  return readable(std::move(values));
}

Tensor MultiOutputNode::as_input(size_t index, const Tensor& values) const {
  Tensor input = values.tensor_data();
  if (next_edge(index).is_valid()) autograd::impl::set_gradient_edge(input, next_edge(index));
  return input;
}

variable_list MultiOutputNode::differentiate_all(
    const variable_list& grads, const variable_list& inputs,
    const std::function<variable_list(const variable_list&)>& forward) const {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode record(true);
  const auto dtype = first_defined(grads).scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  variable_list values(inputs.size()), wanted_inputs;
  for (size_t i = 0; i < inputs.size(); i++) {
    if (!inputs[i].defined()) continue;
    // The alias stops differentiation here, short of the input's hooks and of its other paths to this node.
    values[i] = as_input(i, inputs[i]).to(dtype).alias();
    if (wanted(i)) wanted_inputs.push_back(values[i]);
  }
  variable_list result(num_outputs());
  if (wanted_inputs.empty()) return result;
  const variable_list outputs = forward(values);
  variable_list used_outputs, used_grads;
  for (size_t i = 0; i < grads.size(); i++) {
    if (!grads[i].defined()) continue;
    used_outputs.push_back(outputs[i]);
    used_grads.push_back(grads[i].to(dtype));
  }
  const variable_list computed =
      autograd::grad(used_outputs, wanted_inputs, used_grads, /*retain_graph=*/create_graph, create_graph);
  auto next_computed = computed.begin();
  for (size_t i = 0; i < inputs.size(); i++) {
    if (!values[i].defined() || !wanted(i)) continue;
    result[i] = *next_computed;
    ++next_computed;
  }
  return result;
}

variable_list MultiOutputNode::traced_gradients(variable_list grads, const variable_list& saved) {
  if (checks_itself()) return gradients_from(std::move(grads), saved);
  const Trace trace(operator_name_, "backward", "fused", first_defined(grads));
  return gradients_from(std::move(grads), saved);
}

variable_list MultiOutputNode::apply(variable_list&& grads) {
  if (!first_defined(grads).defined()) return variable_list(num_outputs());
  variable_list saved;
  {
    const std::lock_guard lock(mutex_);
    for (const autograd::SavedVariable& variable : saved_) saved.push_back(variable.unpack(getptr()));
  }
  return apply_to(std::move(grads), std::move(saved));
}

// An unpack hook, or an assignment to `.data`, may have put anything in a saved tensor's place.
void MultiOutputNode::restore_saved(variable_list& saved) const {
  for (size_t i = 0; i < saved.size(); i++) {
    if (!saved[i].defined()) continue;
    const at::IntArrayRef sizes = saved_shapes_[i].sizes;
    TORCH_CHECK(saved[i].sizes() == sizes, operator_name_, ": a tensor of size ", sizes,
                " was saved for backward, but it now has size ", saved[i].sizes());
    if (saved[i].scalar_type() != saved_shapes_[i].dtype) saved[i] = saved[i].to(saved_shapes_[i].dtype);
  }
}

// The gradients from torch's operators, which autograd can record and vmap can batch.
variable_list MultiOutputNode::transformable_gradients(const variable_list& grads, const variable_list& saved,
                                                       bool is_transformed) {
  std::optional<Trace> trace;
  if (!has_fused_derivatives() || is_transformed) {
    trace.emplace(operator_name_, "backward", "dense fallback", first_defined(grads),
                  "the backward pass is itself transformed");
  }
  variable_list result = dense_gradients_from(grads, saved);
  Tensor& grad_input = result[0];
  if (!grad_input.defined() || input_strides_.empty() || !is_ordinary(grad_input) ||
      grad_input.strides() == at::IntArrayRef(input_strides_)) {
    return result;
  }
  grad_input = input_strides_ == contiguous_strides(grad_input.sizes())
                   ? grad_input.clone(at::MemoryFormat::Contiguous)
                   : grad_input.new_empty_strided(grad_input.sizes(), input_strides_).copy_(grad_input);
  return result;
}

variable_list MultiOutputNode::verified_gradients(variable_list grads, const variable_list& saved) {
  variable_list result = traced_gradients(grads, saved);
  const Tensor first_grad = first_defined(grads);
  for (Tensor& grad : grads) {
    if (grad.defined()) grad = grad.to(at::kDouble);
  }
  const variable_list expected = dense_gradients_from(grads, saved);
  for (size_t i = 0; i < result.size(); i++) {
    if (!wanted(i)) continue;
    verify(operator_name_, c10::str("gradient ", i), first_grad, result[i], expected[i],
           terms(i, expected[i].numel(), first_grad, saved));
  }
  return result;
}

variable_list MultiOutputNode::apply_to(variable_list&& grads, variable_list saved) {
  restore_saved(saved);
  const Override same_flags(flags, flags_);
  const Override same_module(running_module, module_);
  const NoRoutingGuard no_routing;
  for (Tensor& grad : grads) {
    grad = densified(grad);
    // A ZeroTensor has no memory, and some of torch's kernels would read it all the same.
    if (grad.defined() && grad._is_zerotensor()) grad = grad.clone();
  }
  const auto is_wrapper = [](const Tensor& t) { return t.defined() && !is_ordinary(t); };
  const bool is_transformed = std::ranges::any_of(grads, is_wrapper) || std::ranges::any_of(saved, is_wrapper);
  if (at::GradMode::is_enabled() || is_transformed) return transformable_gradients(grads, saved, is_transformed);
  if (verifying(operator_name_) && !checks_itself()) return verified_gradients(std::move(grads), saved);
  return traced_gradients(std::move(grads), saved);
}

}  // namespace mkldnn_ext
