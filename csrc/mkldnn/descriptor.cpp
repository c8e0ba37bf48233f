#include "mkldnn/descriptor.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_to_dense_native.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_native.h>
#include <ATen/ops/to_mkldnn_native.h>
#include <c10/util/strides.h>

#include <cstdlib>
#include <numeric>

#include "diagnostics/report.h"
#include "lazy/image.h"

namespace at::native {
// Exported by libtorch_cpu, whose wheel has no header for it.
Tensor mkldnn_tensor_from_data_ptr(void*, IntArrayRef, ScalarType, Device, const uint8_t*, int64_t);
}  // namespace at::native

namespace mkldnn_ext {
namespace {

// Byte offsets of three int64 arrays in oneDNN's serialised memory descriptor.
constexpr size_t kDims = 8, kPaddedDims = 112, kStrides = 320;
constexpr int kMostDims = 6;
constexpr std::array kDtypes{at::kFloat, at::kBFloat16, at::kHalf, at::kByte, at::kChar};

using Bytes = std::vector<uint8_t>;

Tensor stock_empty(at::IntArrayRef sizes, at::ScalarType dtype) {
  return at::native::empty_mkldnn(sizes, dtype, at::kMkldnn, at::kCPU);
}

Tensor patched(Bytes bytes, const Tensor& dense) {
  const at::DimVector strides =
      dense.is_contiguous() ? c10::contiguous_strides(dense.sizes()) : at::DimVector(dense.strides());
  const size_t length = dense.dim() * sizeof(int64_t);
  std::memcpy(&bytes.at(kStrides + length) - length, strides.data(), length);
  std::memcpy(&bytes[kDims], dense.sizes().data(), length);
  std::memcpy(&bytes[kPaddedDims], dense.sizes().data(), length);
  return at::native::mkldnn_tensor_from_data_ptr(const_cast<void*>(dense.const_data_ptr()), dense.sizes(),
                                                 dense.scalar_type(), at::kCPU, bytes.data(), bytes.size());
}

bool holds(const Bytes& bytes, size_t offset, at::IntArrayRef values) {
  const size_t length = values.size() * sizeof(int64_t);
  return offset + length < bytes.size() && std::memcmp(&bytes[offset], values.data(), length) == 0;
}

// The descriptor of a plain tensor for each dtype and rank, or nothing if the offsets above cannot be proved: each
// descriptor must hold its known sizes there, and a patched one must give a known tensor back.
std::vector<Bytes> proved_templates() {
  const BelowAutogradGuard below_autograd;
  const auto serialize = c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_get_mkldnn_serialized_md", "");
  const size_t misplacement = std::getenv("_TORCH_MKLDNN_EXT_FAIL_PROOF") ? 8 : 0;  // lets tests reach copy mode
  std::vector<Bytes> templates;
  for (const auto dtype : kDtypes) {
    for (at::DimVector sizes{2}; sizes.size() <= kMostDims; sizes.push_back(sizes.size() % 2 + 2)) {
      const Tensor blob = serialize.typed<Tensor(const Tensor&)>().call(stock_empty(sizes, dtype));
      const Bytes& bytes =
          templates.emplace_back(blob.const_data_ptr<uint8_t>(), blob.const_data_ptr<uint8_t>() + blob.numel());
      if (!holds(bytes, kDims + misplacement, sizes) || !holds(bytes, kPaddedDims, sizes) ||
          !holds(bytes, kStrides, c10::contiguous_strides(sizes))) {
        return {};
      }
    }
  }
  const Tensor known = pooled({2, 3, 4, 5}, {60, 1, 15, 3}, at::kFloat);
  std::iota(known.mutable_data_ptr<float>(), known.mutable_data_ptr<float>() + known.numel(), 0.f);
  return at::native::mkldnn_to_dense(patched(templates[3], known)).equal(known) ? templates : std::vector<Bytes>();
}

struct SizeAccess : c10::TensorImpl {
  static void set(const Tensor& tensor, at::IntArrayRef sizes) {
    c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    (impl->*&SizeAccess::sizes_and_strides_).set_sizes(sizes);
    (impl->*&SizeAccess::refresh_numel)();
  }
};

}  // namespace

Tensor describe_to_onednn(const Tensor& dense) {
  static const std::vector<Bytes> templates = proved_templates();
  if (templates.empty()) {
    TORCH_WARN_ONCE(
        "torch_mkldnn_ext: this torch's oneDNN descriptor has an unknown format, so MKLDNN tensors are "
        "copied for torch's own mkldnn operators. Results are not affected.");
    return {};
  }
  // Stock's to_dense overruns its buffer if the strides have gaps.
  if (dense.dim() < 1 || dense.dim() > kMostDims || dense.numel() == 0 || !dense.is_non_overlapping_and_dense())
    return {};
  const size_t dtype = std::ranges::find(kDtypes, dense.scalar_type()) - kDtypes.begin();
  return patched(templates.at(dtype * kMostDims + dense.dim() - 1), dense);
}

Tensor placeholder_like(const Tensor& dense) {
  const Tensor tensor = stock_empty({0}, dense.scalar_type());
  SizeAccess::set(tensor, dense.sizes());
  return tensor;
}

Tensor copy_to_stock(const Tensor& dense) {
  const BelowAutogradGuard below_autograd;
  const LayoutCopy counted(dense);
  return at::native::dense_to_mkldnn(dense);
}

Tensor copy_from_stock(const Tensor& mkldnn) {
  const BelowAutogradGuard below_autograd;
  const LayoutCopy counted(mkldnn);
  return at::native::mkldnn_to_dense(mkldnn);
}

void write_to_stock(const Tensor& dense, Tensor mkldnn) {
  if (dense.numel() > 0) at::native::copy_mkldnn_(mkldnn, copy_to_stock(dense));
}

}  // namespace mkldnn_ext
