// The arguments of the kernels of an LSTM or GRU layer.
//
// Sequences are packed as torch packs them. They are sorted by falling length, and the matrices have a row for each
// sequence that has not ended, time step after time step. A batch of equal lengths is the case in which none ends
// early.
#pragma once

#include <span>

#include "kernels/image.h"

namespace mkldnn_ext::kernels {

enum class Cell { lstm, gru };

// In torch's order, an LSTM has input, forget, candidate and output gates, and a GRU has reset, update and candidate.
constexpr int64_t gate_count(Cell cell) { return cell == Cell::lstm ? 4 : 3; }
constexpr int kCandidateGate = 2;

// An optional matrix has no data if it is absent.
struct Matrix {
  void* data = nullptr;
  Dtype dtype = Dtype::f32;
  int64_t pitch = 0;  // elements from one row to the next
};

struct RecurrentDirection {
  Matrix recurrent_weight = {};   // [gate][unit][output]
  Matrix projection_weight = {};  // [output][unit]; optional
  Matrix bias = {};               // one row of [gate][unit], added to the recurrent product; optional

  // The states are f32, with a row for each sequence that is padded to 16 elements. They hold the initial states, and
  // get the final ones. In the backward pass they hold the final states' gradients, and get those of the initial ones.
  Matrix hidden = {}, cell = {};

  // The forward pass writes this. The backward pass reads its gradient here, which is optional.
  Matrix output = {};

  // [row][gate][unit]. It holds the product of the input, which the forward pass replaces with the gates' values.
  Matrix gates = {};

  // The forward pass also keeps these for the backward pass, if it is given them. They are the hidden state before each
  // step, and what the forget or reset gate multiplies: the cell before the step, or the candidate's recurrent product.
  Matrix previous_hidden = {}, gated = {};

  // The backward pass writes the gradients of the input's product and, for a GRU, of the recurrent one. In an LSTM the
  // two are equal.
  Matrix grad_input_product = {}, grad_recurrent_product = {};

  // With a projection, it also writes the projection's input and the gradient of its result.
  Matrix unprojected = {}, grad_projected = {};
};

struct RecurrentLayer {
  Cell cell;
  int64_t units, outputs;                          // the widths of a gate and of the hidden state
  std::span<const int64_t> batch_sizes;            // the sequences at each time step
  std::span<const RecurrentDirection> directions;  // the second runs from the last time step to the first

  bool is_projected() const { return directions[0].projection_weight.data; }
};

}  // namespace mkldnn_ext::kernels
