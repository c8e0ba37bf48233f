// Winograd convolution for 3x3 and 3x3x3 kernels at stride 1. With V = B^T x, U = G w and Z = A grad_y:
//   y = A^T (V U), the input gradient is the same on mirrored weights, and grad_w = G^T (V^T Z).
// Each product is one GEMM for each of the (Tile + 2)^Rank planes, on a box of tiles that stays in cache.
#pragma once

#include "kernels/plane_gemm.h"
#include "kernels/weight_blocks.h"
#include "kernels/winograd_tiles.h"

namespace mkldnn_ext::kernels::TIER {

// The forward pass, or with `backward` the input gradient.
template <int Tile, int Rank>
class WinogradGather {
 public:
  WinogradGather(const Convolution& conv, bool backward)
      : backward_(backward),
        from_(backward ? conv.y : conv.x),
        to_(backward ? conv.x : conv.y),
        weights_(backward ? swapped(conv.weights, 0) : conv.weights),
        bias_(conv.bias) {
    Extent padding = conv.window.padding;
    for (int d = 3 - Rank; backward && d < 3; d++) padding[d] = 2 - padding[d];
    axes_ = T::axes(to_.size, padding, T::kEdge);
    tiles_ = T::count(to_.batch, axes_);
    threads_ = threads_for(1.0 * kPlanes * (tiles_ + 8) * from_.channels * to_.channels / kLanes);
  }

  // Whichever of V and U is the smaller is computed once and shared; the other passes through the threads' caches.
  void run() const {
    const bool large_weights = kPlanes * from_.channels * to_.channels > cache_floats();
    large_weights&& tiles_ < to_.channels ? with_shared_input() : with_shared_weights();
  }

 private:
  using T = Tiles<Tile, Rank>;
  static constexpr int kPlanes = T::kPlanes;

  // One plane's V U, without its three addresses.
  static PlaneGemm product(const typename T::Plane& v, const Box& box, Range k, int64_t reduced, Lookahead& ahead) {
    return {nullptr, 1,       v.block_stride, nullptr, round_up(k.count, kLanes), nullptr, box.points(),
            k.count, reduced, false,          &ahead};
  }

