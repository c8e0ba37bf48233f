// The plans of pointwise.h.
#include "kernels/conv/planner/search.h"
#include "kernels/conv/sparse/shape.h"

namespace mkldnn_ext::kernels {

void search_sparse(const Costs& c, Search& search) {
  const Problem& p = c.problem;
  const Machine& m = c.machine;
  const int64_t width = kSparseVectors * m.lanes, depth = sparse_depth(m.lanes);
  if (p.backward() || !p.is_one_row_of_pixels() || p.y_channels % width) return;
  const Axes axes = window_axes({}, p.y_size);
  const double pixels = c.y.pixels, weights = p.x_channels * m.vectors(p.y_channels), panels = p.y_channels / width;
  const double products = c.price.sparse_fma * pixels * weights * p.x_eighths / 8;
  if (!search.has_room_for(c.price.calls + products / m.threads)) return;
  const Ladder y_blocks = Ladder::cutting(p.y_channels, width, 2048, width);

  if (p.pass == Pass::forward) {
    const double pieces = ceil_div(p.x_channels, depth) * panels;
    const double fixed = products + c.price.sparse_rows * pixels * pieces +
                         c.write(p.y_channels / m.panel(), m.panel()) + c.move(c.x.bytes) + c.move(c.y.bytes);
    BoxLadder boxes(p.batch, axes, Ladder::doubling(32, 512));
    const auto estimate = [&](const Search::Point& at, Plan& plan) {
      const Cut* const cut = boxes.at(at[0], m.cache_floats / 2 / p.x_channels);
      if (!cut) return false;
      const int64_t count = cut->count, y_cuts = ceil_div(p.y_channels, y_blocks[at[1]]);
      Estimate e(c, plan = {.method = Method::sparse, .box = cut->box, .result_block = y_blocks[at[1]]});
      e.region(pieces, c.pack(weights));
      e.main_region(count * y_cuts, fixed + c.price.far_columns * weights * count * 8 +
                                        c.stage(c.x, pixels, count * cut->box.samples, y_cuts, p.x_channels) +
                                        c.move(4 * weights * m.lanes, count));
      return e.finish(), true;
    };
    const int box = boxes.below(std::min<double>(m.cache_floats / 2 / p.x_channels, pixels / (4 * m.threads)));
    search.explore({boxes.size(), y_blocks.size()}, {box, y_blocks.size()}, estimate);
    return;
  }

  const BoxSize box = box_size(p.batch, axes, depth);
  const int64_t count = box.count(p.batch, axes);
  const Ladder x_blocks = Ladder::cutting(p.x_channels, 64, 1024, m.lanes);
  const auto estimate = [&](const Search::Point& at, Plan& plan) {
    const int64_t channels = x_blocks[at[1]], block = y_blocks[at[2]], floats = channels * block;
    if (floats > m.cache_floats / 2) return false;
    const int64_t x_cuts = ceil_div(p.x_channels, channels), y_cuts = ceil_div(p.y_channels, block);
    const int64_t blocks = x_cuts * y_cuts, runs = count * box.samples;
    Estimate e(
        c, plan = {Method::sparse, Product::f32, 1, box, block, channels, parts_for(m, blocks, floats, count, at[0])});
    const double of_each_channel = c.price.transposed * m.vectors(box.points()) * y_cuts + c.price.sparse_rows * panels;
    e.weight_regions(blocks, floats,
                     products + count * p.x_channels * of_each_channel + c.stage(c.x, pixels, runs, blocks, channels) +
                         c.stage(c.y, pixels, runs, x_cuts * panels, width) + c.move(c.x.bytes, y_cuts) +
                         c.move(c.y.bytes, x_cuts));
    return e.finish(), true;
  };
  const int of_x = x_blocks.below(256);
  search.explore({kPartRungs, x_blocks.size(), y_blocks.size()},
                 {2, of_x, y_blocks.below(m.cache_floats / 2 / x_blocks[of_x])}, estimate);
}

}  // namespace mkldnn_ext::kernels
