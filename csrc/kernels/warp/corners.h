// The pixels around some points of a warp, and their weights. Lanes are points.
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

  // Reads at most kPoints positions. Returns whether all are moderate, and so none is NaN or infinite.
  bool read(int64_t first, int64_t count) {
    // Beyond this, torch's kernels for two and three dimensions round a reflection in noticeably different ways.
    constexpr float kFarthestReflected = 64;
    count_ = count;
    if (count < kPoints) fill(positions_, 0, Rank * kPoints);
    transpose_matrix(count, Rank, warp_.points + first * Rank, Rank, positions_, kPoints);
    const Vec limit = splat(warp_.padding == Warp::reflection ? kFarthestReflected : 1e30f);
    Bits far{};
    for (int i = 0; i < Rank * kPoints; i += kLanes) far |= ~Bits(abs(load(positions_ + i)) <= limit);
    return !any_lane(far);
  }

  // Whether a corner of some point lies in these rows of the outermost axis.
  bool reaches(Range rows) const {
    Bits found{};
    for (int i = 0; i < count_; i += kLanes) {
      const Vec pixel = in_pixels(Rank - 1, i).first;
      found |= Bits(pixel >= splat(rows.first - 1)) & Bits(pixel < splat(rows.end()));
    }
    return any_lane(found);
  }

  // Sets `pixels` and `weights`, and with Slopes also `slopes`.
  template <bool Slopes>
  [[gnu::noinline]] void find() {
    const Ints outside = Ints{} + static_cast<int>(volume(warp_.x.size));
    for (int i = 0; i < count_; i += kLanes) {
      Ints before[Rank];
      Vec shares[Rank][2], derivatives[Rank];
      UNROLL for (int d = 0; d < Rank; d++) {
        const auto [pixel, derivative] = in_pixels(d, i);
        const Ints truncated = __builtin_convertvector(pixel, Ints);
        before[d] = __builtin_convertvector(truncated, Vec) > pixel ? truncated - 1 : truncated;
        shares[d][1] = pixel - __builtin_convertvector(before[d], Vec);
        shares[d][0] = 1.f - shares[d][1];
        derivatives[d] = derivative;
      }
      UNROLL for (int k = 0; k < kCount; k++) {
        Ints number{};
        Vec weight = splat(1);
        UNROLL for (int d = Rank - 1; d >= 0; d--) {
          number = number * size(d) + before[d] + (k >> d & 1);
          weight *= shares[d][k >> d & 1];
        }
        UNROLL for (int d = 0; d < Rank; d++) {
          number = Bits(before[d] + (k >> d & 1)) < static_cast<unsigned>(size(d)) ? number : outside;
        }
        std::memcpy(&pixels[k][i], &number, sizeof number);
        store(&weights[k][i], weight);
        UNROLL for (int d = 0; d < (Slopes ? Rank : 0); d++) {
          Vec slope = k >> d & 1 ? derivatives[d] : -derivatives[d];
          UNROLL for (int other = 0; other < Rank; other++) {
            if (other != d) slope *= shares[other][k >> other & 1];
          }
          store(&slopes[k][d][i], slope);
        }
      }
    }
  }

  // A corner outside the image has the number that follows the last pixel's.
  alignas(64) int pixels[kCount][kPoints];
  alignas(64) float weights[kCount][kPoints];
  alignas(64) float slopes[kCount][Rank][kPoints];  // of the weights, by the point's position

 private:
  int size(int d) const { return warp_.x.size[2 - d]; }

  // Positions along an axis in pixels, and their derivatives. An identity warp puts points on whole pixels, where the
  // gradient jumps. So they are rounded as torch rounds them, whose 2-D kernel fuses the multiplication and whose 3-D
  // kernel does not.
  ALWAYS_INLINE std::pair<Vec, Vec> in_pixels(int d, int i) const {
    const float last = size(d) - 1;
    const float span = warp_.aligns_corners ? last : size(d), low = warp_.aligns_corners ? 0 : -0.5f;
    const Vec shifted = load(positions_ + d * kPoints + i) + 1.f;
    Vec derivative = splat(span / 2);
    Vec pixel = Rank == 2 ? multiply_add(shifted, derivative, low) : as_stored<float>(shifted * derivative) + low;
    if (warp_.padding == Warp::reflection && span > 0) {
      const Vec distance = min(abs(pixel - low), splat(0x1p30f));
      const Vec periods = __builtin_convertvector(__builtin_convertvector(distance / (2 * span), Ints), Vec);
      const Vec forth = distance - periods * (2 * span), back = 2 * span - forth;
      derivative = pixel < low ? -derivative : derivative;
      derivative = forth > back ? -derivative : derivative;
      pixel = min(forth, back) + low;
    }
    if (warp_.padding != Warp::zeros) {
      derivative = pixel > 0.f ? (pixel < last ? derivative : Vec{}) : Vec{};
      return {min(max(pixel, Vec{}), splat(last)), derivative};
    }
    return {min(max(pixel, splat(-2)), splat(last + 2)), derivative};  // any farther, and it might overflow an integer
  }

  const Warp& warp_;
  int count_ = 0;
  alignas(64) float positions_[Rank * kPoints];  // [axis][point]
};

}  // namespace mkldnn_ext::kernels::TIER
