#include "kernels/grid.h"

namespace mkldnn_ext::kernels {

Axes window_axes(const Window& w, const Extent& points) {
  Axes axes;
  for (int d = 0; d < 3; d++) {
    axes[d] = {points[d], w.stride[d], -w.padding[d], (w.kernel[d] - 1) * w.dilation[d] - w.padding[d]};
  }
  return axes;
}

int64_t BoxSize::count(int64_t batch, const Axes& axes) const {
  int64_t boxes = ceil_div(batch * residues_of(axes), samples);
  for (int d = 0; d < 3; d++) boxes *= ceil_div(axes[d].points, size[d]);
  return boxes;
}

// Axes without overlap are cut first, then the longest; rows count a quarter of their length, since long rows stream
// best.
BoxSize box_size(int64_t batch, const Axes& axes, int64_t most) {
  most = std::max<int64_t>(most, 1);
  Extent size = points_of(axes);
  const int64_t samples = even_size(batch * residues_of(axes), most / volume(size));
  while (volume(size) > most) {
    const auto urgency = [&](int d) {
      const int64_t halo = axes[d].high - axes[d].low + 1 - axes[d].step;
      if (size[d] == 1 || (halo <= 0 && d < 2)) return size[d] == 1 ? 0 : 1e30;
      return 1.0 * size[d] * axes[d].step / std::max<int64_t>(halo, 1) * (d == 2 ? 1 : 4);
    };
    const int d = urgency(0) >= std::max(urgency(1), urgency(2)) ? 0 : urgency(1) >= urgency(2) ? 1 : 2;
    size[d] = even_size(axes[d].points, std::max(most / (volume(size) / size[d]), ceil_div(size[d], 2)));
  }
  return {samples, size};
}

Gather::Gather(const Window& w, const Extent& results, bool backward) : axes(window_axes(w, results)) {
  for (int d = 0; d < 3; d++) {
    const int64_t step = backward ? w.stride[d] : 1;
    result_step[d] = step;
    int64_t low = INT64_MAX, high = INT64_MIN;
    for (int64_t first = 0; first < std::min(step, results[d]); first++) {
      auto& taps = phases[d].emplace_back(Phase{first, {0, ceil_div(results[d] - first, step)}, {}}).taps;
      // Without dilation, every step-th tap is the phase's.
      const bool regular = w.dilation[d] == 1;
      for (int64_t t = regular ? (first + w.padding[d]) % step : 0; t < w.kernel[d]; t += regular ? step : 1) {
        const int64_t reach = t * w.dilation[d] - w.padding[d], offset = backward ? first - reach : reach;
        if (offset % step) continue;
        taps.push_back({t, offset / step});
        low = std::min(low, offset / step);
        high = std::max(high, offset / step);
      }
      if (backward) std::ranges::reverse(taps);
    }
    if (backward) axes[d] = {ceil_div(results[d], step), 1, low > high ? 0 : low, low > high ? 0 : high};
  }
}

void Gather::clip(int d, int64_t size) {
  std::vector<Phase> clipped;
  for (const Phase& phase : phases[d]) {
    std::vector<Range> reached;  // the points at which each tap is inside
    std::vector<int64_t> cuts{0, phase.points.count};
    for (const Phase::Tap& tap : phase.taps) {
      const Range points = reached.emplace_back(inside(tap.offset, axes[d].step, phase.points.count, size));
      if (points.count) cuts.insert(cuts.end(), {points.first, points.end()});
    }
    std::ranges::sort(cuts);
    for (size_t i = 1; i < cuts.size(); i++) {
      if (cuts[i] == cuts[i - 1]) continue;
      Phase& part = clipped.emplace_back(Phase{phase.first, {cuts[i - 1], cuts[i] - cuts[i - 1]}, {}});
      for (size_t t = 0; t < reached.size(); t++) {
        if (overlap(reached[t], part.points).count) part.taps.push_back(phase.taps[t]);
      }
    }
  }
  phases[d] = std::move(clipped);
}

double Gather::taps_along(int d) const {
  double total = 0;
  for (const Phase& phase : phases[d]) total += 1.0 * phase.points.count * phase.taps.size();
  return total;
}

}  // namespace mkldnn_ext::kernels
