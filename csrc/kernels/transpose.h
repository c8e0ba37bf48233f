// Transposition: of activations to and from channels-last, and of weights to and from panels.
#pragma once

#include "kernels/gemm.h"
#include "kernels/pixels.h"

namespace mkldnn_ext::kernels::TIER {

// Exchanges the off-diagonal Step x Step blocks of two rows that are Step apart.
template <int Step, int... J>
ALWAYS_INLINE void exchange(Vec& a, Vec& b, std::integer_sequence<int, J...>) {
  const Vec first = __builtin_shuffle(a, b, Bits{(J & Step ? J - Step + kLanes : J)...});
  b = __builtin_shuffle(a, b, Bits{(J & Step ? J + kLanes : J + Step)...});
  a = first;
}

template <int Step = kLanes / 2>
ALWAYS_INLINE void transpose_block(Vec* rows) {
  UNROLL for (int i = 0; i < kLanes; i++) {
    if (!(i & Step)) exchange<Step>(rows[i], rows[i + Step], std::make_integer_sequence<int, kLanes>{});
  }
  if constexpr (Step > 1) transpose_block<Step / 2>(rows);
}

// to(j)[i] = from(i)[j], where `from` and `to` give the address of a row. A last partial block overlaps the one before.
template <class From, class To>
void transpose(int64_t rows, int64_t columns, From from, To to) {
  const auto sweep = [&](auto height, auto width) INLINE_LAMBDA {
    for (int64_t j = 0; j < columns; j += width) {
      j = std::min(j, columns - width);
      decltype(to(0)) targets[kLanes] = {};
      UNROLL for (int k = 0; k < kLanes; k++) {
        if (k < width) targets[k] = to(j + k);
      }
      for (int64_t i = 0; i < rows; i += height) {
        i = std::min(i, rows - height);
        Vec block[kLanes];
        UNROLL for (int k = 0; k < kLanes; k++) block[k] = k < height ? load(from(i + k) + j, width) : Vec{};
        transpose_block(block);
        UNROLL for (int k = 0; k < kLanes; k++) {
          if (k < width) store(targets[k] + i, block[k], height);
        }
      }
    }
  };
  if (rows >= kLanes && columns >= kLanes) return sweep(Whole{}, Whole{});
  sweep(static_cast<int>(std::min<int64_t>(rows, kLanes)), static_cast<int>(std::min<int64_t>(columns, kLanes)));
}

inline void transpose_batch(const Matrices& source, void* target) {
  const int64_t batch = source.batch, rows = source.rows, columns = source.columns, pitch = source.row_stride;
  const int64_t height = std::min<int64_t>(rows, std::max<int64_t>(64, 8192 / columns));
  const int64_t width = std::min<int64_t>(columns, 8192 / height);
  const int64_t down = ceil_div(rows, height), across = ceil_div(columns, width);
  with_type(source.dtype, [&]<class T>(T) {
    parallel_tasks(threads_for(1.0 * batch * rows * columns), batch * down * across, 0, [&](int64_t task, float*) {
      const Range i = piece(rows, height, task / across % down), j = piece(columns, width, task % across);
      const int64_t matrix = task / across / down;
      const T* from = static_cast<const T*>(source.data) + matrix * source.matrix_stride + i.first * pitch + j.first;
      T* to = static_cast<T*>(target) + matrix * rows * columns + j.first * rows + i.first;
      transpose(
          i.count, j.count, [=](int64_t r) { return from + r * pitch; }, [=](int64_t c) { return to + c * rows; });
    });
  });
}

// The weights of the convolution that maps y back to x, for one group whose first row is `k_first`.
inline Weights swapped(Weights w, int64_t k_first) {
  w.data = static_cast<char*>(w.data) + k_first * w.k_stride * bytes_of(w.dtype);
  std::swap(w.k_stride, w.c_stride);
  return w;
}

// Copies the weights of result channels `k` and reduced channels `c` to [tap][c][k], with k padded by zeros to whole
// vectors.
inline void pack_panel(const Weights& w, int64_t taps, Range k, Range c, float* to) {
  const int64_t width = round_up(k.count, kLanes), plane = c.count * width;
  if (width != k.count) fill(to, 0, taps * plane);
  with_type(w.dtype, [&]<class T>(T) {
    const T* from = static_cast<const T*>(w.data) + k.first * w.k_stride + c.first * w.c_stride;
    const auto rows_from = [&](int64_t offset) {
      return [first = from + offset, step = w.k_stride](int64_t i) { return first + i * step; };
    };
    const auto rows_to = [](float* first, int64_t step) { return [=](int64_t j) { return first + j * step; }; };
    if (w.k_stride == 1) {
      for (int64_t j = 0; j < c.count; j++) {
        for (int64_t t = 0; t < taps; t++) {
          convert(from + j * w.c_stride + t * w.tap_stride, to + t * plane + j * width, k.count);
        }
      }
    } else if (w.c_stride == 1 && (taps == 1 || w.tap_stride != 1)) {
      for (int64_t t = 0; t < taps; t++) {
        transpose(k.count, c.count, rows_from(t * w.tap_stride), rows_to(to + t * plane, width));
      }
    } else if (w.c_stride == taps) {
      const auto n = static_cast<std::uint32_t>(taps);
      transpose(k.count, c.count * taps, rows_from(0),
                [=](std::uint32_t j) { return to + j % n * plane + j / n * width; });
    } else {
      for (int64_t j = 0; j < c.count; j++) {
        transpose(k.count, taps, rows_from(j * w.c_stride), rows_to(to + j * width, plane));
      }
    }
  });
}

// Lists what pack_panel will read.
inline void look_ahead(const Weights& w, int64_t taps, Range k, Range c, Lookahead& ahead) {
  const int64_t element = bytes_of(w.dtype);
  const bool k_outer = w.k_stride > w.c_stride;
  const int64_t first = k.first * w.k_stride + c.first * w.c_stride, runs = w.tap_stride == 1 ? 1 : taps;
  for (int64_t i = 0; i < (k_outer ? k : c).count; i++) {
    for (int64_t t = 0; t < runs; t++) {
      const int64_t at = first + i * (k_outer ? w.k_stride : w.c_stride) + t * w.tap_stride;
      ahead.add(static_cast<const char*>(w.data) + at * element, (k_outer ? c : k).count * taps / runs * element);
    }
  }
}

// The reverse of pack_panel, for a weight gradient whose [tap][c] rows are `pitch` apart.
inline void unpack_panel(const float* from, int64_t pitch, int64_t taps, Range k, Range c, const Weights& w) {
  with_type(w.dtype, [&]<class T>(T) {
    T* to = static_cast<T*>(w.data) + k.first * w.k_stride + c.first * w.c_stride;
    const auto rows_to = [&](int64_t offset) {
      return [first = to + offset, step = w.k_stride](int64_t j) { return first + j * step; };
    };
    if (taps > 1 && w.tap_stride == 1) {
      std::vector<const float*> rows;
      rows.reserve(c.count * taps);
      for (int64_t j = 0; j < c.count; j++) {
        for (int64_t t = 0; t < taps; t++) rows.push_back(from + (t * c.count + j) * pitch);
      }
      return transpose(c.count * taps, k.count, [&](int64_t i) { return rows[i]; }, rows_to(0));
    }
    for (int64_t t = 0; t < taps; t++) {
      transpose(
          c.count, k.count, [=](int64_t i) { return from + (t * c.count + i) * pitch; }, rows_to(t * w.tap_stride));
    }
  });
}

}  // namespace mkldnn_ext::kernels::TIER
