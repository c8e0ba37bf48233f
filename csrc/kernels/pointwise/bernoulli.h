// Draws the mask that torch's bernoulli_ would draw from its Mersenne Twister (MT19937), on vectors and as bits.
//
// An element takes two words of the generator, the first as the high half. It is 1 if the low 53 bits of that pair are
// less than a limit. The generator is sequential, so one thread draws:
//
//   for each round of elements
//     extend the sequence of untempered words, which begins with the generator's state
//     for each 16 elements: temper their words, compare them with the limit, and store 16 bits
//     move the last state to the front
//
// The shifts and masks are those of MT19937, as ATen/core/MT19937RNGEngine.h has them.
#pragma once

#include "kernels/pointwise/evaluator.h"
#include "kernels/rearrange/planes.h"

namespace mkldnn_ext::kernels::TIER {

constexpr int kBitsPerMaskWord = 16;

typedef std::uint32_t UnalignedBits __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

ALWAYS_INLINE Bits words_at(const std::uint32_t* p) { return *reinterpret_cast<const UnalignedBits*>(p); }

// Word i of the sequence follows from words i - 624, i - 623 and i - 227. The nearest of those is more than a vector
// away, so whole vectors can be computed at once.
inline void extend_sequence(std::uint32_t* words, int64_t first, int64_t end) {
  constexpr int kFarthest = Twister::kWords, kNearest = 227;
  constexpr std::uint32_t kTopBit = 0x80000000, kTwistMatrix = 0x9908b0df;
  for (int64_t i = first; i < end; i += kLanes) {
    const Bits next = words_at(words + i - kFarthest + 1);
    const Bits mixed = (words_at(words + i - kFarthest) & kTopBit) | (next & ~kTopBit);
    const Bits twisted = (mixed >> 1) ^ (-(next & 1) & kTwistMatrix);
    *reinterpret_cast<UnalignedBits*>(words + i) = words_at(words + i - kNearest) ^ twisted;
  }
}

ALWAYS_INLINE Bits tempered(Bits y) {
  y ^= y >> 11;
  y ^= (y << 7) & 0x9d2c5680;
  y ^= (y << 15) & 0xefc60000;
  return y ^ (y >> 18);
}

// Returns one bit for each of kLanes pairs of words. The high word gives 21 of the 53 bits, so the low word matters
// only on a tie, which has a probability of 2^-21.
ALWAYS_INLINE unsigned pairs_below_limit(const std::uint32_t* pairs, std::uint32_t limit_high,
                                         std::uint32_t limit_low) {
  constexpr std::uint32_t kHighBits = (1 << 21) - 1;
  const Bits first = words_at(pairs);
  const Bits second = words_at(pairs + kLanes);
  const Ints high = Ints(tempered(every_other_lane<0>(first, second)) & kHighBits);
  Vec is_below = high < static_cast<int>(limit_high) ? splat(1) : Vec{};
  if (any_zero_lane(Bits(high) ^ limit_high)) [[unlikely]] {
    const Vec wins_tie = tempered(every_other_lane<1>(first, second)) < limit_low ? splat(1) : Vec{};
    is_below = Bits(high) == limit_high ? wins_tie : is_below;
  }
  return nonzero_lanes(is_below);
}

inline void draw_bits(Twister& twister, std::uint64_t limit, int64_t count, std::uint16_t* bits) {
  constexpr int64_t kStateWords = Twister::kWords;
  constexpr int64_t kRoundElements = 2048;  // their words take 16 KB, and so stay in the L1 cache
  alignas(64) std::uint32_t words[2 * kStateWords + 2 * (kRoundElements + kBitsPerMaskWord)];
  std::ranges::copy(twister.words, words);
  for (int64_t first = 0; first < count; first += kRoundElements) {
    const int64_t elements = std::min(kRoundElements, count - first);
    const int64_t words_end = twister.used + 2 * elements;
    const int64_t last_state = (words_end - 1) / kStateWords * kStateWords;  // the one that holds the last word
    const int64_t padded_end = twister.used + 2 * round_up(elements, kBitsPerMaskWord);
    extend_sequence(words, kStateWords, std::max(last_state + kStateWords, padded_end));
    for (int64_t i = 0; i < elements; i += kBitsPerMaskWord) {
      unsigned mask_word = 0;
      UNROLL for (int lane = 0; lane < kBitsPerMaskWord; lane += kLanes) {
        mask_word |= pairs_below_limit(words + twister.used + 2 * (i + lane), limit >> 32, limit) << lane;
      }
      bits[(first + i) / kBitsPerMaskWord] = mask_word;
    }
    std::memmove(words, words + last_state, sizeof twister.words);
    twister.used = words_end - last_state;
  }
  std::copy_n(words, kStateWords, twister.words.begin());
}

// Reorders a mask from [sample][channel][pixel] to [sample][pixel][channel], with the channels padded to a multiple of
// 16. Lanes are pixels, and each lane collects the bits of 16 channels.
inline void transpose_bits(const std::uint16_t* from, const Extent& shape, std::uint16_t* to) {
  constexpr int64_t kTaskPixels = 1024;  // two cache lines of each channel's bits
  const int64_t samples = shape[0], channels = shape[1], pixels = shape[2];
  const int64_t words_per_pixel = ceil_div(channels, kBitsPerMaskWord);
  const int64_t tasks_per_sample = ceil_div(pixels, kTaskPixels);
  parallel_tasks(threads_for(0.25 * volume(shape)), samples * tasks_per_sample, 0, [&](int64_t task, float*) {
    const int64_t sample = task / tasks_per_sample;
    const Range task_pixels = piece(pixels, kTaskPixels, task % tasks_per_sample);
    for (int64_t word = 0; word < words_per_pixel; word++) {
      const Range word_channels = piece(channels, kBitsPerMaskWord, word);
      for (int64_t pixel = task_pixels.first; pixel < task_pixels.end(); pixel += kLanes) {
        Bits words{};
        for (int64_t c = word_channels.end() - 1; c >= word_channels.first; c--) {
          const Bits shifted = words + words;
          words = bits_at(from, (sample * channels + c) * pixels + pixel) != 0 ? shifted + 1 : shifted;
        }
        for (int64_t i = 0; i < std::min<int64_t>(kLanes, task_pixels.end() - pixel); i++)
          to[(sample * pixels + pixel + i) * words_per_pixel + word] = words[i];
      }
    }
  });
}

}  // namespace mkldnn_ext::kernels::TIER
