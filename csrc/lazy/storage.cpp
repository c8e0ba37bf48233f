#include "lazy/storage.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <mutex>

#include "diagnostics/report.h"
#include "lazy/guarded_tensor.h"
#include "lazy/retention.h"
#include "lazy/scope.h"

namespace mkldnn_ext {
namespace {

struct Contents {
  Strides strides;  // stock's, for the expression's sizes
  Expression expression;

  at::IntArrayRef sizes() const { return expression->sizes(); }

  bool is_all_of(const Tensor& tensor) const {
    return tensor.sizes() == sizes() && tensor.scalar_type() == expression->dtype && tensor.storage_offset() == 0 &&
           same_order(sizes(), tensor.strides(), strides);
  }

  // The channels that a view keeps, if it keeps all else.
  std::optional<kernels::Range> channels_in(const Tensor& view) const {
    if (view.dim() != std::ssize(sizes()) || view.dim() < 2 || view.scalar_type() != expression->dtype ||
        view.numel() == 0 || strides[1] == 0) {
      return std::nullopt;
    }
    at::DimVector others(view.sizes());
    const kernels::Range own{view.storage_offset() / strides[1], std::exchange(others[1], sizes()[1])};
    const bool is_slice = others == sizes() && same_order(view.sizes(), view.strides(), strides) &&
                          view.storage_offset() == own.first * strides[1] && own.end() <= sizes()[1];
    return is_slice ? std::optional(own) : std::nullopt;
  }

  // Whether the values are a buffer that may be overwritten or given away.
  bool owns(const Tensor& memory) const { return expression.use_count() == 1 && is_sole_owner(memory, /*others=*/1); }

  // The values at stock's strides, at the start of a storage of their own.
  Tensor in_stock_order() const {
    const Tensor memory = materialized(expression);
    if (owns(memory) && same_order(sizes(), memory.strides(), strides)) return memory;
    const Trace trace("contiguous", in_backward() ? "backward" : "forward", "copy", memory,
                      "the values are needed in stock's order");
    return reordered(memory, strides);
  }
};

class LazyStorage final : public GuardedStorage {
 public:
  LazyStorage(Contents given, size_t bytes)
      : GuardedStorage(use_byte_size_t(), static_cast<int64_t>(bytes), c10::DataPtr(nullptr, at::kCPU),
                       c10::GetCPUAllocator(), /*resizable=*/true),
        contents(std::move(given)) {
    refuse_pointer();
  }

  bool materialize() override {
    const std::lock_guard lock(mutex);
    if (!contents) return true;
    set_data_ptr_noswap(contents->in_stock_order().storage().set_data_ptr({}));
    contents.reset();
    clear_data_ptr_access_error_msg_();
    is_materialized_ = true;
    return true;
  }

  bool is_current() override { return is_materialized_; }

  std::shared_ptr<void> inspection() override {
    const std::lock_guard lock(mutex);
    if (inspections_++ == 0) clear_data_ptr_access_error_msg_();
    // A strong reference would hide from a kernel that it holds the last one.
    const c10::weak_intrusive_ptr weak(c10::intrusive_ptr<LazyStorage>::reclaim_copy(this));
    return {nullptr, [weak](void*) {
              if (const auto self = weak.lock()) self->end_inspection();
            }};
  }

  void release_resources() override {
    contents.reset();
    GuardedStorage::release_resources();
  }

  std::recursive_mutex mutex;
  std::optional<Contents> contents;

 private:
  void refuse_pointer() {
    release_data_and_set_meta_custom_data_ptr_error_msg_(
        "torch_mkldnn_ext: native code asked a storage for its memory before the values were written. Take the pointer "
        "from the tensor, with const_data_ptr() or data_ptr(), or do so once in Python beforehand.");
  }

  void end_inspection() {
    const std::lock_guard lock(mutex);
    if (--inspections_ == 0 && contents) refuse_pointer();
  }

