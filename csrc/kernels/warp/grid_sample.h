// grid_sample and its gradients, on channels-last images. Lanes are channels. Up to four channels, as a flow field or a
// colour image has, take one short vector, and more take whole vectors. The kernels read a copy of x whose pixels are
// padded to that width. The copy ends with a pixel of zeros, which stands for all that lies outside the image.
//
//   forward, and the points' gradient
//     in parallel: runs of points
//       for each point, each vector of channels, each corner: add the corner's pixel
//   x's gradient
//     in parallel: samples, slabs of x's outermost axis
//       for each run of points that reaches the slab, each point, each corner inside the slab: add to the corner's
//       pixel
//
// So one task adds up each pixel of x's gradient, in the order of the points, and the bits do not depend on the
// threads.
#pragma once

#include "kernels/io/pixels.h"
#include "kernels/warp/corners.h"

namespace mkldnn_ext::kernels::TIER {

using Quad = float __attribute__((vector_size(16)));

// `Channels` is the vector type: Quad or Vec.
template <int Rank, class Channels>
class GridSample {
 public:
  // `y` is the result or its gradient.
  GridSample(const Warp& warp, const Image& y) : warp_(warp), y_(y) {}

  // Returns false if a point is not finite or is too far away; see Corners::read.
  bool forward() const {
    const Scratch copy = padded_copy();
    std::atomic<bool> are_points_in_range = true;
    for_runs([&](RunCorners& corners, Run run, float* results) {
      if (!corners.read(run.sample * points_ + run.pixel, run.count)) are_points_in_range = false;
      corners.template find<false>();
      const float* const image = copy.data() + run.sample * sample_floats_;
      const int64_t pitch = kIsShort ? kChannelLanes : pitch_;
      for (int64_t i = 0; i < run.count; i++) {
        for (int64_t c = 0; c < pitch; c += kChannelLanes) {
          Channels sum{};
          UNROLL for (int k = 0; k < RunCorners::kCount; k++) {
            sum += read(image + corners.pixels[k][i] * pitch + c) * corners.weights[k][i];
          }
          write(results + i * pitch + c, sum);
        }
      }
      store_pixels(results, pitch, y_, run, {0, y_.channels});
    });
    return are_points_in_range;
  }

  void points_gradient(const Input& grad, float* result) const {
    const Scratch copy = padded_copy();
    for_runs([&](RunCorners& corners, Run run, float* grads) {
      corners.read(run.sample * points_ + run.pixel, run.count);
      corners.template find<true>();
      load_padded(grad, run, grads);
      const float* const image = copy.data() + run.sample * sample_floats_;
      const int64_t pitch = kIsShort ? kChannelLanes : pitch_;
      float* const run_results = result + (run.sample * points_ + run.pixel) * Rank;
      for (int64_t i = 0; i < run.count; i++) {
        Channels sums[Rank] = {};
        for (int64_t c = 0; c < pitch; c += kChannelLanes) {
          Channels slopes[Rank] = {};
          UNROLL for (int k = 0; k < RunCorners::kCount; k++) {
            const Channels values = read(image + corners.pixels[k][i] * pitch + c);
            UNROLL for (int d = 0; d < Rank; d++) slopes[d] += values * corners.slopes[k][d][i];
          }
          UNROLL for (int d = 0; d < Rank; d++) sums[d] += slopes[d] * read(grads + i * pitch + c);
        }
        UNROLL for (int d = 0; d < Rank; d++) run_results[i * Rank + d] = sum_of_lanes(sums[d]);
      }
    });
  }

  void input_gradient(const Input& grad, const Image& grad_x) const {
    const int64_t rows = grad_x.size[3 - Rank];
    const int64_t row_pixels = volume(grad_x.size) / rows;
    // Every slab reads all points, so there are only as many as give each thread the same number of tasks.
    const int64_t slabs = std::min(threads_ / std::gcd(threads_, grad_x.batch), rows);
    const int64_t run_floats = RunCorners::kPoints * pitch_;
    const int64_t slab_floats = ceil_div(rows, slabs) * row_pixels * pitch_;
    parallel_tasks(threads_, grad_x.batch * slabs, run_floats + slab_floats, [&](int64_t task, float* grads) {
      const int64_t sample = task / slabs;
      const int64_t pitch = kIsShort ? kChannelLanes : pitch_;
      const Range slab = share(rows, slabs, task % slabs);
      const Range pixels{slab.first * row_pixels, slab.count * row_pixels};
      float* const sums = grads + run_floats;
      fill(sums, 0, pixels.count * pitch);
      RunCorners corners(warp_);
      for_blocks({0, points_}, RunCorners::kPoints, [&](Range points) INLINE_LAMBDA {
        corners.read(sample * points_ + points.first, points.count);
        if (!corners.reaches(slab)) return;
        corners.template find<false>();
        load_padded(grad, {sample, points.first, points.count}, grads);
        for (int64_t i = 0; i < points.count; i++) {
          UNROLL for (int k = 0; k < RunCorners::kCount; k++) {
            const int64_t pixel = corners.pixels[k][i] - pixels.first;
            if (pixel < 0 || pixel >= pixels.count) continue;
            float* const sum = sums + pixel * pitch;
            for (int64_t c = 0; c < pitch; c += kChannelLanes)
              write(sum + c, read(sum + c) + read(grads + i * pitch + c) * corners.weights[k][i]);
          }
        }
      });
      store_pixels(sums, pitch, grad_x, {sample, pixels.first, pixels.count}, {0, grad_x.channels});
    });
  }

