#include <ATen/Version.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <sys/auxv.h>

#include <random>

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

// Compares a small product in a format with the same in f32. Its sizes leave a remainder of every tile.
bool prove(Format format) {
  constexpr int64_t kRows = 37, kTerms = 75;
  const int64_t lanes = table().registers.panel() - 3;
  std::minstd_rand random;
  std::vector<float> a(kRows * kTerms), b(kTerms * lanes), got(kRows * lanes), expected(kRows * lanes);
  for (std::vector<float>* operand : {&a, &b}) std::ranges::generate(*operand, [&] { return random() % 17 - 8.f; });
  table().multiply_trial({format, GemmTrial::Layout::listed, a.data(), b.data(), got.data(), kRows, lanes, kTerms});
  table().multiply_trial(
      {Format::f32, GemmTrial::Layout::listed, a.data(), b.data(), expected.data(), kRows, lanes, kTerms});
  if (got != expected) {
    TORCH_WARN("torch_mkldnn_ext: this CPU's ", name_of(format),
               " instructions gave a wrong product, so they are not used.");
  }
  return got == expected;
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

bool is_fast(Format format) {
  if (table().support_for(format) != FormatSupport::fast) return false;
#ifdef __aarch64__
  constexpr Format kUntested = Format::bf16;
#else
  constexpr Format kUntested = Format::amx;
#endif
  if (format != kUntested) return true;
  static const bool is_right = prove(kUntested);
  return is_right;
}

Machine this_machine(int64_t threads) {
  Machine machine{table().registers, table().prices};
  for (const Format format : kFormats) machine.formats[static_cast<int>(format)] = is_fast(format);
  machine.cache_floats = cache_floats();
  machine.shared_cache_floats = shared_cache_floats();
  machine.threads = threads;
  if (!has_native_bf16()) return machine;
#ifdef __aarch64__
  // BFMMLA's peak. The gradients have only oneDNN's reference loops.
  machine.onednn_bf16_forward = 4;
  machine.bf16_matrix_instructions = true;
#else
  // AMX's peak is 16 times that of f32. Half of it is a guess, which no measurement has checked.
  machine.bf16_matrix_instructions = has_amx();
  machine.onednn_bf16_forward = machine.onednn_bf16_gradients = has_amx() ? 8 : 2;
#endif
  return machine;
}

void set_prices(std::string_view tier, const std::function<double(const char*)>& price_of) {
  for (const Table* tier_table : kTiers) {
    if (tier_table->name != tier) continue;
    Prices prices;
    for (const auto& [name, price] : kKindsOfWork) prices.*price = price_of(name);
    // They are never freed: another thread may be planning, and remembered plans know their prices by the address.
    tier_table->prices = new Prices(prices);
  }
}

bool has_native_bf16() {
  // oneDNN also claims bf16 on CPUs where it only emulates it, and can be capped by ONEDNN_MAX_CPU_ISA.
  static const bool found =
      table().support_for(Format::bf16) == FormatSupport::fast &&
      c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_is_mkldnn_bf16_supported", "").typed<bool()>().call();
  return found;
}

Plan plan_for(const Problem& problem, int64_t threads) {
  return best_plan(problem, this_machine(threads), table().methods);
}

}  // namespace mkldnn_ext::kernels
