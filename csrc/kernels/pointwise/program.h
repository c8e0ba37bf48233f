// An expression as the kernels run it: a list of element-wise steps over a grid of samples, pixels and channels.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "kernels/image.h"

namespace mkldnn_ext::kernels {

enum class Act : std::uint8_t { none, clamp, leaky, silu, hardswish, elu, mish, gelu, gelu_tanh };

constexpr bool has_exponential(Act kind) {
  return kind != Act::none && kind != Act::clamp && kind != Act::leaky && kind != Act::hardswish;
}

// The operands are a, b, c and d. A truth value is 0 or 1.
enum class Op : std::uint8_t {
  copy,
  add,
  subtract,
  multiply,
  multiply_add,  // a * b + c
  normalize,     // (a - b) * c + d
  maximum,       // NaN if either is, as is the minimum
  minimum,
  abs,
  greater,
  greater_or_equal,
  equal,
  select,            // a ? b : c
  sigmoid_backward,  // of the gradient a, given the result b
  tanh_backward,
  activate,    // act(a), with the parameters b and c: see Activation
  derivative,  // a * act'(b), with the parameters c and d
  divide,
  sqrt,
  exp,  // this and all that follow cost about as much as an exponential
  expm1,
  log,
  log1p,
  sin,
  cos,
  tanh,
  sigmoid,
  erf,
  count
};

// Element (sample, pixel, channel) is number first + sample * sample_stride + pixel * pixel_stride + channel *
// channel_stride. The last stride is 0 or 1. Bits may be read up to 4 bytes past their end.
struct Array {
  const void* data;
  Dtype dtype;
  int64_t first, sample_stride, pixel_stride, channel_stride;
};

// Two parameters: clamp's bounds, with NaN for none; the value that elu falls towards; in a step, leaky's slope.
struct Activation {
  Act kind = Act::none;
  float first = 0, second = 0;
  const float* slopes = nullptr;  // leaky's, one for each channel
};

// The expressions that most networks consist of, which are computed in registers. Each line is a step that rounds to
// x's dtype, so the result has the bits that the evaluator gives:
//   v = (x - mean) * scale + shift
//   v = v + offset, if there is one
//   v = act(v)
// A norm's input gradient has no offset or activation. Its first step stays in f32, and addend * addend_scale + v
// follows.
struct FastCase : Image {
  const float *mean = nullptr, *scale = nullptr, *shift = nullptr;  // all null if the values are just x
  const float* offset = nullptr;
  int64_t sample_stride = 0;  // in those and `addend_scale`; 0 if the batch shares them
  Activation act = {};
  const void* addend = nullptr;  // of x's dtype and size
  int64_t addend_pitch = 0;
  const float* addend_scale = nullptr;
};

// Values are numbered: the constants first, then the arrays, then the results of the steps. The last is the result.
struct Program {
  static constexpr int kMostValues = 64;

  struct Step {
    Op op;
    Act act;
    bool rounds;        // to bf16
    std::uint8_t slot;  // the block of scratch that takes the result; the arrays have the first ones
    std::array<std::uint8_t, 4> operands;
  };

  Range channels;  // of the whole grid. The program counts from the first of them
  std::vector<float> constants = {};
  std::vector<Array> arrays = {};
  std::vector<Step> steps = {};
  std::optional<FastCase> fast = std::nullopt;  // the same result; in an Evaluation, only if that is just stored

  // For evaluate(): the values that go to Evaluation::images, and those that go to its sums.
  std::vector<int> stored = {}, summed = {};

  int result() const { return constants.size() + arrays.size() + steps.size() - 1; }
};

// What a kernel reads: plain memory, or in place of `data` the results of programs that lie side by side.
struct Input : Image {
  std::span<const Program> programs = {};

  bool is_plain() const { return programs.empty(); }
};

// One pass over a grid. An image may be the memory of an array with the same strides.
struct Evaluation {
  struct Target {
    Image image;
    bool is_read;  // as an array, so its lines are in the cache anyway
  };

  int64_t samples, pixels, channels;
  std::span<const Program> programs;
  std::span<const Target> images = {};
  // The sums are added to one of these: [sample][summed value][channel], or [sample][pixel] for a single value.
  double* channel_sums = nullptr;
  float* pixel_sums = nullptr;
};

}  // namespace mkldnn_ext::kernels
