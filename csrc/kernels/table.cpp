#include <ATen/Version.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "kernels/api.h"
#include "kernels/conv/planner/planner.h"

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
  if (allowed.starts_with("AVX") && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi")) {
    return avx2::kTable;
  }
#endif
  return portable::kTable;
}

}  // namespace

#ifdef __x86_64__
const bool kHasAvx512Bf16 = (__builtin_cpu_init(), __builtin_cpu_supports("avx512bf16"));
const bool kHasAvx512Vnni = (__builtin_cpu_init(), __builtin_cpu_supports("avx512vnni"));
#else
const bool kHasAvx512Bf16 = false, kHasAvx512Vnni = false;
#endif

const Table& table() {
  static const Table& chosen = choose_tier();
  return chosen;
}

Machine machine_for(const Table& own, int64_t threads) {
  Machine machine = own.features();
  machine.cache_floats = cache_floats(), machine.shared_cache_floats = shared_cache_floats();
  machine.threads = threads;
  machine.onednn_bf16 = has_native_bf16();
#ifdef __x86_64__
  machine.amx = machine.onednn_bf16 && __builtin_cpu_supports("amx-bf16");
#endif
  return machine;
}

bool has_native_bf16() {
  // oneDNN also claims bf16 on CPUs where it only emulates it, and can be capped by ONEDNN_MAX_CPU_ISA.
  static const bool found =
      table().features().bf16_products &&
      c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_is_mkldnn_bf16_supported", "").typed<bool()>().call();
  return found;
}

Choice choose(const Problem& problem, int64_t threads) {
  const Choice widest{&table(), cached_plan(problem, machine_for(table(), threads))};
#ifdef __x86_64__
  // Half a vector of results may run faster in narrower ones. Beyond that it depends on the CPU.
  const bool depthwise = problem.inputs() == 1 && problem.outputs() == 1;
  if (&table() == &avx512::kTable && (depthwise ? problem.groups : problem.results()) <= 8 &&
      plan_override == PlanOverride{}) {
    const Choice narrow{&avx2::kTable, cached_plan(problem, machine_for(avx2::kTable, threads))};
    const bool by_channels = !narrow.plan.is<PlanarPlan, PlanarGradientPlan, OnednnPlan>();
    if (by_channels && narrow.plan->cost < widest.plan->cost && !problem.onednn) return narrow;
  }
#endif
  return widest;
}

}  // namespace mkldnn_ext::kernels
