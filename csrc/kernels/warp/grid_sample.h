// grid_sample and its gradients. Lanes are channels: four of them in a short vector, as a flow or a colour image has,
// or else whole vectors. A pass reads a copy of x with its pixels padded to those, and a pixel of zeros after the last.
//
//   forward, and the points' gradient:  for each run of points: for each point: for each corner: add up its pixel
//   x's gradient:  for each slab of x's rows: for each run of points that reaches it: add to the corners inside it
//
// So every pixel of x's gradient is added up by one task and in the order of the points, whatever the threads.
#pragma once

#include "kernels/io/pixels.h"
#include "kernels/warp/corners.h"

namespace mkldnn_ext::kernels::TIER {

using Quad = float __attribute__((vector_size(16)));

// Channels is Quad or Vec.
template <int Rank, class Channels>
class GridSample {
 public:
  // `y` is the result or its gradient.
  GridSample(const Warp& warp, const Image& y) : warp_(warp), y_(y) {}

  bool forward() const {
    const Scratch copy = padded_copy();
    std::atomic<bool> is_moderate = true;
    for_runs([&](Around& corners, Run run, float* results) {
      if (!corners.read(run.sample * points_ + run.pixel, run.count)) is_moderate = false;
      corners.template find<false>();
      const float* const image = copy.data() + run.sample * padded_floats_;
      const int64_t pitch = kIsShort ? kWidth : pitch_;
      for (int64_t i = 0; i < run.count; i++) {
        for (int64_t c = 0; c < pitch; c += kWidth) {
          Channels sum{};
          UNROLL for (int k = 0; k < Around::kCount; k++) {
            sum += read(image + corners.pixels[k][i] * pitch + c) * corners.weights[k][i];
          }
          write(results + i * pitch + c, sum);
        }
      }
      store_pixels(results, pitch, y_, run, {0, y_.channels});
    });
    return is_moderate;
  }

  void points_gradient(const Input& grad, float* result) const {
    const Scratch copy = padded_copy();
    for_runs([&](Around& corners, Run run, float* grads) {
      corners.read(run.sample * points_ + run.pixel, run.count);
      corners.template find<true>();
      load_padded(grad, run, grads);
      const float* const image = copy.data() + run.sample * padded_floats_;
      const int64_t pitch = kIsShort ? kWidth : pitch_;
      float* to = result + (run.sample * points_ + run.pixel) * Rank;
      for (int64_t i = 0; i < run.count; i++, to += Rank) {
        Channels sums[Rank] = {};
        for (int64_t c = 0; c < pitch; c += kWidth) {
          Channels slopes[Rank] = {};
          UNROLL for (int k = 0; k < Around::kCount; k++) {
            const Channels values = read(image + corners.pixels[k][i] * pitch + c);
            UNROLL for (int d = 0; d < Rank; d++) slopes[d] += values * corners.slopes[k][d][i];
          }
          UNROLL for (int d = 0; d < Rank; d++) sums[d] += slopes[d] * read(grads + i * pitch + c);
        }
        UNROLL for (int d = 0; d < Rank; d++) to[d] = sum_of_lanes(sums[d]);
      }
    });
  }

  void input_gradient(const Input& grad, const Image& out) const {
    const int64_t rows = out.size[3 - Rank], row_pixels = volume(out.size) / rows;
    const int64_t slabs = std::min(threads_ / std::gcd(threads_, out.batch), rows);
    const int64_t run_floats = Around::kPoints * pitch_, slab_floats = ceil_div(rows, slabs) * row_pixels * pitch_;
    parallel_tasks(threads_, out.batch * slabs, run_floats + slab_floats, [&](int64_t task, float* grads) {
      const int64_t sample = task / slabs, pitch = kIsShort ? kWidth : pitch_;
      const Range slab = share(rows, slabs, task % slabs), pixels{slab.first * row_pixels, slab.count * row_pixels};
      float* const sums = grads + run_floats;
      fill(sums, 0, pixels.count * pitch);
      Around corners(warp_);
      for_blocks({0, points_}, Around::kPoints, [&](Range points) INLINE_LAMBDA {
        corners.read(sample * points_ + points.first, points.count);
        if (!corners.reaches(slab)) return;
        corners.template find<false>();
        load_padded(grad, {sample, points.first, points.count}, grads);
        for (int64_t i = 0; i < points.count; i++) {
          UNROLL for (int k = 0; k < Around::kCount; k++) {
            const int64_t pixel = corners.pixels[k][i] - pixels.first;
            if (pixel < 0 || pixel >= pixels.count) continue;
            float* const sum = sums + pixel * pitch;
            for (int64_t c = 0; c < pitch; c += kWidth)
              write(sum + c, read(sum + c) + read(grads + i * pitch + c) * corners.weights[k][i]);
          }
        }
      });
      store_pixels(sums, pitch, out, {sample, pixels.first, pixels.count}, {0, out.channels});
    });
  }

