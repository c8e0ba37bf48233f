// Layer norm, which normalises each row of a matrix. A row stays in the first cache between its passes.
#pragma once

#include "kernels/norm/norm.h"

namespace mkldnn_ext::kernels::TIER {

template <class T>
ALWAYS_INLINE RowMoments row_moments(const T* x, int64_t width, float eps) {
  const float share = 1.f / width;
  Vec sum{}, distances{}, squares{};
  for_vectors(width, [&](int64_t c, auto lanes) INLINE_LAMBDA { sum += load(x + c, lanes); });
  const Vec mean = total(sum) * share;
  for_vectors(width, [&](int64_t c, auto lanes) INLINE_LAMBDA {
    const Vec distance = first_lanes(load(x + c, lanes) - mean, lanes);
    distances += distance, squares += distance * distance;
  });
  const float rest = total(distances)[0] * share, variance = total(squares)[0] * share - rest * rest;
  return {mean[0], rest, 1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + eps)};
}

ALWAYS_INLINE Vec normalized(Vec x, const RowMoments& m) { return (x - m.mean - m.rest) * m.inverse_deviation; }

// Each row's sums wait on each other, so several rows make one pass before any begins the next.
constexpr int64_t kRowsAtOnce = 8;

template <class T>
[[gnu::noinline]] void layer_norm_rows(const LayerNorm n, Range rows, const float* bias, float eps) {
  const int64_t width = n.x.channels;
  for_blocks(rows, kRowsAtOnce, [&](Range block) INLINE_LAMBDA {
    for (int64_t row = block.first; row < block.end(); row++)
      n.moments[row] = row_moments(address<T>(n.x, 0, row), width, eps);
    for (int64_t row = block.first; row < block.end(); row++) {
      const RowMoments m = n.moments[row];
      T *const x = address<T>(n.x, 0, row), *const y = address<T>(n.out, 0, row);
      for_vectors(width, [=](int64_t c, auto lanes) INLINE_LAMBDA {
        store(y + c, normalized(load(x + c, lanes), m) * load(n.weight + c) + load(bias + c), lanes);
      });
    }
  });
}

inline void layer_norm(const LayerNorm& n, const float* bias, float eps) {
  Rows(n.x, /*sliced=*/false).run(0, [&](const Rows::Task& task, float*) {
    with_type(n.x.dtype, [&]<class T>(T) { layer_norm_rows<T>(n, task.rows, bias, eps); });
  });
}

// With g = grad * weight and v = the normalised x:  out = (g - mean(g) - v * mean(g * v)) / deviation.
template <class T>
[[gnu::noinline]] void layer_norm_backward_rows(const LayerNorm n, const Image grad, Range rows, float* sums,
                                                int64_t padded) {
  const int64_t width = n.x.channels;
  const float share = 1.f / width;
  for_blocks(rows, kRowsAtOnce, [&](Range block) INLINE_LAMBDA {
    float mean_g[kRowsAtOnce], mean_gv[kRowsAtOnce];
    for (int64_t i = 0, row = block.first; i < block.count; i++, row++) {
      const RowMoments m = n.moments[row];
      const T *const x = address<T>(n.x, 0, row), *const given = address<T>(grad, 0, row);
      Vec sum{}, dot{};
      for_vectors(width, [&](int64_t c, auto lanes) INLINE_LAMBDA {
        const Vec own = load(given + c, lanes), weight = load(n.weight + c);
        const Vec product = first_lanes(own * normalized(load(x + c, lanes), m), lanes);
        add_to(sums + c, product), add_to(sums + padded + c, own);
        sum += own * weight, dot += product * weight;
      });
      mean_g[i] = total(sum)[0] * share, mean_gv[i] = total(dot)[0] * share;
    }
    for (int64_t i = 0, row = block.first; n.out.data && i < block.count; i++, row++) {
      const RowMoments m = n.moments[row];
      T *const x = address<T>(n.x, 0, row), *const given = address<T>(grad, 0, row),
               *const out = address<T>(n.out, 0, row);
      for_vectors(width, [&](int64_t c, auto lanes) INLINE_LAMBDA {
        const Vec g = load(given + c, lanes) * load(n.weight + c), v = normalized(load(x + c, lanes), m);
        store(out + c, (g - mean_g[i] - v * mean_gv[i]) * m.inverse_deviation, lanes);
      });
    }
  });
}

inline void layer_norm_backward(const LayerNorm& n, const Image& grad, double* result) {
  const Rows rows(n.x, /*sliced=*/false);
  const TaskSums totals(rows, 2);
  const int64_t padded = round_up(rows.width, kLanes);
  rows.run(2 * padded, [&](const Rows::Task& task, float* sums) {
    for_blocks(task.rows, kSumRows, [&](Range block) {
      fill(sums, 0, 2 * padded);
      with_type(n.x.dtype, [&]<class T>(T) { layer_norm_backward_rows<T>(n, grad, block, sums, padded); });
      totals.add(task, block.first == task.rows.first, sums, padded);
    });
  });
  totals.write(1, n.x.channels, result);
}

}  // namespace mkldnn_ext::kernels::TIER
