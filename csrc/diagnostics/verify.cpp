#include "diagnostics/verify.h"

#include <torch/library.h>

#include <atomic>

#include "runtime/fork_safe_mutex.h"

namespace mkldnn_ext {
namespace {

// The limits on the relative root-mean-square error, as docs/numerics.md states them.
constexpr double kF32Tolerance = 2e-5;
constexpr double kBf16Tolerance = 1e-2;

// f32's unit roundoff. The error of a sum of n terms grows like this times the square root of n.
constexpr double kRoundoff = 6e-8;

constexpr double kSmallestScale = 1e-30;  // avoids 0 / 0 for a result of zeros

std::atomic<bool> is_enabled{false};
ForkSafeMutex excluded_mutex;
std::vector<std::string> excluded_names;

void set_verify(bool on, std::vector<std::string> exclude) {
  const std::lock_guard lock(excluded_mutex);
  is_enabled = on;
  excluded_names = std::move(exclude);
}

}  // namespace

bool verifying(const char* name) {
  if (!is_enabled.load(std::memory_order_relaxed)) return false;
  const std::lock_guard lock(excluded_mutex);
  return std::ranges::find(excluded_names, name) == excluded_names.end();
}

double root_mean_square(const at::Tensor& tensor) {
  return tensor.detach().to(at::kDouble).nan_to_num(0, 0, 0).square().mean().sqrt().item<double>();
}

void verify(const char* name, const std::string& what, const Shapes& operands, const at::Tensor& got,
            const at::Tensor& expected, Terms terms) {
  if (got.numel() == 0) return;
  const at::NoGradGuard no_grad;
  const at::Tensor values = got.to(at::kDouble);
  const auto prefix = [&] {
    return c10::str("verify: ", name, " ", what, " on ", describe(operands), " differs from dense: ");
  };

  const at::Tensor finite = expected.to(got.scalar_type()).isfinite();
  const int64_t misplaced = values.isfinite().ne(finite).sum().item<int64_t>();
  TORCH_CHECK(misplaced == 0, prefix(), "error in ", misplaced, " of ", got.numel(),
              " values, which are NaN or infinite on one side only");

  const bool has_bf16 = got.scalar_type() == at::kBFloat16 || describe(operands).find("bf16") != std::string::npos;
  const double precision = std::max(has_bf16 ? kBf16Tolerance : kF32Tolerance, terms.tolerance);
  const double limit = precision + kRoundoff * std::sqrt(terms.count);
  const double scale = std::max({root_mean_square(expected), terms.magnitude * std::sqrt(terms.count), kSmallestScale});
  const double error = root_mean_square((values - expected).where(finite, 0)) / scale;
  TORCH_CHECK(error <= limit, prefix(), "relative error ", error, ", limit ", limit);
}

TORCH_LIBRARY_FRAGMENT(_mkldnn_ext, m) { m.def("set_verify", set_verify); }

}  // namespace mkldnn_ext
