// The plans of depthwise.h.
#include "kernels/conv/planner/search.h"

namespace mkldnn_ext::kernels {

void search_depthwise(const Costs& c, Search& search) {
  const Problem& p = c.problem;
  const Machine& m = c.machine;
  if (p.inputs() > 1 || p.outputs() > 1 || p.groups == 1) return;
  const bool forward = p.pass == Pass::forward, weights = p.pass == Pass::weight_gradient;
  const Extent &results = forward ? p.y_size : p.x_size, &read = forward ? p.x_size : p.y_size;
  Gather gather(p.window, results, !forward);
  const Axes axes = gather.axes;
  const double vectors = m.vectors(p.groups), row_taps = gather.taps_along(2);
  const double slide = p.window.dilation[2] > 1 ? 1 : std::min(row_taps / results[2] / axes[2].step, 7.0);
  double kernel_rows = p.batch;  // that meet the image, over all rows of results
  for (int d = 0; d < 2; d++) {
    double along = 0;
    for (const Phase& phase : gather.phases[d]) {
      for (const Phase::Tap& tap : phase.taps)
        along += inside(tap.offset, axes[d].step, phase.points.count, read[d]).count;
    }
    kernel_rows *= along;
  }
  const Side& input = forward ? c.x : c.y;
  const int64_t panels = ceil_div(p.groups, m.panel());
  const double fixed = c.price.depthwise_fma * kernel_rows * row_taps * vectors + c.move(c.x.bytes) +
                       c.move(c.y.bytes) +
                       (weights ? 0 : c.write(panels, ceil_div(p.groups, panels)) + c.pack(vectors * p.taps()));
  const double slides =
      kernel_rows * row_taps / results[2] / std::max(slide, 1.0) * vectors;  // for each sweep of a row
  const Ladder blocks_of = Ladder::cutting(p.groups, m.panel(), 256, m.panel());
  BoxLadder boxes(p.batch, axes, Ladder::doubling(16, 4096));

  const auto estimate = [&](const Search::Point& at) -> std::optional<DepthwisePlan> {
    const int64_t block = blocks_of[at[1]], blocks = ceil_div(p.groups, block);
    const Cut* const cut = boxes.at(at[0], at[0] ? HUGE_VAL : m.cache_floats / 2 / block);
    const int64_t count = cut->count;
    const double floats = 1.0 * p.taps() * round_up(block, m.panel());
    const double pieces = ceil_div(axes[2].points, cut->box.size[2]) * gather.phases[2].size();  // of a row
    const int64_t parts = weights ? parts_for(m, blocks, floats, count, at[2]) : 1;
    DepthwisePlan plan{{{.box = cut->box}, parts}, block};
    Estimate e(c, plan);
    const double rows = 1.0 * p.batch * results[0] * results[1] * pieces;
    const double sweeps = weights ? 2 * pieces : pieces * whole(results[2] / pieces / 8);
    const double own = DepthwiseScratch(plan, m, gather, p.taps(), weights).floats;
    if (own > m.cache_floats / 2 && at[0] > 0) return {};
    const double work = fixed + c.price.slides * slides * sweeps + c.price.depthwise_rows * rows * panels +
                        c.stage(input, cut->pixels, cut->rows, blocks, block) + c.spill(4 * own, cut->pixels * vectors);
    if (weights) {
      e.weight_regions(parts, blocks, floats,
                       work + c.stage(c.x, c.x.pixels, rows / gather.phases[2].size(), blocks, block) +
                           c.price.reduced * 2 * floats / m.lanes * blocks * count);
    } else {
      e.main_region(count * blocks, work);
    }
    e.serial(c.price.listed_taps * p.taps());
    return e.finish(), plan;
  };
  // The widest block whose ring has room for a short row, and no longer rows than fit.
  const double room = m.cache_floats / 2.0 / (axes[0].staged(1) * axes[1].staged(1) + 2);
  const int block = blocks_of.below(room / axes[2].staged(std::min<int64_t>(axes[2].points, 16)));
  const double longest = room / blocks_of[block] / axes[2].staged_step();
  const double points = std::min(c.y.pixels * p.groups / blocks_of[block] / (4 * m.threads),
                                 longest < axes[2].points ? longest : HUGE_VAL);
  search.explore({boxes.size(), blocks_of.size(), weights ? kPartRungs : 1}, {boxes.below(points), block, 2}, estimate);
}

}  // namespace mkldnn_ext::kernels
