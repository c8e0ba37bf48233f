// All kernels and their table, compiled once for each instruction set.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/conv/depthwise/depthwise.h"
#include "kernels/conv/direct/gather.h"
#include "kernels/conv/direct/joint.h"
#include "kernels/conv/direct/scatter.h"
#include "kernels/conv/direct/weight_gradient.h"
#include "kernels/conv/planar/gather.h"
#include "kernels/conv/planar/weight_gradient.h"
#include "kernels/conv/sparse/pointwise.h"
#include "kernels/conv/winograd/gather.h"
#include "kernels/conv/winograd/weight_gradient.h"
#include "kernels/io/evaluate.h"
#include "kernels/norm/layer_norm.h"
#include "kernels/norm/norm.h"
#include "kernels/norm/softmax.h"
#include "kernels/pointwise/bernoulli.h"
#include "kernels/pooling/max_pool.h"
#include "kernels/pooling/resample.h"

#define TIER_QUOTE(name) #name
#define TIER_NAME(name) TIER_QUOTE(name)

namespace mkldnn_ext::kernels::TIER {

inline Verdict convolve(const Convolution& conv, Pass pass, const Plan& plan) {
  const bool backward = pass == Pass::input_gradient, gathers = pass != Pass::weight_gradient;
  switch (plan.method) {
    case Method::direct:
    case Method::clipped:
      gathers ? DirectGather(conv, backward, plan).run() : DirectWeightGradient(conv, plan).run();
      break;
    case Method::scatter:
      Scatter(conv, plan).run();
      break;
    case Method::joint:
      JointGradients(conv, plan).run();
      break;
    case Method::sparse:
      gathers ? sparse_forward(conv, plan) : sparse_weight_gradient(conv, plan);
      break;
    case Method::planar:
      gathers ? PlanarGather(conv, backward, plan).run() : PlanarWeightGradient(conv, plan).run();
      break;
    case Method::depthwise:
      Depthwise(conv, pass, plan).run();
      break;
    case Method::winograd:
      return gathers ? winograd_gather(conv, backward, plan) : WinogradWeightGradient(conv, plan).run();
    case Method::onednn:
      break;  // which works on tensors
  }
  // These kernels also multiply x by zeros that fill up y's vectors and boxes, and a NaN in x would spread through
  // them.
  const bool fills_y =
      plan.method == Method::planar || plan.method == Method::depthwise || plan.product == Product::bf16;
  const Weights& gradient = gathers ? conv.weight_gradient : conv.weights;
  return fills_y && gradient.data && !conv.window.is_pointwise() && !is_finite(gradient, conv.y.channels, plan.threads)
             ? Verdict::not_finite
             : Verdict::clean;
}

inline Machine features() {
  return {kLanes, TIER_REGISTERS, &kPrices, is_fast(Product::bf16), is_fast(Product::int16), kHasStandIns};
}

const Table kTable{
    .name = TIER_NAME(TIER),
    .features = features,
    .convolve = convolve,
    .attend = attend,
    .evaluate = evaluate,
    .sample = sample_pixels,
    .moments = moments,
    .draw_bits = draw_bits,
    .transpose_bits = transpose_bits,
    .layer_norm = layer_norm,
    .layer_norm_backward = layer_norm_backward,
    .max_pool = max_pool,
    .max_pool_backward = max_pool_backward,
    .pad = pad,
    .resample = resample,
    .transpose = transpose_batch,
    .softmax_backward = softmax_backward,
};

}  // namespace mkldnn_ext::kernels::TIER
