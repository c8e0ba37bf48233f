// The check behind Python's verify(), which compares each result of our kernels with torch's result in float64.
#pragma once

#include <ATen/TensorOperators.h>

#include "diagnostics/report.h"

namespace mkldnn_ext {

// Whether verify() is on, and does not exclude the operator that reports show under this name.
bool verifying(const char* name);

// A result may be a sum that cancels, so its error is judged against the size of its terms as well as its own.
struct Terms {
  double magnitude = 0;  // the root mean square of one term
  double count = 1;      // the number of terms in one element of the result
  double tolerance = 0;  // set if fp32_precision allows a larger error than the dtypes do
};

// NaN and infinities count as 0.
double root_mean_square(const at::Tensor& tensor);

// Throws unless `got` matches `expected`, which is in float64. The tolerance is that of the least precise dtype among
// `got` and `operands`. The message names the operator as `name`, and the result as `what`.
void verify(const char* name, const std::string& what, const Shapes& operands, const at::Tensor& got,
            const at::Tensor& expected, Terms terms = {});

}  // namespace mkldnn_ext
