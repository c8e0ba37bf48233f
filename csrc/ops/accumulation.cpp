#include "ops/accumulation.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>
#include <torch/library.h>

namespace mkldnn_ext {
namespace {

// Rounds the f32 sum to the dtype that the leaf asks for, ahead of every other hook. A Python hook may not change a
// dtype.
class RoundGradient final : public torch::autograd::FunctionPreHook {
 public:
  explicit RoundGradient(const at::Tensor& leaf) : leaf_(leaf.unsafeGetTensorImpl()) {}

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& grads) override {
    return {rounded(grads[0])};
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override {
    if (leaf_->itemsize() != 2) return;  // each hook splits the compiled graph
    args.add_cpp_single_tensor_pre_hook([this](const at::TensorBase& grad) { return rounded(at::Tensor(grad)); }, 0);
  }

 private:
  at::Tensor rounded(const at::Tensor& grad) const {
    const at::Tensor leaf(c10::intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl>::reclaim_copy(leaf_));
    const auto dtype = leaf.grad_dtype();
    return grad.defined() && dtype && grad.scalar_type() != dtype ? grad.to(*dtype) : grad;
  }

  at::TensorImpl* const leaf_;  // owns this hook, so a strong reference would be a cycle
};

bool rounds_its_gradient(const at::Tensor& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta && !meta->hooks_.empty() && dynamic_cast<RoundGradient*>(meta->hooks_.front().get());
}

// torch clears a leaf's hooks when it gets its first one from Python, so that has to come before this call.
void sum_gradients_in_f32(const at::Tensor& leaf) {
  if (!rounds_its_gradient(leaf)) {
    auto& hooks = torch::autograd::impl::materialize_autograd_meta(leaf)->hooks_;
    hooks.insert(hooks.begin(), std::make_unique<RoundGradient>(leaf));
  }
  widen_gradient_sum(leaf);
}

TORCH_LIBRARY_FRAGMENT(_mkldnn_ext, m) {
  m.def("sum_gradients_in_f32", torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, sum_gradients_in_f32));
}

}  // namespace

void widen_gradient_sum(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.element_size() != 2 || !rounds_its_gradient(tensor)) return;
  auto& meta = *torch::autograd::impl::get_autograd_meta(tensor);
  const std::lock_guard lock(meta.mutex_);
  const auto node = meta.grad_accumulator_.lock();
  if (node && node->input_metadata(0).grad_dtype() == tensor.scalar_type())
    node->mutable_input_metadata(0).set_grad_dtype(at::kFloat);
}

}  // namespace mkldnn_ext
