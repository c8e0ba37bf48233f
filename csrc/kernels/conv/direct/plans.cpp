// The plans of gather.h, weight_gradient.h and scatter.h.
#include "kernels/conv/direct/panels.h"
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

void offer_gather(const Problem& p, const Machine& m, const Panels& panels, Method method, const Offer& offer) {
  const bool clipped = method == Method::clipped;
  Gather gather(p.window, p.to_size(), p.backward());
  for (int d = 0; clipped && d < 3; d++) gather.clip(d, p.from_size()[d]);
  const Walks walks(gather);
  const int64_t width = round_up(std::min(panels.results, m.panel()), m.lanes), phases = volume(gather.result_step);
  const double vectors = panels.groups * m.vectors(panels.results), cache = m.cache_floats;
  const double weights = vectors * panels.reduced * p.taps();
  const int64_t unit = panels.reduced > 16 && p.taps() * width * 16 <= cache / 4 ? 16 : 2;
  const bool whole = panels.lanewise || p.taps() * panels.reduced * width <= cache / 4;
  const int64_t chunk = whole ? panels.reduced : even_size(panels.reduced, cache / 6 / (p.taps() * width), unit);
  const int64_t chunks = ceil_div(panels.reduced, chunk);
  const auto boxes = box_ladder(p.batch, gather.axes, 3, 6144, clipped ? 1e18 : cache / panels.most_read(1));

  for (const Product product : products_for(p, m, !panels.lanewise && (p.groups == 1 || panels.reduced % 2 == 0))) {
    const int64_t per_word = product == Product::bf16 ? 2 : 1, words = ceil_div(panels.reduced, per_word);
    for (const int64_t block : size_ladder(panels.count(), 1, 64)) {
      const int64_t blocks = ceil_div(panels.count(), block), read = panels.most_read(block);
      for (const BoxSize& box : boxes) {
        const int64_t count = box.count(p.batch, gather.axes);
        const Staged staged(p.batch, gather.axes, box);
        const double input = (clipped ? std::min(box.staged_pixels(gather.axes), box.points() * p.taps())
                                      : box.staged_pixels(gather.axes)) *
                             ceil_div(read, per_word);
        const double own = input + (chunks > 1) * box.points() * phases * width + p.taps() * chunk * width / per_word;
        if (own > 2 * cache && &box != boxes.data()) break;
        double walks_in_box = 1;
        for (int d = 0; d < 3; d++) {
          const double cuts = ceil_div(gather.axes[d].points, box.size[d]), step = gather.result_step[d];
          walks_in_box *= std::min(box.size[d] * step, step + (gather.phases[d].size() - step) / cuts);
        }
        for (const bool shares : {true, false}) {
          if (shares ? weights * m.lanes / per_word > kMostSharedFloats && count < 4 : count > 8) continue;
          Estimate e(p, m, {method, product, 1, box, block, chunk, 1, shares});
          Work work{.table_rows = (e.to.pixels + 4 * walks.count * count) * blocks}, packing;
          const bool joined =
              !panels.lanewise && read < m.lanes && p.groups == 1 && !p.backward() && p.window.dilation[2] == 1;
          Products{p.batch * walks.taps * words,
                   std::max(e.to.pixels / count / walks_in_box, 1.0),
                   1.0 * words / chunks * (joined ? p.window.kernel[2] : 1),
                   e.to.pixels * chunks,
                   1.0 * panels.count(),
                   vectors,
                   walks.listed / walks.count * words / chunks * width}
              .count(work, product, panels.lanewise);
          if (!clipped) e.stage(work, e.from, staged.pixels, staged.rows, blocks, read);
          if (clipped && (e.from.terms || (p.bf16 && per_word == 1))) e.make_plain(e.from);
          e.move(work, e.from.bytes), e.move(work, e.to.bytes);
          if (p.bf16 || panels.results % m.lanes || panels.lanewise) e.write(work, panels.count(), width);
          e.spill(work, own, input / m.lanes * count * panels.count());
          e.read_again(work, input, count * (panels.count() - 1));
          e.pack(shares ? packing : work, weights, shares ? 1 : count);
          (shares ? packing : work).paired += (per_word - 1) * weights * (shares ? 1 : count);
          if (shares) e.region(panels.count() * chunks, packing), e.move(work, 4 * weights * m.lanes / per_word, count);
          e.hold(shares * weights * m.lanes / per_word);
          e.main_region(count * blocks, work);
          e.serial({.listed_taps = (walks.listed + 30 * walks.count) * std::min<int64_t>(chunks, 2)});
          offer(e.finish());
        }
      }
    }
  }
}

