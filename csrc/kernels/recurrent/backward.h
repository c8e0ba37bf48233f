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
                          StateProduct::Shape{1, layer.outputs, units_, true});
  }

  void run() const {
    std::vector<RecurrentPhase> phases{{layer_.outputs, [this](const RecurrentTask& task) { propagate(task); }}};
    if (projection_) phases.push_back({units_, [this](const RecurrentTask& task) { unproject(task); }});
    schedule_.run(std::ssize(layer_.batch_sizes) + 1, phases);
  }

 private:
  void propagate(const RecurrentTask& task) const {
    const RecurrentDirection& d = layer_.directions[task.direction];
    const ActiveSequences active = schedule_.active(task, task.step);
    if (const Range earlier = schedule_.active(task, task.step - 1).sequences; earlier.count > 0) {
      look_ahead(d.output, active.rows(), task.results, task.ahead);
      if (!projection_) look_ahead_to_gates(task, active);
      task.ahead.pace(recurrence_.work(earlier, task.results));
      float* const grad_hidden =
          static_cast<float*>(d.hidden.data) + earlier.first * d.hidden.pitch + task.results.first;
      for (int64_t gate = 0; gate < gates_; gate++) {
        // A GRU's state has a path round the product too, whose gradient is already there.
        const bool accumulates = gate > 0 || layer_.cell == Cell::gru;
        recurrence_.multiply(task.direction, task.step, gate, earlier, task.results,
                             {grad_hidden, hidden_rows_.data(), accumulates}, task.ahead);
      }
    }
    const Matrix projected = projection_ ? projection_->state(task.direction, task.step) : Matrix{};
    for_places(active.sequences, task.results, [&](Place sequence) INLINE_LAMBDA {
      const Place row = active.row_of(sequence);
      const Vec grad = load(d.hidden, sequence) + load(d.output, row);
      if (projection_) {
        store(projected, sequence, grad);
        store(d.grad_projected, row, grad);
      } else {
        store(task.sum(0, sequence), grad);
      }
    });
    if (!projection_) differentiate_gates(task, active);
  }

  void unproject(const RecurrentTask& task) const {
    const ActiveSequences active = schedule_.active(task, task.step);
    if (active.sequences.count == 0) return;
    look_ahead_to_gates(task, active);
    task.ahead.pace(projection_->work(active.sequences, task.results));
    projection_->multiply(task.direction, task.step, 0, active.sequences, task.results,
                          {task.sums(0), schedule_.sum_rows()}, task.ahead);
    differentiate_gates(task, active);
  }

  void look_ahead_to_gates(const RecurrentTask& task, const ActiveSequences& active) const {
    const RecurrentDirection& d = layer_.directions[task.direction];
    look_ahead(d.gated, active.rows(), task.results, task.ahead);
    if (layer_.cell == Cell::gru) look_ahead(d.previous_hidden, active.rows(), task.results, task.ahead);
    for (int64_t gate = 0; gate < gates_; gate++) {
      const Range columns{gate * units_ + task.results.first, task.results.count};
      for (const Matrix* matrix : {&d.gates, &d.grad_input_product, &d.grad_recurrent_product})
        look_ahead(*matrix, active.rows(), columns, task.ahead);
    }
  }

  // The task's first sums hold the gradient of the hidden state before any projection.
  void differentiate_gates(const RecurrentTask& task, const ActiveSequences& active) const {
    const RecurrentDirection& d = layer_.directions[task.direction];
    Matrix next[4];
    for (int64_t gate = 0; gate < gates_; gate++) next[gate] = recurrence_.state(task.direction, task.step + 1, gate);
    for_places(active.sequences, task.results, [&](Place sequence) INLINE_LAMBDA {
      const Place row = active.row_of(sequence);
      const Vec grad = load(task.sum(0, sequence));
      layer_.cell == Cell::lstm ? lstm(d, sequence, row, grad, next) : gru(d, sequence, row, grad, next);
    });
  }

  // The derivatives, given the functions' values.
  ALWAYS_INLINE static Vec sigmoid_slope(Vec value) { return (1.f - value) * value; }
  ALWAYS_INLINE static Vec tanh_slope(Vec value) { return 1.f - value * value; }

  ALWAYS_INLINE void lstm(const RecurrentDirection& d, Place sequence, Place row, Vec grad, const Matrix* next) const {
    const Vec input = load(d.gates, row);
    const Vec forget = load(d.gates, row.shifted(units_));
    const Vec candidate = load(d.gates, row.shifted(2 * units_));
    const Vec output = load(d.gates, row.shifted(3 * units_));
    const Vec previous_cell = load(d.gated, row);
    const Vec squashed = tanh(multiply_add(forget, previous_cell, input * candidate));
    const Vec grad_cell = load(d.cell, sequence) + grad * output * tanh_slope(squashed);
    const Vec grads[] = {grad_cell * candidate * sigmoid_slope(input),
                         grad_cell * previous_cell * sigmoid_slope(forget), grad_cell * input * tanh_slope(candidate),
                         grad * squashed * sigmoid_slope(output)};
    store(d.cell, sequence, grad_cell * forget);
    store(d.unprojected, row, output * squashed);
    UNROLL for (int gate = 0; gate < 4; gate++) {
      store(d.grad_input_product, row.shifted(gate * units_), grads[gate]);
      store(next[gate], sequence, grads[gate]);
    }
  }

  ALWAYS_INLINE void gru(const RecurrentDirection& d, Place sequence, Place row, Vec grad, const Matrix* next) const {
    const Vec reset = load(d.gates, row);
    const Vec update = load(d.gates, row.shifted(units_));
    const Vec candidate = load(d.gates, row.shifted(2 * units_));
    const Vec grad_candidate = grad * (1.f - update) * tanh_slope(candidate);
    const Vec grads[] = {grad_candidate * load(d.gated, row) * sigmoid_slope(reset),
                         grad * (load(d.previous_hidden, row) - candidate) * sigmoid_slope(update), grad_candidate};
    store(d.hidden, sequence, grad * update);
    UNROLL for (int gate = 0; gate < 3; gate++) {
      const Vec recurrent = gate == 2 ? grad_candidate * reset : grads[gate];
      store(d.grad_input_product, row.shifted(gate * units_), grads[gate]);
      store(d.grad_recurrent_product, row.shifted(gate * units_), recurrent);
      store(next[gate], sequence, recurrent);
    }
  }

  const RecurrentLayer& layer_;
  const int64_t gates_ = gate_count(layer_.cell), units_ = layer_.units;
  const RecurrentSchedule schedule_{layer_, /*backward=*/true};
  const StateProduct recurrence_{layer_, &RecurrentDirection::recurrent_weight, {gates_, units_, layer_.outputs, true}};
  std::optional<StateProduct> projection_;
  const std::vector<int64_t> hidden_rows_ = multiples(kSequencesAtOnce, layer_.directions[0].hidden.pitch);
};

inline void recur_backward(const RecurrentLayer& layer) { RecurrentBackward(layer).run(); }

}  // namespace mkldnn_ext::kernels::TIER
