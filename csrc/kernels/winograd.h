// Winograd convolution for 3x3 and 3x3x3 kernels at stride 1. With V = B^T x, U = G w and Z = A grad_y:
//   y = A^T (V U), the input gradient is the same on mirrored weights, and grad_w = G^T (V^T Z).
// Each product is one GEMM for each of the (Tile + 2)^Rank planes, on a box of tiles that stays in cache.
#pragma once

#include "kernels/transpose.h"
#include "kernels/weight_blocks.h"
#include "kernels/winograd_transforms.h"

namespace mkldnn_ext::kernels::TIER {

template <int Tile, int Rank>
class Winograd {
 public:
  static void gather(const Convolution& conv, bool backward) {
    const Source& from = backward ? conv.y : conv.x;
    const Image& to = backward ? conv.x : conv.y;
    Extent padding = conv.window.padding;
    for (int d = 3 - Rank; backward && d < 3; d++) padding[d] = 2 - padding[d];
    const Weights weights = backward ? swapped(conv.weights, 0) : conv.weights;
    const Axes axes = tile_axes(to.size, padding, kEdge);
    const int64_t reduced = from.channels, pitch = staged_pitch(reduced), tiles = tile_count(to.batch, axes);
    const int64_t threads = threads_for(1.0 * kPlanes * (tiles + 8) * reduced * to.channels / kLanes);

    // Transformed weights are several times larger than the weights, so they exist a block of panels at a time.
    const int64_t panels = ceil_div(to.channels, kPanel), width = round_up(std::min<int64_t>(to.channels, kPanel), kLanes);
    const int64_t u_plane = odd_lines(reduced * width), panel_floats = kPlanes * u_plane;
    const int64_t block = even_size(panels, std::max<int64_t>(TUNE(UB, 2500000) / panel_floats, threads), 1);
    const Scratch u(block * panel_floats);

    const int64_t cached = std::clamp<int64_t>(TUNE(VS, 65536) / (kPlanes * pitch), Rank == 2 ? TUNE(TMIN, 32) : TUNE(TMIN3, 16), TUNE(TMAX, 64));
    const Boxes boxes(to.batch, axes, std::min(cached, std::max<int64_t>(ceil_div(tiles, threads), 12)), pitch);
    const int64_t v_plane = odd_lines(boxes.most_points() * pitch), m_plane = odd_lines(boxes.most_points() * width);
    const std::vector<int64_t> v_rows = multiples(boxes.most_points(), pitch), m_rows = multiples(boxes.most_points(), width);
    // The products reuse the staged copy's memory.
    const int64_t scratch_floats = kPlanes * v_plane + std::max(kPlanes * m_plane, boxes.staged_floats());

    for (int64_t b = 0; b * block < panels; b++) {
      const Range current = piece(panels, block, b);
      const int64_t chunks = ceil_div(reduced, kChunk);
      parallel_tasks(threads, current.count * chunks, kTaps * kChunk * kPanel, [&](int64_t task, float* packed) {
        const Range k = piece(to.channels, kPanel, current.first + task / chunks), c = piece(reduced, kChunk, task % chunks);
        transform_weights(weights, backward, k, c, packed, u.data() + task / chunks * panel_floats, u_plane);
      });
      const int64_t parts = std::min(current.count, ceil_div(threads, boxes.count()));
      parallel_tasks(threads, boxes.count() * parts, scratch_floats, [&](int64_t task, float* v) {
        float* const m = v + kPlanes * v_plane;
        const Box box = boxes[task / parts];
        transform_tiles<InputTransform<Tile>>(from, boxes, box, {0, reduced}, m, v, v_plane);
        const Range own = share(current.count, parts, task % parts);
        for (int64_t p = own.first; p < own.end(); p++) {
          const Range k = piece(to.channels, kPanel, current.first + p);
          Gemm g = product(v_rows, 1, round_up(k.count, kLanes), m_rows, box.points(), k.count, reduced);
          for (int plane = 0; plane < kPlanes; plane++) {
            g.a = v + plane * v_plane, g.b = u.data() + p * panel_floats + plane * u_plane, g.c = m + plane * m_plane;
            gemm(g);
          }
          write_tiles(m, m_plane, width, boxes, box, k, conv.bias, to);
        }
      });
    }
  }