void offer_weight_gradient(const Problem& p, const Machine& m, const Panels& panels, Method method,
                           const Offer& offer) {
  const bool clipped = method == Method::clipped;
  const Window& w = p.window;
  const Axes axes = window_axes(w, p.y_size);
  double pairs = p.batch, live_taps = 1;  // of a tap and a pixel of y
  for (int d = 0; d < 3; d++) {
    double along = 0, live = 0;
    for (int64_t t = 0; t < w.kernel[d]; t++) {
      const int64_t count =
          clipped ? inside(t * w.dilation[d] - w.padding[d], w.stride[d], p.y_size[d], p.x_size[d]).count : p.y_size[d];
      along += count, live += count > 0;
    }
    pairs *= std::max(along, 1.0), live_taps *= std::max(live, 1.0);
  }
  const int64_t width = round_up(std::min(panels.results, m.panel()), m.lanes);
  const double vectors = panels.groups * m.vectors(panels.results), cache = m.cache_floats;
  const auto boxes = box_ladder(p.batch, axes, 24, 3072, clipped ? 1e18 : cache / std::min(panels.reduced, m.lanes));
  const int64_t least = panels.lanewise ? panels.reduced : p.taps() * width * 16 > cache / 4 ? 1 : 16;

  for (const Product product : products_for(p, m, !panels.lanewise && !clipped)) {
    const int64_t per_word = product == Product::bf16 ? 2 : 1;
    for (const int64_t channels : size_ladder(panels.reduced, least, 1024, least)) {
      for (const int64_t block : size_ladder(panels.count(), 1, 32)) {
        const int64_t x_cuts = ceil_div(panels.reduced, channels), y_cuts = ceil_div(panels.count(), block);
        const int64_t blocks = x_cuts * y_cuts, read = p.groups > 1 ? panels.most_read(block) : channels;
        const int64_t written = std::min(block * std::min(panels.results, m.panel()), p.y_channels);
        const double floats = 1.0 * block * p.taps() * channels * width;
        if (floats > cache / 2 && (block > 1 || channels > least)) break;
        if (floats < cache / 64 && blocks > 8 * m.threads && p.groups == 1) continue;
        for (const BoxSize& box : boxes) {
          const int64_t count = ceil_div(box.count(p.batch, axes), per_word);
          const Staged staged(p.batch, axes, box);
          const double own =
              floats + ((clipped ? box.points() : box.staged_pixels(axes)) * read + box.points() * written) * per_word;
          // Pixels a power of two apart share few of the cache's sets.
          const int64_t step = p.x_channels * w.stride[2];
          if ((own > 1.5 * cache || (clipped && box.points() * (step & -step) > cache / 2)) && &box != boxes.data())
            break;
          const double padding = per_word == 1 ? 1 : 1.0 * count * box.points() / (p.batch * volume(p.y_size));
          const double rows = (clipped ? 1 : p.taps()) * channels,
                       columns = 1.0 * p.y_size[2] / ceil_div(p.y_size[2], box.size[2]);
          for (const int64_t parts : part_counts(m, blocks, floats, count)) {
            Estimate e(p, m, {method, product, 1, box, block, channels, parts});
            Work work{.table_rows = e.y.pixels / columns * blocks * (clipped ? live_taps : 1) * 4};
            Products{pairs * padding * panels.reduced,
                     rows,
                     w.is_pointwise() && !clipped ? box.points() : columns,
                     count * live_taps * panels.reduced,
                     1.0 * panels.count(),
                     vectors,
                     1.0 * box.points() * width}
                .count(work, product, panels.lanewise);
            if (!clipped) e.stage(work, e.x, staged.pixels, staged.rows, blocks, read);
            if (clipped && (p.x_terms || p.bf16)) e.make_plain(e.x);
            if (p.bf16 || p.y_terms || panels.results % m.lanes || p.y_channels % 128 == 0)
              e.stage(work, e.y, e.y.pixels, e.y.pixels / columns, blocks, written);
            work.paired += (per_word - 1) * blocks * count *
                           (box.staged_pixels(axes) * m.vectors(read) + box.points() * m.vectors(written));
            e.move(work, e.x.bytes, 1.0 * blocks * read / p.x_channels), e.move(work, e.y.bytes, x_cuts);
            e.spill(work, own, own / m.lanes * blocks * count);
            e.weight_regions(blocks, floats, work);
            offer(e.finish());
          }
        }
      }
    }
  }
}

}  // namespace

