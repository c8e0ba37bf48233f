// Evenly spread samples, and the density of an image that the planner goes by.
#pragma once

#include "kernels/io/pixels.h"

namespace mkldnn_ext::kernels::TIER {

// Number i of a sequence that spreads evenly over [0, 1) wherever it stops.
inline double spread_fraction(int64_t i) {
  constexpr double kGoldenRatio = 0.6180339887498949;
  const double turns = (i + 0.5) * kGoldenRatio;
  return turns - std::floor(turns);
}

// The same over the whole numbers in [0, count).
inline int64_t spread_sample(int64_t i, int64_t count) { return spread_fraction(i) * count; }

// Number i of so many `samples`, which are all different: one from each part of [0, count). It is empty if that is.
inline Range stratified_sample(int64_t i, int64_t samples, int64_t count) {
  const Range part = share(count, samples, i);
  return {part.first + spread_sample(i, part.count), std::min<int64_t>(part.count, 1)};
}

// The share of the values that are not zero, judged by some channels of that many pixels.
inline double density_of(const Input& x, int64_t pixels) {
  constexpr int64_t kChannels = 64;
  alignas(64) float values[kChannels];
  Vec found{};
  double seen = 0;
  for (int64_t i = 0; i < pixels; i++) {
    const int64_t pixel = spread_sample(i, x.pixels());
    const Range channels = piece(x.channels, kChannels, i % ceil_div(x.channels, kChannels));
    load_pixels(x, {pixel / volume(x.size), pixel % volume(x.size), 1}, channels, values, kChannels);
    for (int64_t c = 0; c < channels.count; c += kLanes) found += load(values + c) != 0.f ? splat(1) : Vec{};
    seen += channels.count;
  }
  return total(found)[0] / seen;
}

}  // namespace mkldnn_ext::kernels::TIER