 private:
  using RunCorners = Corners<Rank>;
  static constexpr int kChannelLanes = sizeof(Channels) / sizeof(float);
  static constexpr bool kIsShort = kChannelLanes < kLanes;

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

  // Loads each pixel as pitch_ floats, with zeros after its channels.
  void load_padded(const Input& from, Run run, float* to) const {
    if (kIsShort && from.channels < kChannelLanes) fill(to, 0, run.count * pitch_);
    load_pixels(from, run, {0, from.channels}, to, pitch_);
  }

  Scratch padded_copy() const {
    const Input& x = warp_.x;
    Scratch copy(x.batch * sample_floats_);
    constexpr int64_t kTaskFloats = 4096;
    const int64_t pixels = volume(x.size);
    const int64_t length = ceil_div(kTaskFloats, pitch_);
    const int64_t runs = ceil_div(pixels, length);
    parallel_tasks(threads_for(0.5 * x.pixels() * pitch_), x.batch * runs, 0, [&](int64_t task, float*) {
      const Range task_pixels = piece(pixels, length, task % runs);
      float* const image = copy.data() + task / runs * sample_floats_;
      load_padded(x, {task / runs, task_pixels.first, task_pixels.count}, image + task_pixels.first * pitch_);
      if (task_pixels.end() == pixels) fill(image + pixels * pitch_, 0, pitch_);
    });
    return copy;
  }

  // Calls body(corners, run, scratch for one pixel for each point) on all runs of points.
  template <class F>
  void for_runs(F body) const {
    constexpr int64_t kTaskPoints = 8 * RunCorners::kPoints;
    const int64_t tasks_per_sample = ceil_div(points_, kTaskPoints);
    parallel_tasks(
        threads_, y_.batch * tasks_per_sample, RunCorners::kPoints * pitch_, [&](int64_t task, float* scratch) {
          RunCorners corners(warp_);
          for_blocks(piece(points_, kTaskPoints, task % tasks_per_sample), RunCorners::kPoints, [&](Range points) {
            body(corners, Run{task / tasks_per_sample, points.first, points.count}, scratch);
          });
        });
  }

  const Warp& warp_;
  const Image& y_;
  const int64_t points_ = volume(y_.size);  // in a sample
  const int64_t pitch_ = round_up(y_.channels, kChannelLanes);
  const int64_t sample_floats_ = (volume(warp_.x.size) + 1) * pitch_;  // in the padded copy
  const int64_t threads_ = threads_for(2.0 * y_.pixels() * RunCorners::kCount * pitch_ / kChannelLanes);
};

template <class F>
void with_grid_sample(const Warp& warp, const Image& y, F body) {
  const bool fits_quad = y.channels <= 4;
  if (warp.rank == 2 && fits_quad) return body(GridSample<2, Quad>(warp, y));
  if (warp.rank == 2) return body(GridSample<2, Vec>(warp, y));
  if (fits_quad) return body(GridSample<3, Quad>(warp, y));
  body(GridSample<3, Vec>(warp, y));
}

inline bool grid_sample(const Warp& warp, const Image& y) {
  bool are_points_in_range = false;
  with_grid_sample(warp, y, [&](const auto& kernel) { are_points_in_range = kernel.forward(); });
  return are_points_in_range;
}

inline void grid_sample_backward(const Warp& warp, const Input& grad, const Image& grad_x, float* grad_points) {
  with_grid_sample(warp, grad, [&](const auto& kernel) {
    if (grad_x.data) kernel.input_gradient(grad, grad_x);
    if (grad_points) kernel.points_gradient(grad, grad_points);
  });
}

}  // namespace mkldnn_ext::kernels::TIER
