#include "lazy/storage.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <mutex>

#include "diagnostics/report.h"
#include "lazy/guarded_tensor.h"
#include "lazy/scope.h"

namespace mkldnn_ext {
namespace {

struct Note {
  Strides strides;  // stock's, for the sizes of the recipe's operands
  Recipe recipe;
  Tensor evaluated = {};  // the recipe's values, if it is a formula that someone needed in memory
  std::shared_ptr<const Parts> parts = nullptr;  // if these hold the values, the recipe has only their shape

  at::IntArrayRef sizes() const { return recipe.main.data.sizes(); }

  bool is_all_of(const Tensor& tensor) const {
    return tensor.sizes() == sizes() && tensor.dtype() == recipe.main.data.dtype() && tensor.storage_offset() == 0 &&
           same_order(sizes(), tensor.strides(), strides);
  }

  void join() {
    if (!parts) return;
    const Trace trace("cat", "apply", "fused", parts->shape());
    recipe = {{parts->joined()}};
    parts.reset();
  }

  const Tensor& values() {
    join();
    if (!recipe.is_formula()) return recipe.main.data;
    if (evaluated.defined()) return evaluated;
    evaluated = recipe.evaluate(/*in_place=*/true);
    // A formula is worth keeping for the fusions of the backward pass, but not if it alone keeps its source alive.
    if (!recipe.has_residual() && !evaluated.is_same(recipe.main.data)) return evaluated;
    recipe = {{std::exchange(evaluated, {})}};
    return recipe.main.data;
  }

  // Forgets all but the values.
  Operand& flatten() {
    values();
    recipe = {{evaluated.defined() ? std::exchange(evaluated, {}) : std::move(recipe.main.data)}};
    return recipe.main;
  }

  // The values at stock's strides, at the start of a storage of their own.
  Tensor close() {
    const Operand& memory = flatten();
    if (memory.is_sole_owner() && same_order(sizes(), memory.data.strides(), strides) &&
        memory.data.nbytes() == memory.data.storage().nbytes()) {
      return memory.data;
    }
    const Trace trace("contiguous", in_backward() ? "backward" : "forward", "copy", memory.data,
                      "the values are needed in stock's order");
    return reordered(memory.data, strides);
  }
};

class DeferredStorage final : public GuardedStorage {
 public:
  DeferredStorage(Note given, size_t bytes)
      : GuardedStorage(use_byte_size_t(), static_cast<int64_t>(bytes), c10::DataPtr(nullptr, at::kCPU),
                       c10::GetCPUAllocator(), /*resizable=*/true),
        note(std::move(given)) {
    refuse_pointer();
  }

  bool materialize() override {
    const std::lock_guard lock(mutex);
    if (!note) return true;
    set_data_ptr_noswap(note->close().storage().set_data_ptr({}));
    note.reset();
    clear_data_ptr_access_error_msg_();
    closed_ = true;
    return true;
  }

  bool is_current() override { return closed_; }

  std::shared_ptr<void> inspection() override {
    const std::lock_guard lock(mutex);
    if (inspections_++ == 0) clear_data_ptr_access_error_msg_();
    // A strong reference would hide from a kernel that it holds the last one.
    const c10::weak_intrusive_ptr weak(c10::intrusive_ptr<DeferredStorage>::reclaim_copy(this));
    return {nullptr, [weak](void*) {
              if (const auto self = weak.lock()) self->end_inspection();
            }};
  }

  void release_resources() override {
    note.reset();
    GuardedStorage::release_resources();
  }

  std::recursive_mutex mutex;
  std::optional<Note> note;

 private:
  void refuse_pointer() {
    release_data_and_set_meta_custom_data_ptr_error_msg_(
        "torch_mkldnn_ext: native code asked a storage for its memory before the values were written. Take the pointer "
        "from the tensor, with const_data_ptr() or data_ptr(), or do so once in Python beforehand.");
  }

