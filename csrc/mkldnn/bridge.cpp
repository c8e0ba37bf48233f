#include "mkldnn/bridge.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <mutex>

#include "lazy/extension_node.h"
#include "lazy/lifetime.h"
#include "lazy/storage.h"
#include "mkldnn/descriptor.h"
#include "mkldnn/forced_view.h"

namespace mkldnn_ext {
namespace {

namespace autograd = torch::autograd;

// A weak reference to an MKLDNN tensor. torch's weak references would keep the tensor's BackendMeta alive, and with it
// our memory.
struct WeakTensor {
  std::mutex mutex;
  c10::TensorImpl* impl;  // the tensor's Backing clears this when it is destroyed

  // Returns an undefined tensor if it has died.
  Tensor lock() {
    const std::lock_guard lock(mutex);
    if (!impl || c10::raw::intrusive_ptr::use_count(impl) == 0) return {};
    return Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
  }
};

// What stands behind an MKLDNN tensor of ours. It hangs on the TensorImpl as its BackendMeta.
struct Backing : c10::BackendMeta {
  Tensor dense;      // the values, without history
  Tensor described;  // the memory to which oneDNN's descriptor points; undefined if oneDNN cannot describe it

  // For a tensor that was stock-owned: its former memory. Aliases that stock made still read it, so writes go there
  // too.
  Tensor former_stock;

  // For a model's output: the dense tensor with its history, which the model may have kept and may write to. The edge
  // is that tensor's history at the time when the MKLDNN tensor last took it over.
  Tensor original;
  autograd::Edge original_edge;

  Tensor base;                            // for a view: the MKLDNN tensor that it is a view of
  std::shared_ptr<WeakTensor> weak_self;  // for a view: its entry in the base's `views`
  std::vector<std::shared_ptr<WeakTensor>> views;
  std::mutex views_mutex;

  Backing(Tensor values, Tensor memory, Tensor former = {})
      : dense(std::move(values)), described(std::move(memory)), former_stock(std::move(former)) {}

  ~Backing() override {
    if (!weak_self) return;
    const std::lock_guard lock(weak_self->mutex);
    weak_self->impl = nullptr;
  }

