// The mask that torch's bernoulli_ draws from its Mersenne Twister, as bits. An element takes two words, the first as
// the high half, and is 1 if the low 53 bits of the pair are under the limit.
#pragma once

#include "kernels/pointwise/evaluator.h"

namespace mkldnn_ext::kernels::TIER {

typedef std::uint32_t UnalignedBits __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

ALWAYS_INLINE Bits words_at(const std::uint32_t* p) { return *reinterpret_cast<const UnalignedBits*>(p); }

// Word i of the sequence follows from words i - 624, i - 623 and i - 227, so it is computed a vector at a time.
inline void extend_sequence(std::uint32_t* words, int64_t first, int64_t end) {
  constexpr int kLength = Twister::kWords, kNear = 227;
  for (int64_t i = first; i < end; i += kLanes) {
    const Bits next = words_at(words + i - kLength + 1);
    const Bits mixed = (words_at(words + i - kLength) & 0x80000000) | (next & 0x7fffffff);
    *reinterpret_cast<UnalignedBits*>(words + i) =
        words_at(words + i - kNear) ^ mixed >> 1 ^ (-(next & 1) & 0x9908b0df);
  }
}

ALWAYS_INLINE Bits tempered(Bits y) {
  y ^= y >> 11;
  y ^= (y << 7) & 0x9d2c5680;
  y ^= (y << 15) & 0xefc60000;
  return y ^ (y >> 18);
}

// Every other word of two vectors.
template <int First, int... I>
ALWAYS_INLINE Bits alternate(Bits a, Bits b, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(a, b, (First + 2 * I)...);
}

// The flags of kLanes elements. The low half of a pair matters only on a tie, one time in two million.
ALWAYS_INLINE unsigned flags_of(const std::uint32_t* pairs, std::uint32_t high, std::uint32_t low) {
  const Bits first = words_at(pairs), second = words_at(pairs + kLanes);
  constexpr std::make_integer_sequence<int, kLanes> kAll;
  const Ints upper = Ints(tempered(alternate<0>(first, second, kAll)) & 0x1fffff);
  Vec kept = upper < static_cast<int>(high) ? splat(1) : Vec{};
  if (any_zero_lane(Bits(upper) ^ high)) [[unlikely]] {
    const Vec wins_tie = tempered(alternate<1>(first, second, kAll)) < low ? splat(1) : Vec{};
    kept = Bits(upper) == high ? wins_tie : kept;
  }
  return nonzero_lanes(kept);
}

inline void draw_bits(Twister& twister, std::uint64_t limit, int64_t count, std::uint16_t* bits) {
  constexpr int64_t kLength = Twister::kWords, kRound = 2048;  // elements, whose words stay in the L1 cache
  alignas(64) std::uint32_t words[2 * kLength + 2 * kRound + 32];
  std::ranges::copy(twister.words, words);
  for (int64_t first = 0; first < count; first += kRound) {
    const int64_t own = std::min(kRound, count - first), end = twister.used + 2 * own;
    const int64_t state = (end - 1) / kLength * kLength;  // where the state that holds the last word begins
    extend_sequence(words, kLength, std::max(state + kLength, twister.used + 2 * round_up(own, 16)));
    for (int64_t i = 0; i < own; i += 16) {
      unsigned flags = 0;
      UNROLL for (int lane = 0; lane < 16; lane += kLanes) {
        flags |= flags_of(words + twister.used + 2 * (i + lane), limit >> 32, limit) << lane;
      }
      bits[(first + i) / 16] = flags;
    }
    std::memmove(words, words + state, sizeof twister.words);
    twister.used = end - state;
  }
  std::copy_n(words, kLength, twister.words.begin());
}

// From [sample][channel][pixel] to [sample][pixel][channel], with the channels padded to a multiple of 16.
inline void transpose_bits(const std::uint16_t* from, const Extent& shape, std::uint16_t* to) {
  const int64_t samples = shape[0], channels = shape[1], pixels = shape[2], groups = ceil_div(channels, 16);
  constexpr int64_t kRun = 1024;
  const int64_t runs = ceil_div(pixels, kRun);
  parallel_tasks(threads_for(0.25 * volume(shape)), samples * runs, 0, [&](int64_t task, float*) {
    const int64_t sample = task / runs;
    const Range own = piece(pixels, kRun, task % runs);
    for (int64_t group = 0; group < groups; group++) {
      const Range planes = piece(channels, 16, group);
      for (int64_t pixel = own.first; pixel < own.end(); pixel += kLanes) {
        Bits words{};
        for (int64_t c = planes.end() - 1; c >= planes.first; c--)
          words = bits_at(from, (sample * channels + c) * pixels + pixel) != 0 ? words + words + 1 : words + words;
        for (int64_t i = 0; i < std::min<int64_t>(kLanes, own.end() - pixel); i++)
          to[(sample * pixels + pixel + i) * groups + group] = words[i];
      }
    }
  });
}

}  // namespace mkldnn_ext::kernels::TIER