  static void weight_gradient(const Convolution& conv) {
    const Source &x = conv.x, &y = conv.y;
    const Axes x_axes = tile_axes(y.size, conv.window.padding, kEdge), y_axes = tile_axes(y.size, {}, Tile);
    const int64_t tiles = tile_count(y.batch, x_axes);
    const int64_t threads = threads_for(1.0 * kPlanes * (tiles + 8) * x.channels * y.channels / kLanes);
    const int64_t edge = Rank == 2 ? TUNE(GE, 128) : TUNE(GE3, 64);
    const int64_t c_block = even_size(x.channels, edge, 16), k_block = even_size(y.channels, edge, kPanel);
    const int64_t c_blocks = ceil_div(x.channels, c_block), k_panels = ceil_div(k_block, kPanel);
    const int64_t x_pitch = staged_pitch(c_block), y_pitch = staged_pitch(k_block);
    const int64_t width = round_up(std::min<int64_t>(k_block, kPanel), kLanes);
    const Boxes x_boxes(y.batch, x_axes, Rank == 2 ? TUNE(GT, 64) : TUNE(GT3, 32), x_pitch), y_boxes = x_boxes.restaged(y_axes, y_pitch);
    const int64_t v_plane = odd_lines(x_boxes.most_points() * x_pitch), z_plane = odd_lines(x_boxes.most_points() * y_pitch);
    const int64_t u_plane = odd_lines(k_panels * c_block * width), panel_floats = kTaps * c_block * width;
    const std::vector<int64_t> v_rows = multiples(c_block, 1), u_rows = multiples(c_block, width);

    const auto ranges = [&](int64_t block) {
      return std::pair{piece(y.channels, k_block, block / c_blocks), piece(x.channels, c_block, block % c_blocks)};
    };
    const auto sum = [&](int64_t block, Range own_boxes, float* result, float* u) {
      const auto [k, c] = ranges(block);
      float* const v = u + kPlanes * u_plane;
      float* const z = v + kPlanes * v_plane;
      float* const staged = z + kPlanes * z_plane;
      for (int64_t b = own_boxes.first; b < own_boxes.end(); b++) {
        const Box box = x_boxes[b];
        transform_tiles<InputTransform<Tile>>(x, x_boxes, box, c, staged, v, v_plane);
        transform_tiles<Evaluate<Tile, Tile, false>>(y, y_boxes, box, k, staged, z, z_plane);
        Gemm g = product(v_rows, x_pitch, y_pitch, u_rows, c.count, 0, box.points());
        g.accumulate = b != own_boxes.first;
        for (int plane = 0; plane < kPlanes; plane++) {
          for (int64_t p = 0; p * kPanel < k.count; p++) {
            g.a = v + plane * v_plane, g.b = z + plane * z_plane + p * kPanel;
            g.c = u + plane * u_plane + p * c_block * width;
            g.lanes = piece(k.count, kPanel, p).count;
            gemm(g);
          }
        }
      }
      for (int64_t p = 0; p * kPanel < k.count; p++) {
        for (int64_t j = 0; j < c.count; j++) {
          for (int64_t lane = 0; lane < piece(k.count, kPanel, p).count; lane += kLanes) {
            transform<Combine<Tile, 3, true>, Rank>(u + (p * c_block + j) * width + lane, cube(kEdge, u_plane),
                                                    result + p * panel_floats + j * width + lane,
                                                    cube(3, c.count * width));
          }
        }
      }
    };
    const auto write = [&](int64_t block, const float* result) {
      const auto [k, c] = ranges(block);
      for (int64_t p = 0; p * kPanel < k.count; p++) {
        const Range lanes = piece(k.count, kPanel, p);
        unpack_panel(result + p * panel_floats, width, kTaps, {k.first + lanes.first, lanes.count}, c, conv.weights);
      }
    };
    const int64_t staged_floats = std::max(x_boxes.staged_floats(), y_boxes.staged_floats());
    const WeightBlocks blocks{ceil_div(y.channels, k_block) * c_blocks, k_panels * panel_floats,
                              kPlanes * (u_plane + v_plane + z_plane) + staged_floats};
    reduce_weight_blocks(threads, blocks, x_boxes.count(), sum, write);
  }

 private:
  static constexpr int kEdge = Tile + 2, kPlanes = kEdge * kEdge * (Rank == 3 ? kEdge : 1), kTaps = Rank == 3 ? 27 : 9;
  static constexpr int64_t kChunk = 64;  // reduced channels whose weights are transformed together
  static constexpr Extent kTile{Rank == 3 ? Tile : 1, Tile, Tile};
  static constexpr Segment kWhole{0, 0};

  // The grid of tiles over results of `size`, each reading `edge` positions a side.
  static Axes tile_axes(const Extent& size, const Extent& padding, int64_t edge) {
    Axes axes;
    for (int d = 0; d < 3; d++) {
      axes[d] = {ceil_div(size[d], kTile[d]), kTile[d], -padding[d], (kTile[d] > 1 ? edge - 1 : 0) - padding[d]};
    }
    return axes;
  }

  static int64_t tile_count(int64_t batch, const Axes& axes) {
    return batch * axes[0].points * axes[1].points * axes[2].points;
  }

