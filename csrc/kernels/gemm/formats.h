// The number formats in which the microkernel multiplies. A word of 32 bits holds one f32 value, or two 16-bit values
// that are neighbours along the sum. packing.h makes the words of f32 and bf16, and winograd/quantize.h those of int16.
#pragma once

#include "kernels/simd/vector.h"

namespace mkldnn_ext::kernels::TIER {

template <Product P>
struct Format {
  ALWAYS_INLINE static Vec multiply_add(Vec sum, Vec a, Vec b) { return TIER::multiply_add<P>(sum, a, b); }

  // A finished sum in f32. Integers count in a unit for each row of a, and one for each lane of b.
  ALWAYS_INLINE static Vec rescale(Vec sum, const float* row_units, int64_t row, const float* lane_units, int lane) {
    if constexpr (P != Product::int16) return sum;
    return __builtin_convertvector(Ints(sum), Vec) * row_units[row] * load(lane_units + lane);
  }
};

// The words that hold one vector's worth of values.
constexpr int block_words(Product product) { return product == Product::f32 ? kLanes : kLanes / 2; }

}  // namespace mkldnn_ext::kernels::TIER
