// Transposes a run of pixels between [pixel][channel] and planes, [channel][pixel].
//
// transpose_matrix has fast cases for up to six channels and for whole vectors of them. Eight channels are common too,
// and would fill half of its 16 x 16 blocks. They take three rounds of a perfect shuffle instead.
#pragma once

#include "kernels/io/transpose.h"

namespace mkldnn_ext::kernels::TIER {

// Takes every other lane of two vectors, beginning with lane `First`.
template <int First, class V>
ALWAYS_INLINE V every_other_lane(V a, V b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) INLINE_LAMBDA {
    return __builtin_shufflevector(a, b, (First + 2 * I)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

// Takes lanes of two vectors in turn, beginning with lane `First` of each.
template <int First>
ALWAYS_INLINE Vec interleaved_lanes(Vec a, Vec b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) INLINE_LAMBDA {
    return __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * kLanes)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

constexpr int kShuffledChannels = 8;

inline bool suits_perfect_shuffle(int64_t pixels, int64_t channels, int64_t pixel_pitch) {
  return kLanes > kShuffledChannels && channels == kShuffledChannels && pixel_pitch == channels && pixels >= kLanes;
}

// Transposes kLanes pixels of eight channels. Each round rotates the bits of an element's index by one place.
template <bool ToPlanes>
ALWAYS_INLINE void shuffle_eight_channels(const float* from, int64_t from_pitch, float* to, int64_t to_pitch) {
  constexpr int kHalf = kShuffledChannels / 2;
  std::array<Vec, kShuffledChannels> vectors;
  UNROLL for (int i = 0; i < kShuffledChannels; i++) vectors[i] = load(from + i * from_pitch);
  UNROLL for (int round = 0; round < 3; round++) {
    const std::array<Vec, kShuffledChannels> old = vectors;
    UNROLL for (int i = 0; i < kHalf; i++) {
      if (ToPlanes) {
        vectors[i] = every_other_lane<0>(old[2 * i], old[2 * i + 1]);
        vectors[kHalf + i] = every_other_lane<1>(old[2 * i], old[2 * i + 1]);
      } else {
        vectors[2 * i] = interleaved_lanes<0>(old[i], old[kHalf + i]);
        vectors[2 * i + 1] = interleaved_lanes<kLanes / 2>(old[i], old[kHalf + i]);
      }
    }
  }
  UNROLL for (int i = 0; i < kShuffledChannels; i++) store(to + i * to_pitch, vectors[i]);
}

inline void pixels_to_planes(const float* from, int64_t pixel_pitch, int64_t pixels, int64_t channels, float* planes,
                             int64_t plane_pitch) {
  if (!suits_perfect_shuffle(pixels, channels, pixel_pitch))
    return transpose_matrix(pixels, channels, from, pixel_pitch, planes, plane_pitch);
  for (int64_t i = 0; i < pixels; i += kLanes) {
    const int64_t first = std::min(i, pixels - kLanes);  // the last block overlaps the one before
    shuffle_eight_channels<true>(from + first * channels, kLanes, planes + first, plane_pitch);
  }
}

inline void planes_to_pixels(const float* planes, int64_t plane_pitch, int64_t pixels, int64_t channels, float* to,
                             int64_t pixel_pitch) {
  if (!suits_perfect_shuffle(pixels, channels, pixel_pitch))
    return transpose_matrix(channels, pixels, planes, plane_pitch, to, pixel_pitch);
  for (int64_t i = 0; i < pixels; i += kLanes) {
    const int64_t first = std::min(i, pixels - kLanes);
    shuffle_eight_channels<false>(planes + first, plane_pitch, to + first * channels, kLanes);
  }
}

}  // namespace mkldnn_ext::kernels::TIER
