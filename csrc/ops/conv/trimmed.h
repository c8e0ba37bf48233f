// A layer without the taps at the ends of its kernel that meet only padding, if those are many.
#pragma once

#include "ops/conv/geometry.h"
#include "runtime/flags.h"

namespace mkldnn_ext {

struct Trimmed {
  Geometry geometry;
  at::DimVector first;  // tap that is kept; empty if all are

  Trimmed(const Geometry& whole, Flags flags);

  // Weights are contiguous or channels-last.
  Tensor live_part(const Tensor& weight) const;

  // Writes the gradient of the whole weight, given that of its live part.
  void restore(const Tensor& gradient, const Tensor& whole) const;

 private:
  template <class T>
  void copy_taps(const Tensor& whole, const Tensor& live, bool to_whole) const;
};

}  // namespace mkldnn_ext