  std::atomic<bool> is_materialized_ = false;
  int inspections_ = 0;
};

// Every operator asks several times, and dynamic_cast is slow.
LazyStorage* as_lazy(c10::StorageImpl* storage) {
  return storage && &typeid(*storage) == &typeid(LazyStorage) ? static_cast<LazyStorage*>(storage) : nullptr;
}

// What a tensor's storage holds, if it is lazy, locked.
class LockedContents {
 public:
  explicit LockedContents(const Tensor& tensor) : storage_(as_lazy(storage_of(tensor).unsafeGetStorageImpl())) {
    if (storage_) lock_ = std::unique_lock(storage_->mutex);
  }
  explicit operator bool() const { return storage_ && storage_->contents; }
  Contents* operator->() const { return &*storage_->contents; }

 private:
  LazyStorage* storage_;
  std::unique_lock<std::recursive_mutex> lock_;
};

// Computes whatever reads a user's memory, before that can change.
Expression owned(Expression expression) {
  if (!is_borrowed(expression)) return expression;
  const Tensor memory = memory_if_any(expression);
  return memory.defined() ? buffer(reordered(memory, preserved_strides(memory)))
                          : (materialized(expression), expression);
}

}  // namespace

void check_allocated(const Tensor& tensor) {
  if (tensor.numel() == 0) return;
  const size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(storage_of(tensor).nbytes() >= needed, "a tensor of size ", tensor.sizes(), " needs ", needed,
              " bytes, but its storage has been resized to ", storage_of(tensor).nbytes());
}

GuardedStorage* guarded_storage(const c10::Storage& handle) {
  c10::StorageImpl* storage = handle.unsafeGetStorageImpl();
  if (LazyStorage* const lazy = as_lazy(storage)) return lazy;
  return storage && typeid(*storage) != typeid(c10::StorageImpl) ? dynamic_cast<GuardedStorage*>(storage) : nullptr;
}

void materialize(const Tensor& tensor) {
  GuardedStorage* storage = guarded_storage(tensor);
  if ((!storage || storage->materialize()) && is_guarded(tensor)) remove_keys(tensor, kOurKeys);
}

Tensor lazy(Expression expression, at::IntArrayRef strides) {
  Contents contents;
  contents.strides.assign(strides.begin(), strides.end()), contents.expression = owned(std::move(expression));
  const at::IntArrayRef sizes = contents.sizes();
  const auto dtype = c10::scalarTypeToTypeMeta(contents.expression->dtype);
  const size_t bytes = c10::multiply_integers(sizes) * dtype.itemsize();
  if (!may_be_lazy() || bytes == 0) return restrided(contents.in_stock_order(), sizes, strides, 0);

  note_retention(contents.expression);
  Tensor tensor = guarded_tensor(c10::Storage(c10::make_intrusive<LazyStorage>(std::move(contents), bytes)), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  watch(tensor);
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
  contents->expression = owned(contents->expression);
  note_retention(contents->expression);
}

Expression expression_of(const Tensor& tensor) {
  if (const LockedContents contents(tensor); contents) {
    const Expression& whole = contents->expression;
    if (at::GradMode::is_enabled()) whole->recorded_reads++;
    if (contents->is_all_of(tensor)) return whole;
    const auto channels = contents->channels_in(tensor);
    if (Expression part = channels ? channels_of(whole, *channels) : nullptr) return part;
    if (Tensor view = mapped_view(tensor, contents->strides, materialized(whole)); view.defined())
      return buffer(std::move(view));
  }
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
    const bool is_image = is_expanded(memory) && memory.dim() > 2;
    memory = reordered(memory, is_image ? channels_last_strides(memory.sizes()) : preserved_strides(memory));
  }
  contents->expression = buffer(memory);  // without the facts about the old values
  const Tensor view = mapped_view(tensor, contents->strides, memory);
  if (view.defined()) write(view);
  return view.defined();
}

bool lies_channels_last(const Tensor& tensor, bool sliced) {
  if (tensor.dim() < 2) return false;
  Tensor memory = tensor;
  if (const LockedContents contents(tensor); contents) {
    const Grid& grid = contents->expression->grid;
    Tensor order = memory_if_any(contents->expression);
    if (!order.defined() && tensor.scalar_type() == contents->expression->dtype)
      order = restrided(tensor, grid.sizes, grid.strides(), 0);
    if (Tensor view = order.defined() ? mapped_view(tensor, contents->strides, order) : order; view.defined())
      memory = std::move(view);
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
