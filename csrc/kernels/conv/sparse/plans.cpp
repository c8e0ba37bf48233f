// The plans of pointwise.h.
#include "kernels/conv/planner/estimate.h"
#include "kernels/conv/sparse/shape.h"

namespace mkldnn_ext::kernels {

void offer_sparse(const Problem& p, const Machine& m, const Offer& offer) {
  const int64_t width = kSparseVectors * m.lanes, depth = sparse_depth(m.lanes);
  if (p.backward() || !p.is_one_row_of_pixels() || p.y_channels % width) return;
  const Axes axes = window_axes({}, p.y_size);
  const double pixels = p.batch * p.y_size[2], weights = p.x_channels * m.vectors(p.y_channels);
  const double products = pixels * weights * p.x_eighths / 8;
  for (const int64_t block : size_ladder(p.y_channels, width, 2048, width)) {
    const int64_t y_cuts = ceil_div(p.y_channels, block);
    if (p.pass == Pass::forward) {
      for (const BoxSize& box : box_ladder(p.batch, axes, 32, 512, m.cache_floats / 2 / p.x_channels)) {
        const int64_t count = box.count(p.batch, axes);
        Estimate e(p, m, {.method = Method::sparse, .box = box, .result_block = block});
        Work work{.far_columns = weights * count * 8,
                  .sparse_fma = products,
                  .sparse_rows = pixels * ceil_div(p.x_channels, depth) * p.y_channels / width},
            packing;
        e.stage(work, e.x, pixels, count * box.samples, y_cuts, p.x_channels);
        e.write(work, p.y_channels / m.panel(), m.panel());
        e.move(work, e.x.bytes), e.move(work, e.y.bytes), e.move(work, 4 * weights * m.lanes, count);
        e.pack(packing, weights);
        e.region(ceil_div(p.x_channels, depth) * p.y_channels / width, packing);
        e.main_region(count * y_cuts, work);
        offer(e.finish());
      }
      continue;
    }
    const BoxSize box = box_size(p.batch, axes, depth);
    const int64_t count = box.count(p.batch, axes);
    for (const int64_t channels : size_ladder(p.x_channels, 64, 1024, m.lanes)) {
      const int64_t x_cuts = ceil_div(p.x_channels, channels);
      if (channels * block > m.cache_floats / 2) break;
      for (const int64_t parts : part_counts(m, x_cuts * y_cuts, channels * block, count)) {
        Estimate e(p, m, {Method::sparse, Product::f32, 1, box, block, channels, parts});
        Work work{.transposed = count * m.vectors(box.points()) * p.x_channels * y_cuts,
                  .sparse_fma = products,
                  .sparse_rows = 1.0 * count * p.x_channels * p.y_channels / width};
        e.stage(work, e.x, pixels, count * box.samples, x_cuts * y_cuts, channels);
        e.stage(work, e.y, pixels, count * box.samples, x_cuts * p.y_channels / width, width);
        e.move(work, e.x.bytes, y_cuts), e.move(work, e.y.bytes, x_cuts);
        e.weight_regions(x_cuts * y_cuts, channels * block, work);
        offer(e.finish());
      }
    }
  }
}

}  // namespace mkldnn_ext::kernels
