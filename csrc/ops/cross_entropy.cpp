// Cross entropy and the negative log-likelihood, with a class number for each pixel. Both are written in torch's own
// operators, which are captured in the forward and the backward pass. The one-hot labels are an expression, and so is
// the gradient that they select.
#include <ATen/core/Reduction.h>
#include <ATen/ops/where.h>

#include "dispatch/capture.h"
#include "ops/node.h"
#include "ops/over_channels.h"

namespace mkldnn_ext {
namespace {

// Arguments: x, the target, the classes' weights, the reduction, the ignored class, and for logits the smoothing.
template <bool TakesLogits>
class CrossEntropy final : public Route {
 public:
  explicit CrossEntropy(const RouteCall& call) : Route(call, "cross_entropy", Saves::own) {}

  Acceptance accepts() override {
    if (!may_choose()) return "saved tensors have hooks";
    if (x_.numel() < 4 * kSmallestActivation || !gains_over_dimension(x_, 1))
      return "not a large result of our kernels with the classes innermost";
    at::DimVector pixels(x_.sizes());
    pixels.erase(pixels.begin() + 1);
    if (target_.scalar_type() != at::kLong || target_.sizes() != pixels)
      return "the target is not a class for each pixel";
    if (weight_.defined() && (weight_.sizes() != at::IntArrayRef{x_.size(1)} || weight_.requires_grad() ||
                              weight_.scalar_type() != (route_state.autocast ? at::kFloat : x_.scalar_type()))) {
      return "the weights are unusual";
    }
    if (reduction_ < 0 || reduction_ >= at::Reduction::END || !(smoothing_ >= 0 && smoothing_ <= 1))
      return "the options are invalid";
    is_ignored_ = target_.eq(a[4].toInt()).contiguous();
    classes_ = target_.masked_fill(is_ignored_, 0);
    const Tensor least = classes_.min(), most = classes_.max();
    return least.item<int64_t>() < 0 || most.item<int64_t>() >= x_.size(1) ? "a class is out of range" : nullptr;
  }

 private:
  // Each pixel's sum over the channels for which the comparison holds.
  Tensor sum_where(kernels::Op comparison, Expression first, Expression second, const Tensor& values) const {
    const Tensor holds = lazy(step(grid_, at::kBool, comparison, {first, second}), contiguous_strides(x_.sizes()));
    return at::where(holds, values, 0).sum(1, /*keepdim=*/false, at::kFloat);
  }

  Tensor run() override {
    const Tensor x = route_state.autocast ? x_.to(at::kFloat) : x_;
    const Tensor log_probabilities = TakesLogits ? x.log_softmax(1) : x;
    const Tensor class_weights = weight_.defined() ? weight_.to(at::kFloat) : weight_;
    const Tensor pixel_weights = weight_.defined() ? class_weights.take(classes_).masked_fill_(is_ignored_, 0)
                                                   : is_ignored_.logical_not().to(at::kFloat);
    const Expression labels = buffer(classes_.to(at::kFloat).masked_fill_(is_ignored_, -1).unsqueeze(1));
    std::vector<float> channels(x.size(1));
    std::iota(channels.begin(), channels.end(), 0);
    Tensor sums = sum_where(kernels::Op::equal, labels, per_channel(channels, grid_), log_probabilities);
    if (weight_.defined()) sums = sums * pixel_weights;
    if (smoothing_ > 0) {
      at::DimVector along_channels(x.dim() - 1, 1);
      along_channels[0] = x.size(1);
      const Tensor all = weight_.defined() ? log_probabilities * class_weights.view(along_channels) : log_probabilities;
      const Tensor smooth = sum_where(kernels::Op::greater_or_equal, labels, constant(0), all);
      sums = sums * (1 - smoothing_) + smooth * (smoothing_ / x.size(1));
    }
    if (reduction_ != at::Reduction::None) sums = sums.sum();
    if (reduction_ == at::Reduction::Mean) sums = sums / pixel_weights.sum();
    return (0 - sums).to(x.scalar_type());
  }

  const Tensor x_ = a[0].toTensor(), target_ = a[1].toTensor(), weight_ = optional_tensor(a[2]);
  const int64_t reduction_ = a[3].toInt();
  const double smoothing_ = TakesLogits ? a[5].toDouble() : 0;
  const Grid grid_{at::DimVector(x_.sizes())};
  Tensor is_ignored_, classes_;  // the class is 0 where it is ignored
};

const RegisterRoute<CrossEntropy<true>> cross_entropy_route("cross_entropy");
const RegisterRoute<CrossEntropy<false>> negative_log_likelihood_route("negative_log_likelihood");

}  // namespace
}  // namespace mkldnn_ext
