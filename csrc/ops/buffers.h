// Checks on the buffers that the `_into` operators write.
#pragma once

#include <ATen/MemoryOverlap.h>

#include "dispatch/routes.h"

namespace mkldnn_ext {

// Rules out, before anything is written, whatever would make a write to the buffer fail.
inline void check_buffer(const char* op, const char* name, const Tensor& buffer, c10::SymIntArrayRef sizes,
                         const Tensor& operand) {
  TORCH_CHECK(buffer.layout() == at::kStrided && buffer.device() == operand.device(), op, ": ", name,
              " must be a dense or MKLDNN tensor on ", operand.device(), ", got ", buffer.layout(), " on ",
              buffer.device());
  TORCH_CHECK(buffer.sym_sizes() == sizes, op, ": ", name, " must have size ", sizes, ", got ", buffer.sym_sizes());
  TORCH_CHECK(!is_ordinary(buffer) || buffer.numel() == 0 || at::has_internal_overlap(buffer) != at::MemOverlap::Yes,
              op, ": ", name, " is expanded, so its elements overlap");
  TORCH_CHECK(!buffer.is_inference() || c10::InferenceMode::is_enabled(), op, ": ", name,
              " is an inference tensor, which cannot be written outside inference mode");
  TORCH_CHECK(!buffer.requires_grad() || !at::GradMode::is_enabled(), op, ": ", name,
              " requires grad, but the write would not be recorded");
}

// Whether the two are known to share some memory.
inline bool overlaps(const Tensor& a, const Tensor& b) {
  if (!is_ordinary(a) || !is_ordinary(b) || a.numel() == 0) return false;
  const auto status = at::get_overlap_status(a, b);
  return status == at::MemOverlapStatus::Full || status == at::MemOverlapStatus::Partial;
}

}  // namespace mkldnn_ext
