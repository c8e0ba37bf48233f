#include "ops/conv/geometry.h"

#include <c10/util/safe_numerics.h>

namespace mkldnn_ext {
namespace {

// With every parameter below 2^31 and every tensor below 2^60 elements, no size computed from them overflows.
constexpr int64_t kLargestParameter = INT32_MAX;

at::DimVector per_dimension(const char* op, const char* name, at::IntArrayRef values, size_t rank, int64_t least) {
  TORCH_CHECK(values.size() == 1 || values.size() == rank, op, ": ", name, " must have 1 or ", rank, " values, got ",
              values);
  for (const int64_t value : values) {
    TORCH_CHECK(value >= least, op, ": ", name, " must be at least ", least, ", got ", values);
    TORCH_CHECK(value <= kLargestParameter, op, ": ", name, " ", values, " overflows; the limit is ",
                kLargestParameter);
  }
  return values.size() == 1 ? at::DimVector(rank, values[0]) : at::DimVector(values);
}

void check_size(const char* op, const char* name, at::IntArrayRef sizes) {
  uint64_t elements = 1;
  for (size_t d = 0; d < sizes.size(); d++) {
    TORCH_CHECK(sizes[d] >= (d ? 1 : 0), op, ": ", name, " has size ", sizes, ", but only its batch may be empty");
    TORCH_CHECK(!c10::mul_overflows(elements, static_cast<uint64_t>(std::max<int64_t>(sizes[d], 1)), &elements) &&
                    elements < uint64_t{1} << 60,
                op, ": the size of ", name, ", ", sizes, ", overflows");
  }
}

Geometry checked_parameters(const char* op, at::IntArrayRef input, at::IntArrayRef weight, at::IntArrayRef padding,
                            at::IntArrayRef stride, at::IntArrayRef dilation, int64_t groups) {
  TORCH_CHECK(weight.size() >= 3 && weight.size() <= 5, op, ": weight must have 3, 4 or 5 dimensions, got size ",
              weight);
  TORCH_CHECK(input.size() == weight.size(), op, ": the input (self) must have ", weight.size(),
              " dimensions like weight ", weight, ", got size ", input);
  TORCH_CHECK(std::ranges::min(weight) > 0 && std::ranges::max(weight) <= kLargestParameter, op,
              ": weight is empty or overflows, with size ", weight);
  check_size(op, "the input (self)", input);
  TORCH_CHECK(groups > 0 && weight[0] % groups == 0, op, ": groups must be positive and divide the ", weight[0],
              " rows of weight ", weight, ", got ", groups);
  const size_t rank = weight.size() - 2;
  return {at::DimVector(input),
          at::DimVector(input),
          at::DimVector(weight),
          per_dimension(op, "padding", padding, rank, 0),
          per_dimension(op, "stride", stride, rank, 1),
          per_dimension(op, "dilation", dilation, rank, 1),
          groups};
}

}  // namespace

Geometry Geometry::checked(const char* op, at::IntArrayRef x, at::IntArrayRef weight, at::IntArrayRef padding,
                           at::IntArrayRef stride, at::IntArrayRef dilation, int64_t groups) {
  Geometry g = checked_parameters(op, x, weight, padding, stride, dilation, groups);
  TORCH_CHECK(x[1] == weight[1] * groups, op, ": the input (self) must have ", weight[1] * groups,
              " channels for weight ", weight, " and groups ", groups, ", got size ", x);
  g.y[1] = weight[0];
  for (size_t d = 0; d < g.rank(); d++) {
    const int64_t room = x[d + 2] + 2 * g.padding[d] - (weight[d + 2] - 1) * g.dilation[d] - 1;
    TORCH_CHECK(room >= 0, op, ": the kernel of weight ", weight, " with dilation ", dilation,
                " is larger than the input (self) ", x, " with padding ", padding);
    g.y[d + 2] = room / g.stride[d] + 1;
  }
  check_size(op, "the output for this padding", g.y);
  return g;
}

Geometry Geometry::checked_transposed(const char* op, at::IntArrayRef y, at::IntArrayRef weight,
                                      at::IntArrayRef padding, at::IntArrayRef output_padding, at::IntArrayRef stride,
                                      at::IntArrayRef dilation, int64_t groups) {
  Geometry g = checked_parameters(op, y, weight, padding, stride, dilation, groups);
  TORCH_CHECK(y[1] == weight[0], op, ": the input must have ", weight[0], " channels for weight ", weight,
              ", got size ", y);
  const at::DimVector extra = per_dimension(op, "output_padding", output_padding, g.rank(), 0);
  g.x[1] = weight[1] * groups;
  for (size_t d = 0; d < g.rank(); d++) {
    TORCH_CHECK(y[d + 2] <= kLargestParameter, op, ": the size of the input, ", y, ", overflows");
    g.x[d + 2] = (y[d + 2] - 1) * g.stride[d] - 2 * g.padding[d] + (weight[d + 2] - 1) * g.dilation[d] + extra[d] + 1;
  }
  check_size(op, "the output for this stride and padding", g.x);
  return g;
}

at::IntArrayRef Geometry::sizes_of(kernels::Pass pass) const {
  return pass == kernels::Pass::forward ? y : pass == kernels::Pass::input_gradient ? x : weight;
}

kernels::Window Geometry::window() const {
  return {extent_of(at::IntArrayRef(weight).slice(2)), extent_of(stride), extent_of(padding, 0), extent_of(dilation)};
}

void check_convolution_dtypes(const char* op, const char* activation_name, at::ScalarType activation,
                              at::ScalarType weight) {
  TORCH_CHECK(activation == at::kFloat || activation == at::kBFloat16, op, ": the dtype of ", activation_name,
              " must be float32 or bfloat16, got ", activation);
  TORCH_CHECK(weight == at::kFloat || weight == activation, op, ": the dtype of weight must be float32 or that of ",
              activation_name, " (", activation, "), got ", weight);
}

void check_bias(const char* op, const Tensor& bias, int64_t channels, at::ScalarType activation) {
  if (!bias.defined()) return;
  TORCH_CHECK(bias.dim() == 1 && bias.size(0) == channels, op, ": bias must have size [", channels, "], got ",
              bias.sizes());
  TORCH_CHECK(bias.scalar_type() == at::kFloat || bias.scalar_type() == activation, op,
              ": the dtype of bias must be float32 or that of the input (", activation, "), got ", bias.scalar_type());
}

}  // namespace mkldnn_ext
