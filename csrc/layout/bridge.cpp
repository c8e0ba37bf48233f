#include "layout/bridge.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <mutex>

#include "layout/descriptor.h"
#include "runtime/routes.h"

namespace mkldnn_ext {

namespace autograd = torch::autograd;

// torch's weak references keep a tensor's BackendMeta alive, and with it our memory. A cell is cleared instead.
struct WeakTensor::Cell {
  std::mutex mutex;
  c10::TensorImpl* impl;
};

namespace {

struct Owner : c10::BackendMeta {
  Tensor dense;    // without history
  bool described;  // stock's kernels can read the handle
  Tensor stock;    // the memory of an adopted tensor, which aliases made by stock still read
  Tensor base;     // of a view
  std::mutex mutex;
  std::vector<WeakTensor> views;
  std::shared_ptr<WeakTensor::Cell> cell;

  Owner(Tensor memory, bool readable, Tensor former = {})
      : dense(std::move(memory)), described(readable), stock(std::move(former)) {}

  ~Owner() override {
    if (!cell) return;
    const std::lock_guard lock(cell->mutex);
    cell->impl = nullptr;
  }

  // Called for `.data`, which shares memory but no history.
  c10::intrusive_ptr<c10::BackendMeta> clone(const c10::intrusive_ptr<c10::BackendMeta>&) const override {
    return c10::make_intrusive<Owner>(dense, described, stock);
  }
};

Owner* owner_of(const Tensor& mkldnn) { return dynamic_cast<Owner*>(mkldnn.unsafeGetTensorImpl()->get_backend_meta()); }

Tensor alias_with_version_of(const Tensor& dense, const Tensor& model) {
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  Tensor alias(
      dense.unsafeGetTensorImpl()->shallow_copy_and_detach(model.unsafeGetTensorImpl()->version_counter(), true));
  untag(alias);
  return alias;
}

// Makes new tensors inference tensors exactly if `model` is one.
struct InferenceLike : std::optional<c10::InferenceMode> {
  explicit InferenceLike(const Tensor& model) {
    if (model.is_inference() != c10::InferenceMode::is_enabled()) emplace(model.is_inference());
  }
};

Tensor wrap_values(const Tensor& dense) {
  settle(dense);
  const InferenceLike mode(dense);
  Tensor mkldnn = describe_to_onednn(dense);
  const bool described = mkldnn.defined();
  if (!described) mkldnn = placeholder_like(dense);
  c10::TensorImpl* impl = mkldnn.unsafeGetTensorImpl();
  impl->set_backend_meta(c10::make_intrusive<Owner>(alias_with_version_of(dense, dense), described));
  if (!dense.is_inference()) impl->set_version_counter(dense.unsafeGetTensorImpl()->version_counter());
  tag(mkldnn);
  return mkldnn;
}

Tensor unwrap_values(const Tensor& mkldnn) {
  if (const Owner* owner = owner_of(mkldnn)) return alias_with_version_of(owner->dense, mkldnn);
  const InferenceLike mode(mkldnn);
  return alias_with_version_of(copy_from_stock(mkldnn), mkldnn);
}

struct WrapBackward final : autograd::Node {
  std::string name() const override { return "mkldnn_ext::wrap_backward"; }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    if (!grads[0].defined() || !grads[0].is_mkldnn()) return {densified(grads[0])};
    const Unrouted unrouted;
    return {unwrap(grads[0])};
  }
};

struct UnwrapBackward final : autograd::Node {
  std::string name() const override { return "mkldnn_ext::unwrap_backward"; }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    if (!grads[0].defined()) return {Tensor()};
    const Unrouted unrouted;
    Tensor grad = densified(std::exchange(grads[0], {}));
    TORCH_CHECK(grad.has_storage() && !grad.key_set().has_any(c10::functorch_transforms_ks),
                "an MKLDNN tensor cannot take a batched gradient; differentiate with respect to a dense tensor");
    // torch keeps an MKLDNN gradient as a leaf's .grad without the checks that it makes for a dense one. It must share
    // no memory, and fused optimizers count on it to be ordered like the leaf.
    if (const auto* leaf = dynamic_cast<const autograd::AccumulateGrad*>(next_edge(0).function.get())) {
      const Owner* owner = owner_of(leaf->variable);
      const bool gapless = owner && owner->dense.is_non_overlapping_and_dense();
      const bool ordered = gapless ? grad.strides() == owner->dense.strides() : grad.is_contiguous();
      if (!ordered || grad.use_count() > 1 || grad.storage().use_count() > 1) {
        grad = (gapless ? pooled(grad.sizes(), owner->dense.strides(), grad.scalar_type())
                        : pooled(grad.sizes(), grad.scalar_type()))
                   .copy_(grad);
      }
    }
    return {wrap(grad.resolve_neg())};
  }
};

