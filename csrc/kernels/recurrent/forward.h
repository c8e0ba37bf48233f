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
                          StateProduct::Shape{1, layer.outputs, units_, false});
    // In the reverse direction a short sequence joins at a later step, so both copies begin with the initial state.
    for (int64_t direction = 0; direction < std::ssize(layer.directions); direction++) {
      for (const Matrix& copy : {recurrence_.state(direction, 0), recurrence_.state(direction, 1)}) {
        for_places({0, layer.batch_sizes[0]}, {0, layer.outputs},
                   [&](Place at) INLINE_LAMBDA { store(copy, at, load(layer.directions[direction].hidden, at)); });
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
    const RecurrentDirection& d = layer_.directions[task.direction];
    const ActiveSequences active = schedule_.active(task, task.step);
    if (active.sequences.count == 0) return;
    for (int64_t gate = 0; gate < gates_; gate++)
      look_ahead(d.gates, active.rows(), {gate * units_ + task.results.first, task.results.count}, task.ahead);
    look_ahead(d.gated, active.rows(), task.results, task.ahead);
    if (!projection_) {
      look_ahead(d.previous_hidden, active.rows(), task.results, task.ahead);
      look_ahead(d.output, active.rows(), task.results, task.ahead);
    }
    task.ahead.pace(recurrence_.work(active.sequences, task.results));
    for (int64_t gate = 0; gate < gates_; gate++) {
      recurrence_.multiply(task.direction, task.step, gate, active.sequences, task.results,
                           {task.sums(gate), schedule_.sum_rows()}, task.ahead);
    }
    const Matrix next =
        projection_ ? projection_->state(task.direction, task.step) : recurrence_.state(task.direction, task.step + 1);
    for_places(active.sequences, task.results, [&](Place sequence) INLINE_LAMBDA {
      const Place row = active.row_of(sequence);
      const Vec hidden = layer_.cell == Cell::lstm ? lstm(task, d, sequence, row) : gru(task, d, sequence, row);
      store(next, sequence, hidden);
      if (!projection_) emit(d, sequence, row, hidden);
    });
  }

  void project(const RecurrentTask& task) const {
    const ActiveSequences active = schedule_.active(task, task.step);
    if (active.sequences.count == 0) return;
    projection_->multiply(task.direction, task.step, 0, active.sequences, task.results,
                          {task.sums(0), schedule_.sum_rows()}, task.ahead);
    const Matrix next = recurrence_.state(task.direction, task.step + 1);
    for_places(active.sequences, task.results, [&](Place sequence) INLINE_LAMBDA {
      const Vec hidden = load(task.sum(0, sequence));
      store(next, sequence, hidden);
      emit(layer_.directions[task.direction], sequence, active.row_of(sequence), hidden);
    });
  }

  ALWAYS_INLINE static void emit(const RecurrentDirection& d, Place sequence, Place row, Vec hidden) {
    store(d.previous_hidden, row, load(d.hidden, sequence));
    store(d.hidden, sequence, hidden);
    store(d.output, row, hidden);
  }

  ALWAYS_INLINE Vec recurrent_product(const RecurrentTask& task, const RecurrentDirection& d, int64_t gate,
                                      Place sequence) const {
    return load(task.sum(gate, sequence)) + load(d.bias, sequence.in_row(0).shifted(gate * units_));
  }

  // Updates the cell, and returns the hidden state before any projection.
  ALWAYS_INLINE Vec lstm(const RecurrentTask& task, const RecurrentDirection& d, Place sequence, Place row) const {
    Vec gates[4];
    UNROLL for (int gate = 0; gate < 4; gate++) {
      const Vec sum = recurrent_product(task, d, gate, sequence) + load(d.gates, row.shifted(gate * units_));
      gates[gate] = gate == 2 ? tanh(sum) : sigmoid(sum);
    }
    UNROLL for (int gate = 0; gate < 4; gate++) store(d.gates, row.shifted(gate * units_), gates[gate]);
    const auto [input, forget, candidate, output] = gates;
    const Vec previous_cell = load(d.cell, sequence);
    const Vec cell = multiply_add(forget, previous_cell, input * candidate);
    store(d.gated, row, previous_cell);
    store(d.cell, sequence, cell);
    return output * tanh(cell);
  }

  // Returns the new hidden state.
  ALWAYS_INLINE Vec gru(const RecurrentTask& task, const RecurrentDirection& d, Place sequence, Place row) const {
    const Place at_update = row.shifted(units_), at_candidate = row.shifted(2 * units_);
    const Vec reset = sigmoid(recurrent_product(task, d, 0, sequence) + load(d.gates, row));
    const Vec update = sigmoid(recurrent_product(task, d, 1, sequence) + load(d.gates, at_update));
    const Vec gated = recurrent_product(task, d, 2, sequence);
    const Vec candidate = tanh(multiply_add(reset, gated, load(d.gates, at_candidate)));
    store(d.gates, row, reset);
    store(d.gates, at_update, update);
    store(d.gates, at_candidate, candidate);
    store(d.gated, row, gated);
    return multiply_add(load(d.hidden, sequence) - candidate, update, candidate);
  }

  const RecurrentLayer& layer_;
  const int64_t gates_ = gate_count(layer_.cell), units_ = layer_.units;
  const RecurrentSchedule schedule_{layer_, /*backward=*/false};
  const StateProduct recurrence_{
      layer_, &RecurrentDirection::recurrent_weight, {gates_, units_, layer_.outputs, false}};
  std::optional<StateProduct> projection_;
};

inline void recur(const RecurrentLayer& layer) { RecurrentForward(layer).run(); }

}  // namespace mkldnn_ext::kernels::TIER
