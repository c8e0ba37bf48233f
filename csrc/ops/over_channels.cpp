// Softmax and maxima over the channels of an image, or over the short rows of any tensor.
#include "ops/over_channels.h"

#include "dispatch/capture.h"
#include "lazy/scope.h"
#include "ops/node.h"

namespace mkldnn_ext {

bool gains_over_dimension(const Tensor& x, int64_t dim) {
  // torch's kernels read a contiguous row once too, and their cost for each row matters only while rows are short.
  constexpr int64_t kLongestRow = 96;
  // The kernels work on 16 pixels at a time, whose channels have to stay in the L2 cache.
  constexpr int64_t kFewestPixels = 16, kMostChannels = 4096;
  if (!is_lazy(x) || !is_f32_or_bf16(x) || x.dim() < 2 || dim < -x.dim() || dim >= x.dim() || x.size(dim) < 2)
    return false;
  if (dim == -1 || dim == x.dim() - 1) return x.size(dim) <= kLongestRow && values_of(x).is_contiguous();
  return (dim == 1 || dim == 1 - x.dim()) && is_reordered_image(x) && x.size(1) <= kMostChannels &&
         x.numel() >= kFewestPixels * x.size(0) * x.size(1);
}

namespace {

// Arguments: x, the dimension, and whether to widen the result.
template <bool Logarithm>
Results channel_softmax(const CapturedCall& call) {
  const Tensor& x = call.tensors[0];
  if (call.arguments[2].toBool() || !gains_over_dimension(x, call.arguments[1].toInt())) return {};
  const DimensionAsChannels channels(x, call.arguments[1].toInt());
  const Reader reader(channels.read(x));
  return {channels.result(x.scalar_type(), [&](const kernels::Image& y) {
    kernels::table().channel_softmax(reader.input(), Logarithm, y);
  })};
}

// Arguments: the gradient, the forward pass's result, the dimension, and its input's dtype.
template <bool Logarithm>
Results channel_softmax_backward(const CapturedCall& call) {
  const Tensor& grad = call.tensors[0];
  const Tensor& y = call.tensors[1];
  const int64_t dim = call.arguments[2].toInt();
  if (grad.sizes() != y.sizes() || grad.dtype() != y.dtype() || call.arguments[3].toScalarType() != y.scalar_type() ||
      (!gains_over_dimension(y, dim) && !gains_over_dimension(grad, dim))) {
    return {};
  }
  const DimensionAsChannels channels(y, dim);
  const Reader grad_reader(channels.read(grad));
  const Reader y_reader(channels.read(y));
  return {channels.result(y.scalar_type(), [&](const kernels::Image& out) {
    kernels::table().channel_softmax_backward(grad_reader.input(), y_reader.input(), Logarithm, out);
  })};
}

// Arguments: x, the dimension, and whether to keep it.
template <bool GivesValues, bool GivesIndices>
Results channel_maxima(const CapturedCall& call) {
  if (call.arguments.size() != 3) return {};
  const Tensor& x = call.tensors[0];
  const c10::IValue& dims = call.arguments[1];
  const c10::IValue& dim = dims.isList() && dims.toListRef().size() == 1 ? dims.toListRef()[0] : dims;
  if (!dim.isInt() || !gains_over_dimension(x, dim.toInt())) return {};
  at::DimVector sizes(x.sizes());
  const auto reduced = sizes.begin() + (dim.toInt() + x.dim()) % x.dim();
  *reduced = 1;
  if (!call.arguments[2].toBool()) sizes.erase(reduced);
  const Tensor maxima = pooled(sizes, at::kFloat);
  const Tensor winners = pooled(sizes, at::kFloat);
  kernels::table().channel_maxima(Reader(DimensionAsChannels(x, dim.toInt()).read(x)).input(),
                                  maxima.mutable_data_ptr<float>(), winners.mutable_data_ptr<float>());
  const BelowAutogradGuard below_autograd;
  Results results;
  if (GivesValues) results.push_back(maxima.to(x.scalar_type()));
  if (GivesIndices) results.push_back(winners.to(at::kLong));
  return results;
}

const RegisterCaptures channel_captures{
    {"_softmax", channel_softmax<false>},
    {"_log_softmax", channel_softmax<true>},
    {"_softmax_backward_data", channel_softmax_backward<false>},
    {"_log_softmax_backward_data", channel_softmax_backward<true>},
    {"amax", channel_maxima</*GivesValues=*/true, /*GivesIndices=*/false>},
    {"argmax", channel_maxima</*GivesValues=*/false, /*GivesIndices=*/true>},
    {"max", channel_maxima</*GivesValues=*/true, /*GivesIndices=*/true>},
};

}  // namespace
}  // namespace mkldnn_ext
