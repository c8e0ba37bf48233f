// The one vector type of a tier, with loads and stores for f32 and bf16. Only this file and gemm/instructions.h have
// intrinsics.
#pragma once

#define ALWAYS_INLINE [[gnu::always_inline]] inline
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 24")

namespace mkldnn_ext::kernels::TIER {

constexpr int kLanes = TIER_LANES;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
// Scratch memory holds floats at one time and pairs of 16-bit numbers at another. clang lowers an alignment only in a
// typedef.
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef std::uint16_t UnalignedHalves __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));
using Bf16 = std::uint16_t;

ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }

ALWAYS_INLINE Vec load(const float* p) { return *reinterpret_cast<const Unaligned*>(p); }
ALWAYS_INLINE void store(float* p, Vec v) { *reinterpret_cast<Unaligned*>(p) = v; }

ALWAYS_INLINE void add_to(float* sum, Vec v) { store(sum, load(sum) + v); }

ALWAYS_INLINE bool any_lane(Bits mask) {
#if defined(TIER_AVX512_INTRINSICS)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(TIER_AVX2_INTRINSICS)
  return !_mm256_testz_si256(__m256i(mask), __m256i(mask));
#elif defined(TIER_NEON_INTRINSICS)
  return vmaxvq_u32(uint32x4_t(mask));
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

ALWAYS_INLINE bool any_zero_lane(Bits v) {
#if defined(TIER_AVX512_INTRINSICS)
  return _mm512_testn_epi32_mask(__m512i(v), __m512i(v));
#else
  return any_lane(Bits(v == 0));
#endif
}

// Bit i says whether lane i is other than zero.
ALWAYS_INLINE unsigned nonzero_lanes(Vec v) {
#if defined(TIER_AVX512_INTRINSICS)
  return _mm512_cmp_ps_mask(v, Vec{}, _CMP_NEQ_UQ);
#elif defined(TIER_AVX2_INTRINSICS)
  return _mm256_movemask_ps(Vec(v != 0.f));
#elif defined(TIER_NEON_INTRINSICS)
  return vaddvq_u32(uint32x4_t(Bits(v != 0.f) & Bits{1, 2, 4, 8}));
#else
  return (v[0] != 0) | (v[1] != 0) << 1 | (v[2] != 0) << 2 | (v[3] != 0) << 3;
#endif
}

// Writes an aligned vector past the caches, which spares reading its line first.
ALWAYS_INLINE void stream(float* p, Vec v) {
#if defined(__SANITIZE_ADDRESS__)
  *reinterpret_cast<Vec*>(p) = v;
#elif defined(TIER_AVX512_INTRINSICS)
  _mm512_stream_ps(p, v);
#elif defined(TIER_AVX2_INTRINSICS)
  _mm256_stream_ps(p, v);
#else
  store(p, v);
#endif
}

ALWAYS_INLINE Vec load(const Bf16* p) {
  Halves halves;
  std::memcpy(&halves, p, sizeof halves);
#if defined(TIER_AVX512_INTRINSICS)
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves))) << 16);
#elif defined(TIER_AVX2_INTRINSICS)
  return Vec(Bits(_mm256_cvtepu16_epi32(__m128i(halves))) << 16);
#elif defined(TIER_NEON_INTRINSICS)
  return Vec(vshll_n_u16(uint16x4_t(halves), 16));
#else
  return Vec(__builtin_convertvector(halves, Bits) << 16);
#endif
}

// Each lane is below 2^16.
ALWAYS_INLINE Halves narrowed(Bits lanes) {
#ifdef TIER_AVX2_INTRINSICS
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(lanes)), _mm256_extracti128_si256(__m256i(lanes), 1)));
#else
  return __builtin_convertvector(lanes, Halves);
#endif
}

// The nearest bf16 number, with ties to even, in the upper half of each lane. A NaN stays one.
ALWAYS_INLINE Bits rounded_upper_halves(Vec v) {
  const Bits bits = Bits(v);
  return v == v ? bits + 0x7fff + ((bits >> 16) & 1) : bits | 0x400000;
}

