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

// The sizes of an expression, which has two dimensions or more. Kernels see them as samples x pixels x channels, where
// the channels are the innermost dimension of `order`, and the pixels are all the others but the first.
struct Grid {
  at::DimVector sizes;
  Order order = Order::channels_last;

  int64_t channel_dim() const { return order == Order::rows ? sizes.size() - 1 : 1; }
  int64_t channels() const { return sizes[channel_dim()]; }
  int64_t numel() const { return c10::multiply_integers(sizes); }
  int64_t pixels() const { return numel() / sizes[0] / channels(); }
  Strides strides() const { return order == Order::rows ? contiguous_strides(sizes) : channels_last_strides(sizes); }

  // Whether a kernel that takes the samples one by one would spend most of its time between them.
  // That is so with fewer than 64 elements in a sample, which are four of the widest vectors.
  bool has_tiny_samples() const { return sizes[0] > 1 && pixels() > 1 && numel() < 64 * sizes[0]; }

  // Describes for the kernels how to walk `memory`, which has as many dimensions and is broadcast to these sizes.
  // Returns nothing if its pixels are not evenly spaced, or if its channels have gaps.
  std::optional<kernels::Array> array_of(const Tensor& memory) const;
};

// Per-channel sums that the kernel which wrote a gradient g has gathered: the sums of g, and if x is given those of
// g * (x - centre). There is one set of sums for the batch, or one for each sample.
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

// What a kernel has produced.
struct Computed {
  Tensor memory;
  Facts facts = {};
};

struct EpilogueForm;  // pending.h defines it; this file only passes the pointer on

// A convolution that has not run yet. It may be offered an epilogue. The result has `facts.sums` exactly if it took it.
using Pending = std::function<Computed(const EpilogueForm* epilogue)>;

// Once a node is shared, only a thread that holds a Graph (graph.h) may change it, or read the fields that can change.
struct ExpressionNode {
  enum Kind { buffer, constant, bits, pending, step, concatenation };

  Kind kind;
  Grid grid;  // empty for a constant. A step's operands have its grid, except that buffers may be broadcast
  at::ScalarType dtype;
  c10::SmallVector<Expression, 4> operands = {};  // for a step or a concatenation
  kernels::Op op = kernels::Op::copy;             // for a step
  kernels::Act act = kernels::Act::none;          // for a step that applies or differentiates an activation
  float value = 0;                                // for a constant
  Tensor memory = {};                             // for a buffer or bits
  int64_t first_bit = 0, bit_pitch = 0;           // for bits
  Pending convolution = nullptr;                  // for a pending node
  Facts facts = {};
  double held_bytes = 0;                // the size of the storages that it reads, each counted once for each path to it
  bool borrowed = false;                // it reads a user's memory, which may change once the current operator returns
  bool busy = false;                    // some thread is computing it
  std::atomic<int> recorded_reads = 0;  // how many recorded operators have read it; each will send it a gradient

  at::IntArrayRef sizes() const { return grid.sizes; }
  bool is_step(kernels::Op which) const { return kind == step && op == which; }

  // The size of its values once they are written out.
  double bytes() const { return grid.numel() * c10::elementSize(dtype); }
};

Expression buffer(Tensor memory, bool borrowed = false);
Expression buffer(Computed computed);
Expression constant(float value);

// A mask with one bit for each element. Each pixel begins `pitch` bits after the one before.
Expression bit_mask(Tensor memory, const Grid& grid, int64_t pitch);

Expression pending(Pending convolution, at::IntArrayRef sizes, at::ScalarType dtype);

Expression step(const Grid& grid, at::ScalarType dtype, kernels::Op op, at::ArrayRef<Expression> operands,
                kernels::Act act = kernels::Act::none);

// Joins channels-last parts along the channels.
Expression concatenation(at::ArrayRef<Expression> parts, at::ScalarType dtype);

// Makes an operand for a channels-last grid out of one value for each channel, or for each channel of each sample.
Expression per_channel(at::ArrayRef<float> values, const Grid& grid);

}  // namespace mkldnn_ext
