// Softmax, its gradient and maxima over the channels of each pixel. pixel_blocks.h has their loops and layouts.
#pragma once

#include "kernels/norm/pixel_blocks.h"

namespace mkldnn_ext::kernels::TIER {

// Returns the denominator of each pixel's softmax, and calls keep(position, numerator) for each vector.
template <class Block, class F>
ALWAYS_INLINE Vec sum_of_exponentials(const Block& block, BlockOperand x, Vec maximum, F keep) {
  return sum_over_channels(block, [=](auto at) INLINE_LAMBDA {
    const Vec exponential = exp(at.read(x) - at.of_pixel(maximum));
    keep(at, exponential);
    return exponential;
  });
}

// Writes the numerators of the softmax to `result`, and returns the inverse of each pixel's denominator.
template <class Block>
ALWAYS_INLINE Vec write_softmax_numerators(const Block& block, BlockOperand x, BlockOperand result) {
  const auto keep = [=](auto at, Vec exponential) INLINE_LAMBDA { at.write(result, exponential); };
  return 1.f / sum_of_exponentials(block, x, max_over_channels(block, x), keep);
}

// Turns logits into log-probabilities. The two subtractions stay apart, since a large maximum would swallow the second.
struct LogSoftmax {
  Vec maximum, log_denominator;

  template <class Block>
  ALWAYS_INLINE static LogSoftmax of(const Block& block, BlockOperand x) {
    const Vec maximum = max_over_channels(block, x);
    return {maximum, log(sum_of_exponentials(block, x, maximum, [](auto, Vec) INLINE_LAMBDA {}))};
  }

  ALWAYS_INLINE Vec operator()(auto at, BlockOperand x) const {
    return at.read(x) - at.of_pixel(maximum) - at.of_pixel(log_denominator);
  }
};

inline void channel_softmax(const Input& input, bool logarithm, const Image& y) {
  for_pixel_blocks<1>({&input}, y, [=](auto block, BlockArguments<1> arguments) INLINE_LAMBDA {
    const BlockOperand x = arguments.inputs[0];
    const BlockOperand result = arguments.result;
    if (logarithm) {
      const LogSoftmax log_softmax = LogSoftmax::of(block, x);
      block.for_each([=](auto at) INLINE_LAMBDA { at.write(result, log_softmax(at, x)); });
    } else {
      const Vec inverse = write_softmax_numerators(block, x, result);
      block.for_each([=](auto at) INLINE_LAMBDA { at.write(result, at.read(result) * at.of_pixel(inverse)); });
    }
  });
}

inline void channel_softmax_backward(const Input& grad_y, const Input& saved_y, bool logarithm, const Image& grad_x) {
  for_pixel_blocks<2>({&grad_y, &saved_y}, grad_x, [=](auto block, BlockArguments<2> arguments) INLINE_LAMBDA {
    const BlockOperand grad = arguments.inputs[0];
    const BlockOperand y = arguments.inputs[1];
    const BlockOperand result = arguments.result;
    if (logarithm) {
      const Vec sum = sum_over_channels(block, [=](auto at) INLINE_LAMBDA { return at.read(grad); });
      block.for_each([=](auto at)
                         INLINE_LAMBDA { at.write(result, at.read(grad) - exp(at.read(y)) * at.of_pixel(sum)); });
    } else {
      const Vec dot = sum_over_channels(block, [=](auto at) INLINE_LAMBDA { return at.read(grad) * at.read(y); });
      block.for_each([=](auto at) INLINE_LAMBDA { at.write(result, at.read(y) * (at.read(grad) - at.of_pixel(dot))); });
    }
  });
}

// As in torch, the first NaN wins, or else the first of equal values. So the channels have to be visited in order.
inline void channel_maxima(const Input& input, float* maxima, float* winners) {
  for_pixel_blocks_in<PixelsInLanes, 1>({&input}, {},
                                        [=](PixelsInLanes block, BlockArguments<1> arguments) INLINE_LAMBDA {
                                          Vec best = splat(-kInfinity);
                                          Vec winner{};
                                          block.for_each([&](PixelsInLanes::Position at) INLINE_LAMBDA {
                                            const Vec value = at.read(arguments.inputs[0]);
                                            // Once `best` is NaN, the comparison is of -inf with +inf, and so nothing
                                            // replaces it.
                                            const Vec challenger = best == best ? value : splat(-kInfinity);
                                            const Vec holder = best == best ? best : splat(kInfinity);
                                            winner = challenger <= holder ? winner : splat(at.channel);
                                            best = challenger <= holder ? best : value;
                                          });
                                          store(maxima + arguments.first_pixel, best, block.pixels);
                                          store(winners + arguments.first_pixel, winner, block.pixels);
                                        });
}

}  // namespace mkldnn_ext::kernels::TIER
