// The loop for kernels that reduce over the channels of each pixel and then write that pixel, in one pass over memory.
//
//   in parallel: samples, parts of their pixels
//     for each run of pixels that fits the L1 cache
//       read each input as f32 [pixel][channel], evaluating it if it is an expression
//       for each block of kLanes pixels: call the kernel
//       write the run's results
//
// A block has one of two layouts, with the same interface, so that a kernel is written once for both:
//
//   ChannelsInLanes  [pixel][channel], as the image is. Many channels fill the vectors, and nothing has to be moved.
//   PixelsInLanes    [channel][pixel]. The run is transposed before and after, so few channels leave no lane empty.
//
// In both, whatever a kernel computes once for each pixel, such as a maximum, is one vector whose lanes are the pixels.
#pragma once

#include "kernels/io/pixels.h"
#include "kernels/rearrange/planes.h"

namespace mkldnn_ext::kernels::TIER {

// One operand's part of a block. `pitch` is the stride of the layout's outer dimension.
struct BlockOperand {
  float* first;
  int64_t pitch;
};

struct PixelsInLanes {
  // One vector of the block: one channel of all its pixels.
  struct Position {
    int64_t channel;

    ALWAYS_INLINE Vec read(BlockOperand from) const { return load(from.first + channel * from.pitch); }
    ALWAYS_INLINE void write(BlockOperand to, Vec values) const { store(to.first + channel * to.pitch, values); }
    ALWAYS_INLINE Vec of_pixel(Vec per_pixel) const { return per_pixel; }
    ALWAYS_INLINE Vec of_channel(const float* per_channel) const { return splat(per_channel[channel]); }
    ALWAYS_INLINE Ints channel_numbers() const { return Ints{} + static_cast<int>(channel); }
  };

  // Calls body(position) for each vector.
  template <class F>
  ALWAYS_INLINE void for_each(F body) const {
    for (int64_t c = 0; c < channels; c++) body(Position{c});
  }

  // Combines term(position) over the channels of each pixel.
  template <class Combine, class F>
  ALWAYS_INLINE Vec reduce(float identity, Combine combine, F term) const {
    Vec result = splat(identity);
    for (int64_t c = 0; c < channels; c++) result = combine(result, term(Position{c}));
    return result;
  }

  int64_t channels;
  int pixels;
};

struct ChannelsInLanes {
  // One vector of the block: some channels of one pixel. `Lanes` is Whole or int.
  template <class Lanes>
  struct Position {
    int pixel;
    int64_t channel;
    Lanes lanes;

    ALWAYS_INLINE Vec read(BlockOperand from) const { return load(from.first + pixel * from.pitch + channel, lanes); }
    ALWAYS_INLINE void write(BlockOperand to, Vec values) const {
      store(to.first + pixel * to.pitch + channel, values, lanes);
    }
    ALWAYS_INLINE Vec of_pixel(Vec per_pixel) const { return permute(per_pixel, Bits{} + pixel); }
    ALWAYS_INLINE Vec of_channel(const float* per_channel) const { return load(per_channel + channel); }
    ALWAYS_INLINE Ints channel_numbers() const { return Ints(lane_numbers()) + static_cast<int>(channel); }
  };

  template <class F>
  ALWAYS_INLINE void for_each(F body) const {
    for (int pixel = 0; pixel < pixels; pixel++) {
      for_vectors(channels,
                  [&](int64_t c, auto lanes) INLINE_LAMBDA { body(Position<decltype(lanes)>{pixel, c, lanes}); });
    }
  }

  // Each pixel is reduced to one vector. Transposing those vectors then finishes all pixels at once.
  template <class Combine, class F>
  ALWAYS_INLINE Vec reduce(float identity, Combine combine, F term) const {
    Vec partial[kLanes];
    for (int pixel = 0; pixel < kLanes; pixel++) {
      Vec result = splat(identity);
      for_vectors(pixel < pixels ? channels : 0, [&](int64_t c, auto lanes) INLINE_LAMBDA {
        const Vec combined = combine(result, term(Position<decltype(lanes)>{pixel, c, lanes}));
        result = std::is_same_v<decltype(lanes), Whole> ? combined
                 : Ints(lane_numbers()) < int{lanes}    ? combined
                                                        : result;
      });
      partial[pixel] = result;
    }
    transpose_block(partial);
    UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
      UNROLL for (int i = 0; i < half; i++) partial[i] = combine(partial[i], partial[i + half]);
    }
    return partial[0];
  }

  int64_t channels;
  int pixels;
};

template <class Block, class F>
ALWAYS_INLINE Vec sum_over_channels(const Block& block, F term) {
  return block.reduce(0, [](Vec a, Vec b) INLINE_LAMBDA { return a + b; }, term);
}

// A NaN may be lost. Callers subtract the maximum from each value, which brings it back.
template <class Block>
ALWAYS_INLINE Vec max_over_channels(const Block& block, BlockOperand x) {
  return block.reduce(
      -kInfinity, [](Vec a, Vec b) INLINE_LAMBDA { return max(a, b); },
      [=](auto at) INLINE_LAMBDA { return at.read(x); });
}

// Returns a run of pixels as f32 [pixel][channel]: the image's own memory if it is such, and otherwise `scratch`.
inline BlockOperand read_run(const Input& x, Run run, float* scratch) {
  if (x.is_plain() && x.dtype == Dtype::f32) return {address<float>(x, run.sample, run.pixel), x.pitch};
  load_pixels(x, run, {0, x.channels}, scratch, x.channels);
  return {scratch, x.channels};
}

