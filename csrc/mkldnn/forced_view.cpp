#include "mkldnn/forced_view.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include <atomic>
#include <mutex>

#include "diagnostics/report.h"
#include "lazy/extension_node.h"
#include "lazy/guarded_tensor.h"
#include "lazy/storage.h"
#include "runtime/fork_safe_mutex.h"
#include "runtime/pool.h"

namespace mkldnn_ext {
namespace {

namespace autograd = torch::autograd;

class StagingStorage;

// A storage is lent from the moment that someone takes a writable pointer to it. This list keeps the lent ones alive
// until their last write has been copied back. It is never destroyed, since Python may leave threads running at exit.
ForkSafeMutex lent_mutex;
auto& lent_storages = *new std::vector<c10::intrusive_ptr<StagingStorage>>;
std::atomic<bool> any_lent{false};

void add_to_lent(c10::intrusive_ptr<StagingStorage> storage) {
  const std::lock_guard lock(lent_mutex);
  lent_storages.push_back(std::move(storage));
  any_lent = true;
}

// Counts the calls of flush_raw_writes, and so the operators that may have written to a source.
thread_local uint64_t operators_run = 0;

// The storage of a forced view: a contiguous copy of the source's values. While it is lent, it keeps a snapshot of that
// copy, and detects a write by comparing the two.
class StagingStorage final : public GuardedStorage {
 public:
  StagingStorage(Tensor source, Tensor memory)
      : GuardedStorage(use_byte_size_t(), static_cast<int64_t>(memory.nbytes()),
                       c10::DataPtr(memory.mutable_data_ptr(), at::kCPU), c10::GetCPUAllocator(), /*resizable=*/false),
        source_(std::move(source)),
        memory_(std::move(memory)) {
    set_materializer(&lend);
  }

  const Tensor& source() const { return source_; }

  bool is_lent() {
    const std::lock_guard lock(mutex_);
    return snapshot_.defined();
  }

  // Brings the memory and the source into agreement. If the memory has been written, it wins.
  bool materialize() override {
    const std::lock_guard lock(mutex_);
    const Trace trace("view", "forward", "copy", source_, "the strides allow no such view");
    const LayoutCopy counted(memory_);
    if (is_written()) {
      copy_back();
    } else {
      copy_values(values_of(source_), memory_);
      if (snapshot_.defined()) copy_values(memory_, snapshot_);
    }
    was_lent_before_operator_ = snapshot_.defined();
    filled_at_ = now();
    return false;
  }

  // A kernel's threads may be writing to the memory, so none of them refills it.
  bool is_current() override {
    const std::lock_guard lock(mutex_);
    return at::in_parallel_region() || filled_at_ == now();
  }

  // The loan ends here if this operator began it, and has kept no pointer.
  void after_operator(bool may_keep_pointer) override {
    const std::lock_guard lock(mutex_);
    if (is_written()) copy_back();
    if (may_keep_pointer || was_lent_before_operator_ || !snapshot_.defined()) return;
    snapshot_.reset();
    if (!has_materializer()) set_materializer(&lend);
  }

  void release_resources() override {
    source_.reset();
    memory_.reset();
    snapshot_.reset();
    GuardedStorage::release_resources();
  }

 private:
  // The source cannot have changed between two equal moments.
  struct Moment {
    uint64_t operators_run = 0;
    int64_t source_version = 0;
    bool operator==(const Moment&) const = default;
  };

  Moment now() const {
    if (source_.is_inference()) return {operators_run, 0};  // an inference tensor has no version
    return {operators_run, source_.unsafeGetTensorImpl()->version_counter().current_version()};
  }

  // torch calls this when someone asks for a writable pointer, and then removes the hook.
  static void lend(c10::StorageImpl* storage) {
    auto* self = static_cast<StagingStorage*>(storage);
    {
      const std::lock_guard lock(self->mutex_);
      self->materialize();
      self->snapshot_ = reordered(self->memory_, self->memory_.strides());
    }
    add_to_lent(c10::intrusive_ptr<StagingStorage>::reclaim_copy(self));
  }

