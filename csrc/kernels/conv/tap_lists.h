// A window's taps as the segments of a GEMM's sum.
#pragma once

#include "kernels/gemm/gemm.h"

namespace mkldnn_ext::kernels::TIER {

// The taps of the results that lie in one phase of each axis.
struct TapList {
  std::array<const Phase*, 3> phases;
  std::vector<Segment> segments;
  int64_t length = 0;  // of a segment

  // The part of a box that it covers.
  Box within(Box box) const {
    for (int d = 0; d < 3; d++) box.axis[d] = overlap(box.axis[d], phases[d]->points);
    return box;
  }

  // Where the result of a grid point lies in the image.
  Extent result_of(const Gather& gather, Extent at) const {
    for (int d = 0; d < 3; d++) at[d] = at[d] * gather.result_step[d] + phases[d]->first;
    return at;
  }

  // Calls body(the tap's number in the kernel, its offsets in the input).
  void for_taps(const Extent& kernel, auto body) const {
    for (const Phase::Tap& d : phases[0]->taps) {
      for (const Phase::Tap& h : phases[1]->taps) {
        for (const Phase::Tap& w : phases[2]->taps)
          body((d.index * kernel[1] + h.index) * kernel[2] + w.index, Extent{d.offset, h.offset, w.offset});
      }
    }
  }
};

// A tap reads a at its offsets times `strides`, less `origin`. It reads b at its number times `tap_floats`.
inline std::vector<TapList> tap_lists(const Gather& gather, const Extent& kernel, const Extent& strides, int64_t origin,
                                      int64_t tap_floats) {
  std::vector<TapList> lists;
  for (const Phase& d : gather.phases[0]) {
    for (const Phase& h : gather.phases[1]) {
      for (const Phase& w : gather.phases[2]) {
        TapList& list = lists.emplace_back(TapList{{&d, &h, &w}, {}});
        list.segments.reserve(d.taps.size() * h.taps.size() * w.taps.size());
        list.for_taps(kernel, [&](int64_t tap, const Extent& at) {
          list.segments.push_back({dot(at, strides) - origin, tap * tap_floats});
        });
      }
    }
  }
  return lists;
}

// Joins each run of `run` segments into one, if they follow each other in memory. Returns their length after that.
inline int64_t join_segments(std::vector<Segment>& segments, int64_t length, int64_t run, Segment step) {
  const int64_t count = std::ssize(segments);
  if (run < 2 || (length == 1 && run < 8)) return length;  // the microkernel has a leaner loop for single terms
  for (int64_t i = 1; i < count; i++) {
    const Segment &before = segments[i - 1], &now = segments[i];
    if (i % run && (now.a != before.a + length * step.a || now.b != before.b + length * step.b)) return length;
  }
  for (int64_t i = 0; i < count / run; i++) segments[i] = segments[i * run];
  segments.resize(count / run);
  return length * run;
}

}  // namespace mkldnn_ext::kernels::TIER
