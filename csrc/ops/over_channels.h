// What softmax, maxima and cross entropy over the channels have in common.
#pragma once

#include "ops/matrices.h"

namespace mkldnn_ext {

// Whether x is a kernel's result with that dimension innermost, and our pass over it is faster than torch's.
bool gains_over_dimension(const Tensor& x, int64_t dim);

// Presents a dimension of which gains_over_dimension approves as the channels of an image. If it is the last dimension,
// the rows are the pixels of one sample.
class DimensionAsChannels {
 public:
  DimensionAsChannels(const Tensor& model, int64_t dim)
      : sizes_(model.sizes()), is_last_(dim == -1 || dim == model.dim() - 1) {}

  Expression read(const Tensor& tensor) const {
    return is_last_ ? buffer(as_sequence(matrix_of(tensor, sizes_.back()))) : readable(expression_of(tensor));
  }

  // Calls write(image) on new memory, and returns that with stock's strides, which are contiguous.
  template <class F>
  Tensor result(at::ScalarType dtype, F write) const {
    Tensor memory = is_last_ ? pooled(sizes_, dtype) : pooled_channels_last(sizes_, dtype);
    write(image_of(is_last_ ? as_sequence(memory) : memory));
    return lazy(std::move(memory), contiguous_strides(sizes_));
  }

 private:
  const at::DimVector sizes_;
  const bool is_last_;
};

}  // namespace mkldnn_ext
