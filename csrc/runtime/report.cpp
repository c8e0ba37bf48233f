#include "runtime/report.h"

#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>

namespace mkldnn_ext {
namespace {

struct Totals {
  int64_t calls = 0, nanoseconds = 0, bytes = 0;
};

std::atomic<bool> enabled{false};
std::mutex mutex;
std::map<std::array<std::string, 5>, Totals> totals;
thread_local int64_t copied_bytes = 0;

// Returns and forgets all rows so far, flattened: five strings and three numbers to a row.
std::tuple<std::vector<std::string>, std::vector<int64_t>> drain_report(bool keep_reporting) {
  const std::lock_guard lock(mutex);
  enabled = keep_reporting;
  copied_bytes = 0;
  std::vector<std::string> labels;
  std::vector<int64_t> numbers;
  for (const auto& [key, row] : std::exchange(totals, {})) {
    labels.insert(labels.end(), key.begin(), key.end());
    numbers.insert(numbers.end(), {row.calls, row.nanoseconds, row.bytes});
  }
  return {labels, numbers};
}

}  // namespace

bool reporting() { return enabled.load(std::memory_order_relaxed); }

void count_layout_copy(const at::Tensor& copy) {
  if (reporting()) copied_bytes += copy.numel() * copy.element_size();
}

void record(const Call& call, Clock::time_point start) {
  if (!reporting()) return;
  const std::chrono::nanoseconds elapsed = Clock::now() - start;
  const std::lock_guard lock(mutex);
  Totals& row = totals[{call.name, call.pass, call.shapes, call.implementation, call.reason}];
  row.calls++;
  row.nanoseconds += elapsed.count();
  row.bytes += std::exchange(copied_bytes, 0);
}

std::string describe(at::ArrayRef<at::Tensor> tensors) {
  std::ostringstream text;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || tensor.is_nested()) continue;
    const auto dtype = tensor.scalar_type();
    text << (text.tellp() ? " " : "")
         << (dtype == at::kFloat      ? "f32"
             : dtype == at::kBFloat16 ? "bf16"
                                      : toString(dtype))
         << tensor.sym_sizes();
  }
  return text.str();
}

Trace::Trace(const char* name, const char* pass, const char* implementation, at::ArrayRef<at::Tensor> tensors,
             const char* reason) {
  if (profiled_.isActive()) {
    std::string label = c10::str("mkldnn_ext::", name, "_", pass, "_", implementation);
    for (char& c : label) c = c == ' ' ? '_' : std::tolower(c);
    profiled_.before(std::string_view(label), c10::ArrayRef<const c10::IValue>());
  }
  if (!reporting()) return;
  call_ = Call{name, pass, describe(tensors), implementation, reason};
  start_ = Clock::now();
}

Trace::~Trace() {
  if (call_) record(*call_, start_);
}

TORCH_LIBRARY_FRAGMENT(_mkldnn_ext, m) { m.def("drain_report", drain_report); }

}  // namespace mkldnn_ext
