#include "ops/factor.h"

#include "deferred/storage.h"

namespace mkldnn_ext {
namespace {

kernels::Magnitudes magnitudes_of(const Factor& x) {
  if (!x.parts) return kernels::table().magnitudes(x.source());
  kernels::Magnitudes all;
  for (const Operand& part : x.parts->operands()) {
    const kernels::Magnitudes own = magnitudes_of(part);
    all.absolute.insert(all.absolute.end(), own.absolute.begin(), own.absolute.end());
    all.squares.insert(all.squares.end(), own.squares.begin(), own.squares.end());
  }
  return all;
}

// The mean over the channels of what `measure` says of each part.
template <class F>
double mean_over(const Parts& parts, F measure) {
  double sum = 0;
  for (const Operand& part : parts.operands()) sum += measure(Factor(part)) * part.data.size(1);
  return sum / parts.shape().size(1);
}

// Dividing by the root mean square gives the least error overall. It fails the ordinary values of a channel that has a
// few huge ones, and whatever would leave f32's range on the way.
std::vector<float> channel_sizes(const kernels::Image& x, const kernels::Magnitudes& sums) {
  constexpr double kMostPeak = 22;  // times the root mean square, as when one value in 500 is not zero
  std::vector<float> sizes(x.channels + kernels::kChannelSlack);
  double largest = 0, smallest = INFINITY, largest_peaked = 0, even_squares = 0, even_count = 0;
  for (int64_t c = 0; c < x.channels; c++) {
    if (!std::isfinite(sums.squares[c])) return {};
    if (sums.absolute[c] == 0) continue;
    const double root = std::sqrt(sums.squares[c] / x.pixels()), peak = sums.squares[c] / sums.absolute[c];
    const double size = sizes[c] = std::max(root, peak / kMostPeak);
    largest = std::max(largest, size), smallest = std::min(smallest, size);
    if (peak / kMostPeak > root) {
      largest_peaked = std::max(largest_peaked, size);
    } else {
      even_squares += root * root, even_count++;
    }
  }
  const bool tame = largest > 1e-32 && largest < 1e25 && smallest > std::max(1e-12 * largest, 1e-36) &&
                    largest_peaked <= 2 * std::sqrt(even_squares / std::max(even_count, 1.0));
  return tame ? sizes : std::vector<float>();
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

const float* Factor::sizes() {
  if (!sizes_) sizes_ = std::make_shared<std::vector<float>>(channel_sizes(source(), magnitudes_of(*this)));
  return sizes_->empty() ? nullptr : sizes_->data();
}

kernels::Weights weights_of(const Tensor& weight) {
  const int64_t channels = weight.size(1), row = weight.numel() / weight.size(0);
  void* data = const_cast<void*>(weight.const_data_ptr());
  if (weight.is_contiguous()) return {data, dtype_of(weight), row, row / channels, 1};
  return {data, dtype_of(weight), row, 1, channels};
}

// A few filters stand for all.
bool has_exact_taps(const Tensor& weight) {
  const int64_t filters = weight.size(0), channels = std::min<int64_t>(weight.size(1), 64);
  const kernels::Weights w = weights_of(weight);
  const int64_t taps = weight.numel() / filters / weight.size(1);
  const auto bits = [&](int64_t at) {
    return w.dtype == kernels::Dtype::f32 ? static_cast<const uint32_t*>(w.data)[at]
                                          : uint32_t{static_cast<const uint16_t*>(w.data)[at]} << 16;
  };
  constexpr uint32_t kMagnitude = 0x7fffffff, kBeyondFiveDigits = 0x7ffff;
  int64_t used = 0, exact = 0;
  for (const int64_t k : {int64_t{0}, filters / 2, filters - 1}) {
    for (int64_t c = 0; c < channels; c++) {
      uint32_t all = 0;
      bool masked = false;
      for (int64_t t = 0; t < taps; t++) {
        const uint32_t value = bits(k * w.k_stride + c * w.c_stride + t * w.tap_stride) & kMagnitude;
        all |= value, masked |= !value;
      }
      used += all != 0, exact += all && (masked || !(all & kBeyondFiveDigits));
    }
  }
  return 4 * exact > used;
}

}  // namespace mkldnn_ext
