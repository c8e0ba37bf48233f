// The plans of gather.h and weight_gradient.h. Tiles are ranked by a rough cost first, and only the best are cut into
// boxes and blocks.
#include "kernels/conv/planner/estimate.h"
#include "kernels/conv/winograd/tiling.h"

namespace mkldnn_ext::kernels {
namespace {

// The product of the axes' amplifications. The first admits F(6, 3) on two axes, whose f32 error is a fifth of the
// limit. An int16 sum of 128 terms is wrong by 1.4e-4, which grows with the root of their number; the second keeps that
// under half the limit for bf16.
constexpr double kMostAmplification = 21, kMostInt16Amplification = 30;
constexpr size_t kTilesKept = 4;

// One axis under F(m, r). The counts are over all its phases, and the first three over all its tiles.
struct Line {
  int64_t m, r, n = 1, branches = 1, phases = 0;  // the largest of any phase
  double products = 0, inputs = 0, outputs = 0, filters = 0;
  Axis axis;
  bool joins;

  Line(const Gather& gather, int d, int64_t tile, int64_t taps, bool joined) : m(tile), r(taps), joins(joined) {
    for (const TiledAxis& a : tile_axis(gather, d, m, r, joins)) {
      const double tiles = a.input.points * a.input.residues, own = a.branches.size();
      products += tiles * a.products(), inputs += tiles * own * a.n(), outputs += tiles * a.n(), filters += own * a.n();
      if (phases++ == 0 || a.n() > n) axis = a.input;
      n = std::max(n, a.n()), branches = std::max<int64_t>(branches, own);
    }
  }
};

// For each number of points, the tile with the least work.
std::vector<Line> lines_along(const Problem& p, const Gather& gather, int d) {
  const Window& w = p.window;
  const bool may_join =
      d == 2 && !p.backward() && p.groups == 1 && w.stride[2] > 1 && w.dilation[2] == 1 && p.x_channels < 16;
  std::vector<Line> lines;
  for (const bool joins : {false, true}) {
    if (joins && !may_join) break;
    lines.emplace_back(gather, d, 1, 1, joins);
    const int64_t longest = w.stride[d] > 1 && w.dilation[d] > 1 ? 1 : ceil_div(w.kernel[d], w.stride[d]);
    for (int64_t n = 3; n <= kMostPoints; n++) {
      std::optional<Line> best;
      for (int64_t r = 2; r <= std::min(longest, n - 1); r++) {
        const Line line(gather, d, n + 1 - r, r, joins);
        if (!best || line.products < best->products) best = line;
      }
      // The last point doubles the error, which the following layers pass on. So there it has to save a tenth.
      const double saving = n == kMostPoints && p.pass != Pass::weight_gradient ? 0.9 : 1;
      if (best && best->n == n && best->products < saving * lines.back().products) lines.push_back(*best);
    }
  }
  return lines;
}

struct Tile {
  Plan plan{Method::winograd};
  Axes axes;
  int64_t planes = 1, branches = 1, phases = 1, steps = 0, points = 0, fold = 1, area = 1;
  double products, inputs, outputs, filters = 1, amplification = 1, rough = 0;

  Tile(const Problem& p, const std::array<const Line*, 3>& lines, Product product)
      : products(p.batch), inputs(p.batch), outputs(p.batch) {
    plan.product = product, plan.joins = lines[2]->joins;
    for (int d = 0; d < 3; d++) {
      const Line& line = *lines[d];
      plan.tile[d] = line.m, plan.taps[d] = line.r, axes[d] = line.axis;
      planes *= line.n, branches *= line.branches, phases *= line.phases, area *= line.m;
      products *= line.products, inputs *= line.inputs, outputs *= line.outputs, filters *= line.filters;
      amplification *= kPoints[line.n].amplification;
      if (line.n > 1) steps++, points += line.n;
    }
    if (plan.joins) fold = p.window.stride[2];
  }

