// Squeeze-and-excitation and layer scale: the mean over an image, and its product with one factor for each channel.
#include "ops/node.h"
#include "ops/norm.h"
#include "runtime/report.h"
#include "runtime/routes.h"

namespace mkldnn_ext {
namespace {

bool is_large_activation(const Tensor& x) {
  return is_reordered_image(x) && x.size(1) >= 8 && x.numel() >= kSmallestActivation;
}

// torch's mean has a gradient that is written out, and in contiguous order. A sum's gradient is only a view.
Routed mean_by_sum(const Tensor& x, at::IntArrayRef dims, bool keep_dims) {
  if (!needs_history(x) || !is_large_activation(x)) return "not a large channels-last activation in training";
  settle(x);
  const Trace trace("mean", "forward", "sum", x);
  const Tensor sum = x.sum(dims, keep_dims);
  return sum.div(x.numel() / sum.numel());
}

Routed mean(Arguments a) {
  if (a[1].isNone() || !a[3].isNone()) return "over all dimensions, or to another dtype";
  return mean_by_sum(a[0].toTensor(), a[1].toDimVector(), a[2].toBool());
}

Routed global_average_pool(Arguments a) {
  if (a[0].toTensor().dim() != 4 || a[1].toDimVector() != at::DimVector{1, 1}) return "the output is not 1x1";
  return mean_by_sum(a[0].toTensor(), {2, 3}, true);
}

// Inputs: x and the factors. Saved: each, if the other's gradient needs it.
class ScaleBackward final : public KernelNode {
 public:
  ScaleBackward(const Tensor& x, const Tensor& factors, std::shared_ptr<const Affine> affine)
      : KernelNode("mul", {x, factors}), factor_sizes_(factors.sizes()), affine_(std::move(affine)) {
    save(Operand{factors.requires_grad() ? x : Tensor()});
    save(x.requires_grad() ? factors : Tensor());
  }

 private:
  variable_list gradients(Tensor grad, const Operands& saved) override {
    const Trace trace(operator_name_, "backward", "fused", grad);
    grad = readable(grad);
    variable_list result(2);
    if (wanted(1)) {
      const auto sums = sweep_with_sums({image_of(grad), {}, {}, {}}, Operand{saved[0].data, affine_}.prepared());
      const int64_t channels = grad.size(1);
      std::vector<double> dots;
      for (auto set = sums->values.begin(); set != sums->values.end(); set += kernels::kSums * channels) {
        dots.insert(dots.end(), set + kernels::kSumOutTimesCentred * channels,
                    set + (kernels::kSumOutTimesCentred + 1) * channels);
      }
      result[1] = channel_tensor(dots, at::kFloat).view(factor_sizes_);
    }
    if (wanted(0)) {
      result[0] = tagged_if_reordered(reuse_or_allocate(grad));
      Recipe(Operand{grad, affine_}).write({}, output_image(result[0]));
    }
    return result;
  }

  variable_list dense_gradients(const Tensor& grad, const Operands& saved) override {
    return {wanted(0) ? grad * as_input(1, saved[1].data) : Tensor(),
            wanted(1) ? (grad * as_input(0, saved[0].data)).sum_to_size(factor_sizes_) : Tensor()};
  }

  Terms terms(size_t index, int64_t size, const Tensor& grad, const Operands& saved) const override {
    return {root_mean_square(grad) * root_mean_square(saved[1 - index].data), 1.0 * grad.numel() / size};
  }

  const at::DimVector factor_sizes_;
  const std::shared_ptr<const Affine> affine_;
};

Routed multiply(Arguments a) {
  const bool swapped = a[1].toTensor().numel() > a[0].toTensor().numel();
  const Tensor &x = a[swapped].toTensor(), &factors = a[!swapped].toTensor();
  if (!is_large_activation(x)) return "not a large channels-last activation";
  const int64_t channels = x.size(1), rank = factors.dim(), sets = rank == x.dim() ? factors.size(0) : 1;
  if (factors.dtype() != x.dtype() || rank > x.dim() || rank < x.dim() - 1 || factors.size(1 - x.dim()) != channels ||
      (sets != 1 && sets != x.size(0)) || factors.numel() != sets * channels) {
    return "not one factor for each channel";
  }
  settle(x);
  settle(factors);
  const bool history = needs_history({x, factors});
  const Tensor result = tagged_if_reordered(pooled_channels_last(x.sizes(), x.scalar_type()));
  const std::vector<float> scale = channel_values(factors.detach().reshape(-1), sets * channels);
  const auto affine =
      std::make_shared<Affine>(Affine{std::vector(scale.size(), 0.f), scale, std::vector(scale.size(), -0.f),
                                      sets > 1 ? channels : 0, history && factors.requires_grad()});
  {
    const Trace trace("mul", "forward", "fused", {x, factors});
    defer(result, Recipe({x, affine}));
  }
  if (verifying("mul"))
    verify("mul", "forward", {x, factors}, Operand{x, affine}.values(), x.detach().to(at::kDouble) * factors.detach());
  if (history) c10::make_intrusive<ScaleBackward>(x, factors, affine)->attach(result);
  return result;
}

const RegisterRoutes registered{
    {"aten::mean.dim", {mean}},
    {"aten::adaptive_avg_pool2d", {global_average_pool}},
    {"aten::mul.Tensor", {multiply}},
};

}  // namespace
}  // namespace mkldnn_ext
