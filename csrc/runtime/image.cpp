#include "runtime/image.h"

#include "runtime/report.h"

namespace mkldnn_ext {
namespace {

// The distance between pixels if the tensor is channels-last or a slice of such a tensor's channels; otherwise 0.
int64_t pixel_pitch(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  if (sizes[1] > 1 && strides[1] != 1) return 0;
  int64_t pitch = 0, pixels = 1;
  for (int64_t i = tensor.dim() - 1; i >= 1; i--) {
    const int64_t d = i == 1 ? 0 : i;
    if (sizes[d] == 1) continue;
    if (pixels == 1) pitch = strides[d];
    if (pitch < sizes[1] || strides[d] != pitch * pixels) return 0;
    pixels *= sizes[d];
  }
  return pixels == 1 ? sizes[1] : pitch;
}

Tensor copy_into(const Tensor& from, Tensor to) {
  settle(from);
  const bool forth = from.is_contiguous() && is_channels_last(to), back = is_channels_last(from) && to.is_contiguous();
  const bool has_kernel = from.scalar_type() == at::kFloat || from.scalar_type() == at::kBFloat16;
  if ((forth || back) && has_kernel && from.numel() > 0) {
    const int64_t channels = from.size(1), pixels = from.numel() / from.size(0) / channels;
    kernels::table().transpose(from.const_data_ptr(), to.mutable_data_ptr(), dtype_of(from), from.size(0),
                               forth ? channels : pixels, forth ? pixels : channels);
  } else {
    const at::NoGradGuard no_grad;
    to.copy_(from);
  }
  count_layout_copy(to);
  return to;
}

template <class T>
void read_values(const Tensor& tensor, int64_t channels, float* to) {
  const T* from = tensor.const_data_ptr<T>();
  const int64_t step = tensor.numel() == 1 ? 0 : tensor.stride(0);
  for (int64_t c = 0; c < channels; c++) to[c] = from[c * step];
}

}  // namespace

kernels::Extent extent_of(at::IntArrayRef values, int64_t missing) {
  kernels::Extent extent{missing, missing, missing};
  std::copy(values.begin(), values.end(), extent.end() - values.size());
  return extent;
}

bool is_channels_last(const Tensor& tensor) { return tensor.dim() >= 2 && pixel_pitch(tensor) == tensor.size(1); }

Tensor pooled_channels_last(at::IntArrayRef sizes, at::ScalarType dtype) {
  std::vector<int64_t> strides(sizes.size(), 1);
  uint64_t stride = std::max<int64_t>(sizes[1], 1);  // may wrap, for sizes that `pooled` refuses
  for (size_t d = sizes.size() - 1; d >= 2; d--) {
    strides[d] = stride;
    stride *= std::max<int64_t>(sizes[d], 1);
  }
  strides[0] = stride;
  return pooled(sizes, strides, dtype);
}

Tensor readable(const Tensor& tensor) { return pixel_pitch(tensor) ? tensor : as_channels_last(tensor); }

Tensor as_channels_last(const Tensor& tensor) {
  if (is_channels_last(tensor)) return tensor;
  return copy_into(tensor, pooled_channels_last(tensor.sizes(), tensor.scalar_type()));
}

Tensor as_contiguous(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : copy_into(tensor, pooled(tensor.sizes(), tensor.scalar_type()));
}

kernels::Image image_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {const_cast<void*>(tensor.const_data_ptr()), dtype_of(tensor), tensor.size(0),
          extent_of(tensor.sizes().slice(2)),         tensor.size(1),   pixel_pitch(tensor)};
}

kernels::Image output_image(const Tensor& tensor) {
  if (tensor.defined()) tensor.mutable_data_ptr();
  return image_of(tensor);
}

std::vector<float> channel_values(const Tensor& tensor, int64_t channels) {
  std::vector<float> values(channels + kernels::kChannelSlack);
  (tensor.scalar_type() == at::kFloat ? read_values<float> : read_values<at::BFloat16>)(tensor, channels,
                                                                                        values.data());
  return values;
}

Tensor channel_tensor(at::ArrayRef<double> values, at::ScalarType dtype) {
  Tensor tensor = pooled({static_cast<int64_t>(values.size())}, at::kFloat);
  std::ranges::copy(values, tensor.mutable_data_ptr<float>());
  return dtype == at::kFloat ? tensor : tensor.to(dtype);
}

}  // namespace mkldnn_ext
