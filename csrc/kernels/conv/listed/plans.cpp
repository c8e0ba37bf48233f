#include "kernels/conv/listed/plan.h"
#include "kernels/conv/planner/search.h"
#include "kernels/conv/sparse/plan.h"

namespace mkldnn_ext::kernels {
namespace {

void search_side(Search& s, bool lists_y) {
  const Problem& p = s.p;
  const Machine& m = s.m;
  const ImageSize &listed = lists_y ? s.y : s.x, &other = lists_y ? s.x : s.y;
  const int64_t channels = listed.channels / p.groups, others = other.channels / p.groups;
  // The price is that of the sparse method. On a Zen 5, lists add a tenth to it, and a window's runs a quarter.
  const double terms = (p.taps() > 1 ? 1.25 : 1.1) * listed.density * s.y.pixels * p.taps() * listed.channels;
  if (!s.has_room_for(s.prices.sparse_fma * terms * m.vectors(others))) return;

  const ListedShape shape(m, p.window, p.batch, lists_y ? p.y_size : p.x_size, others, lists_y);
  if (shape.tilings.empty()) return;
  const BoxSize& box = shape.tilings[0].box;
  const double vectors = m.vectors(shape.width), phases = shape.tilings.size(), visits = shape.boxes * phases;
  const double cells = listed.channels * shape.panels, other_rows = box.staged_rows(shape.tilings[0].input_axes());
  const Candidates channel_blocks = Candidates::cutting(channels, m.lanes, shape.kMostChannels, m.lanes);
  const Candidates panel_blocks = Candidates::cutting(shape.panels, 1, 32);
  const auto estimate = [&](const Search::Point& at, Estimate& e) -> std::optional<Plan> {
    Plan plan{Format::f32, box, channel_blocks[at[1]], panel_blocks[at[2]], lists_y ? kListsY : kListsX};
    const int64_t floats = plan.input_block * plan.result_block * p.taps() * shape.width;
    if (floats > s.cache / 2 && at[1] + at[2] > 0) return {};
    const int64_t cuts = ceil_div(channels, plan.input_block), other_cuts = ceil_div(shape.panels, plan.result_block);
    const int64_t blocks = p.groups * cuts * other_cuts, staged = std::min(plan.input_block, shape.kStagedChannels);
    plan.parts = parts_for(m, blocks, floats, shape.boxes, at[0]);
    const double scratch = ListedScratch(shape, plan.input_block).floats;
    Work work(s);
    work.sparse_fma = terms * vectors * shape.panels;
    // Starting and ending a list takes as long as four bit masks, and its sums come from the second cache.
    work.sparse_rows = 4 * cells * visits;
    work.spilled = cells * shape.boxes * (p.taps() * vectors - kSparseVectors);
    work.transposed = 2 * visits * m.vectors(box.points()) * listed.channels * other_cuts;  // and listed
    work.stage(listed, listed.pixels, visits * box.points() / box.size[2], blocks * ceil_div(plan.input_block, staged),
               staged);
    work.stage(other, visits * shape.staged_pixels, visits * other_rows, p.groups * cuts * shape.panels, shape.width);
    work.move(listed.bytes, other_cuts);
    work.move(other.bytes, cuts * phases);
    work.spill(scratch + floats, scratch * s.per_lane * visits * blocks);
    e.weight_regions(plan.parts, blocks, floats, work, plan.input_block);
    e.serial.tilings += 20 * phases;  // a fifth of what a phase of Winograd's takes
    return plan;
  };
  const int likely = channel_blocks.below(128);
  const int panels = panel_blocks.below(s.cache / 2 / (channel_blocks[likely] * p.taps() * shape.width));
  s.explore({kPartChoices, channel_blocks.size(), panel_blocks.size()}, {kLikelyParts, likely, panels}, estimate);
}

}  // namespace

ListedShape::ListedShape(Registers r, const Window& window, int64_t batch, const Extent& size, int64_t others,
                         bool lists_y)
    : tilings(kernels::tilings(Gather(window, size, !lists_y), {}, {1, size})) {
  // A panel is so wide that its sums for all taps fill about half of the registers.
  int64_t taps = 1;
  for (const Tiling& tiling : tilings) taps = std::max(tiling.taps(), taps);
  const uint64_t vectors = std::clamp<int64_t>(r.count * 5 / 8 / taps, 1, kSparseVectors);
  panels = ceil_div(others, std::bit_floor(vectors) * r.lanes);
  width = whole_vectors(ceil_div(others, panels), r.lanes);
  if (tilings.empty()) return;

  // The other operand's panel has to fit the first cache, unless that leaves the lists too short.
  constexpr int64_t kCacheFloats = 8192, kFewestPixels = 48, kStep = 16;
  const Axes axes = std::ranges::max_element(tilings, {}, &Tiling::taps)->input_axes();
  BoxSize box;
  for (int64_t most = kMostPixels; most >= kFewestPixels; most -= kStep) {
    box = box_size(batch, axes, most);
    if (box.staged_pixels(axes) * width <= kCacheFloats) break;
  }
  for (Tiling& tiling : tilings) {
    tiling.box = box;
    boxes = std::max(box.count(batch, tiling.input_axes()), boxes);
    staged_pixels = std::max(box.staged_pixels(tiling.input_axes()), staged_pixels);
  }
  pixels = box.points();
}

void search_listed(Search& s) {
  if (s.p.pass != Pass::weight_gradient) return;
  if (!has_sparse_panels(s.p, s.m)) search_side(s, /*lists_y=*/false);
  search_side(s, /*lists_y=*/true);
}

}  // namespace mkldnn_ext::kernels
