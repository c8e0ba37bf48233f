// The plans of joint.h.
#include "kernels/conv/direct/products.h"

namespace mkldnn_ext::kernels {

void search_joint(const Costs& c, Search& search) {
  const Problem& p = c.problem;
  const Machine& m = c.machine;
  if (p.input_gradient_cost == 0 || !p.is_one_row_of_pixels()) return;
  const Axes axes = window_axes({}, p.y_size);
  const int64_t inputs = p.x_channels, outputs = p.y_channels;
  const double pixels = c.y.pixels, cache = m.cache_floats, weights = outputs * m.vectors(inputs);
  const auto panels_of = [&](int64_t channels) { return 1.0 * ceil_div(channels, m.panel()); };
  const auto width_of = [&](int64_t channels) { return 1.0 * round_up(std::min(channels, m.panel()), m.lanes); };
  const Ladder blocks_of = Ladder::cutting(inputs, m.panel(), 2048, m.panel());
  BoxLadder boxes(p.batch, axes, Ladder::doubling(24, 1536));
  for_products(c, true, [&](Product product) {
    const double per_word = is_bf16(product) ? 2 : 1, words = whole(outputs / per_word);
    const auto estimate = [&](const Search::Point& at) -> std::optional<JointPlan> {
      const int64_t block = blocks_of[at[2]], blocks = ceil_div(inputs, block);
      const Cut* const cut = boxes.at(at[1], cache / 2 / (block + outputs));
      if (!cut) return {};
      JointPlan plan{{{product, cut->box}}, block};
      const JointScratch scratch(plan, m, outputs);
      const double floats = scratch.block_floats;
      if (floats > cache / 2) return {};
      const int64_t all_lanes = scratch.lanes_are_inputs ? inputs : outputs, all_rows = inputs + outputs - all_lanes;
      const int64_t count = cut->count;
      plan.parts = parts_for(m, blocks, floats, count, at[0]);
      const double length = whole(pixels / count / per_word), runs = count * cut->box.samples;
      // The next box is fetched while this one is in use.
      const double fetched =
          (block * (1 + std::max<int64_t>(p.x_terms, 1)) + outputs * std::max<int64_t>(p.y_terms, 1)) / (1.0 + p.bf16);
      const double own = floats + words * block + scratch.floats + cut->points * fetched;
      Estimate e(c, plan);
      const Products of_input{pixels * words,    pixels / count,          words, pixels, panels_of(inputs),
                              m.vectors(inputs), words * width_of(inputs)};
      const Products of_weights{count * length * all_rows, 1.0 * scratch.rows,   length,
                                1.0 * count * all_rows,    panels_of(all_lanes), m.vectors(all_lanes),
                                length * scratch.width,    /*by_columns=*/true};
      double work =
          of_input.cycles(c, product, false) + of_weights.cycles(c, product, false) +
          c.price.table_rows * pixels * blocks + c.stage(c.x, pixels, runs, blocks, block) +
          c.stage(c.y, pixels, runs, blocks, outputs) + 2 * c.move(c.x.bytes) + c.move(c.y.bytes, blocks) +
          c.price.paired * (per_word - 1) * count * length * blocks * (m.vectors(block) + m.vectors(outputs)) +
          c.spill(own, own / m.lanes * blocks * count);
      if (p.bf16 || inputs % m.lanes)
        work += pixels * (c.price.written * m.vectors(inputs) + c.price.written_rows * panels_of(inputs));
      e.region(panels_of(inputs) * ceil_div(outputs, 16), weights * (c.price.copied + c.price.paired * (per_word - 1)));
      e.hold(weights * m.lanes);
      e.weight_regions(plan.parts, blocks, floats, work, block);
      e.finish();
      plan.cost -= p.input_gradient_cost;
      return plan;
    };
    const int block = blocks_of.below(cache / 8 / outputs);
    search.explore({kPartRungs, boxes.size(), blocks_of.size()},
                   {2, boxes.below(cache / 8 / (blocks_of[block] + outputs)), block}, estimate);
  });
}

}  // namespace mkldnn_ext::kernels
