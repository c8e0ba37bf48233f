// Winograd's forward pass and input gradient. With V = B^T x and U = G w, the results are A^T (V U): one GEMM for each
// plane, on a box of tiles that stays in cache. A task is one box for one block of result channels:
//
//   for each chunk of the input's channels: stage it, and make V
//     for each panel: make U, and add each plane's product to M
//       at the last chunk: write A^T M, without the results that fail the guard, and compute those directly
//
// A plan may share V or U between the threads. The guard measures a box as it is staged, and the weights as they are
// packed.
#pragma once

#include "kernels/conv/driver.h"
#include "kernels/conv/guards/repair.h"
#include "kernels/conv/winograd/filters.h"

namespace mkldnn_ext::kernels::TIER {

// What the phases of a pass have in common.
struct WinogradPass {
  const Epilogue& epilogue;
  const WeightProfile& profile;
  std::vector<float> penalties = {};  // of each panel's weights, which the first phase finds
};

// One phase of the results. Its boxes are numbered from `first_box` in the epilogue.
class WinogradPhase final : public BoxKernel {
 public:
  WinogradPhase(const Convolution& conv, const Plan& plan, const Tiling& tiling, WinogradPass& pass, int64_t first_box)
      : BoxKernel(conv, plan), tiling_(tiling), pass_(pass), first_box_(first_box) {}

  // The first phase returns false before its first product, if a sample says that the repairs would exceed the budget.
  bool run() {
    const int64_t boxes = reader_.boxes.count(), blocks = conv_.groups * blocks_;
    const bool is_first = pass_.penalties.empty();
    if (is_first && repairs_cost_too_much(pass_.profile.likely_penalty(), 1)) return false;
    if (is_first) weight_sums_.emplace(pass_.profile, plan_.shares_weights ? channel_pieces_ : boxes, results_);
    pass_.penalties.resize(blocks * panels_);
    if (plan_.shares_input) share_v();
    // U is several times larger than the weights, so it is shared a part at a time.
    if (plan_.shares_weights) shared_u_ = Scratch(ceil_div(blocks, plan_.rounds) * chunks_ * panels_ * u_floats_);
    for (int64_t round = 0; round < plan_.rounds; round++) {
      round_ = share(blocks, plan_.rounds, round);
      if (plan_.shares_weights) share_u();
      if (plan_.shares_weights && is_first && round == 0 && has_costly_panels()) return false;
      run_tasks({reader_.boxes, writer_.boxes, blocks, layout_.floats}, round_.count * boxes,
                [&](int64_t task) { return Place{task % boxes, round_.first + task / boxes}; });
    }
    return true;
  }

 private:
  // Blocks and chunks count over all groups. The channels of a panel or a chunk count within their group.
  int64_t group_of(int64_t block) const { return block / blocks_; }
  Range chunk(int64_t i) const { return piece(inputs_, plan_.input_block, i % chunks_); }
  Range panel(int64_t block, int64_t p) const {
    return piece_of(piece(results_, plan_.result_block, block % blocks_), width_, p);
  }
  Range channels_of(int64_t i) const { return {i / chunks_ * inputs_ + chunk(i).first, chunk(i).count}; }
  Range writes(int64_t block) const override {
    const Range in_group = piece(results_, plan_.result_block, block % blocks_);
    return {group_of(block) * results_ + in_group.first, in_group.count};
  }
  int64_t vectors(Range channels) const { return ceil_div(channels.count * tiling_.fold, kLanes); }

  // If that share of the panels has that penalty.
  bool repairs_cost_too_much(float penalty, double share) const {
    return 2 * share > conv_.budget.repairs && share * repair_.sampled_cost(limit_ / penalty) > conv_.budget.repairs;
  }

  // Whether filters that the sample has missed change its verdict.
  bool has_costly_panels() const {
    const std::span penalties(pass_.penalties.data(), round_.count * panels_);
    const double odd = std::ranges::count_if(penalties, [&](float p) { return p > 2 * pass_.profile.sampled_penalty; });
    return repairs_cost_too_much(std::ranges::max(penalties), odd / penalties.size());
  }

