// Max pooling on channels-last memory.
#include <ATen/native/Pool.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/max_pool3d_with_indices.h>

#include "ops/node.h"

namespace mkldnn_ext {
namespace {

// Each winner's position in its input plane, as torch's indices, shaped [sample][channel][window].
Tensor positions(const Tensor& taps, const kernels::Window& w, at::IntArrayRef x_size) {
  const kernels::Extent size = extent_of(x_size.slice(2)), windows = extent_of(taps.sizes().slice(2));
  Tensor rest = taps.to(at::kLong).reshape({taps.size(0), taps.size(1), windows[0], windows[1], windows[2]});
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

// Saved: the winning taps.
class MaxPoolBackward final : public KernelNode {
 public:
  MaxPoolBackward(const Tensor& x, const kernels::Window& window)
      : KernelNode("max_pool", x), x_size_(x.sizes()), window_(window) {
    input_strides_ = suggested_strides(x_size_, x);
  }

 private:
  variable_list gradients(Tensor grad, const variable_list& saved) override {
    const Trace trace(operator_name_, "backward", "fused", grad);
    const Tensor values = consume(grad).data;
    Tensor result = pooled_channels_last(x_size_, values.scalar_type());
    kernels::table().max_pool_backward(image_of(values), image_of(saved[0]), window_, image_of(result));
    return {deferred({{std::move(result)}}, input_strides_)};
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    const Tensor zeros =
        grad.new_zeros({x_size_[0], x_size_[1], c10::multiply_integers(x_size_.begin() + 2, x_size_.end())});
    const Tensor values = grad.reshape({x_size_[0], x_size_[1], -1});
    return {zeros.scatter_add(2, positions(saved[0], window_, x_size_), values).view(x_size_)};
  }

  const at::DimVector x_size_;
  const kernels::Window window_;
};

void verify_pool(const Operand& x, const kernels::Window& w, bool ceil_mode, const Tensor& result, const Tensor& taps) {
  const kernels::Extent size = extent_of(x.data.sizes().slice(2));
  const Tensor volume = x.values(at::kDouble).reshape({result.size(0), result.size(1), size[0], size[1], size[2]});
  const auto [values, indices] =
      at::max_pool3d_with_indices(volume.contiguous(), w.kernel, w.stride, w.padding, w.dilation, ceil_mode);
  verify("max_pool", "forward", {x.data}, result, values.view(result.sizes()));
  if (!taps.defined()) return;
  const Tensor agree = positions(taps, w, x.data.sizes()).eq(indices.flatten(2)).to(at::kDouble);
  verify("max_pool", "indices", {x.data.to(at::kFloat)}, agree, agree * 0 + 1);
}

Tensor pool(const Tensor& input, const kernels::Window& w, at::IntArrayRef sizes, bool ceil_mode,
            const Strides& strides) {
  const Operand x = operand_of(input).prepared();
  Tensor result = pooled_channels_last(sizes, input.scalar_type());
  const Tensor taps = needs_history(input) ? pooled_channels_last(sizes, at::kBFloat16) : Tensor();
  {
    const Trace trace("max_pool", "forward", "fused", input);
    kernels::table().max_pool(x.source(), w, image_of(result), image_of(taps));
  }
  if (verifying("max_pool")) verify_pool(x, w, ceil_mode, result, taps);
  result = deferred({{std::move(result)}}, strides);
  if (taps.defined()) {
    const auto node = c10::make_intrusive<MaxPoolBackward>(input, w);
    node->save(taps);
    node->attach(result);
  }
  return result;
}

template <size_t Rank>
Routed max_pool(Arguments a) {
  const Tensor& input = a[0].toTensor();
  if (!is_f32_or_bf16(input)) return "the dtype is not float32 or bfloat16";
  if (input.dim() != Rank + 2 || input.numel() == 0) return "the input is empty or unbatched";
  if (input.size(1) < 4 || !lies_channels_last(input, /*sliced=*/true))
    return "not channels-last with 4 channels or more";
  if (Rank == 1 && !is_row_major(input)) return "the sequence is transposed";
  if (has_saved_tensor_hooks()) return "saved-tensor hooks are on";
  std::array<at::DimVector, 4> lists;  // kernel, stride, padding, dilation
  for (int i = 0; i < 4; i++) {
    lists[i] = i == 1 && a[2].toListRef().empty() ? lists[0] : a[i + 1].toDimVector();
    if (lists[i].size() == 1) lists[i].assign(Rank, int64_t{lists[i][0]});
    if (lists[i].size() != Rank || std::ranges::min(lists[i]) < (i == 2 ? 0 : 1) || std::ranges::max(lists[i]) > 256) {
      return "the window is invalid or very wide";
    }
  }
  const kernels::Window w{extent_of(lists[0]), extent_of(lists[1]), extent_of(lists[2], 0), extent_of(lists[3])};
  if (kernels::volume(w.dilation) > 1) return "the window is dilated";
  at::DimVector sizes(input.sizes());
  for (size_t d = 0; d < Rank; d++) {
    if (lists[2][d] > lists[0][d] / 2) return "the padding is invalid";
    sizes[d + 2] = at::native::pooling_output_shape(sizes[d + 2], lists[0][d], lists[2][d], lists[1][d], lists[3][d],
                                                    a[5].toBool());
    if (sizes[d + 2] < 1) return "the window is larger than the input";
  }

  // A large window is taken axis by axis. From the last to the first, the same of equal values wins.
  Tensor result = input;
  if (kernels::volume(w.kernel) <= 2 * kernels::volume(w.stride) + 14 && kernels::volume(w.kernel) <= 256) {
    result = pool(input, w, sizes, a[5].toBool(), suggested_strides(sizes, input));
  } else {
    at::DimVector part(input.sizes());
    for (int d = 2; d >= 3 - static_cast<int>(Rank); d--) {
      kernels::Window line;
      line.kernel[d] = w.kernel[d], line.stride[d] = w.stride[d], line.padding[d] = w.padding[d];
      part[d + Rank - 1] = sizes[d + Rank - 1];
      result = pool(result, line, part, a[5].toBool(), suggested_strides(part, input));
    }
  }
  return Rank == 3 && route_state.autocast ? result.to(at::kFloat) : result;  // as autocast does
}

const RegisterRoutes pooling_routes{
    {"aten::max_pool1d", {max_pool<1>}},
    {"aten::max_pool2d", {max_pool<2>}},
    {"aten::max_pool3d", {max_pool<3>}},
};

}  // namespace
}  // namespace mkldnn_ext
