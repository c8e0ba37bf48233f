// Squeeze-and-excitation and layer scale: the mean over an image, and its product with one factor for each channel.
#include <ATen/WrapDimUtilsMulti.h>

#include "ops/node.h"
#include "ops/norm.h"
#include "ops/resampling.h"
#include "ops/rows.h"

namespace mkldnn_ext {
namespace {

bool is_large_activation(const Tensor& x) {
  return is_reordered_image(x) && x.size(1) >= 8 && x.numel() >= kSmallestActivation;
}

// torch writes a mean's gradient out, in contiguous order. Here its note is a view of the few values that it repeats.
class MeanBackward final : public KernelNode {
 public:
  MeanBackward(const Tensor& x, at::DimVector kept)
      : KernelNode("mean", x), sizes_(x.sizes()), kept_sizes_(std::move(kept)) {}

 private:
  int64_t count() const { return c10::multiply_integers(sizes_) / c10::multiply_integers(kept_sizes_); }

  variable_list gradients(Tensor grad, const variable_list&) override {
    const Tensor kept = grad.reshape(kept_sizes_), share = values_of(kept).div(count());
    const Tensor spread = share.expand(sizes_);
    return {deferred({{restrided(share, sizes_, spread.strides(), 0)}}, pointwise_strides(kept.expand(sizes_)))};
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list&) override {
    return {grad.reshape(kept_sizes_).expand(sizes_).div(count())};
  }

  Terms terms(size_t, int64_t, const Tensor&, const variable_list&) const override { return {}; }

  const at::DimVector sizes_, kept_sizes_;
};

Routed average(const Tensor& x, at::IntArrayRef dims, bool keep_dims, at::MemoryFormat format) {
  if (!needs_history(x) || !is_large_activation(x)) return "not a large channels-last activation in training";
  const auto reduced = at::dim_list_to_bitset(dims, x.dim());
  at::DimVector kept(x.sizes());
  for (int64_t d = 0; d < x.dim(); d++) kept[d] = reduced[d] ? 1 : kept[d];
  const Trace trace("mean", "forward", "sum", x);
  const Tensor values = values_of(x);
  Tensor result = values.mean(dims, keep_dims);
  if (verifying("mean")) {
    const double count = 1.0 * x.numel() / result.numel();
    verify("mean", "forward", {x}, result, values.to(at::kDouble).mean(dims, keep_dims),
           {root_mean_square(values) / count, count});
  }
  const Strides strides = strides_in(result.sizes(), format);
  result = presented(std::move(result), strides);
  c10::make_intrusive<MeanBackward>(x, kept)->attach(result);
  return result;
}

Routed mean(Arguments a) {
  if (a[1].isNone() || a[1].toListRef().empty() || !a[3].isNone()) return "over all dimensions, or to another dtype";
  return average(a[0].toTensor(), a[1].toDimVector(), a[2].toBool(), at::MemoryFormat::Contiguous);
}

Routed global_average_pool(Arguments a) {
  const Tensor& x = a[0].toTensor();
  if (x.dim() != 4 || a[1].toDimVector() != at::DimVector{1, 1}) return adaptive_average_pool(a, 2);
  return average(x, {2, 3}, true, x.suggest_memory_format());
}

std::shared_ptr<const Affine> scaling(const Tensor& factors, int64_t channels) {
  const std::vector<float> scale = channel_values(factors, factors.numel());
  return std::make_shared<Affine>(Affine{std::vector(scale.size(), 0.f), scale, std::vector(scale.size(), -0.f),
                                         factors.numel() > channels ? channels : 0});
}

// Inputs: x and the factors. Saved: x if the factors' gradient needs it, and the factors if that of x does. A product
// of two dimensions stands for the rows of x.
class ScaleBackward final : public KernelNode {
 public:
  ScaleBackward(const Tensor& x, const Tensor& factors, const Operand& product)
      : KernelNode("mul", {x, factors}),
        factor_sizes_(factors.sizes()),
        affine_(product.affine),
        memory_(product.data.const_data_ptr()),
        in_rows_(product.data.dim() == 2) {
    save(factors.requires_grad() ? x : Tensor());
    save(x.requires_grad() ? factors : Tensor());
  }

 private:
  bool made(const Operand& operand) const override {
    return operand.affine == affine_ && operand.act.kind == kernels::Act::none && next_edge(1).is_valid();
  }

