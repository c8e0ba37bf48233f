// The microkernel's inner loop on NEON, which multiplies by one lane of a register. So a is loaded in whole vectors
// where its packing allows: four terms of one row, or one term of four rows.
#pragma once

#include "kernels/gemm/gemm.h"

namespace mkldnn_ext::kernels::TIER {

// The format that each layout's callers use besides f32. NEON multiplies int16 no faster than f32.
constexpr Product narrow_product(Layout layout) { return layout == Layout::listed ? Product::bf16 : Product::f32; }

// The steps of the sum between two fetches of what lies ahead.
constexpr int64_t fetch_period(Layout, Product) { return kFetchPeriod; }

// Adds the kLanes terms that follow each other from a[i][term] on.
template <Product P, int Rows, int Vectors>
ALWAYS_INLINE void add_four_terms(const float* const (&a)[Rows], int64_t term, const float*& b, int64_t b_step,
                                  Vec (&sum)[Rows][Vectors]) {
  Vec factors[Rows];
  UNROLL for (int i = 0; i < Rows; i++) factors[i] = load(a[i] + term);
  for_constants<kLanes>([&](auto lane) INLINE_LAMBDA {
    // With 24 sums and 6 factors, two registers are left for b.
    UNROLL for (int v = 0; v < Vectors; v++) {
      const Vec column = load(b + v * kLanes);
      UNROLL for (int i = 0; i < Rows; i++) sum[i][v] = multiply_add<P, lane()>(sum[i][v], factors[i], column);
    }
    b += b_step;
  });
}

// Adds one term. If the rows are `Adjacent`, each load serves four of them, and the last overlaps the one before.
template <Product P, bool Adjacent, int Rows, int Vectors>
ALWAYS_INLINE void add_term(const float* const (&a)[Rows], int64_t term, const float* b, Vec (&sum)[Rows][Vectors]) {
  constexpr int kShared = Adjacent && Rows >= kLanes ? kLanes : 1;
  Vec columns[Vectors], factors;
  UNROLL for (int v = 0; v < Vectors; v++) columns[v] = load(b + v * kLanes);
  for_constants<Rows>([&](auto i) INLINE_LAMBDA {
    constexpr int kFirst = std::min(i() / kShared * kShared, Rows - kShared);
    if constexpr (i() % kShared == 0) factors = kShared > 1 ? load(a[kFirst] + term) : load_word(a[kFirst] + term);
    UNROLL for (int v = 0; v < Vectors; v++) sum[i()][v] =
        multiply_add<P, i() - kFirst>(sum[i()][v], factors, columns[v]);
  });
}

// Adds all terms to a tile whose rows begin at `a`.
template <Layout L, Product P, int Rows, int Vectors>
ALWAYS_INLINE void add_terms(const Gemm& g, const float* const (&a)[Rows], Fetches lines, Vec (&sum)[Rows][Vectors]) {
  constexpr bool kListed = L == Layout::listed, kBlocks = L == Layout::blocks;
  const int64_t a_step = g.a_step, b_step = g.b_step;
  const bool by_fours = kBlocks || (kListed && a_step == 1);
  const int64_t period = lines.in_period ? kFetchPeriod : g.length;
  for (const Segment* s = g.segments; s != g.segments + g.segment_count; s++) {
    int64_t term = s->a;
    const float* b = g.b + s->b;
    for (int64_t left = g.length; left > 0; left -= period) {
      if (lines.in_period) lines.periodic->fetch(lines.in_period);
      int64_t count = std::min(left, period);
      for (; by_fours && count >= kLanes; count -= kLanes, term += kBlocks ? a_step : kLanes)
        add_four_terms<P>(a, term, b, b_step, sum);
      for (; count > 0; count--, term += kBlocks ? 1 : a_step, b += b_step)
        add_term<P, L == Layout::columns>(a, term, b, sum);
    }
  }
}

}  // namespace mkldnn_ext::kernels::TIER