template <class Node>
void continue_history(const Tensor& from, const Tensor& to) {
  if (!at::GradMode::is_enabled() || !from.requires_grad()) return;
  auto node = c10::make_intrusive<Node>();
  node->set_next_edges(autograd::collect_next_edges(from));
  const uint32_t slot = node->add_input_metadata(to);
  autograd::impl::rebase_history(to, {std::move(node), slot});
}

Tensor same_view(const Tensor& root_dense, const Tensor& view) {
  const Tensor& model = owner_of(view)->dense;
  return root_dense.as_strided(model.sizes(), model.strides(), model.storage_offset());
}

// Points `mkldnn` at other memory or another shape, keeping its identity, history and relatives.
void repoint(const Tensor& mkldnn, const Tensor& dense) {
  c10::TensorImpl* impl = mkldnn.unsafeGetTensorImpl();
  const auto former = impl->get_backend_meta_intrusive_ptr();
  const Tensor fresh = wrap_values(dense);
  impl->shallow_copy_from(fresh.getIntrusivePtr());
  if (auto* owner = dynamic_cast<Owner*>(former.get())) {
    owner->dense = owner_of(fresh)->dense;
    owner->described = owner_of(fresh)->described;
    owner->stock = Tensor();
    impl->set_backend_meta(former);
  }
}

void publish(const Tensor& root, const Tensor& dense, bool new_history) {
  Owner* owner = owner_of(root);
  if (!owner || owner->stock.defined()) write_to_stock(dense, owner ? owner->stock : root);
  if (!new_history) return;
  continue_history<WrapBackward>(dense, root);
  if (!owner) return;
  const std::lock_guard lock(owner->mutex);
  for (const WeakTensor& weak : owner->views) {
    const Tensor view = weak.lock();
    if (view.defined() && root_of(view).is_same(root))
      continue_history<WrapBackward>(same_view(unwrap(root), view), view);
  }
}

}  // namespace

bool has_mkldnn_dtype(const Tensor& tensor) {
  return is_f32_or_bf16(tensor) || tensor.scalar_type() == at::kHalf || tensor.scalar_type() == at::kByte ||
         tensor.scalar_type() == at::kChar;
}

Tensor wrap(const Tensor& dense) {
  Tensor mkldnn = wrap_values(dense);
  continue_history<WrapBackward>(dense, mkldnn);
  return mkldnn;
}

Tensor unwrap(const Tensor& mkldnn) {
  Tensor dense = unwrap_values(mkldnn);
  continue_history<UnwrapBackward>(mkldnn, dense);
  return dense;
}

bool is_stock_owned(const Tensor& mkldnn) { return !owner_of(mkldnn); }

void adopt(const Tensor& mkldnn) {
  if (owner_of(mkldnn)) return;
  const Tensor stock = mkldnn.tensor_data();
  repoint(mkldnn, unwrap_values(mkldnn));
  owner_of(mkldnn)->stock = stock;
}

Tensor readable_by_stock(const Tensor& mkldnn) {
  const Owner* owner = owner_of(mkldnn);
  if (!owner || owner->described) return mkldnn;
  const Tensor copy = copy_to_stock(owner->dense);
  continue_history<WrapBackward>(unwrap(mkldnn), copy);
  return copy;
}

