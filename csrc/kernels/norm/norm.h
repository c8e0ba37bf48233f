// The means and variances that batch, instance and group norm need, of a channels-last image. The image is read as a
// matrix with a row for each pixel, and lanes are channels. A set is a sample, or the whole batch.
//
//   in parallel: sets, parts of the rows, slices of the channels
//     for each block of rows: sum the distances from a pivot, and their squares, in f32; add those to the task's
//     doubles
//   in parallel: sets, pieces of the channels
//     merge the tasks' sums
#pragma once

#include "kernels/io/moments.h"
#include "kernels/io/rows.h"

namespace mkldnn_ext::kernels::TIER {

// Sums move from f32 into doubles after this many rows, which keeps their relative error near sqrt(256) * 2^-24.
constexpr int64_t kRowsSummedInF32 = 256;

// Writes three arrays, `sum_pitch` apart: each channel's pivot, the sum of the distances from it, and the sum of their
// squares.
template <class T>
[[gnu::noinline]] void sum_distances(const T* from, int64_t pitch, int64_t rows, int64_t channels, float* pivots,
                                     int64_t sum_pitch) {
  float* const distance_sums = pivots + sum_pitch;
  float* const square_sums = distance_sums + sum_pitch;
  fill(distance_sums, 0, 2 * sum_pitch);
  const int64_t pivot_rows = std::min<int64_t>(rows, kPivotRows);
  for_vectors(channels, [=](int64_t c, auto lanes) INLINE_LAMBDA {
    const auto load_row = [=](int64_t row) INLINE_LAMBDA { return load(from + row * pitch + c, lanes); };
    store(pivots + c, pivot_of(pivot_rows, load_row));
  });
  for_row_groups(rows, channels, [=](int64_t row, auto count, int64_t c, auto lanes) INLINE_LAMBDA {
    const Vec pivot = load(pivots + c);
    Vec distances{}, squares{};
    UNROLL for (int i = 0; i < count.value; i++) {
      const Vec distance = load(from + (row + i) * pitch + c, lanes) - pivot;
      distances += distance;
      squares += distance * distance;
    }
    add_to(distance_sums + c, distances);
    add_to(square_sums + c, squares);
  });
}

// How many neighbouring pixels to read as one row, so that few channels do not leave most of a vector empty.
inline int64_t pixels_per_row(const Input& x, int64_t pixels) {
  constexpr int64_t kFewestPixels = 256;      // with fewer, merging the wider rows costs more than is saved
  constexpr int64_t kWidestRow = 6 * kLanes;  // a row of six vectors wastes less than a sixth of its lanes
  if (!x.is_plain() || x.pitch != x.channels || x.channels % kLanes == 0 || pixels < kFewestPixels) return 1;
  const auto used_lanes = [&](int64_t n) { return 1.0 * n * x.channels / (round_up(n * x.channels, kLanes) + 1); };
  int64_t best = 1;
  for (int64_t n = 2; n * x.channels <= kWidestRow; n++) {
    if (pixels % n == 0 && used_lanes(n) > used_lanes(best)) best = n;
  }
  return best;
}

inline Moments moments(const Input& input, bool per_sample) {
  const int64_t sets = per_sample || !input.is_plain() ? input.batch : 1;
  const int64_t row_pixels = pixels_per_row(input, input.pixels() / sets);
  const Image matrix{.data = input.data,
                     .dtype = input.dtype,
                     .batch = sets,
                     .size = {1, 1, input.pixels() / sets / row_pixels},
                     .channels = input.channels * row_pixels,
                     .pitch = input.pitch * row_pixels};
  const Rows rows(matrix);
  const int64_t pitch = round_up(rows.width, kLanes);

  // An expression is evaluated into scratch, in blocks of 32 KB that stay in the L1 cache.
  constexpr int64_t kEvaluatedFloats = 8192;
  const int64_t evaluated_rows =
      input.is_plain() ? 0 : std::clamp<int64_t>(kEvaluatedFloats / pitch, 2 * kPivotRows, kRowsSummedInF32);
  const int64_t block_rows = input.is_plain() ? kRowsSummedInF32 : evaluated_rows;

  std::vector<std::optional<MomentSums>> task_sums(rows.tasks());
  rows.run((3 + evaluated_rows) * pitch, [&](const Rows::Task& task, float* block_sums) {
    MomentSums& sums = task_sums[task.index].emplace(task.channels.count);
    for_blocks(task.rows, block_rows, [&](Range block) {
      if (input.is_plain()) {
        with_type(matrix.dtype, [&]<class T>(T) {
          const T* const first = address<T>(matrix, task.set, block.first) + task.channels.first;
          sum_distances(first, matrix.pitch, block.count, task.channels.count, block_sums, pitch);
        });
      } else {
        float* const values = block_sums + 3 * pitch;
        load_pixels(input, {task.set, block.first, block.count}, task.channels, values, pitch);
        sum_distances(values, pitch, block.count, task.channels.count, block_sums, pitch);
      }
      sums.add(block_sums, pitch, block.count);
    });
  });

  Moments result{std::vector<double>(sets * input.channels), std::vector<double>(sets * input.channels)};
  rows.merge(row_pixels, [&](int64_t set, Range channels, const auto& holders) {
    MomentSums totals(channels.count);
    for (const auto& [task, first] : holders) totals.add(*task_sums[task], first);
    totals.write(result, set * input.channels + channels.first);
  });
  return result;
}

}  // namespace mkldnn_ext::kernels::TIER
