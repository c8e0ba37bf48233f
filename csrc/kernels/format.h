// The number formats in which the microkernel multiplies. Operands consist of 32-bit words. A word holds one f32 value,
// or two 16-bit values that are neighbours along the sum. gemm/instructions.h has each format's multiplication.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

namespace mkldnn_ext::kernels {

// `paired` has the words of f32, and trades a third of their multiplications for additions (gemm/by_pairs.h). `amx` has
// the words of bf16, and multiplies whole tiles of them.
enum class Format { f32, bf16, int16, paired, amx };
inline constexpr std::array kFormats{Format::f32, Format::bf16, Format::int16, Format::paired, Format::amx};

constexpr const char* name_of(Format format) {
  return std::array{"f32", "bf16", "int16", "paired", "amx"}[static_cast<int>(format)];
}

constexpr bool is_bf16(Format format) { return format == Format::bf16 || format == Format::amx; }
constexpr bool is_16_bit(Format format) { return is_bf16(format) || format == Format::int16; }

// The floats that each row and each lane of a GEMM has besides its words: the "unit" in which its values are counted,
// and for paired products a correction.
constexpr std::int64_t scale_floats(Format format) { return format == Format::paired ? 2 : format == Format::int16; }

// With units, an element's error follows the size of its neighbours. So a convolution in such a format needs a guard
// (conv/guards/contract.h).
constexpr bool is_scaled(Format format) { return scale_floats(format) > 0; }

constexpr std::int64_t terms_per_word(Format format) { return is_16_bit(format) ? 2 : 1; }

// The words that hold so many terms of a sum.
constexpr std::int64_t words_for(Format format, std::int64_t terms) {
  return is_16_bit(format) ? (terms + 1) / 2 : terms;
}

// The measured relative error of a sum of that many products of normal values. It grows with the root of their number.
// In f32 it has a floor, which is what Winograd's transforms leave. That of paired products is about f32's on such
// values. The figure here is for their worst case, in which one pair has all of a row's norm.
inline double product_error(Format format, double length) {
  if (format == Format::int16) return 1.4e-4 * std::sqrt(length / 128);
  if (format == Format::paired) return 1.8e-6 * std::max(length / 128, 0.5);
  return 1.7e-7 * std::sqrt(std::max(length / 128, 1.0));
}

}  // namespace mkldnn_ext::kernels
