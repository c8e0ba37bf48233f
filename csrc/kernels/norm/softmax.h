// The gradient of a softmax along any dimension, y * (grad - sum(grad * y)), on dense [outer][size][inner] arrays.
//
//   in parallel: outer, strips of inner
//     over size: sum grad * y
//     over size: write the result
//
// Lanes run along the softmax's dimension if that is innermost, and otherwise along `inner`.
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

  // Differentiates one softmax, whose elements are contiguous.
  void run_row(int64_t first, int64_t size) const {
    constexpr int64_t kTermsInF32 = 4096;  // longer sums go on in double precision
    double dot = 0;
    for_blocks({first, size}, kTermsInF32, [&](Range block) INLINE_LAMBDA {
      Vec sum{};
      for_vectors(block.count, [&](int64_t i, auto lanes) INLINE_LAMBDA { sum += product(block.first + i, lanes); });
      for (int lane = 0; lane < kLanes; lane++) dot += sum[lane];
    });
    for_vectors(size, [&](int64_t i, auto lanes) INLINE_LAMBDA { write(first + i, lanes, splat(dot)); });
  }

  // Differentiates `width` neighbouring softmaxes, whose elements are `step` apart. `dots` is scratch.
  void run_columns(int64_t first, int64_t size, int64_t step, int64_t width, float* dots) const {
    fill(dots, 0, round_up(width, kLanes));
    for (int64_t at = first; at < first + size * step; at += step) {
      for_vectors(width, [&](int64_t i, auto lanes) INLINE_LAMBDA { add_to(dots + i, product(at + i, lanes)); });
    }
    for (int64_t at = first; at < first + size * step; at += step) {
      for_vectors(width, [&](int64_t i, auto lanes) INLINE_LAMBDA { write(at + i, lanes, load(dots + i)); });
    }
  }
};

inline void softmax_backward(const void* grad, const void* y, void* out, Dtype dtype, const Extent& shape,
                             bool accumulate) {
  constexpr int64_t kStripWidth = 256;    // 1 KB of each row, which is enough for the hardware's prefetcher
  constexpr int64_t kTasksPerThread = 8;  // so that a slow thread's tasks can be stolen
  const int64_t size = shape[1], inner = shape[2];
  const int64_t strips_across = ceil_div(inner, kStripWidth);
  const int64_t strips = shape[0] * strips_across;
  const int64_t threads = threads_for(volume(shape));
  const int64_t tasks = std::min(strips, kTasksPerThread * threads);
  with_type(dtype, [&]<class T>(T) {
    const SoftmaxBackward<T> kernel{static_cast<const T*>(grad), static_cast<const T*>(y), static_cast<T*>(out),
                                    accumulate};
    parallel_tasks(threads, tasks, kStripWidth, [&](int64_t task, float* dots) {
      const Range task_strips = share(strips, tasks, task);
      for (int64_t strip = task_strips.first; strip < task_strips.end(); strip++) {
        const Range columns = piece(inner, kStripWidth, strip % strips_across);
        const int64_t first = strip / strips_across * size * inner + columns.first;
        if (inner == 1) {
          kernel.run_row(first, size);
        } else {
          kernel.run_columns(first, size, inner, columns.count, dots);
        }
      }
    });
  });
}

}  // namespace mkldnn_ext::kernels::TIER
