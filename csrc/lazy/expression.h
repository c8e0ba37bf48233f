// Values that are yet to be computed: a small graph of element-wise steps over buffers, constants, bit masks and
// pending convolutions. Tensors and other expressions share its nodes. A node's values never change, but once they have
// been written out it becomes a buffer and lets go of its operands.
#pragma once

#include "lazy/image.h"

namespace mkldnn_ext {

struct ExpressionNode;
using Expression = std::shared_ptr<ExpressionNode>;

// Which dimension is innermost when an expression is evaluated: dimension 1, or the last.
enum class Order { channels_last, rows };

// The sizes of an expression, of two dimensions or more, as samples x pixels x channels.
struct Grid {
  at::DimVector sizes;
  Order order = Order::channels_last;

  int64_t channel_dim() const { return order == Order::rows ? sizes.size() - 1 : 1; }
  int64_t channels() const { return sizes[channel_dim()]; }
  int64_t numel() const { return c10::multiply_integers(sizes); }
  int64_t pixels() const { return numel() / sizes[0] / channels(); }
  Strides strides() const { return order == Order::rows ? contiguous_strides(sizes) : channels_last_strides(sizes); }

  // Whether a kernel that takes the samples one by one would spend most of its time between them.
  bool has_tiny_samples() const { return sizes[0] > 1 && pixels() > 1 && numel() < 64 * sizes[0]; }

  // How kernels walk memory of the same rank, which is broadcast to these sizes. Empty if they cannot.
  std::optional<kernels::Array> array_of(const Tensor& memory) const;
};

// Per-channel sums of a gradient g, gathered by whoever wrote it: of g, and of g * (x - centre) if x is given.
struct GradientSums {
  std::vector<double> values;  // [set][kernels::kSums][channel]
  std::weak_ptr<ExpressionNode> x = {};
  std::vector<float> centre = {};
};

// What is known about a node's values, and saves a norm or a bias gradient a pass over memory.
struct Facts {
  std::shared_ptr<const kernels::Moments> moments = nullptr;
  std::shared_ptr<const GradientSums> sums = nullptr;
};

struct Computed {
  Tensor memory;
  Facts facts = {};
};

// Runs a convolution. Given an activation, it may multiply by that one's derivative, and then returns sums.
struct FastForm;
using Pending = std::function<Computed(const FastForm* activation)>;

// All that is not const belongs to whoever holds a Graph (graph.h), once the node is shared.
struct ExpressionNode {
  enum Kind { buffer, constant, bits, pending, step, concatenation };

  Kind kind;
  Grid grid;  // empty for a constant. A step's operands have its grid, but buffers may be broadcast
  at::ScalarType dtype;
  c10::SmallVector<Expression, 4> operands = {};
  kernels::Op op = kernels::Op::copy;
  kernels::Act act = kernels::Act::none;
  float value = 0;
  Tensor memory = {};
  int64_t first_bit = 0, bit_pitch = 0;
  Pending convolution = nullptr;
  Facts facts = {};
  double held_bytes = 0;                // of the storages that it reads, each counted once for each path to it
  bool borrowed = false;                // it reads a user's memory, which may change once the current operator returns
  bool busy = false;                    // some thread is computing it
  std::atomic<int> recorded_reads = 0;  // by operators that autograd records, each of which will send it a gradient

  at::IntArrayRef sizes() const { return grid.sizes; }
  double bytes() const { return grid.numel() * c10::elementSize(dtype); }  // once it is written out
};

Expression buffer(Tensor memory, bool borrowed = false);
Expression buffer(Computed computed);
Expression constant(float value);

// Values of 0 and 1. Each pixel begins `pitch` bits after the one before.
Expression bit_mask(Tensor memory, const Grid& grid, int64_t pitch);

Expression pending(Pending convolution, at::IntArrayRef sizes, at::ScalarType dtype);

Expression step(const Grid& grid, at::ScalarType dtype, kernels::Op op, at::ArrayRef<Expression> operands,
                kernels::Act act = kernels::Act::none);

// Channels-last parts, side by side along the channels.
Expression concatenation(at::ArrayRef<Expression> parts, at::ScalarType dtype);

// f32 values for each channel, or for each channel of each sample, as an operand on a channels-last grid.
Expression per_channel(at::ArrayRef<float> values, const Grid& grid);

}  // namespace mkldnn_ext