  // torch calls this for `.data`, which shares memory but no history.
  c10::intrusive_ptr<c10::BackendMeta> clone(const c10::intrusive_ptr<c10::BackendMeta>&) const override {
    return c10::make_intrusive<Backing>(dense, described, former_stock);
  }
};

// Returns null for a stock-owned tensor.
Backing* backing_of(const Tensor& mkldnn) {
  return dynamic_cast<Backing*>(mkldnn.unsafeGetTensorImpl()->get_backend_meta());
}

// Returns an alias of `dense` without history, which shares the version counter of `model`.
Tensor alias_with_version_of(const Tensor& dense, const Tensor& model) {
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  Tensor alias(
      dense.unsafeGetTensorImpl()->shallow_copy_and_detach(model.unsafeGetTensorImpl()->version_counter(), true));
  if (!is_guarded(alias)) remove_keys(alias, kOurKeys);
  return alias;
}

// Sets inference mode for one block, so that new tensors are inference tensors exactly if `model` is one.
struct InferenceModeOf : std::optional<c10::InferenceMode> {
  explicit InferenceModeOf(const Tensor& model) {
    if (model.is_inference() != c10::InferenceMode::is_enabled()) emplace(model.is_inference());
  }
};

// These two are `wrap` and `unwrap` without the history.

Tensor wrap_values(const Tensor& dense) {
  const InferenceModeOf mode(dense);
  Tensor memory = values_of(dense);
  Tensor mkldnn = describe_to_onednn(memory);
  if (!mkldnn.defined()) {
    mkldnn = placeholder_like(dense);
    memory.reset();
  }
  c10::TensorImpl* impl = mkldnn.unsafeGetTensorImpl();
  impl->set_backend_meta(c10::make_intrusive<Backing>(alias_with_version_of(dense, dense), std::move(memory)));
  if (!dense.is_inference()) impl->set_version_counter(dense.unsafeGetTensorImpl()->version_counter());
  add_keys(mkldnn, c10::DispatchKeySet(kRouteKey));
  return mkldnn;
}

Tensor unwrap_values(const Tensor& mkldnn) {
  if (const Backing* backing = backing_of(mkldnn)) return alias_with_version_of(backing->dense, mkldnn);
  const InferenceModeOf mode(mkldnn);
  return alias_with_version_of(copy_from_stock(mkldnn), mkldnn);
}

struct WrapBackward final : ExtensionNode {
  std::string name() const override { return "mkldnn_ext::wrap_backward"; }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    if (!grads[0].defined() || !grads[0].is_mkldnn()) return {densified(grads[0])};
    const NoRoutingGuard no_routing;
    Tensor grad = unwrap(grads[0]);
    if (is_guarded(grad)) track_until_pass_ends(grad);
    return {std::move(grad)};
  }
};

// torch keeps an MKLDNN gradient as a leaf's .grad without the checks that it makes for a dense one. The gradient must
// share no memory, and fused optimizers count on it to be ordered like the leaf. Returns a copy unless both hold.
Tensor as_leaf_gradient(Tensor grad, const Tensor& leaf) {
  const Backing* backing = backing_of(leaf);
  const bool follows_leaf = backing && backing->dense.is_non_overlapping_and_dense();
  const bool is_ordered = follows_leaf ? grad.strides() == backing->dense.strides() : grad.is_contiguous();
  if (is_ordered && grad.use_count() == 1 && storage_of(grad).use_count() == 1) return grad;
  const Strides strides = follows_leaf ? Strides(backing->dense.strides()) : contiguous_strides(grad.sizes());
  return pooled(grad.sizes(), strides, grad.scalar_type()).copy_(grad);
}

struct UnwrapBackward final : ExtensionNode {
  std::string name() const override { return "mkldnn_ext::unwrap_backward"; }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    if (!grads[0].defined()) return {Tensor()};
    const NoRoutingGuard no_routing;
    Tensor grad = densified(grads[0]);
    grads[0].reset();  // so that the reference count tells whether anyone else holds it
    const autograd::Edge& next = next_edge(0);
    // Under compiled autograd the next node takes a dense gradient; see expect_dense_gradient.
    if (next.function->input_metadata(next.input_nr).layout() != at::kMkldnn) return {std::move(grad)};
    TORCH_CHECK(storage_of(grad) && !grad.key_set().has_any(c10::functorch_transforms_ks),
                "an MKLDNN tensor cannot take a batched gradient; differentiate with respect to a dense tensor");
    const auto* accumulator = dynamic_cast<const autograd::AccumulateGrad*>(next.function.get());
    if (accumulator) grad = as_leaf_gradient(std::move(grad), accumulator->variable);
    return {wrap(grad.is_neg() ? grad.resolve_neg() : grad)};
  }
};

// The node of an assignment. Its inputs are the old values, whose gradient is zero, and the new ones.
struct OverwrittenBackward final : ExtensionNode {
  std::string name() const override { return "mkldnn_ext::overwritten_backward"; }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    const Tensor& grad = grads[0];
    const bool wants_zeros = grad.defined() && should_compute_output(0);
    return {wants_zeros ? grad.new_zeros(grad.sizes()) : Tensor(), grad};
  }
};

// Makes a new Node the history of `to`, with `from` as its input.
template <class Node>
void continue_history(const Tensor& from, const Tensor& to) {
  if (!at::GradMode::is_enabled() || !from.requires_grad()) return;
  auto node = c10::make_intrusive<Node>();
  node->set_next_edges(autograd::collect_next_edges(from));
  const uint32_t slot = node->add_input_metadata(to);
  autograd::impl::rebase_history(to, {std::move(node), slot});
}

// Follows forced views back to the dense tensor whose storage really holds the values.
Tensor ultimate_source(const Tensor& dense) {
  const Tensor source = forced_source(dense);
  return source.defined() ? ultimate_source(source) : dense;
}

// `model` is a view of some alias of `root`. Returns the same view of `root` itself, which has root's history.
Tensor same_view(const Tensor& root, const Tensor& model) {
  const Tensor source = same_storage(model, root) ? Tensor() : forced_source(model);
  const Tensor base = source.defined() ? forced_view(same_view(root, source), {source.numel()}) : root;
  return base.as_strided(model.sizes(), model.strides(), model.storage_offset());
}

