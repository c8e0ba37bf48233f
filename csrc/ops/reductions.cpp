// Sums and what is made of them. They evaluate their operand as they read it, and never write it.
#include <ATen/WrapDimUtilsMulti.h>

#include "dispatch/operator_table.h"
#include "ops/node.h"
#include "torch_versions.h"

namespace mkldnn_ext {
namespace {

using kernels::Op;
using Dimensions = std::bitset<at::dim_bitset_size>;

// A reduction over all of a grid's pixels, or over its channels alone.
class Reduction {
 public:
  // `dims` is None or empty for all of them.
  Reduction(const Tensor& x, const c10::IValue& dims, bool keeps_dims) : keeps_dims_(keeps_dims) {
    if (!is_f32_or_bf16(x) || x.dim() < 2 || !is_lazy(x)) return;
    const bool all = dims.isNone() || dims.toListRef().empty();
    reduced_ = all ? Dimensions().set() : at::dim_list_to_bitset(dims.toDimVector(), x.dim());
    Expression operand = expression_of(x);
    const auto order = order_of(operand);
    if (!order) return;
    grid = {at::DimVector(x.sizes()), *order};
    bool some_pixels = false;
    for (int64_t d = 0; d < x.dim(); d++) {
      kept_sizes_.push_back(reduced_[d] ? 1 : x.size(d));
      if (d == 0 || d == grid.channel_dim() || x.size(d) == 1) continue;
      some_pixels |= reduced_[d], all_pixels_ &= reduced_[d];
    }
    count = grid.numel() / c10::multiply_integers(kept_sizes_);
    if (grid.pixels() == 1 && !reduced_[0]) all_pixels_ = false;
    if (!all_pixels_ && (some_pixels || count != grid.channels() || !reduced_[grid.channel_dim()])) return;
    if (all_pixels_ && !reduced_[0] && grid.has_tiny_samples()) return;
    values = fitted(std::move(operand), grid);
    if (values && values->sizes() != grid.sizes) values = nullptr;
    if (values) make_room(values);
  }

  // With a size of 1 in each reduced dimension, in f32 or float64.
  Tensor sum_of(const Expression& terms) const {
    if (!all_pixels_) return pixel_sums(terms, grid);
    const std::vector<double> sums = channel_sums(terms, grid, !reduced_[0]);
    Tensor result = pooled({std::ssize(sums) / grid.channels(), grid.channels()}, at::kDouble);
    std::ranges::copy(sums, result.mutable_data_ptr<double>());
    return (reduced_[grid.channel_dim()] ? result.sum(1) : result).view(kept_sizes_);
  }

  // Undefined if a square may have overflowed or vanished, as it would not in stock's wider sums.
  Tensor sum_of_squares(const Expression& terms) const {
    const Tensor sums = sum_of(step(grid, at::kFloat, Op::multiply, {terms, terms}));
    const auto [least, most] = sums.aminmax();
    return least.item<double>() > 1e-30 * count && most.item<double>() < 1e38 ? sums : Tensor();
  }

  Tensor finish(const Tensor& kept, at::ScalarType dtype) const {
    at::DimVector sizes;
    for (size_t d = 0; d < kept_sizes_.size(); d++) {
      if (keeps_dims_ || !reduced_[d]) sizes.push_back(kept_sizes_[d]);
    }
    return restrided(kept.to(dtype), sizes, contiguous_strides(sizes), 0);
  }

  Expression values;  // null if kernels cannot do it
  Grid grid;
  int64_t count = 0;  // of the terms in one sum

