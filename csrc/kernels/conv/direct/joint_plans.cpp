// The plans of joint.h.
#include "kernels/conv/direct/panels.h"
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
    const double per_word = product == Product::bf16 ? 2 : 1, words = whole(outputs / per_word);
    const auto estimate = [&](const Search::Point& at, Plan& plan) {
      const int64_t block = blocks_of[at[2]], blocks = ceil_div(inputs, block);
      const bool of_x = joint_lanes_are_inputs(block, outputs, m.lanes, m.panel());
      const int64_t lanes = of_x ? block : outputs, rows = of_x ? outputs : block, all_lanes = of_x ? inputs : outputs;
      const double floats = panels_of(lanes) * width_of(lanes) * rows, all_rows = of_x ? outputs : inputs;
      const Cut* const cut = boxes.at(at[1], cache / 2 / (block + outputs));
      if (!cut || floats > cache / 2) return false;
      const int64_t count = cut->count;
      const double length = whole(pixels / count / per_word), runs = count * cut->box.samples;
      // The next box is fetched while this one is in use.
      const double fetched =
          (block * (1 + std::max<int64_t>(p.x_terms, 1)) + outputs * std::max<int64_t>(p.y_terms, 1)) / (1.0 + p.bf16);
      const double own = floats + words * block + cut->points * (block + outputs + fetched);
      Estimate e(c, plan = {Method::joint, product, 1, cut->box, 1, block, parts_for(m, blocks, floats, count, at[0])});
      const Products of_input{pixels * words,    pixels / count,          words, pixels, panels_of(inputs),
                              m.vectors(inputs), words * width_of(inputs)};
      const Products of_weights{count * length * all_rows, 1.0 * rows,           length,
                                count * all_rows,          panels_of(all_lanes), m.vectors(all_lanes),
                                length * width_of(lanes)};
      double work =
          of_input.cycles(c.price, product, false) + of_weights.cycles(c.price, product, false) +
          c.price.table_rows * pixels * blocks + c.stage(c.x, pixels, runs, blocks, block) +
          c.stage(c.y, pixels, runs, blocks, outputs) + 2 * c.move(c.x.bytes) + c.move(c.y.bytes, blocks) +
          c.price.paired * (per_word - 1) * count * length * blocks * (m.vectors(block) + m.vectors(outputs)) +
          c.spill(own, own / m.lanes * blocks * count);
      if (p.bf16 || inputs % m.lanes)
        work += pixels * (c.price.written * m.vectors(inputs) + c.price.written_rows * panels_of(inputs));
      e.region(panels_of(inputs) * ceil_div(outputs, 16), weights * (c.price.copied + c.price.paired * (per_word - 1)));
      e.hold(weights * m.lanes);
      e.weight_regions(blocks, floats, work);
      e.finish();
      plan.cost -= p.input_gradient_cost;
      return true;
    };
    const int block = blocks_of.below(cache / 8 / outputs);
    search.explore({kPartRungs, boxes.size(), blocks_of.size()},
                   {2, boxes.below(cache / 8 / (blocks_of[block] + outputs)), block}, estimate);
  });
}

}  // namespace mkldnn_ext::kernels
