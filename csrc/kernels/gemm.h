// The microkernel of direct convolutions.
#pragma once

#include "kernels/lookahead.h"
#include "kernels/moments.h"

namespace mkldnn_ext::kernels::TIER {

// A panel is the block of result channels that one microkernel call holds in registers, six rows at a time.
constexpr int kPanelVectors = TIER_REGISTERS / 8;
constexpr int kPanel = kPanelVectors * kLanes;

struct Segment {
  int64_t a, b;
};

// For each row i and lane j:
//   c[c_rows[i] + j] (+)= bias[j] + sum over segments s and k < length of
//                         a[a_rows[i] + s.a + k * a_step (+ j if group is 1)] * b[s.b + k * b_step + j]
// Whole vectors of b, bias and c are touched. Offset tables let one kernel walk a matrix, a window or an image.
struct Gemm {
  const float* a;
  const int64_t* a_rows;
  int64_t a_step;
  const float* b;
  int64_t b_step;
  float* c;
  const int64_t* c_rows;
  int64_t rows;
  int64_t lanes;  // at most kPanel
  const Segment* segments;
  int64_t segment_count, length;
  const float* bias = nullptr;
  bool accumulate = false;
  bool streams = false;  // c is written past the caches
  int group = 0;         // 1 for depthwise, where each lane has its own a; for more, see narrow_groups.h
  Lookahead* ahead = nullptr;
  float* moments = nullptr;  // [3][kPanel], for MomentSums::add
  // With a gate, c passes through it from `channel` on, and `moments` gets a GradientSweep's first two sums instead.
  const Source* gate = nullptr;
  int64_t channel = 0;
};

// The rows to take next. The last two steps share what is left, since a short step runs slowly.
constexpr int64_t next_rows(int64_t left, int64_t most) {
  return left >= 2 * most ? most : left > most ? (left + 1) / 2 : left;
}

template <int Rows, int Vectors>
ALWAYS_INLINE void add_moments(const Gemm& g, int64_t row, const Vec (&sum)[Rows][Vectors]) {
  UNROLL for (int v = 0; v < Vectors; v++) {
    float* const at = g.moments + v * kLanes;
    if (row == 0) store(at, pivot_of(Rows, [&](int i) INLINE_LAMBDA { return sum[i][v]; }));
    const Vec pivot = load(at);
    Vec distances{}, squares{};
    UNROLL for (int i = 0; i < Rows; i++) {
      const Vec distance = sum[i][v] - pivot;
      distances += distance;
      squares += distance * distance;
    }
    add_to(at + kPanel, distances);
    add_to(at + 2 * kPanel, squares);
  }
}

template <int Rows, int Vectors>
ALWAYS_INLINE void pass_gate(const Gemm& g, int64_t row, Vec (&sum)[Rows][Vectors]) {
  const Activator<Act::clamp> clamp(g.gate->act, 0);
  UNROLL for (int v = 0; v < Vectors; v++) {
    const Normalizer norm(*g.gate, 0, g.channel + v * kLanes);
    const float* const x = static_cast<const float*>(g.gate->data) + g.channel + v * kLanes;
    Vec total{}, centred{};
    UNROLL for (int i = 0; i < Rows; i++) {
      const Vec value = load(x + g.c_rows[row + i]);
      sum[i][v] = clamp.backward(sum[i][v], norm(value));
      total += sum[i][v];
      centred += sum[i][v] * (value - norm.mean);
    }
    add_to(g.moments + kSumOut * kPanel + v * kLanes, total);
    add_to(g.moments + kSumOutTimesCentred * kPanel + v * kLanes, centred);
  }
}

constexpr int64_t kFetchPeriod = 16;  // steps of the sum between two fetches of what lies ahead

template <int Rows, int Vectors, bool Lanewise>
ALWAYS_INLINE void gemm_rows_by_vectors(const Gemm& g, int64_t row, int lines_per_period, int lines_at_start) {
  Vec sum[Rows][Vectors];
  const float* a[Rows];
  UNROLL for (int i = 0; i < Rows; i++) {
    a[i] = g.a + g.a_rows[row + i];
    UNROLL for (int v = 0; v < Vectors; v++) sum[i][v] = Vec{};
  }
  if (g.gate || !g.streams) {
    const float* const touched = g.gate ? static_cast<const float*>(g.gate->data) + g.channel : g.c;
    UNROLL for (int i = 0; i < Rows; i++) {
      UNROLL for (int j = 0; j < Vectors * kLanes; j += 16) __builtin_prefetch(touched + g.c_rows[row + i] + j);
    }
  }
  const auto multiply = [&](int64_t at, const float* b) INLINE_LAMBDA {
    Vec column[Vectors];
    UNROLL for (int v = 0; v < Vectors; v++) column[v] = load(b + v * kLanes);
    UNROLL for (int i = 0; i < Rows; i++) {
      UNROLL for (int v = 0; v < Vectors; v++) {
        sum[i][v] += (Lanewise ? load(a[i] + at + v * kLanes) : splat(a[i][at])) * column[v];
      }
    }
  };
  if (lines_at_start) g.ahead->fetch(lines_at_start);
  const int64_t a_step = g.a_step, b_step = g.b_step;
  const Segment* const last = g.segments + g.segment_count;
  if (g.length == 1) {
    for (const Segment* s = g.segments; s != last; s++) multiply(s->a, g.b + s->b);
  } else {
    for (const Segment* s = g.segments; s != last; s++) {
      int64_t at = s->a;
      const float* b = g.b + s->b;
      const int64_t period = lines_per_period ? kFetchPeriod : g.length;
      for (int64_t left = g.length; left > 0; left -= period) {
        if (lines_per_period) g.ahead->fetch(lines_per_period);
        const float* const end = b + std::min(left, period) * b_step;
        do {
          multiply(at, b);
          at += a_step;
          b += b_step;
        } while (b != end);
      }
    }
  }
  if (g.bias) {
    UNROLL for (int v = 0; v < Vectors; v++) {
      UNROLL for (int i = 0; i < Rows; i++) sum[i][v] += load(g.bias + v * kLanes);
    }
  }
  if (g.accumulate) {
    UNROLL for (int i = 0; i < Rows; i++) {
      UNROLL for (int v = 0; v < Vectors; v++) sum[i][v] += load(g.c + g.c_rows[row + i] + v * kLanes);
    }
  }
  if (g.gate) {
    pass_gate(g, row, sum);
  } else if (g.moments) {
    add_moments(g, row, sum);
  }
  const bool streams = g.streams;
  UNROLL for (int i = 0; i < Rows; i++) {
    float* const c = g.c + g.c_rows[row + i];
    if (streams) {
      UNROLL for (int v = 0; v < Vectors; v++) stream(c + v * kLanes, sum[i][v]);
    } else {
      UNROLL for (int v = 0; v < Vectors; v++) store(c + v * kLanes, sum[i][v]);
    }
  }
}

template <int Vectors, bool Lanewise>
[[gnu::noinline]] void gemm_panel(const Gemm& g) {
  constexpr int kRows = Vectors == 1 ? 8 : 6;  // eight sums are the fewest that hide the FMA's latency
  const int64_t steps = g.segment_count * g.length;
  const bool periodic = g.length >= 8 && steps > kFetchPeriod;
  const int64_t steps_per_fetch = periodic ? g.length / ceil_div(g.length, kFetchPeriod) : steps;
  const int lines = g.ahead ? g.ahead->lines_during(kRows * Vectors * steps_per_fetch) : 0;
  for (int64_t row = 0; row < g.rows;) {
    const int64_t rows = next_rows(g.rows - row, kRows);
    with_constant<kRows>(rows, [&](auto n) INLINE_LAMBDA {
      gemm_rows_by_vectors<n(), Vectors, Lanewise>(g, row, periodic ? lines : 0, periodic ? 0 : lines);
    });
    row += rows;
  }
}

ALWAYS_INLINE void gemm(const Gemm& g) {
  with_constant<kPanelVectors>(ceil_div(g.lanes, kLanes), [&](auto vectors) INLINE_LAMBDA {
    g.group ? gemm_panel<vectors(), true>(g) : gemm_panel<vectors(), false>(g);
  });
}

// Offsets 0, step, 2 * step, ...
inline std::vector<int64_t> multiples(int64_t count, int64_t step) {
  std::vector<int64_t> result(count);
  for (int64_t i = 0; i < count; i++) result[i] = i * step;
  return result;
}

}  // namespace mkldnn_ext::kernels::TIER
