// The interpreter of a Program. It works on blocks that stay in the L1 cache. A block is laid out [pixel][channel]
// without gaps, so no lane is wasted whatever the number of channels.
//
//   once: read the constants, and the arrays that are the same for all pixels
//   for each block (the caller's loop)
//     for each other array: copy its block to a slot, unless it can be read where it lies
//     for each step: one compiled loop over the block's vectors, from its operands' blocks to its slot
#pragma once

#include "kernels/pointwise/activation.h"
#include "kernels/simd/lookahead.h"

namespace mkldnn_ext::kernels::TIER {

// At 512 floats each, the blocks of a typical program fill half of a 32 KB cache. But a step on fewer than 64 vectors
// spends much of its time on being called, so wide vectors get larger blocks.
constexpr int64_t kBlockFloats = std::max(512, 64 * kLanes);

// The formula of a norm. Every reader uses this function, so that all of them get the same bits.
ALWAYS_INLINE Vec normalized(Vec x, Vec mean, Vec scale, Vec shift) { return multiply_add(x - mean, scale, shift); }

template <Op O>
ALWAYS_INLINE Vec apply_op(Vec a, Vec b, Vec c, Vec d) {
  if constexpr (O == Op::add) return a + b;
  if constexpr (O == Op::subtract) return a - b;
  if constexpr (O == Op::multiply) return a * b;
  if constexpr (O == Op::multiply_add) return multiply_add(a, b, c);
  if constexpr (O == Op::normalize) return normalized(a, b, c, d);
  if constexpr (O == Op::maximum) return a != a ? a : max(a, b);
  if constexpr (O == Op::minimum) return a != a ? a : min(a, b);
  if constexpr (O == Op::abs) return abs(a);
  if constexpr (O == Op::greater) return a > b ? splat(1) : Vec{};
  if constexpr (O == Op::greater_or_equal) return a >= b ? splat(1) : Vec{};
  if constexpr (O == Op::equal) return a == b ? splat(1) : Vec{};
  if constexpr (O == Op::select) return a != 0.f ? b : c;
  if constexpr (O == Op::sigmoid_backward) return a * (1.f - b) * b;
  if constexpr (O == Op::tanh_backward) return a * multiply_add(-b, b, 1.f);
  if constexpr (O == Op::divide) return a / b;
  if constexpr (O == Op::sqrt) return sqrt(a);
  if constexpr (O == Op::exp) return exp(a);
  if constexpr (O == Op::expm1) return expm1(a, exp(a));
  if constexpr (O == Op::log) return log(a);
  if constexpr (O == Op::log1p) return log1p(a);
  if constexpr (O == Op::sin || O == Op::cos) return sine<O == Op::cos>(a);
  if constexpr (O == Op::tanh) return tanh(a);
  if constexpr (O == Op::sigmoid) return sigmoid(a);
  if constexpr (O == Op::erf) return erf(a);
  return a;
}

// Lane i of the result is other than zero if bit number first + i is set.
ALWAYS_INLINE Bits bits_at(const void* data, int64_t first) {
  std::uint32_t word;
  std::memcpy(&word, static_cast<const char*>(data) + (first >> 3), sizeof word);
  const Bits lane_bits = (Bits{} + 1) << lane_numbers();
  return (Bits{} + (word >> (first & 7))) & lane_bits;
}

// Memory for the blocks of a program's values, which is too large for a thread's stack. So a thread may have only one
// Evaluator at a time.
struct alignas(64) Slots {
  using Slot = float[kBlockFloats + 16];  // a block's last vector is written whole
  Slot slots[Program::kMostValues];

