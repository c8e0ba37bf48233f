#include "kernels/conv/tiling.h"

#include <numeric>

namespace mkldnn_ext::kernels {
namespace {

// A plane rounds in proportion to its transformed inputs (B), and to its transformed weights (G). A result adds up the
// planes (A). So with independent values, input q and tap t give result j the sum over the planes i of A[j][i]^2
// B[i][q]^2 G[i][t]^2.
ErrorSpread work_out_spread(int64_t m, int64_t r) {
  const int64_t n = m + r - 1;
  std::vector<double> points(n - 1);  // without infinity
  for (int64_t i = 0; i < (n - 1) / 2 * 2; i++) points[i] = (i % 2 ? -1 : 1) * kPoints[n].positive[i / 2];
  ErrorSpread spread{};
  for (int64_t i = 0; i < n; i++) {
    const bool is_infinity = i == n - 1;
    // Row i of B has the coefficients of the point's Lagrange polynomial.
    std::array<double, kMostPoints> b{1};
    for (int64_t other = 0; other < n - 1; other++) {
      const double distance = is_infinity ? 1 : points[i] - points[other];
      for (int64_t q = n - 1; q >= 0 && other != i; q--) b[q] = ((q ? b[q - 1] : 0) - points[other] * b[q]) / distance;
    }
    // Of an element of A or G, in a row of that length.
    const auto square = [&](int64_t k, int64_t length) {
      return is_infinity ? 1.0 * (k == length - 1) : std::pow(points[i], 2 * k);
    };
    for (int64_t j = 0; j < m; j++) {
      for (int64_t q = 0; q < n; q++) {
        for (int64_t t = 0; t < r; t++) {
          const double part = square(j, m) * b[q] * b[q] * square(t, r) / r;
          spread.inputs[j][q] += part;
          spread.taps[j][t] += part;
        }
      }
    }
  }
  for (const auto& parts : spread.inputs)
    spread.highest = std::max(std::accumulate(parts.begin(), parts.end(), 0.f), spread.highest);
  return spread;
}

}  // namespace

const ErrorSpread& error_spread(int64_t m, int64_t r) {
  static const auto kTables = [] {
    std::vector<ErrorSpread> tables(kMostPoints * kMostPoints);
    tables[kMostPoints + 1] = work_out_spread(1, 1);
    for (int64_t results = 2; results < kMostPoints; results++) {
      for (int64_t taps = 2; results + taps - 1 <= kMostPoints; taps++)
        tables[results * kMostPoints + taps] = work_out_spread(results, taps);
    }
    return tables;
  }();
  return kTables[m * kMostPoints + r];
}

// Here the taps are the results of F(r, m), and a tile of y is its filter. Each position gets its highest part in any
// tap.
std::vector<float> gradient_error_weights(const TiledAxis& axis, bool of_x, int64_t fold) {
  const ErrorSpread& spread = error_spread(axis.r, axis.m);
  std::vector<float> weights(of_x ? axis.input.high + 1 : axis.m);
  const auto raise = [&](int64_t position, float weight) { weights[position] = std::max(weights[position], weight); };
  for (int64_t tap = 0; tap < axis.r; tap++) {
    for (int64_t t = 0; t < axis.m && !of_x; t++) raise(t, spread.taps[tap][t] * axis.m / spread.highest);
    for (const Branch& branch : axis.branches) {
      for (int64_t i = 0; i < axis.n() * fold && of_x; i++)
        raise(branch.position + i / fold * axis.step + i % fold, spread.inputs[tap][i / fold]);
    }
  }
  return weights;
}

AxisTiles::AxisTiles(const Gather& gather, int d, const Phase& phase, int64_t most_m, int64_t most_r,
                     bool space_to_depth, std::vector<Branch>* branches)
    : step(gather.axes[d].step) {
  const auto& taps = phase.taps;
  const int64_t result_step = gather.result_step[d], count = space_to_depth ? ceil_div(taps.size(), step) : taps.size();
  const int64_t distance = space_to_depth ? step : count > 1 ? taps[1].offset - taps[0].offset : 1;
  const int64_t tap_step = count > 1 ? taps[1].index - taps[0].index : 1;
  const bool interleaves = step == 1 && result_step == 1;
  const int64_t spacing = interleaves ? distance : 1, apart = interleaves ? 1 : distance;
  const int64_t classes = space_to_depth ? 1 : step;  // of taps whose inputs are a whole number of steps apart
  r = space_to_depth || apart == 1 ? std::min(most_r, classes == 1 ? count : ceil_div(count, classes)) : 1;
  m = r > 1 ? most_m : 1;
  int64_t high = 0;
  for (int64_t start = 0; start < count; start += r * classes) {
    for (int64_t j = start; j < std::min(start + classes, count); j++) {
      branch_count++;
      full_branches += j + (r - 1) * classes < count;
      high = j * apart + (n() - 1) * step + (space_to_depth ? step - 1 : 0);
      if (!branches) continue;
      branches->push_back(
          {j * apart, taps[0].index + j * tap_step, classes * tap_step, std::min(r, ceil_div(count - j, classes))});
    }
  }
  const int64_t tiles = ceil_div(phase.points.count, spacing * m), residues = std::min(spacing, phase.points.count);
  input = {tiles, m * step, 0, high, spacing, taps[0].offset, residues};
  results = {tiles, m, 0, m - 1, spacing * result_step, phase.first, residues};
}

std::vector<Phase::Tap> Tiling::staged_taps(const Extent& kernel, const Extent& strides) const {
  std::vector<Phase::Tap> all;
  all.reserve(taps());
  for (const Phase::Tap& d : axes[0].taps) {
    for (const Phase::Tap& h : axes[1].taps) {
      for (const Phase::Tap& w : axes[2].taps) {
        all.push_back({(d.index * kernel[1] + h.index) * kernel[2] + w.index,
                       d.offset * strides[0] + h.offset * strides[1] + w.offset * strides[2]});
      }
    }
  }
  return all;
}

TileCounts Tiling::counts(const Window& window) const {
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
  const auto of_axes = branch(index);
  for (int d = 2; d >= 0; plane /= axes[d--].n()) {
    if (of_axes[d].taps < axes[d].r && (plane + 1) % axes[d].n() == 0) return false;
  }
  return true;
}

std::vector<Tiling> tilings(const Gather& gather, const Tiles& wanted, const BoxSize& box) {
  const auto along = [&](int d) {
    std::vector<TiledAxis> axes;
    for (const Phase& phase : gather.phases[d]) {
      if (phase.taps.empty()) continue;
      std::vector<Branch> branches;
      const AxisTiles tiles(gather, d, phase, wanted.m[d], wanted.r[d], wanted.space_to_depth && d == 2, &branches);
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
        Tiling& tiling =
            result.emplace_back(Tiling{{depth, height, width}, box, wanted.space_to_depth ? width.step : 1});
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