  void with_shared_weights() const {
    constexpr int64_t kChunk = 64;             // reduced channels whose weights are transformed together
    constexpr int64_t kMostWeights = 2500000;  // floats
    const int64_t reduced = from_.channels, pitch = staged_pitch(reduced);
    // Transformed weights are several times larger than the weights, so they exist a block of panels at a time.
    const int64_t panels = ceil_div(to_.channels, kPanel),
                  width = round_up(std::min<int64_t>(to_.channels, kPanel), kLanes);
    const int64_t u_plane = odd_lines(reduced * width), panel_floats = kPlanes * u_plane;
    const int64_t block = even_size(panels, std::max<int64_t>(kMostWeights / panel_floats, threads_), 1);
    const Scratch u(block * panel_floats);
    const bool u_is_cached = block * panel_floats <= cache_floats() * 3 / 4;

    const int64_t cached = std::clamp<int64_t>(cache_floats() / 4 / (kPlanes * pitch),
                                               Rank == 3     ? 16
                                               : u_is_cached ? 32
                                                             : 48,
                                               64);
    const Boxes boxes(to_.batch, axes_, std::min(cached, std::max<int64_t>(ceil_div(tiles_, threads_), 12)), pitch);
    const auto layout = T::Plane::blocked(boxes, reduced);
    const int64_t v_plane = layout.floats, m_plane = odd_lines(boxes.most_points() * width);
    const bool v_is_cached = kPlanes * v_plane <= cache_floats() / 2;
    // The products reuse the staged copy's memory.
    const int64_t scratch_floats = kPlanes * v_plane + std::max(kPlanes * m_plane, boxes.staged_floats());

    for (int64_t b = 0; b * block < panels; b++) {
      const Range current = piece(panels, block, b);
      const int64_t chunks = ceil_div(reduced, kChunk);
      parallel_tasks(threads_, current.count * chunks, T::kTaps * kChunk * kPanel, [&](int64_t task, float* packed) {
        const Range k = piece(to_.channels, kPanel, current.first + task / chunks),
                    c = piece(reduced, kChunk, task % chunks);
        float* const target = u.data() + task / chunks * panel_floats + c.first * round_up(k.count, kLanes);
        T::read_weights(weights_, backward_, k, c, packed, target, u_plane);
      });
      const int64_t parts = std::min(current.count, ceil_div(threads_, boxes.count()));
      parallel_tasks(threads_, boxes.count() * parts, scratch_floats, [&](int64_t task, float* v) {
        float* const m = v + kPlanes * v_plane;
        const Box box = boxes[task / parts];
        Lookahead next_box, ahead;
        boxes.look_ahead(from_, task / parts + 1, {0, reduced}, next_box);
        const Range own = share(current.count, parts, task % parts);
        next_box.pace(1.0 * kPlanes * box.points() * reduced * own.count * width / kLanes + T::work(box, {0, reduced}));
        T::template read<typename T::OfInput>(from_, boxes, box, {0, reduced}, m, layout, v, next_box);
        for (int64_t p = own.first; p < own.end(); p++) {
          const Range k = piece(to_.channels, kPanel, current.first + p);
          PlaneGemm g = product(layout, box, k, reduced, u_is_cached && v_is_cached ? next_box : ahead);
          for (int plane = 0; plane < kPlanes; plane++) {
            g.a = v + plane * v_plane, g.b = u.data() + p * panel_floats + plane * u_plane, g.c = m + plane * m_plane;
            if (g.ahead == &ahead) {
              ahead.clear();
              if (!u_is_cached) ahead.add(g.b + u_plane, 4 * u_plane);
              if (!v_is_cached) ahead.add(g.a + v_plane, 4 * v_plane);
              ahead.take_share(next_box, own.count * kPlanes);
              ahead.pace(g.work());
            }
            plane_gemm<16>(g);
          }
          T::write(m, m_plane, boxes, box, k, bias_, to_);
        }
      });
    }
  }

  // A task owns a span of result channels over one box, and transforms its weights a chunk of inputs at a time.
  void with_shared_input() const {
    const int64_t budget = cache_floats() / 2 / kPlanes;  // for each plane of the products
    const int64_t wide = budget >= 2048 ? 64 : 32;
    const int64_t span = std::min(wide, round_up(ceil_div(to_.channels, threads_), 16)),
                  width = std::min<int64_t>(span, kPanel);
    const int64_t chunk = std::clamp<int64_t>(budget / 2 / wide / 16 * 16, 16, 48),
                  chunks = ceil_div(from_.channels, chunk);
    const int64_t spans = ceil_div(to_.channels, span), panels = ceil_div(span, width);
    const Boxes boxes(to_.batch, axes_, std::max<int64_t>(budget / span, 16), chunk);
    const auto layout = T::Plane::blocked(boxes, chunk);
    const typename T::Shared v(typename T::OfInput{}, from_, boxes, chunk, layout, threads_);
    const int64_t v_plane = layout.floats, u_plane = odd_lines(chunk * width),
                  m_plane = odd_lines(boxes.most_points() * width);
    const int64_t scratch_floats = kPlanes * (u_plane + panels * m_plane) + T::kTaps * chunk * width;

    parallel_tasks(threads_, boxes.count() * spans, scratch_floats, [&](int64_t task, float* u) {
      float *const m = u + kPlanes * u_plane, *const packed = m + panels * kPlanes * m_plane;
      const Box box = boxes[task / spans];
      const Range own = piece(to_.channels, span, task % spans);
      Lookahead next_weights, ahead;
      for (int64_t i = 0; i < chunks; i++) {
        const Range c = piece(from_.channels, chunk, i);
        next_weights.clear();
        if (i + 1 < chunks) look_ahead(weights_, T::kTaps, own, piece(from_.channels, chunk, i + 1), next_weights);
        for (int64_t p = 0; p * width < own.count; p++) {
          const Range k{own.first + p * width, piece(own.count, width, p).count};
          T::read_weights(weights_, backward_, k, c, packed, u, u_plane);
          PlaneGemm g = product(layout, box, k, c.count, ahead);
          g.accumulate = i > 0;
          float* const products = m + p * kPlanes * m_plane;
          for (int plane = 0; plane < kPlanes; plane++) {
            g.a = v.at(task / spans, i) + plane * v_plane, g.b = u + plane * u_plane, g.c = products + plane * m_plane;
            ahead.clear();
            if (p == 0) ahead.add(g.a + v_plane, 4 * v_plane);
            ahead.take_share(next_weights, panels * kPlanes);
            ahead.pace(g.work());
            plane_gemm<16>(g);
          }
          if (i + 1 == chunks) T::write(products, m_plane, boxes, box, k, bias_, to_);
        }
      }
    });
  }

