// The sum and the gradient of a loss between a network's result x, which is channels-last, and a contiguous target. The
// target changes its order on the way, so each pass reads both operands once and writes no copy of either.
//
//   in parallel: samples, parts of their pixels
//     for each run of pixels
//       few channels:   transpose the target's run into scratch; for each vector of the run: use x - target
//       many channels:  for each vector of channels, each tile of kLanes pixels
//                         transpose the target's tile in registers; for each of its pixels: use x - target
#pragma once

#include "kernels/norm/pixel_blocks.h"

namespace mkldnn_ext::kernels::TIER {

inline bool has_few_channels(const RegressionLoss& loss) { return 2 * loss.x.channels <= kLanes; }

// Calls body(index in the run's [pixel][channel], lanes, x - target) for each vector of a run. The scratch has room for
// two runs. `result` is the run's memory that `body` writes, if there is any.
template <class F>
ALWAYS_INLINE void for_errors(const RegressionLoss& loss, Run run, float* scratch, const float* result, F body) {
  const int64_t channels = loss.x.channels, plane_pitch = volume(loss.x.size);
  const float* const planes = loss.target + run.sample * channels * plane_pitch + run.pixel;
  const bool is_dense = loss.x.is_plain() && loss.x.pitch == channels;
  if (!is_dense) load_pixels(loss.x, run, {0, channels}, scratch, channels);
  const float* const x = is_dense ? address<float>(loss.x, run.sample, run.pixel) : scratch;

  if (has_few_channels(loss) || run.count < kLanes) {
    float* const target = scratch + run.count * channels;
    planes_to_pixels(planes, plane_pitch, run.count, channels, target, channels);
    for_vectors(run.count * channels, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      body(i, lanes, load(x + i, lanes) - load(target + i, lanes));
    });
    return;
  }
  // The hardware's prefetcher follows neither so many planes, nor tiles of x. So each plane is prefetched a few tiles
  // ahead, and the next run of x and of the result is prefetched in order. From main memory that saves a third of the
  // time.
  constexpr int64_t kPixelsAhead = 48;
  int64_t prefetched = run.count * channels;
  for_vectors(channels, [&](int64_t c, auto lanes) INLINE_LAMBDA {
    for (int64_t pixel = 0; pixel < run.count; pixel += kLanes) {
      // The last tile overlaps the one before, and leaves out the pixels that are done.
      const int64_t first_pixel = std::min(pixel, run.count - kLanes);
      Vec tile[kLanes];
      const float* plane = planes + c * plane_pitch + first_pixel;
      UNROLL for (int k = 0; k < kLanes; k++) {
        tile[k] = Vec{};
        if (k >= lanes) continue;
        tile[k] = load(plane);
        __builtin_prefetch(plane + kPixelsAhead);
        plane += plane_pitch;
      }
      for (int i = 0; i < lanes * kLanes; i += kLineFloats) {
        __builtin_prefetch(x + prefetched + i, /*rw=*/0, /*locality=*/2);
        if (result) __builtin_prefetch(result + prefetched + i, /*rw=*/0, /*locality=*/2);
      }
      prefetched += lanes * kLanes;
      transpose_block(tile);
      int64_t i = first_pixel * channels + c;
      UNROLL for (int k = 0; k < kLanes; k++) {
        if (first_pixel + k >= pixel) body(i, lanes, load(x + i, lanes) - tile[k]);
        i += channels;
      }
    }
  });
}

// A run reads up to 1 KB of each plane, as long as it and the next run of each operand fit the L2 cache.
inline PixelRuns regression_runs(const RegressionLoss& loss) {
  constexpr int64_t kLongestRun = 256, kMostRunFloats = 32768;
  return PixelRuns(loss.x, std::clamp<int64_t>(kMostRunFloats / loss.x.channels & -kLanes, kLanes, kLongestRun));
}

inline double regression_loss(const RegressionLoss& loss) {
  const PixelRuns runs = regression_runs(loss);
  std::vector<double> task_sums(runs.tasks());
  runs.for_each(2, [&](int64_t task, Run run, float* scratch) {
    constexpr int kTermsInF32 = 256;  // in each lane. Longer sums go on in double precision
    const float threshold = loss.threshold, quadratic = loss.quadratic_factor, linear = loss.linear_factor;
    double run_sum = 0;
    Vec sum{};
    int terms = 0;
    for_errors(loss, run, scratch, /*result=*/nullptr, [&](int64_t, auto, Vec error) INLINE_LAMBDA {
      const Vec magnitude = abs(error);
      sum += magnitude > threshold ? (magnitude - threshold / 2) * linear : magnitude * magnitude * quadratic;
      terms++;
      if (terms == kTermsInF32) [[unlikely]] {
        run_sum += total(sum)[0];
        sum = Vec{};
        terms = 0;
      }
    });
    task_sums[task] += run_sum + total(sum)[0];
  });
  return std::accumulate(task_sums.begin(), task_sums.end(), 0.0);
}

// The derivative is 2 * quadratic_factor * e, with e clamped to the threshold. It is multiplied by `scale` and then by
// `grad`, in torch's order. `grad_x` is f32 without gaps.
inline void regression_loss_backward(const RegressionLoss& loss, float scale, float grad, const Image& grad_x) {
  regression_runs(loss).for_each(2, [&](int64_t, Run run, float* scratch) {
    const Vec threshold = splat(loss.threshold);
    const Vec slope = splat(2 * loss.quadratic_factor * scale);
    const Vec grad_loss = splat(grad);
    float* const result = address<float>(grad_x, run.sample, run.pixel);
    for_errors(loss, run, scratch, result, [=](int64_t i, auto lanes, Vec error) INLINE_LAMBDA {
      store(result + i, clamp(error, -threshold, threshold) * slope * grad_loss, lanes);
    });
  });
}

}  // namespace mkldnn_ext::kernels::TIER
