#include "lazy/strides.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>

namespace mkldnn_ext {
namespace {

// A dimension of a storage, or several that follow each other both in the user's order and in the actual one.
struct StorageDimension {
  int64_t size;
  int64_t stride;             // as the user sees it
  int64_t actual_stride;      // in the memory that holds the values
  int64_t highest_index = 0;  // that a view reaches
};

// Returns the dimensions from the innermost in the user's order to the outermost.
c10::SmallVector<StorageDimension, 5> storage_dimensions(const Tensor& values, at::IntArrayRef strides) {
  c10::SmallVector<StorageDimension, 5> sorted, joined;
  for (int64_t d = 0; d < values.dim(); d++) {
    if (values.size(d) > 1) sorted.push_back({values.size(d), strides[d], values.stride(d)});
  }
  std::ranges::sort(sorted, {}, &StorageDimension::stride);
  for (const StorageDimension& next : sorted) {
    if (!joined.empty() && next.actual_stride == joined.back().actual_stride * joined.back().size) {
      joined.back().size *= next.size;
    } else {
      joined.push_back(next);
    }
  }
  return joined;
}

// Gives each dimension of size 1 the stride that it would have in a tensor of the same order. A stride of 0 there would
// be taken for an expansion.
void fill_unit_strides(const Tensor& view, Strides& strides) {
  const Strides channels_last = view.dim() > 2 ? channels_last_strides(view.sizes()) : Strides(view.strides());
  const bool is_channels_last = same_order(view.sizes(), strides, channels_last);
  for (int64_t d = view.dim() - 1; d >= 0; d--) {
    if (view.size(d) != 1) continue;
    if (is_channels_last) {
      strides[d] = channels_last[d];
    } else {
      strides[d] = d + 1 < view.dim() ? strides[d + 1] * view.size(d + 1) : 1;
    }
  }
}

}  // namespace

Strides channels_last_strides(at::IntArrayRef sizes) {
  Strides strides(sizes.size(), 1);
  uint64_t stride = std::max<int64_t>(sizes[1], 1);  // may wrap, for sizes that no allocation accepts
  for (size_t d = sizes.size() - 1; d >= 2; d--) {
    strides[d] = stride;
    stride *= std::max<int64_t>(sizes[d], 1);
  }
  strides[0] = stride;
  return strides;
}

Strides strides_in(at::IntArrayRef sizes, at::MemoryFormat format) {
  return format == at::MemoryFormat::Contiguous ? contiguous_strides(sizes) : channels_last_strides(sizes);
}

Strides suggested_strides(at::IntArrayRef sizes, const Tensor& model) {
  return strides_in(sizes, model.suggest_memory_format());
}

Strides preserved_strides(const Tensor& model) {
  if (model.is_non_overlapping_and_dense()) return Strides(model.strides());
  return Strides(at::IntArrayRef(at::infer_dense_strides(model.sizes(), model.strides())));
}

Strides pointwise_strides(at::ArrayRef<Tensor> operands) {
  const auto like_first = [&](const Tensor& t) { return t.is_contiguous() && t.sizes() == operands[0].sizes(); };
  if (std::ranges::all_of(operands, like_first)) return contiguous_strides(operands[0].sizes());
  // torch's iterator lays out a result on the meta device, which costs no memory.
  const BelowAutogradGuard below_autograd;
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false);
  config.check_all_same_device(false);
  config.declare_static_dtype_and_device(at::kFloat, at::kMeta);
  config.add_owned_output(Tensor());
  // The iterator asks for each operand's pointer, which would materialize a lazy tensor. It never reads through
  // those pointers, so a stand-in will do.
  for (const Tensor& operand : operands)
    config.add_owned_const_input(is_guarded(operand) ? stand_in(operand) : operand);
  return Strides(config.build().output().strides());
}

at::DimVector memory_order(at::IntArrayRef strides) {
  at::DimVector order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t d) { return strides[d]; });
  return order;
}

bool same_order(at::IntArrayRef sizes, at::IntArrayRef a, at::IntArrayRef b) {
  for (size_t d = 0; d < sizes.size(); d++) {
    if (sizes[d] != 1 && a[d] != b[d]) return false;
  }
  return true;
}

bool is_row_major(const Tensor& tensor) {
  int64_t outer_stride = INT64_MAX;
  for (int64_t d = 0; d < tensor.dim(); d++) {
    if (tensor.size(d) == 1 || tensor.stride(d) == 0) continue;
    if (tensor.stride(d) > outer_stride) return false;
    outer_stride = tensor.stride(d);
  }
  return tensor.suggest_memory_format() == at::MemoryFormat::Contiguous;
}

bool is_expanded(const Tensor& tensor) {
  for (int64_t d = 0; d < tensor.dim(); d++) {
    if (tensor.stride(d) == 0 && tensor.size(d) > 1) return true;
  }
  return false;
}

Tensor restrided(const Tensor& memory, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset) {
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage_of(memory)),
                                                           c10::DispatchKeySet(c10::DispatchKey::CPU), memory.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return result;
}

Tensor stand_in(const Tensor& model) {
  static const Tensor& empty = *new Tensor(at::detail::empty_cpu({0}, at::kFloat));
  return restrided(empty, model.sizes(), model.strides(), 0);
}

Tensor mapped_view(const Tensor& view, at::IntArrayRef strides, const Tensor& values) {
  if (view.dtype() != values.dtype() || view.numel() == 0 || view.storage_offset() >= values.numel()) return {};
  auto dimensions = storage_dimensions(values, strides);
  int64_t offset = values.storage_offset();
  for (StorageDimension& dimension : dimensions) {
    dimension.highest_index = view.storage_offset() / dimension.stride % dimension.size;
    offset += dimension.highest_index * dimension.actual_stride;
  }
  // Each dimension of the view has to step along one dimension of the storage, and must not run over its end.
  Strides actual_strides(view.dim(), 0);
  for (int64_t d = 0; d < view.dim(); d++) {
    const int64_t stride = view.stride(d);
    if (view.size(d) == 1 || stride == 0) continue;
    const auto along =
        std::ranges::find_if(dimensions, [&](const auto& each) { return stride < each.stride * each.size; });
    if (along == dimensions.end() || stride % along->stride != 0) return {};
    const int64_t step = stride / along->stride;
    along->highest_index += step * (view.size(d) - 1);
    if (along->highest_index >= along->size) return {};
    actual_strides[d] = step * along->actual_stride;
  }
  fill_unit_strides(view, actual_strides);
  return restrided(values, view.sizes(), actual_strides, offset);
}

}  // namespace mkldnn_ext
