// Activations and their derivatives, on one vector. At a kink each takes the side that torch takes, and each is NaN or
// infinite where torch's is. Those without an exponential do torch's operations in torch's order, and so give its bits.
#pragma once

#include "kernels/simd/math.h"

namespace mkldnn_ext::kernels::TIER {

// The cumulative distribution function of the standard normal distribution, given gaussian = e^(-x^2 / 2).
ALWAYS_INLINE Vec normal_cdf(Vec x, Vec gaussian) {
  const Vec tails = erfc_of_magnitude(kRootOfHalf * x, gaussian);
  return x < 0.f ? 0.5f * tails : multiply_add(tails, -0.5f, 1.f);
}

// GELU's approximation of that function is (1 + tanh(u)) / 2 = sigmoid(2 u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
constexpr float kTanhScale = 1.59576912f;  // 2 sqrt(2 / pi)
constexpr float kTanhCubic = 0.044715f;
ALWAYS_INLINE Vec tanh_cdf(Vec x) { return sigmoid(x * multiply_add(x * x, kTanhScale * kTanhCubic, kTanhScale)); }

// An activation with its two parameters in registers; see Activation for their meaning.
template <Act Kind>
struct Activator {
  static constexpr Act kKind = Kind;
  // tanh(softplus(x)) is n / (n + 2) with n = e^x (e^x + 2), which beyond this limit rounds to 1.
  static constexpr float kMishLimit = 20;
  static constexpr float kInverseRootOfTwoPi = 0.39894228f;
  Vec first, second;

  ALWAYS_INLINE Activator(Vec first, Vec second) : first(first), second(second) {}

  // Loads the parameters for the vector of channels that starts at `channel`.
  ALWAYS_INLINE Activator(const Activation& act, int64_t channel)
      : first(Kind == Act::leaky ? load(act.slopes + channel) : splat(act.first)), second(splat(act.second)) {}

  ALWAYS_INLINE Vec operator()(Vec x) const {
    if constexpr (Kind == Act::clamp) return clamp(x, first, second);
    if constexpr (Kind == Act::leaky) return x > 0.f ? x : x * first;
    if constexpr (Kind == Act::silu) return x / (1.f + exp(-x));
    if constexpr (Kind == Act::hardswish) return x * clamp(x + 3.f, Vec{}, splat(6)) / 6.f;
    if constexpr (Kind == Act::elu) return x > 0.f ? x : -first * expm1(x, exp(x));
    if constexpr (Kind == Act::mish) {
      const Vec e = exp(x > kMishLimit ? splat(kMishLimit) : x);
      const Vec n = as_stored<float>(e * (e + 2.f));
      return x * (n / (n + 2.f));
    }
    if constexpr (Kind == Act::gelu) return x * normal_cdf(x, exp(-0.5f * x * x));
    if constexpr (Kind == Act::gelu_tanh) return x * tanh_cdf(x);
    return x;
  }

  ALWAYS_INLINE Vec backward(Vec grad, Vec x) const {
    if constexpr (Kind == Act::clamp) {
      // Where x is NaN, torch's ReLU passes the gradient on, and its clamp between two bounds does not. A ReLU's upper
      // bound is NaN.
      const Vec unless_bounded_above = second == second ? Vec{} : grad;
      return x <= first ? Vec{} : x < second ? grad : unless_bounded_above;
    }
    if constexpr (Kind == Act::leaky) return x > 0.f ? grad : grad * first;
    if constexpr (Kind == Act::hardswish) return x <= -3.f ? Vec{} : x >= 3.f ? grad : grad * (x / 3.f + 0.5f);
    if constexpr (Kind == Act::elu) return x > 0.f ? grad : grad * -first * exp(x);
    if constexpr (Kind == Act::mish) {
      const Vec e = exp(x > kMishLimit ? splat(kMishLimit) : x);
      const Vec n = as_stored<float>(e * (e + 2.f));
      const Vec inverse = 1.f / (n + 2.f);
      const Vec slope = x > kMishLimit ? Vec{} : 4.f * e * (1.f + e) * inverse;
      return grad * (inverse * multiply_add(x, slope, n));
    }
    if constexpr (Kind == Act::silu) {
      const Vec s = sigmoid(x);
      return grad * s * multiply_add(x, 1.f - s, 1.f);
    }
    if constexpr (Kind == Act::gelu) {
      const Vec gaussian = exp(-0.5f * x * x);
      return grad * multiply_add(kInverseRootOfTwoPi * x, gaussian, normal_cdf(x, gaussian));
    }
    if constexpr (Kind == Act::gelu_tanh) {
      const Vec s = tanh_cdf(x);
      return grad * multiply_add(s * (1.f - s) * x, multiply_add(x * x, 3 * kTanhScale * kTanhCubic, kTanhScale), s);
    }
    return grad;
  }
};

// Calls body with the Activator type for `kind`, wrapped in std::type_identity.
template <class F>
ALWAYS_INLINE void with_activator(Act kind, F body) {
  // with_constant counts from 1.
  with_constant<static_cast<int>(Act::gelu_tanh) + 1>(static_cast<int>(kind) + 1, [&](auto number) INLINE_LAMBDA {
    body(std::type_identity<Activator<static_cast<Act>(number() - 1)>>{});
  });
}

}  // namespace mkldnn_ext::kernels::TIER
