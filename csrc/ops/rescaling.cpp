// A weight divided by a number that needs a gradient, as in a spectral norm. torch's derivative by the number makes
// four temporaries of the weight's size and sums the last. Here it is one dot product.
#include "dispatch/capture.h"
#include "ops/node.h"

namespace mkldnn_ext {
namespace {

constexpr const char* kRescale = "rescale";

// Inputs and saved: the weight, and the divisor.
class RescaleBackward final : public KernelNode {
 public:
  explicit RescaleBackward(const variable_list& inputs) : KernelNode(kRescale, inputs) {
    for (const Tensor& t : inputs) save(t);
  }

 private:
  variable_list gradients(Tensor grad, const variable_list& saved) override {
    const Tensor& weight = saved[0];
    const Tensor& divisor = saved[1];
    variable_list result{grad.div(divisor), Tensor()};
    if (!wanted(1)) return result;
    const Tensor products = result[0].reshape(-1).dot(weight.reshape(-1));
    result[1] = products.div(divisor).neg_();
    // With a divisor that is zero or extreme, only torch's order of the divisions gives torch's NaN or infinity.
    return std::isfinite(result[1].item<float>()) ? result : dense_gradients(grad, saved);
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    const Tensor& weight = saved[0];
    const Tensor& divisor = saved[1];
    return {grad.div(divisor), grad.neg().mul(weight.div(divisor).div(divisor)).sum()};
  }

  Terms terms(size_t index, int64_t size, const Tensor& grad, const variable_list& saved) const override {
    if (index == 0) return {};
    Terms result = KernelNode::terms(index, size, grad, saved);
    result.magnitude *= root_mean_square(saved[0]) / std::pow(saved[1].item<double>(), 2);
    return result;
  }
};

class Rescale final : public Route {
 public:
  explicit Rescale(const RouteCall& call) : Route(call, kRescale, Saves::other_tensors) {}

  Acceptance accepts() override {
    const Tensor& weight = arguments[0].toTensor();
    const Tensor& divisor = arguments[1].toTensor();
    // An activation is better left to the capture.
    const bool suits = divisor.dim() == 0 && needs_history(divisor) && divisor.scalar_type() == at::kFloat &&
                       weight.scalar_type() == at::kFloat && weight.numel() >= kSmallestActivation &&
                       weight.is_leaf() && weight.is_contiguous() && may_choose() && !is_lazy(weight) &&
                       !op.schema().is_mutable();
    return suits ? nullptr : kNotCaptured;
  }

 private:
  Tensor run() override {
    const variable_list inputs{arguments[0].toTensor(), arguments[1].toTensor()};
    Tensor result;
    {
      const BelowAutogradGuard below_autograd;
      result = inputs[0].div(inputs[1]);
    }
    c10::make_intrusive<RescaleBackward>(inputs)->attach(result);
    return result;
  }
};

const RegisterRoute<Rescale> rescale_route("rescale");

}  // namespace
}  // namespace mkldnn_ext
