// Batched products of f32 matrices, c = a b, for attention that writes out its weights. The microkernel reads `a` where
// it lies, and `b` from a packed panel, [term][kPanel columns].
//
//   in parallel: matrices, blocks of c's rows, blocks of c's columns
//     for each block of terms
//       if a's rows are not contiguous, copy its block to scratch
//       for each panel of columns: pack b's panel, and multiply onto c
#pragma once

#include "kernels/gemm/matrix_product.h"
#include "kernels/gemm/packing.h"

namespace mkldnn_ext::kernels::TIER {

class BatchedProductKernel {
 public:
  explicit BatchedProductKernel(const BatchedProduct& product) : product_(product) {}

  void run() const {
    const int64_t row_blocks = ceil_div(product_.rows, block_rows_);
    const int64_t column_blocks = ceil_div(product_.columns, block_columns_);
    const int64_t scratch_floats = (kBlockTerms + block_rows_) * kPanel + kBlockTerms * staged_pitch_;
    parallel_tasks(threads_, product_.batch * row_blocks * column_blocks, scratch_floats,
                   [&](int64_t task, float* scratch) {
                     const Range rows = piece(product_.rows, block_rows_, task / column_blocks % row_blocks);
                     const Range columns = piece(product_.columns, block_columns_, task % column_blocks);
                     run_task(task / column_blocks / row_blocks, rows, columns, scratch);
                   });
  }

 private:
  // A panel of b then takes at most 32 KB, which stay in the L1 cache, and a block of c at most 512 KB, which stay in
  // the L2 cache while the blocks of terms are added to it.
  static constexpr int64_t kBlockTerms = 128, kBlockRows = 256, kBlockColumns = 512;
  static constexpr int64_t kFewestRows = 48;  // with fewer, packing a panel takes a large share of multiplying by it
  static constexpr int64_t kTasksPerThread = 4;

  void run_task(int64_t matrix, Range rows, Range columns, float* scratch) const {
    const StridedMatrices& a = product_.a;
    const StridedMatrices& b = product_.b;
    float* const panel = scratch;
    // The microkernel writes whole vectors. So if the last panel ends inside one, its results are gathered here.
    float* const ragged_results = panel + kBlockTerms * kPanel;
    float* const staged_a = ragged_results + block_rows_ * kPanel;
    float* const c = product_.c + (matrix * product_.rows + rows.first) * product_.columns;
    const Weights b_as_weights{const_cast<float*>(b.data) + matrix * b.matrix_stride, Dtype::f32, b.column_stride,
                               b.row_stride};
    Lookahead no_prefetch;
    for_blocks({0, product_.terms}, even_size(product_.terms, kBlockTerms), [&](Range terms) {
      const float* const a_block =
          a.data + matrix * a.matrix_stride + rows.first * a.row_stride + terms.first * a.column_stride;
      if (stages_a_) {
        for (int64_t k = 0; k < terms.count; k++)
          convert(a_block + k * a.column_stride, staged_a + k * staged_pitch_, rows.count);
      }
      for_blocks(columns, kPanel, [&](Range lanes) {
        const bool is_ragged = lanes.count % kLanes != 0;
        const int64_t panel_width = whole_vectors(lanes.count, kLanes);
        pack_panel(b_as_weights, 1, lanes, terms, panel, panel_width);
        multiply_matrices({.a = stages_a_ ? staged_a : a_block,
                           .a_rows = a_row_offsets_.data(),
                           .a_step = stages_a_ ? staged_pitch_ : 1,
                           .b = panel,
                           .b_step = panel_width,
                           .c = is_ragged ? ragged_results : c + lanes.first,
                           .c_rows = is_ragged ? ragged_row_offsets_.data() : c_row_offsets_.data(),
                           .rows = rows.count,
                           .lanes = lanes.count,
                           .terms = terms.count,
                           .accumulates = terms.first > 0},
                          Format::f32, no_prefetch);
        if (!is_ragged || terms.end() < product_.terms) return;
        for (int64_t i = 0; i < rows.count; i++)
          convert(ragged_results + i * kPanel, c + i * product_.columns + lanes.first, lanes.count);
      });
    });
  }

  // Blocks are made smaller while the threads have too few tasks.
  int64_t choose_block_rows() const {
    const int64_t other_tasks = product_.batch * ceil_div(product_.columns, block_columns_);
    const int64_t wanted_blocks = threads_ > 1 ? ceil_div(kTasksPerThread * threads_, other_tasks) : 1;
    return even_size(product_.rows, std::clamp(ceil_div(product_.rows, wanted_blocks), kFewestRows, kBlockRows));
  }

  const BatchedProduct& product_;
  const int64_t threads_ =
      threads_for(1.0 * product_.batch * product_.rows * product_.columns * product_.terms / kLanes);
  const int64_t block_columns_ = even_size(product_.columns, kBlockColumns, kPanel);
  const int64_t block_rows_ = choose_block_rows();
  // The columns of a transposed matrix may lie a multiple of 4 KB apart, and would then share one set of the cache.
  const bool stages_a_ = product_.a.column_stride != 1;
  const int64_t staged_pitch_ = odd_lines(block_rows_);
  // multiply_matrices wants at least two rows listed.
  const std::vector<int64_t> a_row_offsets_ = multiples(block_rows_ + 1, product_.a.row_stride);
  const std::vector<int64_t> c_row_offsets_ = multiples(block_rows_ + 1, product_.columns);
  const std::vector<int64_t> ragged_row_offsets_ = multiples(block_rows_ + 1, kPanel);
};

inline void multiply_batches(const BatchedProduct& product) { BatchedProductKernel(product).run(); }

}  // namespace mkldnn_ext::kernels::TIER
