// How a direct convolution is cut up: its channels into panels, and its window into walks for the microkernel.
#pragma once

#include "kernels/boxes.h"
#include "kernels/gemm.h"

namespace mkldnn_ext::kernels::TIER {

constexpr int64_t kBlockChannels = 256;  // that one task takes, where channels are cut at all

// How result channels fall into panels. Groups narrower than a vector, as in a depthwise convolution, lie side by side
// in its lanes and count as one.
struct Panels {
  bool lanewise;
  int64_t groups, reduced, results;  // the last two for each group

  Panels(int64_t from, int64_t to, int64_t group_count)
      : lanewise(group_count > 1 && from == to && kLanes / 2 % (from / group_count) == 0),
        groups(lanewise ? 1 : group_count),
        reduced(from / group_count),
        results(to / groups) {}

  int lane_group() const { return lanewise ? reduced : 0; }
  int64_t per_group() const { return ceil_div(results, kPanel); }
  int64_t count() const { return groups * per_group(); }
  int64_t group(int64_t panel) const { return panel / per_group(); }
  Range in_group(int64_t panel) const { return piece(results, kPanel, panel % per_group()); }
  Range writes(int64_t panel) const { return {group(panel) * results + in_group(panel).first, in_group(panel).count}; }
  Range reads(int64_t panel) const { return lanewise ? writes(panel) : Range{group(panel) * reduced, reduced}; }
  Range writes(Range panels) const { return span(writes(panels.first), writes(panels.end() - 1)); }
  Range reads(Range panels) const { return span(reads(panels.first), reads(panels.end() - 1)); }

  // The most channels that any block of `size` panels reads.
  int64_t most_read(int64_t size) const {
    int64_t most = 0;
    for (int64_t i = 0; i * size < count(); i++) most = std::max(most, reads(piece(count(), size, i)).count);
    return most;
  }

  // Few channels stay unpadded, so that a row of the window is one run of memory.
  int64_t pitch(int64_t channels) const { return !lanewise && channels < kLanes ? channels : staged_pitch(channels); }

  static Range span(Range first, Range last) { return {first.first, last.end() - first.first}; }
};

// Along one axis, results first, first + step, ... share a set of taps. A forward pass has one such phase; the input
// gradient has one for each remainder of the stride, and so multiplies no inserted zeros.
struct Phase {
  struct Tap {
    int64_t index, offset;
  };
  int64_t first;
  std::vector<Tap> taps;
};

struct Gather {
  Axes axes;
  Extent result_step{1, 1, 1};
  std::array<std::vector<Phase>, 3> phases;

  Gather(const Window& w, const Extent& results, bool backward) : axes(window_axes(w, results)) {
    for (int d = 0; d < 3; d++) {
      const int64_t step = result_step[d] = backward ? w.stride[d] : 1;
      int64_t low = INT64_MAX, high = INT64_MIN;
      for (int64_t first = 0; first < std::min(step, results[d]); first++) {
        auto& taps = phases[d].emplace_back(Phase{first, {}}).taps;
        for (int64_t t = 0; t < w.kernel[d]; t++) {
          const int64_t reach = t * w.dilation[d] - w.padding[d], offset = backward ? first - reach : reach;
          if (offset % step) continue;
          taps.push_back({t, offset / step});
          low = std::min(low, offset / step), high = std::max(high, offset / step);
        }
      }
      if (backward) axes[d] = {ceil_div(results[d], step), 1, low > high ? 0 : low, low > high ? 0 : high};
    }
  }

  // The results that each grid point writes.
  Axes result_axes() const {
    return window_axes({result_step, result_step}, {axes[0].points, axes[1].points, axes[2].points});
  }
};

// One phase of each axis, as the microkernel walks it. Segment::b counts rows of the packed panel.
struct Walk {
  Extent first;
  std::vector<Segment> segments;
  int64_t length;
};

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

inline std::vector<Walk> walks(const Gather& gather, const Boxes& boxes, const Extent& kernel, const Panels& panels) {
  std::vector<Walk> result;
  for (const Phase& d : gather.phases[0]) {
    for (const Phase& h : gather.phases[1]) {
      for (const Phase& w : gather.phases[2]) {
        Walk& walk = result.emplace_back(Walk{{d.first, h.first, w.first}, {}, panels.reduced});
        for (const auto& i : d.taps) {
          for (const auto& j : h.taps) {
            for (const auto& k : w.taps) {
              walk.segments.push_back({boxes.staged_offset(0, i.offset) + boxes.staged_offset(1, j.offset) +
                                           boxes.staged_offset(2, k.offset),
                                       ((i.index * kernel[1] + j.index) * kernel[2] + k.index) * panels.reduced});
            }
          }
        }
        if (!panels.lanewise) join_segments(walk.segments, walk.length, std::ssize(w.taps), {1, 1});
      }
    }
  }
  return result;
}

inline bool is_pointwise(const Window& w) {
  return volume(w.kernel) == 1 && volume(w.stride) == 1 && w.padding == Extent{};
}

}  // namespace mkldnn_ext::kernels::TIER