// Cuts an image into tasks, and a task into runs of pixels. The cuts do not depend on the threads, so neither does a
// sum that is kept for each task.
class PixelRuns {
 public:
  explicit PixelRuns(const Image& x, int64_t shortest_run = kLanes)
      : run_pixels(std::max(kRunFloats / x.channels & -kLanes, shortest_run)),
        run_floats(run_pixels * x.channels),
        x_(x),
        task_pixels_(even_size(volume(x.size), std::max(kTaskFloats / x.channels, run_pixels), kLanes)),
        tasks_per_sample_(ceil_div(volume(x.size), task_pixels_)) {}

  int64_t tasks() const { return x_.batch * tasks_per_sample_; }

  // Calls body(task, run, scratch) for each run. The scratch has room for so many runs.
  template <class F>
  void for_each(int64_t scratch_runs, F body) const {
    const int64_t threads = threads_for(1.0 * x_.pixels() * x_.channels);
    parallel_tasks(threads, tasks(), scratch_runs * run_floats, [&](int64_t task, float* scratch) {
      for_blocks(piece(volume(x_.size), task_pixels_, task % tasks_per_sample_), run_pixels,
                 [&](Range pixels) { body(task, Run{task / tasks_per_sample_, pixels.first, pixels.count}, scratch); });
    });
  }

  const int64_t run_pixels, run_floats;

 private:
  static constexpr int64_t kRunFloats = 2048;  // 8 KB, so that a run of each operand and its transpose fit the L1 cache
  static constexpr int64_t kTaskFloats = 8192;  // a few microseconds, so that even a small image is shared evenly

  const Image& x_;
  const int64_t task_pixels_, tasks_per_sample_;
};

// What a kernel gets for one block.
template <size_t Inputs>
struct BlockArguments {
  std::array<BlockOperand, Inputs> inputs;
  BlockOperand result;  // may be the memory of the first input
  int64_t first_pixel;  // counted over the batch
  int64_t task;         // of PixelRuns
};

// Calls kernel(block, BlockArguments) for each block. `out` has no data if the kernel writes no result.
template <class Block, size_t Inputs, class F>
void for_pixel_blocks_in(const std::array<const Input*, Inputs>& inputs, const Image& out, F kernel) {
  constexpr bool kTransposes = std::is_same_v<Block, PixelsInLanes>;
  const PixelRuns runs(*inputs[0]);
  const int64_t channels = inputs[0]->channels, sample_pixels = volume(inputs[0]->size);
  const bool streamed = out.data && streams(out);
  const bool writes_in_place = out.data && out.dtype == Dtype::f32 && !streamed;
  runs.for_each(Inputs + kTransposes, [&](int64_t task, Run run, float* scratch) {
    float* const untransposed = kTransposes ? scratch + Inputs * runs.run_floats : scratch;
    std::array<BlockOperand, Inputs> operands;
    for (size_t i = 0; i < Inputs; i++) {
      float* const input_scratch = scratch + i * runs.run_floats;
      operands[i] = read_run(*inputs[i], run, kTransposes ? untransposed : input_scratch);
      if (!kTransposes) continue;
      if (run.count % kLanes) fill(input_scratch, 0, runs.run_floats);
      pixels_to_planes(operands[i].first, operands[i].pitch, run.count, channels, input_scratch, runs.run_pixels);
      operands[i] = {input_scratch, runs.run_pixels};
    }
    const BlockOperand out_rows = writes_in_place ? BlockOperand{address<float>(out, run.sample, run.pixel), out.pitch}
                                                  : BlockOperand{untransposed, channels};
    const BlockOperand result = kTransposes ? operands[0] : out_rows;

    for_blocks({0, run.count}, kLanes, [&](Range pixels) INLINE_LAMBDA {
      const auto block_of = [&](BlockOperand operand) INLINE_LAMBDA {
        return BlockOperand{operand.first + pixels.first * (kTransposes ? 1 : operand.pitch), operand.pitch};
      };
      BlockArguments<Inputs> arguments{
          {}, block_of(result), run.sample * sample_pixels + run.pixel + pixels.first, task};
      UNROLL for (size_t i = 0; i < Inputs; i++) arguments.inputs[i] = block_of(operands[i]);
      kernel(Block{channels, static_cast<int>(pixels.count)}, arguments);
    });

    if (!out.data) return;
    if (kTransposes) planes_to_pixels(result.first, result.pitch, run.count, channels, out_rows.first, out_rows.pitch);
    if (!writes_in_place) store_pixels(out_rows.first, channels, out, run, {0, channels}, streamed);
  });
}

// The same in the faster layout. Up to about a vector and a half of channels, empty lanes cost more than transposes.
template <size_t Inputs, class F>
void for_pixel_blocks(const std::array<const Input*, Inputs>& inputs, const Image& out, F kernel) {
  if (2 * inputs[0]->channels > 3 * kLanes) {
    for_pixel_blocks_in<ChannelsInLanes>(inputs, out, kernel);
  } else {
    for_pixel_blocks_in<PixelsInLanes>(inputs, out, kernel);
  }
}

}  // namespace mkldnn_ext::kernels::TIER
