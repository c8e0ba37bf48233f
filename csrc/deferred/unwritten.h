// What a deferred storage points at. torch has no hook on `const_data_ptr()`, so native code that reads a tensor
// outside the dispatcher can get there. It then finds NaN, and never values that might pass for the tensor's.
#pragma once

#include <cstddef>
#include <memory>

namespace mkldnn_ext {

// At least `bytes` of read-only memory with every bit set. It costs address space, but next to no pages.
std::shared_ptr<void> unwritten_memory(std::size_t bytes);

}  // namespace mkldnn_ext
