// The plans of the direct method, and their scratch. Plan::result_block counts panels.
#pragma once

#include "kernels/conv/planner/plan.h"

namespace mkldnn_ext::kernels {

void search_direct(Search& search);

// This variant reads the image where it lies, and leaves out the taps that meet padding.
inline constexpr char kClipped[] = "clipped";
inline bool is_clipped(const Plan& plan) { return plan.variant == +kClipped; }

// How the result's channels fall into panels. Groups of 2, 4 or 8 channels are "lanewise": they lie side by side in a
// vector, and count as one group here.
struct Panels {
  bool is_lanewise;
  int64_t lanes, size, groups, inputs, results;  // the last two for each group
  int64_t width;                                 // of the widest panel, in whole vectors

  Panels(int64_t group_inputs, int64_t group_results, int64_t group_count, Registers r)
      : is_lanewise(group_count > 1 && group_inputs == group_results && group_inputs > 1 &&
                    r.lanes / 2 % group_inputs == 0),
        lanes(r.lanes),
        size(r.panel()),
        groups(is_lanewise ? 1 : group_count),
        inputs(group_inputs),
        results(group_results * group_count / groups),
        width(whole_vectors(std::min(results, size), lanes)) {}

  int64_t per_group() const { return ceil_div(results, size); }
  int64_t count() const { return groups * per_group(); }
  int64_t group(int64_t panel) const { return panel / per_group(); }
  Range in_group(int64_t panel) const { return piece(results, size, panel % per_group()); }
  Range writes(int64_t panel) const { return {group(panel) * results + in_group(panel).first, in_group(panel).count}; }
  Range reads(int64_t panel) const { return is_lanewise ? writes(panel) : Range{group(panel) * inputs, inputs}; }
  Range writes(Range panels) const { return span(writes(panels.first), writes(panels.end() - 1)); }
  Range reads(Range panels) const { return span(reads(panels.first), reads(panels.end() - 1)); }

  // The most channels that a block of this many panels reads.
  int64_t most_read(int64_t block) const {
    if (is_lanewise) return std::min(block * size, results);
    return std::min(ceil_div(block, per_group()) + (block % per_group() && per_group() % block), groups) * inputs;
  }

  static Range span(Range first, Range last) { return {first.first, last.end() - first.first}; }
};

struct DirectScratch : ScratchLayout {
  // Each point of the box has `phases` results.
  DirectScratch(const Plan& plan, const Panels& panels, int64_t pixels, int64_t phases, int64_t taps) {
    const bool scaled = is_scaled(plan.format);
    const int64_t channels = panels.most_read(plan.result_block), chunk = plan.input_block;
    const int64_t scales = scale_floats(plan.format) * ceil_div(panels.inputs, chunk);
    pitch = scaled ? staged_pitch(whole_vectors(channels, panels.lanes) + scales, panels.lanes)
                   : compact_pitch(plan.words(channels), panels.lanes, panels.is_lanewise);
    staged = take(is_clipped(plan) ? 0 : staged_floats(pixels, pitch));
    pixel_sums = take(scaled ? 2 * staged_floats(pixels, 1) : 0);
    partial = take(chunk < panels.inputs || (scaled && taps > 1) ? plan.box.points() * phases * panels.width : 0);
    weights = take(plan.shares_weights ? 0 : taps * chunk * panels.width);
    copies = take(amx_copy_floats(plan.format, taps * plan.words(chunk), panels.width, panels.lanes));
    unscaled = take(scaled ? staged.floats : 0);
  }

  int64_t pitch;
  // In a scaled format the box is staged in f32, and its words overwrite it. Each pixel's channels are followed by the
  // unit of each chunk, and then by the corrections. If the guard wants repairs, the box is staged again in `unscaled`.
  ScratchPart staged, pixel_sums, partial, weights, copies, unscaled;
};

constexpr int64_t kCrowdedPitch = 128;  // floats, whose multiples leave the rows of a panel few sets of the first cache

struct DirectGradientScratch : ScratchLayout {
  DirectGradientScratch(const Plan& plan, const Panels& panels, int64_t x_pixels, bool stages_y) {
    const bool scaled = is_scaled(plan.format);
    x_channels = panels.groups > 1 || panels.is_lanewise ? panels.most_read(plan.result_block) : plan.input_block;
    x_pitch = compact_pitch(x_channels, panels.lanes, scaled || panels.is_lanewise);
    y_panel = stages_y ? staged_floats(plan.box.points(), panels.width) : 0;
    x = take(is_clipped(plan) ? 0 : staged_floats(x_pixels, x_pitch));
    y = take(plan.result_block * y_panel);
    two_boxes = take(is_16_bit(plan.format) * (1 + scaled) * std::max(x.floats, y_panel));
    x_units = take(scale_floats(plan.format) * x_pitch);
    y_units = take(scale_floats(plan.format) * plan.result_block * panels.width);
    copies = take(amx_copy_floats(plan.format, plan.box.points(), panels.width, panels.lanes));
  }

  int64_t x_channels, x_pitch;
  int64_t y_panel;  // y is [panel][pixel][width], so that a panel spreads evenly over the first cache
  ScratchPart x, y, two_boxes, x_units, y_units, copies;  // the two boxes are there before they become one of words
};

}  // namespace mkldnn_ext::kernels
