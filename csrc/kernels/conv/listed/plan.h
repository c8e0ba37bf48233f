// The plans of the listed method, and their scratch. Plan::input_block counts channels of the listed operand, and
// result_block counts panels of the other.
#pragma once

#include "kernels/conv/tiling.h"

namespace mkldnn_ext::kernels {

void search_listed(Search& search);

inline constexpr char kListsX[] = "lists_x", kListsY[] = "lists_y";

// The time of its products over that of a direct kernel's, since each needs a load.
constexpr double kListedSlowdown = 1.3;

// How it cuts its operands. The listed one has that `size`, and the other has that many channels in a group.
struct ListedShape {
  static constexpr int64_t kMostPixels = 256;     // of a box, so that a byte can number them
  static constexpr int64_t kMostChannels = 256;   // that a block lists
  static constexpr int64_t kStagedChannels = 64;  // that are transposed at a time

  ListedShape(Registers r, const Window& window, int64_t batch, const Extent& size, int64_t others, bool lists_y);

  std::vector<Tiling> tilings;                       // one for each phase, whose results are the listed pixels
  int64_t width, panels;                             // of the other operand
  int64_t boxes = 1, pixels = 1, staged_pixels = 1;  // the most of any phase
};

struct ListedScratch : ScratchLayout {
  ListedScratch(const ListedShape& shape, int64_t channels)
      : row(odd_lines(shape.pixels + 8)),
        staged(take(staged_floats(shape.pixels, staged_pitch(shape.kStagedChannels, kLineFloats)))),
        values(take(channels * row)),
        lists(take(channels * row / 4)),
        other(take(staged_floats(shape.staged_pixels, shape.width))) {}

  const int64_t row;  // the floats in a channel's values, and the bytes in its list, which is written 8 at a time
  const ScratchPart staged, values, lists, other;
};

}  // namespace mkldnn_ext::kernels