// Returns the MKLDNN tensor of which `mkldnn` is a view, or `mkldnn` itself if it is none.
Tensor root_of(const Tensor& mkldnn) {
  const Backing* backing = backing_of(mkldnn);
  const Backing* base = backing && backing->base.defined() ? backing_of(backing->base) : nullptr;
  return base && shares_values(base->dense, backing->dense) ? backing->base : mkldnn;  // `.data =` may have parted them
}

// Whether oneDNN's descriptor still points to the values. Materializing or rewriting a lazy tensor moves them.
bool describes_values(const Backing& backing) {
  return backing.described.defined() && values_of(backing.dense).const_data_ptr() == backing.described.const_data_ptr();
}

// Points `mkldnn` at other memory or another shape, and keeps its identity, history, base and views.
void repoint(const Tensor& mkldnn, const Tensor& dense) {
  c10::TensorImpl* impl = mkldnn.unsafeGetTensorImpl();
  const auto former = impl->get_backend_meta_intrusive_ptr();
  const Tensor fresh = wrap_values(dense);
  impl->shallow_copy_from(fresh.getIntrusivePtr());
  if (auto* backing = dynamic_cast<Backing*>(former.get())) {
    backing->dense = backing_of(fresh)->dense;
    backing->described = backing_of(fresh)->described;
    backing->former_stock = Tensor();
    impl->set_backend_meta(former);
  }
}

// Makes `root` and all of its live views continue the history of `dense`.
void renew_history(const Tensor& root, const Tensor& dense) {
  continue_history<WrapBackward>(dense, root);
  Backing* backing = backing_of(root);
  if (!backing) return;
  if (backing->original.defined()) backing->original_edge = autograd::impl::gradient_edge(backing->original);
  const std::lock_guard lock(backing->views_mutex);
  for (const auto& weak : backing->views) {
    const Tensor view = weak->lock();
    if (view.defined() && root_of(view).is_same(root))
      continue_history<WrapBackward>(same_view(unwrap(root), backing_of(view)->dense), view);
  }
}

// Catches up with writes that reached a model's output through its original or another output.
void follow_original(const Tensor& root) {
  const Backing* backing = backing_of(root);
  if (!backing || !backing->original.defined() || !at::GradMode::is_enabled()) return;
  if (autograd::impl::gradient_edge(backing->original) != backing->original_edge)
    renew_history(root, backing->original);
}

// Records in the history of a model's original output that `dense` has overwritten it.
void overwrite_history(const Tensor& original, const Tensor& dense) {
  const auto node = c10::make_intrusive<OverwrittenBackward>();
  node->set_next_edges(autograd::collect_next_edges(original, dense));
  // A view renews its node only if its version looks stale, and asking for its edge has just brought it up to date.
  auto* const view = autograd::impl::get_view_autograd_meta(original);
  if (view && view->has_bw_view()) view->set_attr_version(view->get_attr_version() - 1);
  autograd::impl::rebase_history(original, {node, node->add_input_metadata(original)});
}

// Brings a write to `dense`, which is `root` unwrapped, to every tensor that has to see it.
void publish(const Tensor& root, const Tensor& dense, bool has_new_history) {
  Backing* backing = backing_of(root);
  if (!backing || backing->former_stock.defined()) {
    write_to_stock(values_of(dense), backing ? backing->former_stock : root);
  } else if (backing->described.defined() && !describes_values(*backing)) {
    repoint(root, Tensor(backing->dense));
  }
  if (!has_new_history) return;
  if (backing && backing->original.defined()) {
    if (backing->original.sizes() == dense.sizes() && shares_values(backing->original, dense)) {
      overwrite_history(backing->original, dense);
      // The history runs through the original, because a gradient that it retains has to include the MKLDNN tensor's.
      return renew_history(root, backing->original);
    }
    backing->original.reset();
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
    backing_of(mkldnn)->original = dense;
    backing_of(mkldnn)->original_edge = autograd::impl::gradient_edge(dense);
  }
  return mkldnn;
}

Tensor unwrap(const Tensor& mkldnn) {
  follow_original(root_of(mkldnn));
  Tensor dense = unwrap_values(mkldnn);
  continue_history<UnwrapBackward>(mkldnn, dense);
  return dense;
}

