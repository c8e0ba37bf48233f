#include "diagnostics/verify.h"

#include <torch/library.h>

#include <atomic>

#include "runtime/fork_safe_mutex.h"

namespace mkldnn_ext {
namespace {

std::atomic<bool> enabled{false};
ForkSafeMutex mutex;
std::vector<std::string> excluded;
std::string faulty;

void set_verify(bool on, std::vector<std::string> exclude) {
  const std::lock_guard lock(mutex);
  enabled = on;
  excluded = std::move(exclude);
}

// For tests of the check itself: the result called "<operator> <what>" is damaged before it is compared.
void inject_fault(std::string result) {
  const std::lock_guard lock(mutex);
  faulty = std::move(result);
}

bool is_faulty(const std::string& result) {
  const std::lock_guard lock(mutex);
  return result == faulty;
}

}  // namespace

bool verifying(const char* name) {
  if (!enabled.load(std::memory_order_relaxed)) return false;
  const std::lock_guard lock(mutex);
  return std::ranges::find(excluded, name) == excluded.end();
}

double root_mean_square(const at::Tensor& tensor) {
  return tensor.detach().to(at::kDouble).nan_to_num(0, 0, 0).square().mean().sqrt().item<double>();
}

void verify(const char* name, const std::string& what, const Shapes& operands, const at::Tensor& got,
            const at::Tensor& expected, Terms terms) {
  if (got.numel() == 0) return;
  const at::NoGradGuard no_grad;
  const std::string result = c10::str(name, " ", what);
  const at::Tensor values = got.to(at::kDouble) * (is_faulty(result) ? 1.05 : 1.0);
  const auto prefix = [&] { return c10::str("verify: ", result, " on ", describe(operands), " differs from dense: "); };

  const at::Tensor finite = expected.to(got.scalar_type()).isfinite();
  const int64_t misplaced = values.isfinite().ne(finite).sum().item<int64_t>();
  TORCH_CHECK(misplaced == 0, prefix(), "error in ", misplaced, " of ", got.numel(),
              " values, which are NaN or infinite on one side only");

  const bool has_bf16 = got.scalar_type() == at::kBFloat16 || describe(operands).find("bf16") != std::string::npos;
  const double precision = std::max(has_bf16 ? 1e-2 : 2e-5, terms.tolerance);
  const double limit = precision + 6e-8 * std::sqrt(terms.count);
  const double scale = std::max({root_mean_square(expected), terms.magnitude * std::sqrt(terms.count), 1e-30});
  const double error = root_mean_square((values - expected).where(finite, 0)) / scale;
  TORCH_CHECK(error <= limit, prefix(), "relative error ", error, ", limit ", limit);
}

TORCH_LIBRARY_FRAGMENT(_mkldnn_ext, m) {
  m.def("set_verify", set_verify);
  m.def("inject_fault", inject_fault);
}

}  // namespace mkldnn_ext
