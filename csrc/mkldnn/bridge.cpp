#include "mkldnn/bridge.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <mutex>

#include "lazy/own_node.h"
#include "lazy/scope.h"
#include "lazy/storage.h"
#include "mkldnn/descriptor.h"
#include "mkldnn/forced_view.h"

namespace mkldnn_ext {
namespace {

namespace autograd = torch::autograd;

// A weak reference to an MKLDNN tensor. torch's own keep a tensor's BackendMeta alive, and with it our memory.
struct WeakTensor {
  std::mutex mutex;
  c10::TensorImpl* impl;  // cleared by the tensor's Owner

  Tensor lock() {
    const std::lock_guard lock(mutex);
    if (!impl || c10::raw::intrusive_ptr::use_count(impl) == 0) return {};
    return Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
  }
};

struct Owner : c10::BackendMeta {
  Tensor dense;             // without history
  Tensor described;         // the memory that the handle shows to stock's kernels, if any
  Tensor stock;             // the memory of an adopted tensor, which aliases made by stock still read
  Tensor original;          // of a model's output: the dense tensor with its history, which the model may have kept
  autograd::Edge followed;  // the original's history when the handle last took it over
  Tensor base;              // of a view
  std::mutex mutex;
  std::vector<std::shared_ptr<WeakTensor>> views;
  std::shared_ptr<WeakTensor> cell;

  Owner(Tensor values, Tensor memory, Tensor former = {})
      : dense(std::move(values)), described(std::move(memory)), stock(std::move(former)) {}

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
  if (!is_guarded(alias)) remove_keys(alias, kOurKeys);
  return alias;
}

// Makes new tensors inference tensors exactly if `model` is one.
struct InferenceLike : std::optional<c10::InferenceMode> {
  explicit InferenceLike(const Tensor& model) {
    if (model.is_inference() != c10::InferenceMode::is_enabled()) emplace(model.is_inference());
  }
};

Tensor wrap_values(const Tensor& dense) {
  const InferenceLike mode(dense);
  Tensor memory = values_of(dense), mkldnn = describe_to_onednn(memory);
  if (!mkldnn.defined()) mkldnn = placeholder_like(dense), memory.reset();
  c10::TensorImpl* impl = mkldnn.unsafeGetTensorImpl();
  impl->set_backend_meta(c10::make_intrusive<Owner>(alias_with_version_of(dense, dense), std::move(memory)));
  if (!dense.is_inference()) impl->set_version_counter(dense.unsafeGetTensorImpl()->version_counter());
  add_keys(mkldnn, c10::DispatchKeySet(kRouteKey));
  return mkldnn;
}

Tensor unwrap_values(const Tensor& mkldnn) {
  if (const Owner* owner = owner_of(mkldnn)) return alias_with_version_of(owner->dense, mkldnn);
  const InferenceLike mode(mkldnn);
  return alias_with_version_of(copy_from_stock(mkldnn), mkldnn);
}

struct WrapBackward final : OwnNode {
  std::string name() const override { return "mkldnn_ext::wrap_backward"; }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    if (!grads[0].defined() || !grads[0].is_mkldnn()) return {densified(grads[0])};
    const NoRoutingGuard no_routing;
    Tensor grad = unwrap(grads[0]);
    if (is_guarded(grad)) watch(grad);
    return {std::move(grad)};
  }
};

struct UnwrapBackward final : OwnNode {
  std::string name() const override { return "mkldnn_ext::unwrap_backward"; }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    if (!grads[0].defined()) return {Tensor()};
    const NoRoutingGuard no_routing;
    Tensor grad = densified(std::exchange(grads[0], {}));
    const autograd::Edge& next = next_edge(0);
    if (next.function->input_metadata(next.input_nr).layout() != at::kMkldnn) return {std::move(grad)};  // if compiled
    TORCH_CHECK(storage_of(grad) && !grad.key_set().has_any(c10::functorch_transforms_ks),
                "an MKLDNN tensor cannot take a batched gradient; differentiate with respect to a dense tensor");
    // torch keeps an MKLDNN gradient as a leaf's .grad without the checks that it makes for a dense one. It must share
    // no memory, and fused optimizers count on it to be ordered like the leaf.
    if (const auto* leaf = dynamic_cast<const autograd::AccumulateGrad*>(next.function.get())) {
      const Owner* owner = owner_of(leaf->variable);
      const bool gapless = owner && owner->dense.is_non_overlapping_and_dense();
      const bool ordered = gapless ? grad.strides() == owner->dense.strides() : grad.is_contiguous();
      if (!ordered || grad.use_count() > 1 || storage_of(grad).use_count() > 1) {
        grad = (gapless ? pooled(grad.sizes(), owner->dense.strides(), grad.scalar_type())
                        : pooled(grad.sizes(), grad.scalar_type()))
                   .copy_(grad);
      }
    }
    return {wrap(grad.is_neg() ? grad.resolve_neg() : grad)};
  }
};

