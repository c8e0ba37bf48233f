// Softmax backward along any dimension.
#pragma once

#include "kernels/io/pixels.h"

namespace mkldnn_ext::kernels::TIER {

template <class T>
struct SoftmaxBackward {
  const T *grad, *y;
  T* out;
  bool accumulate;

  ALWAYS_INLINE Vec product(int64_t at, auto lanes) const { return load(grad + at, lanes) * load(y + at, lanes); }

  ALWAYS_INLINE void write(int64_t at, auto lanes, Vec dot) const {
    const Vec value = load(y + at, lanes) * (load(grad + at, lanes) - dot);
    store(out + at, accumulate ? value + load(out + at, lanes) : value, lanes);
  }

  // Vectors run along the softmax dimension.
  void row(int64_t first, int64_t size) const {
    double dot = 0;
    for (int64_t start = 0; start < size; start += 4096) {
      Vec sum{};
      for_vectors(std::min<int64_t>(4096, size - start),
                  [&](int64_t i, auto lanes) INLINE_LAMBDA { sum += product(first + start + i, lanes); });
      for (int lane = 0; lane < kLanes; lane++) dot += sum[lane];
    }
    for_vectors(size, [&](int64_t i, auto lanes) INLINE_LAMBDA { write(first + i, lanes, splat(dot)); });
  }

  // Vectors run across `width` neighbouring softmaxes, whose elements are `step` apart.
  void columns(int64_t first, int64_t size, int64_t step, int64_t width, float* dots) const {
    fill(dots, 0, round_up(width, kLanes));
    for (int64_t at = first; at < first + size * step; at += step) {
      for_vectors(width, [&](int64_t i, auto lanes)
                             INLINE_LAMBDA { store(dots + i, load(dots + i) + product(at + i, lanes)); });
    }
    for (int64_t at = first; at < first + size * step; at += step) {
      for_vectors(width, [&](int64_t i, auto lanes) INLINE_LAMBDA { write(at + i, lanes, load(dots + i)); });
    }
  }
};

inline void softmax_backward(const void* grad, const void* y, void* out, Dtype dtype, const Extent& shape,
                             bool accumulate) {
  constexpr int64_t kWidth = 256;
  const int64_t size = shape[1], inner = shape[2], across = ceil_div(inner, kWidth), units = shape[0] * across;
  const int64_t threads = threads_for(volume(shape)), tasks = std::min(units, 8 * threads);
  with_type(dtype, [&]<class T>(T) {
    const SoftmaxBackward<T> kernel{static_cast<const T*>(grad), static_cast<const T*>(y), static_cast<T*>(out),
                                    accumulate};
    parallel_tasks(threads, tasks, kWidth, [&](int64_t task, float* dots) {
      const Range own = share(units, tasks, task);
      for (int64_t unit = own.first; unit < own.end(); unit++) {
        const Range columns = piece(inner, kWidth, unit % across);
        const int64_t first = unit / across * size * inner + columns.first;
        inner == 1 ? kernel.row(first, size) : kernel.columns(first, size, inner, columns.count, dots);
      }
    });
  });
}

}  // namespace mkldnn_ext::kernels::TIER
