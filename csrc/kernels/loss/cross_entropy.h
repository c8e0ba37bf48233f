// Cross entropy and the negative log-likelihood with a class for each pixel, and their gradients. Each pass reads x
// once, and the log-probabilities are never written. norm/pixel_blocks.h has the loops and layouts.
//
// With smoothing s, weights w and C classes, a pixel of class y has the loss -sum over c of t[c] * log p[c], where
//   t[c] = (1 - s) * w[y] * (c == y) + s / C * w[c]
// Its gradient by log p is -t, and by the logits it is p * sum(t) - t.
#pragma once

#include "kernels/norm/over_channels.h"
#include "kernels/pointwise/bernoulli.h"

namespace mkldnn_ext::kernels::TIER {

// The classes of a block of pixels. Lanes past the block's end count as ignored.
struct BlockClasses {
  ALWAYS_INLINE BlockClasses(const ClassLoss& loss, int64_t first_pixel, int pixels) {
    const int64_t* classes = loss.classes + first_pixel;
    int64_t padded[kLanes];
    if (pixels < kLanes) {
      for (int i = 0; i < kLanes; i++) padded[i] = i < pixels ? classes[i] : loss.ignored_class;
      classes = padded;
    }
    // The 64-bit numbers are compared as pairs of words, of which the first is the low one.
    static_assert(std::endian::native == std::endian::little);
    const auto* const words = reinterpret_cast<const std::uint32_t*>(classes);
    const Bits low = every_other_lane<0>(words_at(words), words_at(words + kLanes));
    const Bits high = every_other_lane<1>(words_at(words), words_at(words + kLanes));
    const Bits differs_from_ignored = (low ^ static_cast<std::uint32_t>(loss.ignored_class)) |
                                      (high ^ static_cast<std::uint32_t>(loss.ignored_class >> 32));
    const Bits out_of_range = low < static_cast<std::uint32_t>(loss.x.channels) ? high : Bits{} + 1;
    has_invalid = any_lane(differs_from_ignored != 0 ? out_of_range : Bits{});
    const Ints valid_numbers = out_of_range != 0 ? Ints{} - 1 : Ints(low);
    numbers = differs_from_ignored != 0 ? valid_numbers : Ints{} - 1;
    weights = unless_ignored(splat(1));
    if (!loss.class_weights) return;
    for (int i = 0; i < kLanes; i++) weights[i] = numbers[i] < 0 ? 0 : loss.class_weights[numbers[i]];
  }

  ALWAYS_INLINE Vec unless_ignored(Vec per_pixel) const { return numbers < 0 ? Vec{} : per_pixel; }

  // `values` in the lanes that hold a pixel's own class, and zero in the others.
  ALWAYS_INLINE Vec at_true_class(auto at, Vec values) const {
    return at.channel_numbers() == Ints(at.of_pixel(Vec(numbers))) ? values : Vec{};
  }

  Ints numbers;  // -1 for a pixel that is ignored, or whose class is invalid
  Vec weights;   // 0 for those
  bool has_invalid;
};

ALWAYS_INLINE Vec class_weights_at(auto at, const float* class_weights) {
  return class_weights ? at.of_channel(class_weights) : splat(1);
}

// `losses` is optional, and gets the loss of each pixel.
inline ClassLossSums cross_entropy(const ClassLoss& loss, float* losses) {
  // A task has at most 256 pixels in each lane, which f32 adds accurately.
  struct alignas(64) LaneSums {
    float losses[kLanes] = {}, weights[kLanes] = {};
  };
  std::vector<LaneSums> task_sums(PixelRuns(loss.x).tasks());
  std::atomic<bool> has_invalid_class = false;
  for_pixel_blocks<1>({&loss.x}, {}, [&](auto block, BlockArguments<1> arguments) INLINE_LAMBDA {
    const BlockOperand x = arguments.inputs[0];
    const BlockClasses classes(loss, arguments.first_pixel, block.pixels);
    if (classes.has_invalid) has_invalid_class = true;
    const LogSoftmax log_softmax = loss.takes_logits ? LogSoftmax::of(block, x) : LogSoftmax{};
    const Vec true_score =
        sum_over_channels(block, [&](auto at) INLINE_LAMBDA { return classes.at_true_class(at, at.read(x)); });
    Vec likelihood = (true_score - log_softmax.maximum - log_softmax.log_denominator) * classes.weights;
    if (loss.smoothing > 0) {
      const Vec of_all_classes = sum_over_channels(
          block, [&](auto at) INLINE_LAMBDA { return log_softmax(at, x) * class_weights_at(at, loss.class_weights); });
      likelihood = likelihood * (1 - loss.smoothing) + of_all_classes * (loss.smoothing / block.channels);
    }
    const Vec pixel_losses = classes.unless_ignored(-likelihood);
    if (losses) store(losses + arguments.first_pixel, pixel_losses, block.pixels);
    add_to(task_sums[arguments.task].losses, pixel_losses);
    add_to(task_sums[arguments.task].weights, classes.weights);
  });
  ClassLossSums sums{.has_invalid_class = has_invalid_class};
  for (const LaneSums& task : task_sums) {
    sums.loss += total(load(task.losses))[0];
    sums.weight += total(load(task.weights))[0];
  }
  return sums;
}

// Returns false if a class is invalid.
inline bool cross_entropy_backward(const ClassLoss& loss, const ClassLossGradient& grad, const Image& grad_x) {
  const int64_t channels = loss.x.channels;
  const float total_class_weight =
      loss.class_weights ? std::accumulate(loss.class_weights, loss.class_weights + channels, 0.0) : channels;
  std::atomic<bool> has_invalid_class = false;
  for_pixel_blocks<1>({&loss.x}, grad_x, [&](auto block, BlockArguments<1> arguments) INLINE_LAMBDA {
    const BlockOperand result = arguments.result;
    const BlockClasses classes(loss, arguments.first_pixel, block.pixels);
    if (classes.has_invalid) has_invalid_class = true;
    const Vec given = grad.per_pixel ? load(grad.per_pixel + arguments.first_pixel, block.pixels) : splat(1);
    const Vec grad_loss = classes.unless_ignored(given * grad.factor);
    // The two terms of t, each times the gradient of the pixel's loss.
    const Vec true_term = grad_loss * classes.weights * (1 - loss.smoothing);
    const bool smooths = loss.smoothing > 0;
    const Vec smooth_term = smooths ? grad_loss * (loss.smoothing / channels) : Vec{};
    const auto scaled_target = [=, class_weights = loss.class_weights](auto at) INLINE_LAMBDA {
      const Vec one_hot = classes.at_true_class(at, at.of_pixel(true_term));
      return smooths ? one_hot + at.of_pixel(smooth_term) * class_weights_at(at, class_weights) : one_hot;
    };
    if (!loss.takes_logits) {
      block.for_each([=](auto at) INLINE_LAMBDA { at.write(result, 0.f - scaled_target(at)); });
      return;
    }
    const Vec inverse = write_softmax_numerators(block, arguments.inputs[0], result);
    const Vec factor = inverse * (smooths ? true_term + smooth_term * total_class_weight : true_term);
    block.for_each([=](auto at)
                       INLINE_LAMBDA { at.write(result, at.read(result) * at.of_pixel(factor) - scaled_target(at)); });
  });
  return !has_invalid_class;
}

}  // namespace mkldnn_ext::kernels::TIER
