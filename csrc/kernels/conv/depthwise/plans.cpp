// The plans of depthwise.h.
#include "kernels/conv/planner/estimate.h"

namespace mkldnn_ext::kernels {

void offer_depthwise(const Problem& p, const Machine& m, const Offer& offer) {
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
  for (const int64_t block : size_ladder(p.groups, m.panel(), 8 * m.panel(), m.panel())) {
    const int64_t blocks = ceil_div(p.groups, block), panels = ceil_div(p.groups, m.panel());
    for (const BoxSize& box : box_ladder(p.batch, axes, 16, 4096, m.cache_floats / 2 / block)) {
      const int64_t count = box.count(p.batch, axes);
      const Staged staged(p.batch, axes, box);
      const double floats = 1.0 * p.taps() * round_up(block, m.panel());
      const double pieces = ceil_div(axes[2].points, box.size[2]) * gather.phases[2].size();  // of a row
      for (const int64_t parts : weights ? part_counts(m, blocks, floats, count) : std::vector<int64_t>{1}) {
        Estimate e(p, m, {Method::depthwise, Product::f32, 1, box, block, 1, parts});
        const Side& input = forward ? e.x : e.y;
        const double rows = 1.0 * p.batch * results[0] * results[1] * pieces;
        const double sweeps = weights ? 2 * pieces : pieces * std::ceil(results[2] / pieces / 8);
        Work work{.depthwise_fma = kernel_rows * row_taps * vectors,
                  .slides = kernel_rows * row_taps / results[2] / std::max(slide, 1.0) * sweeps * vectors,
                  .depthwise_rows = rows * panels};
        e.stage(work, input, staged.pixels, staged.rows, blocks, block);
        e.move(work, e.x.bytes), e.move(work, e.y.bytes);
        const double own = (box.staged_pixels(axes) + weights * box.points() * volume(gather.result_step)) * block;
        e.spill(work, 2 * own, own / m.lanes * count * blocks);
        if (weights) {
          e.stage(work, e.x, e.x.pixels, rows / gather.phases[2].size(), blocks, block);
          work.reduced += 2 * floats / m.lanes * blocks * count;
          e.weight_regions(blocks, floats, work);
        } else {
          e.write(work, panels, ceil_div(p.groups, panels));
          e.pack(work, vectors * p.taps());
          e.main_region(count * blocks, work);
        }
        e.serial({.listed_taps = 1.0 * p.taps()});
        offer(e.finish());
      }
    }
  }
}

}  // namespace mkldnn_ext::kernels
