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

// One bit for each of a row's `count` factors that is not zero. The row's last vector is read whole.
ALWAYS_INLINE std::uint64_t nonzero_mask(const float* row, int64_t count) {
  std::uint64_t mask = 0;
  for (int64_t k = 0; k < count; k += kLanes) mask |= std::uint64_t{nonzero_lanes(load(row + k))} << k;
  return mask & (~std::uint64_t{0} >> (64 - count));
}

// c[j / kPanel * c_panel + i * kPanel + j % kPanel] (+)= sum over k < length of a[i * a_pitch + k] * b[k * kSparseWidth
// + j] A zero times an infinity is NaN, so nothing is skipped unless b is finite.
struct SparseRows {
  const float* a;
  int64_t a_pitch;
  const float* b;
  float* c;
  int64_t c_panel, rows, length;
  bool finite, accumulate;
};

[[gnu::noinline]] inline void multiply(const SparseRows s, Lookahead& ahead) {
  const std::uint64_t all = ~std::uint64_t{0} >> (64 - s.length);
  const int lines = ahead.lines_during(kSparseVectors * s.length);
  std::uint64_t next = nonzero_mask(s.a, s.length);
  for (int64_t i = 0; i < s.rows; i++) {
    const float* const a = s.a + i * s.a_pitch;
    std::uint64_t mask = s.finite ? next : all;
    if (i + 1 < s.rows) next = nonzero_mask(a + s.a_pitch, s.length);
    ahead.fetch(lines);
    Vec sum[kSparseVectors] = {};
    for (; mask; mask &= mask - 1) {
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

// Hands channels `c` of box number `index` to the epilogue. `values` is [panel][pixel][channel], and pixel i goes to
// base + rows[i].
inline void write_panels(const Epilogue& epilogue, int64_t index, const Box& box, Range c, float* values,
                         int64_t panel_step, int64_t base, std::span<const int64_t> rows) {
  for_blocks(c, kPanel, [&](Range k) {
    PanelWriter writer(epilogue, index, box.samples.first, k);
    for_blocks({0, box.points()}, 32,
               [&](Range run) { writer.take(values + run.first * kPanel, base, &rows[run.first], run.count); });
    writer.finish();
    values += panel_step;
  });
}

}  // namespace mkldnn_ext::kernels::TIER
