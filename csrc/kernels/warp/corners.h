// Finds the corners of a run of sampling points: the 4 or 8 pixels around each, with their interpolation weights. Lanes
// are points, and the results are laid out [corner][point].
#pragma once

#include "kernels/io/transpose.h"
#include "kernels/warp/warp.h"

namespace mkldnn_ext::kernels::TIER {

// Axis 0 is the width. Bit d of a corner's number says whether it lies after its point along axis d.
template <int Rank>
class Corners {
 public:
  static constexpr int kPoints = 64, kCount = 1 << Rank;

  explicit Corners(const Warp& warp) : warp_(warp) {}

  // Reads at most kPoints positions. Returns false if one is NaN, infinite or too far outside the image.
  bool read(int64_t first, int64_t count) {
    // Beyond this, torch's kernels for two and three dimensions round a reflection in noticeably different ways.
    constexpr float kFarthestReflected = 64;
    constexpr float kFarthest = 1e30f;  // times the longest axis, 2^22, this is still finite
    count_ = count;
    if (count < kPoints) fill(positions_, 0, Rank * kPoints);
    transpose_matrix(count, Rank, warp_.points + first * Rank, Rank, positions_, kPoints);
    const Vec limit = splat(warp_.padding == Warp::reflection ? kFarthestReflected : kFarthest);
    Bits too_far{};
    for (int i = 0; i < Rank * kPoints; i += kLanes) too_far |= ~Bits(abs(load(positions_ + i)) <= limit);
    return !any_lane(too_far);
  }

  // Whether any point has a corner in these rows of the outermost axis.
  bool reaches(Range rows) const {
    Bits found{};
    for (int i = 0; i < count_; i += kLanes) {
      const Vec pixel = in_pixels(Rank - 1, i).first;
      found |= Bits(pixel >= splat(rows.first - 1)) & Bits(pixel < splat(rows.end()));
    }
    return any_lane(found);
  }

  // Computes `pixels` and `weights`, and optionally `slopes`.
  template <bool WithSlopes>
  [[gnu::noinline]] void find() {
    const Ints outside_index = Ints{} + static_cast<int>(volume(warp_.x.size));
    for (int i = 0; i < count_; i += kLanes) {
      Ints before[Rank];    // the floor of the position
      Vec shares[Rank][2];  // the weights of the pixels before and after it
      Vec derivatives[Rank];
      UNROLL for (int d = 0; d < Rank; d++) {
        const auto [pixel, derivative] = in_pixels(d, i);
        const Ints truncated = __builtin_convertvector(pixel, Ints);
        before[d] = __builtin_convertvector(truncated, Vec) > pixel ? truncated - 1 : truncated;
        shares[d][1] = pixel - __builtin_convertvector(before[d], Vec);
        shares[d][0] = 1.f - shares[d][1];
        derivatives[d] = derivative;
      }
      UNROLL for (int k = 0; k < kCount; k++) {
        Ints index{};
        Vec weight = splat(1);
        UNROLL for (int d = Rank - 1; d >= 0; d--) {
          index = index * size(d) + before[d] + (k >> d & 1);
          weight *= shares[d][k >> d & 1];
        }
        UNROLL for (int d = 0; d < Rank; d++) {
          index = Bits(before[d] + (k >> d & 1)) < static_cast<unsigned>(size(d)) ? index : outside_index;
        }
        std::memcpy(&pixels[k][i], &index, sizeof index);
        store(&weights[k][i], weight);
        UNROLL for (int d = 0; d < (WithSlopes ? Rank : 0); d++) {
          Vec slope = k >> d & 1 ? derivatives[d] : -derivatives[d];
          UNROLL for (int other = 0; other < Rank; other++) {
            if (other != d) slope *= shares[other][k >> other & 1];
          }
          store(&slopes[k][d][i], slope);
        }
      }
    }
  }

  // Each corner's index among the pixels of a sample. A corner outside the image gets the index after the last pixel.
  alignas(64) int pixels[kCount][kPoints];
  alignas(64) float weights[kCount][kPoints];
  alignas(64) float slopes[kCount][Rank][kPoints];  // the derivatives of the weights by the point's position

 private:
  int size(int d) const { return warp_.x.size[2 - d]; }

  // Converts the positions of the points from i on along axis d to pixels, and returns them with their derivatives. An
  // identity warp puts points on whole pixels, where the gradient jumps. So positions have to round as in torch, whose
  // 2-D kernel fuses the multiplication and whose 3-D kernel does not.
  ALWAYS_INLINE std::pair<Vec, Vec> in_pixels(int d, int i) const {
    const float last = size(d) - 1;
    const float span = warp_.aligns_corners ? last : size(d);
    const float low = warp_.aligns_corners ? 0 : -0.5f;
    const Vec shifted = load(positions_ + d * kPoints + i) + 1.f;
    Vec derivative = splat(span / 2);
    Vec pixel = Rank == 2 ? multiply_add(shifted, derivative, low) : as_stored<float>(shifted * derivative) + low;
    if (warp_.padding == Warp::reflection && span > 0) {
      const Vec distance = min(abs(pixel - low), splat(0x1p30f));  // which an integer holds
      const Vec periods = __builtin_convertvector(__builtin_convertvector(distance / (2 * span), Ints), Vec);
      const Vec forth = distance - periods * (2 * span);
      const Vec back = 2 * span - forth;
      derivative = pixel < low ? -derivative : derivative;
      derivative = forth > back ? -derivative : derivative;
      pixel = min(forth, back) + low;
    }
    if (warp_.padding != Warp::zeros) {
      derivative = pixel > 0.f ? (pixel < last ? derivative : Vec{}) : Vec{};
      return {min(max(pixel, Vec{}), splat(last)), derivative};
    }
    // Two pixels out, all corners are outside already. A point that is farther might overflow an integer.
    return {min(max(pixel, splat(-2)), splat(last + 2)), derivative};
  }

  const Warp& warp_;
  int count_ = 0;
  alignas(64) float positions_[Rank * kPoints];  // [axis][point]
};

}  // namespace mkldnn_ext::kernels::TIER
