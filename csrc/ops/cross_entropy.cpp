// Cross entropy and the negative log-likelihood, with a class number for each pixel.
#include <ATen/core/Reduction.h>

#include "dispatch/capture.h"
#include "ops/node.h"
#include "ops/over_channels.h"

namespace mkldnn_ext {
namespace {

constexpr const char* kCrossEntropy = "cross_entropy";

// `nll_loss_nd` takes the first five of the arguments of `cross_entropy_loss`.
struct ClassLossOptions {
  enum Argument { kInput, kTarget, kWeight, kReduction, kIgnoredClass, kSmoothing };

  explicit ClassLossOptions(Arguments arguments)
      : takes_logits(arguments.size() > kSmoothing),
        reduction(arguments[kReduction].toInt()),
        ignored_class(arguments[kIgnoredClass].toInt()),
        smoothing(takes_logits ? arguments[kSmoothing].toDouble() : 0) {}

  bool takes_logits;
  int64_t reduction, ignored_class;
  double smoothing;
};

// The kernels' arguments, and the memory that they point to.
class ClassLossOperands {
 public:
  ClassLossOperands(const Tensor& x, const Tensor& target, const Tensor& weight, const ClassLossOptions& options)
      : reader_(DimensionAsChannels(x, 1).read(x)),
        classes_(as_contiguous(values_of(target))),
        class_weights_(channel_values(weight, x.size(1))),
        raw_{.x = reader_.input(),
             .takes_logits = options.takes_logits,
             .classes = classes_.const_data_ptr<int64_t>(),
             .ignored_class = options.ignored_class,
             .class_weights = weight.defined() ? class_weights_.data() : nullptr,
             .smoothing = static_cast<float>(options.smoothing)} {}

  const kernels::ClassLoss& raw() const { return raw_; }

 private:
  const Reader reader_;
  const Tensor classes_;
  const std::vector<float> class_weights_;
  const kernels::ClassLoss raw_;
};

// Runs torch's own operator, in the dtype of x.
Tensor stock_class_loss(const RepeatableCall& call, const Tensor& x, const Tensor& target, const Tensor& weight) {
  return call({x.contiguous(), target, weight.defined() ? weight.to(x.dtype()) : weight});
}

// Input: x. Saved: x, the target and the classes' weights.
class CrossEntropyBackward final : public KernelNode {
 public:
  CrossEntropyBackward(const RouteCall& call, const Tensor& x, double divisor)
      : KernelNode(kCrossEntropy, x), stock_(call, 3), options_(call.arguments), divisor_(divisor) {
    input_strides_ = contiguous_strides(x.sizes());
  }

 private:
  variable_list gradients(Tensor grad, const variable_list& saved) override {
    const Tensor& x = saved[0];
    const Tensor grad_values = as_contiguous(values_of(grad)).to(at::kFloat);
    const float* const given = grad_values.const_data_ptr<float>();
    const kernels::ClassLossGradient grad_loss = options_.reduction == at::Reduction::None
                                                     ? kernels::ClassLossGradient{1, given}
                                                     : kernels::ClassLossGradient{float(*given / divisor_), nullptr};
    const ClassLossOperands operands(x, saved[1], saved[2], options_);
    return {DimensionAsChannels(x, 1).result(x.scalar_type(), [&](const kernels::Image& grad_x) {
      TORCH_CHECK_INDEX(kernels::table().cross_entropy_backward(operands.raw(), grad_loss, grad_x), kCrossEntropy,
                        ": the target has changed since the forward pass, and now has a class outside [0, ",
                        x.size(1) - 1, "]");
    })};
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    return differentiate(grad, {saved[0]}, [&](const variable_list& inputs) {
      return stock_class_loss(stock_, inputs[0], saved[1], saved[2]);
    });
  }

  Terms terms(size_t, int64_t, const Tensor&, const variable_list&) const override { return {}; }

  const RepeatableCall stock_;
  const ClassLossOptions options_;
  const double divisor_;  // of the sum over the pixels
};

class CrossEntropy final : public Route {
 public:
  explicit CrossEntropy(const RouteCall& call) : Route(call, kCrossEntropy, Saves::other_tensors) {}

  Acceptance accepts() override {
    if (!may_choose()) return "saved tensors have hooks";
    if (x_.numel() < kSmallestActivation || !gains_over_dimension(x_, 1))
      return "not a large result of our kernels with the classes innermost";
    at::DimVector pixel_sizes(x_.sizes());
    pixel_sizes.erase(pixel_sizes.begin() + 1);
    if (target_.scalar_type() != at::kLong || target_.sizes() != pixel_sizes)
      return "the target is not a class for each pixel";
    if (weight_.defined() && (weight_.sizes() != at::IntArrayRef{x_.size(1)} || weight_.requires_grad() ||
                              weight_.scalar_type() != result_dtype())) {
      return "the weights are unusual";
    }
    const bool is_reduction = options_.reduction >= 0 && options_.reduction < at::Reduction::END;
    if (!is_reduction || !(options_.smoothing >= 0 && options_.smoothing <= 1)) return "the options are invalid";
    return {};
  }

 private:
  at::ScalarType result_dtype() const { return route_state.autocast ? at::kFloat : x_.scalar_type(); }

  Tensor run() override {
    const RouteCall& call = *this;
    const bool is_reduced = options_.reduction != at::Reduction::None;
    const Tensor losses = pooled(is_reduced ? at::IntArrayRef() : target_.sizes(), at::kFloat);
    float* const loss_values = losses.mutable_data_ptr<float>();
    const kernels::ClassLossSums sums = kernels::table().cross_entropy(
        ClassLossOperands(x_, target_, weight_, options_).raw(), is_reduced ? nullptr : loss_values);
    // Stock raises the error that users know.
    if (sums.has_invalid_class) return stock_class_loss({call, 3}, x_.to(result_dtype()), target_, weight_);
    const double divisor = options_.reduction == at::Reduction::Mean ? sums.weight : 1;
    if (is_reduced) *loss_values = sums.loss / divisor;
    const Tensor result = result_dtype() == at::kFloat ? losses : losses.to(result_dtype());
    if (!needs_history(x_)) return result;
    const auto node = c10::make_intrusive<CrossEntropyBackward>(call, x_, divisor);
    // Stock's cross entropy saves the log-probabilities, so the logits may be written afterwards.
    node->save(options_.takes_logits ? snapshot(x_) : x_);
    node->save(target_);
    node->save(weight_);
    node->attach(result);
    return result;
  }

  const Tensor& x_ = arguments[ClassLossOptions::kInput].toTensor();
  const Tensor& target_ = arguments[ClassLossOptions::kTarget].toTensor();
  const Tensor weight_ = optional_tensor(arguments[ClassLossOptions::kWeight]);
  const ClassLossOptions options_{arguments};
};

const RegisterRoute<CrossEntropy> cross_entropy_route("cross_entropy");
const RegisterRoute<CrossEntropy> negative_log_likelihood_route("negative_log_likelihood");

}  // namespace
}  // namespace mkldnn_ext
