// The geometry that plans and kernels share: windows, and how a grid of results is cut into boxes.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "runtime/parallel.h"

namespace mkldnn_ext::kernels {

using Extent = std::array<int64_t, 3>;  // depth, height, width

constexpr int64_t volume(const Extent& e) { return e[0] * e[1] * e[2]; }

struct Range {
  int64_t first, count;
  int64_t end() const { return first + count; }
};

// Part `index` of [0, total) cut into `parts` nearly equal pieces.
inline Range share(int64_t total, int64_t parts, int64_t index) {
  const int64_t first = share_start(total, parts, index);
  return {first, share_start(total, parts, index + 1) - first};
}

// Part `index` of [0, total) cut into pieces of `size`.
inline Range piece(int64_t total, int64_t size, int64_t index) {
  return {index * size, std::min(size, total - index * size)};
}

inline Range overlap(Range a, Range b) {
  const int64_t first = std::max(a.first, b.first);
  return {first, std::max<int64_t>(std::min(a.end(), b.end()) - first, 0)};
}

// Part `index` of a range that is cut into pieces of `size`. It is empty beyond the range's end.
inline Range piece_of(Range all, int64_t size, int64_t index) { return overlap(all, {all.first + index * size, size}); }

inline Range times(Range range, int64_t factor) { return {range.first * factor, range.count * factor}; }

// The i for which 0 <= first + i * step < size, among [0, count).
inline Range inside(int64_t first, int64_t step, int64_t count, int64_t size) {
  const auto before = [&](int64_t position) {
    const int64_t distance = std::max<int64_t>(position - first, 0);
    return std::min(step == 1 ? distance : ceil_div(distance, step), count);
  };
  return {before(0), before(size) - before(0)};
}

// The size that cuts `total` evenly into pieces of at most about `most`, in multiples of `unit`.
inline int64_t even_size(int64_t total, int64_t most, int64_t unit = 1) {
  return std::min(total, round_up(ceil_div(total, ceil_div(total, std::max(most, unit))), unit));
}

constexpr int64_t kLineFloats = 16;  // in a cache line, and in the widest vector

// The smallest odd number of cache lines that holds `floats`: rows this far apart spread over all cache sets.
constexpr int64_t odd_lines(int64_t floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

// The strides of a dense block whose elements are `step` apart.
constexpr Extent dense_strides(const Extent& size, int64_t step) {
  return {size[1] * size[2] * step, size[2] * step, step};
}

// The position of element number `index` in a dense block.
constexpr Extent position_in(const Extent& size, int64_t index) {
  return {index / size[2] / size[1], index / size[2] % size[1], index % size[2]};
}

constexpr int64_t dot(const Extent& a, const Extent& b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }

struct Window {
  Extent kernel{1, 1, 1}, stride{1, 1, 1}, padding{0, 0, 0}, dilation{1, 1, 1};

  bool is_pointwise() const { return volume(kernel) == 1 && volume(stride) == 1 && padding == Extent{}; }

  // Where tap number `tap` of the first result lies in the input.
  Extent reach(int64_t tap) const {
    Extent at = position_in(kernel, tap);
    for (int d = 0; d < 3; d++) at[d] = at[d] * dilation[d] - padding[d];
    return at;
  }

  bool operator==(const Window&) const = default;
};

// Grid point i reads positions i * step + low to i * step + high. Position j is the image's offset + j * spacing. With
// `residues` there are that many such grids, one position apart, and they count as so many samples.
struct Axis {
  int64_t points, step, low, high;
  int64_t spacing = 1, offset = 0, residues = 1;

  // Positions that no point reads are left out of the staged copy when each point reads just one.
  int64_t skip() const { return low == high ? step : 1; }
  int64_t staged_step() const { return step / skip(); }
  int64_t staged(int64_t count) const { return (count - 1) * staged_step() + high - low + 1; }
};
using Axes = std::array<Axis, 3>;

inline Extent points_of(const Axes& axes) { return {axes[0].points, axes[1].points, axes[2].points}; }
inline int64_t residues_of(const Axes& axes) { return axes[0].residues * axes[1].residues * axes[2].residues; }

Axes window_axes(const Window& window, const Extent& points);

struct BoxSize {
  int64_t samples = 1;
  Extent size{1, 1, 1};

  int64_t points() const { return samples * volume(size); }
  int64_t count(int64_t batch, const Axes& axes) const;  // of boxes in the grid
  int64_t staged_rows(const Axes& axes) const { return samples * axes[0].staged(size[0]) * axes[1].staged(size[1]); }
  int64_t staged_pixels(const Axes& axes) const { return staged_rows(axes) * axes[2].staged(size[2]); }
  bool operator==(const BoxSize&) const = default;
};

// Boxes of at most `most` points that cut the grid evenly, and are staged with little overlap.
BoxSize box_size(int64_t batch, const Axes& axes, int64_t most);

// Along one axis, the results first + i * step for i in `points` share a set of taps.
struct Phase {
  struct Tap {
    int64_t index, offset;
  };
  int64_t first;
  Range points;
  std::vector<Tap> taps;  // by rising offset
};

// A forward pass or an input gradient, seen from its results. The input gradient has a phase for each remainder of the
// stride, and so multiplies no inserted zeros.
struct Gather {
  Axes axes;
  Extent result_step{1, 1, 1};
  std::array<std::vector<Phase>, 3> phases;

  Gather(const Window& window, const Extent& results, bool backward);

  // Cuts the phases along axis d further, until no tap of any meets the padding of an input of that size.
  void clip(int d, int64_t size);

  // The results that each grid point writes.
  Axes result_axes() const { return window_axes({result_step, result_step}, points_of(axes)); }

  // Over all results, the number of taps along axis d.
  double taps_along(int d) const;
};

}  // namespace mkldnn_ext::kernels
