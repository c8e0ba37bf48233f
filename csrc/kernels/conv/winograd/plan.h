// The scratch of gather.h and weight_gradient.h.
#pragma once

#include "kernels/conv/guards/maps.h"
#include "kernels/conv/tiling.h"

namespace mkldnn_ext::kernels {

void search_winograd(Search& search);

// Why it has no plan, or null.
const char* winograd_obstacle(const Problem& problem);

// V is [plane][branch][vector][tile][channel], U is [plane][branch][channel][width], and their products M are
// [plane][tile][width]. In a scaled format, each plane of V and U ends in the units.
struct WinogradScratch : ScratchLayout {
  static constexpr int64_t kWrittenRows = 48;     // that go to the epilogue at a time, unless one tile has more
  static constexpr int64_t kPackedChannels = 16;  // that are transformed at a time
  static constexpr int64_t kQuantizedTiles = 16;  // that are quantized at a time, if each has one plane

  WinogradScratch(const Plan& plan, Registers r, const TileCounts& t, int64_t inputs) {
    const bool scaled = is_scaled(plan.format), has_one_chunk = plan.input_block >= inputs;
    const int64_t vectors = r.vectors(plan.input_block * t.fold);
    panels = ceil_div(plan.result_block, r.panel());
    width = whole_vectors(ceil_div(plan.result_block, panels), r.lanes);
    pitch = plan.tiles.space_to_depth ? inputs : compact_pitch(plan.input_block, r.lanes, scaled);
    row = odd_lines(t.branches * vectors * r.lanes);
    column = odd_lines(t.branches * plan.input_block * r.lanes);
    v_vector = odd_lines(t.tiles * plan.words(r.lanes));
    v_units = t.branches * vectors * v_vector;
    v_plane = odd_lines(v_units + scaled * t.tiles);
    u_units = t.branches * plan.words(plan.input_block * t.fold) * width;
    u_plane = odd_lines(u_units + scaled * width);
    m_plane = odd_lines(t.tiles * width);
    staged = staged_floats(t.staged_pixels, pitch);
    reading = staged + scaled * (t.planes > 1 ? t.planes : kQuantizedTiles) * row;
    packing = scaled ? t.padded_taps * plan.input_block * r.lanes + t.planes * column
                     : t.padded_taps *
                           (plan.tiles.space_to_depth ? inputs : std::min(plan.input_block, kPackedChannels)) * width;

    const ContrastMaps maps(t.staged_pixels, t.staged_row, t.tiles, r.lanes);
    const int64_t task_reading = plan.shares_input ? 0 : reading;
    v = take(plan.shares_input ? 0 : t.planes * v_plane);
    u = take(plan.shares_weights ? 0 : t.planes * u_plane);
    // With one chunk, the products reuse the staged copy's memory.
    products = take(has_one_chunk ? std::max(t.planes * m_plane, task_reading) : panels * t.planes * m_plane);
    other = take(std::max({has_one_chunk ? 0 : task_reading, plan.shares_weights ? 0 : packing,
                           std::max(kWrittenRows, t.area) * r.panel()}));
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

// The planes of one operand, [plane][tile][branch][channel]. In a scaled format, pairs of tiles fill the first half of
// a plane, and its last row holds the units.
struct OperandPlanes {
  OperandPlanes(int64_t channels, int64_t branches, int64_t tiles, bool scaled, int64_t lanes)
      : branch(whole_vectors(channels, lanes)),
        pitch(staged_pitch(branches * branch, lanes)),
        units(tiles * pitch),
        plane(odd_lines(units + scaled * pitch)) {}

  const int64_t branch, pitch, units, plane;
};

// The sums are [plane][panel][branch][channel][width].
struct WinogradGradientScratch : ScratchLayout {
  WinogradGradientScratch(const Plan& plan, Registers r, const TileCounts& t)
      : x(plan.input_block * t.fold, t.branches, t.tiles, is_scaled(plan.format), r.lanes),
        y(plan.result_block, 1, t.tiles, is_scaled(plan.format), r.lanes) {
    x_pitch = t.fold > 1 ? plan.input_block : compact_pitch(plan.input_block, r.lanes, is_scaled(plan.format));
    y_pitch = staged_pitch(plan.result_block, r.lanes);
    panels = ceil_div(plan.result_block, r.panel());
    width = whole_vectors(ceil_div(plan.result_block, panels), r.lanes);
    panel = t.branches * plan.input_block * t.fold * width;
    sums_plane = odd_lines(panels * panel);
    sums = take(t.planes * sums_plane);
    v = take(plan.shares_input ? 0 : t.planes * x.plane);
    z = take(plan.shares_y ? 0 : t.planes * y.plane);
    staged = take(std::max(staged_floats(t.staged_pixels, x_pitch), staged_floats(t.tiles * t.area, y_pitch)));
  }

  const OperandPlanes x, y;
  int64_t x_pitch, y_pitch;  // of the staged copies
  int64_t panels, width, panel, sums_plane;
  ScratchPart sums, v, z, staged;
};

}  // namespace mkldnn_ext::kernels
