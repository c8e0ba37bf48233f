#include "kernels/conv/masked/plan.h"
#include "kernels/conv/planner/search.h"

namespace mkldnn_ext::kernels {

void search_masked(Search& s) {
  const Problem& p = s.p;
  const Machine& m = s.m;
  const double pixels = s.y.pixels, kept = pixels * p.x_channels * p.x.density, vectors = m.vectors(p.y_channels);
  if (!p.backward() || !has_sparse_panels(p, m) || !s.has_room_for(s.prices.sparse_fma * kept * vectors)) return;
  const int64_t strips = ceil_div(p.x_channels, kMaskedStrip), panels = vectors / kSparseVectors;
  const double weights = p.x_channels * vectors;
  const Candidates blocks_of = Candidates::cutting(strips, 1, 32);
  BoxCandidates boxes(p.batch, window_axes({}, p.y_size), Candidates::doubling(16, 256));
  const auto estimate = [&](const Search::Point& at, Estimate& e) -> std::optional<Plan> {
    const Cut* const cut = boxes.at(at[0], s.cache / 2 / p.y_channels);
    if (!cut) return {};
    const Plan plan{Format::f32, cut->box, p.y_channels, blocks_of[at[1]] * kMaskedStrip};
    const int64_t blocks = ceil_div(p.x_channels, plan.result_block);
    Work work(s), packing(s);
    // A result's sum is stored once for each panel, and adding up its lanes takes as long as six multiplications.
    work.sparse_fma = kept * (vectors + panels + 6);
    work.sparse_rows = pixels * strips * panels;
    work.far_columns = kSparseVectors * weights * cut->count;  // the first row of each box waits for them
    work.move(4 * weights * m.lanes, cut->count);
    work.move_both_images();
    work.stage(s.y, pixels, cut->count * cut->box.samples, blocks, p.y_channels);
    work.write(2 * ceil_div(p.x_channels, m.panel()), m.panel());  // finding the masks takes as long as the epilogue
    work.use_scratch(MaskedScratch(plan, m, p.y_channels).floats, cut->count * strips);
    packing.packed = weights;
    packing.move(4 * weights * m.lanes);
    e.region(strips * panels, packing);
    e.main_region(cut->count * blocks, work);
    return plan;
  };
  s.explore({boxes.size(), blocks_of.size()}, {boxes.below(64), blocks_of.size()}, estimate);
}

}  // namespace mkldnn_ext::kernels
