// Winograd's transforms in one dimension, derived from the points in tiling.h. Each pair of opposite points shares its
// even and odd sums.
#pragma once

#include "kernels/simd/vector.h"

namespace mkldnn_ext::kernels::TIER {

// Tables, since the compiler would not fold the loops that fill them inside a kernel.
template <int N>
struct Points {
  static constexpr int kPairs = (N - 1) / 2, kZero = 1 - N % 2;

  // Row j has the coefficients of the product of (x^2 - p^2) over the pairs other than j. The last row leaves none out.
  static constexpr auto kProduct = [] {
    std::array<std::array<double, kPairs + 1>, kPairs + 1> rows{};
    for (int j = 0; j <= kPairs; j++) {
      rows[j][0] = 1;
      for (int pair = 0; pair < kPairs; pair++) {
        const double square = kPoints[N].positive[pair] * kPoints[N].positive[pair];
        for (int k = kPairs; k >= 0 && pair != j; k--) rows[j][k] = (k ? rows[j][k - 1] : 0) - square * rows[j][k];
      }
    }
    return rows;
  }();

  // kPower[weighted][pair][k] is p^k, and if weighted is divided by the product of p's distances to the other points.
  static constexpr auto kPower = [] {
    std::array<std::array<std::array<float, N>, kPairs>, 2> powers{};
    for (int pair = 0; pair < kPairs; pair++) {
      const double p = kPoints[N].positive[pair];
      double distances = 0, power = 1;
      for (int k = kPairs; k >= 0; k--) distances = distances * p * p + kProduct[pair][k];
      distances *= 2 * p * (kZero ? p : 1);
      for (int k = 0; k < N; k++, power *= p) {
        powers[0][pair][k] = power;
        powers[1][pair][k] = power / distances;
      }
    }
    return powers;
  }();

  static constexpr float kZeroWeight[2] = {1, static_cast<float>(1 / kProduct[kPairs][0])};
};

// B^T: the input tile times each point's Lagrange numerator.
template <int N>
struct InputLine {
  static constexpr int kIn = N, kOut = N;

  ALWAYS_INLINE static void apply(const Vec* d, Vec* out) {
    using P = Points<N>;
    const auto times_product = [&](int row, int first) INLINE_LAMBDA {
      const int degree = P::kPairs - (row < P::kPairs);
      Vec sum = d[first + 2 * degree];
      UNROLL for (int k = degree - 1; k >= 0; k--) sum += static_cast<float>(P::kProduct[row][k]) * d[first + 2 * k];
      return sum;
    };
    UNROLL for (int pair = 0; pair < P::kPairs; pair++) {
      const Vec high = times_product(pair, P::kZero + 1), low = times_product(pair, P::kZero);
      const float p = P::kPower[0][pair][1];
      out[2 * pair] = high + p * low;
      out[2 * pair + 1] = P::kZero ? high - p * low : p * low - high;  // the sign gives both points one weight
    }
    if constexpr (P::kZero) out[N - 2] = times_product(P::kPairs, 0);
    out[N - 1] = times_product(P::kPairs, P::kZero);
  }
};

// A polynomial at each point. Weighted this is G, and plain it is A.
template <int N, int Coefficients, bool Weighted>
struct EvaluateLine {
  static constexpr int kIn = Coefficients, kOut = N;

  ALWAYS_INLINE static void apply(const Vec* c, Vec* out) {
    using P = Points<N>;
    UNROLL for (int pair = 0; pair < P::kPairs; pair++) {
      Vec sums[2] = {};
      UNROLL for (int k = 0; k < kIn; k++) {
        const Vec term = P::kPower[Weighted][pair][k] * c[k];
        sums[k % 2] = k < 2 ? term : sums[k % 2] + term;
      }
      out[2 * pair] = sums[0] + sums[1];
      out[2 * pair + 1] = sums[0] - sums[1];
    }
    if constexpr (P::kZero) out[N - 2] = P::kZeroWeight[Weighted] * c[0];
    out[N - 1] = c[kIn - 1];
  }
};

// The transpose of that: G^T and A^T.
template <int N, int Coefficients, bool Weighted>
struct CombineLine {
  static constexpr int kIn = N, kOut = Coefficients;

  ALWAYS_INLINE static void apply(const Vec* m, Vec* out) {
    using P = Points<N>;
    UNROLL for (int k = 0; k < kOut; k++) {
      UNROLL for (int pair = 0; pair < P::kPairs; pair++) {
        const Vec both = k % 2 ? m[2 * pair] - m[2 * pair + 1] : m[2 * pair] + m[2 * pair + 1];
        const Vec term = P::kPower[Weighted][pair][k] * both;
        out[k] = pair ? out[k] + term : k == kOut - 1 ? m[N - 1] + term : term;
      }
    }
    if constexpr (P::kZero) out[0] += P::kZeroWeight[Weighted] * m[N - 2];
  }
};

struct CopyLine {
  static constexpr int kIn = 1, kOut = 1;
  ALWAYS_INLINE static void apply(const Vec* in, Vec* out) { out[0] = in[0]; }
};

// `count` turns, each of which moves the source and the target so far.
struct Loop {
  int64_t count = 1, from = 0, to = 0;
};

// Transforms a line of vectors for each turn of three nested loops. It may work in place.
using LineKernel = void (*)(const float* from, int64_t from_step, float* to, int64_t to_step, const Loop* loops);

template <class Line>
void transform_lines(const float* from, int64_t from_step, float* to, int64_t to_step, const Loop* loops) {
  const Loop inner = loops[2];
  for (int64_t i = 0; i < loops[0].count; i++) {
    for (int64_t j = 0; j < loops[1].count; j++) {
      const float* source = from + i * loops[0].from + j * loops[1].from;
      float* target = to + i * loops[0].to + j * loops[1].to;
      for (int64_t left = inner.count; left > 0; left--, source += inner.from, target += inner.to) {
        Vec in[Line::kIn], out[Line::kOut];
        const float* read = source;
        float* write = target;
        // Hidden from the compiler, which would keep an address for each vector and run out of registers.
        UNROLL for (int k = 0; k < Line::kIn; k++, read += from_step) {
          asm("" : "+r"(read));
          in[k] = load(read);
        }
        Line::apply(in, out);
        UNROLL for (int k = 0; k < Line::kOut; k++, write += to_step) {
          asm("" : "+r"(write));
          store(write, out[k]);
        }
      }
    }
  }
}

// What is carried to the planes, and from them.
enum class Carried { input, weights, gradient, results, weight_gradient };

// `size` is the number of taps or results.
inline LineKernel line_kernel(Carried what, int64_t points, int64_t size) {
  LineKernel kernel = transform_lines<CopyLine>;
  if (points == 1) return kernel;
  with_constant<kMostPoints - 2>(points - 2, [&](auto number) {
    constexpr int kN = number() + 2;
    if (what == Carried::input) kernel = transform_lines<InputLine<kN>>;
    with_constant<kN - 1>(size, [&](auto count) {
      if (what == Carried::weights) kernel = transform_lines<EvaluateLine<kN, count(), true>>;
      if (what == Carried::weight_gradient) kernel = transform_lines<CombineLine<kN, count(), true>>;
      if constexpr (count() > 1) {
        if (what == Carried::gradient) kernel = transform_lines<EvaluateLine<kN, count(), false>>;
        if (what == Carried::results) kernel = transform_lines<CombineLine<kN, count(), false>>;
      }
    });
  });
  return kernel;
}

}  // namespace mkldnn_ext::kernels::TIER
