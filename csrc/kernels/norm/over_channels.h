// Softmax, its gradient and maxima over the channels of each pixel, in one pass over memory. A run of pixels is
// transposed in scratch, so that lanes are pixels. Then no sum crosses lanes, and few channels leave none empty.
#pragma once

#include "kernels/io/pixels.h"
#include "kernels/io/transpose.h"

namespace mkldnn_ext::kernels::TIER {

// One vector of pixels.
struct ChannelRows {
  float* first;
  int64_t pitch;

  ALWAYS_INLINE Vec operator[](int64_t channel) const { return load(first + channel * pitch); }
  ALWAYS_INLINE void set(int64_t channel, Vec values) const { store(first + channel * pitch, values); }
};

// Calls body(the planes of each input, the first pixel's number in the batch, lanes). What it leaves in the first
// input's planes goes to `out`, if that has memory.
template <size_t Count, class F>
void for_channel_rows(const std::array<const Input*, Count>& inputs, const Image& out, F body) {
  constexpr int64_t kRunFloats = 2048;  // so that a run and its transposes stay in the L1 cache
  constexpr int64_t kRunsInTask = 8;
  const Image& x = *inputs[0];
  const int64_t pixels = volume(x.size), channels = x.channels;
  const int64_t length = std::max<int64_t>(kRunFloats / channels & -kLanes, kLanes), floats = length * channels;
  const int64_t parts = ceil_div(pixels, kRunsInTask * length);
  const bool streamed = out.data && streams(out);
  const auto run_task = [&](int64_t task, float* rows) {
    for_blocks(piece(pixels, kRunsInTask * length, task % parts), length, [&](Range block) {
      const Run run{task / parts, block.first, block.count};
      const auto planes_of = [&](size_t input) { return rows + (input + 1) * floats; };
      for (size_t i = 0; i < Count; i++) {
        if (run.count % kLanes) fill(planes_of(i), 0, floats);
        load_pixels(*inputs[i], run, {0, channels}, rows, channels);
        transpose_matrix(run.count, channels, rows, channels, planes_of(i), length);
      }
      for_vectors(run.count, [&](int64_t pixel, auto lanes) INLINE_LAMBDA {
        std::array<ChannelRows, Count> planes;
        for (size_t i = 0; i < Count; i++) planes[i] = {planes_of(i) + pixel, length};
        body(planes, run.sample * pixels + run.pixel + pixel, lanes);
      });
      if (!out.data) return;
      transpose_matrix(channels, run.count, planes_of(0), length, rows, channels);
      store_pixels(rows, channels, out, run, {0, channels}, streamed);
    });
  };
  parallel_tasks(threads_for(1.0 * x.pixels() * channels), x.batch * parts, (Count + 1) * floats, run_task);
}

inline void channel_softmax(const Input& x, bool logarithm, const Image& y) {
  for_channel_rows<1>({&x}, y, [=, channels = x.channels](const auto& planes, int64_t, auto) INLINE_LAMBDA {
    const ChannelRows values = planes[0];
    Vec top = values[0], sum{};
    for (int64_t c = 1; c < channels; c++) top = max(top, values[c]);
    for (int64_t c = 0; c < channels; c++) {
      const Vec shifted = values[c] - top, exponential = exp(shifted);
      values.set(c, logarithm ? shifted : exponential);
      sum += exponential;
    }
    const Vec common = logarithm ? log(sum) : 1.f / sum;
    for (int64_t c = 0; c < channels; c++) values.set(c, logarithm ? values[c] - common : values[c] * common);
  });
}

inline void channel_softmax_backward(const Input& grad, const Input& y, bool logarithm, const Image& out) {
  for_channel_rows<2>({&grad, &y}, out, [=, channels = y.channels](const auto& planes, int64_t, auto) INLINE_LAMBDA {
    const ChannelRows grads = planes[0], results = planes[1];
    Vec sum{};
    for (int64_t c = 0; c < channels; c++) sum += logarithm ? grads[c] : grads[c] * results[c];
    for (int64_t c = 0; c < channels; c++)
      grads.set(c, logarithm ? grads[c] - exp(results[c]) * sum : results[c] * (grads[c] - sum));
  });
}

// As in torch, the first NaN wins, or else the first of equal values.
inline void channel_maxima(const Input& x, float* maxima, float* winners) {
  for_channel_rows<1>(
      {&x}, {}, [=, channels = x.channels](const auto& planes, int64_t pixel, auto lanes) INLINE_LAMBDA {
        Vec best = planes[0][0], winner{};
        for (int64_t c = 1; c < channels; c++) {
          const Vec value = planes[0][c];
          const Vec rival = best == best ? value : splat(-kInfinity), bar = best == best ? best : splat(kInfinity);
          winner = rival <= bar ? winner : splat(c);
          best = rival <= bar ? best : value;
        }
        store(maxima + pixel, best, lanes);
        store(winners + pixel, winner, lanes);
      });
}

}  // namespace mkldnn_ext::kernels::TIER
