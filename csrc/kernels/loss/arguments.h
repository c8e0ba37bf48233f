// The arguments of the kernels of losses.
#pragma once

#include "kernels/pointwise/program.h"

namespace mkldnn_ext::kernels {

// A loss with one class for each pixel, where the channels of x are the classes.
struct ClassLoss {
  Input x;
  bool takes_logits;       // or else log-probabilities
  const int64_t* classes;  // [sample][pixel]
  int64_t ignored_class;
  const float* class_weights;  // with kChannelSlack; null if all are 1
  float smoothing;
};

struct ClassLossSums {
  double loss = 0;
  double weight = 0;  // of the classes of all pixels that are not ignored, which is the divisor of a mean
  bool has_invalid_class = false;
};

// The gradient of a pixel's loss is `factor`, times that pixel's entry in `per_pixel` if there is one.
struct ClassLossGradient {
  float factor;
  const float* per_pixel;
};

// A loss of the error e = x - target, where x is channels-last and the target is contiguous:
//   quadratic_factor * e^2                      while |e| < threshold
//   linear_factor * (|e| - threshold / 2)       beyond that
// The squared error, the Huber loss and the smooth L1 loss are of this form.
struct RegressionLoss {
  Input x;
  const float* target;  // [sample][channel][pixel]
  float threshold, quadratic_factor, linear_factor;
};

}  // namespace mkldnn_ext::kernels
