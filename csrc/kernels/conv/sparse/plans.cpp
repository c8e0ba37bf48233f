// The plans of pointwise.h, weight_gradient.h and masked.h.
#include "kernels/conv/planner/search.h"

namespace mkldnn_ext::kernels {
namespace {

struct SparseSearch {
  const Costs& c;
  Search& search;
  const Problem& p = c.problem;
  const Machine& m = c.machine;
  const int64_t width = kSparseVectors * m.lanes, depth = sparse_depth(m.lanes);
  const double pixels = c.y.pixels, weights = p.x_channels * m.vectors(p.y_channels), panels = p.y_channels / width;
  const double products = c.price.sparse_fma * pixels * weights * p.x_eighths / 8;
  const Axes axes = window_axes({}, p.y_size);

  Ladder blocks_of_y() const { return Ladder::cutting(p.y_channels, width, 2048, width); }

  // Each of `count` boxes reads all of the packed weights.
  double reading_weights(int64_t count) const {
    return c.price.far_columns * weights * count * 8 + c.move(4 * weights * m.lanes, count);
  }

  void input_gradient() const {
    const int64_t strips = ceil_div(p.x_channels, kMaskedStrip);
    const double kept = pixels * p.x_channels * p.x_eighths / 8;
    const double fixed =
        products + c.price.sparse_rows * pixels * strips * panels + c.price.sparse_fma * kept * (panels + 6) +
        2 * c.write(ceil_div(p.x_channels, m.panel()), m.panel()) + c.move(c.x.bytes) + c.move(c.y.bytes);
    const Ladder x_blocks = Ladder::cutting(strips, 1, 32);
    BoxLadder boxes(p.batch, axes, Ladder::doubling(16, 256));
    const auto estimate = [&](const Search::Point& at) -> std::optional<MaskedPlan> {
      const Cut* const cut = boxes.at(at[0], m.cache_floats / 2 / p.y_channels);
      if (!cut) return {};
      const int64_t count = cut->count, x_cuts = ceil_div(strips, x_blocks[at[1]]);
      MaskedPlan plan{{.box = cut->box}, x_blocks[at[1]] * kMaskedStrip};
      const double own = MaskedScratch(plan, m, p.y_channels).floats;
      Estimate e(c, plan);
      e.region(strips * panels, c.price.packed * weights + c.move(4 * weights * m.lanes));
      e.main_region(count * x_cuts, fixed + reading_weights(count) +
                                        c.stage(c.y, pixels, count * cut->box.samples, x_cuts, p.y_channels) +
                                        c.spill(own, own / m.lanes * count * strips));
      return e.finish(), plan;
    };
    search.explore({boxes.size(), x_blocks.size()}, {boxes.below(64), x_blocks.size()}, estimate);
  }

  void forward() const {
    const Ladder y_blocks = blocks_of_y();
    const double pieces = ceil_div(p.x_channels, depth) * panels;
    const double fixed = products + c.price.sparse_rows * pixels * pieces +
                         c.write(p.y_channels / m.panel(), m.panel()) + c.move(c.x.bytes) + c.move(c.y.bytes);
    BoxLadder boxes(p.batch, axes, Ladder::doubling(32, 512));
    const auto estimate = [&](const Search::Point& at) -> std::optional<SparsePlan> {
      const Cut* const cut = boxes.at(at[0], m.cache_floats / 2 / p.x_channels);
      if (!cut) return {};
      const int64_t count = cut->count, y_cuts = ceil_div(p.y_channels, y_blocks[at[1]]);
      SparsePlan plan{{.box = cut->box}, y_blocks[at[1]]};
      const double own = SparseScratch(plan, m.lanes, p.x_channels).floats;
      Estimate e(c, plan);
      e.region(pieces, c.pack(weights));
      e.main_region(count * y_cuts, fixed + reading_weights(count) +
                                        c.stage(c.x, pixels, count * cut->box.samples, y_cuts, p.x_channels) +
                                        c.spill(own, own / m.lanes * count * y_cuts));
      return e.finish(), plan;
    };
    const int box = boxes.below(std::min<double>(m.cache_floats / 2 / p.x_channels, pixels / (4 * m.threads)));
    search.explore({boxes.size(), y_blocks.size()}, {box, y_blocks.size()}, estimate);
  }

