// The plans of gather.h, weight_gradient.h and scatter.h.
#include "kernels/conv/direct/products.h"

namespace mkldnn_ext::kernels {
namespace {

// Clipping takes time, and lists each tap once for each place at which another ends.
bool clips_cheaply(const Problem& p) {
  double listed = 1;
  for (int d = 0; d < 3; d++) {
    const int64_t edge = p.backward() ? p.window.kernel[d] : std::min(p.window.padding[d], p.window.kernel[d]);
    listed *= std::min(2 * edge + 1, p.to_size()[d]) * p.window.kernel[d];
  }
  return listed < 5e4;
}

struct Walks {
  double count = 1, taps = 1, listed = 1;  // `taps` is over all results of a sample

  Walks(const Gather& gather, int axes = 3) {
    for (int d = 0; d < axes; d++) {
      double own = 0;
      for (const Phase& phase : gather.phases[d]) own += phase.taps.size();
      count *= gather.phases[d].size(), taps *= gather.taps_along(d), listed *= own;
    }
  }
};

// How often a tap meets a pixel of y, and how many taps ever do. With `clipped`, the padding does not count.
struct Meetings {
  double count, taps = 1;

  Meetings(const Problem& p, bool clipped) : count(p.batch) {
    const Window& w = p.window;
    for (int d = 0; d < 3; d++) {
      double along = 0, live = 0;
      for (int64_t t = 0; t < w.kernel[d]; t++) {
        const int64_t first = t * w.dilation[d] - w.padding[d];
        const int64_t own = clipped ? inside(first, w.stride[d], p.y_size[d], p.x_size[d]).count : p.y_size[d];
        along += own, live += own > 0;
      }
      count *= std::max(along, 1.0), taps *= std::max(live, 1.0);
    }
  }
};

void search_gather(const Costs& c, const Panels& panels, const Gather& gather, bool clipped, Search& search) {
  const Problem& p = c.problem;
  const Machine& m = c.machine;
  const Walks walks(gather);
  const int64_t width = panels.width, phases = volume(gather.result_step);
  const int64_t panel_count = panels.count(), taps = p.taps();
  const double vectors = panels.groups * m.vectors(panels.results), cache = m.cache_floats;
  const double weights = vectors * panels.reduced * taps;
  const bool in_one = panels.lanewise || taps * panels.reduced * width <= cache / 4;
  const double most_staged = clipped ? HUGE_VAL : cache / panels.most_read(1);
  const bool writes = p.bf16 || panels.results % m.lanes || panels.lanewise;
  const double moving = c.move(c.from.bytes) + c.move(c.to.bytes) + (writes ? c.write(panel_count, width) : 0);
  const Ladder blocks_of = Ladder::cutting(panel_count, 1, 64);
  BoxLadder boxes(p.batch, gather.axes, Ladder::doubling(3, 6144));

  for_products(c, !panels.lanewise && (p.groups == 1 || panels.reduced % 2 == 0), [&](Product product) {
    const int64_t per_word = is_bf16(product) ? 2 : 1, words = ceil_div(panels.reduced, per_word);
    const double packed = weights * m.lanes / per_word;
    const int64_t line = product == Product::amx ? 32 : 16;  // the channels in a row of a tile, or in a cache line
    const int64_t unit = panels.reduced > line && taps * width * line <= cache / 4 ? line : 2;
    const int64_t chunk = in_one ? panels.reduced : even_size(panels.reduced, cache / 6 / (taps * width), unit);
    const int64_t chunks = ceil_div(panels.reduced, chunk);
    for (const bool shares : {true, false}) {
      const auto estimate = [&](const Search::Point& at) -> std::optional<DirectPlan> {
        const Cut* const cut = boxes.at(at[0], most_staged);
        if (!cut || (shares ? packed > kMostSharedFloats && cut->count < 4 : cut->count > 8)) return {};
        const int64_t block = blocks_of[at[1]], blocks = ceil_div(panel_count, block), read = panels.most_read(block);
        const int64_t count = cut->count;
        DirectPlan plan{{product, cut->box}, clipped, block, chunk, shares};
        const DirectScratch scratch(plan, panels, cut->staged, phases, taps);
        const double input = (clipped ? std::min(cut->staged, cut->points * taps) : cut->staged) * plan.words(read);
        // A few channels of pixels that are a power of two apart share few of the cache's sets.
        const double crowding = std::max(1.0, 1.0 * (c.from.channels & -c.from.channels) / read);
        const double own = scratch.floats + clipped * input * crowding + shares * taps * plan.words(chunk) * width;
        if (own > 2 * cache && at[0] > 0) return {};
        double walks_in_box = 1;
        for (int d = 0; d < 3 && walks.count > 1; d++) {
          const double cuts = ceil_div(gather.axes[d].points, cut->box.size[d]), step = gather.result_step[d];
          walks_in_box *= std::min(cut->box.size[d] * step, step + (gather.phases[d].size() - step) / cuts);
        }
        Estimate e(c, plan);
        const bool joined =
            !panels.lanewise && read < m.lanes && p.groups == 1 && !p.backward() && p.window.dilation[2] == 1;
        const Products products{p.batch * walks.taps * words,
                                std::max(c.to.pixels / (count * walks_in_box), 1.0),
                                1.0 * words / chunks * (joined ? p.window.kernel[2] : 1),
                                c.to.pixels * chunks,
                                1.0 * panel_count,
                                vectors,
                                walks.listed * words * width / (walks.count * chunks)};
        double work = moving + products.cycles(c, product, panels.lanewise) +
                      c.price.table_rows * (c.to.pixels + 4 * walks.count * count) * blocks +
                      c.spill(own, input / m.lanes * count * panel_count) +
                      c.read_again(input, count * (panel_count - 1));
        if (!clipped) work += c.stage(c.from, cut->pixels, cut->rows, blocks, read);
        if (clipped && (c.from.terms || p.bf16 != (per_word == 2))) e.make_plain(c.from);
        const double times = shares ? 1 : count;
        const double packing = c.pack(weights, times) + c.price.paired * (per_word - 1) * weights * times;
        if (shares) e.region(panel_count * chunks, packing), e.hold(packed);
        e.main_region(count * blocks, work + (shares ? c.move(4 * packed, count) : packing));
        e.serial(c.price.listed_taps * (walks.listed + 30 * walks.count) * std::min<int64_t>(chunks, 2));
        return e.finish(), plan;
      };
      // Each task packs its own weights only if there are few boxes, and then the tasks are blocks of panels.
      const double points = c.to.pixels / phases;
      if (shares) {
        const int box = boxes.below(std::min(points / (4 * m.threads), cache / 4 / panels.reduced));
        search.explore({boxes.size(), blocks_of.size()}, {box, blocks_of.size()}, estimate);
      } else if (points <= 8 * 6144) {
        search.explore({boxes.size(), blocks_of.size()}, {boxes.size(), blocks_of.below(panel_count / (2 * m.threads))},
                       estimate);
      }
    }
  });
}

void search_weight_gradient(const Costs& c, const Panels& panels, bool clipped, Search& search) {
  const Problem& p = c.problem;
  const Machine& m = c.machine;
  const Window& w = p.window;
  const Axes axes = window_axes(w, p.y_size);
  const Meetings meetings(p, clipped);
  const int64_t width = panels.width, taps = p.taps(), panel_count = panels.count();
  const double vectors = panels.groups * m.vectors(panels.results), cache = m.cache_floats;
  const double most_staged = clipped ? HUGE_VAL : cache / std::min(panels.reduced, m.lanes);
  const int64_t least = panels.lanewise ? panels.reduced : taps * width * 16 > cache / 4 ? 1 : 16;
  const Ladder x_blocks = Ladder::cutting(panels.reduced, least, 1024, least),
               y_blocks = Ladder::cutting(panel_count, 1, 32);
  BoxLadder boxes(p.batch, axes, Ladder::doubling(24, 3072));

  for_products(c, !panels.lanewise && !clipped, [&](Product product) {
    const int64_t per_word = is_bf16(product) ? 2 : 1;
    const bool stages_y = p.bf16 || per_word > 1 || p.y_terms || panels.results % m.lanes || p.y_channels % 128 == 0;
    const auto estimate = [&](const Search::Point& at) -> std::optional<DirectGradientPlan> {
      const int64_t channels = x_blocks[at[2]], block = y_blocks[at[3]];
      const double floats = 1.0 * block * taps * channels * width;
      const Cut* const cut = boxes.at(at[1], most_staged);
      if (!cut || (floats > cache / 2 && (at[2] > 0 || at[3] > 0))) return {};
      const int64_t x_cuts = ceil_div(panels.reduced, channels), blocks = x_cuts * ceil_div(panel_count, block);
      const int64_t count = ceil_div(cut->count, per_word);
      DirectGradientPlan plan{
          {{product, cut->box}, parts_for(m, blocks, floats, count, at[0])}, clipped, block, channels};
      const DirectGradientScratch scratch(plan, panels, cut->staged, stages_y);
      const int64_t read = scratch.x_channels, written = block * std::min(panels.results, panels.size);
      const double own = floats + scratch.floats + clipped * std::min(cut->staged, cut->points * taps) * read +
                         !stages_y * cut->points * written;
      // Pixels a power of two apart share few of the cache's sets.
      const int64_t step = p.x_channels * w.stride[2];
      if ((own > 1.5 * cache || (clipped && cut->points * (step & -step) > cache / 2)) && at[1] > 0) return {};
      const double padding = per_word == 1 ? 1 : count * cut->points / c.y.pixels;
      const double columns = 1.0 * p.y_size[2] / ceil_div(p.y_size[2], cut->box.size[2]), y_rows = c.y.pixels / columns;
      Estimate e(c, plan);
      const Products products{meetings.count * padding * panels.reduced,
                              1.0 * (clipped ? 1 : taps) * channels,
                              w.is_pointwise() && !clipped ? cut->points : columns,
                              count * meetings.taps * panels.reduced,
                              1.0 * panel_count,
                              vectors,
                              cut->points * width,
                              /*by_columns=*/true};
      double work = products.cycles(c, product, panels.lanewise) +
                    c.price.table_rows * y_rows * blocks * (clipped ? meetings.taps : 1) * 4 +
                    c.move(c.x.bytes, 1.0 * blocks * read / p.x_channels) + c.move(c.y.bytes, x_cuts) +
                    c.spill(own, own / m.lanes * blocks * count);
      if (!clipped) work += c.stage(c.x, cut->pixels, cut->rows, blocks, read);
      // A tile's rows use a part of one or two lines of each pixel of x, and the next tile finds them again only if the
      // box fits L1.
      const double footprint = cut->points * std::max<int64_t>(clipped ? step & -step : 0, 32);
      if (footprint + cut->points * width > kFirstCache) work += c.price.crowded * products.steps / 6 * panel_count;
      if (clipped && (p.x_terms || p.bf16)) e.make_plain(c.x);
      if (stages_y) work += c.stage(c.y, c.y.pixels, y_rows, blocks, written);
      if (per_word > 1)
        work += c.price.paired * blocks * count * (cut->staged * m.vectors(read) + cut->points * m.vectors(written));
      e.weight_regions(plan.parts, blocks, floats, work, channels);
      return e.finish(), plan;
    };
    // A block of sums that is about square, and takes a quarter of the cache.
    const int of_x = x_blocks.below(std::sqrt(cache / 4 / taps));
    const int of_y = y_blocks.below(cache / 4 / (taps * x_blocks[of_x] * width));
    const int box = boxes.below(cache / 4 / (x_blocks[of_x] + y_blocks[of_y] * width));
    search.explore({kPartRungs, boxes.size(), x_blocks.size(), y_blocks.size()}, {2, box, of_x, of_y}, estimate);
  });
}

}  // namespace

void search_direct(const Costs& c, Search& search) {
  const Problem& p = c.problem;
  const Machine& m = c.machine;
  const Panels panels(p.reduced() * p.groups, p.results() * p.groups, p.groups, m);
  double least = HUGE_VAL;
  for_products(c, !panels.lanewise,
               [&](Product product) { least = std::min(least, least_cycles(c, panels, product)); });
  if (!search.has_room_for(c.price.calls + Meetings(p, true).count * panels.reduced * least / m.threads)) return;
  // Narrow groups read whole vectors, which must not pass the end of the image.
  const bool may_clip = !(panels.lanewise && p.x_channels % m.lanes);
  if (p.pass == Pass::weight_gradient) {
    search_weight_gradient(c, panels, /*clipped=*/false, search);
    if (may_clip) search_weight_gradient(c, panels, /*clipped=*/true, search);
    return;
  }
  Gather gather(p.window, p.to_size(), p.backward());
  search_gather(c, panels, gather, /*clipped=*/false, search);
  if (!may_clip || !clips_cheaply(p)) return;
  for (int d = 0; d < 3; d++) gather.clip(d, p.from_size()[d]);
  search_gather(c, panels, gather, /*clipped=*/true, search);
}

void search_scatter(const Costs& c, Search& search) {
  const Problem& p = c.problem;
  const Machine& m = c.machine;
  const Window& w = p.window;
  if (!p.backward() || p.groups > 1 || w.dilation[2] > 1 || w.kernel[2] == 1 || p.x_channels > m.panel()) return;
  if (1.0 * w.kernel[0] * w.kernel[1] * w.kernel[0] * w.kernel[1] > 1e5 * w.stride[0] * w.stride[1])
    return;  // slow to clip
  const Gather gather = scatter_gather(w, p.x_size, p.y_size);
  const Walks walks(gather, 2);
  const int64_t lanes = w.kernel[2] * p.x_channels, width = round_up(std::min(lanes, m.panel()), m.lanes);
  const double rows = 1.0 * p.batch * p.x_size[0] * p.x_size[1], vectors = m.vectors(lanes);
  const double weights = vectors * w.kernel[0] * w.kernel[1] * p.y_channels;
  const double most_staged = m.cache_floats / 2 / p.x_channels;
  BoxLadder boxes(p.batch, gather.axes, Ladder::doubling(32, 1 << 16));
  for_products(c, true, [&](Product product) {
    const int64_t words = ceil_div(p.y_channels, is_bf16(product) ? 2 : 1);
    const auto estimate = [&](const Search::Point& at) -> std::optional<ScatterPlan> {
      const Cut* const cut = boxes.at(at[0], most_staged);
      if (!cut) return {};
      const Extent& size = cut->box.size;
      const int64_t count = cut->count, cuts = ceil_div(p.x_size[2], size[2]);
      const double columns = cuts * std::min<double>(p.y_size[2], (size[2] + w.kernel[2] - 1.0) / w.stride[2]);
      const double walks_in_box = std::min<double>(walks.count, size[0] * size[1] * volume(gather.result_step));
      ScatterPlan plan{{product, cut->box}};
      const double own = ScatterScratch(plan, m, w.kernel, p.x_channels, p.y_channels).floats;
      Estimate e(c, plan);
      const Products products{p.batch * walks.taps * columns * words,
                              std::max(rows * columns / count / walks_in_box, 1.0),
                              1.0 * words,
                              rows * columns,
                              1.0 * ceil_div(lanes, width),
                              vectors,
                              walks.listed / walks.count * words * width};
      if (p.y_terms || p.bf16 != is_bf16(product)) e.make_plain(c.y);
      e.region(ceil_div(p.y_channels, 16) * w.kernel[0] * w.kernel[1],
               c.pack(p.x_channels == 1 ? weights / 2 : weights * std::max(1.0, 1.0 * m.lanes / p.x_channels)));
      e.main_region(
          count, products.cycles(c, product, false) + c.price.table_rows * (rows * columns + 4 * walks.count * count) +
                     c.price.scattered * rows * columns * vectors +
                     c.price.staged * rows * m.vectors((p.x_size[2] + 2 * cuts * w.kernel[2]) * p.x_channels) +
                     c.price.staged_rows * rows * cuts + c.move(c.x.bytes) + c.move(c.y.bytes) +
                     c.move(4 * weights * m.lanes, count) + c.spill(own, own / m.lanes * count));
      e.serial(c.price.listed_taps * (walks.listed + 30 * walks.count));
      return e.finish(), plan;
    };
    // A box has to be much longer than the kernel, since it multiplies each pixel of y that reaches it.
    const double points = std::max(c.x.pixels / volume(gather.result_step) / (4 * m.threads), 8.0 * w.kernel[2]);
    search.explore({boxes.size()}, {boxes.below(std::min(most_staged / 2, points))}, estimate);
  });
}

}  // namespace mkldnn_ext::kernels
