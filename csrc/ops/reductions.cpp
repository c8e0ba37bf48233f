// Sums, and the means, variances and norms that are made of them. They evaluate their operand as they read it, and
// never write it.
#include <ATen/WrapDimUtilsMulti.h>

#include "dispatch/operator_table.h"
#include "ops/node.h"
#include "torch_versions.h"

namespace mkldnn_ext {
namespace {

using kernels::Op;
using Dimensions = std::bitset<at::dim_bitset_size>;

// The kernels have two kinds of reduction: over all pixels, with or without the samples and the channels; and over the
// channels alone.
class Reduction {
 public:
  // `dims` is None or empty for all of them.
  Reduction(const Tensor& x, const c10::IValue& dims, bool keeps_dims) : keeps_dims_(keeps_dims) {
    if (!is_f32_or_bf16(x) || x.dim() < 2 || !is_lazy(x)) return;
    const bool reduces_all = dims.isNone() || dims.toListRef().empty();
    is_reduced_ = reduces_all ? Dimensions().set() : at::dim_list_to_bitset(dims.toDimVector(), x.dim());
    Expression operand = expression_of(x);
    const auto order = order_of(operand);
    if (!order) return;
    grid = {at::DimVector(x.sizes()), *order};
    bool reduces_some_pixels = false;
    for (int64_t d = 0; d < x.dim(); d++) {
      kept_sizes_.push_back(is_reduced_[d] ? 1 : x.size(d));
      if (d == 0 || d == grid.channel_dim() || x.size(d) == 1) continue;
      reduces_some_pixels |= is_reduced_[d];
      reduces_all_pixels_ &= is_reduced_[d];
    }
    count = grid.numel() / c10::multiply_integers(kept_sizes_);
    if (grid.pixels() == 1 && !is_reduced_[0]) reduces_all_pixels_ = false;
    const bool reduces_channels_alone = !reduces_some_pixels && count == grid.channels() && reduces_channels();
    if (!reduces_all_pixels_ && !reduces_channels_alone) return;
    if (reduces_all_pixels_ && !is_reduced_[0] && grid.has_tiny_samples()) return;
    values = fitted(std::move(operand), grid);
    if (values && values->sizes() != grid.sizes) values = nullptr;
    if (values) make_room(values);
  }

  // The result is f32 or float64, and has a size of 1 in each reduced dimension.
  Tensor sum_of(const Expression& terms) const {
    if (!reduces_all_pixels_) return pixel_sums(terms, grid);
    // A total of plain memory has nothing to evaluate, and torch's kernel does not keep the channels apart on the way.
    if (const Tensor memory = count == grid.numel() ? memory_if_any(terms) : Tensor();
        memory.defined() && memory.scalar_type() == at::kFloat && memory.is_non_overlapping_and_dense()) {
      return restrided(memory.sum(), kept_sizes_, contiguous_strides(kept_sizes_), 0);
    }
    const std::vector<double> sums = channel_sums(terms, grid, /*per_sample=*/!is_reduced_[0]);
    Tensor result = pooled(kept_sizes_, at::kDouble);
    const int64_t sums_per_result = reduces_channels() ? grid.channels() : 1;
    double* const results = result.mutable_data_ptr<double>();
    for (int64_t i = 0; i < result.numel(); i++) {
      const double* const first = sums.data() + i * sums_per_result;
      results[i] = std::accumulate(first + 1, first + sums_per_result, *first);
    }
    return result;
  }

  // Returns an undefined tensor if a square may have overflowed or vanished in f32, as it would not in stock's wider
  // sums.
  Tensor sum_of_squares(const Expression& terms) const {
    // f32 is normal from 1.2e-38 to 3.4e38. Above this mean, squares that are subnormal do not count.
    constexpr double kLeastMeanSquare = 1e-30, kLargestSum = 1e38;
    const Tensor sums = sum_of(step(grid, at::kFloat, Op::multiply, {terms, terms}));
    const auto [least, most] = sums.aminmax();
    return least.item<double>() > kLeastMeanSquare * count && most.item<double>() < kLargestSum ? sums : Tensor();
  }

