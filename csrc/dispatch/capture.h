// A capture takes a call below autograd, and answers it with an expression or by evaluating one. torch's derivatives
// are made of the same operators, so backward passes of any order are captured too, and none is written here.
#pragma once

#include <map>

#include "dispatch/values.h"
#include "lazy/storage.h"

namespace mkldnn_ext {

// With fewer elements than this a kernel gains nothing, unless it continues an expression.
constexpr int64_t kSmallestActivation = 16384;

// The reason that a report gives for a call that its capture has declined.
constexpr const char* kNotCaptured = "no operand is a large result of our kernels, or the arguments are unusual";

struct Rule;

struct CapturedCall {
  const Rule& rule;
  Arguments a;
  at::ArrayRef<Tensor> tensors;  // among those. They are ordinary and not empty, and one of them is lazy
};

// Whether the dtype, layout, device and pinning, which begin at argument `first`, ask for no more than this dtype.
bool has_plain_options(const CapturedCall& call, size_t first, at::ScalarType dtype);

// Returns the operator's results, or none if stock's kernel has to run.
using Results = c10::SmallVector<Tensor, 2>;
using Capture = std::function<Results(const CapturedCall&)>;

// By the names that the operator table gives.
inline std::map<std::string, Capture>& captures() {
  static std::map<std::string, Capture> by_name;
  return by_name;
}

struct RegisterCaptures {
  RegisterCaptures(std::initializer_list<std::pair<const std::string, Capture>> entries) { captures().insert(entries); }
};

// Runs, traces and verifies the operator's capture. If that accepts the call, its results replace the arguments.
bool try_capture(const c10::OperatorHandle& op, const Rule& rule, at::ArrayRef<Tensor> tensors, Stack& stack);

// How many calls this thread has captured.
inline thread_local int64_t captured_calls = 0;

}  // namespace mkldnn_ext