  void end_inspection() {
    const std::lock_guard lock(mutex);
    if (--inspections_ == 0 && note) refuse_pointer();
  }

  std::atomic<bool> closed_ = false;
  int inspections_ = 0;
};

// A tensor's note, if it has one, locked.
class OpenNote {
 public:
  explicit OpenNote(const Tensor& tensor) : storage_(dynamic_cast<DeferredStorage*>(guarded_storage(tensor))) {
    if (storage_) lock_ = std::unique_lock(storage_->mutex);
  }
  explicit operator bool() const { return storage_ && storage_->note; }
  Note& operator*() const { return *storage_->note; }
  Note* operator->() const { return &*storage_->note; }

 private:
  DeferredStorage* storage_;
  std::unique_lock<std::recursive_mutex> lock_;
};

Tensor tensor_with(Note note) {
  const at::DimVector sizes(note.sizes());
  const Strides strides = note.strides;
  const auto dtype = note.recipe.main.data.dtype();
  const size_t bytes = note.recipe.main.data.nbytes();
  if (!may_be_lazy() || bytes == 0) return restrided(note.close(), sizes, strides, 0);

  c10::Storage storage(c10::make_intrusive<DeferredStorage>(std::move(note), bytes));
  Tensor tensor = guarded_tensor(std::move(storage), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  watch(tensor);
  return tensor;
}

// The formula for a view that keeps some of the channels and all else, unless the values have been computed.
std::optional<Operand> formula_of_channels(const Tensor& view, const Note& note) {
  const Operand& whole = note.recipe.main;
  if (!whole.affine || note.recipe.has_residual() || note.evaluated.defined() || view.dim() != whole.data.dim() ||
      view.dtype() != whole.data.dtype() || view.numel() == 0 || note.strides[1] == 0) {
    return std::nullopt;
  }
  at::DimVector sizes(view.sizes());
  const int64_t first = view.storage_offset() / note.strides[1], count = std::exchange(sizes[1], note.sizes()[1]);
  const bool is_slice = sizes == note.sizes() && same_order(view.sizes(), view.strides(), note.strides) &&
                        view.storage_offset() == first * note.strides[1] && first + count <= sizes[1];
  return is_slice ? std::optional(whole.slice(first, count)) : std::nullopt;
}

template <class T>
void read_values(const Tensor& tensor, int64_t channels, float* to) {
  const T* from = tensor.const_data_ptr<T>();
  const int64_t step = tensor.numel() == 1 ? 0 : 1;
  for (int64_t c = 0; c < channels; c++) to[c] = from[c * step];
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
  return storage && typeid(*storage) != typeid(c10::StorageImpl) ? dynamic_cast<GuardedStorage*>(storage) : nullptr;
}

void materialize(const Tensor& tensor) {
  GuardedStorage* storage = guarded_storage(tensor);
  if ((!storage || storage->materialize()) && is_guarded(tensor)) remove_keys(tensor, kOurKeys);
}

Tensor deferred(Recipe recipe, at::IntArrayRef strides) {
  const bool borrowed = recipe.main.borrowed || recipe.residual.borrowed;
  if (borrowed) recipe = {{recipe.is_formula() ? recipe.evaluate() : reordered(recipe.main.data, strides)}};
  return tensor_with({Strides(strides), std::move(recipe)});
}

Tensor deferred(std::shared_ptr<const Parts> parts, at::IntArrayRef strides) {
  Note note{Strides(strides), {{parts->shape()}}, {}, parts};
  if (!parts->may_stay_apart()) note.join();
  return tensor_with(std::move(note));
}

Tensor presented(Tensor values, at::IntArrayRef strides) {
  if (values.is_contiguous() && same_order(values.sizes(), values.strides(), strides))
    return restrided(values, values.sizes(), strides, values.storage_offset());
  Recipe recipe{{std::move(values)}};
  return deferred(std::move(recipe), strides);
}

bool is_lazy(const Tensor& tensor) { return static_cast<bool>(OpenNote(tensor)); }

std::optional<Recipe> recipe_of(const Tensor& tensor) {
  const OpenNote note(tensor);
  if (!note || !note->is_all_of(tensor)) return std::nullopt;
  note->join();
  return note->recipe;
}

std::shared_ptr<const Parts> parts_of(const Tensor& tensor) {
  const OpenNote note(tensor);
  return note && note->is_all_of(tensor) ? note->parts : nullptr;
}

void rewrite(const Tensor& tensor, Recipe recipe) {
  const OpenNote note(tensor);
  TORCH_CHECK(note, "a tensor was written in place while another thread was using it");
  if (recipe.main.borrowed || recipe.residual.borrowed) recipe = {{recipe.evaluate()}};
  note->recipe = std::move(recipe);
  note->evaluated.reset();
  note->parts.reset();
}

Operand memory_of(const Tensor& tensor) {
  if (const OpenNote note(tensor); note) {
    if (note->is_all_of(tensor)) return {note->values()};
    if (Tensor view = mapped_view(tensor, note->strides, note->values()); view.defined()) return {std::move(view)};
  }
  materialize(tensor);
  check_allocated(tensor);
  return {restrided(tensor, tensor.sizes(), tensor.strides(), tensor.storage_offset()), nullptr, {}, true};
}

Operand operand_of(const Tensor& tensor) {
  const auto recipe = recipe_of(tensor);
  if (recipe && !recipe->has_residual()) return recipe->main;
  if (const OpenNote note(tensor); note) {
    if (auto formula = formula_of_channels(tensor, *note)) return *std::move(formula);
  }
  return memory_of(tensor);
}

bool write_in_place(const Tensor& tensor, const std::function<void(const Tensor&)>& write) {
  const OpenNote note(tensor);
  if (!note || tensor.numel() != note->recipe.main.data.numel() || !tensor.is_non_overlapping_and_dense()) return false;
  Operand& memory = note->flatten();
  if (!memory.is_sole_owner()) {
    const Tensor& shared = memory.data;
    const bool expanded = std::ranges::count(shared.strides(), 0) > 0 && shared.dim() > 2;
    memory = {reordered(shared, expanded ? channels_last_strides(shared.sizes()) : preserved_strides(shared))};
  }
  const Tensor view = mapped_view(tensor, note->strides, memory.data);
  if (view.defined()) write(view);
  return view.defined();
}

bool lies_channels_last(const Tensor& tensor, bool sliced) {
  if (tensor.dim() < 2) return false;
  Tensor memory = tensor;
  if (const OpenNote note(tensor); note) {
    const Tensor& data = note->recipe.main.data;
    const Tensor order =
        note->recipe.is_formula() ? restrided(data, data.sizes(), channels_last_strides(data.sizes()), 0) : data;
    if (Tensor view = mapped_view(tensor, note->strides, order); view.defined()) memory = std::move(view);
  }
  return sliced ? pixel_pitch(memory) != 0 : is_channels_last(memory);
}

std::vector<float> channel_values(const Tensor& tensor, int64_t channels) {
  std::vector<float> values(channels + kernels::kChannelSlack);
  const Tensor memory = as_contiguous(values_of(tensor));
  (tensor.scalar_type() == at::kFloat ? read_values<float> : read_values<at::BFloat16>)(memory, channels,
                                                                                        values.data());
  return values;
}

std::vector<float> channel_values_or(const Tensor& tensor, int64_t channels, float missing) {
  if (tensor.defined()) return channel_values(tensor, channels);
  std::vector<float> values(channels + kernels::kChannelSlack);
  std::fill_n(values.begin(), channels, missing);
  return values;
}

Tensor matrix_of(const Tensor& tensor, int64_t width) {
  const Tensor values = as_contiguous(values_of(tensor));
  return restrided(values, {tensor.numel() / width, width}, {width, 1}, values.storage_offset());
}

}  // namespace mkldnn_ext
