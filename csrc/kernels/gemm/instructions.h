// The instructions that multiply the words of each number format (format.h). packing.h makes the words of f32 and
// bf16, and quantize.h those of the scaled formats.
#pragma once

#include "kernels/simd/vector.h"

namespace mkldnn_ext::kernels::TIER {

// Among kLanes terms of paired products, the pairs begin at terms 0, 3, 6 and so on; see by_pairs.h.
constexpr int kPairsInBlock = kLanes / 3;

// Whether term k of a sum of that length begins a pair.
constexpr bool begins_pair(int64_t k, int64_t length) {
  return k < length / kLanes * kLanes && k % kLanes % 3 == 0 && k % kLanes < 3 * kPairsInBlock;
}

// sum += a * b, with the sum kept in its register. The compiler would move it to that of a factor, and later back.
ALWAYS_INLINE void add_product(Vec& sum, Vec a, Vec b) {
#ifdef TIER_AVX512_INTRINSICS
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += a * b;
#endif
}

// Plain instructions for int16: adds the products of each lane's two halves to an int32.
ALWAYS_INLINE Vec add_int16_products(Vec sum, Vec a, Vec b) {
  const auto low = [](Vec v) { return Ints(Bits(v) << 16) >> 16; };
  return Vec(Bits(sum) + Bits(low(a) * low(b)) + Bits((Ints(a) >> 16) * (Ints(b) >> 16)));
}

#ifdef TIER_NEON_INTRINSICS

// sum + b * a[Lane]. For bf16 a word holds two factors, whose products are added. The compiler keeps volatile
// instructions in their order, and would otherwise load ahead and run out of registers.
template <Format F, int Lane>
ALWAYS_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
  if constexpr (F == Format::int16) {
    return add_int16_products(sum, Vec(Bits{} + Bits(a)[Lane]), b);
  } else if constexpr (F == Format::f32) {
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
template <Format F>
ALWAYS_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
  if constexpr (F == Format::f32) return sum + a * b;
#ifdef TIER_AVX512_INTRINSICS
  if constexpr (F == Format::bf16) asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  if constexpr (F == Format::int16) asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  if constexpr (F == Format::bf16) {
    return sum + Vec(Bits(a) << 16) * Vec(Bits(b) << 16) + Vec(Bits(a) & 0xffff0000) * Vec(Bits(b) & 0xffff0000);
  }
#ifdef TIER_AVX2_INTRINSICS
  // Written out, since the compiler would do all the multiplications first and run out of registers.
  Vec products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  return sum;
#else
  return add_int16_products(sum, a, b);
#endif
#endif
}

#endif

#ifdef TIER_AVX512_INTRINSICS

// AMX's eight registers, each of kLanes rows of kLanes words. oneDNN configures them too, so its
// configuration is restored afterwards.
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

// The same in plain instructions, so that the tests run AMX's code on any CPU.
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
        tiles_[Sum][i] = multiply_add<Format::bf16>(tiles_[Sum][i], Vec(Bits{} + Bits(tiles_[A][i])[k]), tiles_[B][k]);
    }
  }

 private:
  Vec tiles_[8][kLanes];
};

#endif

// Whether the microkernel runs in a format on this CPU, and whether that is faster than f32.
inline FormatSupport support_for(Format format) {
  if (format == Format::f32) return FormatSupport::fast;
  // With 16 registers the tile is so small that its loads take what the pairs save.
  if (format == Format::paired) return kLanes == 16 && has_adding_pipes() ? FormatSupport::fast : FormatSupport::slow;
#if defined(TIER_AVX512_INTRINSICS)
  const bool has_it = format == Format::amx ? has_amx() : format == Format::bf16 ? kHasBf16 : kHasVnni;
  return has_it ? FormatSupport::fast : FormatSupport::none;
#elif defined(TIER_NEON_INTRINSICS)
  if (format == Format::int16) return FormatSupport::slow;
  return format == Format::bf16 && kHasBf16 ? FormatSupport::fast : FormatSupport::none;
#elif defined(TIER_AVX2_INTRINSICS)
  return format == Format::int16 ? FormatSupport::fast : FormatSupport::slow;
#else
  return FormatSupport::slow;
#endif
}

}  // namespace mkldnn_ext::kernels::TIER
