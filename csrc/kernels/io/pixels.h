// Moves runs of pixels between an image and f32 scratch. Storage types and expressions end here, so that the
// kernels above see plain floats.
#pragma once

#include "kernels/pointwise/evaluator.h"

namespace mkldnn_ext::kernels::TIER {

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

// Calls body(block) on pieces of a range.
template <class F>
ALWAYS_INLINE void for_blocks(Range all, int64_t size, F body) {
  for (int64_t first = all.first; first < all.end(); first += size) body(overlap(all, {first, size}));
}

// The steps of a FastCase before its activation, for one vector of channels. T is the type of its x.
template <class T>
struct Normalizer {
  Vec mean, scale, shift, offset = {};
  bool has_offset;

  ALWAYS_INLINE Normalizer(const FastCase& x, int64_t sample, int64_t channel) : has_offset(x.offset) {
    const int64_t at = sample * x.sample_stride + channel;
    mean = load(x.mean + at);
    scale = load(x.scale + at);
    shift = load(x.shift + at);
    if (has_offset) offset = load(x.offset + at);
  }

  // The result before it is rounded to T.
  ALWAYS_INLINE Vec in_f32(Vec x) const {
    const Vec value = normalized(x, mean, scale, shift);
    return as_stored<float>(has_offset ? as_stored<T>(value) + offset : value);
  }

