// The guard of a forward pass or an input gradient. A result's contrast is the size of what its tile mixes, over a
// floor for the sum of the magnitudes of its own terms. Both come from two numbers for each staged pixel: the Euclidean
// norm of its channels, and the sum of their magnitudes weighted by their shares (weight_profile.h).
#pragma once

#include "kernels/conv/winograd/error_limit.h"
#include "kernels/conv/winograd/tiles.h"
#include "kernels/io/transpose.h"

namespace mkldnn_ext::kernels::TIER {

// Its maps are laid out like the staged copy of a box, with one float for each pixel.
class Contrast {
 public:
  Contrast(const Tiling& tiling, const TileWriter& writer, int64_t batch, BoxSize size)
      : maps(batch, tiling.input_axes(), size, 1),
        layout(size.staged_pixels(tiling.input_axes()), maps.strides()[1], kLanes),
        tiling_(tiling),
        writer_(writer),
        size_(size) {}

  const Boxes maps;
  const ContrastMaps layout;

  // Adds `channels` of a staged box to `sums`, which start as zeros.
  void measure(const float* staged, int64_t pitch, const Box& box, int64_t channels, const float* shares,
               float* sums) const {
    maps.for_staged_runs(box, [&](Range pixels) {
      const float* const first = staged + pixels.first * pitch;
      const int64_t whole = pitch == channels && channels <= kFewVectors ? pixels.count / kLanes * kLanes : 0;
      if (whole) measure_few(first, whole, channels, shares, sums + pixels.first);
      measure_run(first + whole * pitch, pitch, pixels.count - whole, channels, shares, sums + pixels.first + whole);
    });
  }

  // Writes the highest contrast among each tile's results, which is infinite or NaN if the tile holds a value that is
  // out of range. The sums are used up.
  [[gnu::noinline]] void rate(const Box& box, float* sums, float* scratch, float* contrasts) const {
    find_floors(box, sums, scratch);
    float *const lowest = scratch + 2 * map_, *const highest = lowest + line_;
    const auto& [depth, height, width] = tiling_.axes;
    const int64_t tiles = box.axis[2].count, plane = maps.strides()[0], row = maps.strides()[1];
    maps.for_rows(box, [&](const Point& first) INLINE_LAMBDA {
      const Extent room = writer_.place(first).room;
      const float *const floors = scratch + first.staged, *const squares = sums + map_ + first.staged;
      for (int64_t x = 0; x < width.input.staged(tiles); x += kLanes) {
        Vec low = splat(kInfinity), high{};
        for (int64_t d = 0; d < std::min(depth.m, room[0]); d++) {
          for (int64_t h = 0; h < std::min(height.m, room[1]); h++)
            low = min(load(floors + d * depth.step * plane + h * height.step * row + x), low);
        }
        for (int64_t d = 0; d <= depth.input.high; d++) {
          for (int64_t h = 0; h <= height.input.high; h++) high = max(load(squares + d * plane + h * row + x), high);
        }
        store(lowest + x, low), store(highest + x, high);
      }
      for (int64_t t = 0, x = 0; t < tiles; t++, x += maps.point_stride(2)) {
        float low = kInfinity, high = 0;
        for (int64_t w = 0; w < std::min(width.m, room[2] - t * width.m); w++)
          low = std::min(low, lowest[x + w * width.step]);
        for (int64_t w = 0; w <= width.input.high; w++) high = std::max(high, highest[x + w]);
        *contrasts++ = high == 0 ? 0 : std::sqrt(taps_ * high) / low;
      }
    });
  }

  // After `rate` on a box of one tile: the contrast of the result whose window starts at that pixel, and whether the
  // window holds only zeros.
  static float contrast_of(const float* scratch, int64_t pixel, float tile_norm) { return tile_norm / scratch[pixel]; }
  bool is_blank(const float* scratch, int64_t pixel) const { return scratch[map_ + pixel] == 0; }
  float tile_norm(const float* sums) const {
    return std::sqrt(taps_ * *std::max_element(sums + map_, sums + map_ + size_.staged_pixels(tiling_.input_axes())));
  }

 private:
  // With so few channels, the lanes are pixels.
  [[gnu::noinline]] void measure_few(const float* staged, int64_t pixels, int64_t channels, const float* shares,
                                     float* sums) const {
    with_constant<kFewVectors>(channels, [&](auto count) INLINE_LAMBDA {
      for (int64_t first = 0; first < pixels; first += kLanes) {
        Vec mixed[count()], planes[count()], magnitude{}, square{};
        UNROLL for (int c = 0; c < count.value; c++) mixed[c] = load(staged + first * count() + c * kLanes) * kPrescale;
        shuffle_few<count(), false>(mixed, planes);
        UNROLL for (int c = 0; c < count.value; c++) magnitude += abs(planes[c]) * shares[c],
            square += planes[c] * planes[c];
        add_to(sums + first, magnitude), add_to(sums + map_ + first, square);
      }
    });
  }

