// Two sums over each staged pixel's channels, from which the guards of a forward pass or an input gradient get a
// result's noise and its floor. They hold for all filters, in units of a filter's size (weight_profile.h).
#pragma once

#include "kernels/conv/guards/contract.h"

namespace mkldnn_ext::kernels::TIER {

// A few weights may all be small by chance, as those are that a one-hot input picks. So a floor leaves out the 8
// largest terms, which add up to at most sqrt(8) times the norm. With normal weights and any number of equal terms, a
// result at the limit then breaks the contract about one time in 1e11.
constexpr float kLargestTerms = 2.83f;

// The samples that decide whether a pass goes on. If 75% of the results fail, the first four all pass with probability
// 1/256. The others are taken only if one of those fails.
constexpr int kFirstSamples = 4, kMostSamples = 32;

struct PixelSums {
  float* magnitudes;  // each weighted by its channel's share
  int64_t map;        // the floats from there to the sums of the squares

  PixelSums from(int64_t pixel) const { return {magnitudes + pixel, map}; }

  // Adds some `channels` of a run of pixels. It touches whole vectors of the sums.
  void add(const float* staged, int64_t pitch, int64_t pixels, int64_t channels, const float* shares) const {
    const int64_t few = pitch == channels && channels <= kFewVectors ? pixels / kLanes * kLanes : 0;
    if (few) add_few_channels(staged, few, channels, shares);
    from(few).add_many_channels(staged + few * pitch, pitch, pixels - few, channels, shares);
  }

  // The same for at most kLanes pixels. Returns the sums of their squares.
  ALWAYS_INLINE Vec add_vector(const float* staged, int64_t pitch, int64_t pixels, int64_t channels,
                               const float* shares) const {
    Vec all_magnitudes[kLanes], all_squares[kLanes];
    for (int i = 0; i < kLanes; i += 4) {
      const float* rows[4];
      Vec magnitude[4] = {}, square[4] = {};
      UNROLL for (int j = 0; j < 4; j++) rows[j] = staged + std::min<int64_t>(i + j, pixels - 1) * pitch;
      for_vectors(i < pixels ? channels : 0, [&](int64_t c, auto lanes) INLINE_LAMBDA {
        const Vec share = load(shares + c);
        UNROLL for (int j = 0; j < 4; j++) {
          const Vec value = load(rows[j] + c, lanes) * kPrescale;
          magnitude[j] += abs(value) * share;
          square[j] += value * value;
        }
      });
      UNROLL for (int j = 0; j < 4; j++) all_magnitudes[i + j] = magnitude[j];
      UNROLL for (int j = 0; j < 4; j++) all_squares[i + j] = square[j];
    }
    const Vec squares = first_lanes(totals(all_squares), static_cast<unsigned>(pixels));
    add_to(magnitudes, first_lanes(totals(all_magnitudes), static_cast<unsigned>(pixels)));
    add_to(magnitudes + map, squares);
    return squares;
  }

 private:
  // Here the lanes are pixels.
  [[gnu::noinline]] void add_few_channels(const float* staged, int64_t pixels, int64_t channels,
                                          const float* shares) const {
    with_constant<kFewVectors>(channels, [&](auto count) INLINE_LAMBDA {
      for (int64_t first = 0; first < pixels; first += kLanes) {
        Vec mixed[count()], planes[count()], magnitude{}, square{};
        UNROLL for (int c = 0; c < count.value; c++) mixed[c] = load(staged + first * count() + c * kLanes) * kPrescale;
        shuffle_few<count(), false>(mixed, planes);
        UNROLL for (int c = 0; c < count.value; c++) magnitude += abs(planes[c]) * shares[c];
        UNROLL for (int c = 0; c < count.value; c++) square += planes[c] * planes[c];
        add_to(magnitudes + first, magnitude);
        add_to(magnitudes + map + first, square);
      }
    });
  }

  [[gnu::noinline]] void add_many_channels(const float* staged, int64_t pitch, int64_t pixels, int64_t channels,
                                           const float* shares) const {
    for (int64_t first = 0; first < pixels; first += kLanes)
      from(first).add_vector(staged + first * pitch, pitch, std::min<int64_t>(pixels - first, kLanes), channels,
                             shares);
  }
};

}  // namespace mkldnn_ext::kernels::TIER
