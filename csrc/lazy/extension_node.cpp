#include "lazy/extension_node.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <Python.h>
#include <torch/csrc/dynamo/compiled_autograd.h>
#include <torch/library.h>

#include "lazy/strides.h"

namespace mkldnn_ext {
namespace {

namespace compiled = torch::dynamo::autograd;

using OptionalTensors = c10::List<std::optional<Tensor>>;

// A handle is a tensor of one element, whose storage owns this struct. The reference to the node is weak, since the
// node keeps its handle.
struct NodeHandle {
  c10::weak_intrusive_ptr<torch::autograd::Node> node;
  int64_t element = 0;

  static void destroy(void* self) { delete static_cast<NodeHandle*>(self); }
};

Tensor handle_for(const c10::intrusive_ptr<torch::autograd::Node>& node) {
  auto* handle = new NodeHandle{c10::weak_intrusive_ptr(node)};
  return at::for_blob(&handle->element, {1}).context(handle, &NodeHandle::destroy).options(at::kLong).make_tensor();
}

OptionalTensors as_optional(const variable_list& tensors) {
  OptionalTensors list;
  for (const Tensor& tensor : tensors) list.push_back(tensor.defined() ? std::optional(tensor) : std::nullopt);
  return list;
}

variable_list as_variables(const OptionalTensors& list) {
  variable_list tensors;
  for (const std::optional<Tensor> tensor : list) tensors.push_back(tensor.value_or(Tensor()));
  return tensors;
}

variable_list apply_node(const Tensor& handle, variable_list grads, variable_list saved) {
  const auto* context = handle.storage().data_ptr().cast_context<NodeHandle>(&NodeHandle::destroy);
  const auto node = context ? context->node.lock() : nullptr;
  TORCH_CHECK(node, "torch_mkldnn_ext: a graph from compiled autograd can only run within its backward pass");
  return static_cast<ExtensionNode&>(*node).apply_to(std::move(grads), std::move(saved));
}

// A compiler counts on an operator's results to be laid out as its meta kernel says, and to share no memory.
Tensor laid_out_as_promised(Tensor gradient, const Tensor& like) {
  if (!gradient.defined()) return at::zeros(like.sizes(), like.options());
  gradient = at::sum_to(std::move(gradient), like.sizes()).to(like.scalar_type());
  const bool fits = gradient.use_count() == 1 && storage_of(gradient).use_count() == 1 && gradient.is_contiguous() &&
                    gradient.storage_offset() == 0;
  return fits ? gradient : gradient.clone(at::MemoryFormat::Contiguous);
}

// The opaque operator. `templates` has the template of each wanted gradient, and the results are those gradients.
variable_list run_node(const Tensor& handle, const OptionalTensors& grads, const OptionalTensors& saved,
                       const OptionalTensors& templates) {
  variable_list gradients = apply_node(handle, as_variables(grads), as_variables(saved));
  variable_list results;
  for (size_t i = 0; i < templates.size(); i++) {
    const std::optional<Tensor> like = templates[i];
    if (like) results.push_back(laid_out_as_promised(std::move(gradients[i]), *like));
  }
  return results;
}

variable_list run_node_meta(const Tensor&, const OptionalTensors&, const OptionalTensors&,
                            const OptionalTensors& templates) {
  variable_list results;
  for (const std::optional<Tensor> like : templates) {
    if (like) results.push_back(at::empty_symint(like->sym_sizes(), like->options()));
  }
  return results;
}

// The captured graph calls this for a node with `count` gradients. `args` has the handle, the templates and the saved
// tensors. With `breaks_graph` the node runs directly, and otherwise through the opaque operator.
variable_list call_node(const variable_list& grads, c10::ArrayRef<c10::IValue> args, size_t count, bool breaks_graph) {
  variable_list results(count), saved;
  if (!first_defined(grads).defined()) return results;
  // torch calls this with the GIL, under which a node may not start the engine for its dense gradients.
  const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> no_gil(PyEval_SaveThread(), &PyEval_RestoreThread);
  for (const c10::IValue& value : args.slice(1 + count)) saved.push_back(value.toTensor());
  if (breaks_graph) return apply_node(args[0].toTensor(), grads, std::move(saved));

  variable_list templates;
  for (const c10::IValue& value : args.slice(1, count)) templates.push_back(value.toTensor());
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("_mkldnn_ext::run_node", "").typed<decltype(run_node)>();
  const variable_list found =
      op.call(args[0].toTensor(), as_optional(grads), as_optional(saved), as_optional(templates));
  auto next = found.begin();
  for (size_t i = 0; i < count; i++) {
    if (!templates[i].defined()) continue;
    results[i] = *next;
    ++next;
  }
  return results;
}

// torch's fake tensors have no MKLDNN layout. Our nodes take a dense gradient as well, and so are made to ask for one.
void expect_dense_gradient(const torch::autograd::Edge& edge) {
  const torch::autograd::InputMetadata wanted = edge.function->input_metadata(edge.input_nr);
  if (wanted.layout() != at::kMkldnn) return;
  TORCH_CHECK_NOT_IMPLEMENTED(dynamic_cast<ExtensionNode*>(edge.function.get()),
                              "torch_mkldnn_ext: compiled autograd cannot pass an MKLDNN gradient to ",
                              edge.function->name(), "; differentiate with respect to a dense tensor");
  edge.function->clear_input_metadata();
  edge.function->add_input_metadata(wanted.options().layout(at::kStrided), wanted.shape_as_dim_vector(),
                                    /*is_tensor_subclass=*/false, /*is_nested=*/false, wanted.grad_dtype());
}

}  // namespace

void ExtensionNode::compiled_args(compiled::CompiledNodeArgs& args) const {
  graph_inputs_ = {handle_for(const_cast<ExtensionNode*>(this)->getptr())};
  for (size_t i = 0; i < num_outputs(); i++) {
    Tensor& like = graph_inputs_.emplace_back();
    if (!task_should_compute_output(i)) continue;
    expect_dense_gradient(next_edge(i));
    const auto& wanted = next_edge(i).function->input_metadata(next_edge(i).input_nr);
    const auto dtype = wanted.grad_dtype().value_or(c10::typeMetaToScalarType(wanted.dtype()));
    const at::DimVector sizes(C10_AS_INTARRAYREF_SLOW(wanted.shape_as_dim_vector()));
    like = restrided(at::empty({1}, dtype), sizes, at::DimVector(sizes.size(), 0), 0);
  }
  args.collect(breaks_graph());
  args.collect(graph_inputs_);
  args.collect(saved_, /*is_output=*/true);
}

variable_list ExtensionNode::apply_with_saved(const variable_list& grads, compiled::SwapSavedVariables& swap) {
  swap.before(graph_inputs_);
  swap.before(saved_);
  std::vector<c10::IValue> args(graph_inputs_.begin(), graph_inputs_.end());
  for (const auto& saved : saved_) args.emplace_back(saved.unpack(getptr()));
  swap.after(saved_);
  swap.after(graph_inputs_);

  const bool is_untraceable = breaks_graph();
  const auto call = [count = num_outputs(), is_untraceable](const variable_list& given,
                                                            const std::vector<c10::IValue>& rest) {
    return call_node(given, rest, count, is_untraceable);
  };
  const auto& compiler = compiled::getPyCompilerInterface();
  const std::string function =
      compiler->bind_function(swap.get_py_compiler(), "MkldnnExt", call, {args.size(), at::TensorType::get()},
                              /*is_custom_function=*/true, /*is_traceable=*/!is_untraceable);
  using Metadata = std::vector<std::optional<torch::autograd::InputMetadata>>;
  return compiler->call_function(swap.get_py_compiler(), "apply_functional", function, grads, args,
                                 compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges())));
}

void ExtensionNode::release_resources() {
  graph_inputs_.clear();
  saved_.clear();
  Node::release_resources();
}

TORCH_LIBRARY_FRAGMENT(_mkldnn_ext, m) {
  m.def("run_node(Tensor handle, Tensor?[] grads, Tensor?[] saved, Tensor?[] templates) -> Tensor[]");
  m.impl("run_node", c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(run_node));
  m.impl("run_node", c10::DispatchKey::Meta, TORCH_FN(run_node_meta));
}

}  // namespace mkldnn_ext
