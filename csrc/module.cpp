// The extension module, whose import registers every operator, and the private operators that the Python side drives.
// clang-format off
#include <Python.h>
// clang-format on
#include <ATen/SavedTensorHooks.h>
#include <torch/library.h>
#include <torch/version.h>

#include "layout/bridge.h"
#include "layout/mirror.h"
#include "layout/rules.h"
#include "ops/algorithm.h"
#include "runtime/image.h"
#include "runtime/pool.h"
#include "runtime/report.h"

namespace mkldnn_ext {
namespace {

void enter_model() {
  thread_state.in_model = true;
  c10::impl::tls_set_dispatch_key_included(kKey, true);
  thread_state.outer_saved_tensor_hooks = at::SavedTensorDefaultHooks::get_tls_state().stack.size();
}

void leave_model() {
  thread_state.in_model = false;
  c10::impl::tls_set_dispatch_key_included(kKey, false);
  settle_all();
}

// Readies a model's output for code that knows nothing of us. Where it can, it stays the same tensor, so that gradients
// with respect to it can be asked for.
Tensor release(const Tensor& output, bool keep_order) {
  if (!is_tagged(output) || !is_ordinary(output)) return output;
  if (output.is_contiguous() && is_mirrored(output)) return output;
  if (!keep_order && !output.is_contiguous()) {
    const Trace trace("contiguous", "forward", "copy", output, "the model's input was contiguous");
    if (output.is_view()) return count_layout_copy(output), output.contiguous();
    const Tensor copy = as_contiguous(output);
    c10::TensorImpl* impl = output.unsafeGetTensorImpl();
    const bool allowed = impl->allow_tensor_metadata_change();
    impl->set_allow_tensor_metadata_change(true);
    impl->set_storage_keep_dtype(copy.storage());
    impl->set_sizes_and_strides(copy.sizes(), copy.strides(), 0);
    impl->set_allow_tensor_metadata_change(allowed);
  }
  untag(output);
  return output;
}

// An MKLDNN input as a dense tensor for a model's forward, in which every view has to work.
Tensor borrow(const Tensor& input) {
  const Unrouted unrouted;
  Tensor dense = unwrap(input);
  if (!dense.is_contiguous()) tag(dense);
  return dense;
}

TORCH_LIBRARY_FRAGMENT(_mkldnn_ext, m) {
  // None of these takes part in autograd or autocast.
  const auto define = [&](const char* name, auto function) {
    m.def(name, torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, function));
  };
  define("enter_model", enter_model);
  define("leave_model", leave_model);
  define("release", release);
  define("borrow", borrow);
  define("give_back", return_written);
  define(
      "wrap", +[](const Tensor& t) {
        return is_ordinary(t) && t.is_floating_point() && has_mkldnn_dtype(t) && t.dim() > 0 ? wrap(t) : t;
      });
  define("tag", tag);
  define("set_winograd", +[](bool allowed) { thread_state.winograd = allowed; });
  define("empty_cache", pool::empty_cache);
  define("pool_usage", +[] { return std::tuple<int64_t, int64_t>(pool::usage().live, pool::usage().held); });
  define("tier", +[] { return std::string(kernels::table().name); });
  define("has_native_bf16", has_native_bf16);
  define("watched_operators", watched_operators);
}

}  // namespace
}  // namespace mkldnn_ext

PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef module{PyModuleDef_HEAD_INIT, "_C", nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr};
  return PyModule_Create(&module);
}

// _native.py looks for this text in the file before it loads it, since loading under another torch could crash.
extern "C" [[gnu::visibility("default")]] const char mkldnn_ext_build[] =
    "torch_mkldnn_ext was built against torch " C10_STRINGIZE(TORCH_VERSION_MAJOR) "." C10_STRINGIZE(
        TORCH_VERSION_MINOR) ";";
