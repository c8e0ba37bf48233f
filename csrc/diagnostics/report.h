// What report() and torch.profiler see.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <chrono>

namespace mkldnn_ext {

bool reporting();

// The number that Python has given to the module whose operators this thread runs, forward or backward.
inline thread_local int64_t running_module = 0;

// Leaves out the time that this thread has recorded, so that a call inside another counts once.
struct Clock {
  using time_point = std::chrono::nanoseconds;
  static time_point now();
};

struct Call {
  std::string name;
  const char* pass;  // "forward", "backward", "input gradient", ...
  std::string shapes, implementation, reason;
  int64_t module = running_module;
  bool is_guarded = false;  // a guard has repaired it, or changed its plan
};
void record(const Call& call, Clock::time_point start);

// Spans a copy that only changes layout. Its bytes and time count towards the call that this thread finishes next.
class LayoutCopy {
 public:
  explicit LayoutCopy(const at::Tensor& copied);
  ~LayoutCopy();

 private:
  std::optional<Clock::time_point> start_;
};

// What a report shows of a call's operands: some tensors, or sizes and a dtype.
struct Shapes {
  Shapes(const at::Tensor& tensor) : tensors(tensor) {}
  Shapes(at::ArrayRef<at::Tensor> given) : tensors(given) {}
  Shapes(at::IntArrayRef given, at::ScalarType type, at::IntArrayRef second = {}, at::ScalarType second_type = {})
      : others{{{given, type}, {second, second_type}}} {}

  at::ArrayRef<at::Tensor> tensors;
  std::array<std::pair<at::IntArrayRef, at::ScalarType>, 2> others{};
};
std::string describe(const Shapes& shapes);

// Times one run of a kernel.
class Trace {
 public:
  Trace(const char* name, const char* pass, const char* implementation, const Shapes& shapes, const char* reason = "");
  ~Trace();

  // Counts the time that it took to choose the kernel as well.
  void backdate(Clock::time_point start) { start_ = start; }

  void explain(const char* reason) {
    if (call_) call_->reason = reason;
  }

  void blame_guard() {
    if (call_) call_->is_guarded = true;
  }

  // Leaves this run out of report(), for a kernel that gave way to another.
  void cancel() { call_.reset(); }

 private:
  at::RecordFunction profiled_{at::RecordScope::FUNCTION};
  std::optional<Call> call_;
  Clock::time_point start_{};
};

}  // namespace mkldnn_ext
