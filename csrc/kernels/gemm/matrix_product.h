// The microkernel on plain matrices, whose sums are one segment and whose results have any number of lanes.
#pragma once

#include "kernels/gemm/microkernel.h"

namespace mkldnn_ext::kernels::TIER {

// The format for operands that are stored as `dtype`.
inline Format format_for(Dtype dtype) {
  return dtype == Dtype::bf16 && is_fast(Format::bf16) ? Format::bf16 : Format::f32;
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

[[gnu::noinline]] inline void multiply_matrices(const MatrixProduct& m, Format format, Lookahead& ahead) {
  for_blocks({0, m.lanes}, kPanel, [&](Range lanes) {
    float* const c = m.c + lanes.first;
    gemm(ListedGemm{.format = format,
                    .a = {m.a, m.rows, m.a_rows, m.a_step},
                    .b = {m.b + lanes.first, lanes.count, m.b_step},
                    .c = {c, m.c_rows, m.accumulates ? c : nullptr, m.c_rows[1]},
                    .sum = {words_for(format, m.terms)},
                    .ahead = &ahead});
  });
}

}  // namespace mkldnn_ext::kernels::TIER
