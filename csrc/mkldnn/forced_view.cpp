#include "mkldnn/forced_view.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include <atomic>
#include <mutex>

#include "diagnostics/report.h"
#include "lazy/guarded_tensor.h"
#include "lazy/own_node.h"
#include "lazy/storage.h"
#include "runtime/fork_safe_mutex.h"
#include "runtime/pool.h"

namespace mkldnn_ext {
namespace {

namespace autograd = torch::autograd;

class StagingStorage;

// Those whose pointer is in someone's hands. They are kept until their last write has been passed on.
ForkSafeMutex lent_mutex;
auto& lent = *new std::vector<c10::intrusive_ptr<StagingStorage>>;  // outlives Python
std::atomic<bool> any_lent{false};

// Counts the calls of pass_on_raw_writes, and so the operators that may have written to a source.
thread_local uint64_t operators_run = 0;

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
    return before_.defined();
  }

  bool materialize() override {
    const std::lock_guard lock(mutex_);
    const Trace trace("view", "forward", "copy", source_, "the strides allow no such view");
    const LayoutCopy counted(memory_);
    if (!copy_back()) {
      copy_values(values_of(source_), memory_);
      if (before_.defined()) copy_values(memory_, before_);
    }
    kept_ = before_.defined();
    filled_at_ = now();
    return false;
  }

  // A kernel's threads may be writing to the memory, so none of them refills it.
  bool is_current() override {
    const std::lock_guard lock(mutex_);
    return at::in_parallel_region() || filled_at_ == now();
  }

  void used(bool released) override {
    const std::lock_guard lock(mutex_);
    copy_back();
    if (!released || kept_ || !before_.defined()) return;
    before_.reset();
    if (!has_materializer()) set_materializer(&lend);
  }

  void release_resources() override {
    source_.reset(), memory_.reset(), before_.reset();
    GuardedStorage::release_resources();
  }

 private:
  using Moment = std::pair<uint64_t, int64_t>;
  Moment now() const {
    return {operators_run,
            source_.is_inference() ? 0 : source_.unsafeGetTensorImpl()->version_counter().current_version()};
  }

  // Someone asks for a writable pointer.
  static void lend(c10::StorageImpl* storage) {
    auto* self = static_cast<StagingStorage*>(storage);
    {
      const std::lock_guard lock(self->mutex_);
      self->materialize();
      self->before_ = reordered(self->memory_, self->memory_.strides());
    }
    const std::lock_guard lock(lent_mutex);
    lent.emplace_back(c10::intrusive_ptr<StagingStorage>::reclaim_copy(self));
    any_lent = true;
  }

  bool copy_back() {
    if (!before_.defined() || !std::memcmp(before_.const_data_ptr(), memory_.const_data_ptr(), memory_.nbytes()))
      return false;
    const BelowAutogradGuard below_autograd;
    source_.copy_(memory_);
    copy_values(memory_, before_);
    return true;
  }

  std::recursive_mutex mutex_;
  Tensor source_, memory_;  // of the same sizes; `memory_` is contiguous
  Tensor before_;           // while the pointer is lent: what `memory_` last agreed on with the source
  bool kept_ = false;       // the pointer was lent before the current operator began
  Moment filled_at_;
};

struct ForcedViewBackward final : OwnNode {
  at::DimVector sizes;

  std::string name() const override { return "mkldnn_ext::view_backward"; }
  autograd::variable_list apply(autograd::variable_list&& grads) override {
    return {grads[0].defined() ? grads[0].reshape(sizes) : Tensor()};
  }
};

// After a write through a view, autograd takes the same view of the base's gradient.
struct Replay final : autograd::ViewFunc {
  at::DimVector sizes;

  explicit Replay(at::IntArrayRef given) : sizes(given) {}
  Tensor operator()(const Tensor& base) const override {
    return is_ordinary(base) && !base.is_contiguous() ? forced_view(base, sizes) : base.view(sizes);
  }
  std::unique_ptr<ViewFunc> clone_and_set(std::optional<std::vector<c10::SymInt>>,
                                          std::optional<std::vector<Tensor>>) const override {
    return std::make_unique<Replay>(sizes);
  }
};

}  // namespace

Tensor forced_view(const Tensor& source, at::IntArrayRef sizes) {
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  c10::Storage storage(
      c10::make_intrusive<StagingStorage>(source.tensor_data(), pooled(source.sizes(), source.scalar_type())));
  Tensor view = guarded(at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, std::move(storage),
                                                                 source.key_set() | kOurKeys, source.dtype()));
  view.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const at::DimVector source_sizes(source.sizes());
  const auto creation = c10::InferenceMode::is_enabled() ? autograd::CreationMeta::INFERENCE_MODE
                        : at::GradMode::is_enabled()     ? autograd::CreationMeta::DEFAULT
                                                         : autograd::CreationMeta::NO_GRAD_MODE;
  view = autograd::as_view(
      source, view, true, true, std::make_unique<Replay>(sizes),
      [source_sizes](const Tensor& t) { return t.reshape(source_sizes); }, creation);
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

void pass_on_raw_writes() {
  operators_run++;
  if (!any_lent.load(std::memory_order_relaxed)) return;
  std::vector<c10::intrusive_ptr<StagingStorage>> alive;
  {
    const std::lock_guard lock(lent_mutex);
    alive.swap(lent);
    any_lent = false;
  }
  for (const auto& storage : alive) {
    if (!storage->is_lent()) continue;
    storage->materialize();
    if (storage.use_count() == 1) continue;
    const std::lock_guard lock(lent_mutex);
    lent.emplace_back(storage);
    any_lent = true;
  }
}

}  // namespace mkldnn_ext
