// The self-check behind verify().
#pragma once

#include <ATen/TensorOperators.h>

#include "diagnostics/report.h"

namespace mkldnn_ext {

bool verifying(const char* name);

// A result may be a sum that cancels, so its error is judged against the size of its terms as well as its own.
struct Terms {
  double magnitude = 0;  // the root mean square of one term
  double count = 1;
  double tolerance = 0;  // if fp32_precision allows a larger error than the dtypes do
};

double root_mean_square(const at::Tensor& tensor);

// Throws unless `got` is `expected` (float64) to within the precision of the least precise of `got` and `operands`.
void verify(const char* name, const std::string& what, const Shapes& operands, const at::Tensor& got,
            const at::Tensor& expected, Terms terms = {});

}  // namespace mkldnn_ext
