// Carries activations and weights to and from the (Tile + 2)^Rank planes on which Winograd multiplies.
#pragma once

#include "kernels/boxes.h"
#include "kernels/transpose.h"
#include "kernels/winograd_transforms.h"

namespace mkldnn_ext::kernels::TIER {

template <int Tile, int Rank>
struct Tiles {
  static constexpr int kEdge = Tile + 2, kPlanes = kEdge * kEdge * (Rank == 3 ? kEdge : 1), kTaps = Rank == 3 ? 27 : 9;
  static constexpr Extent kTile{Rank == 3 ? Tile : 1, Tile, Tile};
  using OfInput = InputTransform<Tile>;
  using OfGradient = Evaluate<Tile, Tile, false>;

  // The grid of tiles over results of `size`, each reading `edge` positions a side.
  static Axes axes(const Extent& size, const Extent& padding, int64_t edge) {
    Axes axes;
    for (int d = 0; d < 3; d++) {
      axes[d] = {ceil_div(size[d], kTile[d]), kTile[d], -padding[d], (kTile[d] > 1 ? edge - 1 : 0) - padding[d]};
    }
    return axes;
  }

  static int64_t count(int64_t batch, const Axes& axes) {
    return batch * axes[0].points * axes[1].points * axes[2].points;
  }

  // Where a plane keeps a tile's channel c: at tile * tile_stride + c / 16 * block_stride + c % 16.
  struct Plane {
    int64_t tile_stride, block_stride, floats;

    // For sums over channels, and for sums over tiles.
    static Plane blocked(const Boxes& boxes, int64_t channels) {
      const int64_t block = odd_lines(boxes.most_points() * 16);
      return {16, block, odd_lines(ceil_div(channels, 16) * block)};
    }
    static Plane by_tile(const Boxes& boxes) {
      return {boxes.strides()[2], 16, odd_lines(boxes.most_points() * boxes.strides()[2])};
    }
  };

  // About as many multiply-adds as take the time of transforming one vector of one tile, and a box.
  static constexpr int64_t kWork = 6 * Rank * kPlanes;
  static double work(const Box& box, Range channels) {
    return 1.0 * kWork * box.points() * ceil_div(channels.count, kLanes);
  }

  template <class F>
  [[gnu::noinline]] static void read(const Source& x, const Boxes& boxes, const Box& box, Range channels, float* staged,
                                     const Plane plane, float* to, Lookahead& ahead) {
    boxes.stage(x, box, channels, staged);
    const Extent strides = boxes.strides();
    const int lines = ahead.lines_during(kWork / (Rank == 3 ? F::kIn : 1));
    boxes.for_points(box, [&](int64_t tile, const Point& point) INLINE_LAMBDA {
      for (int64_t c = 0; c < channels.count; c += kLanes) {
        float* const first = to + tile * plane.tile_stride + c / 16 * plane.block_stride + c % 16;
        transform<F, Rank>(staged + point.staged + c, strides, first, cube(kEdge, plane.floats), kStore,
                           [&]() INLINE_LAMBDA { ahead.fetch(lines); });
      }
    });
  }

  // The planes of a whole image, [box][block of channels][plane], for all threads to read.
  class Shared {
   public:
    template <class F>
    Shared(F, const Source& x, const Boxes& boxes, int64_t block, Plane plane, int64_t threads)
        : blocks_(ceil_div(x.channels, block)),
          floats_(kPlanes * plane.floats),
          memory_(boxes.count() * blocks_ * floats_) {
      parallel_tasks(threads, boxes.count() * blocks_, boxes.staged_floats(), [&](int64_t task, float* staged) {
        Lookahead ahead;
        boxes.look_ahead(x, (task + 1) / blocks_, piece(x.channels, block, (task + 1) % blocks_), ahead);
        ahead.pace(work(boxes[task / blocks_], {0, block}));
        read<F>(x, boxes, boxes[task / blocks_], piece(x.channels, block, task % blocks_), staged, plane,
                memory_.data() + task * floats_, ahead);
      });
    }

    const float* at(int64_t box, int64_t block) const { return memory_.data() + (box * blocks_ + block) * floats_; }

   private:
    int64_t blocks_, floats_;
    Scratch memory_;
  };

  // Writes [plane][c][k] for one panel's reduced channels `c`. `packed` has room for their taps.
  [[gnu::noinline]] static void read_weights(const Weights& weights, bool mirrored, Range k, Range c, float* packed,
                                             float* u, int64_t u_plane) {
    pack_panel(weights, kTaps, k, c, packed);
    const int64_t tap = c.count * round_up(k.count, kLanes);
    const float* first = mirrored ? packed + (kTaps - 1) * tap : packed;
    for (int64_t i = 0; i < tap; i += kLanes) {
      transform<Evaluate<Tile, 3, true>, Rank>(first + i, cube(3, mirrored ? -tap : tap), u + i, cube(kEdge, u_plane));
    }
  }

  // The reverse for a weight gradient: from planes of `floats` values to as many for each tap.
  [[gnu::noinline]] static void write_weights(const float* u, int64_t u_plane, int64_t floats, float* taps) {
    for (int64_t i = 0; i < floats; i += kLanes) {
      transform<Combine<Tile, 3, true>, Rank>(u + i, cube(kEdge, u_plane), taps + i, cube(3, floats));
    }
  }

  // From [plane][tile][width] to one panel's channels `k` of y.
  [[gnu::noinline]] static void write(const float* m, int64_t plane, const Boxes& boxes, const Box& box, Range k,
                                      const float* bias, const Image& y) {
    const int64_t width = round_up(k.count, kLanes);
    const Extent y_strides{y.size[1] * y.size[2] * y.pitch, y.size[2] * y.pitch, y.pitch};
    const bool streamed = streams(y) && kPanel >= 16;
    // Only whole cache lines stream well, so narrower vectors are gathered first.
    const bool direct = y.dtype == Dtype::f32 && k.count % kLanes == 0 && (kLanes == 16 || !streamed);
    boxes.for_points(box, [&](int64_t tile, const Point& point) INLINE_LAMBDA {
      Extent at, inside;
      for (int d = 0; d < 3; d++) at[d] = point.at[d] * kTile[d], inside[d] = std::min(kTile[d], y.size[d] - at[d]);
      const bool in_place = direct && volume(inside) == volume(kTile);
      alignas(64) float spill[volume(kTile) * kPanel];
      float* to = in_place ? address<float>(y, point.sample, pixel_at(y, at)) + k.first : spill;
      for (int64_t lane = 0; lane < k.count; lane += kLanes) {
        const Vec offset = bias ? load(bias + k.first + lane) : Vec{};
        transform<Combine<Tile, Tile, false>, Rank>(
            m + tile * width + lane, cube(kEdge, plane), to + lane, in_place ? y_strides : cube(Tile, kPanel),
            [=](float* p, Vec v) INLINE_LAMBDA { in_place&& streamed ? stream(p, v + offset) : store(p, v + offset); });
      }
      for (int64_t d = 0; !in_place && d < inside[0]; d++) {
        for (int64_t h = 0; h < inside[1]; h++) {
          const Run run{point.sample, pixel_at(y, {at[0] + d, at[1] + h, at[2]}), inside[2]};
          store_pixels(spill + (d * Tile + h) * Tile * kPanel, kPanel, y, run, k, streamed);
        }
      }
    });
  }
};

}  // namespace mkldnn_ext::kernels::TIER
