// Max pooling on channels-last memory.
#include <ATen/native/Pool.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "ops/node.h"
#include "ops/window_arguments.h"

namespace mkldnn_ext {
namespace {

// The kernel numbers the winning taps in bf16, which holds whole numbers exactly up to this one.
constexpr int64_t kMostPoolingTaps = 256;

// Converts the winning taps to torch's indices, which are positions in an input plane, as [sample][channel][window].
Tensor winning_positions(const Tensor& winners, const kernels::Window& window, at::IntArrayRef x_sizes) {
  const kernels::Extent image = extent_of(x_sizes.slice(2));
  const kernels::Extent windows = extent_of(winners.sizes().slice(2));
  Tensor taps = winners.view(at::kBFloat16).to(at::kLong);
  taps = taps.reshape({winners.size(0), winners.size(1), windows[0], windows[1], windows[2]});
  Tensor positions = taps * 0;
  int64_t image_stride = 1;
  for (int64_t d = 2; d >= 0; d--) {
    at::DimVector along_axis(3, 1);
    along_axis[d] = windows[d];
    const Tensor starts = at::arange(windows[d], at::kLong).view(along_axis) * window.stride[d] - window.padding[d];
    positions += (starts + taps.remainder(window.kernel[d]) * window.dilation[d]) * image_stride;
    taps = taps.div(window.kernel[d], "floor");
    image_stride *= image[d];
  }
  return positions.flatten(2);
}

// Saved: the winning taps. Their tensor is declared as int16, so that no saved-tensor hook quantizes it.
class MaxPoolBackward final : public KernelNode {
 public:
  MaxPoolBackward(const Tensor& x, const kernels::Window& window)
      : KernelNode("max_pool", x), x_sizes_(x.sizes()), window_(window) {
    input_strides_ = suggested_strides(x_sizes_, x);
  }

 private:
  variable_list gradients(Tensor grad, const variable_list& saved) override {
    const Tensor values = materialized(consume(grad));
    const Tensor winners = as_channels_last(values_of(saved[0]));
    Tensor result = pooled_channels_last(x_sizes_, values.scalar_type());
    kernels::table().max_pool_backward(image_of(values), image_of(winners), window_, image_of(result));
    return {lazy(std::move(result), input_strides_)};
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    const int64_t pixels = c10::multiply_integers(x_sizes_.begin() + 2, x_sizes_.end());
    const Tensor zeros = grad.new_zeros({x_sizes_[0], x_sizes_[1], pixels});
    const Tensor values = grad.reshape({x_sizes_[0], x_sizes_[1], -1});
    const Tensor result = zeros.scatter_add(2, winning_positions(saved[0], window_, x_sizes_), values).view(x_sizes_);
    if (!at::GradMode::is_enabled()) return {result};
    // In stock's graph the gradient depends on the input too, with a derivative of zero.
    const Tensor input = as_input(0, at::zeros({}, grad.scalar_type()).expand(x_sizes_));
    return {at::where(at::ones({}, at::kBool), result, input)};
  }

  const at::DimVector x_sizes_;
  const kernels::Window window_;
};

Tensor max_pool_once(const Tensor& x, const kernels::Window& window, at::IntArrayRef sizes, const Strides& strides) {
  Tensor result = pooled_channels_last(sizes, x.scalar_type());
  const Tensor winners = needs_history(x) ? pooled_channels_last(sizes, at::kShort) : Tensor();
  kernels::table().max_pool(Reader(readable(expression_of(x))).input(), window, image_of(result), image_of(winners));
  result = lazy(std::move(result), strides);
  if (winners.defined()) {
    const auto node = c10::make_intrusive<MaxPoolBackward>(x, window);
    node->save(winners);
    node->attach(result);
  }
  return result;
}

// Arguments: x, the kernel, the stride, the padding, the dilation and ceil_mode.
class MaxPool final : public Route {
 public:
  explicit MaxPool(const RouteCall& call) : Route(call, "max_pool", Saves::other_tensors) {}

  Acceptance accepts() override {
    if (!is_f32_or_bf16(x_)) return "the dtype is not float32 or bfloat16";
    if (x_.dim() != rank + 2 || x_.numel() == 0) return "the input is empty or unbatched";
    if (x_.size(1) < 4 || (may_choose() && !lies_channels_last(x_, /*sliced=*/true)))
      return "not channels-last with 4 channels or more";
    if (rank == 1 && !is_row_major(x_)) return "the sequence is transposed";
    const auto window = pooling_window(arguments, rank, /*has_dilation=*/true, kMostPoolingTaps);
    if (!window) return "the window is invalid or very wide";
    window_ = *window;
    if (kernels::volume(window_.dilation) > 1) return "the window is dilated";
    const bool ceil_mode = arguments[5].toBool();
    for (int64_t d = 0; d < rank; d++) {
      const int64_t axis = kernel_axis(d, rank);
      if (window_.padding[axis] > window_.kernel[axis] / 2) return "the padding is invalid";
      result_sizes_[d + 2] =
          at::native::pooling_output_shape(x_.size(d + 2), window_.kernel[axis], window_.padding[axis],
                                           window_.stride[axis], window_.dilation[axis], ceil_mode);
      if (result_sizes_[d + 2] < 1) return "the window is larger than the input";
    }
    return {};
  }

 private:
  Tensor run() override {
    // Pooling the axes in turn visits fewer taps, but makes more passes over memory. With this allowance, windows up to
    // 4 x 4 at stride 1 are pooled at once.
    constexpr int64_t kTapsOfFurtherPasses = 14;
    const int64_t taps = kernels::volume(window_.kernel);
    const bool is_small =
        taps <= 2 * kernels::volume(window_.stride) + kTapsOfFurtherPasses && taps <= kMostPoolingTaps;
    const Tensor result = is_small ? max_pool_once(x_, window_, result_sizes_, suggested_strides(result_sizes_, x_))
                                   : pool_axis_by_axis();
    return rank == 3 && route_state.autocast ? result.to(at::kFloat) : result;  // as autocast does
  }

  // Going from the last axis to the first, the winner among equal values is the same as in the whole window.
  Tensor pool_axis_by_axis() const {
    Tensor result = x_;
    at::DimVector sizes(x_.sizes());
    for (int64_t d = rank - 1; d >= 0; d--) {
      const int64_t axis = kernel_axis(d, rank);
      kernels::Window line;
      line.kernel[axis] = window_.kernel[axis];
      line.stride[axis] = window_.stride[axis];
      line.padding[axis] = window_.padding[axis];
      sizes[d + 2] = result_sizes_[d + 2];
      result = max_pool_once(result, line, sizes, suggested_strides(sizes, x_));
    }
    return result;
  }

  const Tensor& x_ = arguments[0].toTensor();
  at::DimVector result_sizes_{x_.sizes()};
  kernels::Window window_;
};

const RegisterRoute<MaxPool> max_pool_route("max_pool");

}  // namespace
}  // namespace mkldnn_ext
