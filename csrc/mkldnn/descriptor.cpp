#include "mkldnn/descriptor.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_to_dense_native.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_native.h>
#include <ATen/ops/to_mkldnn_native.h>
#include <c10/util/strides.h>

#include <numeric>

#include "diagnostics/report.h"
#include "lazy/image.h"

namespace at::native {
// Exported by libtorch_cpu, whose wheel has no header for it.
Tensor mkldnn_tensor_from_data_ptr(void*, IntArrayRef, ScalarType, Device, const uint8_t*, int64_t);
}  // namespace at::native

namespace mkldnn_ext {
namespace {

// oneDNN serialises a memory descriptor as its struct dnnl_memory_desc, whose layout is private. These are the byte
// offsets of three int64 arrays in it, as of oneDNN 3.12. checked_templates proves them before they are used.
constexpr size_t kDimsOffset = 8, kPaddedDimsOffset = 112, kStridesOffset = 320;

constexpr int kMostDims = 6;  // a tensor with more is copied when one of torch's MKLDNN kernels needs it
constexpr std::array kDtypes{at::kFloat, at::kBFloat16, at::kHalf, at::kByte, at::kChar};

using Descriptor = std::vector<uint8_t>;

// A template is the descriptor of a contiguous tensor. There is one for each dtype and number of dimensions.
size_t template_index(const Tensor& tensor) {
  const size_t dtype = std::ranges::find(kDtypes, tensor.scalar_type()) - kDtypes.begin();
  return dtype * kMostDims + tensor.dim() - 1;
}

Tensor stock_empty(at::IntArrayRef sizes, at::ScalarType dtype) {
  return at::native::empty_mkldnn(sizes, dtype, at::kMkldnn, at::kCPU);
}

// Returns the descriptor that oneDNN itself makes for a contiguous tensor.
Descriptor stock_descriptor(at::IntArrayRef sizes, at::ScalarType dtype) {
  const auto serialize = c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_get_mkldnn_serialized_md", "");
  const Tensor bytes = serialize.typed<Tensor(const Tensor&)>().call(stock_empty(sizes, dtype));
  return {bytes.const_data_ptr<uint8_t>(), bytes.const_data_ptr<uint8_t>() + bytes.numel()};
}

bool has_array(const Descriptor& descriptor, size_t offset, at::IntArrayRef values) {
  const size_t length = values.size() * sizeof(int64_t);
  return offset + length < descriptor.size() && std::memcmp(&descriptor[offset], values.data(), length) == 0;
}

// `has_array` has shown that the array lies within the descriptor.
void set_array(Descriptor& descriptor, size_t offset, at::IntArrayRef values) {
  std::memcpy(&descriptor[offset], values.data(), values.size() * sizeof(int64_t));
}

// Returns an MKLDNN tensor on the memory of `dense`, whose descriptor is a template with other sizes and strides.
Tensor from_template(const std::vector<Descriptor>& templates, const Tensor& dense) {
  Descriptor descriptor = templates.at(template_index(dense));
  const Strides strides = dense.is_contiguous() ? c10::contiguous_strides(dense.sizes()) : Strides(dense.strides());
  set_array(descriptor, kDimsOffset, dense.sizes());
  set_array(descriptor, kPaddedDimsOffset, dense.sizes());
  set_array(descriptor, kStridesOffset, strides);
  return at::native::mkldnn_tensor_from_data_ptr(const_cast<void*>(dense.const_data_ptr()), dense.sizes(),
                                                 dense.scalar_type(), at::kCPU, descriptor.data(), descriptor.size());
}

// Returns all templates, or none if the offsets above do not hold in this oneDNN. Each template must show its known
// sizes and strides at those offsets, and oneDNN must read a known channels-last tensor correctly through a changed
// one.
std::vector<Descriptor> checked_templates() {
  const BelowAutogradGuard below_autograd;
  constexpr std::array<int64_t, kMostDims> kSizes{2, 3, 2, 3, 2, 3};
  std::vector<Descriptor> templates;
  for (const auto dtype : kDtypes) {
    for (size_t dims = 1; dims <= kMostDims; dims++) {
      const at::IntArrayRef sizes(kSizes.data(), dims);
      Descriptor descriptor = stock_descriptor(sizes, dtype);
      const bool is_as_expected = has_array(descriptor, kDimsOffset, sizes) &&
                                  has_array(descriptor, kPaddedDimsOffset, sizes) &&
                                  has_array(descriptor, kStridesOffset, c10::contiguous_strides(sizes));
      if (!is_as_expected) return {};
      templates.push_back(std::move(descriptor));
    }
  }
  const Tensor known = pooled_channels_last({2, 3, 4, 5}, at::kFloat);
  std::iota(known.mutable_data_ptr<float>(), known.mutable_data_ptr<float>() + known.numel(), 0.f);
  if (!at::native::mkldnn_to_dense(from_template(templates, known)).equal(known)) return {};
  return templates;
}

// An MKLDNN tensor's TensorImpl refuses to change its sizes, so this reaches the protected members through a subclass.
struct SizeAccess : c10::TensorImpl {
  static void set(const Tensor& tensor, at::IntArrayRef sizes) {
    c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    (impl->*&SizeAccess::sizes_and_strides_).set_sizes(sizes);
    (impl->*&SizeAccess::refresh_numel)();
  }
};

}  // namespace

Tensor describe_to_onednn(const Tensor& dense) {
  static const std::vector<Descriptor> templates = checked_templates();
  if (templates.empty()) {
    TORCH_WARN_ONCE(
        "torch_mkldnn_ext: this torch's oneDNN descriptor has an unknown format, so MKLDNN tensors are "
        "copied for torch's own mkldnn operators. Results are not affected.");
    return {};
  }
  if (dense.dim() < 1 || dense.dim() > kMostDims || dense.numel() == 0) return {};
  if (!dense.is_non_overlapping_and_dense()) return {};  // stock's to_dense overruns its buffer if strides have gaps
  return from_template(templates, dense);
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