  // A tile has to earn its error: the largest by being a tenth faster.
  double handicap() const { return 1 + 0.1 * amplification / kMostAmplification; }

  bool quantized() const { return plan.product == Product::int16; }
  int64_t per_word() const { return quantized() ? 2 : 1; }
  bool is_accurate(double length) const {
    return !quantized() || amplification * std::sqrt(length / 128) <= kMostInt16Amplification;
  }

  // Carries `values` on the planes, each a row of `vectors`, that many times.
  void transform(Work& work, double values, double vectors, double times) const {
    const double all = values * vectors * times, group = std::clamp(3072.0 / 16 / planes, 1.0, 8.0);
    work.transformed += all * steps, work.transform_fma += all * points;
    work.transform_calls += values / planes * times * (steps > 1 ? steps * std::ceil(vectors / group) : 0.25);
  }

  // `terms` of the sums for each vector of lanes.
  void multiply(Work& work, double terms, double vectors, double panels, double rows, double sums) const {
    const double height = rows / std::ceil(rows / (vectors == panels ? 12 : vectors <= 2 * panels ? 8 : 6));
    terms /= per_word();
    (quantized() ? work.plane_dot : work.plane_fma) += terms * vectors * std::max(1.0, 6 / (height * vectors / panels));
    work.plane_broadcasts += terms * panels, work.plane_columns += terms * vectors / height;
    work.plane_sums += sums * vectors * per_word(), work.plane_calls += sums * panels / height;
  }
};

std::vector<Tile> best_tiles(const Problem& p, const Machine& m, Product product) {
  const Gather gather(p.window, p.to_size(), p.backward());
  const std::array options{lines_along(p, gather, 0), lines_along(p, gather, 1), lines_along(p, gather, 2)};
  const double vectors = m.vectors(p.results());
  std::vector<Tile> tiles;
  for (const Line& depth : options[0]) {
    for (const Line& height : options[1]) {
      for (const Line& width : options[2]) {
        Tile t(p, {&depth, &height, &width}, product);
        if (t.planes == 1 || t.planes > kMostPlanes || t.amplification > kMostAmplification) continue;
        if (t.quantized() && (width.joins || !t.is_accurate(std::min<int64_t>(t.branches * p.reduced(), 64)))) continue;
        const double reduced = p.reduced() * t.fold, weights = t.filters * reduced * vectors;
        Work work{.spilled = weights + (t.planes * (t.branches + 1) > 128) * t.inputs * m.vectors(reduced),
                  .filtered = weights};
        t.multiply(work, t.products * reduced, vectors, std::ceil(vectors * m.lanes / m.panel()),
                   std::min(t.outputs / t.planes, 24.0), t.outputs);
        t.transform(work, t.inputs, m.vectors(reduced), 1), t.transform(work, t.outputs, vectors, 1);
        work.quantized = t.quantized() * (t.inputs * m.vectors(reduced) + weights);
        t.rough = cycles_of(work, m) * t.handicap();
        tiles.push_back(t);
      }
    }
  }
  std::ranges::stable_sort(tiles, {}, &Tile::rough);
  tiles.erase(tiles.begin() + std::min(tiles.size(), kTilesKept), tiles.end());
  return tiles;
}

std::vector<BoxSize> tile_boxes(const Problem& p, const Tile& t, std::initializer_list<int64_t> sizes) {
  std::vector<BoxSize> boxes;
  for (const int64_t most : sizes) {
    const BoxSize box = box_size(p.batch, t.axes, most);
    if (std::ranges::find(boxes, box) == boxes.end()) boxes.push_back(box);
  }
  return boxes;
}

void offer_gather(const Problem& p, const Machine& m, const Tile& t, const Offer& offer) {
  const int64_t reduced = p.reduced(), results = p.results();
  const double cache = m.cache_floats, vectors = m.vectors(results);
  const double weights = p.groups * t.filters * reduced * t.fold * vectors;
  const auto chunk_sizes = t.plan.joins ? std::vector{reduced} : size_ladder(reduced, m.lanes, 512, m.lanes);
  const auto block_sizes = size_ladder(round_up(results, m.lanes), m.panel() / 2, 512, m.lanes);
  for (const BoxSize& box : tile_boxes(p, t, {6, 8, 12, 18, 24, 36, 48, 72, 96, 144, 288, 576})) {
    const int64_t count = box.count(p.batch, t.axes), tiles = box.points();
    const Staged staged(p.batch, t.axes, box);
    for (const int64_t chunk : chunk_sizes) {
      const int64_t chunks = ceil_div(reduced, chunk);
      if (!t.is_accurate(t.branches * chunk)) break;
      if (chunks > 2 && chunk * t.branches < 32) continue;
      for (const int64_t block : block_sizes) {
        const int64_t blocks = ceil_div(results, block), panels = ceil_div(block, m.panel());
        const double width = round_up(ceil_div(block, panels), m.lanes), depth = m.vectors(chunk * t.fold);
        const double v = t.planes * t.branches * depth * m.lanes * tiles / t.per_word();
        const double u = t.planes * t.branches * chunk * t.fold * width / t.per_word(), block_u = u * chunks * panels;
        const double sums = t.planes * tiles * width * (chunks > 1 ? panels : 1),
                     copy = box.staged_pixels(t.axes) * chunk;
        if (v + sums > 1.5 * cache) break;
        for (const bool shares_weights : {true, false}) {
          if (shares_weights ? count == 1 || block_u > kMostSharedFloats : count > 8 || u > cache) continue;
          for (const bool shares_input : {false, true}) {
            if (shares_input && (blocks == 1 || v * chunks * count * p.groups > kMostSharedFloats)) continue;
            Plan plan = t.plan;
            plan.box = box, plan.result_block = block, plan.reduced_block = chunk;
            plan.shares_weights = shares_weights, plan.shares_input = shares_input;
            const int64_t all_blocks = p.groups * blocks;
            if (shares_weights)
              plan.rounds = ceil_div(all_blocks,
                                     std::max(1.0, std::min(kMostSharedFloats / 2, 2.0 * m.threads * cache) / block_u));
            Estimate e(p, m, plan);
            Work work, reading, filtering;
            Work &read = shares_input ? reading : work, &filter = shares_weights ? filtering : work;
            const double reads = p.groups * chunks * (shares_input ? 1 : blocks), filters = shares_weights ? 1 : count;
            t.multiply(work, t.products * p.groups * reduced * t.fold, vectors, blocks * panels,
                       std::max(t.outputs / t.planes / t.phases / count, 1.0), t.outputs * p.groups * chunks);
            e.stage(read, e.from, staged.pixels * t.phases, staged.rows * t.phases, reads, chunk);
            t.transform(read, t.inputs, depth, reads);
            t.transform(work, t.outputs, width / m.lanes, all_blocks * panels);
            e.write(work, all_blocks * panels, width);
            e.move(read, e.from.bytes, t.phases * (shares_input ? 1 : blocks)), e.move(work, e.to.bytes);
            e.pack(filter, p.groups * p.taps() * reduced * vectors, filters * t.phases);
            filter.filtered += weights * filters * t.steps;
            if (t.quantized()) read.quantized += t.inputs * depth * reads, filter.quantized += weights * filters;
            // The guard adds up the lanes of each pixel, which takes as long as reading three vectors.
            read.measured += staged.pixels * t.phases * p.groups * chunks * (m.vectors(chunk) + 3);
            filter.measured += 2 * p.groups * p.taps() * reduced * vectors;
            const double own = v + sums + copy + (shares_weights ? std::min(block_u, cache / 2) : u);
            e.spill(work, own,
                    (v * panels + 2 * sums + !shares_weights * 2 * u * panels) / m.lanes * chunks * count * all_blocks *
                        t.phases);
            e.read_again(work, v, (panels - 1) * chunks * count * all_blocks * t.phases);
            if (shares_weights) {
              const double all = weights / t.per_word();
              e.hold(ceil_div(all_blocks, plan.rounds) * block_u);
              e.move(filtering, 4 * all * m.lanes / plan.rounds / t.phases, plan.rounds * t.phases);
              work.far += all * (std::min(m.threads, count) +
                                 (count - 1) * std::clamp((v + sums + block_u) / cache - 0.6, 0.0, 1.0));
              e.region(all_blocks * chunks * panels * std::max<int64_t>(chunk / 16, 1), filtering);
            }
            if (shares_input) {
              const double bytes = 4 * v * chunks * count * p.groups;
              e.hold(bytes / 4);
              e.move(reading, bytes, t.phases), e.move(work, bytes, blocks * t.phases);
              e.region(count * chunks * p.groups, reading);
            }
            e.main_region(ceil_div(all_blocks, plan.rounds) * count, work, plan.rounds * t.phases);
            e.serial({.tilings = 1.0 * t.phases * (t.planes * t.branches + 100)});
            offer(e.finish(t.handicap()));
          }
        }
      }
    }
  }
}

void offer_weight_gradient(const Problem& p, const Machine& m, const Tile& t, const Offer& offer) {
  const int64_t inputs = p.inputs(), outputs = p.outputs();
  const double cache = m.cache_floats, vectors = m.vectors(outputs),
               weights = p.groups * t.filters * inputs * t.fold * vectors;
  const auto boxes = tile_boxes(p, t, {8, 16, 32, 48, 64, 128, 256});
  for (const int64_t of_x : t.plan.joins ? std::vector{inputs} : size_ladder(inputs, m.lanes, 512, m.lanes)) {
    for (const int64_t of_y : size_ladder(round_up(outputs, m.lanes), m.panel() / 2, 512, m.lanes)) {
      const int64_t x_cuts = ceil_div(inputs, of_x), y_cuts = ceil_div(outputs, of_y),
                    blocks = p.groups * x_cuts * y_cuts;
      const int64_t panels = ceil_div(of_y, m.panel());
      const double u = 1.0 * t.planes * t.branches * of_x * t.fold * of_y, depth = m.vectors(of_x * t.fold);
      if (u > 3 * cache) break;
      if (u < cache / 16 && blocks > 4 * m.threads && p.groups == 1) continue;
      for (const BoxSize& box : boxes) {
        const int64_t count = box.count(p.batch, t.axes), tiles = box.points();
        const double v = t.planes * t.branches * depth * m.lanes * tiles, z = 1.0 * t.planes * of_y * tiles;
        if (!t.is_accurate(tiles) || v + z > 3 * cache) break;
        const Staged staged(p.batch, t.axes, box);
        const double floats = 1.0 * p.taps() * of_x * of_y, all_v = v * count * p.groups * x_cuts,
                     all_z = z * count * p.groups * y_cuts;
        const auto counts = part_counts(m, blocks, floats, count);
        for (int shares = 0; shares < 4; shares++) {
          const bool shares_v = shares & 1, shares_z = shares & 2;
          // Where the blocks alone give each thread several tasks, x is shared a few blocks at a time.
          const int64_t round_blocks =
              std::max(ceil_div(4 * m.threads, y_cuts), static_cast<int64_t>(m.threads * cache / (v * count)));
          if ((shares_v && y_cuts == 1) || (shares_z && x_cuts == 1) ||
              shares_v * all_v + shares_z * all_z > kMostSharedFloats)
            continue;
          // What does not fit a core's own cache competes for the shared one.
          const double own = u + !shares_v * v + !shares_z * z;
          if (m.threads * (own - cache) > kMostSharedFloats) continue;
          for (const int64_t parts : counts) {
            Plan plan = t.plan;
            plan.box = box, plan.result_block = of_y, plan.reduced_block = of_x, plan.parts = parts;
            if (shares_v && parts == 1) plan.rounds = std::max<int64_t>(p.groups * x_cuts / round_blocks, 1);
            plan.shares_input = shares_v, plan.shares_gradient = shares_z;
            Estimate e(p, m, plan);
            Work work{.filtered = weights * parts * t.steps}, making_v, making_z;
            Work &for_v = shares_v ? making_v : work, &for_z = shares_z ? making_z : work;
            const double x_reads = shares_v ? blocks / y_cuts : blocks, y_reads = shares_z ? blocks / x_cuts : blocks;
            t.multiply(work, t.products * p.groups * inputs * t.fold, vectors, y_cuts * panels, of_x * t.fold,
                       count * t.filters * p.groups * inputs * t.fold);
            e.stage(for_v, e.x, staged.pixels, staged.rows, x_reads, of_x);
            e.stage(for_z, e.y, t.outputs / t.planes * t.area,
                    t.outputs / t.planes * t.area / (box.size[2] * plan.tile[2]), y_reads, of_y);
            t.transform(for_v, t.inputs, depth, x_reads), t.transform(for_z, t.outputs, m.vectors(of_y), y_reads);
            e.move(for_v, e.x.bytes, shares_v ? 1 : y_cuts), e.move(for_z, e.y.bytes, shares_z ? 1 : x_cuts);
            if (t.quantized())
              for_v.quantized += t.inputs * depth * x_reads, for_z.quantized += t.outputs * m.vectors(of_y) * y_reads;
            for_v.measured += staged.pixels * m.vectors(p.x_channels),
                for_z.measured += e.y.pixels * m.vectors(p.y_channels);
            e.spill(work, own + box.staged_pixels(t.axes) * of_x, 2 * own / m.lanes * count * blocks);
            const double round_v = all_v / plan.rounds;
            if (shares_v) {
              for (int64_t i = 0; i < plan.rounds; i++)
                e.move(making_v, 4 * round_v), e.move(work, 4 * round_v, y_cuts);
              e.region(count * x_reads, making_v);
              e.serial({.regions = 2.0 * (plan.rounds - 1)});
            }
            if (shares_z)
              e.move(making_z, 4 * all_z), e.move(work, 4 * all_z, x_cuts), e.region(count * y_reads, making_z);
            e.hold(shares_v * round_v + shares_z * all_z + m.threads * own);
            e.weight_regions(blocks, floats, work);
            e.serial({.tilings = t.planes * t.branches + 100.0});
            offer(e.finish(t.handicap()));
          }
        }
      }
    }
  }
}

}  // namespace

const char* winograd_obstacle(const Problem& p) {
  const Window& w = p.window;
  bool overlaps = false;
  for (int d = 0; d < 3; d++) {
    overlaps |= w.kernel[d] > w.stride[d] && (w.stride[d] == 1 || w.dilation[d] == 1);
    if (p.backward() && (w.kernel[d] < w.stride[d] || std::gcd(w.stride[d], w.dilation[d]) > 1))
      return "the stride passes over some pixels";
  }
  if (!overlaps) return "the windows do not overlap";
  if (!p.allows_winograd) return "turned off by flags()";
  return p.groups > 1 && std::max(p.inputs(), p.outputs()) < 8 ? "the groups are too narrow to gain by transforms"
                                                               : nullptr;
}

void offer_winograd(const Problem& p, const Machine& m, const Offer& offer) {
  if (winograd_obstacle(p)) return;
  for (const Product product : {Product::f32, Product::int16}) {
    if (product == Product::int16 && !(p.bf16 && p.allows_int16 && m.int16_products && p.reduced() % 2 == 0)) continue;
    for (const Tile& tile : best_tiles(p, m, product))
      (p.pass == Pass::weight_gradient ? offer_weight_gradient : offer_gather)(p, m, tile, offer);
  }
}

}  // namespace mkldnn_ext::kernels
