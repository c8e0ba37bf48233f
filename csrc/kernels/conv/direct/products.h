// What the microkernel of gemm/microkernel.h costs.
#pragma once

#include "kernels/conv/planner/search.h"

namespace mkldnn_ext::kernels {

constexpr double kFirstCache = 6144;  // floats that stay in it beside the other operand

// The microkernel's work on `steps` of its sum in all, which are counted once for each row.
struct Products {
  double steps, rows_per_call, length;  // the last is of one segment
  double calls_rows;                    // rows over all calls
  double panels, vectors, panel_floats;

  double cycles(const Prices& price, Product product, bool lanewise) const {
    const double per_height = whole(rows_per_call / (vectors == panels ? 8 : 6)) / rows_per_call;
    const double busy = std::max(vectors, 6 * per_height * panels);  // few sums wait for each other
    const double multiplying = lanewise                   ? price.narrow_fma * busy
                               : product == Product::bf16 ? price.dot_bf16 * busy + price.broadcasts * panels
                                                          : price.fma * busy + price.broadcasts * panels;
    const double loading =
        (panel_floats > kFirstCache ? price.far_columns : price.columns) * vectors + price.segments * panels / length;
    return steps * (multiplying + per_height * loading) +
           calls_rows * (price.sums * vectors + price.gemm_calls * per_height * panels);
  }
};

// Calls body(product) for each that the direct kernels can use, the likeliest first.
template <class F>
void for_products(const Costs& c, bool may_pair, F body) {
  if (c.problem.precision == Precision::bf16 && c.machine.bf16_products && may_pair && !c.problem.only_direct)
    body(Product::bf16);
  body(Product::f32);
}

}  // namespace mkldnn_ext::kernels
