#include "lazy/image.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include "diagnostics/report.h"
#include "runtime/pool.h"

namespace mkldnn_ext {
namespace {

// If copying `from` to `to` amounts to transposing a batch of matrices, describes those matrices of `from`.
std::optional<kernels::Matrices> transposed_matrices(const Tensor& from, const Tensor& to) {
  if (!is_f32_or_bf16(from) || from.dtype() != to.dtype() || !to.is_non_overlapping_and_dense() || to.numel() == 0)
    return std::nullopt;
  struct Dimension {
    int64_t size, stride, to_stride;
  };
  c10::SmallVector<Dimension, 5> sorted, joined;
  for (int64_t d = 0; d < to.dim(); d++) {
    if (to.size(d) > 1) sorted.push_back({to.size(d), from.stride(d), to.stride(d)});
  }
  std::ranges::sort(sorted, {}, &Dimension::to_stride);
  for (const Dimension& next : sorted) {
    if (!joined.empty() && next.stride == joined.back().stride * joined.back().size) {
      joined.back().size *= next.size;
    } else {
      joined.push_back(next);
    }
  }
  // From the innermost in `to`, the dimensions must be the rows, the columns and perhaps a batch.
  if (joined.size() == 2) joined.push_back({1, 0, 0});
  if (joined.size() != 3 || joined[1].stride != 1) return std::nullopt;
  const Dimension rows = joined[0], columns = joined[1], batch = joined[2];
  return kernels::Matrices{from.const_data_ptr(), dtype_of(from), batch.size, rows.size,
                           columns.size,          batch.stride,   rows.stride};
}

}  // namespace

kernels::Extent extent_of(at::IntArrayRef values, int64_t missing) {
  kernels::Extent extent{missing, missing, missing};
  std::copy(values.begin(), values.end(), extent.end() - values.size());
  return extent;
}

int64_t pixel_pitch(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  if (sizes[1] > 1 && strides[1] != 1) return 0;
  int64_t pitch = 0, pixels = 1;
  for (int64_t i = tensor.dim() - 1; i >= 1; i--) {
    const int64_t d = i == 1 ? 0 : i;  // the spatial dimensions from the innermost out, and then the batch
    if (sizes[d] == 1) continue;
    if (pixels == 1) pitch = strides[d];
    if (pitch < sizes[1] || strides[d] != pitch * pixels) return 0;
    pixels *= sizes[d];
  }
  return pixels == 1 ? sizes[1] : pitch;
}

bool is_channels_last(const Tensor& tensor) { return tensor.dim() >= 2 && pixel_pitch(tensor) == tensor.size(1); }

bool is_sole_owner(const Tensor& memory, size_t other_handles) {
  return memory.use_count() == 1 + other_handles && memory.storage().use_count() == 1 &&
         memory.is_non_overlapping_and_dense() && memory.nbytes() == memory.storage().nbytes();
}

Tensor pooled(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  const size_t bytes = at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(dtype));
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, pool::allocate(bytes), c10::GetCPUAllocator(),
                       /*resizable=*/true);
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

Tensor pooled(at::IntArrayRef sizes, at::ScalarType dtype) { return pooled(sizes, contiguous_strides(sizes), dtype); }

Tensor pooled_channels_last(at::IntArrayRef sizes, at::ScalarType dtype) {
  return pooled(sizes, channels_last_strides(sizes), dtype);
}

void copy_values(const Tensor& from, const Tensor& to) {
  if (const auto matrices = transposed_matrices(from, to)) {
    return kernels::table().transpose(*matrices, to.mutable_data_ptr());
  }
  const BelowAutogradGuard below_autograd;
  to.copy_(from);
}

Tensor reordered(const Tensor& tensor, at::IntArrayRef strides) {
  Tensor copy = pooled(tensor.sizes(), strides, tensor.scalar_type());
  const LayoutCopy counted(copy);
  copy_values(tensor, copy);
  return copy;
}

Tensor as_channels_last(const Tensor& tensor) {
  return is_channels_last(tensor) ? tensor : reordered(tensor, channels_last_strides(tensor.sizes()));
}

Tensor as_contiguous(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : reordered(tensor, contiguous_strides(tensor.sizes()));
}

kernels::Image image_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {const_cast<void*>(tensor.const_data_ptr()), dtype_of(tensor), tensor.size(0),
          extent_of(tensor.sizes().slice(2)),         tensor.size(1),   pixel_pitch(tensor)};
}

Tensor channel_tensor(at::ArrayRef<double> values, at::ScalarType dtype) {
  Tensor tensor = pooled({static_cast<int64_t>(values.size())}, at::kFloat);
  std::ranges::copy(values, tensor.mutable_data_ptr<float>());
  return dtype == at::kFloat ? tensor : tensor.to(dtype);
}

}  // namespace mkldnn_ext
