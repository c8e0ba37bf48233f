#include <ATen/Version.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <sys/auxv.h>

#include "kernels/api.h"
#include "kernels/conv/planner/planner.h"

namespace mkldnn_ext::kernels {
namespace {

#if defined(__x86_64__)
const Table* const kTiers[]{&portable::kTable, &avx2::kTable, &avx512::kTable};
#elif defined(__aarch64__)
const Table* const kTiers[]{&neon::kTable};
#else
const Table* const kTiers[]{&portable::kTable};
#endif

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
  return *kTiers[0];
}

}  // namespace

#if defined(__x86_64__)
const bool kHasBf16 = (__builtin_cpu_init(), __builtin_cpu_supports("avx512bf16"));
const bool kHasVnni = (__builtin_cpu_init(), __builtin_cpu_supports("avx512vnni"));
#elif defined(__aarch64__)
const bool kHasBf16 = getauxval(AT_HWCAP2) & 1 << 14, kHasVnni = false;  // HWCAP2_BF16, which glibc 2.28 does not name
#else
const bool kHasBf16 = false, kHasVnni = false;
#endif

const Table& table() {
  static const Table& chosen = choose_tier();
  return chosen;
}

Machine machine_for(const Table& own, int64_t threads) {
  Machine machine = own.features();
  machine.cache_floats = cache_floats(), machine.shared_cache_floats = shared_cache_floats();
  machine.threads = threads;
  machine.prices = own.prices;
  if (!has_native_bf16()) return machine;
#ifdef __aarch64__
  // BFMMLA's peak. The gradients have only oneDNN's reference loops.
  machine.onednn_bf16_forward = 4, machine.bf16_matrix_instructions = true;
#else
  // AMX's peak is 16 times that of f32. Half of it is a guess, which no measurement has checked.
  machine.bf16_matrix_instructions = has_amx();
  machine.onednn_bf16_forward = machine.onednn_bf16_gradients = has_amx() ? 8 : 2;
#endif
  return machine;
}

void set_prices(std::string_view tier, const std::function<double(const char*)>& price_of) {
  for (const Table* own : kTiers) {
    // Never freed: another thread may be planning, and remembered plans know their prices by the address.
#define MKLDNN_EXT_PRICE(kind) price_of(#kind),
    if (own->name == tier) own->prices = new Prices{MKLDNN_EXT_KINDS_OF_WORK(MKLDNN_EXT_PRICE)};
#undef MKLDNN_EXT_PRICE
  }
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
