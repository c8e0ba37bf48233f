// The memory passes of batch, instance and group norm, and of the activations and additions around them.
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

inline Moments moments(const Image& image, bool per_sample) {
  const Source given{image};
  Fold fold({&given}, per_sample);
  const Image x = fold(given);
  const Rows rows(x);
  const int64_t padded = round_up(rows.width, kLanes);
  std::vector<std::optional<MomentSums>> tasks(rows.tasks());
  rows.run(3 * padded, [&](const Rows::Task& task, float* sums) {
    MomentSums& own = tasks[task.index].emplace(task.channels.count);
    for_blocks(task.rows, kSumRows, [&](Range block) {
      with_type(x.dtype, [&]<class T>(T) {
        measure_block(address<T>(x, task.set, block.first) + task.channels.first, x.pitch, block.count,
                      task.channels.count, sums, padded);
      });
      own.add(sums, padded, block.count);
    });
  });
  Moments result{std::vector<double>(x.batch * image.channels), std::vector<double>(x.batch * image.channels)};
  rows.merge(fold.factor, [&](int64_t set, Range own, const auto& holders) {
    MomentSums totals(own.count);
    for (const auto& [task, first] : holders) totals.add(*tasks[task], first);
    totals.write(result, set * image.channels + own.first);
  });
  return result;
}

inline void apply(const Source& main, const Source& second, const Activation& activation, const Image& result) {
  const Source target{result};
  Fold fold({&main, &second, &target}, main.sample_stride || second.sample_stride);
  const Source x = fold(main), residual = fold(second);
  const Activation act = fold(activation);
  const Image out = fold(target);
  const Rows rows(x);
  const int64_t pitch = round_up(rows.width, kLanes), block = round_up(ceil_div(1024, pitch), 4);
  const bool plain = !residual.data && act.kind == Act::none;
  const bool streamed = streams(out) && out.data != x.data && out.data != residual.data && out.data != x.addend;
  if (plain && out.dtype == Dtype::f32 && x.channels % kLanes == 0 && !streamed) {
    return rows.run(0, [&](const Rows::Task& task, float*) {
      load_pixels(x, {task.set, task.rows.first, task.rows.count}, task.channels,
                  address<float>(out, task.set, task.rows.first) + task.channels.first, out.pitch);
    });
  }
  rows.run(2 * block * pitch, [&](const Rows::Task& task, float* values) {
    float* const addends = values + block * pitch;
    const Range channels = task.channels;
    if (!plain && !residual.data) fill(addends, -0.f, block * pitch);
    for_blocks(task.rows, block, [&](Range own) {
      const Run run{task.set, own.first, own.count};
      load_pixels(x, run, channels, values, pitch);
      if (residual.data) load_pixels(residual, run, channels, addends, pitch);
      if (!plain) {
        with_activator(act.kind, [&]<class A>(std::type_identity<A>) {
          for_row_groups(own.count, round_up(channels.count, kLanes),
                         [=](int64_t row, auto count, int64_t c, auto) INLINE_LAMBDA {
                           const A activate(act, channels.first + c);
                           UNROLL for (int i = 0; i < count.value; i++) {
                             const int64_t at = (row + i) * pitch + c;
                             store(values + at, activate(load(values + at) + load(addends + at)));
                           }
                         });
        });
      }
      store_pixels(values, pitch, out, run, channels, streamed);
    });
  });
}

template <class T, class A>
[[gnu::noinline]] void sweep_block(const GradientSweep s, int64_t set, Range block, Range channels, float* sums,
                                   int64_t padded) {
  const auto rows_of = [&](const Image& image) {
    return image.data ? address<T>(image, set, block.first) + channels.first : nullptr;
  };
  const T *grad = rows_of(s.grad), *other = rows_of(s.other_grad), *input = rows_of(s.input), *x = rows_of(s.x);
  T* out = rows_of(s.out);
  for_row_groups(block.count, channels.count, [&](int64_t row, auto count, int64_t c, auto lanes) INLINE_LAMBDA {
    const A act(s.input.act, channels.first + c);
    const Normalizer norm(s.input, set, channels.first + c);
    Vec values[count.value], sum{}, centred{}, slope{};
    UNROLL for (int i = 0; i < count.value; i++) values[i] = load(grad + (row + i) * s.grad.pitch + c, lanes);
    if (other) {
      UNROLL for (int i = 0; i < count.value; i++) values[i] += load(other + (row + i) * s.other_grad.pitch + c, lanes);
    }
    UNROLL for (int i = 0; i < count.value; i++) {
      if constexpr (A::kKind != Act::none) {
        const Vec before = norm(load(input + (row + i) * s.input.pitch + c, lanes));
        if constexpr (A::kKind == Act::leaky) slope += before > 0.f ? Vec{} : before * values[i];
        values[i] = act.backward(values[i], before);
      }
      sum += values[i];
    }
    if (x) {
      const Vec mean = load(s.x.mean + set * s.x.sample_stride + channels.first + c);
      UNROLL for (int i = 0; i < count.value; i++) centred +=
          values[i] * (load(x + (row + i) * s.x.pitch + c, lanes) - mean);
      add_to(sums + kSumOutTimesCentred * padded + c, centred);
    }
    if (out) {
      UNROLL for (int i = 0; i < count.value; i++) store(out + (row + i) * s.out.pitch + c, values[i], lanes);
    }
    add_to(sums + kSumOut * padded + c, sum);
    if constexpr (A::kKind == Act::leaky) add_to(sums + kSumSlopeGradient * padded + c, slope);
  });
}

inline void gradient_sweep(const GradientSweep& given) {
  const Source grad{given.grad}, out{given.out}, other{given.other_grad};
  Fold fold({&grad, &given.input, &out, &given.x, &other}, given.per_sample);
  const GradientSweep s{fold(grad),       fold(given.input), fold(out),  fold(given.x),
                        given.per_sample, given.sums,        fold(other)};
  const Rows rows(s.grad);
  const TaskSums totals(rows, s.sums ? kSums : 0);
  const int64_t padded = round_up(rows.width, kLanes);
  rows.run(kSums * padded, [&](const Rows::Task& task, float* sums) {
    for_blocks(task.rows, kSumRows, [&](Range block) {
      fill(sums, 0, kSums * padded);
      with_type(s.grad.dtype, [&]<class T>(T) {
        with_activator(s.input.act.kind, [&]<class A>(std::type_identity<A>) {
          sweep_block<T, A>(s, task.set, block, task.channels, sums, padded);
        });
      });
      totals.add(task, block.first == task.rows.first, sums, padded);
    });
  });
  if (s.sums) totals.write(fold.factor, grad.channels, s.sums);
}

}  // namespace mkldnn_ext::kernels::TIER