  ALWAYS_INLINE Vec operator()(Vec x) const { return as_stored<T>(in_f32(x)); }
};

// A clamp's bounds are numbers of type T, and its derivative is 0 or 1. So it makes no difference whether its operands
// are rounded as well as its result.
template <class A>
constexpr bool kCommutesWithRounding = A::kKind == Act::none || A::kKind == Act::clamp;

// A FastCase's value for x, before its last rounding.
template <class A, class T>
ALWAYS_INLINE Vec activated_in_f32(const A& act, const Normalizer<T>& norm, Vec x) {
  return act(kCommutesWithRounding<A> ? norm.in_f32(x) : norm(x));
}

template <class A, class T>
ALWAYS_INLINE Vec activated(const A& act, const Normalizer<T>& norm, Vec x) {
  return as_stored<T>(activated_in_f32(act, norm, x));
}

// A gradient of that value, which is yet to be rounded to T, times the activation's derivative.
template <class A, class T>
ALWAYS_INLINE Vec differentiated(const A& act, const Normalizer<T>& norm, Vec x, Vec grad) {
  return as_stored<T>(act.backward(kCommutesWithRounding<A> ? grad : as_stored<T>(grad), norm(x)));
}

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

// In elements, from the start of the image.
inline int64_t offset_at(const Image& image, int64_t sample, const Extent& at) {
  return (sample * volume(image.size) + pixel_at(image, at)) * image.pitch;
}

// Calls body(program, its own numbers for the channels, their place among `channels`) for each that gives some of them.
template <class F>
ALWAYS_INLINE void for_programs(std::span<const Program> programs, Range channels, F body) {
  for (const Program& program : programs) {
    const Range part = overlap(channels, program.channels);
    if (part.count > 0)
      body(program, Range{part.first - program.channels.first, part.count}, part.first - channels.first);
  }
}

// A small image is in some core's cache already.
inline bool is_far(const Image& x) { return x.pixels() * x.channels * bytes_of(x.dtype) > 256 << 10; }

// Lists the memory that a program reads for a run, other than what is broadcast.
ALWAYS_INLINE void look_ahead_of(const Program& program, Run run, Range channels, Lookahead& ahead) {
  for (const Array& array : program.arrays) {
    if (!array.pixel_stride || !array.channel_stride || array.dtype == Dtype::bit) continue;
    const int64_t bytes = bytes_of(array.dtype);
    const int64_t first = array.first + run.sample * array.sample_stride + run.pixel * array.pixel_stride;
    ahead.add(static_cast<const char*>(array.data) + (first + channels.first) * bytes, channels.count * bytes,
              run.count, run.step * array.pixel_stride * bytes);
  }
}

// Whether a result should bypass the caches: it is too large to stay there, and its pixels are whole cache lines.
// Memory `is_cold` if no cache is likely to hold it, so that a plain store would read each line first. On a Zen 5 it
// then pays to stream whatever overflows the cores' own caches. Narrower tiers are unmeasured.
inline bool streams(const Image& y, bool is_cold = false) {
  const int64_t element = bytes_of(y.dtype), bytes = y.pixels() * y.channels * element;
  const int64_t cached_floats = is_cold && kLanes == 16 ? cache_floats() * thread_count() : shared_cache_floats();
  const auto whole_lines = [](int64_t offset) { return offset % 64 == 0; };
  return whole_lines(reinterpret_cast<std::intptr_t>(y.data)) && whole_lines(y.pitch * element) &&
         whole_lines(y.channels * element) && bytes >= 4 * cached_floats && kLanes > 4;
}

// As load_pixels, for one fast case. With `roomy` it writes whole vectors.
template <class To>
[[gnu::noinline]] void load_fast(const FastCase& given, Run run, Range channels, To* to, int64_t pitch, bool roomy) {
  const FastCase x = given;  // a local copy, which the stores below cannot alias
  const int64_t from_pitch = x.pitch * run.step;
  with_type(x.dtype, [&]<class T>(T) INLINE_LAMBDA {
    const T* from = address<T>(x, run.sample, run.pixel) + channels.first;
    // function_at(channel, lanes) gives a function of a value and its row.
    const auto copy = [&](auto function_at) INLINE_LAMBDA {
      for_row_groups(run.count, channels.count, [=](int64_t row, auto rows, int64_t c, auto lanes) INLINE_LAMBDA {
        const auto function = function_at(channels.first + c, lanes);
        UNROLL for (int i = 0; i < rows.value; i++) {
          const Vec value = first_lanes(function(load(from + (row + i) * from_pitch + c, lanes), row + i), lanes);
          roomy ? store(to + (row + i) * pitch + c, value) : store(to + (row + i) * pitch + c, value, lanes);
        }
      });
    };
    if (!x.mean) {
      if (from_pitch == channels.count && pitch == channels.count) return convert(from, to, run.count * pitch);
      if (std::is_same_v<To, Bf16> && channels.count % (2 * kLanes) == 0) {
        for (int64_t i = 0; i < run.count; i++) convert(from + i * from_pitch, to + i * pitch, channels.count);
        return;
      }
      return copy([](int64_t, auto) INLINE_LAMBDA { return [](Vec v, int64_t) INLINE_LAMBDA { return v; }; });
    }
    // A store to bf16 rounds by itself.
    const auto rounded = [](Vec v) INLINE_LAMBDA { return std::is_same_v<To, float> ? as_stored<T>(v) : v; };
    if (x.addend) {
      const T* addend = static_cast<const T*>(x.addend) + (run.sample * volume(x.size) + run.pixel) * x.addend_pitch;
      return copy([&](int64_t c, auto lanes) INLINE_LAMBDA {
        const Vec scale = load(x.addend_scale + run.sample * x.sample_stride + c);
        return [=, norm = Normalizer<T>(x, run.sample, c), step = x.addend_pitch * run.step](Vec v, int64_t row)
                   INLINE_LAMBDA {
                     return rounded(multiply_add(load(addend + row * step + c, lanes), scale, norm.in_f32(v)));
                   };
      });
    }
    with_activator(x.act.kind, [&]<class A>(std::type_identity<A>) INLINE_LAMBDA {
      copy([&](int64_t c, auto) INLINE_LAMBDA {
        return [=, norm = Normalizer<T>(x, run.sample, c), act = A(x.act, c)](Vec v, int64_t)
                   INLINE_LAMBDA { return rounded(activated_in_f32(act, norm, v)); };
      });
    });
  });
}

// The same for any program.
template <class To>
[[gnu::noinline]] void load_evaluated(const Program& program, Run run, Range channels, To* to, int64_t pitch) {
  for_blocks(channels, even_size(channels.count, kBlockFloats, 32), [&](Range part) {
    Evaluator evaluator(program, run.sample, run.step, run.count, part);
    for_blocks({0, run.count}, evaluator.rows, [&](Range block) {
      evaluator.run(run.pixel + block.first * run.step, block.count);
      const float* const values = evaluator[program.result()];
      To* const first = to + block.first * pitch + part.first - channels.first;
      if (pitch == part.count) return convert(values, first, block.count * pitch);
      for (int64_t row = 0; row < block.count; row++)
        convert(values + row * part.count, first + row * pitch, part.count);
    });
  });
}

template <class To>
[[gnu::noinline]] void load_programs(std::span<const Program> programs, Run run, Range channels, To* to,
                                     int64_t pitch) {
  if (const int64_t padded = round_up(channels.count, kLanes); padded > channels.count && pitch >= padded) {
    for (int64_t i = 0; i < run.count; i++) store(to + i * pitch + padded - kLanes, Vec{});
  }
  for_programs(programs, channels, [&](const Program& program, Range part, int64_t place) INLINE_LAMBDA {
    program.fast ? load_fast(*program.fast, run, part, to + place, pitch, false)
                 : load_evaluated(program, run, part, to + place, pitch);
  });
}

// Writes the run's values to rows `pitch` apart. Where the pitch has room, a row's last vector is written whole, with
// zeros past the channels.
template <class To>
ALWAYS_INLINE void load_pixels(const Input& x, Run run, Range channels, To* to, int64_t pitch) {
  const int64_t padded = round_up(channels.count, kLanes);
  if (x.is_plain()) return load_fast(FastCase{x}, run, channels, to, pitch, pitch >= padded);
  if (x.programs.size() == 1 && x.programs[0].fast)
    return load_fast(*x.programs[0].fast, run, channels, to, pitch, pitch >= padded);
  load_programs(x.programs, run, channels, to, pitch);
}

// `streamed` needs streams() of the image, and channels that are whole cache lines.
template <class T>
ALWAYS_INLINE void store_row(const float* from, T* to, int64_t count, bool streamed) {
  if (!streamed) return convert(from, to, count);
  if constexpr (std::is_same_v<T, float>) {
    for (int64_t c = 0; c < count; c += kLanes) stream(to + c, load(from + c));
  } else {
    for (int64_t c = 0; c < count; c += 2 * kLanes) stream(to + c, load(from + c), load(from + c + kLanes));
  }
}

[[gnu::noinline]] inline void store_pixels(const float* from, int64_t pitch, const Image& y, Run run, Range channels,
                                           bool streamed = false) {
  with_type(y.dtype, [&]<class T>(T) {
    T* to = address<T>(y, run.sample, run.pixel) + channels.first;
    const int64_t to_pitch = y.pitch * run.step;
    if (to_pitch == channels.count && pitch == channels.count) return store_row(from, to, run.count * pitch, streamed);
    for (int64_t i = 0; i < run.count; i++) store_row(from + i * pitch, to + i * to_pitch, channels.count, streamed);
  });
}

// An image of plain values in `dtype`: the input itself, or a copy of it. A copy in bf16 has an even pitch.
class Plain {
 public:
  Plain(const Input& x, Dtype dtype) : image_(x) {
    const bool pairs = dtype == Dtype::bf16;
    const bool whole_pairs = (x.pitch | x.channels) % 2 == 0 && reinterpret_cast<std::uintptr_t>(x.data) % 4 == 0;
    if (x.is_plain() && x.dtype == dtype && (!pairs || whole_pairs)) return;
    const int64_t pitch = pairs ? round_up(x.channels, 2) : x.channels, pixels = volume(x.size);
    memory_ = Scratch(x.pixels() * pitch * bytes_of(dtype) / 4);
    image_ = {{memory_.data(), dtype, x.batch, x.size, x.channels, pitch}};
    const int64_t length = ceil_div(4096, pitch), runs = ceil_div(pixels, length);
    parallel_tasks(threads_for(0.5 * x.pixels() * pitch), x.batch * runs, 0, [&](int64_t task, float*) {
      const Range part = piece(pixels, length, task % runs);
      with_type(dtype, [&]<class T>(T) {
        T* const to = address<T>(image_, task / runs, part.first);
        if (pitch != x.channels) fill(to, 0, part.count * pitch);
        load_pixels(x, {task / runs, part.first, part.count}, {0, x.channels}, to, pitch);
      });
    });
  }

  const Input& image() const { return image_; }
  const float* words() const { return static_cast<const float*>(image_.data); }
  int64_t word_pitch() const { return image_.pitch * bytes_of(image_.dtype) / 4; }

 private:
  Scratch memory_;
  Input image_;
};

}  // namespace mkldnn_ext::kernels::TIER
