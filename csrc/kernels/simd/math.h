// Elementary functions of a vector, within a few units in the last place. They are inlined into the kernels, where a
// call of Sleef for each vector would spill the registers. A lane's result never depends on the other lanes, or on
// where the function is inlined (see multiply_add).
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
    return multiply_add(x, polynomial(x, rest...), constant);
  }
}

ALWAYS_INLINE Vec clamp(Vec x, Vec low, Vec high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

ALWAYS_INLINE Vec with_sign_of(Vec magnitude, Vec x) { return Vec(Bits(magnitude) | (Bits(x) & 0x80000000)); }

// e^x = 2^n e^r with |r| <= ln(2) / 2. Returns e^r and n. The first part of ln(2) has 9 bits, so its product with n is
// exact.
ALWAYS_INLINE std::pair<Vec, Vec> exp_parts(Vec x) {
  const Vec n = multiply_add(x, 1.44269504f, kRounder) - kRounder;
  const Vec r = multiply_add(n, 2.12194440e-4f, multiply_add(n, -0.693359375f, x));
  return {polynomial(r, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040), n};
}

// Overflows and underflows where e^x does, which is within the clamp's bounds.
ALWAYS_INLINE Vec exp(Vec x) {
  const auto [fraction, n] = exp_parts(clamp(x, splat(-105), splat(89)));
  return times_power_of_two(fraction, n);
}

// e^x for x <= 0, but zero in place of a subnormal number, which would slow down the products that it enters.
ALWAYS_INLINE Vec exp_or_zero(Vec x) {
  const auto [fraction, n] = exp_parts(x);
  return x < -87.f ? Vec{} : fraction * Vec((Bits(n + kRounder) + 127) << 23);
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
  const Vec result = multiply_add(n, 0.69314718f, s * polynomial(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9));
  const Vec special = x == 0.f ? splat(-kInfinity) : x < 0.f ? splat(std::numeric_limits<float>::quiet_NaN()) : x;
  return x > 0.f ? (x < kInfinity ? result : x) : special;
}

// The quotient makes up for the rounding of 1 + x.
ALWAYS_INLINE Vec log1p(Vec x) {
  const Vec sum = 1.f + x;
  return sum == 1.f ? x : x == kInfinity ? x : log(sum) * (x / (sum - 1.f));
}

// x = k pi / 2 + r with |r| <= pi / 4, and k's last two bits choose among sin(r), cos(r) and their negatives. The
// series of cos(r) is 1 less something, so no result leaves [-1, 1]. The first three parts of pi / 2 have 11 bits, so
// their products with k are exact while k has 13.
template <bool Cosine>
ALWAYS_INLINE Vec sine(Vec x) {
  constexpr double kQuarterTurn = 1.57079632679489661923;
  constexpr auto cut = [](double unit) { return static_cast<int64_t>(kQuarterTurn / unit) * unit; };
  constexpr float kFirst = cut(0x1p-10), kSecond = cut(0x1p-21) - cut(0x1p-10), kThird = cut(0x1p-32) - cut(0x1p-21);
  constexpr float kRest = kQuarterTurn - cut(0x1p-32), kLargest = 1e4;
  const Vec size = abs(x);
  const Vec shifted = multiply_add(size, 1 / kQuarterTurn, kRounder);
  const Vec k = shifted - kRounder;
  Vec r = size;
  UNROLL for (const float part : {kFirst, kSecond, kThird, kRest}) r = multiply_add(k, -part, r);
  const Vec square = r * r;
  const Vec odd = r * polynomial(square, 1.f, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880);
  const Vec even = polynomial(square, 1.f, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320, -1.f / 3628800);
  const Bits quadrant = Bits(shifted) + (Cosine ? 1 : 0);
  const Bits sign = (quadrant << 30 ^ (Cosine ? Bits{} : Bits(x))) & 0x80000000;
  const Vec result = Vec(Bits((quadrant & 1) != 0 ? even : odd) ^ sign);
  if (!any_lane(Bits(size > kLargest))) [[likely]]
    return result;
  return size > kLargest ? library_sine(x, Cosine) : result;
}

// erfc(|x|), given e^(-x^2), within 1.5e-7. Abramowitz and Stegun, formula 7.1.26.
ALWAYS_INLINE Vec erfc_of_magnitude(Vec x, Vec gaussian) {
  const Vec t = 1.f / multiply_add(abs(x), 0.3275911f, 1.f);
  const Vec series = polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  return as_stored<float>(t * gaussian * series);
}

ALWAYS_INLINE Vec erf(Vec x) {
  const Vec series = polynomial(x * x, 1.f, -1.f / 3, 1.f / 10, -1.f / 42, 1.f / 216, -1.f / 1320, 1.f / 9360);
  return abs(x) < 0.6f ? 1.12837917f * x * series : with_sign_of(1.f - erfc_of_magnitude(x, exp(-x * x)), x);
}

}  // namespace mkldnn_ext::kernels::TIER
