// Max pooling, which remembers the winning tap in place of a 64-bit position, and constant padding.
#pragma once

#include "kernels/io/boxes.h"

namespace mkldnn_ext::kernels::TIER {

// As in torch, the first of equal values wins, and the last NaN.
inline void max_pool(const Input& x, const Window& w, const Image& y, const Image& taps) {
  constexpr float kLowest = -std::numeric_limits<float>::infinity();
  const int64_t pitch = staged_pitch(x.channels, kLanes), points = y.batch * volume(y.size);
  const int64_t threads = threads_for(1.0 * points * volume(w.kernel) * x.channels / 4);
  const int64_t most = std::min(49152 / pitch / volume(w.stride), ceil_div(points, 4 * threads));
  const Axes axes = window_axes(w, y.size);
  const Boxes boxes(y.batch, axes, box_size(y.batch, axes, most), pitch);
  std::vector<int64_t> offsets;
  for (int64_t t = 0; t < volume(w.kernel); t++) offsets.push_back(boxes.tap_offset(w, t));

  parallel_tasks(threads, boxes.count(), boxes.staged_floats(), [&](int64_t task, float* staged) {
    const Box box = boxes[task];
    boxes.stage(x, box, {0, x.channels}, staged, kLowest);
    with_type(y.dtype, [&]<class T>(T) {
      boxes.for_points(box, [&](int64_t, const Point& point) INLINE_LAMBDA {
        int64_t first = 0;  // the first tap inside the image, which wins if all values are -inf
        for (int d = 0; d < 3; d++) {
          const int64_t outside = w.padding[d] - point.at[d] * w.stride[d];
          first = first * w.kernel[d] + (outside > 0 ? ceil_div(outside, w.dilation[d]) : 0);
        }
        T* to = address<T>(y, point.sample, pixel_at(y, point.at));
        Bf16* to_taps = taps.data ? address<Bf16>(taps, point.sample, pixel_at(y, point.at)) : nullptr;
        for_vectors(x.channels, [&](int64_t c, auto lanes) INLINE_LAMBDA {
          Vec best = splat(kLowest), winner = splat(first), tap{};
          for (const int64_t offset : offsets) {
            const Vec value = load(staged + point.staged + offset + c);
            const auto wins = (value > best) | (value != value);
            best = wins ? value : best;
            winner = wins ? tap : winner;
            tap += 1.f;
          }
          store(to + c, best, lanes);
          if (to_taps) store(to_taps + c, winner, lanes);
        });
      });
    });
  });
}

// Each task gathers one row of the input gradient from the windows that cover it, so no two threads share a result.
inline void max_pool_backward(const Image& grad, const Image& taps, const Window& w, const Image& out) {
  const int64_t pitch = round_up(out.channels, kLanes), rows = out.batch * out.size[0] * out.size[1];
  const int64_t threads = threads_for(0.5 * rows * out.size[2] * out.channels);
  const bool streamed = streams(out);
  parallel_tasks(threads, rows, out.size[2] * pitch, [&](int64_t row, float* sums) {
    const int64_t sample = row / out.size[1] / out.size[0];
    const Extent at{row / out.size[1] % out.size[0], row % out.size[1], 0};
    const auto window_with = [&](int d, int64_t tap) {
      const int64_t start = at[d] + w.padding[d] - tap * w.dilation[d];
      return start >= 0 && start % w.stride[d] == 0 && start / w.stride[d] < grad.size[d] ? start / w.stride[d] : -1;
    };
    fill(sums, 0, out.size[2] * pitch);
    for (int64_t outer = 0; outer < w.kernel[0] * w.kernel[1]; outer++) {
      const Extent window{window_with(0, outer / w.kernel[1]), window_with(1, outer % w.kernel[1]), 0};
      if (window[0] < 0 || window[1] < 0) continue;
      with_type(grad.dtype, [&]<class T>(T) {
        for (int64_t i = 0; i < grad.size[2]; i++) {
          const T* values = address<T>(grad, sample, pixel_at(grad, window) + i);
          const Bf16* winners = address<Bf16>(taps, sample, pixel_at(grad, window) + i);
          for (int64_t t = 0; t < w.kernel[2]; t++) {
            const int64_t column = i * w.stride[2] - w.padding[2] + t * w.dilation[2];
            if (column < 0 || column >= out.size[2]) continue;
            const Vec tap = splat(outer * w.kernel[2] + t);
            float* sum = sums + column * pitch;
            for_vectors(out.channels, [=](int64_t c, auto lanes) INLINE_LAMBDA {
              const Vec value = load(values + c, lanes);
              store(sum + c, load(sum + c) + (load(winners + c, lanes) == tap ? value : Vec{}));
            });
          }
        }
      });
    }
    store_pixels(sums, pitch, out, {sample, pixel_at(out, at), out.size[2]}, {0, out.channels}, streamed);
  });
}

inline void pad(const Input& x, const Extent& before, float value, const Image& out) {
  const Axes axes = window_axes({.padding = before}, out.size);
  const Boxes boxes(out.batch, axes, box_size(out.batch, axes, 4096 / x.channels), x.channels);
  const int64_t threads = threads_for(0.5 * out.batch * volume(out.size) * out.channels);
  const bool streamed = streams(out);
  parallel_tasks(threads, boxes.count(), boxes.staged_floats(), [&](int64_t task, float* staged) {
    const Box box = boxes[task];
    boxes.stage(x, box, {0, x.channels}, staged, value);
    boxes.for_rows(box, [&](const Point& row) {
      const Run run{row.sample, pixel_at(out, row.at), box.axis[2].count};
      store_pixels(staged + row.staged, x.channels, out, run, {0, x.channels}, streamed);
    });
  });
}

}  // namespace mkldnn_ext::kernels::TIER
