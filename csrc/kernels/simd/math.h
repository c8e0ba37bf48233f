// Elementary functions of a vector, within a few units in the last place. libtorch exports Sleef's for AVX2 and AVX-512
// only, and a call for each vector would spill the registers of the kernels that these are inlined into.
#pragma once

#include "kernels/simd/vector.h"

namespace mkldnn_ext::kernels::TIER {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

template <class... Rest>
ALWAYS_INLINE Vec polynomial(Vec x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return constant + x * polynomial(x, rest...);
  }
}

ALWAYS_INLINE Vec clamp(Vec x, Vec low, Vec high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

ALWAYS_INLINE Vec with_sign_of(Vec magnitude, Vec x) { return Vec(Bits(magnitude) | (Bits(x) & 0x80000000)); }

ALWAYS_INLINE Vec power_of_two(Bits n) { return Vec((n + 127) << 23); }

// e^x = 2^n e^r with |r| <= ln(2) / 2. Returns e^r, and n + kRounder.
ALWAYS_INLINE std::pair<Vec, Vec> exp_parts(Vec x) {
  const Vec shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  return {polynomial(r, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040), shifted};
}

// Saturates to 0 and infinity beyond |x| = 87, which is enough for whatever adds 1 to it.
ALWAYS_INLINE Vec exp(Vec x) {
  const auto [fraction, n] = exp_parts(x);
  return x < -87.f ? Vec{} : x > 87.f ? splat(kInfinity) : fraction * power_of_two(Bits(n));
}

// Overflows and underflows where e^x does.
ALWAYS_INLINE Vec exp_in_full(Vec x) {
  const auto [fraction, shifted] = exp_parts(clamp(x, splat(-105), splat(89)));
  const Ints n = Ints(Bits(shifted) - Bits(splat(kRounder))), half = n >> 1;
  return fraction * power_of_two(Bits(half)) * power_of_two(Bits(n - half));
}

// e^x - 1 given e^x. Near 0 it has to come from the series.
ALWAYS_INLINE Vec expm1(Vec x, Vec exponential) {
  const Vec series = x * polynomial(x, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720);
  return abs(x) < 0.25f ? series : exponential - 1.f;
}

ALWAYS_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

ALWAYS_INLINE Vec tanh(Vec x) {
  const Vec doubled = -2.f * abs(x), e = expm1(doubled, exp(doubled));
  return with_sign_of(abs(e / (e + 2.f)), x);
}

// x = 2^n m with m between the roots of 1/2 and 2, and log(m) = 2 atanh((m - 1) / (m + 1)).
ALWAYS_INLINE Vec log(Vec x) {
  const auto is_tiny = x < 0x1p-126f;
  const Bits bits = Bits(is_tiny ? x * 0x1p23f : x);
  const Ints exponent = Ints(bits - Bits(splat(0.70710678f))) >> 23;
  const Vec m = Vec(bits - (Bits(exponent) << 23)), s = (m - 1.f) / (m + 1.f);
  const Vec n = __builtin_convertvector(exponent, Vec) - (is_tiny ? splat(23) : Vec{});
  const Vec result = n * 0.69314718f + s * polynomial(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
  const Vec special = x == 0.f ? splat(-kInfinity) : x < 0.f ? splat(std::numeric_limits<float>::quiet_NaN()) : x;
  return x > 0.f ? (x < kInfinity ? result : x) : special;
}

// The quotient makes up for the rounding of 1 + x.
ALWAYS_INLINE Vec log1p(Vec x) {
  const Vec sum = 1.f + x;
  return sum == 1.f ? x : x == kInfinity ? x : log(sum) * (x / (sum - 1.f));
}

// x = k pi + r with |r| <= pi / 2, where k is a whole number for the sine and lies halfway between two for the cosine.
// The first three parts of pi have 11 bits, so their products with k are exact while k has 13.
template <bool Cosine>
ALWAYS_INLINE Vec sine(Vec x) {
  constexpr double kPi = 3.14159265358979323846;
  constexpr auto cut = [](double unit) { return static_cast<int64_t>(kPi / unit) * unit; };
  constexpr float kFirst = cut(0x1p-9), kSecond = cut(0x1p-20) - cut(0x1p-9), kThird = cut(0x1p-31) - cut(0x1p-20);
  constexpr float kRest = kPi - cut(0x1p-31), kLargest = 1e4;
  const Vec shifted = (x * static_cast<float>(1 / kPi) + (Cosine ? 0.5f : 0.f)) + kRounder;
  const Vec k = shifted - kRounder - (Cosine ? 0.5f : 0.f);
  const Vec r = x - k * kFirst - k * kSecond - k * kThird - k * kRest;
  const Vec series =
      polynomial(r * r, 1.f, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880, -1.f / 39916800, 1.f / 6227020800);
  Vec result = Vec(Bits(r * series) ^ (Bits(shifted) << 31));
  if (any_lane(Bits(abs(x) > kLargest))) [[unlikely]] {
    for (int i = 0; i < kLanes; i++) {
      if (std::abs(x[i]) > kLargest) result[i] = Cosine ? std::cos(x[i]) : std::sin(x[i]);
    }
  }
  return result;
}

// erfc(|x|), given e^(-x^2), within 1.5e-7. Abramowitz and Stegun, formula 7.1.26.
ALWAYS_INLINE Vec erfc_of_magnitude(Vec x, Vec gaussian) {
  const Vec t = 1.f / (1.f + 0.3275911f * abs(x));
  return t * gaussian * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
}

ALWAYS_INLINE Vec erf(Vec x) {
  const Vec series = polynomial(x * x, 1.f, -1.f / 3, 1.f / 10, -1.f / 42, 1.f / 216, -1.f / 1320, 1.f / 9360);
  return abs(x) < 0.6f ? 1.12837917f * x * series : with_sign_of(1.f - erfc_of_magnitude(x, exp(-x * x)), x);
}

}  // namespace mkldnn_ext::kernels::TIER
