#include "lazy/storage.h"

#include <ATen/EmptyTensor.h>

#include "lazy/guarded_tensor.h"
#include "lazy/lifetime.h"
#include "lazy/retention.h"
#include "lazy/scope.h"

namespace mkldnn_ext {
namespace {

// Locks a tensor's storage and gives access to its contents. It converts to false if the tensor is not lazy.
class LockedContents {
 public:
  explicit LockedContents(const Tensor& tensor) : storage_(as_lazy(storage_of(tensor).unsafeGetStorageImpl())) {
    if (storage_) lock_ = std::unique_lock(storage_->mutex);
  }
  explicit operator bool() const { return storage_ && storage_->contents; }
  LazyContents* operator->() const { return &*storage_->contents; }

 private:
  LazyStorage* storage_;
  std::unique_lock<std::recursive_mutex> lock_;
};

// Returns the same values in a form that reads no user's memory, since that may change once the operator returns.
Expression without_borrowing(Expression expression) {
  if (!is_borrowed(expression)) return expression;
  const Tensor memory = memory_if_any(expression);
  if (memory.defined()) return buffer(reordered(memory, preserved_strides(memory)));
  materialized(expression);
  return expression;
}

}  // namespace

void check_allocated(const Tensor& tensor) {
  if (tensor.numel() == 0) return;
  const size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(storage_of(tensor).nbytes() >= needed, "a tensor of size ", tensor.sizes(), " needs ", needed,
              " bytes, but its storage has been resized to ", storage_of(tensor).nbytes());
}

Tensor lazy(Expression expression, at::IntArrayRef strides) {
  LazyContents contents;
  contents.strides.assign(strides.begin(), strides.end());
  contents.expression = without_borrowing(std::move(expression));
  const at::IntArrayRef sizes = contents.sizes();
  const auto dtype = c10::scalarTypeToTypeMeta(contents.expression->dtype);
  const size_t bytes = c10::multiply_integers(sizes) * dtype.itemsize();
  if (!may_be_lazy() || bytes == 0) return restrided(contents.in_stock_order(), sizes, strides, 0);

  note_retention(contents.expression);
  c10::Storage storage(c10::make_intrusive<LazyStorage>(std::move(contents), bytes));
  Tensor tensor = guarded_tensor(std::move(storage), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  track_until_pass_ends(tensor);
  return tensor;
}

Tensor presented(Tensor values, at::IntArrayRef strides) {
  if (values.is_contiguous() && same_order(values.sizes(), values.strides(), strides))
    return restrided(values, values.sizes(), strides, values.storage_offset());
  return lazy(std::move(values), strides);
}

bool is_lazy(const Tensor& tensor) { return static_cast<bool>(LockedContents(tensor)); }

bool is_whole(const Tensor& tensor) {
  const LockedContents contents(tensor);
  return contents && contents->is_all_of(tensor);
}

bool is_unevaluated(const Tensor& tensor) {
  const LockedContents contents(tensor);
  return contents && !memory_if_any(contents->expression).defined();
}

void rewrite(const Tensor& tensor, Expression expression) {
  const LockedContents contents(tensor);
  TORCH_CHECK(contents, "a tensor was written in place while another thread was using it");
  contents->strides.assign(tensor.strides().begin(), tensor.strides().end());
  contents->expression = std::move(expression);  // first, so that the old values' memory is free to take the new ones
  contents->expression = without_borrowing(contents->expression);
  note_retention(contents->expression);
}

Expression expression_of(const Tensor& tensor) {
  if (const LockedContents contents(tensor); contents) {
    const Expression& whole = contents->expression;
    if (at::GradMode::is_enabled()) whole->recorded_reads++;
    if (contents->is_all_of(tensor)) return whole;
    if (const auto channels = contents->channels_in(tensor)) {
      if (Expression slice = channels_of(whole, *channels)) return slice;
    }
    Tensor view = mapped_view(tensor, contents->strides, materialized(whole));
    if (view.defined()) return buffer(std::move(view));
  }
  // The tensor is not lazy, or it is a view that no strides describe on the buffer.
  materialize(tensor);
  check_allocated(tensor);
  return buffer(restrided(tensor, tensor.sizes(), tensor.strides(), tensor.storage_offset()), /*borrowed=*/true);
}

bool write_in_place(const Tensor& tensor, const std::function<void(const Tensor&)>& write) {
  const LockedContents contents(tensor);
  if (!contents || tensor.numel() != contents->expression->grid.numel() || !tensor.is_non_overlapping_and_dense())
    return false;
  Tensor memory = materialized(contents->expression);
  if (!contents->owns(memory)) {
    // An expanded buffer has no order to preserve, so its copy gets the one that our kernels read.
    const bool is_expanded_image = is_expanded(memory) && memory.dim() > 2;
    memory = reordered(memory, is_expanded_image ? channels_last_strides(memory.sizes()) : preserved_strides(memory));
  }
  contents->expression = buffer(memory);  // a new node, which drops the facts about the old values
  const Tensor view = mapped_view(tensor, contents->strides, memory);
  if (view.defined()) write(view);
  return view.defined();
}

bool lies_channels_last(const Tensor& tensor, bool sliced) {
  if (tensor.dim() < 2) return false;
  Tensor memory = tensor;
  if (const LockedContents contents(tensor); contents) {
    const Grid& grid = contents->expression->grid;
    // Only strides matter here. An expression without memory stands for the buffer that it would be written to.
    Tensor values = memory_if_any(contents->expression);
    if (!values.defined() && tensor.scalar_type() == contents->expression->dtype)
      values = restrided(tensor, grid.sizes, grid.strides(), 0);
    Tensor view = values.defined() ? mapped_view(tensor, contents->strides, values) : Tensor();
    if (view.defined()) memory = std::move(view);
  }
  return sliced ? pixel_pitch(memory) != 0 : is_channels_last(memory);
}

std::vector<float> channel_values(const Tensor& tensor, int64_t channels, float missing) {
  std::vector<float> values(channels + kernels::kChannelSlack);
  const Tensor memory = tensor.defined() ? as_contiguous(values_of(tensor)) : tensor;
  if (!memory.defined()) {
    std::fill_n(values.begin(), channels, missing);
  } else if (memory.scalar_type() == at::kFloat) {
    std::copy_n(memory.const_data_ptr<float>(), channels, values.begin());
  } else {
    std::copy_n(memory.const_data_ptr<at::BFloat16>(), channels, values.begin());
  }
  return values;
}

Tensor matrix_of(const Tensor& tensor, int64_t width) {
  const Tensor values = as_contiguous(values_of(tensor));
  return restrided(values, {tensor.numel() / width, width}, {width, 1}, values.storage_offset());
}

}  // namespace mkldnn_ext
