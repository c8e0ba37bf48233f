// What the kernels of grid_sample take.
#pragma once

#include "kernels/pointwise/program.h"

namespace mkldnn_ext::kernels {

// Linear interpolation of an image of two or three dimensions, at given points.
struct Warp {
  enum Padding { zeros, border, reflection };  // in the order of torch's numbers

  Input x;  // of fewer than 2^31 pixels
  int rank;
  const float* points;  // [sample][point][rank]: positions from -1 to 1, with the width's first
  Padding padding;
  bool aligns_corners;
};

}  // namespace mkldnn_ext::kernels