// Inputs: a tensor, and what has overwritten it.
struct OverwrittenBackward final : OwnNode {
  std::string name() const override { return "mkldnn_ext::overwritten_backward"; }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    return {grads[0].defined() && should_compute_output(0) ? grads[0].new_zeros(grads[0].sizes()) : Tensor(), grads[0]};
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

// The dense tensor whose storage holds the values of `dense` for good.
Tensor home_of(const Tensor& dense) {
  const Tensor source = forced_source(dense);
  return source.defined() ? home_of(source) : dense;
}

// The view of `root` that `model` is of an alias of it.
Tensor same_view(const Tensor& root, const Tensor& model) {
  const Tensor source = same_storage(model, root) ? Tensor() : forced_source(model);
  const Tensor base = source.defined() ? forced_view(same_view(root, source), {source.numel()}) : root;
  return base.as_strided(model.sizes(), model.strides(), model.storage_offset());
}

// The MKLDNN tensor that `mkldnn` is a view of; otherwise itself.
Tensor root_of(const Tensor& mkldnn) {
  const Owner* owner = owner_of(mkldnn);
  const Owner* base = owner && owner->base.defined() ? owner_of(owner->base) : nullptr;
  return base && shares_values(base->dense, owner->dense) ? owner->base : mkldnn;  // `.data =` may have parted them
}

// Materializing or rewriting a lazy tensor moves the values away from the memory that the handle describes.
bool describes_values(const Owner& owner) {
  return owner.described.defined() && values_of(owner.dense).const_data_ptr() == owner.described.const_data_ptr();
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

void renew_history(const Tensor& root, const Tensor& dense) {
  continue_history<WrapBackward>(dense, root);
  Owner* owner = owner_of(root);
  if (!owner) return;
  if (owner->original.defined()) owner->followed = autograd::impl::gradient_edge(owner->original);
  const std::lock_guard lock(owner->mutex);
  for (const auto& weak : owner->views) {
    const Tensor view = weak->lock();
    if (view.defined() && root_of(view).is_same(root))
      continue_history<WrapBackward>(same_view(unwrap(root), owner_of(view)->dense), view);
  }
}

// Catches up with writes that reached a model's output through its original or another output.
void follow_original(const Tensor& root) {
  const Owner* owner = owner_of(root);
  if (!owner || !owner->original.defined() || !at::GradMode::is_enabled()) return;
  if (autograd::impl::gradient_edge(owner->original) != owner->followed) renew_history(root, owner->original);
}

void publish(const Tensor& root, const Tensor& dense, bool new_history) {
  Owner* owner = owner_of(root);
  if (!owner || owner->stock.defined()) {
    write_to_stock(values_of(dense), owner ? owner->stock : root);
  } else if (owner->described.defined() && !describes_values(*owner)) {
    repoint(root, Tensor(owner->dense));
  }
  if (!new_history) return;
  if (owner && owner->original.defined()) {
    if (owner->original.sizes() == dense.sizes() && shares_values(owner->original, dense)) {
      const auto node = c10::make_intrusive<OverwrittenBackward>();
      node->set_next_edges(autograd::collect_next_edges(owner->original, dense));
      // A view renews its node only if its version looks stale, and asking for its edge has just brought it up to date.
      if (auto* view = autograd::impl::get_view_autograd_meta(owner->original); view && view->has_bw_view())
        view->set_attr_version(view->get_attr_version() - 1);
      autograd::impl::rebase_history(owner->original, {node, node->add_input_metadata(owner->original)});
      return renew_history(root, owner->original);  // whose retained gradient has to include the handle's
    }
    owner->original.reset();
  }
  renew_history(root, dense);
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

Tensor wrap_result(const Tensor& dense) {
  if (dense.is_contiguous()) return wrap(dense);
  Tensor mkldnn = wrap_values(lazy(expression_of(dense), contiguous_strides(dense.sizes())));
  continue_history<WrapBackward>(dense, mkldnn);
  return mkldnn;
}

Tensor wrap_output(const Tensor& dense) {
  Tensor mkldnn = wrap(dense);
  if (at::GradMode::is_enabled() && !dense.is_inference() && !(dense.is_leaf() && dense.requires_grad())) {
    owner_of(mkldnn)->original = dense;
    owner_of(mkldnn)->followed = autograd::impl::gradient_edge(dense);
  }
  return mkldnn;
}

Tensor unwrap(const Tensor& mkldnn) {
  follow_original(root_of(mkldnn));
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
  if (!owner) return mkldnn;
  materialize(owner->dense);  // the kernel may write, or keep the pointer
  if (describes_values(*owner)) return mkldnn;
  Tensor handle = wrap_values(unwrap_values(mkldnn));
  if (!owner_of(handle)->described.defined()) handle = copy_to_stock(values_of(owner->dense));
  continue_history<WrapBackward>(unwrap(mkldnn), handle);
  return handle;
}

void link_view(const Tensor& view, const Tensor& parent) {
  const Tensor root = owner_of(view)->base = root_of(parent);
  Owner* owner = owner_of(root);
  const std::lock_guard lock(owner->mutex);
  if (owner->views.size() == owner->views.capacity()) {
    std::erase_if(owner->views, [](const auto& weak) { return !weak->lock().defined(); });
    owner->views.reserve(2 * owner->views.size());
  }
  owner_of(view)->cell = owner->views.emplace_back(std::make_shared<WeakTensor>());
  owner_of(view)->cell->impl = view.unsafeGetTensorImpl();
}

void unlink_view(const Tensor& view) {
  if (Owner* owner = owner_of(view)) owner->base.reset(), owner->original.reset(), owner->followed = {};
}

bool shares_values(const Tensor& a, const Tensor& b) { return same_storage(home_of(a), home_of(b)); }

void return_values(const Tensor& mkldnn, const Tensor& dense) {
  const Tensor root = root_of(mkldnn);
  publish(root, root.is_same(mkldnn) ? dense : unwrap_values(root), /*new_history=*/false);
}

Write::Write(const Tensor& target) : target_(target), root_(root_of(target)) {
  for (const Tensor* tensor : {&target_, &root_}) {
    TORCH_CHECK(!at::GradMode::is_enabled() || !tensor->requires_grad() || !tensor->is_leaf(),
                tensor == &target_ ? "a" : "a view of a",
                " leaf Variable that requires grad is being used in an in-place operation.");
  }
  root_dense_ = unwrap(root_);
  dense_ = root_.is_same(target) ? root_dense_ : same_view(root_dense_, owner_of(target)->dense);
  history_ = root_dense_.grad_fn().get();
}

void Write::commit() const {
  const Owner* owner = owner_of(target_);
  // `out=` may have resized it, and operators such as t_() change its strides.
  const bool moved = dense_.sizes() != target_.sizes() ||
                     (owner && (dense_.strides() != owner->dense.strides() || !shares_values(dense_, owner->dense)));
  if (moved) repoint(target_, dense_);
  const bool new_history = root_dense_.grad_fn().get() != history_;
  publish(root_, root_dense_, new_history);
  if (moved && !new_history && !root_.is_same(target_)) continue_history<WrapBackward>(dense_, target_);
}

void return_written(const Tensor& mkldnn, const Tensor& dense) {
  const Tensor root = root_of(mkldnn);
  const bool new_history = dense.grad_fn() && !dynamic_cast<const UnwrapBackward*>(dense.grad_fn().get());
  if (!new_history) return return_values(mkldnn, dense);
  if (root.is_same(mkldnn)) {
    TORCH_CHECK(!mkldnn.requires_grad() || !mkldnn.is_leaf(),
                "a leaf Variable that requires grad is being used in an in-place operation.");
    return publish(root, dense, new_history);
  }
  const Write write(mkldnn);
  write.dense().copy_(dense);
  write.commit();
}

}  // namespace mkldnn_ext
