// The plans of gather.h and weight_gradient.h. Tiles are ranked by a rough cost first, and only the best are cut into
// boxes and blocks.
#include <ranges>

#include "kernels/conv/planner/search.h"
#include "kernels/conv/winograd/tiling.h"

namespace mkldnn_ext::kernels {
namespace {

// The product of the axes' amplifications. This admits F(6, 3) on two axes, whose f32 error is a fifth of the limit.
constexpr double kMostAmplification = 21;
// The relative error of int16 sums: what TF32's products leave, and under half the limit for bf16.
constexpr double kMostTf32Error = 2.1e-4, kMostBf16Error = 4.2e-3;
constexpr size_t kTilesKept = 4;
// A rough cost leaves out staging and memory. On random layers, the best plans cost this many times as much or more.
constexpr double kLeastOverRough = 1.4;

// One axis under F(m, r). The counts are over all its phases, and the first three over all its tiles.
struct Line {
  int64_t m, r, n, branches, phases;  // the largest of any phase
  double products, inputs, outputs, filters;
  Axis axis;
  bool joins;
  double transformed = 0;  // the share of the outputs in phases that have a transform

  static Line of(const Gather& gather, int d, int64_t m, int64_t r, bool joins) {
    Line line{m, r, 0, 1, 0, 0, 0, 0, 0, {}, joins};
    for (const Phase& phase : gather.phases[d]) {
      const AxisTiles a(gather, d, phase, m, r, joins);
      const double tiles = a.input.points * a.input.residues, points = a.branch_count * a.n();
      line.products += tiles * a.products(), line.inputs += tiles * points, line.outputs += tiles * a.n();
      line.transformed += tiles * a.n() * (a.n() > 1);
      line.filters += points, line.phases++, line.branches = std::max(line.branches, a.branch_count);
      if (a.n() > line.n) line.axis = a.input, line.n = a.n();
    }
    line.transformed /= line.outputs;
    return line;
  }
};

// For each number of points, the tile with the least work.
std::vector<Line> lines_along(const Problem& p, const Gather& gather, int d) {
  const Window& w = p.window;
  const bool may_join =
      d == 2 && !p.backward() && p.groups == 1 && w.stride[2] > 1 && w.dilation[2] == 1 && p.x_channels < 16;
  const int64_t longest = w.stride[d] > 1 && w.dilation[d] > 1 ? 1 : ceil_div(w.kernel[d], w.stride[d]);
  std::vector<Line> lines;
  lines.reserve(longest > 1 ? kMostPoints : 1);
  for (const bool joins : {false, true}) {
    if (joins && !may_join) break;
    lines.push_back(Line::of(gather, d, 1, 1, joins));
    for (int64_t n = 3; n <= kMostPoints && longest > 1; n++) {
      Line best = Line::of(gather, d, n - 1, 2, joins);
      for (int64_t r = 3; r <= std::min(longest, n - 1); r++) {
        if (const Line line = Line::of(gather, d, n + 1 - r, r, joins); line.products < best.products) best = line;
      }
      // The last point doubles the error, which the following layers pass on. So there it has to save a tenth.
      const double saving = n == kMostPoints && p.pass != Pass::weight_gradient ? 0.9 : 1;
      if (best.n == n && best.products < saving * lines.back().products) lines.push_back(best);
    }
  }
  return lines;
}

struct Tile {
  std::array<const Line*, 3> lines;
  Product product;
  int64_t planes = 1, branches = 1, phases = 1, fold = 1, area = 1;
  double steps = 0, points = 0;  // of a transform, in the mean over the phases
  double products, inputs, outputs, filters = 1, amplification = 1, rough = 0;
  double longest_sum = HUGE_VAL;  // that is accurate enough
  int64_t padded_taps;

