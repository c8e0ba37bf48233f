// Max pooling and constant padding of channels-last images. Lanes are channels. For the backward pass, pooling keeps
// the number of each window's winning tap, as a bf16 number, where torch keeps a 64-bit position.
//
//   forward:   in parallel: boxes of results
//                stage the box's input, padded with -inf
//                for each result, each vector of channels, each tap: keep the larger value and its tap
//   backward:  in parallel: rows of the input
//                for each window that covers the row, each of its taps in the row: add the gradient where that tap won
#pragma once

#include "kernels/io/boxes.h"

namespace mkldnn_ext::kernels::TIER {

// The number of the window's first tap that lies inside the image. It wins if all values are -inf.
ALWAYS_INLINE int64_t first_tap_inside(const Window& window, const Extent& result) {
  int64_t tap = 0;
  for (int d = 0; d < 3; d++) {
    const int64_t overhang = window.padding[d] - result[d] * window.stride[d];
    tap = tap * window.kernel[d] + (overhang > 0 ? ceil_div(overhang, window.dilation[d]) : 0);
  }
  return tap;
}

// As in torch, the first of equal values wins, and the last NaN.
inline void max_pool(const Input& x, const Window& window, const Image& y, const Image& winners) {
  constexpr int64_t kStagedFloats = 49152;  // 192 KB, which stay in the L2 cache
  constexpr int64_t kTasksPerThread = 4;
  const int64_t pitch = staged_pitch(x.channels, kLanes);
  const int64_t threads = threads_for(0.25 * y.pixels() * volume(window.kernel) * x.channels);
  const int64_t box_points =
      std::min(kStagedFloats / pitch / volume(window.stride), ceil_div(y.pixels(), kTasksPerThread * threads));
  const Axes axes = window_axes(window, y.size);
  const Boxes boxes(y.batch, axes, box_size(y.batch, axes, box_points), pitch);
  std::vector<int64_t> tap_offsets;
  for (int64_t tap = 0; tap < volume(window.kernel); tap++) tap_offsets.push_back(boxes.tap_offset(window, tap));

  parallel_tasks(threads, boxes.count(), boxes.staged_floats(), [&](int64_t task, float* staged) {
    const Box box = boxes[task];
    boxes.stage(x, box, {0, x.channels}, staged, -kInfinity);
    with_type(y.dtype, [&]<class T>(T) {
      boxes.for_points(box, [&](int64_t, const Point& point) INLINE_LAMBDA {
        const int64_t first_tap = first_tap_inside(window, point.at);
        const int64_t pixel = pixel_at(y, point.at);
        T* const result = address<T>(y, point.sample, pixel);
        Bf16* const result_winners = winners.data ? address<Bf16>(winners, point.sample, pixel) : nullptr;
        for_vectors(x.channels, [&](int64_t c, auto lanes) INLINE_LAMBDA {
          Vec best = splat(-kInfinity);
          Vec winner = splat(first_tap);
          Vec tap{};
          for (const int64_t offset : tap_offsets) {
            const Vec value = load(staged + point.staged + offset + c);
            const auto wins = (value > best) | (value != value);
            best = wins ? value : best;
            winner = wins ? tap : winner;
            tap += 1.f;
          }
          store(result + c, best, lanes);
          if (result_winners) store(result_winners + c, winner, lanes);
        });
      });
    });
  });
}

// Each task gathers one row of the input's gradient, so no two threads add to the same pixel.
inline void max_pool_backward(const Image& grad, const Image& winners, const Window& window, const Image& grad_x) {
  const int64_t pitch = round_up(grad_x.channels, kLanes);
  const int64_t depth = grad_x.size[0], height = grad_x.size[1], width = grad_x.size[2];
  const int64_t threads = threads_for(0.5 * grad_x.pixels() * grad_x.channels);
  const bool streamed = streams(grad_x);
  parallel_tasks(threads, grad_x.batch * depth * height, width * pitch, [&](int64_t row, float* sums) {
    const int64_t sample = row / height / depth;
    const Extent row_start{row / height % depth, row % height, 0};
    // The window along axis d whose given tap lies on this row, or -1 if there is none.
    const auto covering_window = [&](int d, int64_t tap) {
      const int64_t start = row_start[d] + window.padding[d] - tap * window.dilation[d];
      const bool exists = start >= 0 && start % window.stride[d] == 0 && start / window.stride[d] < grad.size[d];
      return exists ? start / window.stride[d] : -1;
    };
    fill(sums, 0, width * pitch);
    for (int64_t tap_row = 0; tap_row < window.kernel[0] * window.kernel[1]; tap_row++) {
      const Extent first_window{covering_window(0, tap_row / window.kernel[1]),
                                covering_window(1, tap_row % window.kernel[1]), 0};
      if (first_window[0] < 0 || first_window[1] < 0) continue;
      with_type(grad.dtype, [&]<class T>(T) {
        for (int64_t i = 0; i < grad.size[2]; i++) {
          const T* const values = address<T>(grad, sample, pixel_at(grad, first_window) + i);
          const Bf16* const winning_taps = address<Bf16>(winners, sample, pixel_at(grad, first_window) + i);
          for (int64_t tap_column = 0; tap_column < window.kernel[2]; tap_column++) {
            const int64_t column = i * window.stride[2] - window.padding[2] + tap_column * window.dilation[2];
            if (column < 0 || column >= width) continue;
            const Vec tap = splat(tap_row * window.kernel[2] + tap_column);
            float* const sum = sums + column * pitch;
            for_vectors(grad_x.channels, [=](int64_t c, auto lanes) INLINE_LAMBDA {
              const Vec value = load(values + c, lanes);
              add_to(sum + c, load(winning_taps + c, lanes) == tap ? value : Vec{});
            });
          }
        }
      });
    }
    store_pixels(sums, pitch, grad_x, {sample, pixel_at(grad_x, row_start), width}, {0, grad_x.channels}, streamed);
  });
}

// Staging a box pads it, so this only stages each box and stores it.
inline void pad(const Input& x, const Extent& before, float value, const Image& y) {
  constexpr int64_t kStagedFloats = 4096;  // 16 KB, which stay in the L1 cache
  const Axes axes = window_axes({.padding = before}, y.size);
  const Boxes boxes(y.batch, axes, box_size(y.batch, axes, kStagedFloats / x.channels), x.channels);
  const int64_t threads = threads_for(0.5 * y.pixels() * y.channels);
  const bool streamed = streams(y);
  parallel_tasks(threads, boxes.count(), boxes.staged_floats(), [&](int64_t task, float* staged) {
    const Box box = boxes[task];
    boxes.stage(x, box, {0, x.channels}, staged, value);
    boxes.for_rows(box, [&](const Point& row) {
      const Run run{row.sample, pixel_at(y, row.at), box.axis[2].count};
      store_pixels(staged + row.staged, x.channels, y, run, {0, x.channels}, streamed);
    });
  });
}

}  // namespace mkldnn_ext::kernels::TIER
