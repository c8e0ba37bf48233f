// When and how expressions are computed. A kernel evaluates one as it reads it, so most are never written out.
//
// An evaluation also writes out any node that a live tensor or another expression still holds, if computing it again
// would cost more than a write and a read. Holders are found by counting references. One handle of the caller's is
// expected, so do not pass an expression of which the caller keeps a second copy.
#pragma once

#include "lazy/pending.h"

namespace mkldnn_ext {

// Returns the node's memory, and first writes its values out if it has none.
Tensor materialized(const Expression& expression);

// Gives the node memory that holds its values and nothing else.
void compact(const Expression& expression);

// Returns the node's memory if it has some, and otherwise an undefined tensor.
Tensor memory_if_any(const Expression& expression);

bool is_borrowed(const Expression& expression);

// Returns the parts of a concatenation that has not been written out. Any other expression is its only part.
c10::SmallVector<Expression, 4> parts_of(const Expression& expression);

// Returns the values in `dtype`. Unlike `materialized`, it leaves a formula unwritten. The result of a buffer that has
// that dtype already is the buffer itself.
Tensor evaluated(const Expression& expression, at::ScalarType dtype);

// Returns the order in which the values lie, or would be written. It is empty if kernels can walk them in neither.
std::optional<Order> order_of(const Expression& expression);

// Returns the same values as an operand for a step on `grid`, to whose sizes they are broadcast. It copies them if
// their order does not suit. The result is null if kernels cannot read such a broadcast.
Expression fitted(Expression expression, const Grid& grid);

// Returns the same values on a channels-last grid of the expression's sizes, with no dimension left to broadcast.
Expression as_image(Expression expression);

// Writes out some of a new step's operands, if the step would otherwise be too long or hold too much memory.
void make_room(at::ArrayRef<Expression> operands);

// Returns a slice of the channels of a channels-last formula, without computing it. Any other expression gives null.
Expression channels_of(const Expression& expression, kernels::Range channels);

// Returns the same values in a form that a channels-last kernel can read. It writes them out or copies them if need be.
Expression readable(Expression expression);

// Lowers a readable expression for a kernel, and keeps alive all that the kernel will read.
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

// What it costs a kernel to read one element of a readable expression. The planner prices it.
struct ReadCost {
  int64_t terms = 0;          // the arrays that a formula reads; 0 for plain memory
  int64_t effort = 0;         // its arithmetic, in units of one addition
  bool is_fast = true;        // it is plain memory or a fast case
  bool is_rectified = false;  // most channels come from a ReLU
};
ReadCost read_cost(const Expression& expression);

// Returns the sums over the pixels of each sample, or of the batch, as [set][channel]. The expression must have been
// fitted to the grid.
std::vector<double> channel_sums(const Expression& expression, const Grid& grid, bool per_sample);

// Returns the sums over the channels, as f32 with a channel dimension of size 1.
Tensor pixel_sums(const Expression& expression, const Grid& grid);

// Returns the sums of a gradient that is about to be read again. A norm passes its input as `x` and its means as
// `centre`, and a bias passes neither. Both images are channels-last. With `writes`, a pass that computes the sums also
// writes the gradient out, however cheap its formula is.
std::shared_ptr<const GradientSums> gradient_sums(const Expression& grad, const Expression& x = nullptr,
                                                  at::ArrayRef<float> centre = {}, bool writes = false);

// Returns the mean and variance of each channel of a readable expression. With `per_sample` there is a set for each
// sample. Without it there may be one for the batch, or one for each sample if those are known already.
std::shared_ptr<const kernels::Moments> moments_of(const Expression& expression, bool per_sample);

Facts facts_of(const Expression& expression);

}  // namespace mkldnn_ext
