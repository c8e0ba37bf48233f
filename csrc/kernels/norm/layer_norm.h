// Layer norm, which normalises each row of a contiguous matrix. Lanes are neighbouring columns, and a row stays in the
// L1 cache between the passes over it.
//
//   in parallel: parts of the rows
//     for each block of kRowsAtOnce rows
//       for each row: reduce it (forward: its moments; backward: two means, and the parameters' gradients)
//       for each row: write its result
#pragma once

#include "kernels/norm/norm.h"

namespace mkldnn_ext::kernels::TIER {

// The reduction of one row is a chain of dependent additions. Reducing several rows before any result is written lets
// the core overlap their chains.
constexpr int64_t kRowsAtOnce = 8;

// The first pass finds the mean. The second sums the distances from it, which also give its rounding error.
template <class T>
ALWAYS_INLINE RowMoments row_moments(const T* x, int64_t width, float eps) {
  const float inverse_width = 1.f / width;
  Vec sum{};
  for_vectors(width, [&](int64_t c, auto lanes) INLINE_LAMBDA { sum += load(x + c, lanes); });
  const Vec mean = total(sum) * inverse_width;
  Vec distances{}, squares{};
  for_vectors(width, [&](int64_t c, auto lanes) INLINE_LAMBDA {
    const Vec distance = first_lanes(load(x + c, lanes) - mean, lanes);
    distances += distance;
    squares += distance * distance;
  });
  const float mean_error = total(distances)[0] * inverse_width;
  const float variance = total(squares)[0] * inverse_width - mean_error * mean_error;
  return {mean[0], mean_error, 1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + eps)};
}

ALWAYS_INLINE Vec normalized(Vec x, const RowMoments& moments) {
  return (x - moments.mean - moments.rest) * moments.inverse_deviation;
}

// `norm` is passed by value here and below, so that the compiler knows that no store changes it.
template <class T>
[[gnu::noinline]] void layer_norm_rows(const LayerNorm norm, Range rows, const float* bias, float eps) {
  const int64_t width = norm.x.channels;
  for_blocks(rows, kRowsAtOnce, [&](Range block) INLINE_LAMBDA {
    for (int64_t row = block.first; row < block.end(); row++)
      norm.moments[row] = row_moments(address<T>(norm.x, 0, row), width, eps);
    for (int64_t row = block.first; row < block.end(); row++) {
      const RowMoments moments = norm.moments[row];
      const T* const x = address<T>(norm.x, 0, row);
      T* const y = address<T>(norm.out, 0, row);
      for_vectors(width, [=](int64_t c, auto lanes) INLINE_LAMBDA {
        store(y + c, normalized(load(x + c, lanes), moments) * load(norm.weight + c) + load(bias + c), lanes);
      });
    }
  });
}

inline void layer_norm(const LayerNorm& norm, const float* bias, float eps) {
  Rows(norm.x, /*sliced=*/false).run(0, [&](const Rows::Task& task, float*) {
    with_type(norm.x.dtype, [&]<class T>(T) { layer_norm_rows<T>(norm, task.rows, bias, eps); });
  });
}

// With g = grad * weight and v = the normalised x, the gradient of x is (g - mean(g) - v * mean(g * v)) / deviation.
// The gradients of the weight and the bias are added to `grad_weight` and `grad_bias`.
template <class T>
[[gnu::noinline]] void layer_norm_backward_rows(const LayerNorm norm, const Image grad_image, Range rows,
                                                float* grad_weight, float* grad_bias) {
  const int64_t width = norm.x.channels;
  const float inverse_width = 1.f / width;
  for_blocks(rows, kRowsAtOnce, [&](Range block) INLINE_LAMBDA {
    float mean_g[kRowsAtOnce], mean_gv[kRowsAtOnce];
    for (int64_t i = 0; i < block.count; i++) {
      const int64_t row = block.first + i;
      const RowMoments moments = norm.moments[row];
      const T* const x = address<T>(norm.x, 0, row);
      const T* const grad_row = address<T>(grad_image, 0, row);
      Vec sum_g{}, sum_gv{};
      for_vectors(width, [&](int64_t c, auto lanes) INLINE_LAMBDA {
        const Vec grad = load(grad_row + c, lanes);
        const Vec weight = load(norm.weight + c);
        const Vec grad_times_v = first_lanes(grad * normalized(load(x + c, lanes), moments), lanes);
        add_to(grad_weight + c, grad_times_v);
        add_to(grad_bias + c, grad);
        sum_g += grad * weight;
        sum_gv += grad_times_v * weight;
      });
      mean_g[i] = total(sum_g)[0] * inverse_width;
      mean_gv[i] = total(sum_gv)[0] * inverse_width;
    }
    if (!norm.out.data) return;
    for (int64_t i = 0; i < block.count; i++) {
      const int64_t row = block.first + i;
      const RowMoments moments = norm.moments[row];
      const T* const x = address<T>(norm.x, 0, row);
      const T* const grad_row = address<T>(grad_image, 0, row);
      T* const grad_x = address<T>(norm.out, 0, row);
      for_vectors(width, [&](int64_t c, auto lanes) INLINE_LAMBDA {
        const Vec g = load(grad_row + c, lanes) * load(norm.weight + c);
        const Vec v = normalized(load(x + c, lanes), moments);
        store(grad_x + c, (g - mean_g[i] - v * mean_gv[i]) * moments.inverse_deviation, lanes);
      });
    }
  });
}

inline void layer_norm_backward(const LayerNorm& norm, const Image& grad, double* parameter_gradients) {
  constexpr int64_t kParameters = 2;  // the weight and the bias
  const Rows rows(norm.x, /*sliced=*/false);
  const TaskSums totals(rows, kParameters);
  const int64_t pitch = round_up(rows.width, kLanes);
  rows.run(kParameters * pitch, [&](const Rows::Task& task, float* sums) {
    for_blocks(task.rows, kRowsSummedInF32, [&](Range block) {
      fill(sums, 0, kParameters * pitch);
      with_type(norm.x.dtype, [&]<class T>(T) { layer_norm_backward_rows<T>(norm, grad, block, sums, sums + pitch); });
      totals.add(task, /*is_first=*/block.first == task.rows.first, sums, pitch);
    });
  });
  totals.write(1, norm.x.channels, parameter_gradients);
}

}  // namespace mkldnn_ext::kernels::TIER
