// The memory passes of batch, instance and group norm, and of the activations and additions around them.
#pragma once

#include "kernels/moments.h"

namespace mkldnn_ext::kernels::TIER {

// An image as sets of rows (a set is a sample, or the whole batch), with each set cut into parts for the threads.
struct Rows {
  int64_t sets, per_set, threads, parts;

  Rows(const Image& x, bool per_sample)
      : sets(per_sample ? x.batch : 1),
        per_set(x.batch / sets * volume(x.size)),
        threads(threads_for(0.5 * sets * per_set * x.channels)),
        parts(threads == 1 ? 1 : std::min(ceil_div(4 * threads, sets), ceil_div(per_set, 16))) {}

  // Calls body(task, set, rows, scratch) on blocks of at most `block` rows. Rows count from the start of the set, and
  // a task's blocks come in order.
  template <class F>
  void for_blocks(int64_t block, int64_t scratch_floats, F body) const {
    parallel_tasks(threads, sets * parts, scratch_floats, [&](int64_t task, float* scratch) {
      const Range own = share(per_set, parts, task % parts);
      for (int64_t first = own.first; first < own.end(); first += block) {
        body(task, task / parts, Range{first, std::min(block, own.end() - first)}, scratch);
      }
    });
  }

  // Adds up [task][size] values into [set][size].
  void merge(const std::vector<double>& partial, int64_t size, double* sums) const {
    for (int64_t set = 0; set < sets; set++) add_up(&partial[set * parts * size], parts, size, sums + set * size);
  }
};

constexpr int64_t kSumRows = 256;  // f32 sums move into doubles after this many rows

inline Moments moments(const Image& x, bool per_sample) {
  const Rows rows(x, per_sample);
  const int64_t channels = x.channels, padded = round_up(channels, kLanes), pitch = x.pitch;
  std::vector<MomentSums> tasks(rows.sets * rows.parts, MomentSums(channels));
  with_type(x.dtype, [&]<class T>(T) {
    rows.for_blocks(kSumRows, 3 * padded, [&](int64_t task, int64_t set, Range block, float* pivot) {
      float *const first = pivot + padded, *const second = first + padded;
      const T* from = address<T>(x, set, block.first);
      fill(pivot, 0, 3 * padded);
      const int64_t sampled = std::min<int64_t>(block.count, kPivotRows);
      for_vectors(channels, [=](int64_t c, auto lanes) INLINE_LAMBDA {
        store(pivot + c,
              pivot_of(sampled, [=](int64_t row) INLINE_LAMBDA { return load(from + row * pitch + c, lanes); }));
      });
      for_row_groups(block.count, channels, [=](int64_t row, auto count, int64_t c, auto lanes) INLINE_LAMBDA {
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
      tasks[task].add(pivot, padded, block.count, {0, channels});
    });
  });
  Moments result;
  for (int64_t set = 0; set < rows.sets; set++)
    MomentSums::merge({&tasks[set * rows.parts], static_cast<size_t>(rows.parts)}, result);
  return result;
}

inline void apply(const Source& x, const Source& residual, const Activation& act, const Image& out) {
  const Rows rows(x, x.sample_stride || residual.sample_stride);
  const Range channels{0, x.channels};
  const int64_t pitch = round_up(x.channels, kLanes), block = round_up(ceil_div(1024, pitch), 4);
  const bool plain = !residual.data && act.kind == Act::none;
  const bool streamed = streams(out) && out.data != x.data && out.data != residual.data;
  if (plain && out.dtype == Dtype::f32 && pitch == x.channels && !streamed) {
    return rows.for_blocks(rows.per_set, 0, [&](int64_t, int64_t set, Range own, float*) {
      load_pixels(x, {set, own.first, own.count}, channels, address<float>(out, set, own.first), out.pitch);
    });
  }
  rows.for_blocks(block, 2 * block * pitch, [&](int64_t, int64_t set, Range own, float* values) {
    const Run run{set, own.first, own.count};
    float* const addends = values + block * pitch;
    load_pixels(x, run, channels, values, pitch);
    if (!plain) {
      residual.data ? load_pixels(residual, run, channels, addends, pitch) : fill(addends, -0.f, own.count * pitch);
      with_activator(act.kind, [&]<class A>(std::type_identity<A>) {
        for_row_groups(own.count, pitch, [=](int64_t row, auto count, int64_t c, auto) INLINE_LAMBDA {
          const A activate(act, c);
          UNROLL for (int i = 0; i < count.value; i++) {
            const int64_t at = (row + i) * pitch + c;
            store(values + at, activate(load(values + at) + load(addends + at)));
          }
        });
      });
    }
    store_pixels(values, pitch, out, run, channels, streamed);
  });
}

template <class T, class A>
[[gnu::noinline]] void sweep_block(const GradientSweep s, int64_t set, Range block, float* sums, int64_t padded) {
  const auto rows_of = [&](const Image& image) { return image.data ? address<T>(image, set, block.first) : nullptr; };
  const T *grad = rows_of(s.grad), *gate = rows_of(s.gate), *x = rows_of(s.x);
  T* out = rows_of(s.out);
  for_row_groups(block.count, s.grad.channels, [&](int64_t row, auto count, int64_t c, auto lanes) INLINE_LAMBDA {
    const A act(s.gate.act, c);
    const Normalizer norm(s.gate, set, c);
    Vec values[count.value], sum{}, centred{}, slope{};
    UNROLL for (int i = 0; i < count.value; i++) {
      values[i] = load(grad + (row + i) * s.grad.pitch + c, lanes);
      if constexpr (A::kKind != Act::none) {
        const Vec before = norm(load(gate + (row + i) * s.gate.pitch + c, lanes));
        if constexpr (A::kKind == Act::leaky) slope += before > 0.f ? Vec{} : before * values[i];
        values[i] = act.backward(values[i], before);
      }
      sum += values[i];
    }
    if (x) {
      const Vec mean = load(s.x.mean + set * s.x.sample_stride + c);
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

inline void gradient_sweep(const GradientSweep& s) {
  const Rows rows(s.grad, s.per_sample);
  const int64_t channels = s.grad.channels, padded = round_up(channels, kLanes);
  std::vector<double> partial(s.sums ? rows.sets * rows.parts * kSums * channels : 0);
  rows.for_blocks(kSumRows, kSums * padded, [&](int64_t task, int64_t set, Range block, float* sums) {
    fill(sums, 0, kSums * padded);
    with_type(s.grad.dtype, [&]<class T>(T) {
      with_activator(s.gate.act.kind,
                     [&]<class A>(std::type_identity<A>) { sweep_block<T, A>(s, set, block, sums, padded); });
    });
    for (int64_t i = 0; s.sums && i < kSums; i++) {
      for (int64_t c = 0; c < channels; c++) partial[(task * kSums + i) * channels + c] += sums[i * padded + c];
    }
  });
  if (s.sums) rows.merge(partial, kSums * channels, s.sums);
}

inline void norm_input_gradient(const Image& grad, const float* grad_scale, const Source& x, const Image& out) {
  const Rows rows(x, x.sample_stride != 0);
  rows.for_blocks(rows.per_set, 0, [&](int64_t, int64_t set, Range own, float*) {
    with_type(x.dtype, [&]<class T>(T) {
      const T *g = address<T>(grad, set, own.first), *from = address<T>(x, set, own.first);
      T* to = address<T>(out, set, own.first);
      for_row_groups(own.count, x.channels, [=](int64_t row, auto count, int64_t c, auto lanes) INLINE_LAMBDA {
        const Normalizer norm(x, set, c);
        const Vec scale = load(grad_scale + set * x.sample_stride + c);
        UNROLL for (int i = 0; i < count.value; i++) {
          const Vec through_moments = norm(load(from + (row + i) * x.pitch + c, lanes));
          const Vec value = load(g + (row + i) * grad.pitch + c, lanes) * scale + through_moments;
          store(to + (row + i) * out.pitch + c, value, lanes);
        }
      });
    });
  });
}

}  // namespace mkldnn_ext::kernels::TIER
