// The number formats in which the microkernel multiplies. A word of 32 bits holds one f32 value, or two 16-bit values
// that are neighbours along the sum. packing.h makes the words of f32 and bf16, and winograd/quantize.h those of int16.
#pragma once

#include "kernels/simd/vector.h"

namespace mkldnn_ext::kernels::TIER {

#ifdef TIER_NEON_INTRINSICS

// sum + b * a[Lane]. For bf16 a word holds two factors, whose products are added. The compiler keeps volatile
// instructions in their order, and would otherwise load ahead and run out of registers.
template <Product P, int Lane>
ALWAYS_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
  static_assert(P != Product::int16);
  if constexpr (P == Product::f32) {
    asm volatile("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(sum) : "w"(b), "w"(a), "i"(Lane));
  } else {
    asm volatile(".arch_extension bf16\n\tbfdot %0.4s, %1.8h, %2.2h[%3]" : "+w"(sum) : "w"(b), "w"(a), "i"(Lane));
  }
  return sum;
}

// A word in lane 0. Unlike a broadcast, this load leaves the vector pipes free.
ALWAYS_INLINE Vec load_word(const float* p) {
  Vec word;
  asm("ldr %s0, %1" : "=w"(word) : "m"(*p));
  return word;
}

#else

// sum + a * b. For the 16-bit products a lane holds two factors, whose products are added; with int16 the sum is an
// int32. Where the tier has no such instruction, plain ones stand in.
template <Product P>
ALWAYS_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
  if constexpr (P == Product::f32) return sum + a * b;
#ifdef TIER_AVX512_INTRINSICS
  if constexpr (P == Product::bf16) asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  if constexpr (P == Product::int16) asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  if constexpr (P == Product::bf16) {
    return sum + Vec(Bits(a) << 16) * Vec(Bits(b) << 16) + Vec(Bits(a) & 0xffff0000) * Vec(Bits(b) & 0xffff0000);
  }
#ifdef TIER_AVX2_INTRINSICS
  // Written out, since the compiler would do all the multiplications first and run out of registers.
  Vec products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  return sum;
#else
  const auto low = [](Vec v) { return Ints(Bits(v) << 16) >> 16; };
  return Vec(Bits(sum) + Bits(low(a) * low(b)) + Bits((Ints(a) >> 16) * (Ints(b) >> 16)));
#endif
#endif
}

#endif

#ifdef TIER_AVX512_INTRINSICS

// AMX's eight registers, each of kLanes rows of kLanes words. oneDNN configures them too, so what it has set is put
// back.
class TileRegisters {
 public:
  TileRegisters() {
    static constexpr Configuration kFull{
        .palette = 1, .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("sttilecfg %0\n\tldtilecfg %1" : "=m"(before_) : "m"(kFull));
  }
  ~TileRegisters() { asm volatile("ldtilecfg %0" : : "m"(before_)); }

  template <int T>
  ALWAYS_INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" : : "i"(T));
  }
  template <int T>
  ALWAYS_INLINE void read(const float* from, int64_t pitch) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(T) : "memory");
  }
  template <int T>
  ALWAYS_INLINE void write(float* to, int64_t pitch) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(pitch), "i"(T) : "memory");
  }
  template <int Sum, int A, int B>
  ALWAYS_INLINE void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(A), "i"(B));
  }

 private:
  struct alignas(64) Configuration {
    std::uint8_t palette = 0, reserved[15] = {};
    std::uint16_t row_bytes[16] = {};
    std::uint8_t rows[16] = {};
  } before_;
};

#elif !defined(TIER_NEON_INTRINSICS)

// Their stand-in.
class TileRegisters {
 public:
  template <int T>
  void clear() {
    for (Vec& row : tiles_[T]) row = Vec{};
  }
  template <int T>
  void read(const float* from, int64_t pitch) {
    for (int i = 0; i < kLanes; i++) tiles_[T][i] = load(from + i * pitch);
  }
  template <int T>
  void write(float* to, int64_t pitch) {
    for (int i = 0; i < kLanes; i++) store(to + i * pitch, tiles_[T][i]);
  }
  template <int Sum, int A, int B>
  void add_product() {
    for (int k = 0; k < kLanes; k++) {
      for (int i = 0; i < kLanes; i++)
        tiles_[Sum][i] = multiply_add<Product::bf16>(tiles_[Sum][i], Vec(Bits{} + Bits(tiles_[A][i])[k]), tiles_[B][k]);
    }
  }

 private:
  Vec tiles_[8][kLanes];
};

#endif

// Whether a 16-bit product beats f32 on this CPU, and whether multiply_add works even if the CPU lacks its instruction.
#if defined(TIER_AVX512_INTRINSICS) || defined(TIER_NEON_INTRINSICS)
inline bool is_fast(Product product) {
  return product == Product::amx ? has_amx() : product == Product::bf16 ? kHasBf16 : kHasVnni;
}
constexpr bool kHasStandIns = false;
#elif defined(TIER_AVX2_INTRINSICS)
inline bool is_fast(Product product) { return product == Product::int16; }
constexpr bool kHasStandIns = true;
#else
inline bool is_fast(Product) { return false; }
constexpr bool kHasStandIns = true;
#endif

// A finished sum in f32. Integers count in a unit for each row of a, and one for each lane of b.
template <Product P>
ALWAYS_INLINE Vec rescale(Vec sum, const float* row_units, int64_t row, const float* lane_units, int lane) {
  if constexpr (P != Product::int16) return sum;
  return __builtin_convertvector(Ints(sum), Vec) * row_units[row] * load(lane_units + lane);
}

// The words that hold one vector's worth of values.
constexpr int block_words(Product product) { return product == Product::f32 ? kLanes : kLanes / 2; }

}  // namespace mkldnn_ext::kernels::TIER