  void weight_gradient() const {
    const Ladder y_blocks = blocks_of_y();
    const BoxSize box = box_size(p.batch, axes, depth);
    const int64_t count = box.count(p.batch, axes);
    const Ladder x_blocks = Ladder::cutting(p.x_channels, 64, 1024, m.lanes);
    const auto estimate = [&](const Search::Point& at) -> std::optional<PointwiseGradientPlan> {
      const int64_t channels = x_blocks[at[1]], block = y_blocks[at[2]], floats = channels * block;
      if (floats > m.cache_floats / 2) return {};
      const int64_t x_cuts = ceil_div(p.x_channels, channels), y_cuts = ceil_div(p.y_channels, block);
      const int64_t blocks = x_cuts * y_cuts, runs = count * box.samples;
      PointwiseGradientPlan plan{{{.box = box}, parts_for(m, blocks, floats, count, at[0])}, channels, block};
      const double own = PointwiseGradientScratch(plan, m.lanes).floats;
      Estimate e(c, plan);
      const double of_each_channel =
          c.price.transposed * m.vectors(box.points()) * y_cuts + c.price.sparse_rows * panels;
      e.weight_regions(plan.parts, blocks, floats,
                       products + count * p.x_channels * of_each_channel +
                           c.stage(c.x, pixels, runs, blocks, channels) +
                           c.stage(c.y, pixels, runs, x_cuts * panels, width) + c.move(c.x.bytes, y_cuts) +
                           c.move(c.y.bytes, x_cuts) + c.spill(own + floats, own / m.lanes * count * blocks),
                       channels);
      return e.finish(), plan;
    };
    const int of_x = x_blocks.below(256);
    search.explore({kPartRungs, x_blocks.size(), y_blocks.size()},
                   {2, of_x, y_blocks.below(m.cache_floats / 2 / x_blocks[of_x])}, estimate);
  }
};

void search_weight_gradient(const Costs& c, Search& search, bool lists_y) {
  const Problem& p = c.problem;
  const Machine& m = c.machine;
  const Side &listed = lists_y ? c.y : c.x, &other = lists_y ? c.x : c.y;
  const int64_t channels = listed.channels / p.groups, others = other.channels / p.groups;
  const double density = (lists_y ? p.y_eighths : p.x_eighths) / 8.0;
  // The price is that of pointwise.h. On a Zen 5, lists add a tenth to it, and a window's runs a quarter.
  const double of_product = c.price.sparse_fma * (p.taps() > 1 ? 1.25 : 1.1);
  const double of_vector = of_product * density * c.y.pixels * p.taps() * listed.channels;
  if (!search.has_room_for(c.price.calls + of_vector * m.vectors(others) / m.threads)) return;

  const SparseGradientShape shape(m, p.window, p.batch, lists_y ? p.y_size : p.x_size, others, lists_y);
  if (shape.tilings.empty()) return;
  const double vectors = m.vectors(shape.width), visits = 1.0 * shape.boxes * shape.tilings.size();
  const double cells = listed.channels * shape.panels, cell_vectors = p.taps() * vectors;
  // Starting and ending a list takes four times as long as a masked row does, and its sums come from the second cache.
  const double products =
      of_vector * vectors * shape.panels +
      cells * (4 * visits * c.price.sparse_rows + shape.boxes * (cell_vectors - kSparseVectors) * c.price.spilled);
  const BoxSize& box = shape.tilings[0].box;
  const double listed_rows = visits * box.points() / box.size[2],
               other_rows = visits * box.staged_rows(shape.tilings[0].input_axes());
  const Ladder channel_blocks = Ladder::cutting(channels, m.lanes, shape.kMostChannels, m.lanes);
  const Ladder panel_blocks = Ladder::cutting(shape.panels, 1, 32);
  const auto estimate = [&](const Search::Point& at) -> std::optional<SparseGradientPlan> {
    const int64_t own_channels = channel_blocks[at[1]], own_panels = panel_blocks[at[2]];
    const int64_t floats = own_channels * own_panels * p.taps() * shape.width;
    if (floats > m.cache_floats / 2 && at[1] + at[2] > 0) return {};
    const int64_t cuts = ceil_div(channels, own_channels), other_cuts = ceil_div(shape.panels, own_panels);
    const int64_t blocks = p.groups * cuts * other_cuts, piece = std::min(own_channels, shape.kStagedChannels);
    SparseGradientPlan plan{
        {{.box = box}, parts_for(m, blocks, floats, shape.boxes, at[0])}, lists_y, own_channels, own_panels};
    const double own = SparseGradientScratch(shape, own_channels).floats;
    const double listing = 2 * c.price.transposed * visits * m.vectors(box.points()) * listed.channels * other_cuts +
                           c.stage(listed, listed.pixels, listed_rows, blocks * ceil_div(own_channels, piece), piece) +
                           c.move(listed.bytes, other_cuts);
    const double staging =
        c.stage(other, visits * shape.staged_pixels, other_rows, p.groups * cuts * shape.panels, shape.width) +
        c.move(other.bytes, cuts * shape.tilings.size());
    Estimate e(c, plan);
    e.weight_regions(plan.parts, blocks, floats,
                     products + listing + staging + c.spill(own + floats, own / m.lanes * visits * blocks),
                     own_channels);
    e.serial(c.price.tilings * shape.tilings.size() * 20);
    e.finish();
    return plan;
  };
  const int likely = channel_blocks.below(128);
  const double room = m.cache_floats / 2.0 / (channel_blocks[likely] * p.taps() * shape.width);
  search.explore({kPartRungs, channel_blocks.size(), panel_blocks.size()}, {2, likely, panel_blocks.below(room)},
                 estimate);
}

}  // namespace

SparseGradientShape::SparseGradientShape(Registers r, const Window& window, int64_t batch, const Extent& size,
                                         int64_t others, bool lists_y) {
  const Gather gather(window, size, !lists_y);
  tilings = kernels::tilings(gather, kSinglePixels, {1, size});
  // A panel is so wide that its sums for all taps fill about half of the registers.
  int64_t taps = 1;
  for (const Tiling& tiling : tilings) taps = std::max(tiling.taps(), taps);
  const uint64_t vectors = std::clamp<int64_t>(r.count * 5 / 8 / taps, 1, kSparseVectors);
  panels = ceil_div(others, std::bit_floor(vectors) * r.lanes);
  width = whole_vectors(ceil_div(others, panels), r.lanes);
  if (tilings.empty()) return;

  // The other operand's panel has to fit the first cache, unless that leaves the lists too short.
  constexpr int64_t kFirstCacheFloats = 8192, kFewestPixels = 48;
  const Axes axes = std::ranges::max_element(tilings, {}, &Tiling::taps)->input_axes();
  BoxSize box = box_size(batch, axes, kMostPixels);
  for (int64_t most = kMostPixels; most > kFewestPixels && box.staged_pixels(axes) * width > kFirstCacheFloats;)
    box = box_size(batch, axes, most -= 16);
  for (Tiling& tiling : tilings) {
    tiling.box = box;
    boxes = std::max(box.count(batch, tiling.input_axes()), boxes);
    staged_pixels = std::max(box.staged_pixels(tiling.input_axes()), staged_pixels);
  }
  pixels = box.points();
}

void search_sparse(const Costs& c, Search& search) {
  const Problem& p = c.problem;
  const bool is_pointwise = p.is_one_row_of_pixels() && p.y_channels % (kSparseVectors * c.machine.lanes) == 0;
  if (p.pass == Pass::weight_gradient) {
    if (!is_pointwise) search_weight_gradient(c, search, false);
    search_weight_gradient(c, search, true);
  }
  if (!is_pointwise) return;
  const SparseSearch sparse{c, search};
  if (!search.has_room_for(c.price.calls + sparse.products / c.machine.threads)) return;
  p.backward() ? sparse.input_gradient() : p.pass == Pass::forward ? sparse.forward() : sparse.weight_gradient();
}

}  // namespace mkldnn_ext::kernels
