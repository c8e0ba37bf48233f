// The microkernel on plain matrices, whose sums are one segment and whose results have any number of lanes.
#pragma once

#include "kernels/gemm/microkernel.h"

namespace mkldnn_ext::kernels::TIER {

// The product to use for operands that are stored as `dtype`.
inline Product product_for(Dtype dtype) {
  return dtype == Dtype::bf16 && is_fast(Product::bf16) ? Product::bf16 : Product::f32;
}

// The 32-bit words that hold so many terms of a sum.
constexpr int64_t words_for(Product product, int64_t terms) {
  return product == Product::f32 ? terms : ceil_div(terms, 2);
}

// In words, row i and term k of a are at a[a_rows[i] + k * a_step], and term k of b begins at b[k * b_step]. The rows
// of c are evenly spaced, and `c_rows` lists at least two of them. Whole vectors of b and c are touched.
struct MatrixProduct {
  const float* a;
  const int64_t* a_rows;
  int64_t a_step;
  const float* b;
  int64_t b_step;
  float* c;
  const int64_t* c_rows;
  int64_t rows, lanes, terms;
  bool accumulates;  // onto c
};

[[gnu::noinline]] inline void multiply_matrices(const MatrixProduct& m, Product product, Lookahead& ahead) {
  static constexpr Segment kWhole{0, 0};
  for (int64_t lane = 0; lane < m.lanes; lane += kPanel) {
    gemm({.a = m.a,
          .a_rows = m.a_rows,
          .a_step = m.a_step,
          .b = m.b + lane,
          .b_step = m.b_step,
          .c = m.c + lane,
          .c_rows = m.c_rows,
          .rows = m.rows,
          .lanes = std::min<int64_t>(m.lanes - lane, kPanel),
          .segments = &kWhole,
          .segment_count = 1,
          .length = words_for(product, m.terms),
          .ahead = &ahead,
          .product = product,
          .start = m.accumulates ? m.c + lane : nullptr,
          .start_pitch = m.c_rows[1]});
  }
}

}  // namespace mkldnn_ext::kernels::TIER
