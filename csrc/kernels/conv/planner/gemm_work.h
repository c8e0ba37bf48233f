// Counts the work of the microkernel (gemm/microkernel.h).
#pragma once

#include "kernels/conv/planner/search.h"

namespace mkldnn_ext::kernels {

constexpr double kFirstCacheFloats = 6144;  // that stay in it beside the other operand

// All calls of a pass, for one panel. Each of them runs for all `panels`, which have `vectors` together.
struct GemmWork {
  double words;  // of a, over all rows of all calls
  double rows;   // over all calls
  double rows_per_call;
  double panels, vectors;
  double length = 1;         // of one segment
  double panel_floats = 0;   // that one call reads of b
  bool by_columns = false;   // the rows of a lie side by side, and its terms apart
  bool is_lanewise = false;  // see direct/narrow_groups.h

  void count_listed(Format format, const Registers& r, Counts& work) const {
    if (format == Format::amx) return count_tiles(r.lanes, work);
    if (is_scaled(format)) return count_planes(format, work);
    const double tiles_per_row = whole(rows_per_call / r.tile_rows(vectors / panels, true)) / rows_per_call;
    // With fewer than six sums in a tile, each waits for its own last addition.
    const double multiplications = words * std::max(vectors, 6 * tiles_per_row * panels);
    (is_lanewise ? work.narrow_fma : format == Format::bf16 ? work.dot_bf16 : work.fma) += multiplications;
    if (!is_lanewise) work.broadcasts += words * panels;
    (panel_floats > kFirstCacheFloats ? work.far_columns : work.columns) += words * tiles_per_row * vectors;
    work.segments += words * tiles_per_row * panels / length;
    work.sums += rows * vectors;
    work.gemm_calls += rows * tiles_per_row * panels;
  }

  // With short sums it takes ten in a tile to keep the pipes busy. A unit or a correction takes as long as the store.
  void count_planes(Format format, Counts& work) const {
    const double tile_rows = vectors == panels ? 12 : vectors <= 2 * panels ? 8 : 6;
    const double tiles_per_row = whole(rows_per_call / tile_rows) / rows_per_call;
    (format == Format::paired ? work.paired_fma
     : is_scaled(format)      ? work.plane_dot
                              : work.plane_fma) += words * std::max(vectors, 10 * tiles_per_row * panels);
    work.plane_broadcasts += words * panels;
    work.plane_columns += words * tiles_per_row * vectors;
    work.plane_sums += rows * vectors * (1 + scale_floats(format));
    work.plane_calls += rows * tiles_per_row * panels;
  }

  // See gemm/by_tiles.h. Where a segment has whole steps, about half of a's tiles are read in place.
  void count_tiles(double side, Counts& work) const {
    const double calls = rows / rows_per_call, terms = words / rows, steps = whole(length / side);
    const bool has_whole_steps = steps * side == length;
    if (by_columns) work.transposed += words * panels / side;
    if (!by_columns) work.copied += words * panels / length * steps / (1 + has_whole_steps);
    work.copied += (rows + calls * terms * !has_whole_steps) * vectors;
    work.tile_products += calls * whole(rows_per_call / side) * whole(terms / side) * vectors;
    work.tile_calls += calls * panels;
    work.sums += rows * vectors;
  }
};

// The lists of tap_lists.h, along the first `axes`.
struct TapListSizes {
  // Starting a list takes as long as this many of its entries, and finding its rows in a box as this many rows.
  static constexpr double kListEntries = 30, kListRows = 4;

  double lists = 1, entries = 1;
  double taps = 1;  // over all results of a sample

  explicit TapListSizes(const Gather& gather, int axes = 3) {
    for (int d = 0; d < axes; d++) {
      double along = 0;
      for (const Phase& phase : gather.phases[d]) along += phase.taps.size();
      lists *= gather.phases[d].size();
      entries *= along;
      taps *= gather.taps_along(d);
    }
  }

  double listed_taps() const { return entries + kListEntries * lists; }
};

// The formats that need no guard, the likeliest first.
inline constexpr std::array kUnscaledFormats{Format::amx, Format::bf16, Format::f32};

}  // namespace mkldnn_ext::kernels