  // A task that packs its own weights has to judge them too.
  float penalty_of(const Place& place, int64_t p) const {
    float& known = pass_.penalties[place.block * panels_ + p];
    if (!weight_sums_ || plan_.shares_weights) return known;
    const float penalty = weight_sums_->penalty(group_of(place.block), panel(place.block, p), {place.box, 1});
    if (place.box == 0) known = penalty;
    return penalty;
  }

  // Each chunk of each box has its V, and then the guard's sums.
  void share_v() {
    const int64_t chunks = conv_.groups * chunks_, count = reader_.boxes.count() * chunks;
    shared_v_ = Scratch(count * shared_floats_);
    parallel_tasks(plan_.threads, count, layout_.reading, [&](int64_t task, float* scratch) {
      Lookahead& ahead = thread_lookaheads()[0];
      ahead.clear();
      reader_.boxes.look_ahead(input_, (task + 1) / chunks, channels_of((task + 1) % chunks), ahead);
      ahead.pace(reader_.work(tiling_.box.points(), vectors(chunk(0))));
      float *const v = shared_v_.data() + task * shared_floats_, *const sums = v + planes_ * layout_.v_plane;
      fill(sums, 0, layout_.guard_sums);
      make_v(reader_.boxes[task / chunks], channels_of(task % chunks), scratch, v, sums, ahead);
    });
  }

  void share_u() const {
    const int64_t count = round_.count * chunks_ * panels_;
    parallel_tasks(threads_for(0.5 * count * u_floats_, plan_.threads), count * pieces_, layout_.packing,
                   [&](int64_t task, float* scratch) {
                     const int64_t unit = task / pieces_;
                     make_u({0, round_.first + unit / panels_ / chunks_}, unit / panels_ % chunks_, unit % panels_,
                            task % pieces_, scratch, shared_u_.data() + unit * u_floats_);
                   });
    const int64_t judged = weight_sums_ ? round_.count * panels_ : 0;
    parallel_tasks(threads_for(0.5 * judged * channel_pieces_ * taps_ * width_, plan_.threads), judged, 0,
                   [&](int64_t task, float*) {
                     const int64_t block = round_.first + task / panels_;
                     pass_.penalties[round_.first * panels_ + task] =
                         weight_sums_->penalty(group_of(block), panel(block, task % panels_), {0, channel_pieces_});
                   });
  }

  // Makes V, and adds the box's pixels to the guard's sums.
  void make_v(const Box& box, Range channels, float* staged, float* v, float* sums, Lookahead& ahead) const {
    reader_.boxes.stage(input_, box, channels, staged);
    const float* const shares = pass_.profile.shares(0) + channels.first;
    if (is_guarded_) contrast_.measure(staged, layout_.pitch, box, channels.count, shares, sums);
    const int64_t count = vectors(channels), length = count * kLanes, to_vector = layout_.v_vector;
    if (!is_scaled(plan_.format))
      return reader_.read(staged, box, count, v, {count * to_vector, kLanes, to_vector}, ahead);
    // The rows that are quantized together are a tile's planes or, if there is only one, neighbouring tiles.
    const int64_t run = planes_ > 1 ? 1 : layout_.kQuantizedTiles, words = block_words(plan_.format);
    float* const rows = staged + layout_.staged;
    int64_t tile = 0;
    reader_.boxes.for_rows(box, [&](const Point& row) {
      for_blocks({0, box.axis[2].count}, run, [&](Range tiles) {
        const float* const first = staged + row.staged + tiles.first * reader_.boxes.point_stride(2);
        reader_.read(first, tiles.count, count, rows, {length, layout_.row, kLanes}, ahead);
        quantize_rows(plan_.format, rows, layout_.row, planes_ * tiles.count, branches_ * length,
                      {v + tile * words, planes_ > 1 ? layout_.v_plane : words, to_vector, v + layout_.v_units + tile,
                       planes_ > 1 ? layout_.v_plane : 1});
        tile += tiles.count;
      });
    });
  }

