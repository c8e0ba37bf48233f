// During a training step, torch's own large tensors come from the pool too: those of fallbacks, of the loss and of its
// gradient. They then take no page faults, and reuse what activations have freed.
#include <c10/core/CPUAllocator.h>

#include "runtime/pool.h"

namespace mkldnn_ext::pool {
namespace {

constexpr std::size_t kSmallestServed = 128 << 10;  // from this size on, glibc's malloc may map fresh pages

class StepAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    try {
      if (bytes >= kSmallestServed && serves_torch) return pool::allocate(bytes);
    } catch (const c10::OutOfMemoryError&) {  // let torch's allocator fail too: trainers recognise its error text
    }
    return c10::GetDefaultCPUAllocator()->allocate(bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* data) {
      if (!release_if_ours(data)) c10::GetDefaultCPUAllocator()->raw_deallocate(data);
    };
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }
};

// If another library has installed an allocator, that one stays.
const bool installed = [] {
  if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) c10::SetCPUAllocator(new StepAllocator);
  return true;
}();

}  // namespace
}  // namespace mkldnn_ext::pool
