#include "lazy/lifetime.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include "lazy/guarded_storage.h"
#include "lazy/retention.h"
#include "lazy/scope.h"
#include "runtime/pool.h"

namespace mkldnn_ext {
namespace {

// Weak references to the tensors of one pass.
class TrackedTensors {
 public:
  void add(const Tensor& tensor) {
    // Dead entries are dropped before the list grows, and the spare room keeps the time for that amortised.
    if (tensors_.size() == tensors_.capacity()) {
      std::erase_if(tensors_, [](const auto& weak) { return weak.expired(); });
      tensors_.reserve(2 * tensors_.size());
    }
    tensors_.emplace_back(tensor.getIntrusivePtr());
  }

  // Empties the list, and calls body(tensor) for each tensor that is still alive.
  template <class F>
  void drain(F body) {
    const auto drained = std::exchange(tensors_, {});
    for (const auto& weak : drained) {
      const Tensor tensor(weak.lock());
      if (tensor.defined()) body(tensor);
    }
  }

 private:
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> tensors_;
};

thread_local TrackedTensors forward_tensors;

// Whether an earlier forward pass has yet to have its backward pass, as a student's has while its teacher runs.
thread_local bool awaits_backward = false;

void materialize_if_python_holds(const Tensor& tensor) {
  // While C++ holds a tensor, the tensor holds one reference to its Python object. Any further one is the user's.
  const c10::impl::PyObjectSlot* slot = tensor.unsafeGetTensorImpl()->pyobj_slot();
  if (!slot->load_pyobj() || slot->has_unique_reference()) return;
  materialize(tensor);
  // The key lets a feature map that a hook has kept take any view, as it could inside the model.
  if (!tensor.is_contiguous()) add_keys(tensor, c10::DispatchKeySet(kRouteKey));
}

void end_backward(TrackedTensors& tensors) {
  // A backward pass that builds a graph counts as a forward pass, because the next one will read what it has saved.
  const bool builds_graph = at::GradMode::is_enabled();
  tensors.drain([&](const Tensor& tensor) {
    if (!builds_graph) {
      materialize(tensor);
    } else if (in_model()) {
      forward_tensors.add(tensor);
    } else {
      materialize_if_python_holds(tensor);
    }
  });
  if (!in_model() && !builds_graph) pool::serves_torch = follows_whole_steps;
  release_retained();
}

// Returns the list of the running backward pass. The first call in a pass has the engine call end_backward at its end.
TrackedTensors& backward_tensors() {
  thread_local int graph_task = -1;
  thread_local std::shared_ptr<TrackedTensors> tensors;
  const int current_task = torch::autograd::get_current_graph_task_id();
  if (current_task != graph_task) {
    graph_task = current_task;
    tensors = std::make_shared<TrackedTensors>();
    torch::autograd::Engine::get_default_engine().queue_callback([list = tensors] { end_backward(*list); });
  }
  return *tensors;
}

}  // namespace

void track_until_pass_ends(const Tensor& tensor) {
  if (in_backward()) {
    backward_tensors().add(tensor);
  } else if (in_model()) {
    forward_tensors.add(tensor);
  }
}

void begin_forward() {
  if (in_backward()) return;  // a checkpoint is recomputing, which is a part of that backward pass
  awaits_backward = pool::serves_torch;
  pool::serves_torch = true;
}

void end_forward() {
  if (in_backward()) return;
  pool::serves_torch = awaits_backward || at::GradMode::is_enabled();
  pool::end_pass();
  forward_tensors.drain([](const Tensor& tensor) {
    const bool may_feed_loss = follows_whole_steps && tensor.requires_grad();
    if (!may_feed_loss) materialize_if_python_holds(tensor);
  });
  release_retained();
}

}  // namespace mkldnn_ext
