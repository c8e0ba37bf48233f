// The transforms of Winograd's F(Tile, 3), in one dimension and applied along each axis of a tile.
//
// F(4, 3) interpolates at 0, +-5/8, +-3/2 and infinity, which halves the error of the usual 0, +-1, +-2 at the same
// cost. F(2, 3) uses 0, +-1 and infinity. Values are ordered that way, and each +- pair shares its even and odd sums.
#pragma once

#include "kernels/vector.h"

namespace mkldnn_ext::kernels::TIER {

template <int Tile>
struct Points {
  static constexpr int kCount = Tile + 2, kPairs = Tile / 2;
  static constexpr float kPositive[2] = {Tile == 4 ? 0.625f : 1.f, 1.5f};

  // Tables, since the compiler would not fold these loops inside a kernel.
  static constexpr auto kPower = [] {
    std::array<std::array<float, 4>, 2> powers{};
    for (int pair = 0; pair < 2; pair++) {
      for (int n = 0; n < 4; n++) powers[pair][n] = n ? powers[pair][n - 1] * kPositive[pair] : 1;
    }
    return powers;
  }();

  // The reciprocal of the product of each finite point's distances to the others.
  static constexpr auto kWeight = [] {
    const auto point = [](int j) { return j == 0 ? 0.0 : j % 2 ? kPositive[j / 2] : -kPositive[j / 2 - 1]; };
    std::array<double, kCount - 1> weights{};
    for (int i = 0; i < kCount - 1; i++) {
      weights[i] = 1;
      for (int j = 0; j < kCount - 1; j++) weights[i] /= j == i ? 1 : point(i) - point(j);
    }
    return weights;
  }();
};

// B^T: the input tile times each point's Lagrange numerator.
template <int Tile>
struct InputTransform {
  static constexpr int kIn = Tile + 2, kOut = Tile + 2;

  ALWAYS_INLINE static void apply(const Vec* d, Vec* out) {
    using P = Points<Tile>;
    if constexpr (Tile == 2) {
      out[0] = d[2] - d[0], out[1] = d[2] + d[1], out[2] = d[2] - d[1], out[3] = d[3] - d[1];
    } else {
      constexpr float a2 = P::kPower[0][2], b2 = P::kPower[1][2];
      out[0] = d[4] - (a2 + b2) * d[2] + a2 * b2 * d[0];
      out[5] = d[5] - (a2 + b2) * d[3] + a2 * b2 * d[1];
      UNROLL for (int pair = 0; pair < 2; pair++) {
        const float other = pair ? a2 : b2;
        const Vec even = d[4] - other * d[2], odd = d[3] - other * d[1];
        out[2 * pair + 1] = even + P::kPositive[pair] * odd;
        out[2 * pair + 2] = even - P::kPositive[pair] * odd;
      }
    }
  }
};

// A polynomial of N coefficients at each point. Weighted with N = 3 this is G; plain with N = Tile it is A.
template <int Tile, int N, bool Weighted>
struct Evaluate {
  static constexpr int kIn = N, kOut = Tile + 2;

  ALWAYS_INLINE static void apply(const Vec* c, Vec* out) {
    using P = Points<Tile>;
    out[0] = Weighted ? c[0] * static_cast<float>(P::kWeight[0]) : c[0];
    out[kOut - 1] = c[N - 1];
    UNROLL for (int pair = 0; pair < P::kPairs; pair++) {
      const float scale = Weighted ? P::kWeight[2 * pair + 1] : 1;
      Vec even = c[0], odd = c[1];
      if constexpr (N > 2) even += P::kPower[pair][2] * c[2];
      if constexpr (N > 3) odd += P::kPower[pair][2] * c[3];
      even *= scale;
      out[2 * pair + 1] = even + scale * P::kPositive[pair] * odd;
      out[2 * pair + 2] = even - scale * P::kPositive[pair] * odd;
    }
  }
};

// The transpose of Evaluate: G^T and A^T.
template <int Tile, int N, bool Weighted>
struct Combine {
  static constexpr int kIn = Tile + 2, kOut = N;

