// Average pooling, interpolation and mirrored padding. Each is a stencil for each axis, and one kernel runs them all.
#include <ATen/native/AdaptivePooling.h>
#include <ATen/native/Pool.h>
#include <ATen/native/UpSample.h>

#include "ops/node.h"
#include "ops/window_arguments.h"
#include "torch_versions.h"

namespace mkldnn_ext {
namespace {

using kernels::Stencil;

struct Stencils {
  std::array<Stencil, 3> axes = {};
  bool follows_gradient = false;  // stock gives the input's gradient the memory format of the result's
  bool is_mean = false;           // it averages all pixels, and stock computes it as a `mean`
};

class ResamplingBackward final : public KernelNode {
 public:
  ResamplingBackward(const char* name, const RouteCall& call, Stencils stencils)
      : KernelNode(name, call.arguments[0].toTensor()),
        stock_(call, 1),
        x_sizes_(call.arguments[0].toTensor().sizes()),
        stencils_(std::move(stencils)) {}

 private:
  variable_list gradients(Tensor grad, const variable_list&) override {
    if (kExpandsMeanGradient && stencils_.is_mean)
      return {grad.div(c10::multiply_integers(x_sizes_) / grad.numel()).expand(x_sizes_)};
    const Strides strides =
        stencils_.follows_gradient ? suggested_strides(x_sizes_, grad) : contiguous_strides(x_sizes_);
    Tensor result = pooled_channels_last(x_sizes_, grad.scalar_type());
    const kernels::Image image = image_of(result);
    const auto along = [&](int d) { return stencils_.axes[d].transposed(image.size[d]); };
    kernels::table().resample(Reader(consume(grad)).input(), {along(0), along(1), along(2)}, image);
    return {lazy(std::move(result), strides)};
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list&) override {
    return differentiate(grad, {pooled(x_sizes_, at::kFloat).zero_()}, stock_);
  }

  Terms terms(size_t, int64_t, const Tensor&, const variable_list&) const override { return {}; }

  const RepeatableCall stock_;
  const at::DimVector x_sizes_;
  const Stencils stencils_;
};

// The base of the routes below. Each sets the stencils in its `accepts`.
class Resampling : public Route {
 protected:
  Resampling(const RouteCall& call, const char* name) : Route(call, name, Saves::other_tensors) {}

  // Returns why the kernel cannot take the input, or null. Only an input with contiguous strides is taken, because the
  // strides of stock's results for others differ between its kernels. Those have their memory in such an order already.
  const char* check_input(int64_t axes, bool autocast_widens = false) {
    if (x_.dim() != axes + 2 || axes < 1 || axes > 3 || !is_f32_or_bf16(x_) || x_.numel() == 0 || x_.size(1) < 8 ||
        !x_.is_contiguous() || x_.numel() == x_.size(0) * x_.size(1) || (may_choose() && !is_reordered_image(x_))) {
      return "not a kernel's result with 8 channels or more";
    }
    // The kernel's axes that the tensor lacks have one position, which is copied.
    for (int64_t axis = 0; axis < 3 - axes; axis++) {
      stencils_.axes[axis].add(0, 1);
      stencils_.axes[axis].end_result();
    }
    return autocast_widens && route_state.autocast ? "autocast changes the dtype" : nullptr;
  }

  // Builds the stencil of spatial dimension d, by calling add_taps(result, stencil) for each of that many results.
  template <class F>
  void set_stencil(int64_t d, int64_t results, F add_taps) {
    Stencil& stencil = stencils_.axes[kernel_axis(d, x_.dim() - 2)];
    result_sizes_[d + 2] = results;
    for (int64_t i = 0; i < results; i++) {
      add_taps(i, stencil);
      stencil.end_result();
    }
  }

  const Tensor& x_ = arguments[0].toTensor();
  Stencils stencils_;

 private:
  Tensor run() override {
    Tensor result = pooled_channels_last(result_sizes_, x_.scalar_type());
    kernels::table().resample(Reader(readable(expression_of(x_))).input(), stencils_.axes, image_of(result));
    result = lazy(std::move(result), contiguous_strides(result_sizes_));
    const RouteCall& call = *this;
    if (needs_history(x_)) c10::make_intrusive<ResamplingBackward>(name_, call, std::move(stencils_))->attach(result);
    return result;
  }

