// The one vector type of a tier, with loads and stores for f32 and bf16. No other kernel file has intrinsics.
#pragma once

#define ALWAYS_INLINE [[gnu::always_inline]] inline
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 24")

namespace mkldnn_ext::kernels::TIER {

constexpr int kLanes = TIER_LANES;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Unaligned = float __attribute__((vector_size(4 * kLanes), aligned(4)));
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
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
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
#else
  return Vec(__builtin_convertvector(halves, Bits) << 16);
#endif
}

// Rounds to nearest, ties to even.
ALWAYS_INLINE void store(Bf16* p, Vec v) {
  const Bits bits = Bits(v);
  const Bits rounded = (v == v ? bits + 0x7fff + ((bits >> 16) & 1) : bits | 0x400000) >> 16;
#ifdef TIER_AVX2_INTRINSICS
  const auto wide = __m256i(rounded);
  const auto halves = _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
#else
  const auto halves = __builtin_convertvector(rounded, Halves);
#endif
  std::memcpy(p, &halves, sizeof halves);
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

// Copies fewer than 2 * Step elements in pieces of constant size.
template <int Step, class T>
ALWAYS_INLINE void copy_few(T* to, const T* from, int count) {
  if (count & Step) {
    std::memcpy(to, from, Step * sizeof(T));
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
  } else {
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
  T whole[kLanes];
  store(whole, v);
#if defined(TIER_AVX512_INTRINSICS) && !defined(__SANITIZE_ADDRESS__)
  if constexpr (std::is_same_v<T, float>) return _mm512_mask_storeu_ps(p, (1u << lanes) - 1, v);
  return _mm256_mask_storeu_epi16(p, (1u << lanes) - 1, _mm256_loadu_epi16(whole));
#endif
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
  for_vectors(count, [&](int64_t i, auto lanes) INLINE_LAMBDA { store(to + i, load(from + i, lanes), lanes); });
}

inline void fill(float* to, float value, int64_t count) {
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

// The smallest odd number of cache lines that holds `floats`: rows this far apart spread over all cache sets.
constexpr int64_t odd_lines(int64_t floats) { return (ceil_div(floats, 16) | 1) * 16; }

}  // namespace mkldnn_ext::kernels::TIER