  ALWAYS_INLINE static void apply(const Vec* m, Vec* out) {
    using P = Points<Tile>;
    UNROLL for (int n = 0; n < N; n++) {
      UNROLL for (int pair = 0; pair < P::kPairs; pair++) {
        const float factor = P::kPower[pair][n] * (Weighted ? P::kWeight[2 * pair + 1] : 1);
        const Vec both = n % 2 ? m[2 * pair + 1] - m[2 * pair + 2] : m[2 * pair + 1] + m[2 * pair + 2];
        out[n] = pair ? out[n] + factor * both : n == N - 1 ? m[kIn - 1] + factor * both : factor * both;
      }
    }
    out[0] += Weighted ? m[0] * static_cast<float>(P::kWeight[0]) : m[0];
  }
};

template <class F, class Read, class Write>
ALWAYS_INLINE void transform_line(Read read, Write write) {
  Vec in[F::kIn], out[F::kOut];
  UNROLL for (int i = 0; i < F::kIn; i++) in[i] = read(i);
  F::apply(in, out);
  UNROLL for (int i = 0; i < F::kOut; i++) write(i, out[i]);
}

template <class F, class Write>
ALWAYS_INLINE void transform_plane(const float* from, int64_t row, int64_t column, Write write) {
  Vec half[F::kIn][F::kOut];
  _Pragma("GCC unroll 1") for (int i = 0; i < F::kIn; i++, from += row) {
    transform_line<F>([&](int j) INLINE_LAMBDA { return load(from + j * column); },
                      [&](int j, Vec v) INLINE_LAMBDA { half[i][j] = v; });
  }
  _Pragma("GCC unroll 1") for (int j = 0; j < F::kOut; j++) {
    transform_line<F>([&](int i) INLINE_LAMBDA { return half[i][j]; },
                      [&](int i, Vec v) INLINE_LAMBDA { write(i, j, v); });
  }
}

constexpr auto kStore = [](float* p, Vec v) INLINE_LAMBDA { store(p, v); };
constexpr auto kNothing = []() INLINE_LAMBDA {};

// Applies F along the last `Rank` axes of one tile, for one vector of channels, and hands each result and its address
// to `put`. `meanwhile` is called before each 2-D slice.
template <class F, int Rank, class Put = decltype(kStore), class Meanwhile = decltype(kNothing)>
ALWAYS_INLINE void transform(const float* from, const Extent from_strides, float* to, const Extent to_strides,
                             Put put = {}, Meanwhile meanwhile = {}) {
  const auto write = [&](int d, int i, int j, Vec v)
                         INLINE_LAMBDA { put(to + d * to_strides[0] + i * to_strides[1] + j * to_strides[2], v); };
  if constexpr (Rank == 2) {
    meanwhile();
    transform_plane<F>(from, from_strides[1], from_strides[2],
                       [&](int i, int j, Vec v) INLINE_LAMBDA { write(0, i, j, v); });
  } else {
    Vec planes[F::kOut][F::kOut][F::kIn];
    _Pragma("GCC unroll 1") for (int d = 0; d < F::kIn; d++) {
      meanwhile();
      transform_plane<F>(from + d * from_strides[0], from_strides[1], from_strides[2],
                         [&](int i, int j, Vec v) INLINE_LAMBDA { planes[i][j][d] = v; });
    }
    _Pragma("GCC unroll 1") for (int i = 0; i < F::kOut; i++) {
      _Pragma("GCC unroll 1") for (int j = 0; j < F::kOut; j++) {
        transform_line<F>([&](int d) INLINE_LAMBDA { return planes[i][j][d]; },
                          [&](int d, Vec v) INLINE_LAMBDA { write(d, i, j, v); });
      }
    }
  }
}

// The strides of a dense cube of `edge` elements a side that are `step` apart.
constexpr Extent cube(int64_t edge, int64_t step) { return {edge * edge * step, edge * step, step}; }

}  // namespace mkldnn_ext::kernels::TIER
