// Moves runs of pixels between an image and f32 scratch. Storage types, norms and activations end here, so that the
// kernels above see plain floats.
#pragma once

#include "kernels/activation.h"

namespace mkldnn_ext::kernels::TIER {

struct Range {
  int64_t first, count;
  int64_t end() const { return first + count; }
};

// Part `index` of [0, total) cut into `parts` nearly equal pieces.
inline Range share(int64_t total, int64_t parts, int64_t index) {
  const int64_t first = total * index / parts;
  return {first, total * (index + 1) / parts - first};
}

// Part `index` of [0, total) cut into pieces of `size`.
inline Range piece(int64_t total, int64_t size, int64_t index) {
  return {index * size, std::min(size, total - index * size)};
}

// Calls body(row, rows, channel, lanes) over a rows x channels matrix. Rows come four at a time where they can, so that
// per-channel values are loaded once for the four while memory is still read almost in order.
template <class F>
ALWAYS_INLINE void for_row_groups(int64_t rows, int64_t channels, F body) {
  const auto sweep = [&](int64_t row, auto count) INLINE_LAMBDA {
    for_vectors(channels, [&](int64_t channel, auto lanes) INLINE_LAMBDA { body(row, count, channel, lanes); });
  };
  int64_t row = 0;
  for (; row + 4 <= rows; row += 4) sweep(row, std::integral_constant<int, 4>{});
  for (; row < rows; row++) sweep(row, std::integral_constant<int, 1>{});
}

// A Source's norm coefficients for one vector of channels; the identity if it has none.
struct Normalizer {
  Vec mean{}, scale = splat(1), shift = splat(-0.f);

  ALWAYS_INLINE Normalizer(const Source& x, int64_t sample, int64_t channel) {
    if (!x.mean) return;
    const int64_t at = sample * x.sample_stride + channel;
    mean = load(x.mean + at), scale = load(x.scale + at), shift = load(x.shift + at);
  }

  ALWAYS_INLINE Vec operator()(Vec x) const { return (x - mean) * scale + shift; }
};

// `count` pixels of one sample, `step` apart. `pixel` counts from the start of the sample.
struct Run {
  int64_t sample, pixel, count, step = 1;
};

template <class T>
ALWAYS_INLINE T* address(const Image& image, int64_t sample, int64_t pixel) {
  return static_cast<T*>(image.data) + (sample * volume(image.size) + pixel) * image.pitch;
}

inline int64_t pixel_at(const Image& image, const Extent& at) {
  return (at[0] * image.size[1] + at[1]) * image.size[2] + at[2];
}

constexpr int64_t kStreamedFloats = 1 << 19;  // for each thread

// Whether a result should bypass the caches: it is too large to stay there, and its pixels are whole cache lines.
inline bool streams(const Image& y) {
  const bool aligned = reinterpret_cast<std::uintptr_t>(y.data) % 64 == 0 && y.pitch % 16 == 0 && y.channels % 16 == 0;
  return y.dtype == Dtype::f32 && aligned && y.batch * volume(y.size) * y.channels >= kStreamedFloats * thread_count();
}

// Writes the run's values to rows `pitch` apart. Where the pitch has room, a row's last vector is written whole.
[[gnu::noinline]] inline void load_pixels(const Source& source, Run run, Range channels, float* to, int64_t pitch) {
  const Source x = source;  // a local copy, which the stores below cannot alias
  const int64_t from_pitch = x.pitch * run.step;
  const bool roomy = pitch >= round_up(channels.count, kLanes);
  with_type(x.dtype, [&]<class T>(T) {
    const T* from = address<T>(x, run.sample, run.pixel) + channels.first;
    const auto copy = [&](auto function_at) INLINE_LAMBDA {
      for_row_groups(run.count, channels.count, [=](int64_t row, auto rows, int64_t c, auto lanes) INLINE_LAMBDA {
        const auto function = function_at(channels.first + c);
        UNROLL for (int i = 0; i < rows.value; i++) {
          const Vec value = function(load(from + (row + i) * from_pitch + c, lanes));
          roomy ? store(to + (row + i) * pitch + c, value) : store(to + (row + i) * pitch + c, value, lanes);
        }
      });
    };
    if (!x.mean && x.act.kind == Act::none) {
      if (from_pitch == channels.count && pitch == channels.count) return convert(from, to, run.count * pitch);
      return copy([&](int64_t) INLINE_LAMBDA { return Activator<Act::none>(x.act, 0); });
    }
    with_activator(x.act.kind, [&]<class A>(std::type_identity<A>) {
      copy([&](int64_t c) INLINE_LAMBDA {
        return [norm = Normalizer(x, run.sample, c), act = A(x.act, c)](Vec v) INLINE_LAMBDA { return act(norm(v)); };
      });
    });
  });
}

// `streamed` needs streams(y), and channels that are whole cache lines.
[[gnu::noinline]] inline void store_pixels(const float* from, int64_t pitch, const Image& y, Run run, Range channels,
                                           bool streamed = false) {
  if (streamed) {
    float* to = address<float>(y, run.sample, run.pixel) + channels.first;
    for (int64_t i = 0; i < run.count; i++, from += pitch, to += y.pitch * run.step) {
      for (int64_t c = 0; c < channels.count; c += kLanes) stream(to + c, load(from + c));
    }
    return;
  }
  with_type(y.dtype, [&]<class T>(T) {
    T* to = address<T>(y, run.sample, run.pixel) + channels.first;
    const int64_t to_pitch = y.pitch * run.step;
    if (to_pitch == channels.count && pitch == channels.count) return convert(from, to, run.count * pitch);
    for (int64_t i = 0; i < run.count; i++) convert(from + i * pitch, to + i * to_pitch, channels.count);
  });
}

}  // namespace mkldnn_ext::kernels::TIER
