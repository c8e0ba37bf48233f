#include "diagnostics/report.h"

#include <torch/library.h>

#include <atomic>
#include <map>

#include "runtime/fork_safe_mutex.h"

namespace mkldnn_ext {
namespace {

struct Totals {
  int64_t calls = 0, nanoseconds = 0, bytes = 0, copy_nanoseconds = 0, guarded_nanoseconds = 0;

  void operator+=(const Totals& more) {
    calls += more.calls;
    nanoseconds += more.nanoseconds;
    bytes += more.bytes;
    copy_nanoseconds += more.copy_nanoseconds;
    guarded_nanoseconds += more.guarded_nanoseconds;
  }
};

// Whether a call belongs to a training step is known only later.
struct Row {
  Totals undecided, by_place[2];  // outside steps, and in them
};

std::atomic<bool> enabled{false};
ForkSafeMutex mutex;
std::map<std::pair<int64_t, std::array<std::string, 5>>, Row> rows;
std::vector<Row*> undecided_rows;
thread_local Totals copies;  // that no call has claimed yet
thread_local std::chrono::nanoseconds recorded{0};

int64_t take_time_since(Clock::time_point start) {
  const auto elapsed = Clock::now() - start;
  recorded += elapsed;
  return elapsed.count();
}

// Says where the calls since the last time belong.
void place_calls(bool in_step) {
  const std::lock_guard lock(mutex);
  for (Row* row : std::exchange(undecided_rows, {})) row->by_place[in_step] += std::exchange(row->undecided, {});
}

// Returns and forgets all rows so far, flattened: five strings and seven numbers to a row.
std::tuple<std::vector<std::string>, std::vector<int64_t>> drain_report(bool keep_reporting) {
  const std::lock_guard lock(mutex);
  enabled = keep_reporting;
  copies = {};
  undecided_rows.clear();
  std::vector<std::string> labels;
  std::vector<int64_t> numbers;
  for (auto& [key, row] : std::exchange(rows, {})) {
    row.by_place[false] += row.undecided;
    for (const bool in_step : {false, true}) {
      const Totals& totals = row.by_place[in_step];
      if (totals.calls == 0) continue;
      labels.insert(labels.end(), key.second.begin(), key.second.end());
      numbers.insert(numbers.end(), {key.first, in_step, totals.calls, totals.nanoseconds, totals.bytes,
                                     totals.copy_nanoseconds, totals.guarded_nanoseconds});
    }
  }
  return {labels, numbers};
}

}  // namespace

bool reporting() { return enabled.load(std::memory_order_relaxed); }

Clock::time_point Clock::now() { return std::chrono::steady_clock::now().time_since_epoch() - recorded; }

void record(const Call& call, Clock::time_point start) {
  if (!reporting()) return;
  const int64_t nanoseconds = take_time_since(start);
  const Totals claimed = std::exchange(copies, {});
  const std::lock_guard lock(mutex);
  Row& row = rows[{call.module, {call.name, call.pass, call.shapes, call.implementation, call.reason}}];
  if (row.undecided.calls == 0) undecided_rows.push_back(&row);
  row.undecided += {1, nanoseconds + claimed.copy_nanoseconds, claimed.bytes, claimed.copy_nanoseconds,
                    call.is_guarded * nanoseconds};
}

LayoutCopy::LayoutCopy(const at::Tensor& copied) {
  if (!reporting()) return;
  copies.bytes += copied.numel() * copied.element_size();
  start_ = Clock::now();
}

LayoutCopy::~LayoutCopy() {
  if (start_) copies.copy_nanoseconds += take_time_since(*start_);
}

std::string describe(const Shapes& shapes) {
  std::ostringstream text;
  const auto add = [&](auto sizes, at::ScalarType dtype) {
    const char* const name = dtype == at::kFloat ? "f32" : dtype == at::kBFloat16 ? "bf16" : toString(dtype);
    text << (text.tellp() ? " " : "") << name << sizes;
  };
  for (const at::Tensor& tensor : shapes.tensors) {
    if (tensor.defined() && !tensor.is_nested()) add(tensor.sym_sizes(), tensor.scalar_type());
  }
  for (const auto& [sizes, dtype] : shapes.others) {
    if (!sizes.empty()) add(sizes, dtype);
  }
  return text.str();
}

Trace::Trace(const char* name, const char* pass, const char* implementation, const Shapes& shapes, const char* reason) {
  if (profiled_.isActive()) {
    std::string label = c10::str("mkldnn_ext::", name, "_", pass, "_", implementation);
    for (char& c : label) c = c == ' ' ? '_' : std::tolower(c);
    profiled_.before(std::string_view(label), c10::ArrayRef<const c10::IValue>());
  }
  if (!reporting()) return;
  call_ = Call{name, pass, describe(shapes), implementation, reason};
  start_ = Clock::now();
}

Trace::~Trace() {
  if (call_) record(*call_, start_);
}

TORCH_LIBRARY_FRAGMENT(_mkldnn_ext, m) {
  m.def("place_calls", place_calls);
  m.def("drain_report", drain_report);
}

}  // namespace mkldnn_ext
