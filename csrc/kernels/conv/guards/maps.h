// What the guard of contrast.h keeps of a box: four maps with a float for each staged pixel, two of their rows, and a
// float for each tile.
#pragma once

#include "kernels/scratch.h"

namespace mkldnn_ext::kernels {

struct ContrastMaps : ScratchLayout {
  ContrastMaps(int64_t pixels, int64_t row, int64_t tiles, int64_t lanes)
      : map(odd_lines(staged_floats(pixels, 1) + lanes)),
        sums(take(2 * map)),
        windows(take(2 * map)),
        lowest(take(row)),
        highest(take(row)),
        contrasts(take(tiles)) {}

  const int64_t map;
  const ScratchPart sums;     // see pixel_sums.h
  const ScratchPart windows;  // at each window's first pixel: its floor, and then its sum of squares
  const ScratchPart lowest, highest, contrasts;
};

}  // namespace mkldnn_ext::kernels