 private:
  const bool keeps_dims_;
  Dimensions reduced_;
  at::DimVector kept_sizes_;
  bool all_pixels_ = true;
};

// Arguments: x, perhaps the dimensions and whether to keep them, and the result's dtype.
Results sum_or_mean(const CapturedCall& call, bool averages) {
  const Tensor& x = call.tensors[0];
  const auto dtype = call.a.back().toOptional<at::ScalarType>().value_or(x.scalar_type());
  const bool has_dims = call.a.size() == 4;
  if ((dtype != at::kFloat && dtype != x.scalar_type()) || (has_dims && !call.a[1].isNone() && !call.a[1].isIntList()))
    return {};
  const BelowAutogradGuard below_autograd;
  const Reduction r(x, has_dims ? call.a[1] : c10::IValue(), has_dims && call.a[2].toBool());
  if (!r.values) return {};
  const Tensor sums = r.sum_of(r.values);
  return {r.finish(averages ? sums.div_(r.count) : sums, dtype)};
}

// Arguments: x, the dimensions, the correction, and whether to keep the dimensions.
Results spread(const CapturedCall& call, bool takes_root, bool gives_mean) {
  if (call.rule.name.overload_name != "correction") return {};
  const Tensor& x = call.tensors[0];
  const BelowAutogradGuard below_autograd;
  const Reduction r(x, call.a[1], call.a[3].toBool());
  const double divisor = r.count - (call.a[2].isNone() ? 1 : call.a[2].toScalar().toDouble());
  if (!r.values || !(divisor > 0)) return {};
  const Tensor mean = r.sum_of(r.values).div_(r.count), centre = mean.to(at::kFloat);
  const Expression centred = step(r.grid, at::kFloat, Op::subtract, {r.values, fitted(buffer(centre), r.grid)});
  const Tensor squares = r.sum_of_squares(centred);
  if (!squares.defined()) return {};
  // Rounding the mean has moved the centre.
  const Tensor shift = r.sum_of(centred), variance = (squares - shift * shift / r.count).clamp_min_(0).div_(divisor);
  Results results{r.finish(takes_root ? variance.sqrt() : variance, x.scalar_type())};
  if (gives_mean) results.push_back(r.finish(mean, x.scalar_type()));
  return results;
}

// Arguments: x, the order, the dimensions, whether to keep them, and the dtype.
Results vector_norm(const CapturedCall& call) {
  const Tensor& x = call.tensors[0];
  const c10::Scalar order = call.a[1].toScalar();
  if ((!order.equal(1) && !order.equal(2)) || !call.a[4].isNone()) return {};
  const BelowAutogradGuard below_autograd;
  const Reduction r(x, call.a[2], call.a[3].toBool());
  if (!r.values) return {};
  if (order.equal(1)) return {r.finish(r.sum_of(step(r.grid, at::kFloat, Op::abs, r.values)), x.scalar_type())};
  const Tensor squares = r.sum_of_squares(r.values);
  return squares.defined() ? Results{r.finish(squares.sqrt_(), x.scalar_type())} : Results{};
}

const RegisterCaptures reduction_captures{
    {"sum", [](const CapturedCall& call) { return sum_or_mean(call, false); }},
    {"mean", [](const CapturedCall& call) { return sum_or_mean(call, true); }},
    {"var", [](const CapturedCall& call) { return spread(call, false, false); }},
    {"std", [](const CapturedCall& call) { return spread(call, true, false); }},
    {"var_mean", [](const CapturedCall& call) { return spread(call, false, true); }},
    {"std_mean", [](const CapturedCall& call) { return spread(call, true, true); }},
    {"linalg_vector_norm", vector_norm},
};

// A mean's gradient has stock's strides, over a view of the few values that it repeats.
class MeanBackward final : public KernelNode {
 public:
  MeanBackward(const Tensor& x, at::DimVector kept)
      : KernelNode("mean", x), sizes_(x.sizes()), kept_sizes_(std::move(kept)) {}

 private:
  int64_t count() const { return c10::multiply_integers(sizes_) / c10::multiply_integers(kept_sizes_); }

  variable_list gradients(Tensor grad, const variable_list& saved) override {
    if (kExpandsMeanGradient) return dense_gradients(grad, saved);
    const Tensor kept = grad.reshape(kept_sizes_), share = values_of(kept).div(count());
    return {lazy(restrided(share, sizes_, share.expand(sizes_).strides(), 0), pointwise_strides(kept.expand(sizes_)))};
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list&) override {
    if (kExpandsMeanGradient) return {grad.div(count()).reshape(kept_sizes_).expand(sizes_)};
    return {grad.reshape(kept_sizes_).expand(sizes_).div(count())};
  }

  Terms terms(size_t, int64_t, const Tensor&, const variable_list&) const override { return {}; }

  const at::DimVector sizes_, kept_sizes_;
};

// `mean` over some dimensions, and an adaptive average pool with one result. The captured `mean` traces and verifies.
class Mean final : public Route {
 public:
  explicit Mean(const RouteCall& call) : Route(call, nullptr, Saves::own) {}

  Acceptance accepts() override {
    if (is_pool_ && (x_.dim() != rank + 2 || a[1].toDimVector() != at::DimVector(rank, 1))) return "";
    if (!is_pool_ && (a[1].isNone() || a[1].toListRef().empty() || !a[3].isNone()))
      return "over all dimensions, or to another dtype";
    if (!needs_history(x_) || !is_f32_or_bf16(x_) || x_.numel() < kSmallestActivation)
      return "not a large activation in training";
    return may_choose() && !is_reordered_image(x_) ? "not channels-last" : nullptr;
  }

 private:
  Tensor run() override {
    const at::DimVector dims = is_pool_ ? at::DimVector{2, 3} : a[1].toDimVector();
    const Dimensions reduced = at::dim_list_to_bitset(dims, x_.dim());
    at::DimVector kept(x_.sizes());
    for (int64_t d = 0; d < x_.dim(); d++) kept[d] = reduced[d] ? 1 : kept[d];
    Tensor result;
    {
      const BelowAutogradGuard below_autograd;
      result = x_.mean(dims, is_pool_ || a[2].toBool());
    }
    if (is_pool_) result = presented(values_of(result), suggested_strides(kept, x_));
    c10::make_intrusive<MeanBackward>(x_, kept)->attach(result);
    return result;
  }

  const Tensor& x_ = a[0].toTensor();
  const bool is_pool_ = rank > 0;
};

const RegisterRoute<Mean> mean_route("mean");

}  // namespace
}  // namespace mkldnn_ext