  static Gemm product(const std::vector<int64_t>& a_rows, int64_t a_step, int64_t b_step,
                      const std::vector<int64_t>& c_rows, int64_t rows, int64_t lanes, int64_t length) {
    return {nullptr, a_rows.data(), a_step, nullptr, b_step, nullptr, c_rows.data(), rows, lanes, &kWhole, 1, length};
  }

  // Writes [plane][c][k] for one panel's reduced channels `c`.
  [[gnu::noinline]] static void transform_weights(const Weights& weights, bool mirrored, Range k, Range c,
                                                  float* packed, float* u, int64_t u_plane) {
    pack_panel(weights, kTaps, k, c, packed);
    const int64_t width = round_up(k.count, kLanes), tap = c.count * width;
    const float* first = mirrored ? packed + (kTaps - 1) * tap : packed;
    for (int64_t i = 0; i < tap; i += kLanes) {
      transform<Evaluate<Tile, 3, true>, Rank>(first + i, cube(3, mirrored ? -tap : tap), u + c.first * width + i,
                                               cube(kEdge, u_plane));
    }
  }

  // Writes [plane][tile][channel], with the staged pitch.
  template <class F>
  [[gnu::noinline]] static void transform_tiles(const Source& x, const Boxes& boxes, const Box& box, Range channels,
                                                float* staged, float* to, int64_t plane) {
    boxes.stage(x, box, channels, staged);
    const Extent strides = boxes.strides();
    boxes.for_points(box, [&](int64_t tile, const Point& point) INLINE_LAMBDA {
      for (int64_t c = 0; c < channels.count; c += kLanes) {
        transform<F, Rank>(staged + point.staged + c, strides, to + tile * strides[2] + c, cube(kEdge, plane));
      }
    });
  }

  [[gnu::noinline]] static void write_tiles(const float* m, int64_t plane, int64_t width, const Boxes& boxes,
                                            const Box& box, Range k, const float* bias, const Image& y) {
    const Extent y_strides{y.size[1] * y.size[2] * y.pitch, y.size[2] * y.pitch, y.pitch};
    boxes.for_points(box, [&](int64_t tile, const Point& point) INLINE_LAMBDA {
      Extent at, inside;
      for (int d = 0; d < 3; d++) at[d] = point.at[d] * kTile[d], inside[d] = std::min(kTile[d], y.size[d] - at[d]);
      const bool in_place = y.dtype == Dtype::f32 && k.count % kLanes == 0 && volume(inside) == volume(kTile);
      alignas(64) float spill[volume(kTile) * kPanel];
      float* to = in_place ? address<float>(y, point.sample, pixel_at(y, at)) + k.first : spill;
      for (int64_t lane = 0; lane < k.count; lane += kLanes) {
        transform<Combine<Tile, Tile, false>, Rank, true>(m + tile * width + lane, cube(kEdge, plane), to + lane,
                                                          in_place ? y_strides : cube(Tile, kPanel),
                                                          bias ? load(bias + k.first + lane) : Vec{});
      }
      for (int64_t d = 0; !in_place && d < inside[0]; d++) {
        for (int64_t h = 0; h < inside[1]; h++) {
          const Run run{point.sample, pixel_at(y, {at[0] + d, at[1] + h, at[2]}), inside[2]};
          store_pixels(spill + (d * Tile + h) * Tile * kPanel, kPanel, y, run, k);
        }
      }
    });
  }
};

// Channels [first, first + count) of a source.
inline Source slice(Source x, Range channels) {
  x.data = static_cast<char*>(x.data) + channels.first * (x.dtype == Dtype::f32 ? 4 : 2);
  x.channels = channels.count;
  for (const float** values : {&x.mean, &x.scale, &x.shift, &x.act.slope}) {
    if (*values) *values += channels.first;
  }
  return x;
}

inline void winograd(const Convolution& conv, Pass pass) {
  for (int64_t g = 0; g < conv.groups; g++) {
    const Range c = share(conv.x.channels, conv.groups, g), k = share(conv.y.channels, conv.groups, g);
    Convolution group = conv;
    group.x = slice(conv.x, c);
    group.y = slice(conv.y, k);
    group.weights.data = swapped(conv.weights, k.first).data;
    if (conv.bias) group.bias += (pass == Pass::forward ? k : c).first;
    with_constant<2>(conv.tile / 2, [&](auto half_tile) {
      with_constant<2>(conv.window.kernel[0] == 3 ? 2 : 1, [&](auto deep) {
        using Kernel = Winograd<2 * half_tile(), 1 + deep()>;
        pass == Pass::weight_gradient ? Kernel::weight_gradient(group)
                                      : Kernel::gather(group, pass == Pass::input_gradient);
      });
    });
  }
}

}  // namespace mkldnn_ext::kernels::TIER
