// Linear maps that treat each axis alone: average pooling, interpolation, mirrored padding, and their gradients. A task
// is a piece of one row of results. It adds up the input rows that it reads, and then combines that row's pixels.
#pragma once

#include "kernels/pixels.h"

namespace mkldnn_ext::kernels::TIER {

inline void resample(const Source& x, const std::array<Stencil, 3>& stencils, const Image& y) {
  const Stencil& along = stencils[2];
  const int64_t pitch = round_up(x.channels, kLanes), rows = y.batch * y.size[0] * y.size[1];
  const int64_t length = even_size(y.size[2], 4096.0 / pitch * y.size[2] / std::max(x.size[2], y.size[2]));
  std::vector<Range> spans;  // of the input that each piece reads
  int64_t longest = 0;
  for (int64_t first = 0; first < y.size[2]; first += length) {
    int64_t low = x.size[2], high = 0;
    for (int64_t i = first; i < std::min(first + length, y.size[2]); i++) {
      for (const auto& tap : along[i]) low = std::min(low, tap.position), high = std::max(high, tap.position + 1);
    }
    longest = std::max(longest, spans.emplace_back(low, std::max<int64_t>(high - low, 0)).count);
  }
  const bool streamed = streams(y);
  const int64_t threads = threads_for(1.0 * (x.pixels() + y.pixels()) * x.channels), pieces = std::ssize(spans);
  parallel_tasks(threads, rows * pieces, (2 * longest + length) * pitch, [&](int64_t task, float* sums) {
    float *const values = sums + longest * pitch, *const results = values + longest * pitch;
    const int64_t row = task / pieces, sample = row / y.size[1] / y.size[0];
    const Range span = spans[task % pieces], own = piece(y.size[2], length, task % pieces);
    const Extent at{row / y.size[1] % y.size[0], row % y.size[1], own.first};
    const int64_t floats = span.count * pitch;
    fill(sums, -0.f, floats);
    for (const auto& depth : stencils[0][at[0]]) {
      for (const auto& height : stencils[1][at[1]]) {
        if (span.count == 0) break;
        load_pixels(x, {sample, pixel_at(x, {depth.position, height.position, span.first}), span.count},
                    {0, x.channels}, values, pitch);
        const Vec weight = splat(depth.weight * height.weight);
        for (int64_t i = 0; i < floats; i += kLanes) add_to(sums + i, load(values + i) * weight);
      }
    }
    for (int64_t i = 0; i < own.count; i++) {
      const std::span<const Stencil::Tap> taps = along[own.first + i];
      for (int64_t c = 0; c < pitch; c += kLanes) {
        Vec sum = splat(-0.f);
        for (const auto& tap : taps) sum += load(sums + (tap.position - span.first) * pitch + c) * tap.weight;
        store(results + i * pitch + c, sum);
      }
    }
    store_pixels(results, pitch, y, {sample, pixel_at(y, at), own.count}, {0, y.channels}, streamed);
  });
}

}  // namespace mkldnn_ext::kernels::TIER
