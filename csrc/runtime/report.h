// What report() and torch.profiler see.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <chrono>

namespace mkldnn_ext {

bool reporting();

// Counts bytes moved only to change layout, towards the call that this thread finishes next.
void count_layout_copy(const at::Tensor& copy);

struct Call {
  std::string name;
  const char* pass;  // "forward", "backward", "input gradient", ...
  std::string shapes, implementation, reason;
};
using Clock = std::chrono::steady_clock;
void record(const Call& call, Clock::time_point start);

std::string describe(at::ArrayRef<at::Tensor> tensors);

// Times one run of a kernel.
class Trace {
 public:
  Trace(const char* name, const char* pass, const char* implementation, at::ArrayRef<at::Tensor> tensors,
        const char* reason = "");
  ~Trace();

  // Counts the time that it took to choose the kernel as well.
  void backdate(Clock::time_point start) { start_ = start; }

 private:
  at::RecordFunction profiled_{at::RecordScope::FUNCTION};
  std::optional<Call> call_;
  Clock::time_point start_;
};

}  // namespace mkldnn_ext