 private:
  using Around = Corners<Rank>;
  static constexpr int kWidth = sizeof(Channels) / sizeof(float);
  static constexpr bool kIsShort = kWidth < kLanes;

  ALWAYS_INLINE static Channels read(const float* from) {
    Channels values;
    std::memcpy(&values, from, sizeof values);
    return values;
  }

  ALWAYS_INLINE static void write(float* to, Channels values) { std::memcpy(to, &values, sizeof values); }

  ALWAYS_INLINE static float sum_of_lanes(Channels values) {
    if constexpr (kIsShort) {
      return (values[0] + values[2]) + (values[1] + values[3]);
    } else {
      return total(values)[0];
    }
  }

  // Rows of pitch_ floats, with zeros after the channels.
  void load_padded(const Input& from, Run run, float* to) const {
    if (kIsShort && from.channels < kWidth) fill(to, 0, run.count * pitch_);
    load_pixels(from, run, {0, from.channels}, to, pitch_);
  }

  Scratch padded_copy() const {
    const Input& x = warp_.x;
    Scratch copy(x.batch * padded_floats_);
    const int64_t pixels = volume(x.size), length = ceil_div(4096, pitch_), runs = ceil_div(pixels, length);
    parallel_tasks(threads_for(0.5 * x.pixels() * pitch_), x.batch * runs, 0, [&](int64_t task, float*) {
      const Range own = piece(pixels, length, task % runs);
      float* const image = copy.data() + task / runs * padded_floats_;
      load_padded(x, {task / runs, own.first, own.count}, image + own.first * pitch_);
      if (own.end() == pixels) fill(image + pixels * pitch_, 0, pitch_);
    });
    return copy;
  }

  // Calls body(corners, run, scratch for the run's pixels) on all points.
  template <class F>
  void for_runs(F body) const {
    constexpr int64_t kTaskPoints = 8 * Around::kPoints;
    const int64_t parts = ceil_div(points_, kTaskPoints);
    parallel_tasks(threads_, y_.batch * parts, Around::kPoints * pitch_, [&](int64_t task, float* scratch) {
      Around corners(warp_);
      for_blocks(piece(points_, kTaskPoints, task % parts), Around::kPoints,
                 [&](Range points) { body(corners, Run{task / parts, points.first, points.count}, scratch); });
    });
  }

  const Warp& warp_;
  const Image& y_;
  const int64_t points_ = volume(y_.size), pitch_ = round_up(y_.channels, kWidth);
  const int64_t padded_floats_ = (volume(warp_.x.size) + 1) * pitch_;  // of a sample
  const int64_t threads_ = threads_for(2.0 * y_.pixels() * Around::kCount * pitch_ / kWidth);
};

template <class F>
void with_grid_sample(const Warp& warp, const Image& y, F body) {
  if (y.channels <= 4) return warp.rank == 2 ? body(GridSample<2, Quad>(warp, y)) : body(GridSample<3, Quad>(warp, y));
  warp.rank == 2 ? body(GridSample<2, Vec>(warp, y)) : body(GridSample<3, Vec>(warp, y));
}

inline bool grid_sample(const Warp& warp, const Image& y) {
  bool is_moderate = false;
  with_grid_sample(warp, y, [&](const auto& kernel) { is_moderate = kernel.forward(); });
  return is_moderate;
}

inline void grid_sample_backward(const Warp& warp, const Input& grad, const Image& grad_x, float* grad_points) {
  with_grid_sample(warp, grad, [&](const auto& kernel) {
    if (grad_x.data) kernel.input_gradient(grad, grad_x);
    if (grad_points) kernel.points_gradient(grad, grad_points);
  });
}

}  // namespace mkldnn_ext::kernels::TIER
