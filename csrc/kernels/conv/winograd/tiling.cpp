#include "kernels/conv/winograd/tiling.h"

namespace mkldnn_ext::kernels {

std::vector<TiledAxis> tile_axis(const Gather& gather, int d, int64_t m, int64_t r, bool joins) {
  const int64_t step = gather.axes[d].step, result_step = gather.result_step[d];
  std::vector<TiledAxis> result;
  for (const Phase& phase : gather.phases[d]) {
    const auto& taps = phase.taps;
    const int64_t count = joins ? ceil_div(taps.size(), step) : taps.size();
    const int64_t distance = joins ? step : count > 1 ? taps[1].offset - taps[0].offset : 1;
    const int64_t tap_step = count > 1 ? taps[1].index - taps[0].index : 1;
    const int64_t spacing = step == 1 && result_step == 1 ? distance : 1;
    const int64_t classes = joins ? 1 : step;  // of taps whose inputs are a whole number of steps apart
    const int64_t own_r = joins || distance == spacing ? std::min(r, ceil_div(count, classes)) : 1;
    TiledAxis& axis = result.emplace_back(own_r > 1 ? m : 1, own_r, step);
    for (const Phase::Tap& tap : taps) axis.taps.push_back({tap.index, (tap.offset - taps[0].offset) / spacing});
    int64_t high = 0;
    for (int64_t start = 0; start < count; start += own_r * classes) {
      for (int64_t j = start; j < std::min(start + classes, count); j++) {
        const int64_t position = j * distance / spacing;
        axis.branches.push_back({position, taps[0].index + j * tap_step, classes * tap_step,
                                 std::min(own_r, ceil_div(count - j, classes))});
        high = position + (axis.n() - 1) * step + (joins ? step - 1 : 0);
      }
    }
    const int64_t tiles = ceil_div(phase.points.count, spacing * axis.m),
                  residues = std::min(spacing, phase.points.count);
    axis.input = {tiles, axis.m * step, 0, high, spacing, taps[0].offset, residues};
    axis.results = {tiles, axis.m, 0, axis.m - 1, spacing * result_step, phase.first, residues};
  }
  return result;
}

double Tiling::amplification() const {
  double product = 1;
  for (const TiledAxis& axis : axes) product *= kPoints[axis.n()].amplification;
  return product;
}

std::array<Branch, 3> Tiling::branch(int64_t index) const {
  std::array<Branch, 3> result;
  for (int d = 2; d >= 0; index /= axes[d--].branches.size())
    result[d] = axes[d].branches[index % axes[d].branches.size()];
  return result;
}

bool Tiling::multiplies(int64_t index, int64_t plane) const {
  const auto own = branch(index);
  for (int d = 2; d >= 0; plane /= axes[d--].n()) {
    if (own[d].taps < axes[d].r && (plane + 1) % axes[d].n() == 0) return false;
  }
  return true;
}

std::vector<Tiling> tilings(const Gather& gather, const Plan& plan) {
  const auto along = [&](int d) { return tile_axis(gather, d, plan.tile[d], plan.taps[d], plan.joins && d == 2); };
  const std::array phases{along(0), along(1), along(2)};
  std::vector<Tiling> result;
  for (const TiledAxis& depth : phases[0]) {
    for (const TiledAxis& height : phases[1]) {
      for (const TiledAxis& width : phases[2]) {
        Tiling& tiling = result.emplace_back(Tiling{{depth, height, width}, plan.box});
        for (int d = 0; d < 3; d++) {
          const TiledAxis& axis = tiling.axes[d];
          tiling.box.size[d] = std::min(plan.box.size[d] * plan.tile[d] / axis.m, axis.input.points);
        }
      }
    }
  }
  return result;
}

}  // namespace mkldnn_ext::kernels
