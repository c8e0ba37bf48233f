// The number formats in which the microkernel multiplies. Operands consist of 32-bit words. A word holds one f32 value,
// or two 16-bit values that are neighbours along the sum. gemm/instructions.h has each format's multiplication.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

namespace mkldnn_ext::kernels {

// `amx` has the words of bf16, and multiplies whole tiles of them.
enum class Format { f32, bf16, int16, amx };
inline constexpr std::array kFormats{Format::f32, Format::bf16, Format::int16, Format::amx};

constexpr const char* name_of(Format format) {
  return std::array{"f32", "bf16", "int16", "amx"}[static_cast<int>(format)];
}

constexpr bool is_bf16(Format format) { return format == Format::bf16 || format == Format::amx; }

// Whether values share a scale, their "unit". An element's error then follows the size of its neighbours, so a
// convolution in such a format needs a guard (conv/guards/contract.h).
constexpr bool is_scaled(Format format) { return format == Format::int16; }

constexpr std::int64_t terms_per_word(Format format) { return format == Format::f32 ? 1 : 2; }

// The words that hold so many terms of a sum.
constexpr std::int64_t words_for(Format format, std::int64_t terms) {
  return format == Format::f32 ? terms : (terms + 1) / 2;
}

// The measured relative error of a sum of that many products of normal values. It grows with the root of their number.
// In f32 it has a floor, which is what Winograd's transforms leave.
inline double product_error(Format format, double length) {
  if (format == Format::int16) return 1.4e-4 * std::sqrt(length / 128);
  return 1.7e-7 * std::sqrt(std::max(length / 128, 1.0));
}

}  // namespace mkldnn_ext::kernels
