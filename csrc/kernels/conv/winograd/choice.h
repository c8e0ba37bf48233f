// Chooses Winograd's F(m, r) for each axis. The tiles are ranked by a rough cost: their products and transforms alone.
#pragma once

#include <numeric>
#include <ranges>

#include "kernels/conv/guards/estimate.h"
#include "kernels/conv/planner/gemm_work.h"
#include "kernels/conv/winograd/plan.h"

namespace mkldnn_ext::kernels {

// The product of the axes' amplifications. This admits F(6, 3) on two axes, whose f32 error is a fifth of the limit.
constexpr double kMostAmplification = 21;

// One axis under F(m, r).
struct AxisChoice {
  int64_t m, r;
  bool space_to_depth;
  int64_t n = 0, branches = 1;  // the most of any phase
  Axis axis = {};               // of that phase's input
  int64_t phases = 0;
  double filters = 0;                            // points of the weights, over all phases
  double products = 0, inputs = 0, outputs = 0;  // points over all phases and tiles
  double transformed = 0;                        // the share of the outputs in phases that have a transform

  AxisChoice(const Gather& gather, int d, int64_t results, int64_t taps, bool folds)
      : m(results), r(taps), space_to_depth(folds) {
    for (const Phase& phase : gather.phases[d]) {
      const AxisTiles a(gather, d, phase, m, r, folds);
      const double tiles = a.input.points * a.input.residues;
      products += tiles * a.products();
      inputs += tiles * a.branch_count * a.n();
      outputs += tiles * a.n();
      transformed += tiles * a.n() * (a.n() > 1);
      filters += a.branch_count * a.n();
      phases++;
      branches = std::max(a.branch_count, branches);
      if (a.n() > n) axis = a.input;
      n = std::max(a.n(), n);
    }
    transformed /= outputs;
  }
};

// A choice for each axis. Its counts are the products of theirs.
struct Tile {
  std::array<const AxisChoice*, 3> of;
  Format format;
  int64_t planes = 1, branches = 1, phases = 1, area = 1, fold, padded_taps;
  double steps = 0, points = 0;  // of a transform: its axes and the sum of their points, in the mean over the phases
  double products, inputs, outputs, filters = 1, amplification = 1;
  double longest_sum = HUGE_VAL;  // that is accurate enough
  double rough = 0;               // cycles of one group, times the handicap

  Tile(const Problem& p, const std::array<const AxisChoice*, 3>& axes, Format in)
      : of(axes),
        format(in),
        fold(axes[2]->space_to_depth ? p.window.stride[2] : 1),
        padded_taps(kernels::padded_taps(p.window.kernel, fold)),
        products(p.batch),
        inputs(p.batch),
        outputs(p.batch) {
    for (const AxisChoice* axis : axes) {
      planes *= axis->n;
      branches *= axis->branches;
      phases *= axis->phases;
      area *= axis->m;
      products *= axis->products;
      inputs *= axis->inputs;
      outputs *= axis->outputs;
      filters *= axis->filters;
      amplification *= kPoints[axis->n].amplification;
      steps += axis->transformed;
      points += axis->transformed * axis->n;
    }
    if (is_scaled(format)) longest_sum = longest_scaled_sum(format, p.precision, amplification);
  }

  Axes axes() const { return {of[0]->axis, of[1]->axis, of[2]->axis}; }
  Tiles tiles() const {
    return {{of[0]->m, of[1]->m, of[2]->m}, {of[0]->r, of[1]->r, of[2]->r}, of[2]->space_to_depth};
  }

  TileCounts counts(const Cut& cut) const {
    const int64_t pixels = cut.staged_pixels, row = of[2]->axis.staged(cut.box.size[2]);
    return {planes, branches, fold, area, padded_taps, cut.box.points(), pixels, row};
  }

  // A tile has to earn its error: the largest by being a tenth faster.
  double handicap() const { return 1 + amplification * (0.1 / kMostAmplification); }

  // Carries `values` to or from the planes, each of them a row of `vectors`. Along one axis a call takes a row of
  // tiles, and along several a group of vectors that fits the buffer of transform.h.
  void count_transform(double values, double vectors, Counts& work) const {
    const double calls = steps > 1 ? steps * whole(vectors * std::clamp(planes * (1.0 / 192), 0.125, 1.0)) : 0.25;
    work.transformed += values * vectors * steps;
    work.transform_fma += values * vectors * points;
    work.transform_calls += values * calls / planes;
  }

  // The same for an operand of the GEMMs.
  void count_operand(double values, double vectors, Counts& work) const {
    count_transform(values, vectors, work);
    work.quantized += is_scaled(format) * values * vectors;
  }

