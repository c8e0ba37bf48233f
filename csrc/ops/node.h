// The base of our autograd nodes. Each has fast gradients from kernels, and the same gradients from dense operators,
// which serve double backward, batched gradients and verify().
#pragma once

#include "diagnostics/report.h"
#include "diagnostics/verify.h"
#include "dispatch/routes.h"
#include "lazy/extension_node.h"
#include "lazy/storage.h"
#include "runtime/flags.h"

namespace mkldnn_ext {

// Whether the tensor is an image whose values lie channels-last, and has enough channels and pixels for that to differ
// from the contiguous order. Our kernels read such an image without a copy, and torch's mostly would not.
bool is_reordered_image(const Tensor& tensor);

// Whether autograd has to record an operator with these inputs. They may be undefined.
bool needs_history(at::ArrayRef<Tensor> inputs);

// Returns the tensor's values without its history or version counter. A node saves this where stock would not save the
// tensor, so that the user may still write to it. A lazy tensor's values are shared, and others are copied.
Tensor snapshot(const Tensor& tensor);

// The node of an operator that has any number of outputs. Most have one, and their nodes derive from KernelNode.
class MultiOutputNode : public ExtensionNode {
 public:
  // `operator_name` is the name in report() and verify().
  MultiOutputNode(const char* operator_name, at::ArrayRef<Tensor> inputs);

  // Keeps a tensor for backward. An undefined one keeps its place in the list.
  void save(const Tensor& tensor);

  // Makes this node the history of `output`, which is the next of its outputs.
  void attach(const Tensor& output);

  std::string name() const override;
  void release_variables() override;

 protected:
  // Gradients that are not `wanted` may be left undefined. The saved tensors have the sizes and dtypes that they had.
  // At least one of `grads` is defined.
  virtual variable_list gradients_from(variable_list grads, const variable_list& saved) = 0;
  virtual variable_list dense_gradients_from(const variable_list& grads, const variable_list& saved) = 0;

  // Whether `gradients_from` traces and verifies each of its passes.
  virtual bool checks_itself() const { return false; }

  // Whether `dense_gradients_from` is made of operators that run on our kernels.
  virtual bool has_fused_derivatives() const { return false; }

  // For verify(): the size and number of the terms in each element of gradient `index`, which has `size` elements.
  // `grad` is the first of the outputs' gradients that is defined.
  virtual Terms terms(size_t index, int64_t size, const Tensor& grad, const variable_list& saved) const;

  bool wanted(size_t index) const { return task_should_compute_output(index); }

  // Lets go of `grad`, so that its memory may be reused, and returns its values as channels-last kernels can read them.
  static Expression consume(Tensor& grad);

  // Returns a tensor with these values and with the history of input `index`.
  Tensor as_input(size_t index, const Tensor& values) const;

  // Computes dense gradients by running `forward` on the inputs' values again, and differentiating that.
  variable_list differentiate_all(const variable_list& grads, const variable_list& inputs,
                                  const std::function<variable_list(const variable_list&)>& forward) const;

  const char* const operator_name_;
  const Flags flags_ = flags;  // as they were in the forward pass
  Strides input_strides_;  // those that stock gives the first input's gradient; empty if they are not known in advance

 private:
  variable_list apply(variable_list&& grads) final;
  variable_list apply_to(variable_list&& grads, variable_list saved) final;
  void restore_saved(variable_list& saved) const;
  variable_list transformable_gradients(const variable_list& grads, const variable_list& saved, bool is_transformed);
  variable_list traced_gradients(variable_list grads, const variable_list& saved);
  variable_list verified_gradients(variable_list grads, const variable_list& saved);
  bool breaks_graph() const final { return ExtensionNode::breaks_graph() || verifying(operator_name_); }

  struct Shape {
    at::DimVector sizes;
    at::ScalarType dtype;
  };
  const int64_t module_ = running_module;
  std::vector<Shape> saved_shapes_;
};

// The node of an operator that has one output. Its methods are those of the base class, for that output's gradient.
class KernelNode : public MultiOutputNode {
 public:
  using MultiOutputNode::MultiOutputNode;

 protected:
  virtual variable_list gradients(Tensor grad, const variable_list& saved) = 0;
  virtual variable_list dense_gradients(const Tensor& grad, const variable_list& saved) = 0;

  variable_list differentiate(const Tensor& grad, const variable_list& inputs,
                              const std::function<Tensor(const variable_list&)>& forward) const {
    return differentiate_all({grad}, inputs,
                             [&](const variable_list& values) { return variable_list{forward(values)}; });
  }

 private:
  variable_list gradients_from(variable_list grads, const variable_list& saved) final {
    return gradients(std::move(grads[0]), saved);
  }
  variable_list dense_gradients_from(const variable_list& grads, const variable_list& saved) final {
    return dense_gradients(grads[0], saved);
  }
};

}  // namespace mkldnn_ext
