// The guards of Winograd's transforms and of scaled formats. Both mix values before they multiply, so an element's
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
//                                      Noise        Floor                             Repair
//   Winograd's image passes            contrast.h   contrast.h, weight_profile.h      repair.h
//   Direct ones in a scaled format     windows.h    windows.h, weight_profile.h       direct/gather.h, in f32
//   Weight gradients                   energies.h   coactivity.h or witnesses.h       listed/kernel.h
//
// Every decision follows from the operands alone, so results repeat bit for bit.
#pragma once

#include "kernels/gemm/quantize.h"
#include "kernels/simd/math.h"

namespace mkldnn_ext::kernels::TIER {

// A value's distance from the nearest whole number. Users count on products of whole numbers to be exact.
ALWAYS_INLINE Vec fraction_of(Vec value) {
  const Vec magnitude = min(abs(value), splat(0x1p23f));
  return abs(magnitude + 0x1p23f - 0x1p23f - magnitude);
}

// `length` is the number of terms in one sum of the microkernel.
inline float contrast_limit(Format format, int64_t length, Precision precision) {
  // One normal error in 5e8 is larger. That matters only at the limit, and most elements pass with room to spare.
  constexpr double kDeviations = 6;
  return tolerance_of(precision) / (kDeviations * product_error(format, length));
}

// For a weight gradient in a scaled format, whose sums have the `length` of a patch (energies.h). The product of two
// energies has all pairs of a patch's values, so the root of that length is in the noise already.
inline float patch_contrast_limit(Format format, int64_t length, Precision precision) {
  return contrast_limit(format, length, precision) * std::sqrt(length);
}

}  // namespace mkldnn_ext::kernels::TIER