  Tile(const Problem& p, const std::array<const Line*, 3>& given, Product of)
      : lines(given), product(of), products(p.batch), inputs(p.batch), outputs(p.batch) {
    for (const Line* line : lines) {
      planes *= line->n, branches *= line->branches, phases *= line->phases, area *= line->m;
      products *= line->products, inputs *= line->inputs, outputs *= line->outputs, filters *= line->filters;
      amplification *= kPoints[line->n].amplification;
      steps += line->transformed, points += line->transformed * line->n;
    }
    if (joins()) fold = p.window.stride[2];
    padded_taps = kernels::padded_taps(p.window.kernel, fold);
    if (!quantized()) return;
    const double room =
        (p.precision == Precision::tf32 ? kMostTf32Error : kMostBf16Error) / amplification / product_error(product, 1);
    longest_sum = room * room;  // the error grows with the root of the length
  }

  bool joins() const { return lines[2]->joins; }
  Axes axes() const { return {lines[0]->axis, lines[1]->axis, lines[2]->axis}; }

  Tiles tiles() const {
    return {{lines[0]->m, lines[1]->m, lines[2]->m}, {lines[0]->r, lines[1]->r, lines[2]->r}, joins()};
  }

  TileCounts counts(const Cut& cut) const {
    return {planes,
            branches,
            fold,
            area,
            padded_taps,
            cut.box.points(),
            static_cast<int64_t>(cut.staged),
            lines[2]->axis.staged(cut.box.size[2])};
  }

  // A tile has to earn its error: the largest by being a tenth faster.
  double handicap() const { return 1 + amplification * (0.1 / kMostAmplification); }

  bool quantized() const { return product == Product::int16; }
  double words() const { return quantized() ? 0.5 : 1; }  // that a value takes

  // Carries `values` on the planes, each a row of `vectors`.
  double transform(const Prices& price, double values, double vectors) const {
    if (planes == 1) return values * vectors * price.transformed * (branches > 1);
    const double calls = steps > 1 ? steps * whole(vectors * std::clamp(planes * (1.0 / 192), 0.125, 1.0)) : 0.25;
    return values * (vectors * (steps * price.transformed + points * price.transform_fma) +
                     calls / planes * price.transform_calls);
  }

