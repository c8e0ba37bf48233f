// The plans of the sparse method, and their scratch.
#pragma once

#include "kernels/conv/planner/plan.h"

namespace mkldnn_ext::kernels {

void search_sparse(Search& search);

constexpr int kSparseVectors = 8;  // of a panel. They are the fewest sums that hide the FMA's latency.

// The rows of such a panel that fit in three quarters of the first cache, and in a 64-bit mask.
constexpr int sparse_depth(int lanes) { return lanes == 16 ? 48 : 64; }

// Whether the layer is 1x1, and y has whole panels.
inline bool has_sparse_panels(const Problem& p, Registers r) {
  return p.is_one_row_of_pixels() && p.y_channels % (kSparseVectors * r.lanes) == 0;
}

struct SparseScratch : ScratchLayout {
  SparseScratch(const Plan& plan, int64_t lanes, Pass pass)
      : pitch(staged_pitch(plan.input_block, lanes)),
        x(take(staged_floats(plan.box.points(), pitch))),
        transposed_x(take(pass == Pass::weight_gradient ? plan.input_block * sparse_depth(lanes) : 0)),
        y(take(staged_floats(plan.box.points(), kSparseVectors * lanes))) {}

  const int64_t pitch;
  const ScratchPart x, transposed_x, y;  // the last has one panel
};

}  // namespace mkldnn_ext::kernels
