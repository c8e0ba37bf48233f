// Average pooling, interpolation and mirrored padding. Each is a stencil for each axis, and one kernel runs them all.
#include <ATen/native/AdaptivePooling.h>
#include <ATen/native/Pool.h>
#include <ATen/native/UpSample.h>

#include "ops/node.h"
#include "torch_versions.h"

namespace mkldnn_ext {
namespace {

using kernels::Stencil;

struct Stencils {
  std::array<Stencil, 3> axes = {};
  bool follows_gradient = false;  // stock orders the input's gradient like the result's
  bool is_mean = false;           // of all pixels, as which stock computes it
};

class ResamplingBackward final : public KernelNode {
 public:
  ResamplingBackward(const char* name, const RouteCall& call, Stencils stencils)
      : KernelNode(name, call.a[0].toTensor()),
        stock_(call, 1),
        sizes_(call.a[0].toTensor().sizes()),
        stencils_(std::move(stencils)) {}

 private:
  variable_list gradients(Tensor given, const variable_list&) override {
    if (kExpandsMeanGradient && stencils_.is_mean)
      return {given.div(c10::multiply_integers(sizes_) / given.numel()).expand(sizes_)};
    const Strides strides = stencils_.follows_gradient ? suggested_strides(sizes_, given) : contiguous_strides(sizes_);
    Tensor result = pooled_channels_last(sizes_, given.scalar_type());
    const kernels::Image image = image_of(result);
    const auto along = [&](int d) { return stencils_.axes[d].transposed(image.size[d]); };
    kernels::table().resample(Reader(consume(given)).input(), {along(0), along(1), along(2)}, image);
    return {lazy(std::move(result), strides)};
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list&) override {
    return differentiate(grad, {pooled(sizes_, at::kFloat).zero_()}, stock_);
  }

  Terms terms(size_t, int64_t, const Tensor&, const variable_list&) const override { return {}; }

  const RepeatableCall stock_;
  const at::DimVector sizes_;
  const Stencils stencils_;
};

// Each kind's `accepts` sets the stencils.
class Resampling : public Route {
 protected:
  Resampling(const RouteCall& call, const char* name) : Route(call, name, Saves::own) {}

  // Stock's strides for other orders differ between its kernels. It runs those on their own memory, at no loss.
  const char* obstacle(int64_t axes, bool autocast_widens = false) {
    if (x_.dim() != axes + 2 || axes < 1 || axes > 3 || !is_f32_or_bf16(x_) || x_.numel() == 0 || x_.size(1) < 8 ||
        !x_.is_contiguous() || x_.numel() == x_.size(0) * x_.size(1) || (may_choose() && !is_reordered_image(x_))) {
      return "not a kernel's result with 8 channels or more";
    }
    for (int64_t d = 0; d < 3 - axes; d++) stencils_.axes[d].add(0, 1), stencils_.axes[d].end_result();
    return autocast_widens && route_state.autocast ? "autocast changes the dtype" : nullptr;
  }

  // Calls taps(result, stencil) for each of that many results along spatial dimension d.
  template <class F>
  void set(int64_t d, int64_t results, F taps) {
    Stencil& stencil = stencils_.axes[d + 5 - sizes_.size()];
    sizes_[d + 2] = results;
    for (int64_t i = 0; i < results; i++) taps(i, stencil), stencil.end_result();
  }

  const Tensor& x_ = a[0].toTensor();
  Stencils stencils_;

 private:
  Tensor run() override {
    Tensor result = pooled_channels_last(sizes_, x_.scalar_type());
    kernels::table().resample(Reader(readable(expression_of(x_))).input(), stencils_.axes, image_of(result));
    result = lazy(std::move(result), contiguous_strides(sizes_));
    const RouteCall& call = *this;
    if (needs_history(x_)) c10::make_intrusive<ResamplingBackward>(name_, call, std::move(stencils_))->attach(result);
    return result;
  }

  Terms terms() const override {
    return {root_mean_square(exact_values(x_)) * c10::multiply_integers(sizes_) / x_.numel() / 8};
  }

  at::DimVector sizes_{x_.sizes()};  // of the result
};

struct AveragePool final : Resampling {
  explicit AveragePool(const RouteCall& call) : Resampling(call, "avg_pool") {}

  Acceptance accepts() override {
    if (const char* reason = obstacle(rank, rank == 3)) return reason;
    if (a.size() > 6 && !a[6].isNone()) return "the divisor is overridden";
    std::array<at::DimVector, 3> lists;  // kernel, stride, padding
    for (int i = 0; i < 3; i++) {
      lists[i] = i == 1 && a[2].toListRef().empty() ? lists[0] : a[i + 1].toDimVector();
      if (lists[i].size() == 1) lists[i].assign(rank, int64_t{lists[i][0]});
      if (std::ssize(lists[i]) != rank || std::ranges::min(lists[i]) < (i < 2) ||
          std::ranges::max(lists[i]) > INT32_MAX)
        return "the window is invalid";
    }
    for (int64_t d = 0; d < rank; d++) {
      const int64_t size = x_.size(d + 2), kernel = lists[0][d], stride = lists[1][d], padding = lists[2][d];
      if (padding > kernel / 2 || kernel > size) return "the window is invalid or larger than the input";
      const int64_t results =
          at::native::pooling_output_shape<int64_t>(size, kernel, padding, stride, 1, a[4].toBool());
      set(d, results, [&](int64_t i, Stencil& stencil) {
        const kernels::Range window = kernels::overlap({i * stride - padding, kernel}, {-padding, size + 2 * padding});
        const kernels::Range inside = kernels::overlap(window, {0, size});
        stencil.add_window(inside, (a[5].toBool() ? window : inside).count);
      });
    }
    return {};
  }
};

struct AdaptiveAveragePool final : Resampling {
  explicit AdaptiveAveragePool(const RouteCall& call) : Resampling(call, "avg_pool") {}

