// RoIAlign and its gradient, on channels-last images. A region is one box, cut into bins. A bin is a weighted sum of
// some rows and columns of one sample, which two Stencils name. Lanes are channels.
//
//   forward:   in parallel: regions, rows of bins
//                for each bin, each tap: add the weighted pixel to the bin
//   backward:  in parallel: samples, bands of their rows
//                for each region in the sample, each bin, each tap inside the band: add the weighted bin to the pixel
//
// A band belongs to one task, so no two threads add to the same pixel.
#pragma once

#include "kernels/io/pixels.h"

namespace mkldnn_ext::kernels::TIER {

// Calls body(row, column, weight) for the taps of one bin that lie in `rows`.
template <class F>
ALWAYS_INLINE void for_bin_taps(const Region& region, int64_t bin_row, int64_t bin_column, Range rows, F body) {
  for (const Stencil::Run& row : region.axes[0].taps[bin_row]) {
    if (row.positions.first < rows.first || row.positions.first >= rows.end()) continue;
    for (const Stencil::Run& column : region.axes[1].taps[bin_column])
      body(row.positions.first, column.positions.first, row.weight * column.weight);
  }
}

template <class T>
ALWAYS_INLINE void add_scaled(const T* from, float weight, int64_t channels, float* to) {
  const Vec factor = splat(weight);
  for_vectors(channels, [&](int64_t c, auto lanes) INLINE_LAMBDA {
    store(to + c, load(from + c, lanes) * factor + load(to + c, lanes), lanes);
  });
}

inline void pool_regions(const Image& x, std::span<const Region> regions, const Image& y) {
  const int64_t bin_rows = y.size[1], bin_columns = y.size[2], channels = x.channels;
  const int64_t threads = threads_for(2.0 * y.pixels() * channels);
  parallel_tasks(threads, y.batch * bin_rows, bin_columns * channels, [&](int64_t task, float* sums) {
    const int64_t region_index = task / bin_rows;
    const Region& region = regions[region_index];
    const int64_t bin_row = task % bin_rows;
    fill(sums, 0, bin_columns * channels);
    with_type(x.dtype, [&]<class T>(T) {
      for (int64_t bin_column = 0; bin_column < bin_columns; bin_column++) {
        const auto add_pixel = [&](int64_t row, int64_t column, float weight) INLINE_LAMBDA {
          add_scaled(address<T>(x, region.sample, row * x.size[2] + column), weight, channels,
                     sums + bin_column * channels);
        };
        for_bin_taps(region, bin_row, bin_column, {0, x.size[1]}, add_pixel);
        // For a point outside the image, torchvision multiplies the first pixel by zero. That pixel may be NaN.
        if (region.axes[0].leaves_image[bin_row] || region.axes[1].leaves_image[bin_column]) add_pixel(0, 0, 0);
      }
    });
    store_pixels(sums, channels, y, {region_index, bin_row * bin_columns, bin_columns}, {0, channels});
  });
}

// `grad_x` is f32, without gaps.
inline void pool_regions_backward(const Image& grad, std::span<const Region> regions, const Image& grad_x) {
  std::vector<std::vector<int64_t>> regions_in_sample(grad_x.batch);
  for (int64_t i = 0; i < std::ssize(regions); i++) regions_in_sample[regions[i].sample].push_back(i);
  const int64_t threads = threads_for((2.0 * grad.pixels() + 0.25 * grad_x.pixels()) * grad_x.channels);
  constexpr int64_t kTasksPerThread = 8;  // boxes cluster, so the bands differ widely in their work
  const int64_t width = grad_x.size[2];
  const int64_t band_rows = ceil_div(grad_x.size[1], ceil_div(kTasksPerThread * threads, grad_x.batch));
  const int64_t bands = ceil_div(grad_x.size[1], band_rows);
  parallel_tasks(threads, grad_x.batch * bands, 0, [&](int64_t task, float*) {
    const int64_t sample = task / bands;
    const Range rows = piece(grad_x.size[1], band_rows, task % bands);
    fill(address<float>(grad_x, sample, rows.first * width), 0, rows.count * width * grad_x.channels);
    with_type(grad.dtype, [&]<class T>(T) {
      for (const int64_t i : regions_in_sample[sample]) {
        for (int64_t bin = 0; bin < volume(grad.size); bin++) {
          const auto add_bin = [&](int64_t row, int64_t column, float weight) INLINE_LAMBDA {
            add_scaled(address<T>(grad, i, bin), weight, grad_x.channels,
                       address<float>(grad_x, sample, row * width + column));
          };
          for_bin_taps(regions[i], bin / grad.size[2], bin % grad.size[2], rows, add_bin);
        }
      }
    });
  });
}

}  // namespace mkldnn_ext::kernels::TIER