  // Makes one piece of a panel's U for chunk i: a few channels or, in a scaled format, one vector of lanes.
  void make_u(const Place& place, int64_t i, int64_t p, int64_t index, float* packed, float* u) const {
    const bool scaled = is_scaled(plan_.format);
    const Range all_lanes = panel(place.block, p), all_channels = chunk(i);
    const Range lanes = scaled ? piece_of(all_lanes, kLanes, index) : all_lanes;
    const Range channels = scaled ? all_channels : piece_of(all_channels, piece_channels_, index);
    if (lanes.count == 0 || channels.count == 0) return;
    const int64_t width = round_up(all_lanes.count, kLanes), pitch = scaled ? kLanes : width;
    const WeightPanel source = filters_of(conv_, group_of(place.block), lanes, channels);
    pack_panel(source.weights, taps_, source.lanes, channels, packed, pitch);
    if (const int64_t number = scaled ? i : i * pieces_ + index; weight_sums_) {
      weight_sums_->add(packed, pitch, group_of(place.block), lanes, channels,
                        plan_.shares_weights ? number : place.box, !plan_.shares_weights && number > 0);
    }
    if (!scaled) {
      return filters_.to_planes(packed, channels.count * width, u + (channels.first - all_channels.first) * width,
                                layout_.u_plane, all_channels.count * tiling_.fold * width);
    }
    const Vec size = largest_magnitudes(packed, kLanes, taps_ * channels.count);
    float* const columns = packed + layout_.packing - planes_ * layout_.column;
    filters_.to_planes(packed, channels.count * kLanes, columns, layout_.column, channels.count * kLanes);
    for (int64_t plane = 0; plane < planes_; plane++) {
      float* const to = u + plane * layout_.u_plane + index * kLanes;
      const float* const column = columns + plane * layout_.column;
      store(to + layout_.u_units,
            quantize_column(plan_.format, column, kLanes, branches_ * channels.count, size, to, width).unit);
    }
  }

  // Repeats the first plane's GEMM for each plane. A branch of V has that many `vectors`.
  void multiply_planes(const Task& task, Gemm<BlockRows> g, int64_t vectors, bool fetches_v) const {
    thread_local std::vector<Segment> thread_segments;
    std::vector<Segment>& segments = thread_segments;  // each use of a thread_local is a call
    if (fetches_u_ || fetches_v) g.soon = &task.soon;
    for (int64_t plane = 0; plane < planes_; plane++) {
      if (plane == 0 || branches_ > 1) {
        segments.clear();
        for (const int64_t branch : filters_.branches_of(plane))
          segments.push_back({branch * vectors * g.a.step, branch * g.sum.length * g.b.step});
        g.sum.segments = segments;
      }
      if (g.soon) {
        g.soon->clear();
        if (fetches_u_) g.soon->add(g.b.words + layout_.u_plane, layout_.u_plane * sizeof(float));
        if (fetches_v) g.soon->add(g.a.words + layout_.v_plane, layout_.v_plane * sizeof(float));
        g.soon->pace(1.0 * g.a.count * g.sum.length * segments.size() * g.b.step / kLanes);
      }
      g.a.scales = {g.a.words + layout_.v_units};
      g.b.scales = {g.b.words + layout_.u_units};
      gemm(g);
      g.a.words += layout_.v_plane;
      g.b.words += layout_.u_plane;
      g.c.values += layout_.m_plane;
    }
  }

  // It stages and looks ahead chunk by chunk.
  void stage(const Task&) const override {}
  void look_ahead(const Task&) const override {}

