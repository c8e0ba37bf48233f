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
  bool by_columns = false;  // a's rows lie side by side, and its terms apart

  double cycles(const Costs& c, Product product, bool lanewise) const {
    const Prices& price = c.price;
    if (product == Product::amx) return on_tiles(price, c.machine.lanes);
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

  // See gemm/by_tiles.h. Where the steps are whole, about half of a's tiles are read in place.
  double on_tiles(const Prices& price, double side) const {
    const double calls = calls_rows / rows_per_call, terms = steps / calls_rows, pieces = whole(length / side);
    const bool has_whole_steps = pieces * side == length;
    const double copying_row =
        by_columns ? price.transposed * terms / side : price.copied * terms / length * pieces / (1 + has_whole_steps);
    const double of_vector = price.tile_products * whole(rows_per_call / side) * whole(terms / side) +
                             price.copied * terms * !has_whole_steps;
    return calls * (price.tile_calls * panels + of_vector * vectors) +
           calls_rows * (copying_row * panels + (price.sums + price.copied) * vectors);
  }
};

// The least that one term of one row can cost.
inline double least_cycles(const Costs& c, const Panels& panels, Product product) {
  const Prices& price = c.price;
  const double vectors = panels.groups * c.machine.vectors(panels.results),
               broadcasts = price.broadcasts * panels.count();
  if (product == Product::amx) return price.tile_products * vectors / (2 * panels.lanes * panels.lanes);
  if (product == Product::bf16) return (price.dot_bf16 * vectors + broadcasts) / 2;
  return panels.lanewise ? price.narrow_fma * vectors : price.fma * vectors + broadcasts;
}

// Calls body(product) for each that the direct kernels can use, the likeliest first.
template <class F>
void for_products(const Costs& c, bool may_pair, F body) {
  if (c.problem.precision == Precision::bf16 && may_pair && !c.problem.only_direct) {
    if (c.machine.amx_products) body(Product::amx);
    if (c.machine.bf16_products) body(Product::bf16);
  }
  body(Product::f32);
}

}  // namespace mkldnn_ext::kernels
