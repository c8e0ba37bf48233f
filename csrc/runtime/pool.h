// The buffer pool. Large buffers come from a mapped region that stays resident between steps, so that a training step
// takes no page faults. Free neighbours merge, which keeps the pool near the largest live total when shapes vary.
// Pages go back to the operating system once they have been unused for some forward passes, or for half a minute.
#pragma once

#include <c10/core/Allocator.h>

namespace mkldnn_ext::pool {

// Returns 64-byte aligned memory, or throws torch's out-of-memory error.
c10::DataPtr allocate(std::size_t bytes);

// For memory that has lost its DataPtr, and may be another allocator's.
bool release_if_ours(void* data);

// Whether torch's allocator uses the pool (allocator.cpp): from the start of a converted model's forward pass to the
// end of the backward pass that follows it, if it has history. Under enable() it goes on, for the update.
inline thread_local bool serves_torch = false;

// Counts a forward pass, and returns the pages that recent passes have not needed.
void end_pass();

// Returns all unused memory to the operating system.
void empty_cache();

struct Usage {
  std::size_t live, held;
};
Usage usage();

}  // namespace mkldnn_ext::pool
