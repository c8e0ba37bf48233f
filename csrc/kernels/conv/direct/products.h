// What the microkernel of gemm.h costs.
#pragma once

#include "kernels/conv/planner/estimate.h"

namespace mkldnn_ext::kernels {

constexpr double kFirstCache = 6144;  // floats that stay in it beside the other operand

// The microkernel's work on `steps` of its sum in all, which are counted once for each row.
struct Products {
  double steps, rows_per_call, length;  // the last is of one segment
  double calls_rows;                    // rows over all calls
  double panels, vectors, panel_floats;

  void count(Work& work, Product product, bool lanewise) const {
    const double height = rows_per_call / std::ceil(rows_per_call / (vectors == panels ? 8 : 6));
    const double idle = std::max(1.0, 6 / (height * vectors / panels));  // few sums wait for each other
    (lanewise ? work.narrow_fma : product == Product::bf16 ? work.dot_bf16 : work.fma) += steps * vectors * idle;
    if (!lanewise) work.broadcasts += steps * panels;
    (panel_floats > kFirstCache ? work.far_columns : work.columns) += steps / height * vectors;
    work.segments += steps / height / length * panels;
    work.sums += calls_rows * vectors;
    work.gemm_calls += calls_rows / height * panels;
  }
};

inline std::vector<Product> products_for(const Problem& p, const Machine& m, bool possible) {
  if (p.bf16 && m.bf16_products && possible) return {Product::f32, Product::bf16};
  return {Product::f32};
}

}  // namespace mkldnn_ext::kernels