  // Gives sums the dtype and the sizes of the operator's result.
  Tensor as_result(const Tensor& sums, at::ScalarType dtype) const {
    at::DimVector sizes;
    for (size_t d = 0; d < kept_sizes_.size(); d++) {
      if (keeps_dims_ || !is_reduced_[d]) sizes.push_back(kept_sizes_[d]);
    }
    const Tensor converted = sums.scalar_type() == at::kDouble
                                 ? channel_tensor({sums.const_data_ptr<double>(), size_t(sums.numel())}, dtype)
                                 : sums.to(dtype);
    return restrided(converted, sizes, contiguous_strides(sizes), 0);
  }

  Expression values;  // of x; null if the kernels cannot do this reduction
  Grid grid;
  int64_t count = 0;  // of the terms in one sum

 private:
  bool reduces_channels() const { return is_reduced_[grid.channel_dim()]; }

  const bool keeps_dims_;
  Dimensions is_reduced_;
  at::DimVector kept_sizes_;  // the result's, with a 1 for each reduced dimension
  bool reduces_all_pixels_ = true;
};

// Arguments: x, perhaps the dimensions and whether to keep them, and the result's dtype.
template <bool Averages>
Results sum_or_mean(const CapturedCall& call) {
  const Tensor& x = call.tensors[0];
  const auto dtype = call.arguments.back().toOptional<at::ScalarType>().value_or(x.scalar_type());
  if (dtype != at::kFloat && dtype != x.scalar_type()) return {};
  const bool has_dims = call.arguments.size() == 4;
  if (has_dims && !call.arguments[1].isNone() && !call.arguments[1].isIntList()) return {};
  const BelowAutogradGuard below_autograd;
  const Reduction reduction(x, has_dims ? call.arguments[1] : c10::IValue(), has_dims && call.arguments[2].toBool());
  if (!reduction.values) return {};
  const Tensor sums = reduction.sum_of(reduction.values);
  if (Averages) sums.div_(reduction.count);
  return {reduction.as_result(sums, dtype)};
}

// Arguments: x, the dimensions, the correction, and whether to keep the dimensions.
template <bool TakesRoot, bool GivesMean>
Results variance_or_deviation(const CapturedCall& call) {
  const Tensor& x = call.tensors[0];
  const BelowAutogradGuard below_autograd;
  const Reduction reduction(x, call.arguments[1], call.arguments[3].toBool());
  const double divisor = reduction.count - (call.arguments[2].isNone() ? 1 : call.arguments[2].toScalar().toDouble());
  if (!reduction.values || !(divisor > 0)) return {};
  const Tensor mean = reduction.sum_of(reduction.values).div_(reduction.count);
  const Expression rounded_mean = fitted(buffer(mean.to(at::kFloat)), reduction.grid);
  const Expression centred = step(reduction.grid, at::kFloat, Op::subtract, {reduction.values, rounded_mean});
  const Tensor squares = reduction.sum_of_squares(centred);
  if (!squares.defined()) return {};
  // The centred values do not add up to exactly zero, because the mean was rounded.
  const Tensor residue = reduction.sum_of(centred);
  const Tensor variance = (squares - residue * residue / reduction.count).clamp_min_(0).div_(divisor);
  Results results{reduction.as_result(TakesRoot ? variance.sqrt() : variance, x.scalar_type())};
  if (GivesMean) results.push_back(reduction.as_result(mean, x.scalar_type()));
  return results;
}

// Arguments: x, the order, the dimensions, whether to keep them, and the dtype.
Results vector_norm(const CapturedCall& call) {
  const Tensor& x = call.tensors[0];
  const c10::Scalar order = call.arguments[1].toScalar();
  if ((!order.equal(1) && !order.equal(2)) || !call.arguments[4].isNone()) return {};
  const BelowAutogradGuard below_autograd;
  const Reduction reduction(x, call.arguments[2], call.arguments[3].toBool());
  if (!reduction.values) return {};
  if (order.equal(1)) {
    const Tensor sums = reduction.sum_of(step(reduction.grid, at::kFloat, Op::abs, reduction.values));
    return {reduction.as_result(sums, x.scalar_type())};
  }
  const Tensor squares = reduction.sum_of_squares(reduction.values);
  if (!squares.defined()) return {};
  return {reduction.as_result(squares.sqrt_(), x.scalar_type())};
}

const RegisterCaptures reduction_captures{
    {"sum", sum_or_mean</*Averages=*/false>},
    {"mean", sum_or_mean</*Averages=*/true>},
    {"var", variance_or_deviation</*TakesRoot=*/false, /*GivesMean=*/false>},
    {"std", variance_or_deviation</*TakesRoot=*/true, /*GivesMean=*/false>},
    {"var_mean", variance_or_deviation</*TakesRoot=*/false, /*GivesMean=*/true>},
    {"std_mean", variance_or_deviation</*TakesRoot=*/true, /*GivesMean=*/true>},
    {"linalg_vector_norm", vector_norm},
};

// A mean's gradient repeats a few values. It gets stock's strides, but those values are all the memory that it has.
class MeanBackward final : public KernelNode {
 public:
  MeanBackward(const Tensor& x, at::DimVector kept_sizes)
      : KernelNode("mean", x), sizes_(x.sizes()), kept_sizes_(std::move(kept_sizes)) {}