  Terms terms() const override {
    return {root_mean_square(exact_values(x_)) * c10::multiply_integers(result_sizes_) / x_.numel() / 8};
  }

  at::DimVector result_sizes_{x_.sizes()};
};

// Arguments: x, the kernel, the stride, the padding, ceil_mode, count_include_pad, and perhaps divisor_override.
struct AveragePool final : Resampling {
  explicit AveragePool(const RouteCall& call) : Resampling(call, "avg_pool") {}

  Acceptance accepts() override {
    if (const char* reason = check_input(rank, /*autocast_widens=*/rank == 3)) return reason;
    if (arguments.size() > 6 && !arguments[6].isNone()) return "the divisor is overridden";
    const auto window = pooling_window(arguments, rank, /*has_dilation=*/false, INT32_MAX);
    if (!window) return "the window is invalid";
    const bool ceil_mode = arguments[4].toBool(), counts_padding = arguments[5].toBool();
    for (int64_t d = 0; d < rank; d++) {
      const int64_t size = x_.size(d + 2);
      const int64_t axis = kernel_axis(d, rank);
      const int64_t kernel = window->kernel[axis], stride = window->stride[axis], padding = window->padding[axis];
      if (padding > kernel / 2 || kernel > size) return "the window is invalid or larger than the input";
      const int64_t results =
          at::native::pooling_output_shape<int64_t>(size, kernel, padding, stride, /*dilation=*/1, ceil_mode);
      set_stencil(d, results, [&](int64_t i, Stencil& stencil) {
        const kernels::Range with_padding =
            kernels::overlap({i * stride - padding, kernel}, {-padding, size + 2 * padding});
        const kernels::Range inside = kernels::overlap(with_padding, {0, size});
        stencil.add_window(inside, (counts_padding ? with_padding : inside).count);
      });
    }
    return {};
  }
};

// Arguments: x and the result's size.
struct AdaptiveAveragePool final : Resampling {
  explicit AdaptiveAveragePool(const RouteCall& call) : Resampling(call, "avg_pool") {}

  Acceptance accepts() override {
    const at::DimVector results = arguments[1].toDimVector();
    if (const char* reason = check_input(rank, /*autocast_widens=*/rank == 3)) return reason;
    if (std::ssize(results) != rank || std::ranges::min(results) < 1 || std::ranges::max(results) > INT32_MAX)
      return "the size is invalid";
    stencils_.is_mean = std::ranges::max(results) == 1;
    if (rank == 2 && stencils_.is_mean) return "";  // the result has other strides
    for (int64_t d = 0; d < rank; d++) {
      set_stencil(d, results[d], [&](int64_t i, Stencil& stencil) {
        const int64_t first = at::native::start_index(i, results[d], x_.size(d + 2));
        const int64_t end = at::native::end_index(i, results[d], x_.size(d + 2));
        stencil.add_window({first, end - first}, end - first);
      });
    }
    return {};
  }
};

enum class InterpolationMode { nearest, nearest_exact, linear, cubic };

// Arguments: the input, the result's size, whether to align corners unless it takes the nearest, and the factors.
template <InterpolationMode Mode>
struct Interpolation final : Resampling {
  explicit Interpolation(const RouteCall& call) : Resampling(call, "upsample") {}
  static constexpr bool kTakesNearest = Mode == InterpolationMode::nearest || Mode == InterpolationMode::nearest_exact;

  Acceptance accepts() override {
    if (const char* reason = check_input(rank)) return reason;
    stencils_.follows_gradient =
        (rank == 2 && Mode != InterpolationMode::cubic) || (rank == 3 && Mode == InterpolationMode::linear);
    const c10::IValue& sizes = arguments[1];
    const c10::IValue& factors = arguments.back();
    if (sizes.isNone() == factors.isNone() || std::ssize((sizes.isNone() ? factors : sizes).toListRef()) != rank)
      return "the size is invalid";
    for (int64_t d = 0; d < rank; d++) {
      const int64_t size = x_.size(d + 2);
      const double exact = sizes.isNone() ? factors.toListRef()[d].toDouble() * size : sizes.toListRef()[d].toInt();
      if (!(exact >= 1 && exact <= INT32_MAX) || exact != std::floor(exact)) return "the size is invalid or rounded";
      const int64_t results = exact;
      // At other ratios, torch's kernels round the nearest position in several ways.
      if (kTakesNearest && results % size) return "the factor is not a whole number";
      set_stencil(d, results, [&](int64_t i, Stencil& stencil) { add_taps(i, size, results, stencil); });
    }
    return {};
  }

