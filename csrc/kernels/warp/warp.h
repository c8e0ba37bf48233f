// The arguments of the kernels of grid_sample.
#pragma once

#include "kernels/pointwise/program.h"

namespace mkldnn_ext::kernels {

// Linear interpolation of an image of two or three dimensions, at given points.
struct Warp {
  enum Padding { zeros, border, reflection };  // in the order of torch's numbers

  Input x;              // a sample has fewer than 2^31 pixels
  int rank;             // 2 or 3
  const float* points;  // [sample][point][axis], from -1 to 1 across the image. Axis 0 is the width
  Padding padding;
  bool aligns_corners;
};

}  // namespace mkldnn_ext::kernels
