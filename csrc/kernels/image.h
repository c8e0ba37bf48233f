// Plain memory as the kernels see it. An image is channels-last; 1-D and 2-D data has leading spatial sizes of 1.
#pragma once

#include "kernels/grid.h"

namespace mkldnn_ext::kernels {

// The last two are for a Program's operands alone.
enum class Dtype { f32, bf16, boolean, bit };

constexpr int64_t bytes_of(Dtype dtype) { return dtype == Dtype::f32 ? 4 : dtype == Dtype::bf16 ? 2 : 1; }

// Per-channel float arrays carry this many readable elements past their end, so that kernels load whole vectors.
constexpr int64_t kChannelSlack = 64;

struct Image {
  void* data = nullptr;
  Dtype dtype = Dtype::f32;
  int64_t batch = 0;
  Extent size{};
  int64_t channels = 0;
  int64_t pitch = 0;  // elements from one pixel to the next; more than `channels` in a slice

  int64_t pixels() const { return batch * volume(size); }
};

}  // namespace mkldnn_ext::kernels
