// The base of our autograd nodes. Each has fast gradients from kernels, and the same gradients from dense operators,
// which serve double backward, batched gradients and verify().
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "ops/operand.h"
#include "runtime/verify.h"

namespace mkldnn_ext {

using torch::autograd::variable_list;
using Operands = std::vector<Operand>;

bool needs_history(at::ArrayRef<Tensor> inputs);

// Whether a route may overwrite the tensor; otherwise torch has to raise its error, or to track a view.
bool may_overwrite(const Tensor& tensor);

class KernelNode : public torch::autograd::Node {
 public:
  // `operator_name` is the name in report() and verify().
  KernelNode(const char* operator_name, at::ArrayRef<Tensor> inputs);

  // Keeps a tensor's values for backward, as a recipe if it has one. An undefined tensor keeps its place in the list.
  void save(const Tensor& tensor);
  void save(const Operand& operand);

  // Makes this node the history of `output`, which may be an input that was overwritten.
  void attach(const Tensor& output);

  std::string name() const override;
  void release_variables() override;

 protected:
  // Gradients that are not `wanted` may be left undefined.
  virtual variable_list gradients(Tensor grad, const Operands& saved) = 0;
  virtual variable_list dense_gradients(const Tensor& grad, const Operands& saved) = 0;

  virtual bool verifies_itself() const { return false; }
  virtual bool is_activation() const { return false; }

  // The terms that make up gradient `index`, which has `size` elements.
  virtual Terms terms(size_t index, int64_t size, const Tensor& grad, const Operands& saved) const;

  bool wanted(size_t index) const { return task_should_compute_output(index); }

  // Whether gradient `index` goes to the activation that made `operand`, and no hook or caller sees it on the way.
  bool passes_unseen(size_t index, const Operand& operand) const;

  // A channels-last tensor for a result shaped like `grad`: `grad` itself, if nobody else can see it.
  static Tensor reuse_or_allocate(const Tensor& grad);

  // The values with the history of input `index`.
  Tensor as_input(size_t index, const Tensor& values) const;

  // Dense gradients by running `forward` on the inputs' values again.
  variable_list differentiate(const Tensor& grad, const Operands& inputs,
                              const std::function<Tensor(const variable_list&)>& forward) const;

  const char* const operator_name_;

 private:
  variable_list apply(variable_list&& grads) final;

  struct Saved {
    torch::autograd::SavedVariable data;
    Operand recipe;
  };
  std::vector<Saved> saved_;
  c10::SmallVector<bool, 4> was_contiguous_;
};

}  // namespace mkldnn_ext
