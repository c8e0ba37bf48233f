#include "runtime/cpu.h"

#include <ATen/cpu/Utils.h>
#include <cpuinfo.h>

#include <algorithm>

#include "runtime/parallel.h"

namespace mkldnn_ext {
namespace {

// cpuinfo reads files, so it is initialised at import: later the process may have no file descriptor to spare.
const bool kHasCpuinfo = cpuinfo_initialize();

int64_t cache_bytes(const cpuinfo_cache* (*get_cache)(uint32_t), int64_t if_unknown) {
  const cpuinfo_cache* const cache = kHasCpuinfo ? get_cache(0) : nullptr;
  return cache ? cache->size : if_unknown;
}

}  // namespace

bool has_amx() {
  static const bool granted = kHasCpuinfo && cpuinfo_has_x86_amx_bf16() && at::cpu::init_amx();
  return granted;
}

// AMD's cores can feed them from Zen 3 on, which is family 0x19.
bool has_adding_pipes() {
#ifdef __x86_64__
  static const bool found = [] {
    const cpuinfo_core* const core = kHasCpuinfo ? cpuinfo_get_core(0) : nullptr;
    return core && core->vendor == cpuinfo_vendor_amd && (core->cpuid >> 8 & 0xf) + (core->cpuid >> 20 & 0xff) >= 0x19;
  }();
  return found;
#else
  return false;
#endif
}

// The size is clamped to the range of caches on which the planner's prices were fitted.
int64_t cache_floats() {
  static const int64_t bytes = cache_bytes(cpuinfo_get_l2_cache, 0);
  return std::clamp<int64_t>(bytes, 512 << 10, 2 << 20) / 4;
}

// Only three eighths count, because a result shares the cache with its operands. The limit of 12 MB is for virtual
// machines, which report their host's whole cache although a few cores get only a part. Many threads get 2 MB each.
int64_t shared_cache_floats() {
  static const int64_t bytes = cache_bytes(cpuinfo_get_l3_cache, 32 << 20);
  const int64_t usable_bytes = std::min<int64_t>(bytes * 3 / 8, 12 << 20);
  return std::max(usable_bytes, (2 << 20) * thread_count()) / 4;
}

}  // namespace mkldnn_ext
