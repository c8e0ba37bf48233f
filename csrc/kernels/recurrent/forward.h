// The time steps of an LSTM or GRU layer, whose input has already been multiplied by its weight.
//
//   for each step, and each block of units (schedule.h has the order)
//     sums[gate][sequence][unit] = hidden[sequence] * recurrent_weight[gate][unit]
//     apply the gates to the sums, and write the block of the new states
//   with a projection, then for each block of outputs
//     hidden[sequence][output] = unprojected[sequence] * projection_weight[output]
#pragma once

#include "kernels/recurrent/schedule.h"
#include "kernels/simd/math.h"

namespace mkldnn_ext::kernels::TIER {

class RecurrentForward {
 public:
  explicit RecurrentForward(const RecurrentLayer& layer) : layer_(layer) {
    if (layer.is_projected())
      projection_.emplace(layer, &RecurrentDirection::projection_weight,
                          StateProduct::Shape{.gates = 1, .rows = layer.outputs, .columns = units_, .backward = false});
    // In the reverse direction a short sequence joins at a later step, so both copies begin with the initial state.
    for (int64_t direction = 0; direction < std::ssize(layer.directions); direction++) {
      for (const Matrix& copy : {recurrence_.state(direction, 0), recurrence_.state(direction, 1)}) {
        for_matrix_vectors({0, layer.batch_sizes[0]}, {0, layer.outputs}, [&](VectorIndex at) INLINE_LAMBDA {
          store(copy, at, load(layer.directions[direction].hidden, at));
        });
      }
    }
  }

  void run() const {
    std::vector<RecurrentPhase> phases{{units_, [this](const RecurrentTask& task) { update_units(task); }}};
    if (projection_) phases.push_back({layer_.outputs, [this](const RecurrentTask& task) { project(task); }});
    schedule_.run(std::ssize(layer_.batch_sizes), phases);
  }

 private:
  void update_units(const RecurrentTask& task) const {
    const RecurrentDirection& tensors = layer_.directions[task.direction];
    const ActiveSequences active = schedule_.active(task, task.step);
    if (active.sequences.count == 0) return;
    for (int64_t gate = 0; gate < gates_; gate++)
      add_to_lookahead(tensors.gates, active.rows(), {gate * units_ + task.results.first, task.results.count},
                       task.ahead);
    add_to_lookahead(tensors.gated, active.rows(), task.results, task.ahead);
    if (!projection_) {
      add_to_lookahead(tensors.previous_hidden, active.rows(), task.results, task.ahead);
      add_to_lookahead(tensors.output, active.rows(), task.results, task.ahead);
    }
    task.ahead.pace(recurrence_.work(active.sequences, task.results));
    for (int64_t gate = 0; gate < gates_; gate++) {
      recurrence_.multiply(task.direction, task.step, gate, active.sequences, task.results,
                           {task.sums(gate), schedule_.sum_rows()}, task.ahead);
    }
    const Matrix next_state =
        projection_ ? projection_->state(task.direction, task.step) : recurrence_.state(task.direction, task.step + 1);
    for_matrix_vectors(active.sequences, task.results, [&](VectorIndex sequence) INLINE_LAMBDA {
      const VectorIndex row = active.row_of(sequence);
      const Vec hidden =
          layer_.cell == Cell::lstm ? lstm(task, tensors, sequence, row) : gru(task, tensors, sequence, row);
      store(next_state, sequence, hidden);
      if (!projection_) write_hidden(tensors, sequence, row, hidden);
    });
  }

  void project(const RecurrentTask& task) const {
    const ActiveSequences active = schedule_.active(task, task.step);
    if (active.sequences.count == 0) return;
    projection_->multiply(task.direction, task.step, 0, active.sequences, task.results,
                          {task.sums(0), schedule_.sum_rows()}, task.ahead);
    const Matrix next_state = recurrence_.state(task.direction, task.step + 1);
    for_matrix_vectors(active.sequences, task.results, [&](VectorIndex sequence) INLINE_LAMBDA {
      const Vec hidden = load(task.sum(0, sequence));
      store(next_state, sequence, hidden);
      write_hidden(layer_.directions[task.direction], sequence, active.row_of(sequence), hidden);
    });
  }

  ALWAYS_INLINE static void write_hidden(const RecurrentDirection& tensors, VectorIndex sequence, VectorIndex row,
                                         Vec hidden) {
    store(tensors.previous_hidden, row, load(tensors.hidden, sequence));
    store(tensors.hidden, sequence, hidden);
    store(tensors.output, row, hidden);
  }

  ALWAYS_INLINE Vec recurrent_product(const RecurrentTask& task, const RecurrentDirection& tensors, int64_t gate,
                                      VectorIndex sequence) const {
    return load(task.sum(gate, sequence)) + load(tensors.bias, sequence.in_row(0).shifted(gate * units_));
  }

  // Updates the cell, and returns the hidden state before any projection.
  ALWAYS_INLINE Vec lstm(const RecurrentTask& task, const RecurrentDirection& tensors, VectorIndex sequence,
                         VectorIndex row) const {
    Vec gates[4];
    UNROLL for (int gate = 0; gate < 4; gate++) {
      const Vec sum =
          recurrent_product(task, tensors, gate, sequence) + load(tensors.gates, row.shifted(gate * units_));
      gates[gate] = gate == kCandidateGate ? tanh(sum) : sigmoid(sum);
    }
    UNROLL for (int gate = 0; gate < 4; gate++) store(tensors.gates, row.shifted(gate * units_), gates[gate]);
    const auto [input, forget, candidate, output] = gates;
    const Vec previous_cell = load(tensors.cell, sequence);
    const Vec cell = multiply_add(forget, previous_cell, input * candidate);
    store(tensors.gated, row, previous_cell);
    store(tensors.cell, sequence, cell);
    return output * tanh(cell);
  }

  // Returns the new hidden state.
  ALWAYS_INLINE Vec gru(const RecurrentTask& task, const RecurrentDirection& tensors, VectorIndex sequence,
                        VectorIndex row) const {
    const VectorIndex at_update = row.shifted(units_);
    const VectorIndex at_candidate = row.shifted(2 * units_);
    const Vec reset = sigmoid(recurrent_product(task, tensors, 0, sequence) + load(tensors.gates, row));
    const Vec update = sigmoid(recurrent_product(task, tensors, 1, sequence) + load(tensors.gates, at_update));
    const Vec gated = recurrent_product(task, tensors, kCandidateGate, sequence);
    const Vec candidate = tanh(multiply_add(reset, gated, load(tensors.gates, at_candidate)));
    store(tensors.gates, row, reset);
    store(tensors.gates, at_update, update);
    store(tensors.gates, at_candidate, candidate);
    store(tensors.gated, row, gated);
    return multiply_add(load(tensors.hidden, sequence) - candidate, update, candidate);
  }

  const RecurrentLayer& layer_;
  const int64_t gates_ = gate_count(layer_.cell), units_ = layer_.units;
  const RecurrentSchedule schedule_{layer_, /*backward=*/false};
  const StateProduct recurrence_{layer_,
                                 &RecurrentDirection::recurrent_weight,
                                 {.gates = gates_, .rows = units_, .columns = layer_.outputs, .backward = false}};
  std::optional<StateProduct> projection_;
};

inline void recur(const RecurrentLayer& layer) { RecurrentForward(layer).run(); }

}  // namespace mkldnn_ext::kernels::TIER
