// grid_sample with linear interpolation, in two and three dimensions.
#include "dispatch/capture.h"
#include "ops/node.h"

namespace mkldnn_ext {
namespace {

constexpr const char* kGridSample = "grid_sample";

enum GridSampleArgument { kWarpInput, kWarpPoints, kWarpInterpolation, kWarpPadding, kWarpAlignsCorners };

// The kernels' arguments, and the memory that they point to.
class WarpOperands {
 public:
  WarpOperands(const Tensor& x, const Tensor& points, Arguments arguments)
      : reader_(readable(expression_of(x))),
        points_(matrix_of(points, points.size(-1))),
        warp_{reader_.input(), static_cast<int>(points.size(-1)), points_.const_data_ptr<float>(),
              static_cast<kernels::Warp::Padding>(arguments[kWarpPadding].toInt()),
              arguments[kWarpAlignsCorners].toBool()} {}

  const kernels::Warp& warp() const { return warp_; }

 private:
  const Reader reader_;
  const Tensor points_;
  const kernels::Warp warp_;
};

// Inputs and saved: x, and the points in f32.
class GridSampleBackward final : public KernelNode {
 public:
  GridSampleBackward(const RouteCall& call, const variable_list& inputs)
      : KernelNode(kGridSample, inputs), stock_(call, 2) {
    for (const Tensor& t : inputs) save(t);
  }

 private:
  variable_list gradients(Tensor grad, const variable_list& saved) override {
    const Tensor& x = saved[0];
    const Tensor& points = saved[1];
    const WarpOperands operands(x, points, stock_.arguments());
    variable_list result(2);
    if (wanted(0)) result[0] = pooled_channels_last(x.sizes(), x.scalar_type());
    if (wanted(1)) result[1] = pooled(points.sizes(), at::kFloat);
    kernels::table().grid_sample_backward(operands.warp(), Reader(consume(grad)).input(), image_of(result[0]),
                                          wanted(1) ? result[1].mutable_data_ptr<float>() : nullptr);
    for (Tensor& gradient : result) {
      if (!gradient.defined()) continue;
      const Strides strides = contiguous_strides(gradient.sizes());
      gradient = lazy(std::move(gradient), strides);
    }
    return result;
  }

  // These are in f32 for verify() too. In float64, a point that lies on a pixel might move to its other side.
  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    return differentiate(grad.to(at::kFloat), saved, stock_);
  }

  Terms terms(size_t, int64_t, const Tensor&, const variable_list&) const override { return {}; }

  const RepeatableCall stock_;
};

class GridSample final : public Route {
 public:
  explicit GridSample(const RouteCall& call) : Route(call, kGridSample, Saves::other_tensors) {}

  Acceptance accepts() override {
    if (!is_f32_or_bf16(x_) || !is_f32_or_bf16(points_) || (x_.dtype() != points_.dtype() && !route_state.autocast))
      return "the dtypes are mixed, or not float32 or bfloat16";
    constexpr int64_t kLinear = 0;  // in torch's numbering
    if (arguments[kWarpInterpolation].toInt() != kLinear) return "the interpolation is not linear";
    const int64_t padding = arguments[kWarpPadding].toInt();
    if (x_.dim() < 4 || x_.dim() > 5 || points_.dim() != x_.dim() || points_.size(0) != x_.size(0) ||
        points_.size(-1) != x_.dim() - 2 || x_.numel() == 0 || padding < 0 || padding > kernels::Warp::reflection) {
      return "the arguments are invalid";
    }
    const int64_t pixels = x_.numel() / x_.size(1);
    const int64_t points = points_.numel() / points_.size(-1);
    // The kernels number a sample's pixels in 32 bits, and f32 has to tell the pixels along an axis apart.
    if (pixels / x_.size(0) >= INT32_MAX || longest_axis() > 1 << 22) return "the image is too large";
    // The kernels copy all of x, which pays only if much of it is read.
    return points < kSmallestActivation / 16 || 4 * points < pixels ? "the points are few" : nullptr;
  }

 private:
  int64_t longest_axis() const { return std::ranges::max(x_.sizes().slice(2)); }

  Tensor run() override {
    const RouteCall& call = *this;
    const variable_list inputs{route_state.autocast ? x_.to(at::kFloat) : x_, points_.to(at::kFloat)};
    at::DimVector sizes{x_.size(0), x_.size(1)};
    sizes.append(points_.sizes().begin() + 1, points_.sizes().end() - 1);
    Tensor result = pooled_channels_last(sizes, inputs[0].scalar_type());
    const bool are_points_in_range =
        kernels::table().grid_sample(WarpOperands(inputs[0], inputs[1], arguments).warp(), image_of(result));
    if (!are_points_in_range) {
      const Trace trace("grid_sampler", "forward", "dense fallback", x_, "a point is not finite, or is far outside");
      return RepeatableCall(call, 2)({inputs[0].to(at::kFloat), inputs[1]}).to(result.scalar_type());
    }
    result = lazy(std::move(result), contiguous_strides(sizes));
    if (needs_history(inputs)) c10::make_intrusive<GridSampleBackward>(call, inputs)->attach(result);
    return result;
  }

  // f32 holds a position to 2^-24 of the image's size, and neighbouring pixels may differ by all of their values.
  Terms terms() const override { return {root_mean_square(exact_values(x_)) * std::max(1.0, longest_axis() / 64.0)}; }

  const Tensor x_ = arguments[kWarpInput].toTensor();
  const Tensor points_ = arguments[kWarpPoints].toTensor();
};

const RegisterRoute<GridSample> grid_sample_route("grid_sample");

}  // namespace
}  // namespace mkldnn_ext
