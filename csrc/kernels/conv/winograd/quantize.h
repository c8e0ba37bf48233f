// Operands for int16 products. The values that enter one sum are scaled to a Euclidean norm of kNorm. So each fits 16
// bits, and by the Cauchy-Schwarz inequality no sum can overflow 32.
#pragma once

#include "kernels/conv/guards/contract.h"
#include "kernels/io/transpose.h"

namespace mkldnn_ext::kernels::TIER {

constexpr float kNorm = 32700;

// The unit in which values with this sum of squares are counted. What is too small to square counts as zero, and NaN or
// infinity makes the unit so too.
ALWAYS_INLINE Vec unit_of(Vec squares) { return sqrt(squares + kLeastSquare) * (1 / kNorm); }

// The nearest integers, in the low 16 bits.
ALWAYS_INLINE Bits counted(Vec v, Vec inverse_unit) { return Bits(v * inverse_unit + 0x1.8p23f); }

// Each row of `length` floats enters one sum. Vector v of row i goes to
// to + i * to_row + v * to_vector, and the row's unit to units[i * to_unit].
[[gnu::noinline]] inline void quantize_rows(const float* from, int64_t pitch, int64_t rows, int64_t length, float* to,
                                            int64_t to_row, int64_t to_vector, float* units, int64_t to_unit) {
  for (int64_t first = 0; first < rows; first += kLanes) {
    const int64_t count = std::min<int64_t>(kLanes, rows - first);
    const float* const block = from + first * pitch;
    Vec squares[kLanes];
    for (int64_t i = 0; i < kLanes; i++) {
      Vec sum{};
      for (int64_t j = 0; j < length && i < count; j += kLanes) {
        const Vec value = load(block + i * pitch + j) * kPrescale;
        sum += value * value;
      }
      squares[i] = sum;
    }
    const Vec unit = unit_of(totals(squares));
    alignas(64) float inverse[kLanes], scaled[kLanes];
    store(inverse, kPrescale / unit), store(scaled, unit * (1 / kPrescale));
    for (int64_t i = 0; i < count; i++) {
      float* target = to + (first + i) * to_row;
      const Vec factor = splat(inverse[i]);
      for (int64_t j = 0; j < length; j += kLanes, target += to_vector) {
        const Bits values = counted(load(block + i * pitch + j), factor);
        *reinterpret_cast<UnalignedHalves*>(target) = narrowed(values & 0xffff);
      }
      units[(first + i) * to_unit] = scaled[i];
    }
  }
}

// Each lane of a column of `rows` vectors, divided by `size`, enters one sum. Writes pairs of rows, which may overwrite
// the column, and returns the unit.
ALWAYS_INLINE Vec quantize_column(const float* from, int64_t pitch, int64_t rows, Vec size, float* to,
                                  int64_t to_pitch) {
  const Vec scale = size > 0.f ? 1.f / size : Vec{};
  const auto row = [&](int64_t i) INLINE_LAMBDA { return load(from + i * pitch) * scale; };
  Vec squares[4] = {};
  int64_t i = 0;
  for (; i + 4 <= rows; i += 4) {
    UNROLL for (int j = 0; j < 4; j++) squares[j] += row(i + j) * row(i + j);
  }
  for (; i < rows; i++) squares[0] += row(i) * row(i);
  const Vec unit = unit_of(squares[0] + squares[1] + (squares[2] + squares[3])), inverse = 1.f / unit;
  for (i = 0; i + 2 <= rows; i += 2, to += to_pitch)
    store(to, Vec((counted(row(i), inverse) & 0xffff) | counted(row(i + 1), inverse) << 16));
  if (i < rows) store(to, Vec(counted(row(i), inverse) & 0xffff));
  return unit * size;
}

}  // namespace mkldnn_ext::kernels::TIER