  void look_ahead_of_chunk(const Task& task, int64_t i) const {
    const auto [box, block] = task.place;
    const int64_t next = (i + 1) % chunks_, tiles = task.box.points();
    task.ahead.clear();
    if (!plan_.shares_input)
      reader_.boxes.look_ahead(input_, box + !next, channels_of(group_of(block) * chunks_ + next), task.ahead);
    if (!plan_.shares_weights && next) {
      const WeightPanel source =
          filters_of(conv_, group_of(block), {panel(block, 0).first, writes(block).count}, chunk(next));
      TIER::look_ahead(source.weights, taps_, source.lanes, source.rows, task.ahead);
    }
    if (!next) pass_.epilogue.look_ahead(writer_.boxes, box + 1, writes(block), task.ahead);
    const double terms = volume(tiling_.each(&TiledAxis::products)) * plan_.words(chunk(i).count * tiling_.fold);
    task.ahead.pace(terms * tiles * kRegisters.vectors(writes(block).count) +
                    (plan_.shares_input ? 0 : reader_.work(tiles, vectors(chunk(i)))));
  }

  void compute(const Task& task) const override {
    float *const m = layout_.products.in(task.scratch), *const other = layout_.other.in(task.scratch);
    float* const guard = layout_.guard.in(task.scratch);
    const auto [box, block] = task.place;
    const int64_t group = group_of(block), sample = reader_.boxes.origin(task.box.samples.first).first;
    fill(guard, 0, layout_.guard_sums);
    Repair::Failures failures;
    for (int64_t i = 0; i < chunks_; i++) {
      const bool is_last = i + 1 == chunks_;
      look_ahead_of_chunk(task, i);
      float* v = layout_.v.in(task.scratch);
      if (plan_.shares_input) {
        v = shared_v_.data() + ((box * conv_.groups + group) * chunks_ + i) * shared_floats_;
        for (int64_t j = 0; j < layout_.guard_sums; j += kLanes)
          add_to(guard + j, load(v + planes_ * layout_.v_plane + j));
      } else {
        make_v(task.box, channels_of(group * chunks_ + i), chunks_ == 1 ? m : other, v, guard, task.ahead);
      }
      if (is_guarded_ && is_last) contrast_.rate(task.box, guard);

      for (int64_t p = 0; panel(block, p).count; p++) {
        const Range lanes = piece_of(writes(block), width_, p);
        float* u = layout_.u.in(task.scratch);
        if (plan_.shares_weights)
          u = shared_u_.data() + (((block - round_.first) * chunks_ + i) * panels_ + p) * u_floats_;
        for (int64_t j = 0; j < pieces_ && !plan_.shares_weights; j++) make_u(task.place, i, p, j, other, u);
        if (is_guarded_ && is_last)
          repair_.find(contrast_, task.box, group, guard, limit_ / penalty_of(task.place, p), failures);
        float* const products = m + (chunks_ > 1 ? p : 0) * planes_ * layout_.m_plane;
        const Gemm<BlockRows> first_plane{.format = plan_.format,
                                          .a = {v, task.box.points(), layout_.v_vector},
                                          .b = {u, lanes.count, round_up(lanes.count, kLanes)},
                                          .c = {products, i > 0},
                                          .sum = {plan_.words(chunk(i).count * tiling_.fold)},
                                          .ahead = &task.ahead};
        if (!failures.is_whole_box)
          multiply_planes(task, first_plane, vectors(chunk(i)), fetches_v_ || (plan_.shares_input && p == 0));
        if (!is_last) continue;
        PanelWriter output(pass_.epilogue, first_box_ + box, sample, lanes);
        if (!failures.is_whole_box) writer_.write(products, task.box, failures.left_out(), output, other);
        repair_.compute(failures, group, repair_weights_, block * panels_ + p, output);
        output.finish();
      }
    }
  }

  const Tiling& tiling_;
  WinogradPass& pass_;
  const int64_t first_box_;
  const Filters filters_{conv_.window, tiling_};
  const WinogradScratch layout_{plan_, kRegisters, tiling_.counts(conv_.window), inputs_};
  const int64_t planes_ = tiling_.planes(), branches_ = tiling_.branches();
  const int64_t chunks_ = ceil_div(inputs_, plan_.input_block), blocks_ = ceil_div(results_, plan_.result_block);
  const int64_t panels_ = layout_.panels, width_ = layout_.width, u_floats_ = planes_ * layout_.u_plane;
  const int64_t shared_floats_ = planes_ * layout_.v_plane + layout_.guard_sums;

