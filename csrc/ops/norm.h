// What its neighbours hand to a norm, to save it a pass over memory.
#pragma once

#include "lazy/recipe.h"

namespace mkldnn_ext {

// A fact about a convolution's result: its moments over each sample, or over the batch.
struct KnownMoments : Fact {
  explicit KnownMoments(kernels::Moments given) : moments(std::move(given)) {}
  kernels::Moments moments;
};

// A fact about a gradient: its per-channel sums, with which the backward of the norm with these coefficients begins.
// Whoever writes the gradient gathers them on the way. Without coefficients only kSumOut holds, which serves a bias.
struct GradientSums : Fact {
  GradientSums(std::shared_ptr<const Affine> norm, std::vector<double> sums)
      : affine(std::move(norm)), values(std::move(sums)) {}
  std::shared_ptr<const Affine> affine;
  std::vector<double> values;  // [set][kernels::kSums][channel]
};

// Runs the sweep over `sweep.grad`, and returns its sums. `norm` gives x and its mean, and may be empty.
std::shared_ptr<GradientSums> sweep_with_sums(kernels::GradientSweep sweep, const Operand& norm);

}  // namespace mkldnn_ext
