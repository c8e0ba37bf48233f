// The operands of the scaled formats. The values that enter one sum are scaled to a fixed Euclidean norm. That of int16
// lets each value fit 16 bits, and by the Cauchy-Schwarz inequality no sum can overflow 32. That of paired products
// is 1.
#pragma once

#include "kernels/gemm/instructions.h"
#include "kernels/io/transpose.h"

namespace mkldnn_ext::kernels::TIER {

// Values are multiplied by this before they are squared. The squares then lie between the two bounds for values from
// 6e-23 to 6e7. The guards fail whatever lies outside, so nothing that passes can overflow or vanish.
constexpr float kPrescale = 0x1p24f, kLeastSquare = 1e-30f, kMostSquare = 1e30f;

// The unit in which values with this sum of squares are counted. What is too small to square counts as zero, and NaN or
// infinity makes the unit so too.
ALWAYS_INLINE Vec unit_for(Format format, Vec squares) {
  constexpr float kInt16Norm = 32700;
  return sqrt(squares + kLeastSquare) * (format == Format::int16 ? 1 / kInt16Norm : 1);
}

// Paired products negate the terms k for which this holds, in both operands. Every other pair then has mixed signs, so
// the corrections of values that are all positive cancel, and do not make the sums large.
template <class Number>
constexpr auto is_negated(Number k) {
  return (k & 2) != 0;
}

// The nearest integers, in the low 16 bits: adding 1.5 * 2^23 leaves a float no fraction.
ALWAYS_INLINE Bits counted(Vec v, Vec inverse_unit) { return Bits(v * inverse_unit + 0x1.8p23f); }

// A word of two terms.
ALWAYS_INLINE Vec int16_pair(Vec first, Vec second, Vec inverse_unit) {
  return Vec((counted(first, inverse_unit) & 0xffff) | counted(second, inverse_unit) << 16);
}

// Vector v of row i goes to words + i * row + v * vector, and the row's unit to units[i * unit].
struct QuantizedRows {
  float* words;
  int64_t row, vector;
  float* units;
  int64_t unit, to_correction = 0;
};

// Scales a row for paired products. Returns a vector whose lanes add up to its correction.
ALWAYS_INLINE Vec scale_for_pairs(const float* from, int64_t length, Vec factor, float* to, int64_t to_vector) {
  factor = is_negated(lane_numbers()) ? -factor : factor;
  Vec products{};
  for (int64_t j = 0; j < length; j += kLanes, to += to_vector) {
    const Vec value = load(from + j) * factor;
    store(to, value);
    if (j + kLanes <= length) products += value * permute(value, (lane_numbers() + 1) % kLanes);
  }
  return lane_numbers() % 3 == 0 && lane_numbers() < 3 * kPairsInBlock ? products : Vec{};
}

// Quantizes at most kLanes rows. Lane i of `squares` is the sum of the squares of row i, after kPrescale. The words may
// overwrite the rows.
[[gnu::noinline]] inline void quantize_measured_rows(Format format, const float* from, int64_t pitch, int64_t rows,
                                                     int64_t length, Vec squares, const QuantizedRows& target) {
  const QuantizedRows to = target;  // a local copy, which the stores below cannot alias
  const Vec unit = unit_for(format, squares), inverse = kPrescale / unit;
  // With a unit of zero, a row of zeros gives exact zeros.
  const Vec stored = squares == 0.f ? Vec{} : unit * (1 / kPrescale);
  for (int64_t i = 0; i < rows; i++) to.units[i * to.unit] = stored[i];
  if (format == Format::int16) {
    for (int64_t i = 0; i < rows; i++) {
      const Vec factor = splat(inverse[i]);
      float* words = to.words + i * to.row;
      for (int64_t j = 0; j < length; j += kLanes, words += to.vector)
        *reinterpret_cast<UnalignedHalves*>(words) = narrowed(counted(load(from + i * pitch + j), factor) & 0xffff);
    }
    return;
  }
  Vec products[kLanes];
  for (int64_t i = 0; i < rows; i++)
    products[i] = scale_for_pairs(from + i * pitch, length, splat(inverse[i]), to.words + i * to.row, to.vector);
  for (int64_t i = rows; i < kLanes; i++) products[i] = Vec{};
  const Vec corrections = totals(products);
  for (int64_t i = 0; i < rows; i++) to.units[i * to.unit + to.to_correction] = corrections[i];
}

// Each row of `length` floats enters one sum. Its last vector has to be filled up with zeros.
[[gnu::noinline]] inline void quantize_rows(Format format, const float* from, int64_t pitch, int64_t rows,
                                            int64_t length, QuantizedRows to) {
  for (; rows > 0; rows -= kLanes, from += kLanes * pitch) {
    const int64_t count = std::min<int64_t>(kLanes, rows);
    Vec sums[kLanes];
    for (int64_t i = 0; i < kLanes; i++) {
      Vec sum{};
      for (int64_t j = 0; j < length && i < count; j += kLanes) {
        const Vec value = load(from + i * pitch + j) * kPrescale;
        sum += value * value;
      }
      sums[i] = sum;
    }
    quantize_measured_rows(format, from, pitch, count, length, totals(sums), to);
    to.words += kLanes * to.row;
    to.units += kLanes * to.unit;
  }
}

// What is known of each lane of a column once it is quantized.
struct QuantizedColumn {
  Vec unit;
  Vec squares;  // of the values over their size. It is zero only if all of them are.
  Vec correction = {};

