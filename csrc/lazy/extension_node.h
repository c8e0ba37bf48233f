// The base of all our autograd nodes, which lets compiled autograd run them. The graph that it captures holds one
// opaque operator for each node. The node itself is an input of that graph, as a handle, so a cached graph always
// runs the nodes of the current step, and nothing that a node knows has to be part of the cache's key.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "lazy/keys.h"

namespace mkldnn_ext {

using torch::autograd::variable_list;

// Returns the first tensor that is defined, or an undefined one if none is.
inline Tensor first_defined(const variable_list& tensors) {
  const auto found = std::ranges::find_if(tensors, &Tensor::defined);
  return found == tensors.end() ? Tensor() : *found;
}

// A node receives a gradient for each output of the forward pass. The gradient of an unused output is undefined.
class ExtensionNode : public torch::autograd::Node {
 public:
  // Does what `apply` does, on saved tensors that the caller supplies. Compiled autograd releases those that the node
  // holds before it runs the node.
  virtual variable_list apply_to(variable_list&& grads, variable_list /*saved*/) { return apply(std::move(grads)); }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const final;
  variable_list apply_with_saved(const variable_list& grads, torch::dynamo::autograd::SwapSavedVariables& swap) final;
  void release_resources() override;

 protected:
  // Whether the node has to run outside a compiled graph, whose operators cannot use autograd.
  virtual bool breaks_graph() const { return at::GradMode::is_enabled(); }

  std::vector<torch::autograd::SavedVariable> saved_;

 private:
  // The node's handle, followed by a template for each gradient. A template has the gradient's sizes and dtype, and is
  // undefined if that gradient is not wanted.
  mutable variable_list graph_inputs_;
};

}  // namespace mkldnn_ext
