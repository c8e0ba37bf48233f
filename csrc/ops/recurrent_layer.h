// One layer of an LSTM or GRU, in one or both directions, with its autograd node.
#pragma once

#include "ops/node.h"

namespace mkldnn_ext {

struct RecurrentOptions {
  kernels::Cell cell;
  int64_t directions;
  bool has_biases;
  bool is_projected = false;
  std::vector<int64_t> batch_sizes = {};                              // the sequences at each time step
  at::ScalarType hidden_dtype = at::kFloat, cell_dtype = at::kFloat;  // of the results; the output has hidden_dtype

  // Whether stock would run oneDNN's kernel. That saves all its operands, and the input's gradient is contiguous.
  bool stock_is_fused = false;

  const char* name() const { return cell == kernels::Cell::lstm ? "lstm" : "gru"; }
  size_t state_count() const { return cell == kernels::Cell::lstm ? 2 : 1; }

  // A direction's parameters are the input's weight, the recurrent weight, their two biases, and the projection's
  // weight.
  size_t parameters_per_direction() const { return 2 + 2 * has_biases + is_projected; }
};

// `x` is [time, sequence, feature], or packed as [row, feature]. `states` are the initial hidden state and an LSTM's
// cell, as [direction, sequence, feature]. Returns the output and then the final states. The caller has checked all
// sizes.
variable_list recurrent_layer(const RecurrentOptions& options, const Tensor& x, at::TensorList states,
                              at::TensorList parameters);

// The error that verify() allows. It follows the products, since results may be f32 although the products are not.
double recurrent_tolerance(bool is_bf16);

}  // namespace mkldnn_ext
