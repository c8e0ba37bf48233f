#include "dispatch/routes.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SavedTensorHooks.h>

#include "lazy/storage.h"

namespace mkldnn_ext {

bool has_saved_tensor_hooks() { return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty(); }

bool Route::may_choose() const { return saves_ == Saves::as_stock || !has_saved_tensor_hooks(); }

Tensor Route::drive() {
  if (!name_) return run();
  const Tensor input = a[0].toTensor();
  Tensor expected, result;
  if (verifying(name_)) {
    // A random operator has to draw the same numbers twice.
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const Tensor state = op.hasTag(at::Tag::nondeterministic_seeded) ? generator.get_state() : Tensor();
    expected = reference();
    if (state.defined()) generator.set_state(state);
  }
  {
    const Trace trace(name_, "forward", "fused", input);
    result = run();
  }
  if (expected.defined()) verify(name_, "forward", input, exact_values(result).to(result.dtype()), expected, terms());
  return result;
}

}  // namespace mkldnn_ext
