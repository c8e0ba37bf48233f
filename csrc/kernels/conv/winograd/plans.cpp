// The plans of gather.h and weight_gradient.h. The best few tiles (choice.h) are cut into boxes and blocks.
#include "kernels/conv/winograd/choice.h"

namespace mkldnn_ext::kernels {
namespace {

// Where the searches for the last tile have ended, with and without sharing. That is a good start for the next.
using Starts = std::array<std::optional<Search::Point>, 2>;

// Setting up a phase takes as long as this many of its planes.
constexpr double kPhasePlanes = 100;

Candidates result_blocks(const Search& s) {
  return Candidates::cutting(round_up(s.p.results(), s.m.lanes), s.m.panel() / 2, 512, s.m.lanes);
}

Candidates input_blocks(const Search& s, const Tile& t) {
  return t.tiles().space_to_depth ? Candidates{s.p.inputs()}
                                  : Candidates::cutting(s.p.inputs(), s.m.lanes, 512, s.m.lanes);
}

void search_gather(Search& s, const Tile& t, Starts& starts) {
  const Problem& p = s.p;
  const Machine& m = s.m;
  const double vectors = m.vectors(p.results()), all_tiles = t.outputs / t.planes / t.phases;
  const double weights = p.groups * p.taps() * p.inputs() * vectors;
  const double u_vectors = p.groups * t.filters * p.inputs() * t.fold * vectors;
  const Candidates chunk_sizes = input_blocks(s, t), block_sizes = result_blocks(s);
  // A task transforms its own weights only if there are few boxes, and the tasks are then blocks of results.
  constexpr int64_t kMostTiles = 576, kFewBoxes = 8;
  BoxCandidates boxes(p.batch, t.axes(), {6, 8, 12, 18, 24, 36, 48, 72, 96, 144, 288, kMostTiles});
  bool shares_u = true;

  const auto estimate = [&](const Search::Point& at, Estimate& e) -> std::optional<Plan> {
    const Cut& cut = *boxes.at(at[0]);
    const int64_t count = cut.count, chunk = chunk_sizes[at[1]], block = block_sizes[at[2]];
    if ((shares_u ? count == 1 : count > kFewBoxes) || t.branches * chunk > t.longest_sum) return {};
    const int64_t chunks = ceil_div(p.inputs(), chunk), blocks = ceil_div(p.results(), block),
                  all_blocks = p.groups * blocks;
    Plan plan{t.format, cut.box, chunk, block, "", t.tiles(), shares_u, at[3] && blocks > 1};
    const WinogradScratch scratch(plan, m, t.counts(cut), p.inputs());
    const int64_t panels = scratch.panels;
    const double v = t.planes * scratch.v_plane, all_v = v * chunks * count * p.groups;
    const double u = t.planes * scratch.u_plane, block_u = u * chunks * panels;
    const double sums = t.planes * scratch.m_plane * (chunks > 1 ? panels : 1);
    if (v + sums > 1.5 * s.cache || (shares_u ? block_u > kMostSharedFloats : u > s.cache)) return {};
    plan.shares_input &= all_v <= kMostSharedFloats;
    const double round_floats = std::min(kMostSharedFloats / 2, 2 * m.threads * s.cache);
    if (shares_u) plan.rounds = ceil_div(all_blocks, std::max(round_floats / block_u, 1.0));
    const int64_t round_blocks = ceil_div(all_blocks, plan.rounds), rounds = plan.rounds * t.phases;
    const double visits = chunks * count * all_blocks * t.phases, staged = cut.all_pixels * t.phases;

    Work work(s), shared_v(s), shared_u(s);
    Work &making_v = plan.shares_input ? shared_v : work, &making_u = shares_u ? shared_u : work;
    const double reads = plan.shares_input ? 1 : blocks, packs = shares_u ? 1 : count;
    making_v.stage(s.input, staged, cut.all_rows * t.phases, reads * p.groups * chunks, chunk);
    making_v.move(s.input.bytes, reads * t.phases);
    t.count_operand(reads * p.groups * chunks * t.inputs, m.vectors(chunk * t.fold), making_v);
    count_pixel_sums(s, staged * reads * p.groups * chunks, chunk, making_v);
    making_v.measured += staged * all_blocks * (p.window.kernel[2] / m.lanes);  // the sums over a long window
    making_u.pack(weights, packs * t.phases);
    making_u.measured += 2 * weights * packs;
    making_u.filtered += u_vectors * packs * t.steps;
    making_u.quantized += u_vectors * packs * is_scaled(t.format);
    t.count_products(t.products * p.groups * p.inputs() * t.fold, t.outputs * p.groups * chunks,
                     std::max(all_tiles / count, 1.0), blocks * panels, vectors, work);
    t.count_transform(t.outputs * all_blocks * panels, m.vectors(scratch.width), work);
    work.write(all_blocks * panels, scratch.width);
    work.move(s.result.bytes);
    work.read_again(v, (panels - 1) * visits);
    work.spill(v + sums + scratch.staged + (shares_u ? std::min(block_u, s.cache / 2) : u),
               (v * panels + 2 * sums + !shares_u * 2 * u * panels) * s.per_lane * visits);
    if (shares_u) {
      const double words = u_vectors / terms_per_word(t.format);
      const double evicted = within_one((v + sums + block_u) * s.per_cache - 0.6);  // between two boxes
      work.far += words * (std::min(m.threads, count) + (count - 1) * evicted);
      shared_u.move(4 * words * m.lanes / rounds, rounds);
      e.region(all_blocks * chunks * panels * std::max<int64_t>(chunk / scratch.kPackedChannels, 1), shared_u);
      e.held_floats += round_blocks * block_u;
    }
    if (plan.shares_input) {
      work.move(4 * all_v, blocks * t.phases);
      shared_v.move(4 * all_v, t.phases);
      e.region(count * chunks * p.groups, shared_v);
      e.held_floats += all_v;
    }
    e.main_region(round_blocks * count, work, rounds);
    e.serial.tilings += t.phases * (t.planes * t.branches + kPhasePlanes);
    e.handicap = t.handicap();
    return plan;
  };
  // It starts at sums of 128 terms, and at a box whose planes take half of the cache.
  const int chunk = chunk_sizes.below(std::min(std::max(128.0 / t.branches, 32.0), t.longest_sum / t.branches));
  const double room =
      s.cache / 2 / (t.planes * (t.branches * chunk_sizes[chunk] / terms_per_word(t.format) + m.panel()));
  const Search::Point sizes{boxes.size(), chunk_sizes.size(), block_sizes.size(), 2};
  s.explore(sizes, {boxes.below(std::min(room, all_tiles / (4 * m.threads))), chunk, sizes[2], 1}, estimate,
            &starts[0]);
  if (all_tiles > kFewBoxes * kMostTiles) return;
  shares_u = false;
  const int box = boxes.below(std::max(all_tiles / 4, 2 * room));
  s.explore(sizes, {box, chunk, block_sizes.below(p.results() / (2 * m.threads)), 1}, estimate, &starts[1]);
}

void search_weight_gradient(Search& s, const Tile& t, Starts& starts) {
  const Problem& p = s.p;
  const Machine& m = s.m;
  const double vectors = m.vectors(p.results()), y_pixels = t.outputs / t.planes * t.area, rows = p.x_channels * t.fold;
  const Work guarding = witness_work(s, t.amplification);
  const Candidates x_blocks = input_blocks(s, t), y_blocks = result_blocks(s);
  BoxCandidates boxes(p.batch, t.axes(), {8, 16, 32, 48, 64, 128, 256});

  for (const bool shares : {false, true}) {
    const auto estimate = [&](const Search::Point& at, Estimate& e) -> std::optional<Plan> {
      const Cut& cut = *boxes.at(at[1]);
      const int64_t of_x = x_blocks[at[2]], of_y = y_blocks[at[3]], count = cut.count;
      const int64_t x_cuts = ceil_div(p.inputs(), of_x), y_cuts = ceil_div(p.results(), of_y);
      const int64_t blocks = p.groups * x_cuts * y_cuts;
      Plan plan{t.format, cut.box, of_x, of_y, "", t.tiles()};
      const WinogradGradientScratch scratch(plan, m, t.counts(cut));
      const double u = scratch.sums.floats, v = scratch.v.floats, z = scratch.z.floats;
      if (u > 3 * s.cache || v + z > 3 * s.cache || cut.points > t.longest_sum) return {};
      const double floats = 1.0 * p.taps() * of_x * of_y;
      const double all_v = v * count * p.groups * x_cuts, all_z = z * count * p.groups * y_cuts;
      // The last axis shares x, both or y.
      const bool shares_v = shares && at[4] < 2 && y_cuts > 1, shares_z = shares && at[4] > 0 && x_cuts > 1;
      // What does not fit a core's own cache competes for the shared one.
      const double unshared = u + !shares_v * v + !shares_z * z;
      if (std::max(shares_v * all_v + shares_z * all_z, m.threads * (unshared - s.cache)) > kMostSharedFloats)
        return {};
      plan.parts = parts_for(m, blocks, floats, count, at[0]);
      plan.shares_input = shares_v;
      plan.shares_y = shares_z;
      if (shares_v && plan.parts == 1) {
        // Where the blocks alone give each thread several tasks, x is shared a few blocks at a time.
        const int64_t round_blocks =
            std::max<int64_t>(ceil_div(4 * m.threads, y_cuts), m.threads * s.cache / (v * count));
        plan.rounds = std::max<int64_t>(p.groups * x_cuts / round_blocks, 1);
      }

      Work work(s), shared_v(s), shared_z(s);
      Work &making_v = shares_v ? shared_v : work, &making_z = shares_z ? shared_z : work;
      const double x_reads = shares_v ? p.groups * x_cuts : blocks, y_reads = shares_z ? p.groups * y_cuts : blocks;
      making_v.stage(s.x, cut.all_pixels, cut.all_rows, x_reads, of_x);
      making_v.move(s.x.bytes, shares_v ? 1 : y_cuts);
      making_v.measured += cut.all_pixels * m.vectors(p.x_channels);
      t.count_operand(x_reads * t.inputs, m.vectors(of_x * t.fold), making_v);
      making_z.stage(s.y, y_pixels, y_pixels / (cut.box.size[2] * plan.tiles.m[2]), y_reads, of_y);
      making_z.move(s.y.bytes, shares_z ? 1 : x_cuts);
      making_z.measured += s.y.pixels * m.vectors(p.y_channels);
      t.count_operand(y_reads * t.outputs, m.vectors(of_y), making_z);
      t.count_products(t.products * rows, count * t.filters * rows, of_x * t.fold, y_cuts * ceil_div(of_y, m.panel()),
                       vectors, work);
      work.filtered += t.filters * rows * vectors * plan.parts * t.steps;
      work.spill(unshared + scratch.staged.floats, 2 * unshared * s.per_lane * count * blocks);
      for (int64_t round = 0; round < plan.rounds && shares_v; round++) {
        work.move(4 * all_v / plan.rounds, y_cuts);
        shared_v.move(4 * all_v / plan.rounds);
      }
      if (shares_v) e.region(count * x_reads, shared_v);
      if (shares_z) {
        work.move(4 * all_z, x_cuts);
        shared_z.move(4 * all_z);
        e.region(count * y_reads, shared_z);
      }
      e.region(witness_tasks(p), guarding);
      e.weight_regions(plan.parts, blocks, floats, work, of_x);
      e.serial.regions += 2 * (plan.rounds - 1);
      e.serial.tilings += t.planes * t.branches + kPhasePlanes;
      e.held_floats += shares_v * all_v / plan.rounds + shares_z * all_z + m.threads * unshared;
      e.handicap = t.handicap();
      return plan;
    };
    if (shares && std::min(t.inputs * p.x_channels, t.outputs * p.y_channels) > kMostSharedFloats) break;
    // It starts at a block of sums that is about square. If the operands are shared it can be small, and the boxes
    // long.
    const double room = s.cache / (shares ? 2 : 0.7) / (t.planes * t.branches * t.fold);
    const int of_x = x_blocks.below(std::sqrt(room) * 1.4), of_y = y_blocks.below(room / x_blocks[of_x]);
    s.explore({kPartChoices, boxes.size(), x_blocks.size(), y_blocks.size(), shares ? 3 : 1},
              {shares ? 0 : kLikelyParts, boxes.below(shares ? 128 : 48), of_x, of_y, 1}, estimate, &starts[shares]);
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
  if (p.groups > 1 && std::max(p.inputs(), p.results()) < 8) return "the groups are too narrow to gain by transforms";
  return nullptr;
}

void search_winograd(Search& s) {
  // A rough cost leaves out staging and memory. On random layers, the best plans cost this many times as much or more.
  constexpr double kLeastOverRough = 1.4;
  const Problem& p = s.p;
  if (winograd_obstacle(p)) return;
  const TileChoice choice(s);
  // Paired products are not offered. A plane's GEMM is too small to repay their scaling, and took 1.4 times as long.
  for (const Format format : {Format::int16, Format::f32}) {
    // Transforms leave int16 too little room under the limit for TF32.
    if (!s.allows(format) || (is_scaled(format) && (p.precision != Precision::bf16 || p.inputs() % 2))) continue;
    Starts starts;
    for (const Tile& tile : choice.best(format)) {
      if (!s.has_room_for(tile.rough * p.groups / tile.handicap() * (p.has_uneven_channels ? 1 : kLeastOverRough)))
        continue;
      (p.pass == Pass::weight_gradient ? search_weight_gradient : search_gather)(s, tile, starts);
    }
  }
}

}  // namespace mkldnn_ext::kernels