  const bool backward_;
  const Source& from_;
  const Image& to_;
  const Weights weights_;
  const float* const bias_;
  Axes axes_;
  int64_t tiles_, threads_;
};

// The gradient is cut into blocks of input and output channels, each of which needs its channels' V and Z. If those are
// small they are computed once and shared, so blocks can be small too; otherwise each block computes its own.
template <int Tile, int Rank>
void winograd_weight_gradient(const Convolution& conv) {
  using T = Tiles<Tile, Rank>;
  constexpr int kPlanes = T::kPlanes;
  constexpr int64_t kMostShared = 6 << 20;  // floats
  const Source &x = conv.x, &y = conv.y;
  const Axes x_axes = T::axes(y.size, conv.window.padding, T::kEdge), y_axes = T::axes(y.size, {}, Tile);
  const int64_t tiles = T::count(y.batch, x_axes);
  const int64_t threads = threads_for(1.0 * kPlanes * (tiles + 8) * x.channels * y.channels / kLanes);
  const bool shared =
      kPlanes * x.channels * y.channels > cache_floats() && kPlanes * tiles * (x.channels + y.channels) <= kMostShared;
  const int64_t edge = shared ? 64 : 128;
  const int64_t c_block = even_size(x.channels, shared ? 48 : edge, 16), k_block = even_size(y.channels, edge, 16);
  const int64_t c_blocks = ceil_div(x.channels, c_block), k_panels = ceil_div(k_block, kPanel);
  const int64_t x_pitch = staged_pitch(c_block), y_pitch = shared ? round_up(k_block, kLanes) : staged_pitch(k_block);
  const int64_t panel_floats = c_block * std::min<int64_t>(round_up(k_block, kLanes), kPanel),
                u_plane = odd_lines(k_panels * panel_floats);
  const bool u_is_cached = shared || kPlanes * u_plane <= cache_floats() * 3 / 4;
  // Each box is one pass over the block. If the block is not in cache, boxes have to be long to pay for that.
  const int64_t cached_tiles = std::clamp<int64_t>(cache_floats() / 2 / kPlanes / (x_pitch + y_pitch), 16, 64);
  const Boxes x_boxes(y.batch, x_axes, shared ? 128 : u_is_cached ? cached_tiles : 64, x_pitch);
  const Boxes y_boxes = x_boxes.restaged(y_axes, y_pitch);
  const auto v_layout = T::Plane::by_tile(x_boxes), z_layout = T::Plane::by_tile(y_boxes);
  const int64_t v_plane = v_layout.floats, z_plane = z_layout.floats;
  const bool planes_are_cached = !shared && kPlanes * (v_plane + z_plane) <= cache_floats() * 3 / 4;
  std::optional<typename T::Shared> shared_v, shared_z;
  if (shared) {
    shared_v.emplace(typename T::OfInput{}, x, x_boxes, c_block, v_layout, threads);
    shared_z.emplace(typename T::OfGradient{}, y, y_boxes, k_block, z_layout, threads);
  }

  const auto ranges = [&](int64_t block) {
    return std::pair{piece(y.channels, k_block, block / c_blocks), piece(x.channels, c_block, block % c_blocks)};
  };
  const auto sum = [&](int64_t block, Range own_boxes, float* result, float* u) {
    const auto [k, c] = ranges(block);
    const auto width = [&](int64_t p) { return round_up(piece(k.count, kPanel, p).count, kLanes); };
    Lookahead next_box, ahead;
    for (int64_t b = own_boxes.first; b < own_boxes.end(); b++) {
      const Box box = x_boxes[b];
      const float *v, *z;
      const double work = 1.0 * c.count * box.points() * ceil_div(k.count, kLanes);
      next_box.clear();
      if (shared) {
        v = shared_v->at(b, block % c_blocks), z = shared_z->at(b, block / c_blocks);
      } else {
        float *const own_v = u + kPlanes * u_plane, *const own_z = own_v + kPlanes * v_plane;
        x_boxes.look_ahead(x, b + 1, c, next_box);
        y_boxes.look_ahead(y, b + 1, k, next_box);
        next_box.pace(work * kPlanes + T::work(box, c) + T::work(box, k));
        T::template read<typename T::OfInput>(x, x_boxes, box, c, own_z + kPlanes * z_plane, v_layout, own_v, next_box);
        T::template read<typename T::OfGradient>(y, y_boxes, box, k, own_z + kPlanes * z_plane, z_layout, own_z,
                                                 next_box);
        v = own_v, z = own_z;
      }
      Lookahead* const fetched = planes_are_cached && u_is_cached ? &next_box : &ahead;
      for (int plane = 0; plane < kPlanes; plane++, v += v_plane, z += z_plane) {
        if (fetched == &ahead) {
          ahead.clear();
          if (!planes_are_cached) ahead.add(z + z_plane, 4 * z_plane), ahead.add(v + v_plane, 4 * v_plane);
          if (!u_is_cached) ahead.add(u + (plane + 1) * u_plane, 4 * u_plane);
          ahead.take_share(next_box, kPlanes);
          ahead.pace(work);
        }
        for (int64_t p = 0; p * kPanel < k.count; p++) {
          plane_gemm<1>({v, x_pitch, 16 * x_pitch, z + p * kPanel, y_pitch, u + plane * u_plane + p * panel_floats,
                         c.count, width(p), box.points(), b != own_boxes.first, fetched});
        }
      }
    }
    for (int64_t p = 0; p * kPanel < k.count; p++) {
      T::write_weights(u + p * panel_floats, u_plane, c.count * width(p), result + p * T::kTaps * panel_floats);
    }
  };
  const auto write = [&](int64_t block, const float* result) {
    const auto [k, c] = ranges(block);
    for (int64_t p = 0; p * kPanel < k.count; p++) {
      const Range lanes = piece(k.count, kPanel, p);
      unpack_panel(result + p * T::kTaps * panel_floats, round_up(lanes.count, kLanes), T::kTaps,
                   {k.first + lanes.first, lanes.count}, c, conv.weights);
    }
  };
  const int64_t own_floats = kPlanes * (v_plane + z_plane) + std::max(x_boxes.staged_floats(), y_boxes.staged_floats());
  const WeightBlocks blocks{ceil_div(y.channels, k_block) * c_blocks, k_panels * T::kTaps * panel_floats,
                            kPlanes * u_plane + (shared ? 0 : own_floats)};
  reduce_weight_blocks(threads, blocks, x_boxes.count(), sum, write);
}

template <int Tile, int Rank>
void winograd_pass(const Convolution& conv, Pass pass) {
  if (pass == Pass::weight_gradient) return winograd_weight_gradient<Tile, Rank>(conv);
  WinogradGather<Tile, Rank>(conv, pass == Pass::input_gradient).run();
}

}  // namespace mkldnn_ext::kernels::TIER