ALWAYS_INLINE Halves rounded_to_bf16(Vec v) {
#ifdef TIER_AVX512_INTRINSICS
  constexpr int kSubnormal = 0x20;  // a class of vfpclassps. vcvtneps2bf16 would turn such a number into zero
  if (kHasBf16 && !_mm512_fpclass_ps_mask(v, kSubnormal)) [[likely]] {
    Halves halves;
    asm volatile("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(v));  // volatile keeps it behind the test
    return halves;
  }
#elif defined(TIER_NEON_INTRINSICS)
  if (kHasBf16) [[likely]] {
    Halves halves;
    asm volatile(".arch_extension bf16\n\tbfcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(v));
    return halves;
  }
#endif
  return narrowed(rounded_upper_halves(v) >> 16);
}

ALWAYS_INLINE void store(Bf16* p, Vec v) { *reinterpret_cast<UnalignedHalves*>(p) = rounded_to_bf16(v); }

// Truth values, which are 0 or 1 in a vector.
typedef std::uint8_t Bytes __attribute__((vector_size(kLanes), aligned(1), may_alias));
ALWAYS_INLINE Vec load(const std::uint8_t* p) {
  return __builtin_convertvector(*reinterpret_cast<const Bytes*>(p), Ints) != 0 ? splat(1) : Vec{};
}
ALWAYS_INLINE void store(std::uint8_t* p, Vec v) {
  *reinterpret_cast<Bytes*>(p) = __builtin_convertvector(__builtin_convertvector(v, Ints), Bytes);
}

// The values as they come back from memory of type T. The compiler cannot see through this, so it does not fuse the
// multiplication that gave them with an addition that follows.
template <class T>
ALWAYS_INLINE Vec as_stored(Vec v) {
  if constexpr (std::is_same_v<T, Bf16>) return Vec(rounded_upper_halves(v) & 0xffff0000);
#if defined(__x86_64__)
  asm("" : "+v"(v));
#elif defined(__aarch64__)
  asm("" : "+w"(v));
#else
  asm("" : "+m"(v));
#endif
  return v;
}

// Writes two vectors, which fill an aligned vector of bf16, past the caches.
ALWAYS_INLINE void stream(Bf16* p, Vec first, Vec second) {
#if defined(TIER_AVX512_INTRINSICS)
  const auto low = _mm512_castsi256_si512(__m256i(rounded_to_bf16(first)));
  stream(reinterpret_cast<float*>(p),
         Vec(_mm512_mask_inserti64x4(low, 0xff, low, __m256i(rounded_to_bf16(second)), 1)));
#elif defined(TIER_AVX2_INTRINSICS)
  stream(reinterpret_cast<float*>(p),
         Vec(_mm256_set_m128i(__m128i(rounded_to_bf16(second)), __m128i(rounded_to_bf16(first)))));
#else
  store(p, first), store(p + kLanes, second);
#endif
}

// a * b + c, which every tier but the portable one rounds once. Whether the compiler fuses a plain product and sum
// depends on the code around them. So code that has to give the same bits wherever it is inlined has no such pair.
ALWAYS_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(TIER_AVX512_INTRINSICS)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(TIER_AVX2_INTRINSICS)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(TIER_NEON_INTRINSICS)
  return Vec(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
  return as_stored<float>(a * b) + c;
#endif
}
ALWAYS_INLINE Vec multiply_add(Vec a, float b, Vec c) { return multiply_add(a, splat(b), c); }
ALWAYS_INLINE Vec multiply_add(Vec a, float b, float c) { return multiply_add(a, splat(b), splat(c)); }
ALWAYS_INLINE Vec multiply_add(Vec a, Vec b, float c) { return multiply_add(a, b, splat(c)); }

ALWAYS_INLINE Vec abs(Vec v) { return Vec(Bits(v) & 0x7fffffff); }
ALWAYS_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
ALWAYS_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

ALWAYS_INLINE Vec sqrt(Vec v) {
#if defined(TIER_AVX512_INTRINSICS)
  return _mm512_maskz_sqrt_ps(0xffff, v);
#elif defined(TIER_AVX2_INTRINSICS)
  return _mm256_sqrt_ps(v);
#elif defined(TIER_NEON_INTRINSICS)
  return Vec(vsqrtq_f32(float32x4_t(v)));
#else
  UNROLL for (int i = 0; i < kLanes; i++) v[i] = __builtin_sqrtf(v[i]);
  return v;
#endif
}

// v * 2^n with one rounding, for v near 1 and a whole number n of at most 250 in size.
ALWAYS_INLINE Vec times_power_of_two(Vec v, Vec n) {
#ifdef TIER_AVX512_INTRINSICS
  return _mm512_maskz_scalef_ps(0xffff, v, n);
#else
  const Ints exponent = __builtin_convertvector(n, Ints), half = exponent >> 1;
  return as_stored<float>(v * Vec(Bits(half + 127) << 23) * Vec(Bits(exponent - half + 127) << 23));
#endif
}

// The sine and cosine of torch's own library, for any argument. libtorch exports Sleef's for AVX2 and AVX-512 only.
#if defined(TIER_AVX512_INTRINSICS)
extern "C" Vec Sleef_sinf16_u10(Vec);
extern "C" Vec Sleef_cosf16_u10(Vec);
ALWAYS_INLINE Vec library_sine(Vec v, bool cosine) { return cosine ? Sleef_cosf16_u10(v) : Sleef_sinf16_u10(v); }
#elif defined(TIER_AVX2_INTRINSICS)
extern "C" Vec Sleef_sinf8_u10(Vec);
extern "C" Vec Sleef_cosf8_u10(Vec);
ALWAYS_INLINE Vec library_sine(Vec v, bool cosine) { return cosine ? Sleef_cosf8_u10(v) : Sleef_sinf8_u10(v); }
#else
inline Vec library_sine(Vec v, bool cosine) {
  for (int i = 0; i < kLanes; i++) v[i] = cosine ? std::cos(v[i]) : std::sin(v[i]);
  return v;
}
#endif

ALWAYS_INLINE Bits lane_numbers() {
  Bits numbers{};
  UNROLL for (int i = 0; i < kLanes; i++) numbers[i] = i;
  return numbers;
}

// Lane i of the result is lane index[i] of v.
ALWAYS_INLINE Vec permute(Vec v, Bits index) {
#ifdef __clang__
  return __builtin_shufflevector(v, index);
#else
  return __builtin_shuffle(v, index);
#endif
}

// The sum of the lanes, in every lane.
ALWAYS_INLINE Vec total(Vec v) {
  UNROLL for (int d = kLanes / 2; d > 0; d /= 2) v += permute(v, lane_numbers() ^ d);
  return v;
}

ALWAYS_INLINE float largest(Vec v) {
  UNROLL for (int d = kLanes / 2; d > 0; d /= 2) v = max(v, permute(v, lane_numbers() ^ d));
  return v[0];
}

// A word's bits in every lane.
ALWAYS_INLINE Vec broadcast(const float* p) {
  std::uint32_t word;
  std::memcpy(&word, p, sizeof word);
  return Vec(Bits{} + word);
}

// A lane count known at compile time to be a whole vector. Loop bodies are generic over this and `int`.
struct Whole {
  constexpr operator int() const { return kLanes; }
};

template <class T>
ALWAYS_INLINE Vec load(const T* p, Whole) {
  return load(p);
}

template <class T>
ALWAYS_INLINE void store(T* p, Vec v, Whole) {
  store(p, v);
}

// One element, in lane 0.
struct Single {};
ALWAYS_INLINE Vec load(const float* p, Single) { return splat(*p); }
ALWAYS_INLINE Vec load(const Bf16* p, Single) { return Vec(Bits{} + (std::uint32_t{*p} << 16)); }
ALWAYS_INLINE Vec load(const std::uint8_t* p, Single) { return splat(*p != 0); }

// `value` in the first `lanes`, and zero in the others.
ALWAYS_INLINE Vec first_lanes(Vec value, Whole) { return value; }
ALWAYS_INLINE Vec first_lanes(Vec value, unsigned lanes) { return lane_numbers() < lanes ? value : Vec{}; }

// Copies up to kLanes elements in pieces of constant size.
template <int Step, class T>
ALWAYS_INLINE void copy_few(T* to, const T* from, int count) {
  if (count & Step) {
    std::memcpy(to, from, Step * sizeof(T));
    if (Step == kLanes) return;
    to += Step;
    from += Step;
  }
  if constexpr (Step > 1) copy_few<Step / 2>(to, from, count);
}

// Reads the first `lanes` elements only; the other lanes are zero.
template <class T>
inline Vec load(const T* p, int lanes) {
#if defined(TIER_AVX512_INTRINSICS) && !defined(__SANITIZE_ADDRESS__)  // which cannot see masked accesses
  if constexpr (std::is_same_v<T, float>) {
    return _mm512_maskz_loadu_ps((1u << lanes) - 1, p);
  } else if constexpr (std::is_same_v<T, Bf16>) {
    return Vec(Bits(_mm512_maskz_cvtepu16_epi32(0xffff, _mm256_maskz_loadu_epi16((1u << lanes) - 1, p))) << 16);
  }
#elif defined(TIER_AVX2_INTRINSICS) && !defined(__SANITIZE_ADDRESS__)
  if constexpr (std::is_same_v<T, float>) {
    return _mm256_maskload_ps(p, __m256i(Bits{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<unsigned>(lanes)));
  }
#endif
  T whole[kLanes] = {};
  copy_few<kLanes>(whole, p, lanes);
  return load(whole);
}

template <class T>
inline void store(T* p, Vec v, int lanes) {
#if defined(TIER_AVX512_INTRINSICS) && !defined(__SANITIZE_ADDRESS__)
  if constexpr (std::is_same_v<T, float>) return _mm512_mask_storeu_ps(p, (1u << lanes) - 1, v);
  if constexpr (std::is_same_v<T, Bf16>)
    return _mm256_mask_storeu_epi16(p, (1u << lanes) - 1, __m256i(rounded_to_bf16(v)));
#endif
  T whole[kLanes];
  store(whole, v);
  copy_few<kLanes>(p, whole, lanes);
}

// Calls body(first, lanes) over [0, count), a vector at a time.
template <class F>
ALWAYS_INLINE void for_vectors(int64_t count, F body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, Whole{});
  if (i < count) body(i, static_cast<int>(count - i));
}

template <class From, class To>
ALWAYS_INLINE void convert(const From* from, To* to, int64_t count) {
  if constexpr (std::is_same_v<From, Bf16> && std::is_same_v<To, Bf16>) {
    for (; count >= 2 * kLanes; count -= 2 * kLanes, from += 2 * kLanes, to += 2 * kLanes)
      std::memcpy(to, from, sizeof(Vec));
  }
  for_vectors(count, [&](int64_t i, auto lanes) INLINE_LAMBDA { store(to + i, load(from + i, lanes), lanes); });
}

template <class T>
inline void fill(T* to, float value, int64_t count) {
  for_vectors(count, [&](int64_t i, auto lanes) INLINE_LAMBDA { store(to + i, splat(value), lanes); });
}

// Calls body(T{}) with the storage type that `dtype` names.
template <class F>
ALWAYS_INLINE void with_type(Dtype dtype, F body) {
  dtype == Dtype::f32 ? body(float{}) : body(Bf16{});
}

// Calls body with `value`, which is in [1, Max], as a compile-time constant.
template <int Max, class F>
ALWAYS_INLINE void with_constant(int64_t value, F body) {
  if constexpr (Max > 1) {
    if (value < Max) return with_constant<Max - 1>(value, body);
  }
  body(std::integral_constant<int, Max>{});
}

// Calls body with each of 0 to Count - 1 as a compile-time constant.
template <int Count, class F>
ALWAYS_INLINE void for_constants(F body) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      INLINE_LAMBDA { (body(std::integral_constant<int, I>{}), ...); }(std::make_integer_sequence<int, Count>{});
}

// As with_constant, for an enumerator below `End` and by a jump table.
template <auto End, class F>
ALWAYS_INLINE void with_enumerator(decltype(End) value, F body) {
  using E = decltype(End);
  [&]<int... I>(std::integer_sequence<int, I...>) INLINE_LAMBDA {
    (void)((value == static_cast<E>(I) && (body(std::integral_constant<E, static_cast<E>(I)>{}), true)) || ...);
  }(std::make_integer_sequence<int, static_cast<int>(End)>{});
}

}  // namespace mkldnn_ext::kernels::TIER
