// The moments that batch, instance and group norm need.
#pragma once

#include "kernels/io/moments.h"
#include "kernels/io/rows.h"

namespace mkldnn_ext::kernels::TIER {

constexpr int64_t kSumRows = 256;  // f32 sums move into doubles after this many rows

// Writes the pivots, and the sums of the distances and of their squares, `padded` apart.
template <class T>
[[gnu::noinline]] void measure_block(const T* from, int64_t pitch, int64_t rows, int64_t channels, float* pivot,
                                     int64_t padded) {
  float *const first = pivot + padded, *const second = first + padded;
  fill(first, 0, 2 * padded);
  const int64_t sampled = std::min<int64_t>(rows, kPivotRows);
  for_vectors(channels, [=](int64_t c, auto lanes) INLINE_LAMBDA {
    store(pivot + c, pivot_of(sampled, [=](int64_t row) INLINE_LAMBDA { return load(from + row * pitch + c, lanes); }));
  });
  for_row_groups(rows, channels, [=](int64_t row, auto count, int64_t c, auto lanes) INLINE_LAMBDA {
    const Vec centre = load(pivot + c);
    Vec sum{}, squares{};
    UNROLL for (int i = 0; i < count.value; i++) {
      const Vec distance = load(from + (row + i) * pitch + c, lanes) - centre;
      sum += distance;
      squares += distance * distance;
    }
    add_to(first + c, sum);
    add_to(second + c, squares);
  });
}

// Where the channels leave a vector partly empty, this many pixels make one row.
inline int64_t fold_of(const Input& x, int64_t pixels) {
  if (!x.is_plain() || x.pitch != x.channels || x.channels % kLanes == 0 || pixels < 256) return 1;
  const auto filled = [&](int64_t n) { return 1.0 * n * x.channels / (round_up(n * x.channels, kLanes) + 1); };
  int64_t fold = 1;
  for (int64_t n = 2; n * x.channels <= 6 * kLanes; n++) {
    if (pixels % n == 0 && filled(n) > filled(fold)) fold = n;
  }
  return fold;
}

inline Moments moments(const Input& input, bool per_sample) {
  const int64_t sets = per_sample || !input.is_plain() ? input.batch : 1, fold = fold_of(input, input.pixels() / sets);
  const Image x{input.data,        input.dtype, sets, {1, 1, input.pixels() / sets / fold}, input.channels * fold,
                input.pitch * fold};
  const Rows rows(x);
  const int64_t padded = round_up(rows.width, kLanes);
  const int64_t length = input.is_plain() ? kSumRows : std::clamp<int64_t>(8192 / padded, 2 * kPivotRows, kSumRows);
  std::vector<std::optional<MomentSums>> tasks(rows.tasks());
  rows.run((3 + (input.is_plain() ? 0 : length)) * padded, [&](const Rows::Task& task, float* sums) {
    MomentSums& own = tasks[task.index].emplace(task.channels.count);
    for_blocks(task.rows, length, [&](Range block) {
      if (input.is_plain()) {
        with_type(x.dtype, [&]<class T>(T) {
          measure_block(address<T>(x, task.set, block.first) + task.channels.first, x.pitch, block.count,
                        task.channels.count, sums, padded);
        });
      } else {
        float* const values = sums + 3 * padded;
        load_pixels(input, {task.set, block.first, block.count}, task.channels, values, padded);
        measure_block(values, padded, block.count, task.channels.count, sums, padded);
      }
      own.add(sums, padded, block.count);
    });
  });
  Moments result{std::vector<double>(sets * input.channels), std::vector<double>(sets * input.channels)};
  rows.merge(fold, [&](int64_t set, Range own, const auto& holders) {
    MomentSums totals(own.count);
    for (const auto& [task, first] : holders) totals.add(*tasks[task], first);
    totals.write(result, set * input.channels + own.first);
  });
  return result;
}

}  // namespace mkldnn_ext::kernels::TIER