  [[gnu::noinline]] void measure_run(const float* staged, int64_t pitch, int64_t pixels, int64_t channels,
                                     const float* shares, float* sums) const {
    for (int64_t first = 0; first < pixels; first += kLanes) {
      Vec magnitudes[kLanes], squares[kLanes];
      for (int i = 0; i < kLanes; i += 4) {
        const float* rows[4];
        Vec magnitude[4] = {}, square[4] = {};
        UNROLL for (int j = 0; j < 4; j++) rows[j] = staged + std::min(first + i + j, pixels - 1) * pitch;
        for_vectors(channels, [&](int64_t c, auto lanes) INLINE_LAMBDA {
          const Vec share = load(shares + c);
          UNROLL for (int j = 0; j < 4; j++) {
            const Vec value = load(rows[j] + c, lanes) * kPrescale;
            magnitude[j] += abs(value) * share, square[j] += value * value;
          }
        });
        UNROLL for (int j = 0; j < 4; j++) magnitudes[i + j] = magnitude[j], squares[i + j] = square[j];
      }
      const unsigned count = std::min<int64_t>(pixels - first, kLanes);
      add_to(sums + first, first_lanes(totals(magnitudes), count));
      add_to(sums + map_ + first, first_lanes(totals(squares), count));
    }
  }

  // For the window of each result, at its first pixel, the scratch gets its floor and then its largest sum of squares.
  ALWAYS_INLINE void find_floors(const Box& box, float* sums, float* scratch) const {
    int64_t end = maps.staged_end(box);
    const int64_t map = map_;
    for (int64_t i = 0; i < end; i += kLanes) {
      const Vec squares = load(sums + map + i), visible = load(sums + i) > 0.f ? squares + kLeastSquare : squares;
      store(sums + map + i, squares < kMostSquare ? visible : splat(kInfinity));
    }
    const float* from = sums;
    int64_t reach = 0;  // from a window's first pixel to its last
    for (int d = 0; d < 3; d++) {
      const std::span taps = tiling_.axes[d].taps;
      if (taps.size() == 1 && d < 2) continue;
      const int64_t stride = maps.strides()[d];
      reach += taps.back().offset * stride, end -= taps.back().offset * stride;
      const auto add_taps = [&](int64_t first, int64_t last) INLINE_LAMBDA {
        for (int64_t i = first; i < last; i += kLanes) {
          Vec sum{}, squares{};
          for (const Phase::Tap& tap : taps) {
            const float* const at = from + i + tap.offset * stride;
            sum += load(at), squares = max(load(at + map), squares);
          }
          store(scratch + map + i, squares);
          store(scratch + i, d == 2 ? floor_of(sum, squares, load(sums + i), load(sums + i + reach)) : sum);
        }
      };
      // A stride leaves rows at which no window starts. Skipping them pays if no vector then reaches into the next.
      const int64_t row = maps.strides()[1], step = tiling_.axes[1].step;
      if (d > 0 && tiling_.axes[1].m > 1 && step > 1 && row >= kLanes) {
        for_result_rows(box, [&](int64_t first) INLINE_LAMBDA { add_taps(first, std::min(first + row, end)); });
      } else {
        add_taps(0, end);
      }
      from = scratch;
    }
  }

  template <class F>
  ALWAYS_INLINE void for_result_rows(const Box& box, F body) const {
    const auto& [depth, height, width] = tiling_.axes;
    const auto& strides = maps.strides();
    maps.for_rows({box.samples, {box.axis[0], {0, 1}, box.axis[2]}}, [&](const Point& plane) INLINE_LAMBDA {
      for (int64_t d = 0; d < depth.m; d++) {
        for (int64_t h = 0; h < box.axis[1].count * height.m; h++)
          body(plane.staged + d * depth.step * strides[0] + h * height.step * strides[1]);
      }
    });
  }

  // From the sum over a window, its largest sum of squares, and the sums of its first and last pixels.
  ALWAYS_INLINE Vec floor_of(Vec sum, Vec squares, Vec first, Vec last) const {
    // The largest terms are left out, since their weights may be small by chance. A pixel's two largest add up to less
    // than this many times its norm.
    constexpr float kLargestTerms = 1.5f;
    const Vec floor = sum - kLargestTerms * sqrt(squares);
    // A window that may hold one constant gets no floor, so that all such windows are computed in one way.
    const Vec unevenness = abs(last - first) * taps_ + abs(sum - first * taps_);  // which rounding keeps from 0
    const auto is_flat = unevenness <= 2e-5f * sum && splat(taps_) > 1.f;
    return floor > 0.f && !is_flat ? floor : Vec{};
  }

  const Tiling& tiling_;
  const TileWriter& writer_;
  const BoxSize size_;
  const int64_t map_ = layout.map, line_ = layout.line;
  const float taps_ = tiling_.taps();
};

}  // namespace mkldnn_ext::kernels::TIER
