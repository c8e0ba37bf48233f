// The plans of pointwise.h and masked.h.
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
    const auto estimate = [&](const Search::Point& at) -> std::optional<SparseGradientPlan> {
      const int64_t channels = x_blocks[at[1]], block = y_blocks[at[2]], floats = channels * block;
      if (floats > m.cache_floats / 2) return {};
      const int64_t x_cuts = ceil_div(p.x_channels, channels), y_cuts = ceil_div(p.y_channels, block);
      const int64_t blocks = x_cuts * y_cuts, runs = count * box.samples;
      SparseGradientPlan plan{{{.box = box}, parts_for(m, blocks, floats, count, at[0])}, channels, block};
      const double own = SparseGradientScratch(plan, m.lanes).floats;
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

}  // namespace

void search_sparse(const Costs& c, Search& search) {
  const Problem& p = c.problem;
  if (!p.is_one_row_of_pixels() || p.y_channels % (kSparseVectors * c.machine.lanes)) return;
  const SparseSearch sparse{c, search};
  if (!search.has_room_for(c.price.calls + sparse.products / c.machine.threads)) return;
  p.backward() ? sparse.input_gradient() : p.pass == Pass::forward ? sparse.forward() : sparse.weight_gradient();
}

}  // namespace mkldnn_ext::kernels