void offer_direct(const Problem& p, const Machine& m, const Offer& offer) {
  const Panels panels(p.reduced() * p.groups, p.results() * p.groups, p.groups, m.lanes, m.panel());
  const bool gathers = p.pass != Pass::weight_gradient;
  const auto offer_pass = gathers ? offer_gather : offer_weight_gradient;
  offer_pass(p, m, panels, Method::direct, offer);
  // Narrow groups read whole vectors, which must not pass the end of the image.
  if (!(panels.lanewise && p.x_channels % m.lanes) && (!gathers || clips_cheaply(p)))
    offer_pass(p, m, panels, Method::clipped, offer);
}

void offer_scatter(const Problem& p, const Machine& m, const Offer& offer) {
  const Window& w = p.window;
  if (!p.backward() || p.groups > 1 || w.dilation[2] > 1 || w.kernel[2] == 1 || p.x_channels > m.panel()) return;
  if (1.0 * w.kernel[0] * w.kernel[1] * w.kernel[0] * w.kernel[1] > 1e5 * w.stride[0] * w.stride[1])
    return;  // slow to clip
  const Gather gather = scatter_gather(w, p.x_size, p.y_size);
  const Walks walks(gather, 2);
  const int64_t lanes = w.kernel[2] * p.x_channels, width = round_up(std::min(lanes, m.panel()), m.lanes);
  const double rows = 1.0 * p.batch * p.x_size[0] * p.x_size[1], vectors = m.vectors(lanes);
  const double weights = vectors * w.kernel[0] * w.kernel[1] * p.y_channels;
  for (const Product product : products_for(p, m, true)) {
    const int64_t words = ceil_div(p.y_channels, product == Product::bf16 ? 2 : 1);
    for (const BoxSize& box : box_ladder(p.batch, gather.axes, 32, 1 << 16, m.cache_floats / 2 / p.x_channels)) {
      const int64_t count = box.count(p.batch, gather.axes), cuts = ceil_div(p.x_size[2], box.size[2]);
      const double columns = cuts * std::min<double>(p.y_size[2], (box.size[2] + w.kernel[2] - 1.0) / w.stride[2]);
      Estimate e(p, m, {Method::scatter, product, 1, box});
      Work work{.table_rows = rows * columns + 4 * walks.count * count, .scattered = rows * columns * vectors}, packing;
      const double walks_in_box = std::min<double>(walks.count, box.size[0] * box.size[1] * volume(gather.result_step));
      Products{p.batch * walks.taps * columns * words,
               std::max(rows * columns / count / walks_in_box, 1.0),
               1.0 * words,
               rows * columns,
               1.0 * ceil_div(lanes, width),
               vectors,
               walks.listed / walks.count * words * width}
          .count(work, product, false);
      work.staged = rows * m.vectors((p.x_size[2] + 2 * cuts * w.kernel[2]) * p.x_channels),
      work.staged_rows = rows * cuts;
      if (p.y_terms || (p.bf16 && product == Product::f32)) e.make_plain(e.y);
      e.move(work, e.x.bytes), e.move(work, e.y.bytes), e.move(work, 4 * weights * m.lanes, count);
      e.pack(packing, p.x_channels == 1 ? weights / 2 : weights * std::max(1.0, 1.0 * m.lanes / p.x_channels));
      e.region(ceil_div(p.y_channels, 16) * w.kernel[0] * w.kernel[1], packing);
      e.main_region(count, work);
      e.serial({.listed_taps = walks.listed + 30 * walks.count});
      offer(e.finish());
    }
  }
}

}  // namespace mkldnn_ext::kernels
