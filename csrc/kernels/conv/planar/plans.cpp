// The plans of gather.h and weight_gradient.h.
#include "kernels/conv/planar/lines.h"
#include "kernels/conv/planner/estimate.h"

namespace mkldnn_ext::kernels {

void offer_planar(const Problem& p, const Machine& m, const Offer& offer) {
  const bool weights = p.pass == Pass::weight_gradient;
  const int64_t reduced = p.reduced(), results = p.results();
  // The weight gradient keeps a vector of sums for each weight.
  if (results >= m.lanes * 3 / 2 || reduced * p.taps() * (weights ? results * m.lanes : 1) > m.cache_floats) return;
  const Gather gather(p.window, p.to_size(), p.backward());
  const double phases = volume(gather.result_step), taps = p.taps();
  for (const int64_t block : size_ladder(p.groups, 1, 32)) {
    const int64_t blocks = ceil_div(p.groups, block);
    if (block * std::max(reduced, results) < m.lanes / 2 && blocks > 1) continue;
    for (const BoxSize& box :
         box_ladder(p.batch, gather.axes, 32, 16384, m.cache_floats / 2 / block / std::max(reduced, results))) {
      const int64_t count = box.count(p.batch, gather.axes);
      const Staged staged(p.batch, gather.axes, box);
      for (const bool joins : {false, true}) {
        if (joins && box.size[1] == 1) continue;
        const Lines lines(gather.axes, box, joins);
        const double length = m.vectors(lines.length(lines.rows, box.size[2])),
                     floats = block * reduced * results * taps;
        const double all_lines = 1.0 * p.batch * gather.axes[0].points * ceil_div(gather.axes[1].points, lines.rows) *
                                 ceil_div(gather.axes[2].points, box.size[2]);
        // Few channels are shuffled apart, and more take whole blocks.
        const auto transposing = [&](int64_t channels) {
          return channels == 1 ? 0 : channels <= 6 ? channels * (1 + channels) / 6.0 : round_up(channels, m.lanes);
        };
        for (const int64_t parts : weights ? part_counts(m, blocks, floats, count) : std::vector<int64_t>{1}) {
          Estimate e(p, m,
                     {.method = Method::planar, .box = box, .result_block = block, .parts = parts, .joins = joins});
          const double loads = all_lines * length * p.groups * reduced * taps,
                       passes = ceil_div(results, weights ? m.registers / 8 : 6);
          const int64_t fold = p.backward() ? gather.phases[2].size() : 1;
          Work work{
              .planar_loads = loads * passes,
              .transposed = blocks * (1.0 * count * lines.floats / m.lanes * transposing(lines.fold * block * reduced) +
                                      all_lines * phases / fold * length * transposing(fold * block * results))};
          e.stage(work, e.from, staged.pixels, staged.rows, blocks, block * reduced);
          e.stage(work, e.to, e.to.pixels, e.to.pixels / box.size[2] / fold, blocks, block * results);
          e.move(work, e.x.bytes), e.move(work, e.y.bytes);
          const double own =
              2.0 * block *
              (lines.floats * lines.fold * reduced + results * (weights ? box.points() : length * m.lanes));
          e.spill(work, own + weights * floats * m.lanes, own / m.lanes * count * blocks);
          if (weights) {
            work.planar_dots = loads * results;
            work.segments += all_lines * p.groups * passes * std::ceil(reduced * taps / 6);
            work.reduced += blocks * floats * (count + 8 * parts);
            e.weight_regions(blocks, floats, work);
          } else {
            const double calls = std::ceil(length * m.lanes / m.panel());
            work.planar_fma = loads * results * std::max(1.0, 6 / (results * length / calls));
            work.planar_calls = all_lines * phases * p.groups * calls * passes;
            e.main_region(count * blocks, work);
          }
          e.serial({.listed_taps = reduced * taps + 30 * phases});
          offer(e.finish());
        }
      }
    }
  }
}

}  // namespace mkldnn_ext::kernels
