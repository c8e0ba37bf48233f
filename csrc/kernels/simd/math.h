// Elementary functions of a vector, within a few units in the last place. They are inlined into the kernels, where a
// call of Sleef for each vector would spill the registers. A lane's result never depends on the other lanes, or on
// where the function is inlined (see multiply_add).
#pragma once

#include "kernels/simd/vector.h"

namespace mkldnn_ext::kernels::TIER {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kRootOfHalf = 0.70710678f;

// Floats of this size are 1 apart. So adding it to a smaller number leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// The layout of a float.
constexpr std::uint32_t kFloatSignBit = 0x80000000;
constexpr int kFloatFractionBits = 23, kFloatExponentBias = 127;

// Horner's rule. The coefficients are given from the constant term up.
template <class... Rest>
ALWAYS_INLINE Vec polynomial(Vec x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return multiply_add(x, polynomial(x, rest...), constant);
  }
}

// A NaN in x stays, and a bound that is NaN has no effect.
ALWAYS_INLINE Vec clamp(Vec x, Vec low, Vec high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

ALWAYS_INLINE Vec with_sign_of(Vec magnitude, Vec x) { return Vec(Bits(magnitude) | (Bits(x) & kFloatSignBit)); }

// Splits e^x into 2^n e^r with |r| <= ln(2) / 2, and returns e^r and n. e^r is its Taylor series to the 7th power,
// whose remainder is below 2^-27.
ALWAYS_INLINE std::pair<Vec, Vec> exp_parts(Vec x) {
  constexpr float kInverseLog2 = 1.44269504f;
  // ln(2) in two parts. The first has 9 bits, so its product with n is exact.
  constexpr float kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;
  const Vec n = multiply_add(x, kInverseLog2, kRounder) - kRounder;
  const Vec r = multiply_add(n, -kLog2Low, multiply_add(n, -kLog2High, x));
  return {polynomial(r, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040), n};
}

// In f32, e^x is zero below -104 and infinite above 88.8, so the clamp changes no result.
ALWAYS_INLINE Vec exp(Vec x) {
  const auto [fraction, n] = exp_parts(clamp(x, splat(-105), splat(89)));
  return times_power_of_two(fraction, n);
}

// e^x for x <= 0, but zero in place of a subnormal number, which would slow down the products that it enters.
ALWAYS_INLINE Vec exp_or_zero(Vec x) {
  constexpr float kLeastNormal = -87;  // e^x is subnormal below -87.3
  const auto [fraction, n] = exp_parts(x);
  const Vec power_of_two = Vec((Bits(n + kRounder) + kFloatExponentBias) << kFloatFractionBits);
  return x < kLeastNormal ? Vec{} : fraction * power_of_two;
}

// e^x - 1, given e^x. Near 0 that difference cancels, so there it comes from the Taylor series.
ALWAYS_INLINE Vec expm1(Vec x, Vec exponential) {
  const Vec series = x * polynomial(x, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720);
  return abs(x) < 0.25f ? series : exponential - 1.f;
}

ALWAYS_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

// With e = e^(-2 |x|) - 1, tanh(|x|) is -e / (e + 2), which neither overflows nor cancels.
ALWAYS_INLINE Vec tanh(Vec x) {
  const Vec exponent = -2.f * abs(x);
  const Vec e = expm1(exponent, exp(exponent));
  return with_sign_of(abs(e / (e + 2.f)), x);
}

// x = 2^n m with sqrt(1/2) <= m < sqrt(2). Then log(m) = 2 atanh(s) with s = (m - 1) / (m + 1), and |s| < 0.172, so
// five terms of the series of atanh are enough. A subnormal x is first scaled into the normal range.
ALWAYS_INLINE Vec log(Vec x) {
  constexpr float kLog2 = 0.69314718f;
  const auto is_subnormal = x < std::numeric_limits<float>::min();
  const Bits bits = Bits(is_subnormal ? x * 0x1p23f : x);
  const Ints exponent = Ints(bits - Bits(splat(kRootOfHalf))) >> kFloatFractionBits;
  const Vec m = Vec(bits - (Bits(exponent) << kFloatFractionBits));
  const Vec s = (m - 1.f) / (m + 1.f);
  const Vec n = __builtin_convertvector(exponent, Vec) - (is_subnormal ? splat(23) : Vec{});
  const Vec result = multiply_add(n, kLog2, s * polynomial(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9));
  const Vec if_not_positive = x == 0.f  ? splat(-kInfinity)
                              : x < 0.f ? splat(std::numeric_limits<float>::quiet_NaN())
                                        : x;
  return x > 0.f ? (x < kInfinity ? result : x) : if_not_positive;
}

// 1 + x is rounded. Scaling its logarithm by x / (sum - 1), the true increment over the rounded one, makes up for that.
ALWAYS_INLINE Vec log1p(Vec x) {
  const Vec sum = 1.f + x;
  return sum == 1.f ? x : x == kInfinity ? x : log(sum) * (x / (sum - 1.f));
}

// sin(x), or cos(x). |x| = k pi / 2 + r with |r| <= pi / 4, and the last two bits of k choose among sin(r), cos(r) and
// their negatives. The series of cos(r) never exceeds 1, so no result leaves [-1, 1].
template <bool Cosine>
ALWAYS_INLINE Vec sine(Vec x) {
  // pi / 2 in four parts. The first three have 11 bits each, so their products with k are exact while k has at most 13.
  // That holds up to kLargest. Larger arguments go to the library.
  constexpr double kQuarterTurn = 1.57079632679489661923;
  constexpr auto truncated = [](double unit) { return static_cast<int64_t>(kQuarterTurn / unit) * unit; };
  constexpr float kFirst = truncated(0x1p-10);
  constexpr float kSecond = truncated(0x1p-21) - truncated(0x1p-10);
  constexpr float kThird = truncated(0x1p-32) - truncated(0x1p-21);
  constexpr float kFourth = kQuarterTurn - truncated(0x1p-32);
  constexpr float kLargest = 1e4;
  const Vec magnitude = abs(x);
  const Vec k_in_low_bits = multiply_add(magnitude, 1 / kQuarterTurn, kRounder);
  const Vec k = k_in_low_bits - kRounder;
  Vec r = magnitude;
  UNROLL for (const float part : {kFirst, kSecond, kThird, kFourth}) r = multiply_add(k, -part, r);
  const Vec square = r * r;
  const Vec sin_r = r * polynomial(square, 1.f, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880);
  const Vec cos_r = polynomial(square, 1.f, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320, -1.f / 3628800);
  const Bits quadrant = Bits(k_in_low_bits) + (Cosine ? 1 : 0);
  const Bits sign = ((quadrant << 30) ^ (Cosine ? Bits{} : Bits(x))) & kFloatSignBit;
  const Vec result = Vec(Bits((quadrant & 1) != 0 ? cos_r : sin_r) ^ sign);
  if (!any_lane(Bits(magnitude > kLargest))) [[likely]]
    return result;
  return magnitude > kLargest ? library_sine(x, Cosine) : result;
}

// erfc(|x|), given e^(-x^2), within 1.5e-7. Abramowitz and Stegun, formula 7.1.26.
ALWAYS_INLINE Vec erfc_of_magnitude(Vec x, Vec gaussian) {
  const Vec t = 1.f / multiply_add(abs(x), 0.3275911f, 1.f);
  const Vec series = polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  return as_stored<float>(t * gaussian * series);
}

// Near 0, 1 - erfc(x) cancels, so there the result comes from the Taylor series.
ALWAYS_INLINE Vec erf(Vec x) {
  constexpr float kTwoOverRootOfPi = 1.12837917f;
  const Vec series = polynomial(x * x, 1.f, -1.f / 3, 1.f / 10, -1.f / 42, 1.f / 216, -1.f / 1320, 1.f / 9360);
  return abs(x) < 0.6f ? kTwoOverRootOfPi * x * series : with_sign_of(1.f - erfc_of_magnitude(x, exp(-x * x)), x);
}

}  // namespace mkldnn_ext::kernels::TIER
