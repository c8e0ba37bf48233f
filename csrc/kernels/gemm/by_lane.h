// The microkernel's inner loop on NEON, which multiplies by one lane of a register. So a is loaded in whole vectors
// where its packing allows: four terms of one row, or one term of four rows.
#pragma once

#include "kernels/gemm/gemm.h"

namespace mkldnn_ext::kernels::TIER {

// The terms between two fetches within a sum.
template <class Layout>
constexpr int64_t fetch_period(Format) {
  return kFetchPeriod;
}

// Adds the kLanes terms that follow each other from a[i][term] on.
template <Format F, int Rows, int Vectors>
ALWAYS_INLINE void add_four_terms(const float* const (&a)[Rows], int64_t term, const float*& b, int64_t b_step,
                                  Vec (&sum)[Rows][Vectors]) {
  Vec factors[Rows];
  UNROLL for (int i = 0; i < Rows; i++) factors[i] = load(a[i] + term);
  for_constants<kLanes>([&](auto lane) INLINE_LAMBDA {
    // With 24 sums and 6 factors, two registers are left for b.
    UNROLL for (int v = 0; v < Vectors; v++) {
      const Vec column = load(b + v * kLanes);
      UNROLL for (int i = 0; i < Rows; i++) sum[i][v] = multiply_add<F, lane()>(sum[i][v], factors[i], column);
    }
    b += b_step;
  });
}

// Adds one term. If the rows are `Adjacent`, each load serves four of them, and the last overlaps the one before.
template <Format F, bool Adjacent, int Rows, int Vectors>
ALWAYS_INLINE void add_term(const float* const (&a)[Rows], int64_t term, const float* b, Vec (&sum)[Rows][Vectors]) {
  constexpr int kShared = Adjacent && Rows >= kLanes ? kLanes : 1;
  Vec columns[Vectors], factors;
  UNROLL for (int v = 0; v < Vectors; v++) columns[v] = load(b + v * kLanes);
  for_constants<Rows>([&](auto i) INLINE_LAMBDA {
    constexpr int kFirst = std::min(i() / kShared * kShared, Rows - kShared);
    if constexpr (i() % kShared == 0) factors = kShared > 1 ? load(a[kFirst] + term) : load_word(a[kFirst] + term);
    UNROLL for (int v = 0; v < Vectors; v++) sum[i()][v] =
        multiply_add<F, i() - kFirst>(sum[i()][v], factors, columns[v]);
  });
}

// Adds all terms to a tile whose rows begin at `a`. It fetches that many `lines` in each period.
template <Format F, class Layout, int Rows, int Vectors>
ALWAYS_INLINE void add_terms(const Gemm<Layout>& g, const float* const (&a)[Rows], int lines,
                             Vec (&sum)[Rows][Vectors]) {
  constexpr bool kBlocked = kIsBlocked<Layout>;
  constexpr int kBlock = block_words(F);
  const int64_t a_step = g.a.step, b_step = g.b.step;
  const bool by_fours = kBlocked ? kBlock == kLanes : kIsListed<Layout> && a_step == 1;
  const int64_t period = lines ? kFetchPeriod : g.sum.length;
  for (const Segment& segment : g.sum.segments) {
    int64_t term = segment.a;
    const float* b = g.b.words + segment.b;
    for (int64_t left = g.sum.length; left > 0; left -= period) {
      if (lines) g.periodic()->fetch(lines);
      int64_t count = std::min(left, period);
      for (; by_fours && count >= kLanes; count -= kLanes, term += kBlocked ? a_step : kLanes)
        add_four_terms<F>(a, term, b, b_step, sum);
      for (int64_t k = 1; k <= count; k++, b += b_step) {
        add_term<F, std::is_same_v<Layout, ColumnRows>>(a, term, b, sum);
        term += kBlocked ? 1 + (k % kBlock == 0) * (a_step - kBlock) : a_step;
      }
    }
  }
}

}  // namespace mkldnn_ext::kernels::TIER
