// The plans of gather.h and weight_gradient.h, and their scratch.
#pragma once

#include "kernels/conv/planner/problem.h"

namespace mkldnn_ext::kernels {

// F(m, r) along each axis. F(1, 1) on all of them has no transform: it is a direct convolution, and is there for the
// int16 products, which need the same guards as a transform does.
struct Tiles {
  Extent m, r;
  bool joins;  // the pixels of a stride into channels

  const char* name() const { return volume(m) > 1 ? "Winograd" : "direct"; }
};

constexpr Tiles kSinglePixels{{1, 1, 1}, {1, 1, 1}, false};

// What the layouts need to know of one phase's tiles, and of a box of them.
struct TileCounts {
  int64_t planes, branches, fold, area, padded_taps;
  int64_t tiles, staged_pixels, staged_row;
};

struct WinogradPlan : CommonPlan {
  Tiles tiles;
  int64_t results, chunk;  // the channels of a task, and the reduced ones that it takes at a time
  // Whether an operand is transformed once for all threads, and not by each task as it goes.
  bool shares_weights, shares_input;
  int64_t rounds = 1;  // in which the weights are shared, a piece at a time

  const char* name() const { return tiles.name(); }
};

// What the guard keeps of a box (guards/contrast.h): four maps with a float for each staged pixel, two of their rows,
// and a float for each tile.
struct ContrastMaps : ScratchLayout {
  ContrastMaps(int64_t pixels, int64_t row, int64_t tiles, int64_t lanes)
      : map(odd_lines(staged_floats(pixels, 1) + lanes)),
        sums(take(2 * map)),
        windows(take(2 * map)),
        lowest(take(row)),
        highest(take(row)),
        contrasts(take(tiles)) {}

  const int64_t map;
  const ScratchPart sums;     // over each pixel's channels: of the magnitudes, and then of the squares
  const ScratchPart windows;  // at each window's first pixel: its floor, and then its sum of squares
  const ScratchPart lowest, highest, contrasts;
};

// V is [plane][branch][vector][tile][channel], U is [plane][branch][channel][width], and their products are
// [plane][tile][width]. With int16, each plane of V and U ends in the units.
struct WinogradScratch : ScratchLayout {
  static constexpr int64_t kWrittenRows = 48;     // that go to the epilogue at a time, unless one tile has more
  static constexpr int64_t kPackedChannels = 16;  // that are transformed at a time
  static constexpr int64_t kQuantizedTiles = 16;  // that are quantized at a time, if each has one plane

  WinogradScratch(const WinogradPlan& plan, Registers r, const TileCounts& t, int64_t reduced) {
    const bool quantized = plan.product == Product::int16, in_one = plan.chunk >= reduced;
    const int64_t vectors = r.vectors(plan.chunk * t.fold);
    panels = ceil_div(plan.results, r.panel());
    width = whole_vectors(ceil_div(plan.results, panels), r.lanes);
    pitch = plan.tiles.joins ? reduced : compact_pitch(plan.chunk, r.lanes, quantized);
    row = odd_lines(t.branches * vectors * r.lanes), column = odd_lines(t.branches * plan.chunk * r.lanes);
    v_vector = odd_lines(t.tiles * plan.words(r.lanes));
    v_units = t.branches * vectors * v_vector, v_plane = odd_lines(v_units + quantized * t.tiles);
    u_units = t.branches * plan.words(plan.chunk * t.fold) * width, u_plane = odd_lines(u_units + quantized * width);
    m_plane = odd_lines(t.tiles * width);
    staged = staged_floats(t.staged_pixels, pitch);
    reading = staged + quantized * (t.planes > 1 ? t.planes : kQuantizedTiles) * row;
    packing = quantized ? t.padded_taps * plan.chunk * r.lanes + t.planes * column
                        : t.padded_taps * (plan.tiles.joins ? reduced : std::min(plan.chunk, kPackedChannels)) * width;

    const ContrastMaps maps(t.staged_pixels, t.staged_row, t.tiles, r.lanes);
    const int64_t own_reading = plan.shares_input ? 0 : reading;
    v = take(plan.shares_input ? 0 : t.planes * v_plane);
    u = take(plan.shares_weights ? 0 : t.planes * u_plane);
    // With one chunk, the products reuse the staged copy's memory.
    products = take(in_one ? std::max(t.planes * m_plane, own_reading) : panels * t.planes * m_plane);
    other = take(std::max(
        {in_one ? 0 : own_reading, plan.shares_weights ? 0 : packing, std::max(kWrittenRows, t.area) * r.panel()}));
    guard = take(maps.floats);
    guard_sums = maps.sums.floats;
  }

  int64_t panels, width;  // of a task's results
  int64_t pitch;          // of the staged copy
  int64_t row, column;    // of V and U before they are quantized
  int64_t v_vector, v_units, v_plane, u_units, u_plane, m_plane;
  int64_t staged, reading, packing;  // the floats of the staged copy, and all that making V or a piece of U takes
  int64_t guard_sums;                // the floats at the start of `guard` that add up over the chunks
  ScratchPart v, u, products, other, guard;
};

struct WinogradGradientPlan : WeightPlan {
  Tiles tiles;
  int64_t x_channels, y_channels;  // of a block
  bool shares_x = false, shares_y = false;
  int64_t rounds = 1;  // in which x is shared, a few blocks at a time
  bool expects_uneven_channels = false;

  const char* name() const { return tiles.name(); }
};

// The planes of one operand, [plane][tile][branch][channel]. With int16, pairs of tiles fill the first half of a plane,
// and its last row holds the units.
struct OperandPlanes {
  OperandPlanes(int64_t channels, int64_t branches, int64_t tiles, bool quantized, int64_t lanes)
      : branch(whole_vectors(channels, lanes)),
        pitch(staged_pitch(branches * branch, lanes)),
        units(tiles * pitch),
        plane(odd_lines(units + quantized * pitch)) {}

  const int64_t branch, pitch, units, plane;
};

// The sums are [plane][panel][branch][channel][width].
struct WinogradGradientScratch : ScratchLayout {
  WinogradGradientScratch(const WinogradGradientPlan& plan, Registers r, const TileCounts& t)
      : x(plan.x_channels * t.fold, t.branches, t.tiles, plan.product == Product::int16, r.lanes),
        y(plan.y_channels, 1, t.tiles, plan.product == Product::int16, r.lanes) {
    x_pitch = t.fold > 1 ? plan.x_channels : compact_pitch(plan.x_channels, r.lanes, plan.product == Product::int16);
    y_pitch = staged_pitch(plan.y_channels, r.lanes);
    panels = ceil_div(plan.y_channels, r.panel());
    width = whole_vectors(ceil_div(plan.y_channels, panels), r.lanes);
    panel = t.branches * plan.x_channels * t.fold * width, sums_plane = odd_lines(panels * panel);
    sums = take(t.planes * sums_plane);
    v = take(plan.shares_x ? 0 : t.planes * x.plane), z = take(plan.shares_y ? 0 : t.planes * y.plane);
    staged = take(std::max(staged_floats(t.staged_pixels, x_pitch), staged_floats(t.tiles * t.area, y_pitch)));
  }

  const OperandPlanes x, y;
  int64_t x_pitch, y_pitch;  // of the staged copies
  int64_t panels, width, panel, sums_plane;
  ScratchPart sums, v, z, staged;
};

}  // namespace mkldnn_ext::kernels
