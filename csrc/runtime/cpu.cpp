#include "runtime/cpu.h"

#include <ATen/cpu/Utils.h>
#include <cpuinfo.h>

#include <algorithm>

#include "runtime/parallel.h"

namespace mkldnn_ext {
namespace {

// At import, since it reads files and no descriptor may be free later.
const bool kIsKnown = cpuinfo_initialize();

int64_t bytes_of(const cpuinfo_cache* (*level)(uint32_t), int64_t unknown) {
  const cpuinfo_cache* const cache = kIsKnown ? level(0) : nullptr;
  return cache ? cache->size : unknown;
}

}  // namespace

bool has_amx() {
  static const bool granted = kIsKnown && cpuinfo_has_x86_amx_bf16() && at::cpu::init_amx();
  return granted;
}

// The planner's prices were fitted within this range.
int64_t cache_floats() {
  static const int64_t bytes = bytes_of(cpuinfo_get_l2_cache, 0);
  return std::clamp<int64_t>(bytes, 512 << 10, 2 << 20) / 4;
}

// A result has to share that cache with its operands. And a virtual machine reports its host's, of which a few cores
// get only a part.
int64_t shared_cache_floats() {
  static const int64_t bytes = bytes_of(cpuinfo_get_l3_cache, 32 << 20);
  return std::max(std::min<int64_t>(bytes * 3 / 8, 12 << 20), (2 << 20) * thread_count()) / 4;
}

}  // namespace mkldnn_ext
