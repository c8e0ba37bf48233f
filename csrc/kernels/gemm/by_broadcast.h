// The microkernel's inner loop on CPUs where a broadcast from memory costs no more than a load.
#pragma once

#include "kernels/gemm/gemm.h"

namespace mkldnn_ext::kernels::TIER {

// The terms between two fetches within a sum.
template <class Layout>
constexpr int64_t fetch_period(Format format) {
  return kIsBlocked<Layout> ? block_words(format) : kFetchPeriod;
}

// Adds all terms to a tile whose rows begin at `a`. It fetches that many `lines` in each period.
template <Format F, class Layout, int Rows, int Vectors>
ALWAYS_INLINE void add_terms(const Gemm<Layout>& g, const float* const (&a)[Rows], int lines,
                             Vec (&sum)[Rows][Vectors]) {
  constexpr bool kListed = kIsListed<Layout>, kBlocked = kIsBlocked<Layout>;
  constexpr int kRowStride = row_stride<Layout>(F);
  // Listed rows share an offset. The others share a pointer, which saves the indexed loads.
  const auto term_at = [&](int64_t offset) INLINE_LAMBDA {
    if constexpr (kListed) {
      return offset;
    } else {
      return a[0] + offset;
    }
  };
  const auto multiply = [&](auto term, const float* b) INLINE_LAMBDA {
    Vec column[Vectors];
    UNROLL for (int v = 0; v < Vectors; v++) column[v] = load(b + v * kLanes);
    UNROLL for (int i = 0; i < Rows; i++) {
      Vec factor;
      if constexpr (kListed) {
        factor = broadcast(a[i] + term);
      } else {
        factor = broadcast(term + i * kRowStride);
      }
      UNROLL for (int v = 0; v < Vectors; v++) sum[i][v] = multiply_add<F>(sum[i][v], factor, column[v]);
    }
  };
  const int64_t a_step = g.a.step, b_step = kBlocked ? Vectors * kLanes : g.b.step;
  if (kListed && g.sum.length == 1) {
    for (const Segment& segment : g.sum.segments) multiply(term_at(segment.a), g.b.words + segment.b);
    return;
  }
  for (const Segment& segment : g.sum.segments) {
    auto term = term_at(segment.a);
    const float* b = g.b.words + segment.b;
    int64_t left = g.sum.length;
    for (; kBlocked && left >= kRowStride; left -= kRowStride, term += a_step, b += kRowStride * b_step) {
      if (lines) g.periodic()->fetch(lines);
      _Pragma("GCC unroll 4") for (int k = 0; k < kRowStride; k++) multiply(term + k, b + k * b_step);
    }
    for (const int64_t period = lines ? kFetchPeriod : g.sum.length; left > 0; left -= period) {
      if (lines) g.periodic()->fetch(lines);
      const float* const end = b + std::min(left, period) * b_step;
      do {
        multiply(term, b);
        term += kBlocked ? 1 : a_step;
        b += b_step;
      } while (b != end);
    }
  }
}

}  // namespace mkldnn_ext::kernels::TIER
