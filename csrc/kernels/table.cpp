#include <ATen/Version.h>

#include "kernels/api.h"

namespace mkldnn_ext::kernels {
namespace {

const Table& choose_tier() {
#ifdef __x86_64__
  // torch takes ATEN_CPU_CAPABILITY on trust, so ask the CPU as well.
  const std::string allowed = at::get_cpu_capability();
  if (allowed == "AVX512" && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return avx512::kTable;
  }
  if (allowed.starts_with("AVX") && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return avx2::kTable;
  }
#endif
  return portable::kTable;
}

}  // namespace

const Table& table() {
  static const Table& chosen = choose_tier();
  return chosen;
}

const Table& table_for([[maybe_unused]] int64_t channels) {
#ifdef __x86_64__
  if (table().lanes == 16 && channels <= 8) return avx2::kTable;
#endif
  return table();
}

}  // namespace mkldnn_ext::kernels
