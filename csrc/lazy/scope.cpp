#include "lazy/scope.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include "lazy/retention.h"
#include "lazy/storage.h"
#include "runtime/flags.h"
#include "runtime/pool.h"

namespace mkldnn_ext {
namespace {

class Watched {
 public:
  void add(const Tensor& tensor) {
    if (tensors_.size() == tensors_.capacity()) {
      std::erase_if(tensors_, [](const auto& weak) { return weak.expired(); });
      tensors_.reserve(2 * tensors_.size());
    }
    tensors_.emplace_back(tensor.getIntrusivePtr());
  }

  template <class F>
  void drain(F body) {
    for (const auto& weak : std::exchange(tensors_, {})) {
      if (const Tensor tensor(weak.lock()); tensor.defined()) body(tensor);
    }
  }

 private:
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> tensors_;
};

thread_local Watched in_this_forward;
thread_local bool awaits_backward = false;  // of an earlier forward pass, such as a student's before its teacher's

// While C++ holds a tensor, the tensor holds one reference to its Python object.
void materialize_if_python_holds(const Tensor& tensor) {
  const c10::impl::PyObjectSlot* slot = tensor.unsafeGetTensorImpl()->pyobj_slot();
  if (!slot->load_pyobj() || slot->has_unique_reference()) return;
  materialize(tensor);
  if (!tensor.is_contiguous()) add_keys(tensor, c10::DispatchKeySet(kRouteKey));
}

// A backward pass that builds a graph is a forward pass to the next one, which will read what it has saved.
void end_backward(const Tensor& tensor) {
  if (!at::GradMode::is_enabled()) return materialize(tensor);
  in_model() ? in_this_forward.add(tensor) : materialize_if_python_holds(tensor);
}

Watched& in_this_backward() {
  thread_local int task = -1;
  thread_local std::shared_ptr<Watched> watched;
  if (const int current = torch::autograd::get_current_graph_task_id(); current != task) {
    task = current;
    watched = std::make_shared<Watched>();
    torch::autograd::Engine::get_default_engine().queue_callback([list = watched] {
      list->drain(end_backward);
      if (!in_model() && !at::GradMode::is_enabled()) pool::serves_torch = follows_whole_steps;
      release_retained();
    });
  }
  return *watched;
}

}  // namespace

bool in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

bool may_be_lazy() { return flags.fusion && (in_model() || in_bridge || in_backward()); }

void watch(const Tensor& tensor) {
  if (in_backward()) {
    in_this_backward().add(tensor);
  } else if (in_model()) {
    in_this_forward.add(tensor);
  }
}

void begin_forward() {
  if (!in_backward()) awaits_backward = pool::serves_torch, pool::serves_torch = true;
}

void end_forward() {
  if (in_backward()) return;
  pool::serves_torch = awaits_backward || at::GradMode::is_enabled();
  pool::end_pass();
  in_this_forward.drain([](const Tensor& tensor) {
    if (!follows_whole_steps || !tensor.requires_grad()) materialize_if_python_holds(tensor);
  });
  release_retained();
}

}  // namespace mkldnn_ext
