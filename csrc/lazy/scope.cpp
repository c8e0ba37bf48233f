#include "lazy/scope.h"

#include <torch/csrc/autograd/graph_task.h>

#include "runtime/flags.h"

namespace mkldnn_ext {

bool in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

bool may_be_lazy() { return flags.fusion && (in_model() || in_bridge || in_backward()); }

}  // namespace mkldnn_ext