  // `terms` of the sums for each vector of lanes.
  double multiply(const Prices& price, double terms, double vectors, double panels, double rows, double sums) const {
    const double per_height = whole(rows / (vectors == panels ? 12 : vectors <= 2 * panels ? 8 : 6)) / rows;
    const double busy = std::max(vectors, 10 * per_height * panels);  // fewer sums wait for each other
    const double of_term = (quantized() ? price.plane_dot : price.plane_fma) * busy + price.plane_broadcasts * panels +
                           price.plane_columns * vectors * per_height;
    return terms * words() * of_term +
           sums * (price.plane_sums * vectors * (1 + quantized()) + price.plane_calls * panels * per_height);
  }
};

// The work of a weight gradient's guard (guards/witnesses.h).
double guarding(const Costs& c, const Tile& t) {
  const Problem& p = c.problem;
  const double vectors = p.taps() * p.x_channels * c.machine.vectors(p.outputs()), pixels = c.y.pixels;
  const double pairing = 0.5 * c.price.measured * vectors;
  // Among fewer pixels than the sample has, many pairs of channels do not meet.
  if (!p.has_uneven_channels && pixels >= 64) return pairing;
  // The search and the repairs read both images about twice. Their share of all products is fitted to pretrained
  // ResNets. Its first part is for channels that never meet, and its second follows an element's noise over its terms.
  const double contrast =
      t.amplification / std::sqrt(pixels) * (tolerance_of(Precision::f32) / tolerance_of(p.precision));
  const double density = std::min(p.x_eighths, p.y_eighths) / 8.0;
  const double share = 8 / std::sqrt(pixels) + density * std::min(1.8 * std::pow(contrast, 0.6), 2.0);
  double reading = 0;
  for (const Side* side : {&c.x, &c.y})
    reading += c.stage(*side, side->pixels, 0, 1, side->channels) + c.move(side->bytes);
  return pairing + 2 * reading + c.price.sparse_fma * share * vectors * pixels;
}

std::vector<Tile> best_tiles(const Costs& c, const std::array<std::span<const Line>, 3>& options, Product product,
                             bool transforms) {
  const Problem& p = c.problem;
  const Machine& m = c.machine;
  const int64_t channels = p.reduced();
  const double vectors = m.vectors(p.results()), panels = ceil_div(p.results(), m.panel());
  std::vector<Tile> tiles;
  tiles.reserve(kTilesKept + 1);
  // The larger tiles come first, since they usually win and so spare the others most of their estimate.
  for (const Line& depth : options[0] | std::views::reverse) {
    for (const Line& height : options[1] | std::views::reverse) {
      for (const Line& width : options[2] | std::views::reverse) {
        const int64_t planes = depth.n * height.n * width.n;
        if ((planes == 1 && transforms) || planes > kMostPlanes) continue;
        Tile t(p, {&depth, &height, &width}, product);
        if (t.amplification > kMostAmplification) continue;
        if (t.quantized() && (width.joins || std::min<int64_t>(t.branches * channels, 64) > t.longest_sum)) continue;
        const double reduced = channels * t.fold, weights = t.filters * reduced * vectors;
        const double read = t.inputs * m.vectors(reduced);
        double work = c.price.spilled * (weights + (t.planes * (t.branches + 1) > 128) * read) +
                      c.price.filtered * weights + c.price.quantized * t.quantized() * (read + weights);
        const double least = c.price.plane_fma * t.products * reduced * t.words() * vectors +
                             c.price.transformed * t.steps * (read + t.outputs * vectors);
        if (tiles.size() == kTilesKept && (work + least) * t.handicap() > tiles.back().rough) continue;
        work += t.multiply(c.price, t.products * reduced, vectors, panels, std::min(t.outputs / t.planes, 24.0),
                           t.outputs) +
                t.transform(c.price, t.inputs, m.vectors(reduced)) + t.transform(c.price, t.outputs, vectors);
        if (p.has_uneven_channels) work += guarding(c, t) / p.groups;
        t.rough = work * t.handicap();
        tiles.insert(std::ranges::lower_bound(tiles, t.rough, {}, &Tile::rough), t);
        if (tiles.size() > kTilesKept) tiles.pop_back();
      }
    }
  }
  return tiles;
}

// Where the searches for the last tile have ended, which is a good start for the next.
using Starts = std::array<std::optional<Search::Point>, 2>;

void search_gather(const Costs& c, const Tile& t, Starts& starts, Search& search) {
  const Problem& p = c.problem;
  const Machine& m = c.machine;
  const int64_t reduced = p.reduced(), results = p.results();
  const double cache = m.cache_floats, vectors = m.vectors(results), all_tiles = t.outputs / t.planes / t.phases;
  const double weights = p.groups * t.filters * reduced * t.fold * vectors,
               taps = p.groups * p.taps() * reduced * vectors;
  const Ladder chunk_sizes = t.joins() ? Ladder{reduced} : Ladder::cutting(reduced, m.lanes, 512, m.lanes);
  const Ladder block_sizes = Ladder::cutting(round_up(results, m.lanes), m.panel() / 2, 512, m.lanes);
  const Axes axes = t.axes();
  BoxLadder boxes(p.batch, axes, {6, 8, 12, 18, 24, 36, 48, 72, 96, 144, 288, 576});

  for (const bool shares_weights : {true, false}) {
    const auto estimate = [&](const Search::Point& at) -> std::optional<WinogradPlan> {
      const Cut& cut = *boxes.at(at[0]);
      const int64_t count = cut.count, chunk = chunk_sizes[at[1]], block = block_sizes[at[2]];
      if ((shares_weights ? count == 1 : count > 8) || t.branches * chunk > t.longest_sum) return {};
      const int64_t chunks = ceil_div(reduced, chunk), blocks = ceil_div(results, block),
                    all_blocks = p.groups * blocks;
      WinogradPlan plan{{t.product, cut.box}, t.tiles(), block, chunk, shares_weights, at[3] && blocks > 1};
      const WinogradScratch scratch(plan, m, t.counts(cut), reduced);
      const int64_t panels = scratch.panels;
      const double width = scratch.width, across = m.vectors(width), depth = m.vectors(chunk * t.fold);
      const double v = t.planes * scratch.v_plane, u = t.planes * scratch.u_plane, block_u = u * chunks * panels;
      const double sums = t.planes * scratch.m_plane * (chunks > 1 ? panels : 1), all_v = v * chunks * count * p.groups;
      if (v + sums > 1.5 * cache || (shares_weights ? block_u > kMostSharedFloats : u > cache)) return {};
      const bool shares_input = plan.shares_input &= all_v <= kMostSharedFloats;
      if (shares_weights)
        plan.rounds =
            ceil_div(all_blocks, std::max(1.0, std::min(kMostSharedFloats / 2, 2.0 * m.threads * cache) / block_u));
      Estimate e(c, plan);
      const double reads = p.groups * chunks * (shares_input ? 1 : blocks), filters = shares_weights ? 1 : count;
      const double visits = chunks * count * all_blocks * t.phases, staged = cut.pixels * t.phases;
      // The guard adds up the lanes of each pixel, which takes as long as reading three vectors, and a window's pixels.
      const double reading =
          c.stage(c.from, staged, cut.rows * t.phases, reads, chunk) +
          reads * (t.transform(c.price, t.inputs, depth) + c.price.quantized * t.quantized() * t.inputs * depth) +
          c.move(c.from.bytes, t.phases * (shares_input ? 1 : blocks)) +
          c.price.measured * staged * (reads * (m.vectors(chunk) + 3) + all_blocks * (p.window.kernel[2] / m.lanes));
      const double filtering = c.pack(taps, filters * t.phases) + c.price.measured * 2 * taps * filters +
                               weights * filters * (c.price.filtered * t.steps + c.price.quantized * t.quantized());
      const double own = v + sums + scratch.staged + (shares_weights ? std::min(block_u, cache / 2) : u);
      double work = t.multiply(c.price, t.products * p.groups * reduced * t.fold, vectors, blocks * panels,
                               std::max(all_tiles / count, 1.0), t.outputs * p.groups * chunks) +
                    t.transform(c.price, t.outputs, across) * all_blocks * panels +
                    c.write(all_blocks * panels, width) + c.move(c.to.bytes) + c.read_again(v, (panels - 1) * visits) +
                    c.spill(own, (v * panels + 2 * sums + !shares_weights * 2 * u * panels) / m.lanes * visits);
      const int64_t round_blocks = ceil_div(all_blocks, plan.rounds), rounds = plan.rounds * t.phases;
      if (shares_weights) {
        const double all = weights * t.words(), evicted = Costs::within_one((v + sums + block_u) / cache - 0.6);
        work += c.price.far * all * (std::min(m.threads, count) + (count - 1) * evicted);
        e.hold(round_blocks * block_u);
        e.region(all_blocks * chunks * panels * std::max<int64_t>(chunk / 16, 1),
                 filtering + c.move(4 * all * m.lanes / rounds, rounds));
      }
      if (shares_input) {
        work += c.move(4 * all_v, blocks * t.phases);
        e.hold(all_v);
        e.region(count * chunks * p.groups, reading + c.move(4 * all_v, t.phases));
      }
      e.main_region(round_blocks * count, work + !shares_input * reading + !shares_weights * filtering, rounds);
      e.serial(c.price.tilings * t.phases * (t.planes * t.branches + 100));
      return e.finish(t.handicap()), plan;
    };
    // Each task transforms its own weights only if there are few boxes, and then the tasks are blocks of results.
    if (!shares_weights && all_tiles > 8 * 576) break;
    const int chunk = chunk_sizes.below(std::min(std::max(128.0 / t.branches, 32.0), t.longest_sum / t.branches));
    const double room = cache / 2 / (t.planes * (t.branches * chunk_sizes[chunk] * t.words() + m.panel()));
    const Search::Point likely =
        shares_weights
            ? Search::Point{boxes.below(std::min(room, all_tiles / (4 * m.threads))), chunk, block_sizes.size(), 1}
            : Search::Point{boxes.below(std::max(all_tiles / 4, 2 * room)), chunk,
                            block_sizes.below(results / (2 * m.threads)), 1};
    search.explore({boxes.size(), chunk_sizes.size(), block_sizes.size(), 2}, likely, estimate,
                   &starts[shares_weights]);
  }
}

void search_weight_gradient(const Costs& c, const Tile& t, Starts& starts, Search& search) {
  const Problem& p = c.problem;
  const Machine& m = c.machine;
  const int64_t inputs = p.inputs(), outputs = p.outputs();
  const double cache = m.cache_floats, vectors = m.vectors(outputs), y_pixels = t.outputs / t.planes * t.area;
  const double rows = p.groups * inputs * t.fold, weights = t.filters * rows * vectors;
  const double guard_work = guarding(c, t);
  const Ladder x_blocks = t.joins() ? Ladder{inputs} : Ladder::cutting(inputs, m.lanes, 512, m.lanes);
  const Ladder y_blocks = Ladder::cutting(round_up(outputs, m.lanes), m.panel() / 2, 512, m.lanes);
  const Axes axes = t.axes();
  BoxLadder boxes(p.batch, axes, {8, 16, 32, 48, 64, 128, 256});

  for (const bool shares : {false, true}) {
    const auto estimate = [&](const Search::Point& at) -> std::optional<WinogradGradientPlan> {
      const Cut& cut = *boxes.at(at[1]);
      const int64_t of_x = x_blocks[at[2]], of_y = y_blocks[at[3]], count = cut.count;
      const int64_t x_cuts = ceil_div(inputs, of_x), y_cuts = ceil_div(outputs, of_y),
                    blocks = p.groups * x_cuts * y_cuts;
      WinogradGradientPlan plan{{{t.product, cut.box}}, t.tiles(), of_x, of_y};
      plan.expects_uneven_channels = p.has_uneven_channels;
      const WinogradGradientScratch scratch(plan, m, t.counts(cut));
      const double u = scratch.sums.floats, v = scratch.v.floats, z = scratch.z.floats,
                   depth = m.vectors(of_x * t.fold);
      if (u > 3 * cache || v + z > 3 * cache || cut.points > t.longest_sum) return {};
      const double floats = 1.0 * p.taps() * of_x * of_y, all_v = v * count * p.groups * x_cuts,
                   all_z = z * count * p.groups * y_cuts;
      // The last axis shares x, both or y.
      const bool shares_v = shares && at[4] < 2 && y_cuts > 1, shares_z = shares && at[4] > 0 && x_cuts > 1;
      // What does not fit a core's own cache competes for the shared one.
      const double own = u + !shares_v * v + !shares_z * z;
      if (shares_v * all_v + shares_z * all_z > kMostSharedFloats || m.threads * (own - cache) > kMostSharedFloats)
        return {};
      plan.parts = parts_for(m, blocks, floats, count, at[0]), plan.shares_x = shares_v, plan.shares_y = shares_z;
      if (shares_v && plan.parts == 1) {
        // Where the blocks alone give each thread several tasks, x is shared a few blocks at a time.
        const int64_t round_blocks =
            std::max(ceil_div(4 * m.threads, y_cuts), static_cast<int64_t>(m.threads * cache / (v * count)));
        plan.rounds = std::max<int64_t>(p.groups * x_cuts / round_blocks, 1);
      }
      Estimate e(c, plan);
      const double x_reads = shares_v ? p.groups * x_cuts : blocks, y_reads = shares_z ? p.groups * y_cuts : blocks;
      const auto preparing = [&](double values, double row) {
        return t.transform(c.price, values, row) + c.price.quantized * t.quantized() * values * row;
      };
      const double making_v = c.stage(c.x, cut.pixels, cut.rows, x_reads, of_x) + x_reads * preparing(t.inputs, depth) +
                              c.move(c.x.bytes, shares_v ? 1 : y_cuts) +
                              c.price.measured * cut.pixels * m.vectors(p.x_channels);
      const double making_z = c.stage(c.y, y_pixels, y_pixels / (cut.box.size[2] * plan.tiles.m[2]), y_reads, of_y) +
                              y_reads * preparing(t.outputs, m.vectors(of_y)) +
                              c.move(c.y.bytes, shares_z ? 1 : x_cuts) +
                              c.price.measured * c.y.pixels * m.vectors(p.y_channels);
      double work = c.price.filtered * weights * plan.parts * t.steps +
                    t.multiply(c.price, t.products * rows, vectors, y_cuts * ceil_div(of_y, m.panel()), of_x * t.fold,
                               count * t.filters * rows) +
                    c.spill(own + scratch.staged.floats, 2 * own / m.lanes * count * blocks);
      const double round_v = all_v / plan.rounds;
      work += shares_v ? plan.rounds * c.move(4 * round_v, y_cuts) : making_v;
      work += shares_z ? c.move(4 * all_z, x_cuts) : making_z;
      if (shares_v) e.region(count * x_reads, making_v + plan.rounds * c.move(4 * round_v));
      if (shares_z) e.region(count * y_reads, making_z + c.move(4 * all_z));
      e.region(p.groups * ceil_div(inputs, 16), guard_work);
      e.hold(shares_v * round_v + shares_z * all_z + m.threads * own);
      e.weight_regions(plan.parts, blocks, floats, work, of_x);
      e.serial(c.price.regions * 2 * (plan.rounds - 1) + c.price.tilings * (t.planes * t.branches + 100));
      return e.finish(t.handicap()), plan;
    };
    if (shares && std::min(t.inputs * inputs, t.outputs * outputs) * p.groups > kMostSharedFloats) break;
    // A block of sums that is about square. If the operands are shared it can be small, and the boxes long.
    const double room = cache / (shares ? 2 : 0.7) / (t.planes * t.branches * t.fold);
    const int of_x = x_blocks.below(std::sqrt(room) * 1.4), of_y = y_blocks.below(room / x_blocks[of_x]);
    const Search::Point likely{shares ? 0 : 2, boxes.below(shares ? 128 : 48), of_x, of_y, 1};
    search.explore({kPartRungs, boxes.size(), x_blocks.size(), y_blocks.size(), shares ? 3 : 1}, likely, estimate,
                   &starts[shares]);
  }
}

}  // namespace

const char* winograd_obstacle(const Problem& p, Product product) {
  const Window& w = p.window;
  bool overlaps = false;
  for (int d = 0; d < 3; d++) {
    overlaps |= w.kernel[d] > w.stride[d] && (w.stride[d] == 1 || w.dilation[d] == 1);
    if (p.backward() && (w.kernel[d] < w.stride[d] || std::gcd(w.stride[d], w.dilation[d]) > 1))
      return "the stride passes over some pixels";
  }
  if (!overlaps && product == Product::f32) return "the windows do not overlap";
  if (!p.allows_winograd) return "turned off by flags()";
  return p.groups > 1 && std::max(p.inputs(), p.outputs()) < 8 ? "the groups are too narrow to gain by transforms"
                                                               : nullptr;
}

void search_winograd(const Costs& c, Search& search) {
  const Problem& p = c.problem;
  const bool may_quantize =
      p.precision != Precision::f32 && p.allows_int16 && c.machine.int16_products && p.reduced() % 2 == 0;
  if (winograd_obstacle(p, may_quantize ? Product::int16 : Product::f32)) return;
  const Gather gather(p.window, p.to_size(), p.backward());
  const std::array options{lines_along(p, gather, 0), lines_along(p, gather, 1), lines_along(p, gather, 2)};
  const auto explore = [&](const std::vector<Tile>& tiles) {
    Starts starts;
    for (const Tile& tile : tiles) {
      const double least =
          tile.rough * p.groups / tile.handicap() * (tile.planes > 1 && !p.has_uneven_channels ? kLeastOverRough : 1);
      if (search.has_room_for(c.price.calls + least / c.machine.threads))
        (p.pass == Pass::weight_gradient ? search_weight_gradient : search_gather)(c, tile, starts, search);
    }
  };
  if (!winograd_obstacle(p)) {
    // With transforms, int16 leaves too little room under the limit for TF32.
    if (may_quantize && p.precision == Precision::bf16)
      explore(best_tiles(c, {options[0], options[1], options[2]}, Product::int16, true));
    explore(best_tiles(c, {options[0], options[1], options[2]}, Product::f32, true));
  }
  const auto first = [&](int d) { return std::span(options[d]).first(1); };
  if (may_quantize) explore(best_tiles(c, {first(0), first(1), first(2)}, Product::int16, false));
}

}  // namespace mkldnn_ext::kernels
