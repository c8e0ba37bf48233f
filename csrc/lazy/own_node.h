// The base of all our autograd nodes, which lets compiled autograd run them. The graph that it captures holds one
// opaque operator for each node. The node itself is an input of that graph, as a handle, so a cached graph always
// runs the nodes of the current step, and nothing that a node knows has to be part of the cache's key.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "lazy/keys.h"

namespace mkldnn_ext {

using torch::autograd::variable_list;

// The first of the tensors that is defined, or else an undefined one.
inline Tensor first_defined(const variable_list& tensors) {
  const auto found = std::ranges::find_if(tensors, &Tensor::defined);
  return found == tensors.end() ? Tensor() : *found;
}

// A node receives a gradient for each output of the forward pass. That of an unused output is undefined.
class OwnNode : public torch::autograd::Node {
 public:
  // The same as `apply`, with the saved tensors given: compiled autograd releases a node's own before it runs the node.
  virtual variable_list apply_to(variable_list&& grads, variable_list /*saved*/) { return apply(std::move(grads)); }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const final;
  variable_list apply_with_saved(const variable_list& grads, torch::dynamo::autograd::SwapSavedVariables& swap) final;
  void release_resources() override;

 protected:
  // Whether the node has to run outside a compiled graph, whose operators cannot use autograd.
  virtual bool breaks_graph() const { return at::GradMode::is_enabled(); }

  std::vector<torch::autograd::SavedVariable> saved_;

 private:
  // The handle, and for each wanted gradient a tensor with its sizes and dtype.
  mutable variable_list graph_inputs_;
};

}  // namespace mkldnn_ext