bool is_stock_owned(const Tensor& mkldnn) { return !backing_of(mkldnn); }

void move_to_dense_memory(const Tensor& mkldnn) {
  if (backing_of(mkldnn)) return;
  const Tensor stock = mkldnn.tensor_data();
  repoint(mkldnn, unwrap_values(mkldnn));
  backing_of(mkldnn)->former_stock = stock;
}

Tensor readable_by_stock(const Tensor& mkldnn) {
  const Backing* backing = backing_of(mkldnn);
  if (!backing) return mkldnn;
  materialize(backing->dense);  // the kernel may write, or keep the pointer
  if (describes_values(*backing)) return mkldnn;
  Tensor handle = wrap_values(unwrap_values(mkldnn));
  if (!backing_of(handle)->described.defined()) handle = copy_to_stock(values_of(backing->dense));
  continue_history<WrapBackward>(unwrap(mkldnn), handle);
  return handle;
}

void link_view(const Tensor& view, const Tensor& parent) {
  const Tensor root = root_of(parent);
  backing_of(view)->base = root;
  Backing* backing = backing_of(root);
  const std::lock_guard lock(backing->views_mutex);
  if (backing->views.size() == backing->views.capacity()) {  // drop the dead views before the list grows
    std::erase_if(backing->views, [](const auto& weak) { return !weak->lock().defined(); });
    backing->views.reserve(2 * backing->views.size());
  }
  const auto weak_view = std::make_shared<WeakTensor>();
  weak_view->impl = view.unsafeGetTensorImpl();
  backing->views.push_back(weak_view);
  backing_of(view)->weak_self = weak_view;
}

void unlink_view(const Tensor& view) {
  Backing* backing = backing_of(view);
  if (!backing) return;
  backing->base.reset();
  backing->original.reset();
  backing->original_edge = {};
}

bool shares_values(const Tensor& a, const Tensor& b) { return same_storage(ultimate_source(a), ultimate_source(b)); }

void publish_values(const Tensor& mkldnn, const Tensor& dense) {
  const Tensor root = root_of(mkldnn);
  publish(root, root.is_same(mkldnn) ? dense : unwrap_values(root), /*has_new_history=*/false);
}

MkldnnWrite::MkldnnWrite(const Tensor& target) : target_(target), root_(root_of(target)) {
  for (const Tensor* tensor : {&target_, &root_}) {
    TORCH_CHECK(!at::GradMode::is_enabled() || !tensor->requires_grad() || !tensor->is_leaf(),
                tensor == &target_ ? "a" : "a view of a",
                " leaf Variable that requires grad is being used in an in-place operation.");
  }
  root_dense_ = unwrap(root_);
  dense_ = root_.is_same(target) ? root_dense_ : same_view(root_dense_, backing_of(target)->dense);
  node_before_ = root_dense_.grad_fn().get();
}

void MkldnnWrite::commit() const {
  const Backing* backing = backing_of(target_);
  // `out=` may have resized it, and operators such as t_() change its strides.
  const bool has_other_memory =
      backing && (dense_.strides() != backing->dense.strides() || !shares_values(dense_, backing->dense));
  const bool moved = dense_.sizes() != target_.sizes() || has_other_memory;
  if (moved) repoint(target_, dense_);
  const bool has_new_history = root_dense_.grad_fn().get() != node_before_;
  publish(root_, root_dense_, has_new_history);
  if (moved && !has_new_history && !root_.is_same(target_)) continue_history<WrapBackward>(dense_, target_);
}

void publish_write(const Tensor& mkldnn, const Tensor& dense) {
  const Tensor root = root_of(mkldnn);
  const bool has_new_history = dense.grad_fn() && !dynamic_cast<const UnwrapBackward*>(dense.grad_fn().get());
  if (!has_new_history) return publish_values(mkldnn, dense);
  if (root.is_same(mkldnn)) {
    TORCH_CHECK(!mkldnn.requires_grad() || !mkldnn.is_leaf(),
                "a leaf Variable that requires grad is being used in an in-place operation.");
    return publish(root, dense, has_new_history);
  }
  const MkldnnWrite write(mkldnn);
  write.dense().copy_(dense);
  write.commit();
}

}  // namespace mkldnn_ext
