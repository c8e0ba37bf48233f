// The base of our autograd nodes. Each has fast gradients from kernels, and the same gradients from dense operators,
// which serve double backward, batched gradients and verify().
#pragma once

#include "diagnostics/report.h"
#include "diagnostics/verify.h"
#include "dispatch/routes.h"
#include "lazy/own_node.h"
#include "lazy/storage.h"
#include "runtime/flags.h"

namespace mkldnn_ext {

// With fewer elements than this a kernel gains nothing, unless it continues a recipe.
constexpr int64_t kSmallestActivation = 16384;

// Whether the tensor is an image that kernels can read as it lies, in an order other than the contiguous one.
bool is_reordered_image(const Tensor& tensor);

bool needs_history(at::ArrayRef<Tensor> inputs);

// Whether a route may overwrite the tensor; otherwise torch has to raise its error, or to track a view.
bool may_overwrite(const Tensor& tensor);

class KernelNode : public OwnNode {
 public:
  // `operator_name` is the name in report() and verify().
  KernelNode(const char* operator_name, at::ArrayRef<Tensor> inputs);

  // Keeps a tensor for backward. An undefined one keeps its place in the list.
  void save(const Tensor& tensor);

  // Makes this node the history of `output`, which may be an input that was overwritten.
  void attach(const Tensor& output);

  std::string name() const override;
  void release_variables() override;

 protected:
  // Gradients that are not `wanted` may be left undefined. The saved tensors have the sizes and dtypes that they had.
  virtual variable_list gradients(Tensor grad, const variable_list& saved) = 0;
  virtual variable_list dense_gradients(const Tensor& grad, const variable_list& saved) = 0;

  virtual bool verifies_itself() const { return false; }

  // Whether this node's output is `operand`, and its backward pass begins with what a convolution can fuse: the
  // activation's derivative and the norm's sums.
  virtual bool made(const Operand& /*operand*/) const { return false; }

  // Whether the node can read a norm's input gradient as a formula.
  virtual bool reads_formulas() const { return false; }

  // The terms that make up gradient `index`, which has `size` elements.
  virtual Terms terms(size_t index, int64_t size, const Tensor& grad, const variable_list& saved) const;

  bool wanted(size_t index) const { return task_should_compute_output(index); }

  // Whether gradient `index`, of the tensor `input`, is all that goes to the node which made `operand`, and no hook or
  // caller sees it on the way. Then this node may do the work of that one, and has to call `relieve` if it did.
  bool may_relieve(size_t index, const Tensor& input, const Operand& operand) const;
  void relieve(size_t index) const;
  bool is_relieved() const;  // in the current backward pass

  bool next_reads_formulas(size_t index) const;

  // A saved tensor without its history; undefined if hooks hold it.
  Tensor peek(size_t index) const { return saved_[index].get_raw_data().value_or(Tensor()); }

  // Lets go of `grad`, and returns its values as kernels can read them.
  static Operand consume(Tensor& grad);

  // Channels-last memory for a result shaped like `grad`: its own, if nobody else can see it.
  static Tensor reuse_or_allocate(const Operand& grad);

  // The values with the history of input `index`.
  Tensor as_input(size_t index, const Tensor& values) const;

  // Dense gradients by running `forward` on the inputs' values again.
  variable_list differentiate(const Tensor& grad, const variable_list& inputs,
                              const std::function<Tensor(const variable_list&)>& forward) const;

  const char* const operator_name_;
  const Flags flags_ = flags;  // of the forward pass
  Strides input_strides_;      // stock's for the first gradient, if they are known in the forward pass

 private:
  variable_list apply(variable_list&& grads) final;
  variable_list apply_to(variable_list&& grads, variable_list saved) final;
  bool breaks_graph() const final { return OwnNode::breaks_graph() || verifying(operator_name_); }

  struct Shape {
    at::DimVector sizes;
    at::ScalarType dtype;
  };
  const int64_t module_ = running_module;
  std::vector<Shape> saved_shapes_;
  std::vector<int> relieved_in_;  // graph tasks
  mutable std::mutex relief_mutex_;
};

}  // namespace mkldnn_ext