  void count_products(double terms, double rows, double rows_per_call, double panels, double vectors,
                      Counts& work) const {
    GemmWork{terms / terms_per_word(format), rows, rows_per_call, panels, vectors}.count_planes(format, work);
  }
};

class TileChoice {
 public:
  explicit TileChoice(const Search& search) : s_(search) {}

  // The best come first.
  std::vector<Tile> best(Format format) const {
    constexpr size_t kKept = 4;
    std::vector<Tile> tiles;
    tiles.reserve(kKept + 1);
    // The larger tiles usually win, and so spare the others most of their estimate.
    for (const AxisChoice& depth : choices_[0] | std::views::reverse) {
      for (const AxisChoice& height : choices_[1] | std::views::reverse) {
        for (const AxisChoice& width : choices_[2] | std::views::reverse) {
          const int64_t planes = depth.n * height.n * width.n;
          if (planes == 1 || planes > kMostPlanes || (is_scaled(format) && width.space_to_depth)) continue;
          Tile tile(p_, {&depth, &height, &width}, format);
          tile.rough = rough_cost(tile, tiles.size() == kKept ? tiles.back().rough : HUGE_VAL);
          if (tile.rough < HUGE_VAL) tiles.insert(std::ranges::lower_bound(tiles, tile.rough, {}, &Tile::rough), tile);
          if (tiles.size() > kKept) tiles.pop_back();
        }
      }
    }
    return tiles;
  }

 private:
  // For each number of points, the F(m, r) with the fewest products.
  std::vector<AxisChoice> choices_along(int d) const {
    const Window& w = p_.window;
    const bool may_fold = d == 2 && !p_.backward() && p_.groups == 1 && w.stride[2] > 1 && w.dilation[2] == 1 &&
                          p_.x_channels < kLineFloats;
    const int64_t longest = w.stride[d] > 1 && w.dilation[d] > 1 ? 1 : ceil_div(w.kernel[d], w.stride[d]);
    std::vector<AxisChoice> choices;
    choices.reserve(longest > 1 ? kMostPoints : 1);
    for (int folds = 0; folds <= may_fold; folds++) {
      choices.emplace_back(gather_, d, 1, 1, folds);
      for (int64_t n = 3; n <= kMostPoints && longest > 1; n++) {
        AxisChoice best(gather_, d, n - 1, 2, folds);
        for (int64_t r = 3; r <= std::min(longest, n - 1); r++) {
          if (const AxisChoice other(gather_, d, n + 1 - r, r, folds); other.products < best.products) best = other;
        }
        // The last point doubles the error, which the following layers pass on. So there it has to save a tenth.
        const double saving = n == kMostPoints && p_.pass != Pass::weight_gradient ? 0.9 : 1;
        if (best.n == n && best.products < saving * choices.back().products) choices.push_back(best);
      }
    }
    return choices;
  }

  // It is infinite if the tile is too inaccurate, or surely costs more than `bound`.
  double rough_cost(const Tile& t, double bound) const {
    constexpr int64_t kShortestSum = 64, kCachedPlanes = 128;  // the first pays; the second stay in a core's cache
    if (t.amplification > kMostAmplification || std::min(t.branches * p_.inputs(), kShortestSum) > t.longest_sum)
      return HUGE_VAL;
    const double channels = p_.inputs() * t.fold, depth = s_.m.vectors(channels), vectors = s_.m.vectors(p_.results());
    const double weights = t.filters * channels * vectors, read = t.inputs * depth;
    const double least = s_.prices.plane_fma * t.products * channels * vectors / terms_per_word(t.format) +
                         s_.prices.transformed * t.steps * (read + t.outputs * vectors) +
                         (s_.prices.spilled + s_.prices.filtered) * weights;
    if (least * t.handicap() > bound) return HUGE_VAL;
    Counts work;
    work.spilled = weights + (t.planes * (t.branches + 1) > kCachedPlanes) * read;
    work.filtered = weights;
    work.quantized = is_scaled(t.format) * weights;
    t.count_operand(t.inputs, depth, work);
    t.count_products(t.products * channels, t.outputs, std::min(t.outputs / t.planes, 24.0),
                     ceil_div(p_.results(), s_.m.panel()), vectors, work);
    t.count_transform(t.outputs, vectors, work);
    if (p_.has_uneven_channels) work.add(witness_work(s_, t.amplification), 1.0 / p_.groups);
    return work.cycles_at(s_.prices) * t.handicap();
  }

  const Search& s_;
  const Problem& p_ = s_.p;
  const Gather gather_{p_.window, p_.result_size(), p_.backward()};
  const std::array<std::vector<AxisChoice>, 3> choices_{choices_along(0), choices_along(1), choices_along(2)};
};

}  // namespace mkldnn_ext::kernels
