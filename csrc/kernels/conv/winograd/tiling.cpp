#include "kernels/conv/winograd/tiling.h"

namespace mkldnn_ext::kernels {

AxisTiles::AxisTiles(const Gather& gather, int d, const Phase& phase, int64_t most_m, int64_t most_r, bool joins,
                     std::vector<Branch>* branches)
    : step(gather.axes[d].step) {
  const auto& taps = phase.taps;
  const int64_t result_step = gather.result_step[d], count = joins ? ceil_div(taps.size(), step) : taps.size();
  const int64_t distance = joins ? step : count > 1 ? taps[1].offset - taps[0].offset : 1;
  const int64_t tap_step = count > 1 ? taps[1].index - taps[0].index : 1;
  const bool interleaves = step == 1 && result_step == 1;
  const int64_t spacing = interleaves ? distance : 1, apart = interleaves ? 1 : distance;
  const int64_t classes = joins ? 1 : step;  // of taps whose inputs are a whole number of steps apart
  r = joins || apart == 1 ? std::min(most_r, classes == 1 ? count : ceil_div(count, classes)) : 1;
  m = r > 1 ? most_m : 1;
  int64_t high = 0;
  for (int64_t start = 0; start < count; start += r * classes) {
    for (int64_t j = start; j < std::min(start + classes, count); j++) {
      branch_count++, full_branches += j + (r - 1) * classes < count;
      high = j * apart + (n() - 1) * step + (joins ? step - 1 : 0);
      if (!branches) continue;
      branches->push_back(
          {j * apart, taps[0].index + j * tap_step, classes * tap_step, std::min(r, ceil_div(count - j, classes))});
    }
  }
  const int64_t tiles = ceil_div(phase.points.count, spacing * m), residues = std::min(spacing, phase.points.count);
  input = {tiles, m * step, 0, high, spacing, taps[0].offset, residues};
  results = {tiles, m, 0, m - 1, spacing * result_step, phase.first, residues};
}

double Tiling::amplification() const {
  double product = 1;
  for (const TiledAxis& axis : axes) product *= kPoints[axis.n()].amplification;
  return product;
}

TileCounts Tiling::counts(const Window& window, bool joins) const {
  const int64_t fold = joins ? window.stride[2] : 1;
  return {planes(),
          branches(),
          fold,
          volume(each(&TiledAxis::m)),
          padded_taps(window.kernel, fold),
          box.points(),
          box.staged_pixels(input_axes()),
          axes[2].input.staged(box.size[2])};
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

std::vector<Tiling> tilings(const Gather& gather, const Tiles& wanted, const BoxSize& box) {
  const auto along = [&](int d) {
    std::vector<TiledAxis> axes;
    for (const Phase& phase : gather.phases[d]) {
      std::vector<Branch> branches;
      const AxisTiles tiles(gather, d, phase, wanted.m[d], wanted.r[d], wanted.joins && d == 2, &branches);
      axes.push_back({tiles, std::move(branches), phase.taps});
      for (Phase::Tap& tap : axes.back().taps) tap.offset = (tap.offset - phase.taps[0].offset) / tiles.input.spacing;
    }
    return axes;
  };
  const std::array phases{along(0), along(1), along(2)};
  std::vector<Tiling> result;
  for (const TiledAxis& depth : phases[0]) {
    for (const TiledAxis& height : phases[1]) {
      for (const TiledAxis& width : phases[2]) {
        Tiling& tiling = result.emplace_back(Tiling{{depth, height, width}, box});
        for (int d = 0; d < 3; d++) {
          const TiledAxis& axis = tiling.axes[d];
          tiling.box.size[d] = std::min(box.size[d] * wanted.m[d] / axis.m, axis.input.points);
        }
      }
    }
  }
  return result;
}

}  // namespace mkldnn_ext::kernels
