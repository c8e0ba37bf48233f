// Max pooling on channels-last memory.
#include <ATen/native/Pool.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "ops/node.h"

namespace mkldnn_ext {
namespace {

// Each winner's position in its input plane, as torch's indices, shaped [sample][channel][window].
Tensor positions(const Tensor& taps, const kernels::Window& w, at::IntArrayRef x_size) {
  const kernels::Extent size = extent_of(x_size.slice(2)), windows = extent_of(taps.sizes().slice(2));
  Tensor rest =
      taps.view(at::kBFloat16).to(at::kLong).reshape({taps.size(0), taps.size(1), windows[0], windows[1], windows[2]});
  Tensor position = rest * 0;
  for (int64_t d = 2, step = 1; d >= 0; step *= size[d--]) {
    at::DimVector shape(3, 1);
    shape[d] = windows[d];
    const Tensor start = at::arange(windows[d], at::kLong).view(shape) * w.stride[d] - w.padding[d];
    position += (start + rest.remainder(w.kernel[d]) * w.dilation[d]) * step;
    rest = rest.div(w.kernel[d], "floor");
  }
  return position.flatten(2);
}

// Saved: the winning taps. They pass for integers, which no saved-tensor hook would round.
class MaxPoolBackward final : public KernelNode {
 public:
  MaxPoolBackward(const Tensor& x, const kernels::Window& window)
      : KernelNode("max_pool", x), x_size_(x.sizes()), window_(window) {
    input_strides_ = suggested_strides(x_size_, x);
  }

 private:
  variable_list gradients(Tensor grad, const variable_list& saved) override {
    const Tensor values = materialized(consume(grad)), taps = as_channels_last(values_of(saved[0]));
    Tensor result = pooled_channels_last(x_size_, values.scalar_type());
    kernels::table().max_pool_backward(image_of(values), image_of(taps), window_, image_of(result));
    return {lazy(std::move(result), input_strides_)};
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    const Tensor zeros =
        grad.new_zeros({x_size_[0], x_size_[1], c10::multiply_integers(x_size_.begin() + 2, x_size_.end())});
    const Tensor values = grad.reshape({x_size_[0], x_size_[1], -1});
    const Tensor result = zeros.scatter_add(2, positions(saved[0], window_, x_size_), values).view(x_size_);
    if (!at::GradMode::is_enabled()) return {result};
    // Stock's gradient depends on the input too, with a derivative of zero.
    const Tensor input = as_input(0, at::zeros({}, grad.scalar_type()).expand(x_size_));
    return {at::where(at::ones({}, at::kBool), result, input)};
  }

  const at::DimVector x_size_;
  const kernels::Window window_;
};

Tensor pool(const Tensor& input, const kernels::Window& w, at::IntArrayRef sizes, const Strides& strides) {
  Tensor result = pooled_channels_last(sizes, input.scalar_type());
  const Tensor taps = needs_history(input) ? pooled_channels_last(sizes, at::kShort) : Tensor();
  kernels::table().max_pool(Reader(readable(expression_of(input))).input(), w, image_of(result), image_of(taps));
  result = lazy(std::move(result), strides);
  if (taps.defined()) {
    const auto node = c10::make_intrusive<MaxPoolBackward>(input, w);
    node->save(taps);
    node->attach(result);
  }
  return result;
}

class MaxPool final : public Route {
 public:
  explicit MaxPool(const RouteCall& call) : Route(call, "max_pool", Saves::own) {}

  Acceptance accepts() override {
    if (!is_f32_or_bf16(x_)) return "the dtype is not float32 or bfloat16";
    if (x_.dim() != rank + 2 || x_.numel() == 0) return "the input is empty or unbatched";
    if (x_.size(1) < 4 || (may_choose() && !lies_channels_last(x_, /*sliced=*/true)))
      return "not channels-last with 4 channels or more";
    if (rank == 1 && !is_row_major(x_)) return "the sequence is transposed";
    std::array<at::DimVector, 4> lists;  // kernel, stride, padding, dilation
    for (int i = 0; i < 4; i++) {
      lists[i] = i == 1 && a[2].toListRef().empty() ? lists[0] : a[i + 1].toDimVector();
      if (lists[i].size() == 1) lists[i].assign(rank, int64_t{lists[i][0]});
      if (std::ssize(lists[i]) != rank || std::ranges::min(lists[i]) < (i != 2) || std::ranges::max(lists[i]) > 256)
        return "the window is invalid or very wide";
    }
    w_ = {extent_of(lists[0]), extent_of(lists[1]), extent_of(lists[2], 0), extent_of(lists[3])};
    if (kernels::volume(w_.dilation) > 1) return "the window is dilated";
    for (int64_t d = 0; d < rank; d++) {
      if (lists[2][d] > lists[0][d] / 2) return "the padding is invalid";
      sizes_[d + 2] = at::native::pooling_output_shape(sizes_[d + 2], lists[0][d], lists[2][d], lists[1][d],
                                                       lists[3][d], a[5].toBool());
      if (sizes_[d + 2] < 1) return "the window is larger than the input";
    }
    return {};
  }

 private:
  // A large window is taken axis by axis. From the last to the first, the same of equal values wins.
  Tensor run() override {
    Tensor result = x_;
    if (kernels::volume(w_.kernel) <= 2 * kernels::volume(w_.stride) + 14 && kernels::volume(w_.kernel) <= 256) {
      result = pool(x_, w_, sizes_, suggested_strides(sizes_, x_));
    } else {
      at::DimVector part(x_.sizes());
      for (int64_t d = 2; d >= 3 - rank; d--) {
        kernels::Window line;
        line.kernel[d] = w_.kernel[d], line.stride[d] = w_.stride[d], line.padding[d] = w_.padding[d];
        part[d + rank - 1] = sizes_[d + rank - 1];
        result = pool(result, line, part, suggested_strides(part, x_));
      }
    }
    return rank == 3 && route_state.autocast ? result.to(at::kFloat) : result;  // as autocast does
  }

  const Tensor& x_ = a[0].toTensor();
  at::DimVector sizes_{x_.sizes()};
  kernels::Window w_;
};

const RegisterRoute<MaxPool> max_pool_route("max_pool");

}  // namespace
}  // namespace mkldnn_ext