  Acceptance accepts() override {
    const at::DimVector results = a[1].toDimVector();
    if (const char* reason = obstacle(rank, rank == 3)) return reason;
    if (std::ssize(results) != rank || std::ranges::min(results) < 1 || std::ranges::max(results) > INT32_MAX)
      return "the size is invalid";
    stencils_.is_mean = std::ranges::max(results) == 1;
    if (rank == 2 && stencils_.is_mean) return "";  // the result has other strides
    for (int64_t d = 0; d < rank; d++) {
      set(d, results[d], [&](int64_t i, Stencil& stencil) {
        const int64_t first = at::native::start_index(i, results[d], x_.size(d + 2)),
                      end = at::native::end_index(i, results[d], x_.size(d + 2));
        stencil.add_window({first, end - first}, end - first);
      });
    }
    return {};
  }
};

enum class Mode { nearest, nearest_exact, linear, cubic };

// Arguments: the input, the result's size, whether to align corners unless it takes the nearest, and the factors.
template <Mode M>
struct Interpolation final : Resampling {
  explicit Interpolation(const RouteCall& call) : Resampling(call, "upsample") {}
  static constexpr bool kTakesNearest = M == Mode::nearest || M == Mode::nearest_exact;

  Acceptance accepts() override {
    if (const char* reason = obstacle(rank)) return reason;
    stencils_.follows_gradient = (rank == 2 && M != Mode::cubic) || (rank == 3 && M == Mode::linear);
    const c10::IValue &sizes = a[1], &factors = a.back();
    if (sizes.isNone() == factors.isNone() || std::ssize((sizes.isNone() ? factors : sizes).toListRef()) != rank)
      return "the size is invalid";
    for (int64_t d = 0; d < rank; d++) {
      const int64_t size = x_.size(d + 2);
      const double exact = sizes.isNone() ? factors.toListRef()[d].toDouble() * size : sizes.toListRef()[d].toInt();
      if (!(exact >= 1 && exact <= INT32_MAX) || exact != std::floor(exact)) return "the size is invalid or rounded";
      const int64_t results = exact;
      // At other ratios, torch's kernels round the nearest position in several ways.
      if (kTakesNearest && results % size) return "the factor is not a whole number";
      set(d, results, [&](int64_t i, Stencil& stencil) {
        using namespace at::native;
        if (kTakesNearest)
          return stencil.add((M == Mode::nearest ? nearest_idx : nearest_exact_idx)(i, size, results, std::nullopt), 1);
        const double ratio = area_pixel_compute_scale<double>(size, results, a[2].toBool(), std::nullopt);
        if (M == Mode::cubic) {
          const double position = area_pixel_compute_source_index(ratio, i, a[2].toBool(), /*cubic=*/true);
          const int64_t before = std::floor(position);
          double weights[4];
          get_cubic_upsample_coefficients(weights, position - before);
          for (int tap = 0; tap < 4; tap++)
            stencil.add(std::clamp<int64_t>(before - 1 + tap, 0, size - 1), weights[tap]);
          return;
        }
        int64_t first, second;
        double first_weight, second_weight;
        compute_source_index_and_lambda(first, second, first_weight, second_weight, ratio, i, size, results,
                                        a[2].toBool());
        stencil.add_between(first, second, second_weight);
      });
    }
    return {};
  }
};

// The modes "reflect" and "replicate".
struct PadFromInside final : Resampling {
  explicit PadFromInside(const RouteCall& call) : Resampling(call, "pad") {}

  Acceptance accepts() override {
    const std::string_view mode = a[2].toStringView();
    if (mode != "reflect" && mode != "replicate") return mode == "constant" ? "" : "the mode is circular or unknown";
    const at::DimVector amounts = a[1].toDimVector();
    const int64_t axes = amounts.size() / 2;
    if (const char* reason = obstacle(axes, x_.scalar_type() != at::kFloat)) return reason;
    if (amounts.size() % 2 || std::ranges::min(amounts) < 0 || !a[3].isNone()) return "it crops, or is given a value";
    for (int64_t d = 0; d < axes; d++) {
      const int64_t last = x_.size(d + 2) - 1, before = amounts[2 * (axes - 1 - d)],
                    after = amounts[2 * (axes - 1 - d) + 1];
      if (std::max(before, after) > last) return "the padding is as wide as the input";
      set(d, before + last + 1 + after, [&](int64_t i, Stencil& stencil) {
        stencil.add(
            mode == "reflect" ? last - std::abs(last - std::abs(i - before)) : std::clamp<int64_t>(i - before, 0, last),
            1);
      });
    }
    return {};
  }
};

const RegisterRoute<AveragePool> average_pool_route("average_pool");
const RegisterRoute<AdaptiveAveragePool> adaptive_average_pool_route("adaptive_average_pool");
const RegisterRoute<Interpolation<Mode::nearest>> nearest_route("nearest");
const RegisterRoute<Interpolation<Mode::nearest_exact>> nearest_exact_route("nearest_exact");
const RegisterRoute<Interpolation<Mode::linear>> linear_interpolation_route("linear_interpolation");
const RegisterRoute<Interpolation<Mode::cubic>> cubic_interpolation_route("cubic_interpolation");
const RegisterRoute<PadFromInside> pad_from_inside_route("pad_from_inside");

}  // namespace
}  // namespace mkldnn_ext
