// Activations and their derivatives. Each passes NaN on, and takes torch's side at a kink.
#pragma once

#include "kernels/simd/vector.h"

namespace mkldnn_ext::kernels::TIER {

template <class... Rest>
ALWAYS_INLINE Vec polynomial(Vec x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return constant + x * polynomial(x, rest...);
  }
}

// e^x = 2^n e^r with |r| <= ln(2) / 2. Saturates to 0 and infinity beyond |x| = 87.
ALWAYS_INLINE Vec exp(Vec x) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec shifted = x * 1.44269504f + kRound;
  const Vec n = shifted - kRound;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const Vec power = Vec((Bits(shifted) + 127) << 23);
  const Vec result = power * polynomial(r, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
  return x < -87.f ? Vec{} : x > 87.f ? splat(std::numeric_limits<float>::infinity()) : result;
}

// e^x - 1, which near 0 has to come from the series.
ALWAYS_INLINE Vec expm1(Vec x) {
  const Vec series = x * polynomial(x, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720);
  return abs(x) < 0.25f ? series : exp(x) - 1.f;
}

ALWAYS_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

// The standard normal distribution function, given e^(-x^2 / 2). Abramowitz and Stegun, formula 7.1.26.
ALWAYS_INLINE Vec normal_cdf(Vec x, Vec gaussian) {
  const Vec t = 1.f / (1.f + (0.3275911f * 0.70710678f) * Vec(Bits(x) & 0x7fffffff));
  const Vec series = polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const Vec tail = 0.5f * t * gaussian * series;
  return x < 0.f ? tail : 1.f - tail;
}

ALWAYS_INLINE Vec clamp(Vec x, Vec low, Vec high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

// An activation with its parameters in registers, for the vector of channels that starts at `channel`.
template <Act Kind>
struct Activator {
  static constexpr Act kKind = Kind;
  static constexpr float kTanhScale = 1.59576912f, kTanhCubic = 0.044715f;  // 2 sqrt(2 / pi)
  // tanh(softplus(x)) is n / (n + 2) with n = e^x (e^x + 2), which beyond this limit rounds to 1.
  static constexpr float kMishLimit = 20;
  Vec first{}, second{};

  ALWAYS_INLINE Activator(const Activation& act, int64_t channel) {
    if constexpr (Kind == Act::clamp || Kind == Act::elu) first = splat(act.low), second = splat(act.high);
    if constexpr (Kind == Act::leaky) first = load(act.slope + channel);
  }

  ALWAYS_INLINE Vec operator()(Vec x) const {
    if constexpr (Kind == Act::clamp) return clamp(x, first, second);
    if constexpr (Kind == Act::leaky) return x > 0.f ? x : x * first;
    if constexpr (Kind == Act::silu) return x / (1.f + exp(-x));
    if constexpr (Kind == Act::hardswish) return x * clamp(x + 3.f, Vec{}, splat(6)) * (1.f / 6);
    if constexpr (Kind == Act::elu) return x > 0.f ? x : -first * expm1(x);
    if constexpr (Kind == Act::mish) {
      const Vec e = exp(x > kMishLimit ? splat(kMishLimit) : x), n = e * (e + 2.f);
      return x * (n / (n + 2.f));
    }
    if constexpr (Kind == Act::gelu) return x * normal_cdf(x, exp(-0.5f * x * x));
    if constexpr (Kind == Act::gelu_tanh) return x * sigmoid(kTanhScale * x * (1.f + kTanhCubic * x * x));
    return x;
  }

  ALWAYS_INLINE Vec backward(Vec grad, Vec x) const {
    if constexpr (Kind == Act::clamp) return x <= first ? Vec{} : x >= second ? Vec{} : grad;
    if constexpr (Kind == Act::leaky) return x > 0.f ? grad : grad * first;
    if constexpr (Kind == Act::hardswish) return x <= -3.f ? Vec{} : x >= 3.f ? grad : grad * (x * (1.f / 3) + 0.5f);
    if constexpr (Kind == Act::elu) return x <= 0.f ? grad * -first * exp(x) : grad;
    if constexpr (Kind == Act::mish) {
      x = x > kMishLimit ? splat(kMishLimit) : x;
      const Vec e = exp(x), n = e * (e + 2.f), inverse = 1.f / (n + 2.f);
      return grad * inverse * (n + 4.f * x * (e * (1.f + e) * inverse));
    }
    if constexpr (Kind == Act::silu) {
      const Vec s = sigmoid(x);
      return grad * s * (1.f + x * (1.f - s));
    }
    if constexpr (Kind == Act::gelu) {
      const Vec gaussian = exp(-0.5f * x * x);
      return grad * (normal_cdf(x, gaussian) + 0.39894228f * x * gaussian);
    }
    if constexpr (Kind == Act::gelu_tanh) {
      const Vec s = sigmoid(kTanhScale * x * (1.f + kTanhCubic * x * x));
      // s (1 - s) goes first: it is 0 wherever the cubic would overflow.
      return grad * (s + s * (1.f - s) * x * (kTanhScale * (1.f + 3 * kTanhCubic * x * x)));
    }
    return grad;
  }
};

// Calls body with the Activator type for `kind`, wrapped in std::type_identity.
template <class F>
ALWAYS_INLINE void with_activator(Act kind, F body) {
  with_constant<static_cast<int>(Act::gelu_tanh) + 1>(static_cast<int>(kind) + 1, [&](auto number) INLINE_LAMBDA {
    body(std::type_identity<Activator<static_cast<Act>(number() - 1)>>{});
  });
}

}  // namespace mkldnn_ext::kernels::TIER
