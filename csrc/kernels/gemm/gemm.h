// What the microkernel computes. For each row i of a and each lane j of b:
//
//   c(i)[j] = start(i)[j] + sum over segments s and terms k < length of a(i, k)[s.a] * b[s.b + k * step + j]
//
// The elements of a and b are words of any format (format.h). The rows of a have one of three layouts, which are the
// structs below. Whole vectors of b, start and c are touched.
#pragma once

#include "kernels/gemm/instructions.h"
#include "kernels/io/epilogue.h"

namespace mkldnn_ext::kernels::TIER {

// Where a run of terms begins in a and in b. A convolution has one for each tap.
struct Segment {
  int64_t a, b;
};
inline constexpr Segment kOneSegment[1]{};

struct GemmSum {
  int64_t length;  // of each segment, in words
  std::span<const Segment> segments = kOneSegment;
};

// What the rows or the lanes of a scaled format have besides their words.
struct Scales {
  const float* units = nullptr;
  int64_t to_correction = 0;  // the floats from a unit to its correction
};

struct GemmPanel {
  const float* words;
  int64_t lanes;  // at most kPanel
  int64_t step;
  Scales scales = {};
};

// Row i is at values[offsets[i]].
struct ListedResults {
  float* values;
  const int64_t* offsets;
  const float* start = nullptr;
  int64_t start_pitch = 0;          // which is 0 for a bias
  bool streams = false;             // the values past the caches
  RowConsumer* consumer = nullptr;  // gets the rows and their offsets, in place of `values`
};

// The rows follow each other, and each has whole vectors.
struct DenseResults {
  float* values;
  bool accumulates = false;
};

// a(i, k) = words[offsets[i] + k * step]. This describes any matrix, window or image.
struct ListedRows {
  using Results = ListedResults;
  const float* words;
  int64_t count;
  const int64_t* offsets;
  int64_t step = 1;
  Scales scales = {};
  const int64_t* unit_offsets = nullptr;  // the unit of row i is scales.units[unit_offsets[i]]
};

// a(i, k) = words[i + k * step]. The rows need no pointer each, which matters where the sums are short.
struct ColumnRows {
  using Results = DenseResults;
  const float* words;
  int64_t count, step;
  Scales scales = {};
};

// a(i, k) = words[i * B + k / B * step + k % B], where B is block_words(). The rows of b have to follow each other.
struct BlockRows {
  using Results = DenseResults;
  const float* words;
  int64_t count, step;
  Scales scales = {};
};

template <class Rows>
constexpr bool kIsListed = std::is_same_v<Rows, ListedRows>;
template <class Rows>
constexpr bool kIsBlocked = std::is_same_v<Rows, BlockRows>;

// The words that hold one vector of values.
constexpr int block_words(Format format) { return kLanes / terms_per_word(format); }

// The words between two rows that are not listed.
template <class Rows>
constexpr int row_stride(Format format) {
  return kIsBlocked<Rows> ? block_words(format) : 1;
}

template <class Rows>
struct Gemm {
  Format format;
  Rows a;
  GemmPanel b;
  Rows::Results c;
  GemmSum sum;
  Lookahead* ahead;           // is fetched on the way
  float* copies = nullptr;    // scratch for AMX, of amx_copy_floats()
  Lookahead* soon = nullptr;  // with dense results, is fetched within the sums, and `ahead` only between them

  // What is fetched within the sums.
  Lookahead* periodic() const { return kIsListed<Rows> ? ahead : soon; }
};
using ListedGemm = Gemm<ListedRows>;

constexpr int64_t kFetchPeriod = 16;  // terms between two fetches within a sum

// The cache lines that a tile of results fetches at its start, and in each period of its sum.
struct Fetches {
  int at_start = 0, in_period = 0;
};

}  // namespace mkldnn_ext::kernels::TIER
