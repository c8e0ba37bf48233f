// The versions of torch that the extension compiles against, and whatever differs between them or between their builds.
#pragma once

#include <c10/macros/Macros.h>
#include <torch/version.h>

static_assert(TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR >= 13 && TORCH_VERSION_MINOR <= 16,
              "see torch_mkldnn_ext/_versions.py");

// The name of this version's library, such as _C_2_13.
#define MKLDNN_EXT_MODULE C10_CONCATENATE(_C_2_, TORCH_VERSION_MINOR)

namespace mkldnn_ext {

// Whether stock's gradient of a mean is a view that repeats a few values. Before, it was written out.
constexpr bool kExpandsMeanGradient = TORCH_VERSION_MINOR >= 16;

// The kernel behind one of ATen's dispatch stubs that is the same for all CPUs. Calling the stub itself would need the
// list of instruction sets that torch was built with, which differs between architectures and versions.
#pragma GCC diagnostic push
#ifdef __clang__
#pragma clang diagnostic ignored "-Wundefined-var-template"
#endif
template <class Stub>
auto kernel_of(const Stub&) {
  return Stub::DEFAULT;
}
#pragma GCC diagnostic pop

}  // namespace mkldnn_ext
