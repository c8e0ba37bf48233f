// A window as the microkernel walks it.
#pragma once

#include "kernels/gemm/microkernel.h"

namespace mkldnn_ext::kernels::TIER {

// One phase of each axis.
struct Walk {
  std::array<const Phase*, 3> phases;
  std::vector<Segment> segments;

  // The part of a box that it covers.
  Box within(Box box) const {
    for (int d = 0; d < 3; d++) box.axis[d] = overlap(box.axis[d], phases[d]->points);
    return box;
  }
};

// Tap (i, j, k) of the kernel reads a at the sum of its offsets times `strides`, less `origin`, and b at its number
// times `tap_floats`.
inline std::vector<Walk> walks(const Gather& gather, const Extent& kernel, const Extent& strides, int64_t origin,
                               int64_t tap_floats) {
  std::vector<Walk> result;
  for (const Phase& d : gather.phases[0]) {
    for (const Phase& h : gather.phases[1]) {
      for (const Phase& w : gather.phases[2]) {
        auto& segments = result.emplace_back(Walk{{&d, &h, &w}, {}}).segments;
        segments.reserve(d.taps.size() * h.taps.size() * w.taps.size());
        for (const auto& i : d.taps) {
          for (const auto& j : h.taps) {
            for (const auto& k : w.taps) {
              segments.push_back({i.offset * strides[0] + j.offset * strides[1] + k.offset * strides[2] - origin,
                                  ((i.index * kernel[1] + j.index) * kernel[2] + k.index) * tap_floats});
            }
          }
        }
      }
    }
  }
  return result;
}

// Joins each run of `run` segments into one, if they follow each other in memory.
inline void join_segments(std::vector<Segment>& segments, int64_t& length, int64_t run, Segment step) {
  const int64_t count = std::ssize(segments);
  if (run < 2 || (length == 1 && run < 8)) return;  // single steps have a leaner loop
  for (int64_t i = 0; i < count; i++) {
    if (i % run == 0) continue;
    const Segment &before = segments[i - 1], &now = segments[i];
    if (now.a != before.a + length * step.a || now.b != before.b + length * step.b) return;
  }
  for (int64_t i = 0; i < count / run; i++) segments[i] = segments[i * run];
  segments.resize(count / run);
  length *= run;
}

// The floats between neighbours along each axis of an image whose pixels are `pitch` apart.
inline Extent strides_of(const Image& image, int64_t pitch) {
  return {image.size[1] * image.size[2] * pitch, image.size[2] * pitch, pitch};
}

}  // namespace mkldnn_ext::kernels::TIER
