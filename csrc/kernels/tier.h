// All kernels and their table, compiled once for each instruction set.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/attention/batched_product.h"
#include "kernels/conv/depthwise/depthwise.h"
#include "kernels/conv/direct/gather.h"
#include "kernels/conv/direct/joint.h"
#include "kernels/conv/direct/scatter.h"
#include "kernels/conv/direct/weight_gradient.h"
#include "kernels/conv/planar/gather.h"
#include "kernels/conv/planar/weight_gradient.h"
#include "kernels/conv/sparse/density.h"
#include "kernels/conv/sparse/masked.h"
#include "kernels/conv/sparse/pointwise.h"
#include "kernels/conv/sparse/weight_gradient.h"
#include "kernels/conv/winograd/gather.h"
#include "kernels/conv/winograd/weight_gradient.h"
#include "kernels/io/evaluate.h"
#include "kernels/loss/cross_entropy.h"
#include "kernels/loss/regression.h"
#include "kernels/norm/layer_norm.h"
#include "kernels/norm/norm.h"
#include "kernels/norm/over_channels.h"
#include "kernels/norm/softmax.h"
#include "kernels/pointwise/bernoulli.h"
#include "kernels/pooling/max_pool.h"
#include "kernels/pooling/regions.h"
#include "kernels/pooling/resample.h"
#include "kernels/rearrange/patches.h"
#include "kernels/rearrange/pixel_shuffle.h"
#include "kernels/recurrent/backward.h"
#include "kernels/recurrent/forward.h"
#include "kernels/warp/grid_sample.h"

#define TIER_QUOTE(name) #name
#define TIER_NAME(name) TIER_QUOTE(name)

namespace mkldnn_ext::kernels::TIER {

// Runs a plan on its method's kernel.
struct Kernels {
  const Convolution& conv;
  const Pass pass;
  const bool backward = pass == Pass::input_gradient;

  Verdict operator()(const DirectPlan& plan) const { return DirectGather(conv, backward, plan).run(), Verdict::done; }
  Verdict operator()(const ScatterPlan& plan) const { return Scatter(conv, plan).run(), Verdict::done; }
  Verdict operator()(const JointPlan& plan) const { return JointGradients(conv, plan).run(), Verdict::done; }
  Verdict operator()(const SparsePlan& plan) const { return SparseForward(conv, plan).run(), Verdict::done; }
  Verdict operator()(const PointwiseGradientPlan& plan) const {
    return pointwise_weight_gradient(conv, plan), Verdict::done;
  }
  Verdict operator()(const SparseGradientPlan& plan) const {
    return SparseGradient(conv, plan.lists_y).run(plan) ? Verdict::done : Verdict::not_finite;
  }
  Verdict operator()(const MaskedPlan& plan) const { return MaskedGradient(conv, plan).run(), Verdict::done; }
  Verdict operator()(const PlanarPlan& plan) const { return PlanarGather(conv, backward, plan).run(), Verdict::done; }
  Verdict operator()(const WinogradPlan& plan) const { return winograd_gather(conv, backward, plan); }
  Verdict operator()(const WinogradGradientPlan& plan) const { return WinogradWeightGradient(conv, plan).run(); }
  Verdict operator()(const OnednnPlan&) const { __builtin_trap(); }  // which works on tensors

  Verdict operator()(const DirectGradientPlan& plan) const {
    DirectWeightGradient(conv, plan).run();
    return is_bf16(plan.product) ? after_filling_y(plan) : Verdict::done;
  }
  Verdict operator()(const PlanarGradientPlan& plan) const {
    return PlanarWeightGradient(conv, plan).run(), after_filling_y(plan);
  }
  Verdict operator()(const DepthwisePlan& plan) const {
    return Depthwise(conv, pass, plan).run(), after_filling_y(plan);
  }

  // Some kernels also multiply x by zeros that fill up y's vectors and boxes, and a NaN in x would spread through them.
  Verdict after_filling_y(const CommonPlan& plan) const {
    const Weights& gradient = pass == Pass::weight_gradient ? conv.weights : conv.weight_gradient;
    return gradient.data && !conv.window.is_pointwise() && !is_finite(gradient, conv.y.channels, plan.threads)
               ? Verdict::not_finite
               : Verdict::done;
  }
};

inline Verdict convolve(const Convolution& conv, Pass pass, const Plan& plan) {
  return std::visit(Kernels{conv, pass}, plan.method);
}

inline Machine features() {
  return {kRegisters, is_fast(Product::bf16), is_fast(Product::int16), is_fast(Product::amx), kHasStandIns};
}

const Table kTable{
    .name = TIER_NAME(TIER),
    .features = features,
    .convolve = convolve,
    .attend = attend,
    .multiply_batches = multiply_batches,
    .recur = recur,
    .recur_backward = recur_backward,
    .evaluate = evaluate,
    .density = density_of,
    .moments = moments,
    .draw_bits = draw_bits,
    .transpose_bits = transpose_bits,
    .layer_norm = layer_norm,
    .layer_norm_backward = layer_norm_backward,
    .max_pool = max_pool,
    .max_pool_backward = max_pool_backward,
    .pad = pad,
    .resample = resample,
    .pool_regions = pool_regions,
    .pool_regions_backward = pool_regions_backward,
    .grid_sample = grid_sample,
    .grid_sample_backward = grid_sample_backward,
    .pixel_shuffle = pixel_shuffle,
    .unfold = unfold,
    .fold = fold,
    .channel_softmax = channel_softmax,
    .channel_softmax_backward = channel_softmax_backward,
    .channel_maxima = channel_maxima,
    .cross_entropy = cross_entropy,
    .cross_entropy_backward = cross_entropy_backward,
    .regression_loss = regression_loss,
    .regression_loss_backward = regression_loss_backward,
    .transpose = transpose_batch,
    .softmax_backward = softmax_backward,
};

}  // namespace mkldnn_ext::kernels::TIER
