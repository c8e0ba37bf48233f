// Views that channels-last memory cannot give. `x.view(n, -1)` on such memory has to be a copy, so the copy is kept a
// mirror of the original: a write to either is repeated on the other, in value and in history.
#pragma once

#include "runtime/buffer.h"

namespace mkldnn_ext {

// `copy` holds the elements of `original` in contiguous order. Both are dense, or both MKLDNN.
void link_mirror(const Tensor& original, const Tensor& copy);

bool is_mirrored(const Tensor& dense);

// Call after `written`, dense or MKLDNN, has been modified.
void update_mirrors(const Tensor& written);

}  // namespace mkldnn_ext
