// Backpropagation through the time steps of an LSTM or GRU layer. It gives the gradients of the gates' products, from
// which those of the weights and the input follow by one large product each.
//
//   for each step, and each block of outputs (schedule.h has the order)
//     grad_hidden[sequence][output] = sum over the gates of grad_gates[sequence][gate] * weight[gate][:, output]
//     add the output's gradient, and differentiate this block of the gates for the next step
//
// With a projection, the gates are differentiated in a second phase, after the product with the projection's weight.
// One more step than there are time steps leaves the gradient of the initial state.
#pragma once

#include "kernels/recurrent/schedule.h"
#include "kernels/simd/math.h"

namespace mkldnn_ext::kernels::TIER {

class RecurrentBackward {
 public:
  explicit RecurrentBackward(const RecurrentLayer& layer) : layer_(layer) {
    if (layer.is_projected())
      projection_.emplace(layer, &RecurrentDirection::projection_weight,
                          StateProduct::Shape{.gates = 1, .rows = layer.outputs, .columns = units_, .backward = true});
  }

  void run() const {
    std::vector<RecurrentPhase> phases{
        {layer_.outputs, [this](const RecurrentTask& task) { multiply_by_recurrent_weight(task); }}};
    if (projection_) phases.push_back({units_, [this](const RecurrentTask& task) { multiply_by_projection(task); }});
    schedule_.run(std::ssize(layer_.batch_sizes) + 1, phases);
  }

 private:
  void multiply_by_recurrent_weight(const RecurrentTask& task) const {
    const RecurrentDirection& tensors = layer_.directions[task.direction];
    const ActiveSequences active = schedule_.active(task, task.step);
    if (const Range previous_sequences = schedule_.active(task, task.step - 1).sequences;
        previous_sequences.count > 0) {
      add_to_lookahead(tensors.output, active.rows(), task.results, task.ahead);
      if (!projection_) look_ahead_to_gates(task, active);
      task.ahead.pace(recurrence_.work(previous_sequences, task.results));
      float* const grad_hidden = static_cast<float*>(tensors.hidden.data) +
                                 previous_sequences.first * tensors.hidden.pitch + task.results.first;
      for (int64_t gate = 0; gate < gates_; gate++) {
        // A GRU's new state also depends on the old one directly, and that part of the gradient is there already.
        const bool accumulates = gate > 0 || layer_.cell == Cell::gru;
        recurrence_.multiply(task.direction, task.step, gate, previous_sequences, task.results,
                             {grad_hidden, hidden_rows_.data(), accumulates}, task.ahead);
      }
    }
    const Matrix projected = projection_ ? projection_->state(task.direction, task.step) : Matrix{};
    for_matrix_vectors(active.sequences, task.results, [&](VectorIndex sequence) INLINE_LAMBDA {
      const VectorIndex row = active.row_of(sequence);
      const Vec grad = load(tensors.hidden, sequence) + load(tensors.output, row);
      if (projection_) {
        store(projected, sequence, grad);
        store(tensors.grad_projected, row, grad);
      } else {
        store(task.sum(0, sequence), grad);
      }
    });
    if (!projection_) differentiate_gates(task, active);
  }

  void multiply_by_projection(const RecurrentTask& task) const {
    const ActiveSequences active = schedule_.active(task, task.step);
    if (active.sequences.count == 0) return;
    look_ahead_to_gates(task, active);
    task.ahead.pace(projection_->work(active.sequences, task.results));
    projection_->multiply(task.direction, task.step, 0, active.sequences, task.results,
                          {task.sums(0), schedule_.sum_rows()}, task.ahead);
    differentiate_gates(task, active);
  }

  void look_ahead_to_gates(const RecurrentTask& task, const ActiveSequences& active) const {
    const RecurrentDirection& tensors = layer_.directions[task.direction];
    add_to_lookahead(tensors.gated, active.rows(), task.results, task.ahead);
    if (layer_.cell == Cell::gru) add_to_lookahead(tensors.previous_hidden, active.rows(), task.results, task.ahead);
    for (int64_t gate = 0; gate < gates_; gate++) {
      const Range columns{gate * units_ + task.results.first, task.results.count};
      for (const Matrix* matrix : {&tensors.gates, &tensors.grad_input_product, &tensors.grad_recurrent_product})
        add_to_lookahead(*matrix, active.rows(), columns, task.ahead);
    }
  }

