// The one GEMM microkernel: of direct convolutions, Winograd's planes, attention and recurrent layers. It holds a tile
// of 4 to 12 rows by one panel in registers, and adds all of its terms before it turns to the next rows.
#pragma once

#ifdef TIER_NEON_INTRINSICS
#include "kernels/gemm/by_lane.h"
#else
#include "kernels/gemm/by_broadcast.h"
#include "kernels/gemm/by_tiles.h"
#endif
#include "kernels/gemm/by_pairs.h"

namespace mkldnn_ext::kernels::TIER {

// The rows to take next. The last two steps share what is left, since a short step runs slowly.
constexpr int64_t next_rows(int64_t left, int64_t most) {
  if (left >= 2 * most) return most;
  return left > most ? (left + 1) / 2 : left;
}

// Calls body(row, vector) over a tile.
template <int Rows, int Vectors, class Body>
ALWAYS_INLINE void for_tile(Body body) {
  UNROLL for (int i = 0; i < Rows; i++) { UNROLL for (int v = 0; v < Vectors; v++) body(i, v); }
}

// A result that is not in the cache arrives while its sum is computed.
template <int Rows, int Vectors>
ALWAYS_INLINE void prefetch_tile(const ListedResults& c, int64_t row) {
  if (c.consumer || c.streams) return;
  for_tile<Rows, Vectors>([&](int i, int v) INLINE_LAMBDA {
    if (v * kLanes % kLineFloats == 0) __builtin_prefetch(c.values + c.offsets[row + i] + v * kLanes);
  });
}

template <int Rows, int Vectors>
ALWAYS_INLINE void prefetch_tile(const DenseResults& c, int64_t row) {
  const float* const first = c.values + row * Vectors * kLanes;
  UNROLL for (int i = 0; i < Rows * Vectors * kLanes; i += kLineFloats) __builtin_prefetch(first + i);
}

// If the results have a consumer, the tile goes to `pending`.
template <int Rows, int Vectors>
ALWAYS_INLINE void store_tile(const ListedResults& c, int64_t row, Vec (&sum)[Rows][Vectors], float* pending) {
  if (c.start) {
    for_tile<Rows, Vectors>([&](int i, int v)
                                INLINE_LAMBDA { sum[i][v] += load(c.start + (row + i) * c.start_pitch + v * kLanes); });
  }
  if (c.consumer) {
    for_tile<Rows, Vectors>([&](int i, int v) INLINE_LAMBDA { store(pending + i * kPanel + v * kLanes, sum[i][v]); });
    return;
  }
  const bool streams = c.streams;
  UNROLL for (int i = 0; i < Rows; i++) {
    float* const to = c.values + c.offsets[row + i];
    if (streams) {
      UNROLL for (int v = 0; v < Vectors; v++) stream(to + v * kLanes, sum[i][v]);
    } else {
      UNROLL for (int v = 0; v < Vectors; v++) store(to + v * kLanes, sum[i][v]);
    }
  }
}

template <int Rows, int Vectors>
ALWAYS_INLINE void store_tile(const DenseResults& c, int64_t row, Vec (&sum)[Rows][Vectors], float*) {
  float* const to = c.values + row * Vectors * kLanes;
  if (c.accumulates)
    for_tile<Rows, Vectors>([&](int i, int v) INLINE_LAMBDA { sum[i][v] += load(to + (i * Vectors + v) * kLanes); });
  for_tile<Rows, Vectors>([&](int i, int v) INLINE_LAMBDA { store(to + (i * Vectors + v) * kLanes, sum[i][v]); });
}

template <class Layout>
ALWAYS_INLINE const float* row_of(const Layout& a, int64_t row, Format format) {
  return a.words + row * row_stride<Layout>(format);
}
ALWAYS_INLINE const float* row_of(const ListedRows& a, int64_t row, Format) { return a.words + a.offsets[row]; }

template <class Layout>
ALWAYS_INLINE const float* unit_of(const Layout& a, int64_t row) {
  return a.scales.units + row;
}
ALWAYS_INLINE const float* unit_of(const ListedRows& a, int64_t row) { return a.scales.units + a.unit_offsets[row]; }

// A finished sum of a scaled format, in f32. It counts in the product of its row's unit and its lane's.
template <Format F, class Layout>
ALWAYS_INLINE Vec rescale(Vec sum, const Gemm<Layout>& g, int64_t row, int64_t lane) {
  const float *const of_row = unit_of(g.a, row), *const of_lanes = g.b.scales.units + lane;
  if constexpr (F == Format::int16) sum = __builtin_convertvector(Ints(sum), Vec);
  if constexpr (F == Format::paired)
    sum -= of_row[g.a.scales.to_correction] + load(of_lanes + g.b.scales.to_correction);
  return sum * of_row[0] * load(of_lanes);
}

template <Format F, int Rows, int Vectors, class Layout>
ALWAYS_INLINE void gemm_tile(const Gemm<Layout>& g, int64_t row, Fetches lines, float* pending) {
  const float* a[Rows];
  UNROLL for (int i = 0; i < Rows; i++) a[i] = row_of(g.a, row + i, F);
  Vec sum[Rows][Vectors];
  for_tile<Rows, Vectors>([&](int i, int v) INLINE_LAMBDA { sum[i][v] = Vec{}; });
  prefetch_tile<Rows, Vectors>(g.c, row);
  if (lines.at_start) g.ahead->fetch(lines.at_start);

  if constexpr (F == Format::paired) {
    add_paired_terms(g, a, lines.in_period, sum);
  } else {
    add_terms<F>(g, a, lines.in_period, sum);
  }

  if constexpr (is_scaled(F))
    for_tile<Rows, Vectors>([&](int i, int v)
                                INLINE_LAMBDA { sum[i][v] = rescale<F>(sum[i][v], g, row + i, v * kLanes); });
  store_tile(g.c, row, sum, pending);
}

// Spreads the fetches evenly over tiles of that many sums.
template <class Layout>
ALWAYS_INLINE Fetches fetches_for(const Gemm<Layout>& g, int sums) {
  const int64_t length = g.sum.length, terms = std::ssize(g.sum.segments) * length;
  if (kIsListed<Layout> && length >= kFetchPeriod / 2 && terms > kFetchPeriod)
    return {.in_period = g.ahead->lines_during(sums * (length / ceil_div(length, kFetchPeriod)))};
  Fetches lines{.at_start = g.ahead->lines_during(sums * terms)};
  if (!kIsListed<Layout> && g.soon)
    lines.in_period = g.soon->lines_during(sums * std::min(length, fetch_period<Layout>(g.format)));
  return lines;
}

template <Format F, int Vectors, class Layout>
[[gnu::noinline]] void gemm_panel(const Gemm<Layout>& g) {
  constexpr int kRows =
      F == Format::paired ? kRegisters.paired_tile_rows(Vectors) : kRegisters.tile_rows(Vectors, kIsListed<Layout>);
  const Fetches lines = fetches_for(g, kRows * Vectors);
  // A consumer takes the rows of several tiles at once, since each call has to load and store its sums.
  constexpr int kMostPending = 24;
  alignas(64) float pending[kIsListed<Layout> ? kMostPending * kPanel : 1];
  for (int64_t row = 0, taken = 0; row < g.a.count;) {
    const int64_t rows = next_rows(g.a.count - row, kRows);
    float* to = nullptr;
    if constexpr (kIsListed<Layout>) to = g.c.consumer ? pending + (row - taken) * kPanel : nullptr;
    with_constant<kRows>(rows, [&](auto n) INLINE_LAMBDA { gemm_tile<F, n(), Vectors>(g, row, lines, to); });
    row += rows;
    if constexpr (kIsListed<Layout>) {
      if (!to || (row < g.a.count && row - taken + kRows <= kMostPending)) continue;
      g.c.consumer->take(pending, g.c.offsets + taken, row - taken);
      taken = row;
    }
  }
}

// AMX multiplies listed rows. In the other layouts its words go through the vector instructions for bf16.
template <class Layout>
[[gnu::noinline]] void gemm(const Gemm<Layout>& g) {
#ifndef TIER_NEON_INTRINSICS
  if constexpr (kIsListed<Layout>) {
    if (g.format == Format::amx) return TiledGemm(g).run();
  }
#endif
  with_enumerator<static_cast<Format>(kFormats.size())>(g.format, [&](auto format) INLINE_LAMBDA {
    constexpr Format kFormat = format() == Format::amx ? Format::bf16 : format();
    with_constant<kPanelVectors>(ceil_div(g.b.lanes, kLanes),
                                 [&](auto vectors) INLINE_LAMBDA { gemm_panel<kFormat, vectors()>(g); });
  });
}

}  // namespace mkldnn_ext::kernels::TIER
