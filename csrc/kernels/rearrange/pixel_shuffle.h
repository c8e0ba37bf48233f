// Moves values between the channels of a coarse image and the pixels of a fine one. Channel c * r^2 + i * r + j of a
// coarse pixel is channel c of the fine pixel (i, j) within it. So a run of coarse pixels is a matrix with r^2 columns,
// and each row of its transpose is a run of fine pixels that lie r apart.
#pragma once

#include "kernels/io/pixels.h"
#include "kernels/io/transpose.h"

namespace mkldnn_ext::kernels::TIER {

// It is a shuffle if y is the fine image, and otherwise the inverse.
inline void pixel_shuffle(const Input& x, const Image& y) {
  constexpr int64_t kRunFloats = 4096;  // so that a run and its transpose stay in the L1 cache
  const bool refines = y.channels < x.channels;
  const Image &coarse = refines ? x : y, &fine = refines ? y : x;
  const int64_t factor = fine.size[2] / coarse.size[2], places = factor * factor, width = coarse.size[2];
  const int64_t length = even_size(width, kRunFloats / coarse.channels), runs = ceil_div(width, length);
  const int64_t floats = length * coarse.channels, tasks = coarse.batch * coarse.size[1] * runs;
  const bool streamed = streams(y);
  parallel_tasks(threads_for(0.5 * x.pixels() * x.channels), tasks, 2 * floats, [&](int64_t task, float* packed) {
    const int64_t sample = task / runs / coarse.size[1], row = task / runs % coarse.size[1];
    const Range columns = piece(width, length, task % runs);
    const Run coarse_run{sample, row * width + columns.first, columns.count};
    const auto fine_run = [&](int64_t place) {
      const Extent first{0, row * factor + place / factor, columns.first * factor + place % factor};
      return Run{sample, pixel_at(fine, first), columns.count, factor};
    };
    const int64_t count = columns.count * fine.channels;
    float* const planes = packed + floats;
    if (refines) {
      load_pixels(x, coarse_run, {0, x.channels}, packed, x.channels);
      transpose_matrix(count, places, packed, places, planes, count);
      for (int64_t place = 0; place < places; place++)
        store_pixels(planes + place * count, y.channels, y, fine_run(place), {0, y.channels}, streamed);
    } else {
      for (int64_t place = 0; place < places; place++)
        load_pixels(x, fine_run(place), {0, x.channels}, planes + place * count, x.channels);
      transpose_matrix(places, count, planes, count, packed, places);
      store_pixels(packed, y.channels, y, coarse_run, {0, y.channels}, streamed);
    }
  });
}

}  // namespace mkldnn_ext::kernels::TIER
