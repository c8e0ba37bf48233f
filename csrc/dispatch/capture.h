// A capture takes a call below autograd, and answers it with an expression or by evaluating one. torch's derivatives
// consist of the same operators, so backward passes of any order are captured too, and a capture needs no derivative.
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
  Arguments arguments;
  at::ArrayRef<Tensor> tensors;  // the tensors among them. All are ordinary and not empty, and at least one is lazy
};

// Whether a factory's options ask for plain CPU memory of this dtype. They are `dtype`, `layout`, `device` and
// `pin_memory`, and begin at argument `first`.
bool has_plain_options(const CapturedCall& call, size_t first, at::ScalarType dtype);

// Returns the operator's results, or none if stock's kernel has to run.
using Results = c10::SmallVector<Tensor, 2>;
using Capture = std::function<Results(const CapturedCall&)>;

// All captures, under the names by which the operator table refers to them.
inline std::map<std::string, Capture>& captures() {
  static std::map<std::string, Capture> by_name;
  return by_name;
}

struct RegisterCaptures {
  RegisterCaptures(std::initializer_list<std::pair<const std::string, Capture>> entries) { captures().insert(entries); }
};

// Runs, traces and verifies the operator's capture. Returns whether the capture accepted the call, in which case its
// results have replaced the arguments on the stack.
bool try_capture(const c10::OperatorHandle& op, const Rule& rule, at::ArrayRef<Tensor> tensors, Stack& stack);

// How many calls this thread has captured.
inline thread_local int64_t captured_calls = 0;

}  // namespace mkldnn_ext
