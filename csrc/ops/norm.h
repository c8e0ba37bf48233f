// What its neighbours hand to a norm, to save it a pass over memory.
#pragma once

#include "deferred/recipe.h"

namespace mkldnn_ext {

// A fact about a convolution's result: its moments over the batch.
struct KnownMoments : Fact {
  kernels::Moments moments;
};

// A fact about a gradient: the per-channel sums that the backward of the norm with these coefficients begins with. The
// activation gathers them while it writes the gradient, which saves the norm a pass over memory.
struct GradientSums : Fact {
  std::shared_ptr<const Affine> affine;
  std::vector<double> values;      // [set][kernels::kSums][channel]
  bool before_activation = false;  // a convolution has already done the work of the activation's backward pass
};

// Runs the sweep over `sweep.grad`, and returns its sums. `norm` gives x and its mean, and may be empty.
std::shared_ptr<GradientSums> sweep_with_sums(kernels::GradientSweep sweep, const Operand& norm);

}  // namespace mkldnn_ext
