#include "dispatch/routes.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SavedTensorHooks.h>

#include "lazy/storage.h"

namespace mkldnn_ext {

bool has_saved_tensor_hooks() { return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty(); }

bool MultiOutputRoute::may_choose() const { return saves_ == Saves::as_stock || !has_saved_tensor_hooks(); }

std::vector<Tensor> MultiOutputRoute::drive() {
  if (!name_) return run_all();
  const Tensor input = arguments[0].toTensor();
  std::vector<Tensor> expected, results;
  if (verifying(name_)) {
    // A random operator has to draw the same numbers twice.
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const Tensor state = op.hasTag(at::Tag::nondeterministic_seeded) ? generator.get_state() : Tensor();
    expected = references();
    if (state.defined()) generator.set_state(state);
  }
  {
    const Trace trace(name_, "forward", "fused", input);
    results = run_all();
  }
  for (size_t i = 0; i < expected.size(); i++) {
    if (!expected[i].defined()) continue;
    verify(name_, "forward", input, exact_values(results[i]).to(results[i].dtype()), expected[i], terms());
  }
  return results;
}

}  // namespace mkldnn_ext
