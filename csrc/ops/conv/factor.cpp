#include "ops/conv/factor.h"

#include "lazy/storage.h"

namespace mkldnn_ext {
namespace {

// The mean over the channels of what `measure` says of each part.
template <class F>
double mean_over(const Parts& parts, F measure) {
  double sum = 0;
  for (const Operand& part : parts.operands()) sum += measure(Factor(part)) * part.data.size(1);
  return sum / parts.shape().size(1);
}

}  // namespace

Factor Factor::of(const Tensor& tensor) {
  auto parts = parts_of(tensor);
  Factor factor = parts ? Operand{parts->shape()} : operand_of(tensor);
  factor.parts = std::move(parts);
  return factor;
}

double Factor::share(bool (*test)(const Activation&)) const {
  return parts ? mean_over(*parts, [&](const Factor& part) { return part.share(test); }) : affine && test(act);
}

void Factor::prepare() { data = readable(data); }

kernels::Source Factor::source() const {
  if (parts) return parts->source();
  kernels::Source result = Operand::source();
  if (addend.affine) {
    result.addend = addend.data.const_data_ptr(), result.addend_pitch = pixel_pitch(addend.data);
    result.addend_scale = addend.affine->scale.data();
  }
  return result;
}

Tensor Factor::values(at::ScalarType dtype) const {
  if (parts) return parts->joined(dtype);
  if (!addend.affine) return Operand::values(dtype);
  const Undisturbed undisturbed;
  return Recipe{*this, addend}.dense().to(dtype);
}

double Factor::density() const {
  if (parts) return mean_over(*parts, [](const Factor& part) { return part.density(); });
  kernels::Source x = source();
  const int64_t pixels = x.sample_stride ? kernels::volume(x.size) : x.pixels();
  const int64_t step = pixels / 13 | 1, count = pixels / step;  // odd, so as not to stay in one column
  x.batch = 1, x.size = {1, 1, count}, x.pitch *= step, x.addend_pitch *= step,
  x.channels = std::min<int64_t>(x.channels, 128);
  std::vector<float> values(count * x.channels);
  kernels::table().apply(x, {}, {}, {values.data(), kernels::Dtype::f32, 1, x.size, x.channels, x.channels});
  return 1 - 1.0 * std::ranges::count(values, 0.f) / values.size();
}

kernels::Weights weights_of(const Tensor& weight) {
  const int64_t channels = weight.size(1), row = weight.numel() / weight.size(0);
  void* data = const_cast<void*>(weight.const_data_ptr());
  if (weight.is_contiguous()) return {data, dtype_of(weight), row, row / channels, 1};
  return {data, dtype_of(weight), row, 1, channels};
}

}  // namespace mkldnn_ext
