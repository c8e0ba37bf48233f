// The microkernel that skips zeros. One row's sums fill the registers, and each of its factors that is not zero
// multiplies a row of a panel that stays in the first cache.
#pragma once

#include "kernels/io/epilogue.h"

namespace mkldnn_ext::kernels::TIER {

constexpr int kSparseWidth = kSparseVectors * kLanes, kSparseDepth = sparse_depth(kLanes);

inline bool all_finite(const float* values, int64_t count) {
  Bits wrong{};
  for (int64_t i = 0; i < count; i += kLanes) wrong |= Bits(load(values + i) - load(values + i));
  return !any_lane(wrong << 1);
}

// For each row, one bit for each of its `length` factors that is not zero. A row's last vector is read whole.
inline void find_nonzeros(const float* a, int64_t pitch, int64_t rows, int64_t length, std::uint64_t* masks) {
  for (int64_t i = 0; i < rows; i++, a += pitch) {
    std::uint64_t mask = 0;
    for (int64_t k = 0; k < length; k += kLanes) mask |= std::uint64_t{nonzero_lanes(load(a + k))} << k;
    masks[i] = mask & (~std::uint64_t{0} >> (64 - length));
  }
}

// For each row i and lane j:
//   c[j / kPanel * c_panel + i * kPanel + j % kPanel] (+)= sum over k < length of a[i * a_pitch + k] * b[k][j]
// A zero times an infinity is NaN, so nothing is skipped unless b is finite.
struct SparseRows {
  const float* a;
  const std::uint64_t* masks;
  int64_t a_pitch;
  const float* b;
  float* c;
  int64_t c_panel, length;
  bool finite, accumulate;
};

[[gnu::noinline]] inline void multiply(const SparseRows& given, Range rows, Lookahead& ahead) {
  const SparseRows s = given;  // a local copy, which the stores below cannot alias
  const std::uint64_t forced = s.finite ? 0 : ~std::uint64_t{0} >> (64 - s.length);
  const int lines = ahead.lines_during(kSparseVectors * s.length);
  for (int64_t i = rows.first; i < rows.end(); i++) {
    const float* const a = s.a + i * s.a_pitch;
    ahead.fetch(lines);
    Vec sum[kSparseVectors] = {};
    for (std::uint64_t mask = s.masks[i] | forced; mask; mask &= mask - 1) {
      const std::uint64_t k = __builtin_ctzll(mask);
      const Vec factor = broadcast(a + k);
      const float* b = s.b + k * kSparseWidth;
      asm("" : "+r"(b));  // a plain address keeps each load fused with its multiplication
      UNROLL for (int v = 0; v < kSparseVectors; v++) sum[v] += factor * load(b + v * kLanes);
    }
    UNROLL for (int v = 0; v < kSparseVectors; v++) {
      float* const c = s.c + v / kPanelVectors * s.c_panel + i * kPanel + v % kPanelVectors * kLanes;
      store(c, s.accumulate ? sum[v] + load(c) : sum[v]);
    }
  }
}

}  // namespace mkldnn_ext::kernels::TIER
