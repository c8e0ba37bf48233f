// The list of the methods. The likeliest come first, since a search soon gives up on one that is far behind.
#pragma once

#include "kernels/conv/depthwise/kernel.h"
#include "kernels/conv/direct/gather.h"
#include "kernels/conv/direct/weight_gradient.h"
#include "kernels/conv/joint/kernel.h"
#include "kernels/conv/listed/kernel.h"
#include "kernels/conv/masked/kernel.h"
#include "kernels/conv/onednn/plan.h"
#include "kernels/conv/planar/gather.h"
#include "kernels/conv/planar/weight_gradient.h"
#include "kernels/conv/scatter/kernel.h"
#include "kernels/conv/sparse/kernel.h"
#include "kernels/conv/unrolled/forward.h"
#include "kernels/conv/unrolled/gradients.h"
#include "kernels/conv/winograd/gather.h"
#include "kernels/conv/winograd/weight_gradient.h"

namespace mkldnn_ext::kernels::TIER {

// A method may have one kernel for the passes that write an image, and another for the weight gradient.
template <class ImageKernel, class GradientKernel = ImageKernel>
Verdict run(const Convolution& conv, const Plan& plan) {
  return conv.weight_gradient.data ? GradientKernel(conv, plan).run() : ImageKernel(conv, plan).run();
}

constexpr Method kMethods[]{
    {"unrolled", "depthwise", search_unrolled, run<UnrolledForward, UnrolledGradients>},
    {"depthwise", "depthwise", search_depthwise, run<Depthwise>},
    {"Winograd", "Winograd", search_winograd, run<WinogradGather, WinogradWeightGradient>},
    {"direct", "direct", search_direct, run<DirectGather, DirectWeightGradient>},
    {"scatter", "direct", search_scatter, run<Scatter>},
    {"joint", "direct", search_joint, run<JointGradients>},
    {"listed", "sparse", search_listed, run<ListedGradient>},
    {"sparse", "sparse", search_sparse, run<SparseForward, SparseWeightGradient>},
    {"masked", "sparse", search_masked, run<MaskedGradient>},
    {"planar", "direct", search_planar, run<PlanarGather, PlanarWeightGradient>},
    {"oneDNN", "oneDNN", search_onednn, nullptr},
};

}  // namespace mkldnn_ext::kernels::TIER