  ALWAYS_INLINE void store_scales(Format format, float* units, int64_t to_correction) const {
    store(units, unit);
    if (format == Format::paired) store(units + to_correction, correction);
  }
};

// Each lane of a column of `rows` vectors, divided by `size`, enters one sum. Its words may overwrite the column.
ALWAYS_INLINE QuantizedColumn quantize_column(Format format, const float* from, int64_t pitch, int64_t rows, Vec size,
                                              float* to, int64_t to_pitch) {
  const Vec scale = size > 0.f ? 1.f / size : Vec{};
  const auto row = [&](int64_t i) INLINE_LAMBDA { return load(from + i * pitch); };
  Vec sums[4] = {};
  Bits bits{};
  const auto measure = [&](int64_t i, Vec& sum) INLINE_LAMBDA {
    const Vec value = row(i) * scale;
    sum += value * value;
    bits |= Bits(row(i));
  };
  int64_t i = 0;
  for (; i + 4 <= rows; i += 4) {
    UNROLL for (int j = 0; j < 4; j++) measure(i + j, sums[j]);
  }
  for (; i < rows; i++) measure(i, sums[0]);
  const Vec squares = sums[0] + sums[1] + (sums[2] + sums[3]), unit = unit_for(format, squares), inverse = 1.f / unit;
  const auto is_zero = bits << 1 == 0;
  QuantizedColumn column{is_zero ? Vec{} : unit * size, is_zero ? Vec{} : squares + kLeastSquare};

  const auto scaled = [&](int64_t k) INLINE_LAMBDA { return row(k) * scale; };
  if (format == Format::int16) {
    for (i = 0; i + 2 <= rows; i += 2, to += to_pitch) store(to, int16_pair(scaled(i), scaled(i + 1), inverse));
    if (i < rows) store(to, int16_pair(scaled(i), Vec{}, inverse));
    return column;
  }
  const auto write = [&](int64_t k, bool negates) INLINE_LAMBDA {
    const Vec value = scaled(k) * (negates ? -inverse : inverse);
    store(to + k * to_pitch, value);
    return value;
  };
  for (i = 0; i + kLanes <= rows; i += kLanes) {
    Vec block[kLanes], products{};
    UNROLL for (int k = 0; k < kLanes; k++) block[k] = write(i + k, is_negated(k));
    UNROLL for (int pair = 0; pair < kPairsInBlock; pair++) products += block[3 * pair] * block[3 * pair + 1];
    column.correction += products;
  }
  for (; i < rows; i++) write(i, is_negated(i));
  return column;
}

// The same in int16 for two columns that enter one sum. A word gets the same row of both, at the same pitch.
ALWAYS_INLINE QuantizedColumn quantize_two_columns(const float* first, const float* second, int64_t pitch, int64_t rows,
                                                   float* to) {
  Vec squares[2] = {};
  Bits bits{};
  for (int64_t i = 0; i < rows * pitch; i += pitch) {
    const Vec a = load(first + i) * kPrescale, b = load(second + i) * kPrescale;
    squares[0] += a * a;
    squares[1] += b * b;
    bits |= Bits(a) | Bits(b);
  }
  const Vec sum = squares[0] + squares[1], unit = unit_for(Format::int16, sum), inverse = kPrescale / unit;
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
