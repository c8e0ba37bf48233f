#include "kernels/conv/depthwise/plan.h"
#include "kernels/conv/planner/search.h"

namespace mkldnn_ext::kernels {

void search_depthwise(Search& s) {
  const Problem& p = s.p;
  const Machine& m = s.m;
  if (!p.is_depthwise()) return;
  // Both gradients slide over y.
  const bool forward = p.pass == Pass::forward, sums_weights = p.pass == Pass::weight_gradient;
  const Extent &results = forward ? p.y_size : p.x_size, &read = forward ? p.x_size : p.y_size;
  const Gather gather(p.window, results, !forward);
  const Axes& axes = gather.axes;
  double kernel_rows = p.batch;  // that meet the image, over all rows of results
  for (int d = 0; d < 2; d++) {
    double along = 0;
    for (const Phase& phase : gather.phases[d]) {
      for (const Phase::Tap& tap : phase.taps)
        along += inside(tap.offset, axes[d].step, phase.points.count, read[d]).count;
    }
    kernel_rows *= along;
  }
  const double vectors = m.vectors(p.groups), row_taps = gather.taps_along(2), phases = gather.phases[2].size();
  const double slide_taps = p.window.dilation[2] > 1 ? 1 : std::clamp(row_taps / results[2] / axes[2].step, 1.0, 7.0);
  const int64_t panels = ceil_div(p.groups, m.panel());
  const Candidates blocks_of = Candidates::cutting(p.groups, m.panel(), 256, m.panel());
  BoxCandidates boxes(p.batch, axes, Candidates::doubling(16, 4096));

  const auto estimate = [&](const Search::Point& at, Estimate& e) -> std::optional<Plan> {
    const int64_t block = blocks_of[at[1]], blocks = ceil_div(p.groups, block);
    const Cut& cut = *boxes.at(at[0], at[0] ? HUGE_VAL : s.cache / 2 / block);
    Plan plan{.box = cut.box, .result_block = block, .gives_both_gradients = sums_weights};
    const double scratch = DepthwiseScratch(plan, m, gather, p.taps(), sums_weights).floats;
    if (scratch > s.cache / 2 && at[0] > 0) return {};
    const double pieces = ceil_div(axes[2].points, cut.box.size[2]) * phases;  // of a row
    const double rows = 1.0 * p.batch * results[0] * results[1] * pieces;
    // A slide starts anew for each group of eight results. For the weights it runs along a piece, and adds up its sums.
    const double starts = sums_weights ? 2 * pieces : pieces * whole(results[2] / pieces / 8);
    Work work(s);
    work.depthwise_fma = kernel_rows * row_taps * vectors;
    work.slides = work.depthwise_fma / results[2] / slide_taps * starts;
    work.depthwise_rows = rows * panels;
    work.move_both_images();
    work.stage(forward ? s.x : s.y, cut.all_pixels, cut.all_rows, blocks, block);
    work.spill(4 * scratch, cut.all_pixels * vectors);  // the ring has to stay closer than other kernels' scratch
    e.serial.listed_taps += p.taps();
    if (sums_weights) {
      const double floats = 1.0 * p.taps() * round_up(block, m.panel());
      plan.parts = parts_for(m, blocks, floats, cut.count, at[2]);
      work.stage(s.x, s.x.pixels, rows / phases, blocks, block);
      work.reduced = 2 * floats * s.per_lane * blocks * cut.count;
      e.weight_regions(plan.parts, blocks, floats, work);
    } else {
      work.write(panels, ceil_div(p.groups, panels));
      work.pack(vectors * p.taps());
      e.main_region(cut.count * blocks, work);
    }
    return plan;
  };
  // It starts at the widest block whose ring has room for a short row, and at no longer rows than fit.
  const double room = s.cache / 2 / (axes[0].staged(1) * axes[1].staged(1) + 2);
  const int block = blocks_of.below(room / axes[2].staged(std::min<int64_t>(axes[2].points, 16)));
  const double longest = room / blocks_of[block] / axes[2].staged_step();
  const double points = std::min(s.y.pixels * p.groups / blocks_of[block] / (4 * m.threads),
                                 longest < axes[2].points ? longest : HUGE_VAL);
  s.explore({boxes.size(), blocks_of.size(), sums_weights ? kPartChoices : 1},
            {boxes.below(points), block, kLikelyParts}, estimate);
}

}  // namespace mkldnn_ext::kernels
