#include "kernels/conv/joint/plan.h"
#include "kernels/conv/planner/gemm_work.h"

namespace mkldnn_ext::kernels {

void search_joint(Search& s) {
  const Problem& p = s.p;
  const Machine& m = s.m;
  if (p.input_gradient_cost == 0 || !p.is_one_row_of_pixels()) return;
  const double pixels = s.y.pixels, x_panels = ceil_div(p.x_channels, m.panel());
  const double weights = p.y_channels * m.vectors(p.x_channels);
  const Candidates x_blocks = Candidates::cutting(p.x_channels, m.panel(), 2048, m.panel());
  BoxCandidates boxes(p.batch, window_axes({}, p.y_size), Candidates::doubling(24, 1536));
  for (const Format format : kUnscaledFormats) {
    const double words = words_for(format, p.y_channels);
    const auto estimate = [&](const Search::Point& at, Estimate& e) -> std::optional<Plan> {
      const int64_t block = x_blocks[at[2]], blocks = ceil_div(p.x_channels, block);
      const Cut* const cut = boxes.at(at[1], s.cache / 2 / (block + p.y_channels));
      if (!cut) return {};
      Plan plan{.format = format, .box = cut->box, .input_block = block, .gives_both_gradients = true};
      const JointScratch scratch(plan, m, p.y_channels);
      const double floats = scratch.panels * scratch.rows * scratch.width, count = cut->count;
      if (floats > s.cache / 2) return {};
      plan.parts = parts_for(m, blocks, floats, count, at[0]);
      const int64_t lanes = scratch.x_has_lanes ? p.x_channels : p.y_channels,
                    rows = p.x_channels + p.y_channels - lanes;
      const double length = whole(pixels / count / terms_per_word(format));
      Work work(s), packing(s);
      GemmWork{.words = pixels * words,
               .rows = pixels,
               .rows_per_call = pixels / count,
               .panels = x_panels,
               .vectors = m.vectors(p.x_channels),
               .length = words,
               .panel_floats = words * round_up(std::min(p.x_channels, m.panel()), m.lanes)}
          .count_listed(format, m, work);
      GemmWork{.words = count * length * rows,
               .rows = count * rows,
               .rows_per_call = 1.0 * scratch.rows,
               .panels = 1.0 * ceil_div(lanes, m.panel()),
               .vectors = m.vectors(lanes),
               .length = length,
               .panel_floats = length * scratch.width,
               .by_columns = true}
          .count_listed(format, m, work);
      work.table_rows += pixels * blocks;
      work.stage(s.x, pixels, count * cut->box.samples, blocks, block);
      work.stage(s.y, pixels, count * cut->box.samples, blocks, p.y_channels);
      for (int pass = 0; pass < 2; pass++) work.move(s.x.bytes);  // it is read, and its gradient is written
      work.move(s.y.bytes, blocks);
      work.paired += is_bf16(format) * count * length * blocks * (m.vectors(block) + m.vectors(p.y_channels));
      // The next box is fetched while this one is in use.
      const double fetched =
          block * (1 + std::max<int64_t>(p.x.terms, 1)) + p.y_channels * std::max<int64_t>(p.y.terms, 1);
      work.use_scratch(floats + words * block + scratch.floats + cut->points * fetched / (1 + p.bf16), blocks * count);
      if (p.bf16 || p.x_channels % m.lanes) work.write(x_panels, ceil_div(p.x_channels, x_panels));
      packing.copied = weights;
      packing.paired = is_bf16(format) * weights;
      e.region(x_panels * ceil_div(p.y_channels, 8), packing);
      e.held_floats += weights * m.lanes;
      e.weight_regions(plan.parts, blocks, floats, work, block);
      e.credit = p.input_gradient_cost;
      return plan;
    };
    const int block = x_blocks.below(s.cache / 8 / p.y_channels);
    const int box = boxes.below(s.cache / 8 / (x_blocks[block] + p.y_channels));
    if (s.allows(format))
      s.explore({kPartChoices, boxes.size(), x_blocks.size()}, {kLikelyParts, box, block}, estimate);
  }
}

}  // namespace mkldnn_ext::kernels
