// The arguments that max pooling and average pooling begin with: x, the kernel, the stride, the padding, and for max
// pooling the dilation.
#pragma once

#include "dispatch/routes.h"
#include "lazy/image.h"

namespace mkldnn_ext {

// Reads them as torch does: one number stands for all axes, and the stride defaults to the kernel. Returns nothing if a
// list has the wrong length, or a number is too small or above `largest`.
inline std::optional<kernels::Window> pooling_window(Arguments arguments, int64_t rank, bool has_dilation,
                                                     int64_t largest) {
  enum Argument { kKernel = 1, kStride, kPadding, kDilation };
  const auto read = [&](Argument argument, int64_t least, kernels::Extent& extent) {
    at::DimVector list = arguments[argument].toDimVector();
    if (list.size() == 1) list.assign(rank, int64_t{list[0]});
    if (std::ssize(list) != rank || std::ranges::min(list) < least || std::ranges::max(list) > largest) return false;
    extent = extent_of(list, /*missing=*/least);
    return true;
  };
  kernels::Window window;
  if (!read(kKernel, 1, window.kernel)) return std::nullopt;
  if (!read(arguments[kStride].toListRef().empty() ? kKernel : kStride, 1, window.stride)) return std::nullopt;
  if (!read(kPadding, 0, window.padding)) return std::nullopt;
  if (has_dilation && !read(kDilation, 1, window.dilation)) return std::nullopt;
  return window;
}

// The kernels' images have three spatial axes, of which a tensor's `rank` dimensions are the last.
inline int64_t kernel_axis(int64_t spatial_dim, int64_t rank) { return 3 - rank + spatial_dim; }

}  // namespace mkldnn_ext
