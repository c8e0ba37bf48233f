// The plans of joint.h.
#include "kernels/conv/direct/panels.h"
#include "kernels/conv/direct/products.h"

namespace mkldnn_ext::kernels {

void offer_joint(const Problem& p, const Machine& m, const Offer& offer) {
  if (p.input_gradient_cost == 0 || !p.is_one_row_of_pixels()) return;
  const Axes axes = window_axes({}, p.y_size);
  const int64_t inputs = p.x_channels, outputs = p.y_channels;
  const double pixels = p.batch * p.y_size[2], cache = m.cache_floats, weights = outputs * m.vectors(inputs);
  const auto panels_of = [&](int64_t channels) { return 1.0 * ceil_div(channels, m.panel()); };
  const auto width_of = [&](int64_t channels) { return 1.0 * round_up(std::min(channels, m.panel()), m.lanes); };
  for (const Product product : products_for(p, m, true)) {
    const double per_word = product == Product::bf16 ? 2 : 1, words = std::ceil(outputs / per_word);
    for (const int64_t block : size_ladder(inputs, m.panel(), 2048, m.panel())) {
      const int64_t blocks = ceil_div(inputs, block);
      const bool of_x = joint_lanes_are_inputs(block, outputs, m.lanes, m.panel());
      const int64_t lanes = of_x ? block : outputs, rows = of_x ? outputs : block;
      const double floats = panels_of(lanes) * width_of(lanes) * rows;
      if (floats > cache / 2) break;
      for (const BoxSize& box : box_ladder(p.batch, axes, 24, 1536, cache / 2 / (block + outputs))) {
        const int64_t count = box.count(p.batch, axes);
        const double length = std::ceil(pixels / count / per_word), all_rows = of_x ? outputs : inputs;
        const int64_t all_lanes = of_x ? inputs : outputs;
        // The next box is fetched while this one is in use.
        const double fetched =
            (block * (1 + std::max<int64_t>(p.x_terms, 1)) + outputs * std::max<int64_t>(p.y_terms, 1)) /
            (1.0 + p.bf16);
        const double own = floats + words * block + box.points() * (block + outputs + fetched);
        for (const int64_t parts : part_counts(m, blocks, floats, count)) {
          Estimate e(p, m, {Method::joint, product, 1, box, 1, block, parts});
          Work work{.table_rows = pixels * blocks}, packing{.copied = weights, .paired = (per_word - 1) * weights};
          Products{pixels * words,    pixels / count,          words, pixels, panels_of(inputs),
                   m.vectors(inputs), words * width_of(inputs)}
              .count(work, product, false);
          Products{count * length * all_rows, 1.0 * rows,           length,
                   count * all_rows,          panels_of(all_lanes), m.vectors(all_lanes),
                   length * width_of(lanes)}
              .count(work, product, false);
          e.stage(work, e.x, pixels, count * box.samples, blocks, block);
          e.stage(work, e.y, pixels, count * box.samples, blocks, outputs);
          work.paired += (per_word - 1) * count * length * blocks * (m.vectors(block) + m.vectors(outputs));
          if (p.bf16 || inputs % m.lanes)
            work.written += pixels * m.vectors(inputs), work.written_rows += pixels * panels_of(inputs);
          e.move(work, e.x.bytes), e.move(work, e.x.bytes), e.move(work, e.y.bytes, blocks);
          e.spill(work, own, own / m.lanes * blocks * count);
          e.region(panels_of(inputs) * ceil_div(outputs, 16), packing), e.hold(weights * m.lanes);
          e.weight_regions(blocks, floats, work);
          Candidate candidate = e.finish();
          candidate.plan.cost -= p.input_gradient_cost;
          offer(candidate);
        }
      }
    }
  }
}

}  // namespace mkldnn_ext::kernels
