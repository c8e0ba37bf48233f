// All kernels and their table, compiled once for each instruction set.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/attention/batched_product.h"
#include "kernels/conv/methods.h"
#include "kernels/gemm/trial.h"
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

const Table kTable{
    .name = TIER_NAME(TIER),
    .registers = kRegisters,
    .support_for = support_for,
    .multiply_trial = multiply_trial,
    .methods = kMethods,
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
