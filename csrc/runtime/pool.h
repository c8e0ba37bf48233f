// The buffer pool. Large buffers come from a mapped region that stays resident between steps, so that a training step
// takes no page faults. Free neighbours merge, which keeps the pool near the largest live total when shapes vary.
// Pages go back to the operating system once they have been unused for some forward passes, or for half a minute.
#pragma once

#include <c10/core/Allocator.h>

namespace mkldnn_ext::pool {

// Returns 64-byte aligned memory, or throws torch's out-of-memory error.
c10::DataPtr allocate(std::size_t bytes);

// Frees memory that is known only by its address. Returns false, and does nothing, if another allocator made it.
bool release_if_ours(void* data);

// Whether torch's allocator draws on the pool (allocator.cpp). It is set when a converted model's forward pass begins.
// It is cleared after the backward pass, or after the forward pass if that records no history. Under enable() it stays
// set for the optimizer's update.
inline thread_local bool serves_torch = false;

// Counts a forward pass, and gives the pages that recent passes have not needed back to the operating system.
void end_pass();

// Gives all unused memory back to the operating system.
void empty_cache();

struct Usage {
  std::size_t live;  // bytes in allocated buffers
  std::size_t held;  // bytes that the pool keeps resident, whether allocated or free
};
Usage usage();

}  // namespace mkldnn_ext::pool