  // Adds the taps of result i, by the functions that torch's kernels use.
  void add_taps(int64_t i, int64_t size, int64_t results, Stencil& stencil) const {
    using namespace at::native;
    if (kTakesNearest) {
      const auto nearest = Mode == InterpolationMode::nearest ? nearest_idx : nearest_exact_idx;
      stencil.add(nearest(i, size, results, std::nullopt), 1);
      return;
    }
    const bool aligns_corners = arguments[2].toBool();
    const double ratio = area_pixel_compute_scale<double>(size, results, aligns_corners, std::nullopt);
    if (Mode == InterpolationMode::cubic) {
      const double position = area_pixel_compute_source_index(ratio, i, aligns_corners, /*cubic=*/true);
      const int64_t before = std::floor(position);
      double weights[4];
      get_cubic_upsample_coefficients(weights, position - before);
      for (int tap = 0; tap < 4; tap++) stencil.add(std::clamp<int64_t>(before - 1 + tap, 0, size - 1), weights[tap]);
      return;
    }
    int64_t first, second;
    double first_weight, second_weight;
    compute_source_index_and_lambda(first, second, first_weight, second_weight, ratio, i, size, results,
                                    aligns_corners);
    stencil.add_between(first, second, second_weight);
  }
};

// `pad` in the modes "reflect" and "replicate". Arguments: x, the amounts, the mode and the value.
struct PadFromInside final : Resampling {
  explicit PadFromInside(const RouteCall& call) : Resampling(call, "pad") {}

  Acceptance accepts() override {
    const std::string_view mode = arguments[2].toStringView();
    if (mode != "reflect" && mode != "replicate") return mode == "constant" ? "" : "the mode is circular or unknown";
    const at::DimVector amounts = arguments[1].toDimVector();
    const int64_t axes = amounts.size() / 2;
    if (const char* reason = check_input(axes, /*autocast_widens=*/x_.scalar_type() != at::kFloat)) return reason;
    if (amounts.size() % 2 || std::ranges::min(amounts) < 0 || !arguments[3].isNone())
      return "it crops, or is given a value";
    for (int64_t d = 0; d < axes; d++) {
      const int64_t last = x_.size(d + 2) - 1;
      const int64_t pair = axes - 1 - d;  // the amounts begin with the last dimension
      const int64_t before = amounts[2 * pair], after = amounts[2 * pair + 1];
      if (std::max(before, after) > last) return "the padding is as wide as the input";
      set_stencil(d, before + last + 1 + after, [&](int64_t i, Stencil& stencil) {
        const int64_t position = i - before;
        const int64_t reflected = last - std::abs(last - std::abs(position));
        stencil.add(mode == "reflect" ? reflected : std::clamp<int64_t>(position, 0, last), 1);
      });
    }
    return {};
  }
};

const RegisterRoute<AveragePool> average_pool_route("average_pool");
const RegisterRoute<AdaptiveAveragePool> adaptive_average_pool_route("adaptive_average_pool");
const RegisterRoute<Interpolation<InterpolationMode::nearest>> nearest_route("nearest");
const RegisterRoute<Interpolation<InterpolationMode::nearest_exact>> nearest_exact_route("nearest_exact");
const RegisterRoute<Interpolation<InterpolationMode::linear>> linear_interpolation_route("linear_interpolation");
const RegisterRoute<Interpolation<InterpolationMode::cubic>> cubic_interpolation_route("cubic_interpolation");
const RegisterRoute<PadFromInside> pad_from_inside_route("pad_from_inside");

}  // namespace
}  // namespace mkldnn_ext
