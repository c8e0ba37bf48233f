// When and how expressions are computed. Whoever reads one evaluates it on the way, and so it is seldom written out.
//
// An evaluation also writes out any node that a live tensor or another expression still names, if computing it again
// would cost more than a write and a read. A caller's own handle does not count, so pass one that is held just once.
#pragma once

#include "lazy/lowering.h"

namespace mkldnn_ext {

// The node's memory, which is written first if it has none.
Tensor materialized(const Expression& expression);

// Gives the node memory that holds its values and nothing else.
void compact(const Expression& expression);

// The node's memory if it has some, and otherwise an undefined tensor.
Tensor memory_if_any(const Expression& expression);

bool is_pending(const Expression& expression);
bool is_borrowed(const Expression& expression);

// The parts of a concatenation that has not been written out; otherwise just the expression.
c10::SmallVector<Expression, 4> parts_of(const Expression& expression);

// The values in another dtype, or in memory that the node does not keep.
Tensor evaluated(const Expression& expression, at::ScalarType dtype);

// The order in which the values lie, or would be written. Empty if kernels have no such order.
std::optional<Order> order_of(const Expression& expression);

// The same values as an operand of a step on that grid, to which they are broadcast. Null if kernels cannot read them.
Expression fitted(Expression expression, const Grid& grid);

// The same on the expression's own channels-last grid, with all of its sizes.
Expression as_image(Expression expression);

// Writes out some of a new step's operands, if the step would otherwise be too long or hold too much memory.
void make_room(at::ArrayRef<Expression> operands);

// A view of some channels, if that needs nothing to be written; otherwise null.
Expression channels_of(const Expression& expression, kernels::Range channels);

// The same values as a channels-last kernel can read them.
Expression readable(Expression expression);

// What a kernel needs to read such an expression.
class Reader {
 public:
  explicit Reader(const Expression& expression);
  Reader(const Reader&) = delete;

  const kernels::Input& input() const { return input_; }

 private:
  std::optional<Programs> programs_;
  Tensor memory_;
  kernels::Input input_;
};

// Of reading such an expression, for the planner.
struct ReadCost {
  int64_t terms = 0, effort = 0;
  bool is_fast = true;        // plain memory or a fast case
  bool is_rectified = false;  // most channels come from a ReLU
};
ReadCost read_cost(const Expression& expression);

// Sums over the pixels of each sample, or of the batch, as [set][channel]. The expression is fitted to the grid.
std::vector<double> channel_sums(const Expression& expression, const Grid& grid, bool per_sample);

// Sums over the channels, as f32 with a channel dimension of size 1.
Tensor pixel_sums(const Expression& expression, const Grid& grid);

// The sums of a gradient that is about to be read again, for a norm with input x and these means; or with a null x
// for a bias. Both are channels-last. With `writes` the gradient is written out in any case.
std::shared_ptr<const GradientSums> gradient_sums(const Expression& grad, const Expression& x = nullptr,
                                                  at::ArrayRef<float> centre = {}, bool writes = false);

// Of a readable expression, for each sample, or for the batch if that is enough.
std::shared_ptr<const kernels::Moments> moments_of(const Expression& expression, bool per_sample);

Facts facts_of(const Expression& expression);

}  // namespace mkldnn_ext
