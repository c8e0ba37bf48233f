// The contract that Winograd's guards keep: an element's error is a small share of the sum of the magnitudes of its own
// terms. Transforms mix the values of a tile, so their error follows the whole tile's size instead. The guards compare
// the two, and what fails is computed again without transforms.
#pragma once

#include "kernels/simd/math.h"

namespace mkldnn_ext::kernels::TIER {

// Values are multiplied by this before they are squared. The squares then lie between the two bounds for values from
// 6e-23 to 6e7, and the guards fail whatever lies outside: nothing that passes can overflow in a transform.
constexpr float kPrescale = 0x1p24f, kLeastSquare = 1e-30f, kMostSquare = 1e30f;

// How many times the Euclidean norm of the terms that a tile mixes may exceed the sum of the magnitudes of a result's
// own. `length` is the number of terms in one sum of the microkernel.
inline float contrast_limit(const Tiling& tiling, Product product, int64_t length, Precision precision) {
  constexpr double kDeviations = 8;  // the largest of 1e9 errors, in the worst corner of its tile
  // Rounding a bf16 result takes its part.
  const double tolerance = precision == Precision::f32 ? 1e-4 : precision == Precision::tf32 ? 1e-3 : 2e-2 - 0x1p-8;
  return tolerance / (kDeviations * tiling.amplification() * product_error(product, length));
}

// Sample number i of a sequence that spreads evenly over [0, count) wherever it stops.
inline int64_t spread_sample(int64_t i, int64_t count) {
  constexpr double kGoldenRatio = 0.6180339887498949;
  const double turns = (i + 0.5) * kGoldenRatio;
  return (turns - std::floor(turns)) * count;
}

}  // namespace mkldnn_ext::kernels::TIER
