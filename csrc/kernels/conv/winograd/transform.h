// A line transform along each axis of a tile, through a buffer that stays in the first cache.
#pragma once

#include "kernels/conv/winograd/lines.h"
#include "kernels/simd/lookahead.h"

namespace mkldnn_ext::kernels::TIER {

class Transform {
 public:
  // Between a block of `size` at `strides`, and planes that are `plane` apart.
  Transform(Carried what, const Extent& points, const Extent& size, const Extent& strides, int64_t plane)
      : group_(std::clamp<int64_t>(kPreferredFloats / kLanes / volume(points), 1, 8)), work_(4 * volume(points)) {
    const bool to_planes = what != Carried::results && what != Carried::weight_gradient;
    const Extent planes = dense_strides(points, plane), buffer = dense_strides(points, group_ * kLanes);
    Extent now = to_planes ? size : points;
    const int last = points[0] > 1 ? 0 : points[1] > 1 ? 1 : 2;
    for (int d = 2; d >= last; d--) {
      if (points[d] == 1 && d != last) continue;
      const Extent& from = count_ ? buffer : to_planes ? strides : planes;
      const Extent& to = d != last ? buffer : to_planes ? planes : strides;
      const auto loop = [&](int e) { return Loop{now[e], from[e], to[e]}; };
      steps_[count_++] = {line_kernel(what, points[d], size[d]), from[d], to[d], loop(d == 0), loop(d == 2 ? 1 : 2)};
      now[d] = to_planes ? points[d] : size[d];
    }
  }

  // About as many multiply-adds as take the time of one vector of one tile.
  int64_t work() const { return count_ * work_; }

  [[gnu::noinline]] void operator()(const float* from, float* to, Loop tiles, Loop vectors,
                                    Lookahead* ahead = nullptr) const {
    if (count_ == 1) {
      const Loop loops[] = {{}, vectors.count > 1 ? tiles : vectors, vectors.count > 1 ? vectors : tiles};
      return steps_[0].kernel(from, steps_[0].from, to, steps_[0].to, loops);
    }
    alignas(64) float buffer[std::max(kPreferredFloats, kMostPlanes * kLanes)];
    const int64_t group = even_size(vectors.count, group_);
    const int lines = ahead ? ahead->lines_during(group * work_) : 0;
    for (int64_t tile = 0; tile < tiles.count; tile++, from += tiles.from, to += tiles.to) {
      for (int64_t first = 0; first < vectors.count; first += group) {
        for (int i = 0; i < count_; i++) {
          const Step& step = steps_[i];
          const bool reads = i == 0, writes = i + 1 == count_;
          const Loop over_vectors{std::min(group, vectors.count - first), reads ? vectors.from : kLanes,
                                  writes ? vectors.to : kLanes};
          const Loop loops[] = {over_vectors, step.outer, step.inner, over_vectors};
          if (lines) ahead->fetch(lines);
          step.kernel(reads ? from + first * vectors.from : buffer, step.from,
                      writes ? to + first * vectors.to : buffer, step.to, loops + (over_vectors.count >= 4));
        }
      }
    }
  }

 private:
  static constexpr int kPreferredFloats = 3072;  // a third of the first cache

  struct Step {
    LineKernel kernel;
    int64_t from, to;
    Loop outer, inner;
  };
  std::array<Step, 3> steps_;
  int count_ = 0;
  int64_t group_, work_;  // vectors that the buffer holds for each point; work in one step
};

}  // namespace mkldnn_ext::kernels::TIER
