// The plans of gather.h and weight_gradient.h.
#include "kernels/conv/planar/lines.h"
#include "kernels/conv/planner/search.h"

namespace mkldnn_ext::kernels {

void search_planar(const Costs& c, Search& search) {
  const Problem& p = c.problem;
  const Machine& m = c.machine;
  const bool weights = p.pass == Pass::weight_gradient;
  const int64_t reduced = p.reduced(), results = p.results(), widest = std::max(reduced, results);
  // The weight gradient keeps a vector of sums for each weight.
  if (results >= m.lanes * 3 / 2 || reduced * p.taps() * (weights ? results * m.lanes : 1) > m.cache_floats) return;
  const Gather gather(p.window, p.to_size(), p.backward());
  const double phases = volume(gather.result_step), taps = p.taps(), moving = c.move(c.x.bytes) + c.move(c.y.bytes);
  const double passes = ceil_div(results, weights ? m.registers / 8 : 6);
  const int64_t fold = p.backward() ? gather.phases[2].size() : 1;
  // Few channels are shuffled apart, and more take whole blocks.
  const auto transposing = [&](int64_t channels) {
    return channels == 1 ? 0 : channels <= 6 ? channels * (1 + channels) / 6.0 : m.vectors(channels) * m.lanes;
  };
  // A block has half a vector of channels at least.
  const Ladder blocks_of = Ladder::cutting(p.groups, std::bit_ceil<uint64_t>(ceil_div(m.lanes / 2, widest)), 32);
  BoxLadder boxes(p.batch, gather.axes, Ladder::doubling(32, 16384));

  const auto estimate = [&](const Search::Point& at, Plan& plan) {
    const int64_t block = blocks_of[at[2]], blocks = ceil_div(p.groups, block);
    const Cut* const cut = boxes.at(at[0], m.cache_floats / 2 / (block * widest));
    if (!cut) return false;
    const BoxSize& box = cut->box;
    const bool joins = at[1] && box.size[1] > 1;
    const Lines lines(gather.axes, box, joins);
    const double length = m.vectors(lines.length(lines.rows, box.size[2])), floats = block * reduced * results * taps;
    const double all_lines = 1.0 * p.batch * gather.axes[0].points * ceil_div(gather.axes[1].points, lines.rows) *
                             ceil_div(gather.axes[2].points, box.size[2]);
    const int64_t count = cut->count, parts = weights ? parts_for(m, blocks, floats, count, at[3]) : 1;
    Estimate e(c, plan = {.method = Method::planar, .box = box, .result_block = block, .parts = parts, .joins = joins});
    const double loads = all_lines * length * p.groups * reduced * taps;
    const double transposed = 1.0 * count * lines.floats / m.lanes * transposing(lines.fold * block * reduced) +
                              all_lines * phases / fold * length * transposing(fold * block * results);
    const double own =
        2.0 * block * (lines.floats * lines.fold * reduced + results * (weights ? cut->points : length * m.lanes));
    const double work = moving + c.price.planar_loads * loads * passes + c.price.transposed * blocks * transposed +
                        c.stage(c.from, cut->pixels, cut->rows, blocks, block * reduced) +
                        c.stage(c.to, c.to.pixels, c.to.pixels / (box.size[2] * fold), blocks, block * results) +
                        c.spill(own + weights * floats * m.lanes, own / m.lanes * count * blocks);
    if (weights) {
      e.weight_regions(blocks, floats,
                       work + c.price.planar_dots * loads * results +
                           c.price.segments * all_lines * p.groups * passes * whole(reduced * taps / 6) +
                           c.price.reduced * blocks * floats * (count + 8 * parts));
    } else {
      const double calls = whole(length * m.lanes / m.panel());
      e.main_region(count * blocks, work + c.price.planar_fma * loads * std::max<double>(results, 6 * calls / length) +
                                        c.price.planar_calls * all_lines * phases * p.groups * calls * passes);
    }
    e.serial(c.price.listed_taps * (reduced * taps + 30 * phases));
    return e.finish(), true;
  };
  const int block = blocks_of.below(2 * m.lanes / widest);
  const double points = c.to.pixels / phases * ceil_div(p.groups, blocks_of[block]) / (4 * m.threads);
  const int box = boxes.below(std::min<double>(m.cache_floats / 8 / (blocks_of[block] * widest), points));
  search.explore({boxes.size(), gather.axes[1].points > 1 ? 2 : 1, blocks_of.size(), weights ? kPartRungs : 1},
                 {box, 1, block, 2}, estimate);
}

}  // namespace mkldnn_ext::kernels
