// Operands for int16 products. The values that enter one sum are scaled to a Euclidean norm of kNorm. So each fits 16
// bits, and by the Cauchy-Schwarz inequality no sum can overflow 32.
#pragma once

#include "kernels/io/transpose.h"

namespace mkldnn_ext::kernels::TIER {

constexpr float kNorm = 32700;

// Values are multiplied by this before they are squared. The squares then lie between the two bounds for values from
// 6e-23 to 6e7. The guards fail whatever lies outside, so nothing that passes can overflow or vanish.
constexpr float kPrescale = 0x1p24f, kLeastSquare = 1e-30f, kMostSquare = 1e30f;

// The unit in which values with this sum of squares are counted. What is too small to square counts as zero, and NaN or
// infinity makes the unit so too.
ALWAYS_INLINE Vec unit_for(Vec squares) { return sqrt(squares + kLeastSquare) * (1 / kNorm); }

// The nearest integers, in the low 16 bits: adding 1.5 * 2^23 leaves a float no fraction.
ALWAYS_INLINE Bits counted(Vec v, Vec inverse_unit) { return Bits(v * inverse_unit + 0x1.8p23f); }

// A word of two terms.
ALWAYS_INLINE Vec int16_pair(Vec first, Vec second, Vec inverse_unit) {
  return Vec((counted(first, inverse_unit) & 0xffff) | counted(second, inverse_unit) << 16);
}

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
    const Vec unit = unit_for(totals(squares));
    alignas(64) float inverse[kLanes], scaled[kLanes];
    store(inverse, kPrescale / unit);
    store(scaled, unit * (1 / kPrescale));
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
  const Vec unit = unit_for(squares[0] + squares[1] + (squares[2] + squares[3])), inverse = 1.f / unit;
  for (i = 0; i + 2 <= rows; i += 2, to += to_pitch) store(to, int16_pair(row(i), row(i + 1), inverse));
  if (i < rows) store(to, int16_pair(row(i), Vec{}, inverse));
  return unit * size;
}

struct Quantized {
  Vec unit;
  Vec squares;  // of the prescaled values. It is zero only if all of them are.
};

// Each lane of two columns of `rows` vectors enters one sum. A word gets the same row of both, at the same pitch.
ALWAYS_INLINE Quantized quantize_pairs(const float* first, const float* second, int64_t pitch, int64_t rows,
                                       float* to) {
  Vec squares[2] = {};
  Bits bits{};
  for (int64_t i = 0; i < rows * pitch; i += pitch) {
    const Vec a = load(first + i) * kPrescale, b = load(second + i) * kPrescale;
    squares[0] += a * a;
    squares[1] += b * b;
    bits |= Bits(a) | Bits(b);
  }
  const Vec sum = squares[0] + squares[1], unit = unit_for(sum), inverse = kPrescale / unit;
  for (int64_t i = 0; i < rows * pitch; i += pitch)
    store(to + i, int16_pair(load(first + i), load(second + i), inverse));
  return {unit * (1 / kPrescale), bits << 1 != 0 ? sum + kLeastSquare : Vec{}};
}

// The largest magnitude in each lane of `rows` vectors. It is the `size` of a column of weights.
ALWAYS_INLINE Vec largest_magnitudes(const float* from, int64_t pitch, int64_t rows) {
  Vec most{};
  for (int64_t i = 0; i < rows; i++) most = max(abs(load(from + i * pitch)), most);
  return most;
}

}  // namespace mkldnn_ext::kernels::TIER