void link_view(const Tensor& view, const Tensor& parent) {
  const Tensor root = owner_of(view)->base = root_of(parent);
  Owner* owner = owner_of(root);
  const std::lock_guard lock(owner->mutex);
  if (owner->views.size() == owner->views.capacity()) {
    std::erase_if(owner->views, [](const WeakTensor& weak) { return !weak.lock().defined(); });
    owner->views.reserve(2 * owner->views.size());
  }
  owner->views.emplace_back(view);
}

void unlink_view(const Tensor& view) {
  if (Owner* owner = owner_of(view)) owner->base = Tensor();
}

Tensor root_of(const Tensor& tensor) {
  if (!tensor.is_mkldnn()) return tensor.is_view() ? Tensor(tensor._base()) : tensor;
  const Owner* owner = owner_of(tensor);
  const Owner* base = owner && owner->base.defined() ? owner_of(owner->base) : nullptr;
  return base && base->dense.is_alias_of(owner->dense) ? owner->base : tensor;  // `.data =` may have parted them
}

Write::Write(const Tensor& target) : target_(target), dense_(target) {
  if (!target.is_mkldnn()) return;
  root_ = root_of(target);
  for (const Tensor* tensor : {&target_, &root_}) {
    TORCH_CHECK(!at::GradMode::is_enabled() || !tensor->requires_grad() || !tensor->is_leaf(),
                tensor == &target_ ? "a" : "a view of a",
                " leaf Variable that requires grad is being used in an in-place operation.");
  }
  root_dense_ = unwrap(root_);
  dense_ = root_.is_same(target) ? root_dense_ : same_view(root_dense_, target);
  history_ = root_dense_.grad_fn().get();
}

void Write::commit() const {
  if (!target_.is_mkldnn()) return;
  const Owner* owner = owner_of(target_);
  // `out=` may have resized it, and operators such as t_() change its strides.
  const bool moved = dense_.sizes() != target_.sizes() ||
                     (owner && (dense_.strides() != owner->dense.strides() || !dense_.is_alias_of(owner->dense)));
  if (moved) repoint(target_, dense_);
  const bool new_history = root_dense_.grad_fn().get() != history_;
  publish(root_, root_dense_, new_history);
  if (moved && !new_history && !root_.is_same(target_)) continue_history<WrapBackward>(dense_, target_);
}

void return_written(const Tensor& mkldnn, const Tensor& dense) {
  const Tensor root = root_of(mkldnn);
  const bool new_history = dense.grad_fn() && !dynamic_cast<const UnwrapBackward*>(dense.grad_fn().get());
  if (root.is_same(mkldnn) || !new_history) {
    TORCH_CHECK(!new_history || !mkldnn.requires_grad() || !mkldnn.is_leaf(),
                "a leaf Variable that requires grad is being used in an in-place operation.");
    return publish(root, root.is_same(mkldnn) ? dense : unwrap_values(root), new_history);
  }
  const Write write(mkldnn);
  write.dense().copy_(dense);
  write.commit();
}

WeakTensor::WeakTensor(const Tensor& tensor)
    : dense_(tensor.is_mkldnn() ? Tensor().getIntrusivePtr() : tensor.getIntrusivePtr()) {
  if (!tensor.is_mkldnn()) return;
  Owner* owner = owner_of(tensor);
  if (!owner->cell) {
    owner->cell = std::make_shared<Cell>();
    owner->cell->impl = tensor.unsafeGetTensorImpl();
  }
  cell_ = owner->cell;
}

Tensor WeakTensor::lock() const {
  if (!cell_) return Tensor(dense_.lock());
  const std::lock_guard lock(cell_->mutex);
  if (!cell_->impl || c10::raw::intrusive_ptr::use_count(cell_->impl) == 0) return {};
  return Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(cell_->impl));
}

}  // namespace mkldnn_ext
