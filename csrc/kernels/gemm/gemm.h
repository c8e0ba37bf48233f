// What the microkernel is asked to compute.
#pragma once

#include "kernels/gemm/formats.h"
#include "kernels/io/epilogue.h"

namespace mkldnn_ext::kernels::TIER {

struct Segment {
  int64_t a, b;
};

// Where row i and term k of a lie, and row i of c. With B = block_words, and the lanes rounded up to a width W:
//   listed   a[a_rows[i] + k * a_step]           c[c_rows[i]]   any matrix, window or image
//   columns  a[i + k * a_step]                   c[i * W]
//   blocks   a[i * B + k / B * a_step + k % B]   c[i * W]
// With blocks, b_step is W. The last two need no pointer for each row, which matters where the sums are short.
enum class Layout { listed, columns, blocks };

constexpr int row_stride(Layout layout, Product product) { return layout == Layout::blocks ? block_words(product) : 1; }

// For each row i and lane j:
//   c(i)[j] = start[i * start_pitch + j] + sum over segments s and k < length of
//             a(i, k)[s.a] * b[s.b + k * b_step + j]
// Whole vectors of b, start and c are touched. Elements of a and b are words of the product's format.
struct Gemm {
  const float* a;
  const int64_t* a_rows = nullptr;
  int64_t a_step;
  const float* b;
  int64_t b_step;
  float* c;
  const int64_t* c_rows = nullptr;
  int64_t rows;
  int64_t lanes;  // at most kPanel
  const Segment* segments;
  int64_t segment_count, length;
  Lookahead* ahead;
  Product product = Product::f32;
  const float* start = nullptr;  // a bias has a pitch of 0
  int64_t start_pitch = 0;
  bool streams = false;             // c is written past the caches
  RowConsumer* consumer = nullptr;  // gets the results in place of c
  int group = 0;                    // see narrow_groups.h
  float* copies = nullptr;          // scratch for AMX, of CommonPlan::copied_floats
  // These are for the other layouts than listed, as the last four are for that one. There `start` is c or null.
  Lookahead* next_plane = nullptr;  // fetched within the sums, and `ahead` then between them
  const float *row_units = nullptr, *lane_units = nullptr;
};

constexpr int64_t kFetchPeriod = 16;  // see fetch_period

// The lines that a tile fetches from Gemm::ahead at its start, and from `periodic` in each period of its sum.
struct Fetches {
  int at_start = 0, in_period = 0;
  Lookahead* periodic = nullptr;
};

}  // namespace mkldnn_ext::kernels::TIER