 private:
  int64_t count() const { return c10::multiply_integers(sizes_) / c10::multiply_integers(kept_sizes_); }

  variable_list gradients(Tensor grad, const variable_list& saved) override {
    if (kExpandsMeanGradient) return dense_gradients(grad, saved);
    const Tensor unsqueezed = grad.reshape(kept_sizes_);
    const Tensor divided = values_of(unsqueezed).div(count());
    const Tensor expanded = restrided(divided, sizes_, divided.expand(sizes_).strides(), 0);
    return {lazy(expanded, pointwise_strides(unsqueezed.expand(sizes_)))};
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list&) override {
    if (kExpandsMeanGradient) return {grad.div(count()).reshape(kept_sizes_).expand(sizes_)};
    return {grad.reshape(kept_sizes_).expand(sizes_).div(count())};
  }

  Terms terms(size_t, int64_t, const Tensor&, const variable_list&) const override { return {}; }

  const at::DimVector sizes_, kept_sizes_;
};

// `mean` over some dimensions, and an adaptive average pool with one result. The route has no name in reports, because
// the captured `mean` that it calls traces and verifies itself.
class Mean final : public Route {
 public:
  explicit Mean(const RouteCall& call) : Route(call, nullptr, Saves::other_tensors) {}

  Acceptance accepts() override {
    if (is_pool_ && (x_.dim() != rank + 2 || arguments[1].toDimVector() != at::DimVector(rank, 1))) return "";
    if (!is_pool_ && (arguments[1].isNone() || arguments[1].toListRef().empty() || !arguments[3].isNone()))
      return "over all dimensions, or to another dtype";
    if (!needs_history(x_) || !is_f32_or_bf16(x_) || x_.numel() < kSmallestActivation)
      return "not a large activation in training";
    return may_choose() && !is_reordered_image(x_) ? "not channels-last" : nullptr;
  }

 private:
  Tensor run() override {
    const at::DimVector dims = is_pool_ ? at::DimVector{2, 3} : arguments[1].toDimVector();
    const Dimensions is_reduced = at::dim_list_to_bitset(dims, x_.dim());
    at::DimVector kept_sizes(x_.sizes());
    for (int64_t d = 0; d < x_.dim(); d++) {
      if (is_reduced[d]) kept_sizes[d] = 1;
    }
    Tensor result;
    {
      const BelowAutogradGuard below_autograd;
      result = x_.mean(dims, /*keepdim=*/is_pool_ || arguments[2].toBool());
    }
    if (is_pool_) result = presented(values_of(result), suggested_strides(kept_sizes, x_));
    c10::make_intrusive<MeanBackward>(x_, kept_sizes)->attach(result);
    return result;
  }

  const Tensor& x_ = arguments[0].toTensor();
  const bool is_pool_ = rank > 0;
};

const RegisterRoute<Mean> mean_route("mean");

}  // namespace
}  // namespace mkldnn_ext
