// How a direct convolution's result channels fall into panels.
#pragma once

#include "kernels/conv/planner/problem.h"

namespace mkldnn_ext::kernels {

// Groups of 2, 4 or 8 channels lie side by side in a vector's lanes, and count as one.
struct Panels {
  bool lanewise;
  int64_t lanes, size, groups, reduced, results;  // the last two for each group
  int64_t width;                                  // of the widest panel, in whole vectors

  Panels(int64_t from, int64_t to, int64_t group_count, Registers r)
      : lanewise(group_count > 1 && from == to && from > group_count && r.lanes / 2 % (from / group_count) == 0),
        lanes(r.lanes),
        size(r.panel()),
        groups(lanewise ? 1 : group_count),
        reduced(from / group_count),
        results(to / groups),
        width(whole_vectors(std::min(results, size), lanes)) {}

  int lane_group() const { return lanewise ? reduced : 0; }
  int64_t per_group() const { return ceil_div(results, size); }
  int64_t count() const { return groups * per_group(); }
  int64_t group(int64_t panel) const { return panel / per_group(); }
  Range in_group(int64_t panel) const { return piece(results, size, panel % per_group()); }
  Range writes(int64_t panel) const { return {group(panel) * results + in_group(panel).first, in_group(panel).count}; }
  Range reads(int64_t panel) const { return lanewise ? writes(panel) : Range{group(panel) * reduced, reduced}; }
  Range writes(Range panels) const { return span(writes(panels.first), writes(panels.end() - 1)); }
  Range reads(Range panels) const { return span(reads(panels.first), reads(panels.end() - 1)); }

  // The most channels that a block of this many panels reads.
  int64_t most_read(int64_t block) const {
    if (lanewise) return std::min(block * size, results);
    return std::min(ceil_div(block, per_group()) + (block % per_group() && per_group() % block), groups) * reduced;
  }

  static Range span(Range first, Range last) { return {first.first, last.end() - first.first}; }
};

// For scatter.h: clipped phases along depth and height, and a plain row of results along the width.
inline Gather scatter_gather(Window w, const Extent& x_size, const Extent& y_size) {
  w.kernel[2] = w.stride[2] = 1, w.padding[2] = 0;
  Gather gather(w, x_size, /*backward=*/true);
  for (int d = 0; d < 2; d++) gather.clip(d, y_size[d]);
  return gather;
}

}  // namespace mkldnn_ext::kernels
