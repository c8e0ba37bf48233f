// The microkernel's inner loop for paired products. Some cores have two pipes for additions beside their two for FMAs,
// and a plain product leaves them idle. Winograd's identity for inner products (1968) uses them:
//
//   a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1
//
// The last two products depend on one row or one lane alone. quantize.h adds them up as its "correction". It also gives
// each row and lane a norm of 1, since the additions would lose the smaller operand's digits.
//
// All four pipes are busy if a pair is followed by one plain term. So each whole block of kLanes terms begins with as
// many such triples as it holds, and all other terms are plain.
#pragma once

#include "kernels/gemm/gemm.h"

namespace mkldnn_ext::kernels::TIER {

// Adds all terms to a tile whose rows begin at `a`. It fetches that many `lines` for each block.
template <class Layout, int Rows, int Vectors>
ALWAYS_INLINE void add_paired_terms(const Gemm<Layout>& g, const float* const (&a)[Rows], int lines,
                                    Vec (&sum)[Rows][Vectors]) {
  constexpr bool kBlocked = kIsBlocked<Layout>;
  const int64_t a_step = kBlocked ? 1 : g.a.step, b_step = kBlocked ? Vectors * kLanes : g.b.step;
  // The compiler would otherwise keep a pointer for each row and each term of a triple, and run out of registers.
  const auto next = [&](int64_t term) INLINE_LAMBDA {
    term += a_step;
    asm("" : "+r"(term));
    return term;
  };
  for (const Segment& segment : g.sum.segments) {
    int64_t term = segment.a;
    const float* b = g.b.words + segment.b;
    const auto add_plain_term = [&]() INLINE_LAMBDA {
      Vec column[Vectors];
      UNROLL for (int v = 0; v < Vectors; v++) column[v] = load(b + v * kLanes);
      UNROLL for (int i = 0; i < Rows; i++) {
        const Vec factor = broadcast(a[i] + term);
        UNROLL for (int v = 0; v < Vectors; v++) add_product(sum[i][v], factor, column[v]);
      }
      term = next(term);
      b += b_step;
    };
    const auto add_pair = [&]() INLINE_LAMBDA {
      Vec b0[Vectors], b1[Vectors];
      UNROLL for (int v = 0; v < Vectors; v++) b0[v] = load(b + v * kLanes);
      UNROLL for (int v = 0; v < Vectors; v++) b1[v] = load(b + b_step + v * kLanes);
      const int64_t second = next(term);
      UNROLL for (int i = 0; i < Rows; i++) {
        const Vec a0 = broadcast(a[i] + term), a1 = broadcast(a[i] + second);
        UNROLL for (int v = 0; v < Vectors; v++) add_product(sum[i][v], a0 + b1[v], a1 + b0[v]);
      }
      term = next(second);
      b += 2 * b_step;
    };
    for (int64_t block = 0; block < g.sum.length / kLanes; block++) {
      if (lines) g.periodic()->fetch(lines);
      _Pragma("GCC unroll 1") for (int pair = 0; pair < kPairsInBlock; pair++) {
        add_pair();
        add_plain_term();
      }
      UNROLL for (int k = 3 * kPairsInBlock; k < kLanes; k++) add_plain_term();
      if (kBlocked) term += g.a.step - kLanes;
    }
    _Pragma("GCC unroll 1") for (int64_t k = 0; k < g.sum.length % kLanes; k++) add_plain_term();
  }
}

}  // namespace mkldnn_ext::kernels::TIER
