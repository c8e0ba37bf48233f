// The noise and the floor of each result of Winograd's forward pass or input gradient; see contract.h. They come from
// the sums of pixel_sums.h.
//
// Each tile is rated first by its loudest pixel and its lowest floor. Only one that fails is rated result by result.
#pragma once

#include "kernels/conv/guards/pixel_sums.h"
#include "kernels/conv/winograd/tiles.h"
#include "kernels/io/transpose.h"

namespace mkldnn_ext::kernels::TIER {

// The squared noise of each result of a tile, as a weighted sum of the squares of its pixels. The weight is a product
// with one factor for each axis.
class TileNoise {
 public:
  explicit TileNoise(const Tiling& tiling)
      : results_(tiling.each(&TiledAxis::m)),
        inputs_(tiling.each([](const TiledAxis& a) { return a.input.high + 1; })) {
    for (int d = 0; d < 3; d++) {
      const TiledAxis& axis = tiling.axes[d];
      const ErrorSpread& spread = error_spread(axis.m, axis.r);
      const int64_t joined = d == 2 ? tiling.fold : 1;
      const float taps = 1.f * axis.taps.size() / (axis.branches.size() * joined);  // that each pixel meets
      weights_[d].resize(inputs_[d] * kPitch);
      for (int64_t j = 0; j < axis.m; j++) {
        for (const Branch& branch : axis.branches) {
          for (int64_t q = 0; q < axis.n(); q++) {
            for (int64_t i = 0; i < joined; i++)
              weights_[d][(branch.position + q * axis.step + i) * kPitch + j] += taps * spread.inputs[j][q];
          }
        }
      }
      gain *= spread.highest * axis.taps.size();
    }
  }

  static constexpr int64_t kPitch = 16;  // of a row of results, which has fewer than kMostPoints
  float gain = 1;                        // of the worst result, if all pixels are equally loud

  int64_t scratch_floats() const { return (inputs_[0] + results_[0]) * (inputs_[1] + results_[1]) * kPitch; }

  // `squares` is the tile's first pixel in a map with those strides. Returns [depth][height][kPitch].
  const float* operator()(const float* squares, const Extent& strides, float* scratch) const {
    float *const rows = scratch, *const planes = rows + inputs_[0] * inputs_[1] * kPitch;
    float* const results = planes + inputs_[0] * results_[1] * kPitch;
    for (int64_t d = 0; d < inputs_[0]; d++) {
      float* const plane = rows + d * inputs_[1] * kPitch;
      for (int64_t h = 0; h < inputs_[1]; h++)
        combine(squares + d * strides[0] + h * strides[1], 1, inputs_[2], weights_[2].data(), kPitch,
                plane + h * kPitch);
      for (int64_t j = 0; j < results_[1]; j++)
        combine(&weights_[1][j], kPitch, inputs_[1], plane, kPitch, planes + (d * results_[1] + j) * kPitch);
    }
    if (inputs_[0] == 1) return planes;
    for (int64_t i = 0; i < results_[0]; i++) {
      for (int64_t j = 0; j < results_[1]; j++) {
        combine(&weights_[0][i], kPitch, inputs_[0], planes + j * kPitch, results_[1] * kPitch,
                results + (i * results_[1] + j) * kPitch);
      }
    }
    return results;
  }

 private:
  // Adds up `count` rows of results, each times its factor.
  ALWAYS_INLINE void combine(const float* factors, int64_t step, int64_t count, const float* rows, int64_t pitch,
                             float* to) const {
    for (int64_t j = 0; j < results_[2]; j += kLanes) {
      Vec sum{};
      for (int64_t i = 0; i < count; i++) sum += load(rows + i * pitch + j) * factors[i * step];
      store(to + j, sum);
    }
  }

  const Extent results_, inputs_;
  std::array<std::vector<float>, 3> weights_;  // [input][result]
};

// What is known of the window of a result that fails.
enum class Failure { uneven, maybe_constant, zeros };

// Its maps are laid out like the staged copy of a box, with one float for each pixel.
class Contrast {
 public:
  Contrast(const Tiling& tiling, const TileNoise& noise, const TileWriter& writer, int64_t batch, BoxSize size)
      : maps(batch, tiling.input_axes(), size, 1),
        layout(size.staged_pixels(tiling.input_axes()), maps.strides()[1], size.points(), kLanes),
        tiling_(tiling),
        noise_(noise),
        writer_(writer) {}

  const Boxes maps;
  const ContrastMaps layout;

  // Adds `channels` of a staged box to `sums`, which start as zeros.
  void measure(const float* staged, int64_t pitch, const Box& box, int64_t channels, const float* shares,
               float* sums) const {
    maps.for_staged_runs(box, [&](Range pixels) {
      PixelSums{sums + pixels.first, map_}.add(staged + pixels.first * pitch, pitch, pixels.count, channels, shares);
    });
  }

