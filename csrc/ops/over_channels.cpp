// Softmax and maxima over the channels of each pixel. A pass over memory finds a value for each pixel, and the result
// is an expression of that and of the input, so it is seldom written out.
#include "ops/over_channels.h"

#include "ops/formula.h"

namespace mkldnn_ext {

Expression channel_numbers(const Grid& grid) {
  at::DimVector sizes(grid.sizes.size(), 1);
  sizes[grid.channel_dim()] = grid.channels();
  const Tensor numbers = pooled(sizes, at::kFloat);
  std::iota(numbers.mutable_data_ptr<float>(), numbers.mutable_data_ptr<float>() + grid.channels(), 0.f);
  return buffer(numbers);
}

bool gains_over_channels(const Grid& grid) {
  // torch's kernels read a contiguous row once. Their cost for each row matters only while the rows are short.
  constexpr int64_t kLongestRow = 96;
  const bool is_image = grid.order == Order::channels_last && grid.pixels() > 1;
  return grid.channels() > 1 && grid.channels() <= (is_image ? 1 << 24 : kLongestRow);
}

namespace formulas {
namespace {

bool is_over_channels(A a, int64_t dim) {
  const int64_t rank = a.grid().sizes.size(), channel_dim = a.grid().channel_dim();
  const auto has_all_sizes = [&](size_t i) {
    return !a.argument(i).isTensor() || a.argument(i).toTensor().sizes() == a.grid().sizes;
  };
  return (dim == channel_dim || dim == channel_dim - rank) && has_all_sizes(0) && has_all_sizes(1) &&
         gains_over_channels(a.grid());
}

// One value for each pixel.
Tensor reduced(const Term& term, kernels::Combination combination) {
  const bool is_step = term.expression->kind == ExpressionNode::step;  // and so has all of the grid's sizes
  return pixel_totals((is_step ? term : apply(Op::copy, {term})).expression, *term.grid, combination);
}

Term for_each_channel(Tensor values, A a) { return {buffer(std::move(values)), &a.grid()}; }
Term channel_sum(const Term& term, A a) { return for_each_channel(reduced(term, kernels::Combination::sum), a); }
Term channel_maximum(const Term& term, A a) {
  return for_each_channel(reduced(term, kernels::Combination::maximum), a);
}

// Arguments: x, the dimension, and whether to widen the result.
template <bool Logarithm>
Term softmax(A a) {
  if (!is_over_channels(a, a.argument(1).toInt()) || a.argument(2).toBool()) return {};
  const Undisturbed undisturbed;
  const Term shifted = a[0] - channel_maximum(a[0], a);
  const Tensor sums = reduced(apply(Op::exp, {shifted}), kernels::Combination::sum);
  if (Logarithm) return shifted - for_each_channel(sums.log_(), a);
  return apply(Op::exp, {shifted}) * for_each_channel(sums.reciprocal_(), a);
}

// Arguments: the gradient, the forward pass's result, the dimension, and its input's dtype.
template <bool Logarithm>
Term softmax_backward(A a) {
  if (!is_over_channels(a, a.argument(2).toInt()) || a.argument(3).toScalarType() != a.dtype) return {};
  if (Logarithm) return a[0] - apply(Op::exp, {a[1]}) * channel_sum(a[0], a);
  return a[1] * (a[0] - channel_sum(a[0] * a[1], a));
}

// Arguments: x, the dimension, and whether to keep it. As in stock, the first NaN wins, or else the first maximum.
Results maxima(const CapturedCall& call, bool gives_values, bool gives_indices) {
  if (call.a.size() != 3) return {};
  const c10::IValue& dims = call.a[1];
  const c10::IValue& dim = dims.isList() && dims.toListRef().size() == 1 ? dims.toListRef()[0] : dims;
  Operands a(call);
  if (!dim.isInt() || !a.gather() || a.dtype == at::kBool || !is_over_channels(a, dim.toInt())) return {};
  const Undisturbed undisturbed;
  const auto finish = [&](const Tensor& kept, at::ScalarType dtype) {
    return call.a[2].toBool() ? kept.to(dtype) : kept.to(dtype).squeeze(a.grid().channel_dim());
  };
  const Tensor largest = reduced(a[0], kernels::Combination::maximum);
  Results results;
  if (gives_values) results.push_back(finish(largest, a.dtype));
  if (!gives_indices) return results;
  const Term is_number = apply(Op::equal, {a[0], a[0]});
  const Term wins = select(is_number, apply(Op::equal, {a[0], for_each_channel(largest, a)}), 1.0);
  const Term negated_index = Term(channel_numbers(a.grid()), &a.grid()) * -1.0;
  const Term candidates = select(wins, negated_index, -std::numeric_limits<double>::infinity());
  results.push_back(finish(reduced(candidates, kernels::Combination::maximum).neg_(), at::kLong));
  return results;
}

const RegisterCaptures channel_captures{
    {"_softmax", formula(softmax<false>)},
    {"_log_softmax", formula(softmax<true>)},
    {"_softmax_backward_data", formula(softmax_backward<false>)},
    {"_log_softmax_backward_data", formula(softmax_backward<true>)},
    {"amax", [](const CapturedCall& call) { return maxima(call, true, false); }},
    {"argmax", [](const CapturedCall& call) { return maxima(call, false, true); }},
    {"max", [](const CapturedCall& call) { return maxima(call, true, true); }},
};

}  // namespace
}  // namespace formulas
}  // namespace mkldnn_ext
