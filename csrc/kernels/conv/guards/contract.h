// The guards of Winograd's transforms and of int16 products. Both mix values before they multiply, so an element's
// error follows the size of its neighbours. The contract (docs/numerics.md) wants it below a tolerance times the
// element's "terms": the sum of the magnitudes of its own products.
//
// The argument is the same in all three passes:
//  1. Rounding errors are independent, so an element's error is about normal. Its deviation is at most product_error()
//     times the element's "noise", a weighted Euclidean norm of the products that are mixed into it.
//  2. The guard finds a "floor", a lower bound for the element's terms.
//  3. If noise / floor, the "contrast", is below contrast_limit(), then an error of kDeviations keeps the contract.
//  4. Every other element is computed again from its own terms, in f32.
//
//                            Noise             Floor                                  Repair
//   Forward, input gradient  contrast.h        contrast.h with weight_profile.h       repair.h
//   Weight gradient          energies.h        meetings.h, or else witnesses.h        sparse/weight_gradient.h
//
// Every decision follows from the operands alone, so results repeat bit for bit.
#pragma once

#include "kernels/simd/math.h"

namespace mkldnn_ext::kernels::TIER {

// Values are multiplied by this before they are squared. The squares then lie between the two bounds for values from
// 6e-23 to 6e7, and the guards fail whatever lies outside: nothing that passes can overflow in a transform.
constexpr float kPrescale = 0x1p24f, kLeastSquare = 1e-30f, kMostSquare = 1e30f;

// `length` is the number of terms in one sum of the microkernel.
inline float contrast_limit(Product product, int64_t length, Precision precision) {
  // One normal error in 5e8 is larger. That matters only at the limit, and most elements pass with room to spare.
  constexpr double kDeviations = 6;
  return tolerance_of(precision) / (kDeviations * product_error(product, length));
}

// The time that repairs may take before another plan is faster, in units of a direct convolution's in f32.
inline double repair_budget(const Tiling& tiling, Product product) {
  // The next best plan is then in f32 with the same tiles, or direct in bf16. They take 0.05 to 0.25 longer.
  if (product == Product::int16) return tiling.planes() > 1 ? 0.2 : 0.1;
  constexpr double kTransforms = 0.2, kLeastBudget = 0.05;  // the first is typical of 64 to 512 channels
  return std::max(1 - kTransforms - 1 / tiling.saving(), kLeastBudget);
}

}  // namespace mkldnn_ext::kernels::TIER