  static Slot* of_this_thread() {
    thread_local const std::unique_ptr<Slots> memory(new Slots);
    return memory->slots;
  }
};

// Evaluates a program on pixels of one sample that lie `pixel_step` apart, for at most kBlockFloats of its channels.
class Evaluator {
 public:
  [[gnu::noinline]] Evaluator(const Program& program, int64_t sample, int64_t pixel_step, int64_t pixels,
                              Range channels)
      : rows(rows_in_block(pixels, channels.count)),
        program_(program),
        sample_(sample),
        pixel_step_(pixel_step),
        channels_(channels) {
    int value = 0;
    for (const float constant : program.constants) {
      constants_[value] = splat(constant);
      blocks_[value] = {reinterpret_cast<const float*>(&constants_[value]), 0};
      value++;
    }
    for (size_t i = 0; i < program.arrays.size(); i++) {
      if (program.arrays[i].pixel_stride == 0) blocks_[value] = {read(program.arrays[i], 0, rows, slots_[i]), kLanes};
      value++;
    }
    for (const Program::Step& step : program.steps) {
      blocks_[value] = {slots_[step.slot], kLanes};
      value++;
    }
  }

  // Computes `count` pixels, at most `rows`, from `pixel` on. Between the steps it prefetches `lines` of `ahead`.
  [[gnu::noinline]] void run(int64_t pixel, int64_t count, Lookahead* ahead = nullptr, int64_t lines = 0) {
    Block* const array_blocks = blocks_ + program_.constants.size();
    for (size_t i = 0; i < program_.arrays.size(); i++) {
      const Array& array = program_.arrays[i];
      if (array.pixel_stride) array_blocks[i] = {read(array, pixel, count, slots_[i]), kLanes};
    }
    const int64_t vectors = ceil_div(count * channels_.count, kLanes);
    const int lines_per_step = ahead ? ceil_div(lines, program_.steps.size() + 1) : 0;
    if (ahead) ahead->fetch(lines_per_step);
    for (const Program::Step& step : program_.steps) {
      run_step(step, vectors);
      if (ahead) ahead->fetch(lines_per_step);
    }
  }

  // The block that the last run computed for a value. The value is not a constant.
  const float* operator[](int value) const { return blocks_[value].first; }

  const int64_t rows;  // the pixels in a block

 private:
  struct Block {
    const float* first;
    int64_t stride;  // from one vector to the next; 0 for a constant
  };

  // A block is a whole number of vectors if possible, so that an array can be read where it lies.
  static int64_t rows_in_block(int64_t pixels, int64_t channels) {
    const int64_t most_rows = kBlockFloats / channels;
    const int64_t aligned_rows = kLanes >> std::countr_zero(uint64_t(channels | kLanes));  // kLanes / gcd
    return std::min(pixels, most_rows >= aligned_rows ? most_rows & -aligned_rows : most_rows);
  }

  // Returns an array's block as f32 without gaps: the array's own memory if that is such, and otherwise a copy in
  // `slot`.
  const float* read(const Array& array, int64_t pixel, int64_t count, float* slot) const {
    const int64_t pitch = array.pixel_stride * pixel_step_;
    const int64_t first = array.first + sample_ * array.sample_stride + pixel * array.pixel_stride +
                          channels_.first * array.channel_stride;
    const bool is_contiguous = pitch == channels_.count && (array.channel_stride || pitch == 1);
    const int64_t runs = is_contiguous ? 1 : count;
    const int64_t run_length = is_contiguous ? count * pitch : channels_.count;
    // A run's last vector spills into the next run, which is written after it.
    const auto copy = [&](auto load_at) INLINE_LAMBDA {
      if (!array.channel_stride && pitch == 1 && channels_.count > 1 && channels_.count < kLanes) {
        const auto load_values = [=](int64_t i, auto lanes) INLINE_LAMBDA { return load_at(first + i, lanes); };
        return repeat_for_channels(load_values, count, slot);
      }
      for (int64_t run = 0; run < runs; run++) {
        float* const to = slot + run * run_length;
        const int64_t from = first + run * pitch;
        if (is_contiguous || array.channel_stride) {
          for_vectors(run_length,
                      [&](int64_t i, auto lanes) INLINE_LAMBDA { store(to + i, load_at(from + i, lanes)); });
        } else {
          const Vec value = splat(load_at(from, Single{})[0]);
          for (int64_t i = 0; i < run_length; i += kLanes) store(to + i, value);
        }
      }
    };
    if (array.dtype == Dtype::bit) {
      copy([data = array.data](int64_t at, auto) INLINE_LAMBDA { return bits_at(data, at) != 0 ? splat(1) : Vec{}; });
    } else if (array.dtype == Dtype::boolean) {
      const auto* const data = static_cast<const std::uint8_t*>(array.data);
      copy([=](int64_t at, auto lanes) INLINE_LAMBDA { return load(data + at, lanes); });
    } else if (array.dtype == Dtype::f32 && is_contiguous && run_length % kLanes == 0) {
      return static_cast<const float*>(array.data) + first;
    } else {
      with_type(array.dtype, [&]<class T>(T) INLINE_LAMBDA {
        const T* const data = static_cast<const T*>(array.data);
        copy([=](int64_t at, auto lanes) INLINE_LAMBDA { return load(data + at, lanes); });
      });
    }
    return slot;
  }