  bool is_written() const {
    return snapshot_.defined() &&
           std::memcmp(snapshot_.const_data_ptr(), memory_.const_data_ptr(), memory_.nbytes()) != 0;
  }

  void copy_back() {
    const BelowAutogradGuard below_autograd;
    source_.copy_(memory_);
    copy_values(memory_, snapshot_);
  }

  std::recursive_mutex mutex_;
  Tensor source_;
  Tensor memory_;    // contiguous, with the sizes of `source_`
  Tensor snapshot_;  // while the storage is lent: `memory_` as it was when it last agreed with the source
  bool was_lent_before_operator_ = false;
  Moment filled_at_;
};

struct ForcedViewBackward final : ExtensionNode {
  at::DimVector sizes;

  std::string name() const override { return "mkldnn_ext::view_backward"; }
  autograd::variable_list apply(autograd::variable_list&& grads) override {
    return {grads[0].defined() ? grads[0].reshape(sizes) : Tensor()};
  }
};

// After a write through a view, autograd takes the same view of the base's gradient.
struct ReplayView final : autograd::ViewFunc {
  at::DimVector sizes;

  explicit ReplayView(at::IntArrayRef given) : sizes(given) {}
  Tensor operator()(const Tensor& base) const override {
    return is_ordinary(base) && !base.is_contiguous() ? forced_view(base, sizes) : base.view(sizes);
  }
  std::unique_ptr<ViewFunc> clone_and_set(std::optional<std::vector<c10::SymInt>>,
                                          std::optional<std::vector<Tensor>>) const override {
    return std::make_unique<ReplayView>(sizes);
  }
};

// Autograd allows a write to a view only if the view was made in the default mode.
autograd::CreationMeta current_creation_mode() {
  if (c10::InferenceMode::is_enabled()) return autograd::CreationMeta::INFERENCE_MODE;
  return at::GradMode::is_enabled() ? autograd::CreationMeta::DEFAULT : autograd::CreationMeta::NO_GRAD_MODE;
}

}  // namespace

Tensor forced_view(const Tensor& source, at::IntArrayRef sizes) {
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  c10::Storage storage(
      c10::make_intrusive<StagingStorage>(source.tensor_data(), pooled(source.sizes(), source.scalar_type())));
  Tensor view = with_guarded_impl(at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, std::move(storage), source.key_set() | kOurKeys, source.dtype()));
  view.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const at::DimVector source_sizes(source.sizes());
  const auto undo_view = [source_sizes](const Tensor& t) { return t.reshape(source_sizes); };
  view = autograd::as_view(source, view, /*is_bw_differentiable=*/true, /*is_fw_differentiable=*/true,
                           std::make_unique<ReplayView>(sizes), undo_view, current_creation_mode());
  if (at::GradMode::is_enabled() && source.requires_grad()) {
    const auto node = c10::make_intrusive<ForcedViewBackward>();
    node->sizes = source_sizes;
    node->set_next_edges(autograd::collect_next_edges(source));
    autograd::impl::set_gradient_edge(view, {node, node->add_input_metadata(view)});
  }
  materialize(view);
  return view;
}

Tensor forced_source(const Tensor& tensor) {
  const auto* storage = dynamic_cast<const StagingStorage*>(guarded_storage(tensor));
  return storage ? storage->source() : Tensor();
}

void flush_raw_writes() {
  operators_run++;
  if (!any_lent.load(std::memory_order_relaxed)) return;
  std::vector<c10::intrusive_ptr<StagingStorage>> storages;
  {
    const std::lock_guard lock(lent_mutex);
    storages.swap(lent_storages);
    any_lent = false;
  }
  for (const auto& storage : storages) {
    if (!storage->is_lent()) continue;
    storage->materialize();
    const bool has_tensors = storage.use_count() > 1;  // without any, its pointer can no longer be in use
    if (has_tensors) add_to_lent(storage);
  }
}

}  // namespace mkldnn_ext