  // Reads the gradient of the hidden state, before any projection, from `task.sums(0)`.
  void differentiate_gates(const RecurrentTask& task, const ActiveSequences& active) const {
    const RecurrentDirection& tensors = layer_.directions[task.direction];
    Matrix next_states[4];
    for (int64_t gate = 0; gate < gates_; gate++)
      next_states[gate] = recurrence_.state(task.direction, task.step + 1, gate);
    for_matrix_vectors(active.sequences, task.results, [&](VectorIndex sequence) INLINE_LAMBDA {
      const VectorIndex row = active.row_of(sequence);
      const Vec grad = load(task.sum(0, sequence));
      if (layer_.cell == Cell::lstm) {
        lstm(tensors, sequence, row, grad, next_states);
      } else {
        gru(tensors, sequence, row, grad, next_states);
      }
    });
  }

  // The derivatives of the two activations, in terms of their results.
  ALWAYS_INLINE static Vec sigmoid_slope(Vec value) { return (1.f - value) * value; }
  ALWAYS_INLINE static Vec tanh_slope(Vec value) { return 1.f - value * value; }

  ALWAYS_INLINE void lstm(const RecurrentDirection& tensors, VectorIndex sequence, VectorIndex row, Vec grad,
                          const Matrix* next_states) const {
    const Vec input = load(tensors.gates, row);
    const Vec forget = load(tensors.gates, row.shifted(units_));
    const Vec candidate = load(tensors.gates, row.shifted(2 * units_));
    const Vec output = load(tensors.gates, row.shifted(3 * units_));
    const Vec previous_cell = load(tensors.gated, row);
    const Vec tanh_of_cell = tanh(multiply_add(forget, previous_cell, input * candidate));
    const Vec grad_cell = load(tensors.cell, sequence) + grad * output * tanh_slope(tanh_of_cell);
    const Vec grads[] = {grad_cell * candidate * sigmoid_slope(input),
                         grad_cell * previous_cell * sigmoid_slope(forget), grad_cell * input * tanh_slope(candidate),
                         grad * tanh_of_cell * sigmoid_slope(output)};
    store(tensors.cell, sequence, grad_cell * forget);
    store(tensors.unprojected, row, output * tanh_of_cell);
    UNROLL for (int gate = 0; gate < 4; gate++) {
      store(tensors.grad_input_product, row.shifted(gate * units_), grads[gate]);
      store(next_states[gate], sequence, grads[gate]);
    }
  }

  ALWAYS_INLINE void gru(const RecurrentDirection& tensors, VectorIndex sequence, VectorIndex row, Vec grad,
                         const Matrix* next_states) const {
    const Vec reset = load(tensors.gates, row);
    const Vec update = load(tensors.gates, row.shifted(units_));
    const Vec candidate = load(tensors.gates, row.shifted(2 * units_));
    const Vec grad_candidate = grad * (1.f - update) * tanh_slope(candidate);
    const Vec grads[] = {grad_candidate * load(tensors.gated, row) * sigmoid_slope(reset),
                         grad * (load(tensors.previous_hidden, row) - candidate) * sigmoid_slope(update),
                         grad_candidate};
    store(tensors.hidden, sequence, grad * update);
    UNROLL for (int gate = 0; gate < 3; gate++) {
      const Vec recurrent = gate == kCandidateGate ? grad_candidate * reset : grads[gate];
      store(tensors.grad_input_product, row.shifted(gate * units_), grads[gate]);
      store(tensors.grad_recurrent_product, row.shifted(gate * units_), recurrent);
      store(next_states[gate], sequence, recurrent);
    }
  }

  const RecurrentLayer& layer_;
  const int64_t gates_ = gate_count(layer_.cell), units_ = layer_.units;
  const RecurrentSchedule schedule_{layer_, /*backward=*/true};
  const StateProduct recurrence_{layer_,
                                 &RecurrentDirection::recurrent_weight,
                                 {.gates = gates_, .rows = units_, .columns = layer_.outputs, .backward = true}};
  std::optional<StateProduct> projection_;
  const std::vector<int64_t> hidden_rows_ = multiples(kSequencesAtOnce, layer_.directions[0].hidden.pitch);
};

inline void recur_backward(const RecurrentLayer& layer) { RecurrentBackward(layer).run(); }

}  // namespace mkldnn_ext::kernels::TIER