  // The pieces in which U is made. If it is shared, they are small enough to keep all threads busy.
  const int64_t wanted_channels_ =
      plan_.shares_weights ? conv_.groups * blocks_ * panels_ * inputs_ / plan_.rounds / plan_.threads : inputs_;
  const int64_t piece_channels_ =
      tiling_.fold > 1 ? inputs_ : std::clamp<int64_t>(wanted_channels_, 2, layout_.kPackedChannels);
  const int64_t pieces_ = is_scaled(plan_.format) ? width_ / kLanes : ceil_div(plan_.input_block, piece_channels_);
  const int64_t channel_pieces_ =
      is_scaled(plan_.format) ? chunks_ : (chunks_ - 1) * pieces_ + ceil_div(chunk(chunks_ - 1).count, piece_channels_);

  const TileReader reader_{Carried::input, input_.batch, tiling_, layout_.pitch,
                           is_scaled(plan_.format) ? layout_.row : layout_.v_plane};
  const TileWriter writer_{pass_.epilogue, tiling_, layout_.m_plane};
  const bool fetches_u_ = kPrefetchesAllPlanes && plan_.shares_weights &&
                          chunks_ * panels_ * u_floats_ + layout_.v.floats + layout_.products.floats > cache_floats();
  const bool fetches_v_ = (kPrefetchesAllPlanes || plan_.shares_input) &&
                          planes_ * layout_.v_plane > cache_floats() / 2;

  // An f32 phase of one plane has no transforms, and needs no guard.
  const bool is_guarded_ = planes_ > 1 || is_scaled(plan_.format);
  const float limit_ = contrast_limit(plan_.format, branches_* plan_.input_block* tiling_.fold, conv_.precision);
  const TileNoise noise_{tiling_};
  const Contrast contrast_{tiling_, noise_, writer_, input_.batch, tiling_.box};
  const Repair repair_{conv_, tiling_, noise_, writer_, pass_.profile};
  const PackedWeights repair_weights_ =
      PackedWeights::on_demand({conv_.groups * blocks_ * panels_, taps_, inputs_, width_}, [this](int64_t i) {
        return filters_of(conv_, group_of(i / panels_), panel(i / panels_, i % panels_), {0, inputs_});
      });
  std::optional<WeightProfile::Sums> weight_sums_;

  Range round_{};  // the blocks whose U is shared
  Scratch shared_v_, shared_u_;
};

struct WinogradGather {
  const Convolution& conv;
  const Plan& plan;

  Verdict run() const {
    const WeightProfile profile(conv);
    if (profile.sampled_penalty == kInfinity) return Verdict::unfit_weights;
    const std::vector<Tiling> phases =
        tilings(Gather(conv.window, conv.result.size, conv.backward()), plan.tiles, plan.box);
    std::vector<int64_t> first_boxes{0};
    for (const Tiling& tiling : phases)
      first_boxes.push_back(first_boxes.back() + tiling.box.count(conv.result.batch, tiling.input_axes()));
    const Epilogue epilogue(conv, first_boxes.back(), residues_of(phases[0].input_axes()) % plan.box.samples == 0);
    WinogradPass pass{epilogue, profile};
    // The phase with the largest tiles goes first, since it is the likeliest to fail.
    const size_t largest = std::ranges::max_element(phases, {}, &Tiling::planes) - phases.begin();
    for (size_t turn = 0; turn < phases.size(); turn++) {
      const size_t i = (largest + turn) % phases.size();
      if (!WinogradPhase(conv, plan, phases[i], pass, first_boxes[i]).run()) return Verdict::unfit_values;
    }
    epilogue.finish();
    return Verdict::done;
  }
};

}  // namespace mkldnn_ext::kernels::TIER
