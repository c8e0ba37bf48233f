// Depthwise microkernels. A window slides along a row, so each input is loaded once for all the taps that meet it.
#pragma once

#include "kernels/io/epilogue.h"

namespace mkldnn_ext::kernels::TIER {

constexpr int kMostSlideTaps = kPanelVectors == 4 ? 7 : 5;  // that fit the registers beside eight sums

// Taps of one row of the kernel whose inputs are as far apart as those of neighbouring results.
struct Slide {
  int64_t input, weights, weight_step;
  int taps;
  std::array<int64_t, 2> reach;  // along depth and height
};

// Calls body(first, pixels) over a row, with `pixels` a compile-time constant.
template <class F>
ALWAYS_INLINE void for_pixel_groups(int64_t count, F body) {
  int64_t i = 0;
  for (; i + 8 <= count && (count - i) % 7; i += 8) body(i, std::integral_constant<int, 8>{});
  for (; i + 7 <= count; i += 7) body(i, std::integral_constant<int, 7>{});
  for (; i + 3 <= count; i += 3) body(i, std::integral_constant<int, 3>{});
  for (; i < count; i++) body(i, std::integral_constant<int, 1>{});
}

// Calls body(pixel, tap, input) for each pair of them.
template <int Pixels, int Taps, class F>
ALWAYS_INLINE void slide(const float* input, int64_t step, F body) {
  UNROLL for (int i = 0; i < Pixels + Taps - 1; i++, input += step) {
    asm("" : "+r"(input));  // or the compiler keeps an address for each vector
    const Vec value = load(input);
    UNROLL for (int t = 0; t < Taps; t++) {
      if (i - t >= 0 && i - t < Pixels) body(i - t, t, value);
    }
  }
}

// Values for each channel, in panels that are `panel` apart.
template <class T>
struct InPanels {
  T* first;
  int64_t panel;

  ALWAYS_INLINE T* of(uint64_t channel) const { return first + channel / kPanel * panel + channel % kPanel; }
};

// Where a row's results go, and the optional bias with which they start.
struct SlideResults {
  InPanels<float> values;
  int64_t step = kPanel;
  const float* bias = nullptr;
};

// to.values.of(j)[i * to.step] = to.bias[j] + sum over slides s and their taps t of
//                                input[s.input + (i + t) * step + j] * weights.of(j)[s.weights + t * s.weight_step]
[[gnu::noinline]] inline void slide_row(const float* input, int64_t step, int64_t count, InPanels<const float> weights,
                                        std::span<const Slide> slides, int64_t lanes, const SlideResults& target,
                                        Lookahead& ahead, int lines) {
  const SlideResults to = target;  // a local copy, which the stores below cannot alias
  for_pixel_groups(count, [&](int64_t first, auto pixels) INLINE_LAMBDA {
    for (int64_t j = 0; j < lanes; j += kLanes) {
      ahead.fetch(lines);
      const Vec start = to.bias ? load(to.bias + j) : Vec{};
      Vec sum[pixels()];
      UNROLL for (int i = 0; i < pixels.value; i++) sum[i] = start;
      for (const Slide& s : slides) {
        with_constant<kMostSlideTaps>(s.taps, [&](auto taps) INLINE_LAMBDA {
          Vec w[taps()];
          UNROLL for (int t = 0; t < taps.value; t++) w[t] = load(weights.of(j) + s.weights + t * s.weight_step);
          slide<pixels(), taps()>(input + s.input + first * step + j, step,
                                  [&](int i, int t, Vec value) INLINE_LAMBDA { sum[i] += value * w[t]; });
        });
      }
      UNROLL for (int i = 0; i < pixels.value; i++) store(to.values.of(j) + (first + i) * to.step, sum[i]);
    }
  });
}

// sums.of(j)[s.weights + t * s.weight_step] += sum over i of input[s.input + (i + t) * step + j] * x[i * x_step + j]
[[gnu::noinline]] inline void correlate_row(const float* input, int64_t step, int64_t count, const float* x,
                                            int64_t x_step, std::span<const Slide> slides, int64_t lanes,
                                            InPanels<float> sums, Lookahead& ahead, int lines) {
  for (const Slide& s : slides) {
    with_constant<kMostSlideTaps>(s.taps, [&](auto taps) INLINE_LAMBDA {
      constexpr int kSets = taps() <= 3 ? 2 : 1;  // more chains of sums, to hide the FMA's latency
      for (int64_t j = 0; j < lanes; j += kLanes) {
        Vec sum[kSets][taps()] = {};
        for_pixel_groups(count, [&](int64_t first, auto pixels) INLINE_LAMBDA {
          ahead.fetch(lines);
          Vec x_values[pixels()];
          const float* next = x + first * x_step + j;
          slide<pixels(), taps()>(input + s.input + first * step + j, step, [&](int i, int t, Vec value) INLINE_LAMBDA {
            if (t == 0) x_values[i] = load(std::exchange(next, next + x_step));
            sum[i % kSets][t] += value * x_values[i];
          });
        });
        UNROLL for (int t = 0; t < taps.value; t++)
            add_to(sums.of(j) + s.weights + t * s.weight_step, kSets == 1 ? sum[0][t] : sum[0][t] + sum[kSets - 1][t]);
      }
    });
  }
}

}  // namespace mkldnn_ext::kernels::TIER
