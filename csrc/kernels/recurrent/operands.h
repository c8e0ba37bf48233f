// The operands of a recurrent layer's small products, in the microkernel's formats, and access to a Matrix by vectors.
//
// Weights are packed once for all time steps, as [direction][block of results][gate][word of the sum][lane]. The other
// operand is a state, which each step writes for the next as [copy][direction][sequence][gate][word of the sum].
#pragma once

#include "kernels/gemm/matrix_product.h"
#include "kernels/gemm/packing.h"
#include "kernels/io/boxes.h"

namespace mkldnn_ext::kernels::TIER {

// One product takes at most this many sequences. Their sums for four gates are then about as large as the L1 cache.
constexpr int64_t kSequencesAtOnce = 48;

// Where one vector lies in a Matrix. The loads and stores below test the dtype and the width for each vector, which
// costs little beside the gates' exponentials.
struct VectorIndex {
  int64_t row, column;
  int lanes;

  VectorIndex in_row(int64_t other) const { return {other, column, lanes}; }
  VectorIndex shifted(int64_t columns) const { return {row, column + columns, lanes}; }
};

// An absent matrix reads as zeros.
ALWAYS_INLINE Vec load(const Matrix& matrix, VectorIndex at) {
  Vec values{};
  if (!matrix.data) return values;
  with_type(matrix.dtype, [&]<class T>(T) INLINE_LAMBDA {
    const T* const from = static_cast<const T*>(matrix.data) + at.row * matrix.pitch + at.column;
    values = at.lanes == kLanes ? load(from) : load(from, at.lanes);
  });
  return values;
}

// An absent matrix is not written.
ALWAYS_INLINE void store(const Matrix& matrix, VectorIndex at, Vec values) {
  if (!matrix.data) return;
  with_type(matrix.dtype, [&]<class T>(T) INLINE_LAMBDA {
    T* const to = static_cast<T*>(matrix.data) + at.row * matrix.pitch + at.column;
    if (at.lanes == kLanes) {
      store(to, values);
    } else {
      store(to, values, at.lanes);
    }
  });
}

template <class F>
ALWAYS_INLINE void for_matrix_vectors(Range rows, Range columns, F body) {
  for (int64_t row = rows.first; row < rows.end(); row++) {
    for (int64_t column = columns.first; column < columns.end(); column += kLanes)
      body(VectorIndex{row, column, static_cast<int>(std::min<int64_t>(columns.end() - column, kLanes))});
  }
}

// Lists a block of a matrix for prefetching.
inline void add_to_lookahead(const Matrix& matrix, Range rows, Range columns, Lookahead& ahead) {
  if (!matrix.data || rows.count == 0) return;
  const int64_t element = bytes_of(matrix.dtype);
  ahead.add(static_cast<const char*>(matrix.data) + (rows.first * matrix.pitch + columns.first) * element,
            columns.count * element, rows.count, matrix.pitch * element);
}

// Multiplies states by one of a layer's weights, or in the backward pass by its transpose.
class StateProduct {
 public:
  // The weight has `gates` blocks of `rows` rows. The forward pass multiplies one state by each block, and the backward
  // pass has a state for each block.
  struct Shape {
    int64_t gates, rows, columns;
    bool backward;
  };

  StateProduct(const RecurrentLayer& layer, Matrix RecurrentDirection::* weight, Shape shape)
      : shape_(shape),
        format_(format_for((layer.directions[0].*weight).dtype)),
        directions_(std::ssize(layer.directions)),
        sequences_(layer.batch_sizes[0]) {
    fill(states_.data(), 0, state_floats_);  // the last word of a sum may be half empty
    const int64_t panels = directions_ * blocks_ * shape.gates;
    const double cycles = 0.5 * panels * panel_words_;
    parallel_tasks(threads_for(cycles), panels, terms_ * kPanel, [&](int64_t panel, float* scratch) {
      const Matrix& source = layer.directions[panel / shape.gates / blocks_].*weight;
      const Range results = piece(results_, kPanel, panel / shape.gates % blocks_);
      pack(source, panel % shape.gates, results, panels_.data() + panel * panel_words_, scratch);
    });
  }

  // The state that a step multiplies. Steps use two copies in turn, so that one can be written while the other is read.
  Matrix state(int64_t direction, int64_t step, int64_t gate = 0) const {
    const bool is_bf16_state = format_ == Format::bf16;
    float* const first = states_.data() + (step % 2 * directions_ + direction) * sequences_ * state_pitch_;
    return {first + gate * gate_words_, is_bf16_state ? Dtype::bf16 : Dtype::f32,
            state_pitch_ * (is_bf16_state ? 2 : 1)};
  }

  // Where the products of up to kSequencesAtOnce sequences go.
  struct Target {
    float* first;
    const int64_t* rows;  // the offset of each
    bool accumulates = false;
  };

  // Multiplies a step's state by one gate's weights, for one panel of results.
  void multiply(int64_t direction, int64_t step, int64_t gate, Range sequences, Range results, Target to,
                Lookahead& ahead) const {
    const Matrix a = state(direction, step, shape_.backward ? gate : 0);
    const int64_t panel = (direction * blocks_ + results.first / kPanel) * shape_.gates + gate;
    multiply_matrices({.a = static_cast<const float*>(a.data) + sequences.first * state_pitch_,
                       .a_rows = state_rows_.data(),
                       .a_step = 1,
                       .b = panels_.data() + panel * panel_words_,
                       .b_step = whole_vectors(results.count, kLanes),
                       .c = to.first,
                       .c_rows = to.rows,
                       .rows = sequences.count,
                       .lanes = results.count,
                       .terms = terms_,
                       .accumulates = to.accumulates},
                      format_, ahead);
  }

  // Counts the vector multiply-adds of one panel of results, for all gates.
  double work(Range sequences, Range results) const {
    return 1.0 * sequences.count * ceil_div(results.count, kLanes) * shape_.gates * words_for(format_, terms_);
  }

 private:
  void pack(const Matrix& source, int64_t gate, Range results, float* to, float* scratch) const {
    Weights weights{source.data, source.dtype, source.pitch, 1};
    if (shape_.backward) weights = swapped(weights, 0);
    Range terms{0, terms_};
    Range& weight_rows = shape_.backward ? terms : results;
    weight_rows.first += gate * shape_.rows;
    const int64_t width = whole_vectors(results.count, kLanes);
    if (format_ == Format::f32) return pack_panel(weights, 1, results, terms, to, width);
    pack_pairs(weights, 1, results, terms, scratch, width);
    std::memcpy(to, scratch, words_for(format_, terms_) * width * sizeof(float));
  }

  const Shape shape_;
  const Format format_;
  const int64_t directions_, sequences_;
  const int64_t terms_ = shape_.backward ? shape_.rows : shape_.columns;
  const int64_t results_ = shape_.backward ? shape_.columns : shape_.rows;
  const int64_t blocks_ = ceil_div(results_, kPanel);
  const int64_t panel_words_ = words_for(format_, terms_) * kPanel;
  const int64_t gate_words_ = round_up(words_for(format_, terms_), 16);
  const int64_t state_pitch_ = odd_lines(gate_words_ * (shape_.backward ? shape_.gates : 1));
  const int64_t state_floats_ = 2 * directions_ * sequences_ * state_pitch_;
  const Scratch panels_{directions_ * blocks_ * shape_.gates * panel_words_};
  const Scratch states_{state_floats_};
  const std::vector<int64_t> state_rows_ = multiples(kSequencesAtOnce, state_pitch_);
};

}  // namespace mkldnn_ext::kernels::TIER