  // Gives each tile a bound for the contrasts of its results, which is infinite or NaN if the tile holds a value that
  // is out of range. `guard` has this layout, and starts with the sums.
  [[gnu::noinline]] void rate(const Box& box, float* guard) const {
    float *const sums = layout.sums.in(guard), *const windows = layout.windows.in(guard);
    float *const lowest = layout.lowest.in(guard), *const highest = layout.highest.in(guard);
    float* contrasts = layout.contrasts.in(guard);
    find_floors(box, sums, windows);
    const auto& [depth, height, width] = tiling_.axes;
    const int64_t tiles = box.axis[2].count, plane = maps.strides()[0], row = maps.strides()[1];
    maps.for_rows(box, [&](const Point& first) INLINE_LAMBDA {
      const Extent room = writer_.place(first).room;
      const float *const floors = windows + first.staged, *const squares = sums + map_ + first.staged;
      for (int64_t x = 0; x < width.input.staged(tiles); x += kLanes) {
        Vec low = splat(kInfinity), high{};
        for (int64_t d = 0; d < std::min(depth.m, room[0]); d++) {
          for (int64_t h = 0; h < std::min(height.m, room[1]); h++)
            low = min(load(floors + d * depth.step * plane + h * height.step * row + x), low);
        }
        for (int64_t d = 0; d <= depth.input.high; d++) {
          for (int64_t h = 0; h <= height.input.high; h++) high = max(load(squares + d * plane + h * row + x), high);
        }
        store(lowest + x, low);
        store(highest + x, high);
      }
      for (int64_t t = 0, x = 0; t < tiles; t++, x += maps.point_stride(2)) {
        float low = kInfinity, high = 0;
        for (int64_t w = 0; w < std::min(width.m, room[2] - t * width.m); w++)
          low = std::min(low, lowest[x + w * width.step]);
        for (int64_t w = 0; w <= width.input.high; w++) high = std::max(high, highest[x + w]);
        *contrasts++ = high == 0 ? 0 : std::sqrt(noise_.gain * high) / std::max(low, 0.f);
      }
    });
  }

  // After `rate`: whether the bounds of all tiles are below the limit.
  bool passes(const Box& box, float* guard, float limit) const {
    Bits fails{};
    for_vectors(box.points(), [&](int64_t tile, auto lanes) INLINE_LAMBDA {
      fails |= ~Bits(load(layout.contrasts.in(guard) + tile, lanes) < limit);
    });
    return !any_lane(fails);
  }

  // After `rate`: calls body(the tile's number, the tile, position in the tile, offset in the image, failure) for each
  // result whose contrast is not below the limit.
  template <class F>
  void for_failures(const Box& box, float* guard, float limit, F body) const {
    const float *const floors = layout.windows.in(guard), *const squares = layout.sums.in(guard) + map_;
    const Extent results = tiling_.each(&TiledAxis::m);
    Extent steps;
    for (int d = 0; d < 3; d++) steps[d] = tiling_.axes[d].step * maps.strides()[d];
    const Scratch scratch(noise_.scratch_floats());
    maps.for_points(box, [&](int64_t index, const Point& tile) {
      if (layout.contrasts.in(guard)[index] < limit) return;
      const float* const noises = noise_(squares + tile.staged, maps.strides(), scratch.data());
      const TileWriter::Place place = writer_.place(tile);
      for (int64_t d = 0; d < std::min(results[0], place.room[0]); d++) {
        for (int64_t h = 0; h < std::min(results[1], place.room[1]); h++) {
          const float* const row = floors + tile.staged + d * steps[0] + h * steps[1];
          unsigned lanes = failing(row, steps[2], noises + (d * results[1] + h) * TileNoise::kPitch,
                                   std::min(results[2], place.room[2]), limit);
          for (; lanes; lanes &= lanes - 1) {
            const int64_t w = std::countr_zero(lanes);
            const float* const floor = row + w * steps[2];
            body(index, tile, Extent{d, h, w}, place.base + writer_.offset_in_tile(d, h, w),
                 floor[map_] == 0 ? Failure::zeros
                 : *floor < 0     ? Failure::maybe_constant
                                  : Failure::uneven);
          }
        }
      }
    });
  }

 private:
  // A bit for each result of a tile's row that fails. Their floors are `step` apart.
  ALWAYS_INLINE static unsigned failing(const float* floors, int64_t step, const float* noises, int64_t count,
                                        float limit) {
    unsigned passing = 0;
    for (int64_t first = 0; first < count; first += kLanes) {
      Vec floor = load(floors + first * step);
      for (unsigned lane = 1; step > 1 && lane < std::min<int64_t>(count - first, kLanes); lane++)
        floor = lane_numbers() == lane ? splat(floors[(first + lane) * step]) : floor;
      const Vec most = floor * limit;
      passing |= nonzero_lanes(floor > 0.f && load(noises + first) < most * most ? splat(1) : Vec{}) << first;
    }
    return ~passing & ((1u << count) - 1);
  }

  // For the window of each result, at its first pixel, the scratch gets its floor and then its sum of squares.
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
      reach += taps.back().offset * stride;
      end -= taps.back().offset * stride;
      const auto add_taps = [&](int64_t first, int64_t last) INLINE_LAMBDA {
        for (int64_t i = first; i < last; i += kLanes) {
          Vec sum{}, squares{};
          for (const Phase::Tap& tap : taps) {
            const float* const at = from + i + tap.offset * stride;
            sum += load(at);
            squares += load(at + map);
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

  // From a window's sums of magnitudes and of squares, and the sums of magnitudes of its first and last pixels.
  ALWAYS_INLINE Vec floor_of(Vec sum, Vec squares, Vec first, Vec last) const {
    const Vec floor = sum - kLargestTerms * sqrt(squares);
    // A window that may hold one constant gets a negative floor, so that all such windows are computed in one way.
    const Vec unevenness = abs(last - first) * taps_ + abs(sum - first * taps_);  // which rounding keeps from 0
    const auto is_flat = unevenness <= 2e-5f * sum && splat(taps_) > 1.f;
    return is_flat ? splat(-1) : floor > 0.f ? floor : Vec{};
  }

  const Tiling& tiling_;
  const TileNoise& noise_;
  const TileWriter& writer_;
  const int64_t map_ = layout.map;
  const float taps_ = tiling_.taps();
};

}  // namespace mkldnn_ext::kernels::TIER
