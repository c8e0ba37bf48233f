// The microkernel's inner loop where a broadcast from memory costs no more than a load.
#pragma once

#include "kernels/gemm/gemm.h"

namespace mkldnn_ext::kernels::TIER {

// The format that each layout's callers use besides f32.
constexpr Product narrow_product(Layout layout) { return layout == Layout::listed ? Product::bf16 : Product::int16; }

// The steps of the sum between two fetches of what lies ahead.
constexpr int64_t fetch_period(Layout layout, Product product) {
  return layout == Layout::blocks ? block_words(product) : kFetchPeriod;
}

// Adds all terms to a tile whose rows begin at `a`.
template <Layout L, Product P, int Rows, int Vectors>
ALWAYS_INLINE void add_terms(const Gemm& g, const float* const (&a)[Rows], Fetches lines, Vec (&sum)[Rows][Vectors]) {
  constexpr bool kListed = L == Layout::listed, kBlocks = L == Layout::blocks;
  constexpr int kRowStride = row_stride(L, P);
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
      UNROLL for (int v = 0; v < Vectors; v++) sum[i][v] = multiply_add<P>(sum[i][v], factor, column[v]);
    }
  };
  const int64_t a_step = g.a_step, b_step = kBlocks ? Vectors * kLanes : g.b_step;
  const Segment* const last = g.segments + g.segment_count;
  if (kListed && g.length == 1) {
    for (const Segment* s = g.segments; s != last; s++) multiply(term_at(s->a), g.b + s->b);
    return;
  }
  for (const Segment* s = g.segments; s != last; s++) {
    auto term = term_at(s->a);
    const float* b = g.b + s->b;
    int64_t left = g.length;
    for (; kBlocks && left >= kRowStride; left -= kRowStride, term += a_step, b += kRowStride * b_step) {
      if (lines.in_period) lines.periodic->fetch(lines.in_period);
      _Pragma("GCC unroll 4") for (int k = 0; k < kRowStride; k++) multiply(term + k, b + k * b_step);
    }
    for (const int64_t period = lines.in_period ? kFetchPeriod : g.length; left > 0; left -= period) {
      if (lines.in_period) lines.periodic->fetch(lines.in_period);
      const float* const end = b + std::min(left, period) * b_step;
      do {
        multiply(term, b);
        term += kBlocks ? 1 : a_step;
        b += b_step;
      } while (b != end);
    }
  }
}

}  // namespace mkldnn_ext::kernels::TIER