  // Repeats each of `count` values for all channels, where those are fewer than a vector. Element i of the result is
  // value i / channels. That quotient is taken in f32, of i + 0.5 so that rounding cannot carry it across an integer.
  template <class F>
  ALWAYS_INLINE void repeat_for_channels(F load_values, int64_t count, float* to) const {
    const int channels = channels_.count;
    const Vec lane_centres = __builtin_convertvector(Ints(lane_numbers()), Vec) + 0.5f;
    const Vec inverse = splat(1.f / channels);
    for_vectors(count, [&](int64_t row, auto lanes) INLINE_LAMBDA {
      const Vec values = load_values(row, lanes);
      for (int i = 0; i < lanes * channels; i += kLanes) {
        const Ints sources = __builtin_convertvector((lane_centres + static_cast<float>(i)) * inverse, Ints);
        store(to + row * channels + i, permute(values, Bits(sources)));
      }
    });
  }

  void run_step(const Program::Step& step, int64_t vectors) {
    float* const to = slots_[step.slot];
    const Block a = blocks_[step.operands[0]];
    const Block b = blocks_[step.operands[1]];
    const Block c = blocks_[step.operands[2]];
    const Block d = blocks_[step.operands[3]];
    const auto loop = [=](auto function) INLINE_LAMBDA {
#pragma GCC unroll 2
      for (int64_t i = 0; i < vectors; i++) {
        store(to + i * kLanes, function(load(a.first + i * a.stride), load(b.first + i * b.stride),
                                        load(c.first + i * c.stride), load(d.first + i * d.stride)));
      }
    };
    if (step.op == Op::activate || step.op == Op::derivative) {
      with_activator(step.act, [&]<class A>(std::type_identity<A>) INLINE_LAMBDA {
        if (step.op == Op::activate) {
          loop([](Vec x, Vec first, Vec second, Vec) INLINE_LAMBDA { return A(first, second)(x); });
        } else {
          loop([](Vec grad, Vec x, Vec first, Vec second) INLINE_LAMBDA { return A(first, second).backward(grad, x); });
        }
      });
    } else {
      with_enumerator<Op::count>(step.op, [&](auto op) INLINE_LAMBDA {
        loop([](Vec w, Vec x, Vec y, Vec z) INLINE_LAMBDA { return apply_op<decltype(op)::value>(w, x, y, z); });
      });
    }
    if (!step.rounds) return;
    for (int64_t i = 0; i < vectors; i++) store(to + i * kLanes, as_stored<Bf16>(load(to + i * kLanes)));
  }

  const Program& program_;
  const int64_t sample_, pixel_step_;
  const Range channels_;
  Block blocks_[Program::kMostValues];
  Vec constants_[Program::kMostValues];
  Slots::Slot* const slots_ = Slots::of_this_thread();
};

}  // namespace mkldnn_ext::kernels::TIER
