#include "kernels/conv/planner/search.h"
#include "kernels/conv/sparse/plan.h"

namespace mkldnn_ext::kernels {

void search_sparse(Search& s) {
  const Problem& p = s.p;
  const Machine& m = s.m;
  const double pixels = s.y.pixels, weights = p.x_channels * m.vectors(p.y_channels);
  const double products = pixels * weights * p.x.density;
  if (p.backward() || !has_sparse_panels(p, m) || !s.has_room_for(s.prices.sparse_fma * products)) return;
  const int64_t width = kSparseVectors * m.lanes, depth = sparse_depth(m.lanes), panels = p.y_channels / width;
  const Axes axes = window_axes({}, p.y_size);
  const Candidates y_blocks = Candidates::cutting(p.y_channels, width, 2048, width);

  if (p.pass == Pass::forward) {
    const int64_t pieces = ceil_div(p.x_channels, depth) * panels;
    const double most_staged = s.cache / 2 / p.x_channels;
    BoxCandidates boxes(p.batch, axes, Candidates::doubling(32, 512));
    const auto estimate = [&](const Search::Point& at, Estimate& e) -> std::optional<Plan> {
      const Cut* const cut = boxes.at(at[0], most_staged);
      if (!cut) return {};
      const Plan plan{Format::f32, cut->box, p.x_channels, y_blocks[at[1]]};
      const int64_t blocks = ceil_div(p.y_channels, plan.result_block);
      Work work(s);
      work.sparse_fma = products;
      work.sparse_rows = pixels * pieces;
      work.far_columns = kSparseVectors * weights * cut->count;  // the first row of each box waits for them
      work.move(4 * weights * m.lanes, cut->count);
      work.move_both_images();
      work.stage(s.x, pixels, cut->count * cut->box.samples, blocks, p.x_channels);
      work.write(p.y_channels / m.panel(), m.panel());
      work.use_scratch(SparseScratch(plan, m.lanes, p.pass).floats, cut->count * blocks);
      e.share_weights(pieces, weights);
      e.main_region(cut->count * blocks, work);
      return plan;
    };
    const int box = boxes.below(std::min(most_staged, pixels / (4 * m.threads)));
    return s.explore({boxes.size(), y_blocks.size()}, {box, y_blocks.size()}, estimate);
  }

  const BoxSize box = box_size(p.batch, axes, depth);
  const int64_t count = box.count(p.batch, axes);
  const Candidates x_blocks = Candidates::cutting(p.x_channels, 64, 1024, m.lanes);
  const auto estimate = [&](const Search::Point& at, Estimate& e) -> std::optional<Plan> {
    Plan plan{Format::f32, box, x_blocks[at[1]], y_blocks[at[2]]};
    const int64_t floats = plan.input_block * plan.result_block;
    if (floats > s.cache / 2) return {};
    const int64_t x_cuts = ceil_div(p.x_channels, plan.input_block), y_cuts = ceil_div(p.y_channels, plan.result_block);
    plan.parts = parts_for(m, x_cuts * y_cuts, floats, count, at[0]);
    const double scratch = SparseScratch(plan, m.lanes, p.pass).floats;
    Work work(s);
    work.sparse_fma = products;
    work.sparse_rows = 1.0 * count * p.x_channels * panels;
    work.transposed = count * p.x_channels * m.vectors(box.points()) * y_cuts;
    work.stage(s.x, pixels, count * box.samples, x_cuts * y_cuts, plan.input_block);
    work.stage(s.y, pixels, count * box.samples, x_cuts * panels, width);
    work.move(s.x.bytes, y_cuts);
    work.move(s.y.bytes, x_cuts);
    work.spill(scratch + floats, scratch * s.per_lane * count * x_cuts * y_cuts);
    e.weight_regions(plan.parts, x_cuts * y_cuts, floats, work, plan.input_block);
    return plan;
  };
  const int of_x = x_blocks.below(256), of_y = y_blocks.below(s.cache / 2 / x_blocks[of_x]);
  s.explore({kPartChoices, x_blocks.size(), y_blocks.size()}, {kLikelyParts, of_x, of_y}, estimate);
}

}  // namespace mkldnn_ext::kernels
