// The checked shape of one convolution from x to y.
#pragma once

#include "lazy/image.h"

namespace mkldnn_ext {

struct Geometry {
  at::DimVector x, y, weight;  // sizes
  at::DimVector padding, stride, dilation;
  int64_t groups;

  // Each throws an error that names `op` and the argument at fault. A list of one value stands for every dimension.
  static Geometry checked(const char* op, at::IntArrayRef x, at::IntArrayRef weight, at::IntArrayRef padding,
                          at::IntArrayRef stride, at::IntArrayRef dilation, int64_t groups);
  // A transposed convolution maps y to x.
  static Geometry checked_transposed(const char* op, at::IntArrayRef y, at::IntArrayRef weight, at::IntArrayRef padding,
                                     at::IntArrayRef output_padding, at::IntArrayRef stride, at::IntArrayRef dilation,
                                     int64_t groups);

  size_t rank() const { return x.size() - 2; }
  double products() const { return 1.0 * c10::multiply_integers(y) * c10::multiply_integers(weight) / weight[0]; }
  at::IntArrayRef sizes_of(kernels::Pass pass) const;
  kernels::Window window() const;
};

// Activations and weights are f32 with f32, bf16 with bf16, or bf16 with f32.
void check_convolution_dtypes(const char* op, const char* activation_name, at::ScalarType activation,
                              at::ScalarType weight);

// `bias` is optional.
void check_bias(const char* op, const Tensor& bias, int64_t channels, at::ScalarType activation);

}  // namespace mkldnn_ext
