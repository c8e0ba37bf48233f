// All kernels and their table, compiled once for each instruction set.
#pragma once

#include "kernels/direct.h"
#include "kernels/norm.h"
#include "kernels/pooling.h"
#include "kernels/softmax.h"
#include "kernels/winograd_volume.h"

#define TIER_QUOTE(name) #name
#define TIER_NAME(name) TIER_QUOTE(name)

namespace mkldnn_ext::kernels::TIER {

const Table kTable{
    .name = TIER_NAME(TIER),
    .lanes = kLanes,
    .direct = direct,
    .winograd = winograd,
    .moments = moments,
    .apply = apply,
    .gradient_sweep = gradient_sweep,
    .norm_input_gradient = norm_input_gradient,
    .max_pool = max_pool,
    .max_pool_backward = max_pool_backward,
    .pad = pad,
    .transpose = transpose_batch,
    .softmax_backward = softmax_backward,
};

}  // namespace mkldnn_ext::kernels::TIER
