// Transposes matrices, a square block of vectors at a time, and adds up the lanes of such a block.
#pragma once

#include "kernels/io/pixels.h"

namespace mkldnn_ext::kernels::TIER {

// Exchanges the off-diagonal Step x Step blocks of two rows that are Step apart.
template <int Step, int... J>
ALWAYS_INLINE void exchange(Vec& a, Vec& b, std::integer_sequence<int, J...>) {
  const Vec first = __builtin_shufflevector(a, b, (J & Step ? J - Step + kLanes : J)...);
  b = __builtin_shufflevector(a, b, (J & Step ? J + kLanes : J + Step)...);
  a = first;
}

template <int Step = kLanes / 2>
ALWAYS_INLINE void transpose_block(Vec* rows) {
  UNROLL for (int i = 0; i < kLanes; i++) {
    if (!(i & Step)) exchange<Step>(rows[i], rows[i + Step], std::make_integer_sequence<int, kLanes>{});
  }
  if constexpr (Step > 1) transpose_block<Step / 2>(rows);
}

// Adds lanes that are Step apart: those of `a` in the first of each two places, and those of `b` in the second. One of
// its two shuffles is a blend, which is cheaper than what `exchange` needs.
template <int Step, int... J>
ALWAYS_INLINE Vec pair_sums(Vec a, Vec b, std::integer_sequence<int, J...>) {
  return __builtin_shufflevector(a, b, (J & Step ? J + kLanes : J)...) +
         __builtin_shufflevector(a, b, (J & Step ? J - Step + kLanes : J + Step)...);
}

// Lane i of the result is the sum of the lanes of rows[i].
template <int Step = kLanes / 2>
ALWAYS_INLINE Vec totals(Vec* rows) {
  UNROLL for (int i = 0; i < Step; i++) rows[i] =
      pair_sums<Step>(rows[i], rows[i + Step], std::make_integer_sequence<int, kLanes>{});
  if constexpr (Step > 1) return totals<Step / 2>(rows);
  return rows[0];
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

constexpr int kFewVectors = std::min(6, kLanes - 1);  // the most that shuffle_few() is used for

// Shuffles between `count` rows and their interleaving, for so few rows that a whole block would be mostly empty.
// Vector j of the result takes lane index[j] of vector source[j].
template <int Count, bool Interleave>
ALWAYS_INLINE void shuffle_few(const Vec (&from)[Count], Vec (&to)[Count]) {
  UNROLL for (int j = 0; j < Count; j++) {
    const Bits place = Interleave ? lane_numbers() + j * kLanes : lane_numbers() * Count + j;
    const Bits source = Interleave ? place % Count : place / kLanes,
               index = Interleave ? place / Count : place % kLanes;
    to[j] = permute(from[0], index);
    UNROLL for (int i = 1; i < Count; i++) to[j] = source == i ? permute(from[i], index) : to[j];
  }
}

// The same for matrices with evenly spaced rows.
template <class T>
[[gnu::noinline]] void transpose_matrix(int64_t rows, int64_t columns, const T* from, int64_t from_pitch, T* to,
                                        int64_t to_pitch) {
  const bool interleaves = rows <= kFewVectors && to_pitch == rows,
             separates = columns <= kFewVectors && from_pitch == columns;
  const int64_t length = interleaves ? columns : rows;
  if ((!interleaves && !separates) || length < kLanes) {
    return transpose(
        rows, columns, [=](int64_t i) { return from + i * from_pitch; }, [=](int64_t j) { return to + j * to_pitch; });
  }
  with_constant<kFewVectors>(interleaves ? rows : columns, [&](auto count) INLINE_LAMBDA {
    Vec in[count()], out[count()];
    for (int64_t at = 0; at < length; at += kLanes) {
      at = std::min(at, length - kLanes);
      if (interleaves) {
        UNROLL for (int i = 0; i < count.value; i++) in[i] = load(from + i * from_pitch + at);
        shuffle_few<count(), true>(in, out);
        UNROLL for (int i = 0; i < count.value; i++) store(to + at * count() + i * kLanes, out[i]);
      } else {
        UNROLL for (int i = 0; i < count.value; i++) in[i] = load(from + at * count() + i * kLanes);
        shuffle_few<count(), false>(in, out);
        UNROLL for (int i = 0; i < count.value; i++) store(to + i * to_pitch + at, out[i]);
      }
    }
  });
}

inline void transpose_batch(const Matrices& source, void* target) {
  const int64_t batch = source.batch, rows = source.rows, columns = source.columns, pitch = source.row_stride;
  // A task's piece fits the first cache. Small matrices go together.
  constexpr int64_t kMostElements = 8192, kFewestElements = 2048, kFewestRows = 64;
  const int64_t height = std::min(rows, std::max(kFewestRows, kMostElements / columns));
  const int64_t width = std::min(columns, kMostElements / height);
  const int64_t down = ceil_div(rows, height), across = ceil_div(columns, width);
  const int64_t together = ceil_div(kFewestElements, rows * columns), tasks = ceil_div(batch, together) * down * across;
  with_type(source.dtype, [&]<class T>(T) {
    parallel_tasks(threads_for(1.0 * batch * rows * columns), tasks, 0, [&](int64_t task, float*) {
      const Range i = piece(rows, height, task / across % down), j = piece(columns, width, task % across);
      const Range matrices = piece(batch, together, task / across / down);
      for (int64_t matrix = matrices.first; matrix < matrices.end(); matrix++) {
        const T* from = static_cast<const T*>(source.data) + matrix * source.matrix_stride + i.first * pitch + j.first;
        T* to = static_cast<T*>(target) + matrix * rows * columns + j.first * rows + i.first;
        transpose_matrix(i.count, j.count, from, pitch, to, rows);
      }
    });
  });
}

}  // namespace mkldnn_ext::kernels::TIER
