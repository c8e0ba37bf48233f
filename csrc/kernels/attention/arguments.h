// The arguments of the kernels of attention.
#pragma once

#include "kernels/image.h"

namespace mkldnn_ext::kernels {

// A tensor [sample][head][row][column] with contiguous rows. `strides` are those of its first three dimensions.
struct Heads {
  void* data = nullptr;
  Dtype dtype = Dtype::f32;
  Extent strides = {};

  template <class T>
  T* row(int64_t sample, int64_t head, int64_t i) const {
    return static_cast<T*>(data) + sample * strides[0] + head * strides[1] + i * strides[2];
  }
};

// What `is_causal` does to the score of a key that comes after its query. Stock's composite adds -inf, and its flash
// attention writes -inf. They differ where the score is NaN or +inf.
enum class Causal { no, adds, overwrites };

// The kernel runs the backward pass if `grad_out` has data, and otherwise the forward pass.
struct Attention {
  int64_t samples, heads, key_heads, queries, keys, width;  // neighbouring heads share one of the `key_heads`
  // The queries of one key head are divided among this many tasks. Each task writes a separate head of `grad_key` and
  // `grad_value`, and the caller adds those up.
  int64_t parts;
  float scale;
  float keep_probability;  // of dropout
  const void* kept_bits;   // [sample][head][key][query], with the queries padded to 16; null without dropout
  Causal causal;
  Heads query, key, value, out;
  Heads statistics;  // two f32 rows: each query's largest score, and the inverse of its softmax's denominator
  Heads mask;        // is added to the scores, and has a row for each query; optional
  Heads grad_out = {}, grad_query = {}, grad_key = {}, grad_value = {};
};

// A batch of matrices, in which either the rows or the columns are contiguous.
struct StridedMatrices {
  const float* data;
  int64_t matrix_stride, row_stride, column_stride;
};

// c = a b, where a is rows x terms, b is terms x columns, and c is contiguous.
struct BatchedProduct {
  int64_t batch, rows, columns, terms;
  StridedMatrices a, b;
  float* c;
};

}  // namespace mkldnn_ext::kernels
