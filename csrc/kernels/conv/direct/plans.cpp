// The plans of gather.h and weight_gradient.h.
#include "kernels/conv/direct/plan.h"
#include "kernels/conv/guards/estimate.h"
#include "kernels/conv/planner/gemm_work.h"

namespace mkldnn_ext::kernels {
namespace {

// How often a tap meets a pixel of y, and how many taps ever do. With `clipped`, the padding does not count.
struct ValidTaps {
  double uses, count = 1;

  ValidTaps(const Problem& p, bool clipped) : uses(p.batch) {
    const Window& w = p.window;
    for (int d = 0; d < 3; d++) {
      double along = 0, valid = 0;
      for (int64_t t = 0; t < w.kernel[d]; t++) {
        const int64_t first = t * w.dilation[d] - w.padding[d];
        const int64_t pixels = clipped ? inside(first, w.stride[d], p.y_size[d], p.x_size[d]).count : p.y_size[d];
        along += pixels;
        valid += pixels > 0;
      }
      uses *= std::max(along, 1.0);
      count *= std::max(valid, 1.0);
    }
  }
};

// Clipping lists each tap once for each place at which another ends. Beyond 50,000 entries that is slow even to plan.
bool clips_cheaply(const Problem& p) {
  double entries = 1;
  for (int d = 0; d < 3; d++) {
    const int64_t edge = p.backward() ? p.window.kernel[d] : std::min(p.window.padding[d], p.window.kernel[d]);
    entries *= std::min(2 * edge + 1, p.result_size()[d]) * p.window.kernel[d];
  }
  return entries < 5e4;
}

// Pixels whose distance is a multiple of a power of two share few of the cache's sets. Each then takes up that many
// floats of the cache, however few of its channels are read.
int64_t footprint(int64_t distance, int64_t channels) { return std::max(distance & -distance, channels); }

bool suits(const Search& s, const Panels& panels, Format format, bool clipped) {
  if (!s.allows(format) || (format != Format::f32 && (panels.is_lanewise || !s.p.wanted_method.empty()))) return false;
  if (format == Format::paired && s.p.pass == Pass::weight_gradient && s.p.taps() > 1) return false;
  if (is_scaled(format)) return !clipped && s.p.groups == 1;
  if (s.p.pass == Pass::weight_gradient) return format == Format::f32 || !clipped;
  return format == Format::f32 || s.p.groups == 1 || panels.inputs % 2 == 0;  // a word must not span two groups
}

// The channels of the input whose weights for one panel take about a sixth of the cache.
int64_t chunk_for(const Search& s, const Panels& panels, Format format) {
  if (is_scaled(format)) return even_size(panels.inputs, scaled_chunk(format), s.m.lanes);
  const int64_t row = s.p.taps() * panels.width;
  if (panels.is_lanewise || row * panels.inputs <= s.cache / 4) return panels.inputs;
  const int64_t line = format == Format::amx ? 2 * kLineFloats : kLineFloats;
  return even_size(panels.inputs, s.cache / 6 / row, panels.inputs > line && row * line <= s.cache / 4 ? line : 2);
}

void search_gather(Search& s, const Panels& panels, const Gather& gather, bool clipped, Format format) {
  const Problem& p = s.p;
  const TapListSizes lists(gather);
  const bool scaled = is_scaled(format);
  const int64_t phases = volume(gather.result_step), panel_count = panels.count(), taps = p.taps();
  const int64_t chunk = chunk_for(s, panels, format), chunks = ceil_div(panels.inputs, chunk);
  const double vectors = panels.groups * s.m.vectors(panels.results), weights = vectors * panels.inputs * taps;
  const double words = words_for(format, panels.inputs), packed = weights * s.m.lanes / terms_per_word(format);
  const double most_staged = clipped ? HUGE_VAL : s.cache / panels.most_read(1);
  const Candidates blocks_of = Candidates::cutting(panel_count, 1, 64);
  // A task packs its own weights only if there are few boxes, and the tasks are then blocks of panels.
  constexpr int64_t kMostPoints = 6144, kFewBoxes = 8;
  BoxCandidates boxes(p.batch, gather.axes, Candidates::doubling(3, kMostPoints));
  bool shares = true;

  const auto estimate = [&](const Search::Point& at, Estimate& e) -> std::optional<Plan> {
    const Cut* const cut = boxes.at(at[0], most_staged);
    if (!cut || (shares ? packed > kMostSharedFloats && cut->count < 4 : cut->count > kFewBoxes)) return {};
    const int64_t block = blocks_of[at[1]], blocks = ceil_div(panel_count, block), read = panels.most_read(block);
    const Plan plan{format, cut->box, chunk, block, clipped ? kClipped : "", {}, shares};
    const double pixels = clipped ? std::min(cut->staged_pixels, cut->points * taps) : cut->staged_pixels;
    const double input = pixels * plan.words(read);
    double cached = DirectScratch(plan, panels, cut->staged_pixels, phases, taps).floats - scaled * input;
    cached +=
        clipped * input / read * footprint(s.input.channels, read) + shares * taps * plan.words(chunk) * panels.width;
    if (cached > 2 * s.cache && at[0] > 0) return {};
    double lists_in_box = 1;
    for (int d = 0; d < 3 && lists.lists > 1; d++) {
      const double cuts = ceil_div(gather.axes[d].points, cut->box.size[d]), step = gather.result_step[d];
      lists_in_box *= std::min(cut->box.size[d] * step, step + (gather.phases[d].size() - step) / cuts);
    }
    const bool joins_row = read < s.m.lanes && p.groups == 1 && !p.backward() && p.window.dilation[2] == 1;
    Work work(s);
    GemmWork{.words = p.batch * lists.taps * words,
             .rows = (scaled ? p.batch * lists.taps : s.result.pixels) * chunks,
             .rows_per_call = std::max(s.result.pixels / (cut->count * lists_in_box), 1.0),
             .panels = 1.0 * panel_count,
             .vectors = vectors,
             .length = words / chunks * (joins_row ? p.window.kernel[2] : 1),
             .panel_floats = lists.entries * words * panels.width / (lists.lists * chunks),
             .is_lanewise = panels.is_lanewise}
        .count_listed(format, s.m, work);
    work.table_rows += (s.result.pixels + lists.kListRows * lists.lists * cut->count) * blocks * (1 + scaled);
    work.move_both_images();
    work.spill(cached, input * s.per_lane * cut->count * panel_count);
    work.read_again(input, cut->count * (panel_count - 1));
    if (p.bf16 || panels.results % s.m.lanes || panels.is_lanewise) work.write(panel_count, panels.width);
    if (!clipped) work.stage(s.input, cut->all_pixels, cut->all_rows, blocks, read);
    if (clipped && (s.input.terms || p.bf16 != is_bf16(format))) e.write_out(s.input);
    if (scaled) {
      work.quantized += cut->all_pixels * blocks * s.m.vectors(read);
      count_pixel_sums(s, cut->all_pixels * blocks, read, work);
      e.serial.calls += 1;  // for the guard's samples
    }
    if (shares) {
      e.share_weights(panel_count * chunks, weights, format);
      work.move(4 * packed, cut->count);
    } else {
      work.pack(weights, cut->count);
      work.paired += is_bf16(format) * weights * cut->count;
    }
    e.main_region(cut->count * blocks, work);
    e.serial.listed_taps += lists.listed_taps() * std::min<int64_t>(chunks, 2);
    return plan;
  };
  const double points = s.result.pixels / phases;
  const Search::Point sizes{boxes.size(), blocks_of.size()};
  s.explore(sizes, {boxes.below(std::min(points / (4 * s.m.threads), s.cache / 4 / panels.inputs)), sizes[1]},
            estimate);
  shares = false;
  if (!scaled && points <= kFewBoxes * kMostPoints)
    s.explore(sizes, {sizes[0], blocks_of.below(panel_count / (2 * s.m.threads))}, estimate);
}

void search_weight_gradient(Search& s, const Panels& panels, bool clipped, Format format) {
  const Problem& p = s.p;
  const ValidTaps valid(p, clipped);
  const bool scaled = is_scaled(format);
  const int64_t width = panels.width, taps = p.taps(), panel_count = panels.count();
  const double most_staged = scaled    ? longest_scaled_sum(format, p.precision) / terms_per_word(format)
                             : clipped ? HUGE_VAL
                                       : s.cache / std::min(panels.inputs, s.m.lanes);
  const bool stages_y =
      p.bf16 || format != Format::f32 || p.y.terms || panels.results % s.m.lanes || p.y_channels % kCrowdedPitch == 0;
  const int64_t unit = panels.is_lanewise ? panels.inputs : taps * width * kLineFloats > s.cache / 4 ? 1 : kLineFloats;
  const Candidates x_blocks = Candidates::cutting(panels.inputs, unit, 1024, unit);
  const Candidates y_blocks = Candidates::cutting(panel_count, 1, 32);
  BoxCandidates boxes(p.batch, window_axes(p.window, p.y_size), Candidates::doubling(scaled ? 8 : 24, 3072));

  const auto estimate = [&](const Search::Point& at, Estimate& e) -> std::optional<Plan> {
    const int64_t channels = x_blocks[at[2]], block = y_blocks[at[3]];
    const double floats = 1.0 * block * taps * channels * width;
    const Cut* const cut = boxes.at(at[1], most_staged);
    if (!cut || (floats > s.cache / 2 && at[2] + at[3] > 0) || (scaled && cut->staged_pixels > most_staged)) return {};
    const int64_t x_cuts = ceil_div(panels.inputs, channels), blocks = x_cuts * ceil_div(panel_count, block);
    const int64_t turns = words_for(format, cut->count);
    Plan plan{format, cut->box, channels, block, clipped ? kClipped : ""};
    plan.parts = parts_for(s.m, blocks, floats, turns, at[0]);
    const DirectGradientScratch scratch(plan, panels, cut->staged_pixels, stages_y);
    const int64_t read = scratch.x_channels, written = block * std::min(panels.results, panels.size);
    const double cached = floats + scratch.floats + !stages_y * cut->points * written +
                          clipped * std::min(cut->staged_pixels, cut->points * taps) * read;
    // A tile's rows use a part of one or two lines of each pixel of x.
    const double x_lines = cut->points * footprint(clipped ? p.x_channels * p.window.stride[2] : 0, 2 * kLineFloats);
    if ((cached > 1.5 * s.cache || (clipped && x_lines > s.cache / 2)) && at[1] > 0) return {};
    const double columns = 1.0 * p.y_size[2] / ceil_div(p.y_size[2], cut->box.size[2]), y_rows = s.y.pixels / columns;
    const double words = valid.uses * panels.inputs * (format != Format::f32 ? turns * cut->points / s.y.pixels : 1);
    Work work(s);
    GemmWork{.words = words,
             .rows = turns * valid.count * panels.inputs,
             .rows_per_call = 1.0 * (clipped ? 1 : taps) * channels,
             .panels = 1.0 * panel_count,
             .vectors = panels.groups * s.m.vectors(panels.results),
             .length = p.window.is_pointwise() && !clipped ? cut->points : columns,
             .panel_floats = cut->points * width,
             .by_columns = true,
             .is_lanewise = panels.is_lanewise}
        .count_listed(format, s.m, work);
    // The next tile finds those lines again only if the box fits the first cache.
    if (x_lines + cut->points * width > kFirstCacheFloats) work.crowded += words / 6 * panel_count;
    work.table_rows += TapListSizes::kListRows * y_rows * blocks * (clipped ? valid.count : 1);
    work.move(s.x.bytes, 1.0 * blocks * read / p.x_channels);
    work.move(s.y.bytes, x_cuts);
    work.use_scratch(cached, blocks * turns);
    if (!clipped) work.stage(s.x, cut->all_pixels, cut->all_rows, blocks, read);
    if (clipped && (p.x.terms || p.bf16)) e.write_out(s.x);
    if (stages_y) work.stage(s.y, s.y.pixels, y_rows, blocks, written);
    const double word_vectors =
        blocks * turns * (cut->staged_pixels * s.m.vectors(read) + cut->points * s.m.vectors(written));
    if (format != Format::f32) (scaled ? work.quantized : work.paired) += word_vectors;
    if (scaled) e.region(witness_tasks(p), witness_work(s, 1));
    e.serial.calls += 2 * scaled;  // for the guard's samples
    e.weight_regions(plan.parts, blocks, floats, work, channels);
    return plan;
  };
  // It starts at a block of sums that is about square, and takes a quarter of the cache.
  const int of_x = x_blocks.below(std::sqrt(s.cache / 4 / taps));
  const int of_y = y_blocks.below(s.cache / 4 / (taps * x_blocks[of_x] * width));
  const int box = boxes.below(std::min(s.cache / 4 / (x_blocks[of_x] + y_blocks[of_y] * width), most_staged));
  s.explore({kPartChoices, boxes.size(), x_blocks.size(), y_blocks.size()}, {kLikelyParts, box, of_x, of_y}, estimate);
}

// The least that one term of one row can cost.
double least_cycles(const Search& s, const Panels& panels, Format format) {
  const Prices& prices = s.prices;
  const double vectors = panels.groups * s.m.vectors(panels.results), broadcasts = prices.broadcasts * panels.count();
  if (format == Format::amx) return prices.tile_products * vectors / (2 * panels.lanes * panels.lanes);
  if (format == Format::bf16) return (prices.dot_bf16 * vectors + broadcasts) / 2;
  if (format == Format::int16) return prices.plane_dot * vectors / 2;
  if (format == Format::paired) return prices.paired_fma * vectors + prices.quantized * s.per_lane / s.p.taps();
  return panels.is_lanewise ? prices.narrow_fma * vectors : prices.fma * vectors + broadcasts;
}

}  // namespace

void search_direct(Search& s) {
  const Problem& p = s.p;
  const Panels panels(p.inputs(), p.results(), p.groups, s.m);
  const double terms = ValidTaps(p, true).uses * panels.inputs;
  std::optional<Gather> gathers[2];
  for (const bool clipped : {false, true}) {
    // Lanewise groups read whole vectors, which must not pass the end of the image.
    if (clipped && panels.is_lanewise && p.x_channels % s.m.lanes) return;
    for (const Format format : {Format::amx, Format::bf16, Format::int16, Format::f32, Format::paired}) {
      if (!suits(s, panels, format, clipped) || !s.has_room_for(terms * least_cycles(s, panels, format))) continue;
      if (p.pass == Pass::weight_gradient) {
        search_weight_gradient(s, panels, clipped, format);
      } else if (!clipped || clips_cheaply(p)) {
        std::optional<Gather>& gather = gathers[clipped];
        if (!gather) {
          gather.emplace(p.window, p.result_size(), p.backward());
          for (int d = 0; d < 3 && clipped; d++) gather->clip(d, p.input_size()[d]);
        }
        search_gather(s, panels, *gather, clipped, format);
      }
    }
  }
}

}  // namespace mkldnn_ext::kernels
