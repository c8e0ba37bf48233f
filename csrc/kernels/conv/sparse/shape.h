// The panel of the microkernel that skips zeros.
#pragma once

namespace mkldnn_ext::kernels {

constexpr int kSparseVectors = 8;  // the fewest sums that hide the FMA's latency

// The rows that fit in three quarters of the first cache, and in a 64-bit mask.
constexpr int sparse_depth(int lanes) { return lanes == 16 ? 48 : 64; }

}  // namespace mkldnn_ext::kernels
