// An expression as the kernels run it: a list of element-wise steps over a grid of samples, pixels and channels.
// lazy/lowering.h makes such programs, and evaluator.h interprets them.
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

// What a step computes from its operands a, b, c and d. A truth value is 0 or 1.
enum class Op : std::uint8_t {
  copy,
  add,
  subtract,
  multiply,
  multiply_add,  // a * b + c
  normalize,     // (a - b) * c + d
  maximum,       // this and the minimum are NaN if either operand is
  minimum,
  abs,
  greater,
  greater_or_equal,
  equal,
  select,            // a ? b : c
  sigmoid_backward,  // a is the gradient and b the forward result, here and in the next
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

// Memory that a program reads. The index of an element is
//   first + sample * sample_stride + pixel * pixel_stride + channel * channel_stride
// where channel_stride is 0 or 1. An array of bits may be read up to 4 bytes past its end.
struct Array {
  const void* data;
  Dtype dtype;
  int64_t first, sample_stride, pixel_stride, channel_stride;
};

// An activation has up to two parameters:
//   clamp  the lower and the upper bound, with NaN for one that is absent
//   elu    the value that it approaches for very negative x
//   leaky  the slope. A program's step takes it as the first parameter, and a FastCase takes `slopes`
struct Activation {
  Act kind = Act::none;
  float first = 0, second = 0;
  const float* slopes = nullptr;  // leaky's, one for each channel
};

// The commonest expressions, which kernels compute in registers, without the evaluator. x is the base class's image.
// Each line below is a step that rounds to x's dtype, so the result has the bits that the evaluator gives:
//   v = (x - mean) * scale + shift
//   v = v + offset, if there is one
//   v = act(v)
// The other form is a norm's input gradient, addend * addend_scale + v. There v is the first line alone, and stays in
// f32.
struct FastCase : Image {
  const float *mean = nullptr, *scale = nullptr, *shift = nullptr;  // all null if the values are just x
  const float* offset = nullptr;
  int64_t sample_stride = 0;  // of the four arrays above and `addend_scale`; 0 if the batch shares them
  Activation act = {};
  const void* addend = nullptr;  // of x's dtype and size
  int64_t addend_pitch = 0;
  const float* addend_scale = nullptr;
};

// A program's values are numbered: the constants first, then the arrays, then the results of the steps. The last value
// is the program's result.
struct Program {
  static constexpr int kMostValues = 64;

  struct Step {
    Op op;
    Act act;
    bool rounds;                           // whether the result is rounded to bf16
    std::uint8_t slot;                     // the block of scratch that takes the result; the arrays have the first ones
    std::array<std::uint8_t, 4> operands;  // the numbers of values
  };

  Range channels;  // those of the grid that it computes. Its arrays count from the first of them
  std::vector<float> constants = {};
  std::vector<Array> arrays = {};
  std::vector<Step> steps = {};
  std::optional<FastCase> fast = std::nullopt;  // gives the same result; an Evaluation has it only to store that

  // For evaluate(): the values that go to Evaluation::images, and those that go to its sums.
  std::vector<int> stored = {}, summed = {};

  int result() const { return constants.size() + arrays.size() + steps.size() - 1; }
};

// What a kernel reads: plain memory, or programs in place of `data`. Each program gives some of the channels.
struct Input : Image {
  std::span<const Program> programs = {};

  bool is_plain() const { return programs.empty(); }
};

// One pass over a grid, which stores or sums values of programs. A target may overwrite an array with the same strides.
struct Evaluation {
  struct Target {
    Image image;
    bool is_read;  // it is also an array, so its lines are in the cache anyway
  };

  int64_t samples, pixels, channels;
  std::span<const Program> programs;
  std::span<const Target> images = {};
  // The sums are added to one of these: [sample][summed value][channel], or [sample][pixel] for a single value.
  double* channel_sums = nullptr;
  float* pixel_sums = nullptr;
};

}  // namespace mkldnn_ext::kernels