  variable_list gradients(Tensor given, const variable_list& saved) override {
    const Trace trace(operator_name_, "backward", "fused", given);
    auto sums = recipe_of(given).value_or(Recipe{}).known<GradientSums>();
    const Strides strides = wanted(0) ? pointwise_strides({given, saved[1]}) : Strides();
    const at::DimVector sizes(given.sizes());
    const Operand grad = in_rows_ ? rows_of(given) : consume(given);
    const int64_t channels = grad.data.size(1);
    variable_list result(2);
    if (wanted(1)) {
      const Operand x = in_rows_ ? rows_of(saved[0]) : memory_of(saved[0]);
      if (!sums || sums->affine != affine_ || x.borrowed || x.data.const_data_ptr() != memory_)
        sums = sweep_with_sums({image_of(grad.data), {}, {}, {}}, {readable(x.data), affine_});
      std::vector<double> dots;
      for (auto set = sums->values.begin(); set != sums->values.end(); set += kernels::kSums * channels) {
        dots.insert(dots.end(), set + kernels::kSumOutTimesCentred * channels,
                    set + (kernels::kSumOutTimesCentred + 1) * channels);
      }
      result[1] = channel_tensor(dots, at::kFloat).view(factor_sizes_);
    }
    if (wanted(0)) {
      Tensor out = reuse_or_allocate(grad);
      Recipe{{grad.data, scaling(saved[1], channels)}}.write({}, out);
      result[0] = in_rows_ ? from_rows(out, sizes, strides) : deferred({{std::move(out)}}, strides);
    }
    return result;
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    return {wanted(0) ? grad * saved[1] : Tensor(),
            wanted(1) ? (grad * saved[0]).sum_to_size(factor_sizes_) : Tensor()};
  }

  Terms terms(size_t index, int64_t size, const Tensor& grad, const variable_list& saved) const override {
    return {root_mean_square(grad) * root_mean_square(saved[1 - index]), 1.0 * grad.numel() / size};
  }

  const at::DimVector factor_sizes_;
  const std::shared_ptr<const Affine> affine_;
  const void* const memory_;  // of x in the forward pass
  const bool in_rows_;
};

// After a linear layer the channels are the last dimension.
Routed multiply_rows(const Tensor& x, const Tensor& factors, at::IntArrayRef strides) {
  if (has_saved_tensor_hooks()) return "saved-tensor hooks are on";
  const Trace trace("mul", "forward", "fused", {x, factors});
  const Operand product{rows_of(x).data, scaling(factors, x.size(-1))};
  Tensor result = from_rows(product.values(), x.sizes(), strides);
  if (verifying("mul")) verify("mul", "forward", {x, factors}, result, x.detach().to(at::kDouble) * factors.detach());
  if (needs_history({x, factors})) c10::make_intrusive<ScaleBackward>(x, factors, product)->attach(result);
  return result;
}

Routed multiply(Arguments a) {
  const bool swapped = a[1].toTensor().numel() > a[0].toTensor().numel();
  const Tensor &x = a[swapped].toTensor(), &factors = a[!swapped].toTensor();
  if (has_large_rows(x) && factors.dim() == 1 && factors.size(0) == x.size(-1) && factors.dtype() == x.dtype() &&
      x.numel() >= 64 * factors.numel())
    return multiply_rows(x, factors, pointwise_strides({a[0].toTensor(), a[1].toTensor()}));
  if (!is_large_activation(x)) return "not a large channels-last activation";
  const int64_t channels = x.size(1), rank = factors.dim(), sets = rank == x.dim() ? factors.size(0) : 1;
  if (factors.dtype() != x.dtype() || rank > x.dim() || rank < x.dim() - 1 || factors.size(1 - x.dim()) != channels ||
      (sets != 1 && sets != x.size(0)) || factors.numel() != sets * channels) {
    return "not one factor for each channel";
  }
  if (has_saved_tensor_hooks()) return "saved-tensor hooks are on";
  Operand product = memory_of(x);
  product.affine = scaling(factors, channels);
  const Trace trace("mul", "forward", "fused", {x, factors});
  if (verifying("mul"))
    verify("mul", "forward", {x, factors}, product.values(), x.detach().to(at::kDouble) * factors.detach());
  Tensor result = deferred({product}, pointwise_strides({a[0].toTensor(), a[1].toTensor()}));
  if (needs_history({x, factors})) c10::make_intrusive<ScaleBackward>(x, factors, product)->attach(result);
  return result;
}

const RegisterRoutes gating_routes{
    {"aten::mean.dim", {mean}},
    {"aten::adaptive_avg_pool2d", {global_average_pool}},
    {"aten::mul.Tensor", {multiply}},
};

}  // namespace
}  // namespace mkldnn_ext
