// Winograd's forward pass and input gradient. With V = B^T x and U = G w, the results are A^T (V U): one GEMM for each
// plane, on a box of tiles that stays in cache. A task is one box for one block of result channels, and takes the
// reduced channels a chunk at a time. It makes V and U as it goes, unless the plan shares them.
//
// On the way each task rates its box, and the weights are judged while they are packed. The task leaves out the results
// that fail the guard, and computes them directly (guards/repair.h).
#pragma once

#include "kernels/conv/guards/repair.h"
#include "kernels/conv/winograd/filters.h"
#include "kernels/conv/winograd/quantize.h"
#include "kernels/gemm/microkernel.h"

namespace mkldnn_ext::kernels::TIER {

// One phase of the results. Its boxes are numbered from `first_box` in the epilogue.
class WinogradGather {
 public:
  WinogradGather(const Convolution& conv, bool backward, const WinogradPlan& plan, const Tiling& tiling,
                 const Epilogue& epilogue, const WeightProfile& profile, int64_t first_box)
      : conv_(conv),
        plan_(plan),
        tiling_(tiling),
        epilogue_(epilogue),
        profile_(profile),
        backward_(backward),
        first_box_(first_box) {}

  // The first phase finds the penalty of each panel's weights, and the others are given them. It returns false before
  // its first product if a sample of the tiles says that another plan would be faster.
  bool run(std::vector<float>& penalties) {
    const bool may_give_up = penalties.empty() && !plan_.forced;
    if (may_give_up && repairs_cost_too_much(likely_penalty(), 1)) return false;
    const int64_t boxes = reader_.boxes.count(), chunks = conv_.groups * chunks_;
    if (penalties.empty()) weight_sums_.emplace(profile_, plan_.shares_weights ? channel_pieces_ : boxes, results_);
    penalties.resize(conv_.groups * blocks_ * panels_);
    penalties_ = penalties;
    if (plan_.shares_input) {
      shared_v_ = Scratch(boxes * chunks * shared_floats_);
      parallel_tasks(plan_.threads, boxes * chunks, layout_.reading, [&](int64_t task, float* scratch) {
        thread_local Lookahead ahead;
        ahead.clear();
        reader_.boxes.look_ahead(from_, (task + 1) / chunks, channels_of((task + 1) % chunks), ahead);
        ahead.pace(reader_.work(tiling_.box.points(), vectors_));
        float *const v = shared_v_.data() + task * shared_floats_, *const sums = v + planes_ * v_plane_;
        fill(sums, 0, layout_.guard_sums);
        read(task / chunks, channels_of(task % chunks), scratch, v, rates_ ? sums : nullptr, ahead);
      });
    }
    // Transformed weights are several times larger than the weights, so they exist a part at a time.
    const int64_t blocks = conv_.groups * blocks_, block_floats = chunks_ * panels_ * planes_ * u_plane_;
    if (plan_.shares_weights) shared_u_ = Scratch(ceil_div(blocks, plan_.rounds) * block_floats);
    for (int64_t part = 0; part < plan_.rounds; part++) {
      const Range own = share(blocks, plan_.rounds, part);
      const int64_t units = plan_.shares_weights ? own.count * chunks_ * panels_ : 0;
      const int64_t threads = threads_for(0.5 * units * planes_ * u_plane_, plan_.threads);
      parallel_tasks(threads, units * pieces_, layout_.packing, [&](int64_t task, float* scratch) {
        const int64_t unit = task / pieces_;
        transform_weights(own.first + unit / panels_ / chunks_, unit / panels_ % chunks_, unit % panels_,
                          task % pieces_, 0, scratch, shared_u_.data() + unit * planes_ * u_plane_);
      });
      if (weight_sums_ && plan_.shares_weights) judge_shared_weights(own);
      if (may_give_up && plan_.shares_weights && part == 0 && has_costly_panels(own)) return false;
      parallel_tasks(plan_.threads, own.count * boxes, layout_.floats, [&](int64_t task, float* scratch) {
        const float* const u = plan_.shares_weights ? shared_u_.data() + task / boxes * block_floats : nullptr;
        run_task(own.first + task / boxes, task % boxes, u, scratch);
      });
    }
    return true;
  }

 private:
  // In trained networks, the worst filter of a panel has about a quarter more than the worst of the sample.
  float likely_penalty() const {
    return profile_.sampled_penalty * (results_ > WeightProfile::kSampledFilters ? 1.25f : 1);
  }

  // If that share of the panels has that penalty.
  bool repairs_cost_too_much(float penalty, double share) const {
    const double budget = repair_budget(tiling_, plan_.product);
    return 2 * share > budget && share * repair_.sampled_cost(limit_ / penalty) > budget;
  }

  // Whether filters that the sample has missed change its verdict.
  bool has_costly_panels(Range blocks) const {
    const std::span own = penalties_.subspan(blocks.first * panels_, blocks.count * panels_);
    const double count =
        std::ranges::count_if(own, [&](float penalty) { return penalty > 2 * profile_.sampled_penalty; });
    return repairs_cost_too_much(std::ranges::max(own), count / own.size());
  }

  void judge_shared_weights(Range blocks) const {
    const int64_t count = blocks.count * panels_, sums = channel_pieces_ * volume(conv_.window.kernel) * width_;
    parallel_tasks(threads_for(0.5 * count * sums, plan_.threads), count, 0, [&](int64_t task, float*) {
      const int64_t block = blocks.first + task / panels_, p = task % panels_;
      penalties_[block * panels_ + p] = weight_sums_->penalty(block / blocks_, panel(block, p), {0, channel_pieces_});
    });
  }

  // A task that packs its own weights has to judge them too.
  float penalty_of(int64_t block, int64_t p, int64_t box) const {
    if (!weight_sums_ || plan_.shares_weights) return penalties_[block * panels_ + p];
    const float penalty = weight_sums_->penalty(block / blocks_, panel(block, p), {box, 1});
    if (box == 0) penalties_[block * panels_ + p] = penalty;
    return penalty;
  }

  bool quantized() const { return plan_.product == Product::int16; }
  int64_t words(int64_t channels) const { return plan_.words(channels * filters_.fold); }
  int64_t vectors(Range c) const { return ceil_div(c.count * filters_.fold, kLanes); }

  // Within a group.
  Range chunk(int64_t i) const { return piece(reduced_, plan_.chunk, i); }
  Range results_of(int64_t block) const { return piece(results_, plan_.results, block % blocks_); }
  Range panel(int64_t block, int64_t p) const {
    return overlap(results_of(block), {results_of(block).first + p * width_, width_});
  }
  // For chunks counted over all groups.
  Range channels_of(int64_t i) const {
    return {i / chunks_ * reduced_ + chunk(i % chunks_).first, chunk(i % chunks_).count};
  }

  // Makes V, [plane][branch][vector][tile][channel]. With int16, each plane ends in the tiles' units. If it is given
  // the guard's sums, it adds the box's pixels to them.
  void read(int64_t index, Range c, float* staged, float* v, float* sums, Lookahead& ahead) const {
    const Box box = reader_.boxes[index];
    reader_.boxes.stage(from_, box, c, staged);
    if (sums) contrast_.measure(staged, reader_.boxes.strides()[2], box, c.count, profile_.shares(0) + c.first, sums);
    const int64_t count = vectors(c), length = count * kLanes;
    if (!quantized()) return reader_.read(staged, box, count, v, {count * v_vector_, kLanes, v_vector_}, ahead);
    float* const rows = staged + layout_.staged;
    constexpr int64_t kWords = block_words(Product::int16);
    if (planes_ > 1) {
      return reader_.boxes.for_points(box, [&](int64_t tile, const Point& point) {
        reader_.read(staged + point.staged, 1, count, rows, {length, 0, kLanes}, ahead);
        quantize_rows(rows, layout_.row, planes_, branches_ * length, v + tile * kWords, v_plane_, v_vector_,
                      v + v_units_ + tile, v_plane_);
      });
    }
    const int64_t step = reader_.boxes.point_stride(2);
    int64_t tile = 0;
    reader_.boxes.for_rows(box, [&](const Point& row) {
      for_blocks({0, box.axis[2].count}, WinogradScratch::kQuantizedTiles, [&](Range own) {
        const float* const first = staged + row.staged + own.first * step;
        if (branches_ > 1) reader_.read(first, own.count, count, rows, {length, layout_.row, kLanes}, ahead);
        quantize_rows(branches_ > 1 ? rows : first, branches_ > 1 ? layout_.row : step, own.count, branches_ * length,
                      v + tile * kWords, kWords, v_vector_, v + v_units_ + tile, 1);
        tile += own.count;
      });
    });
  }

  // Makes one piece of a panel's U: a few channels or, with int16, one vector of lanes. Then each plane ends in the
  // lanes' units. `box` is that of the task, unless the weights are shared.
  void transform_weights(int64_t block, int64_t i, int64_t p, int64_t index, int64_t box, float* packed,
                         float* u) const {
    const auto [weights, first_row] = profile_.weights_of(block / blocks_);
    const Range k = panel(block, p), c = chunk(i);
    const Range own = quantized() ? piece(k.count, kLanes, index) : piece(c.count, piece_channels_, index);
    if (k.count == 0 || own.count <= 0) return;
    const int64_t taps = volume(conv_.window.kernel), width = round_up(k.count, kLanes);
    const auto pack = [&](Range filters, Range channels, int64_t pitch, int64_t number) {
      pack_panel(weights, taps, {first_row + filters.first, filters.count}, channels, packed, pitch);
      if (!weight_sums_) return;
      weight_sums_->add(packed, pitch, block / blocks_, filters, channels, plan_.shares_weights ? number : box,
                        !plan_.shares_weights && number > 0);
    };
    if (!quantized()) {
      pack(k, {c.first + own.first, own.count}, width, i * pieces_ + index);
      return filters_.to_planes(packed, own.count * width, u + own.first * width, u_plane_, words(c.count) * width);
    }
    pack({k.first + own.first, own.count}, c, kLanes, i);
    Vec most{};
    for (int64_t j = 0; j < taps * c.count; j++) most = max(abs(load(packed + j * kLanes)), most);
    float* const columns = packed + layout_.packing - planes_ * layout_.column;
    filters_.to_planes(packed, c.count * kLanes, columns, layout_.column, c.count * kLanes);
    for (int64_t plane = 0; plane < planes_; plane++) {
      float* const to = u + plane * u_plane_ + own.first;
      store(to + layout_.u_units,
            quantize_column(columns + plane * layout_.column, kLanes, branches_ * c.count, most, to, width));
    }
  }

  // Repeats the first plane's GEMM for each plane. A branch of V has that many `vectors`.
  void multiply_planes(Gemm g, int64_t vectors, bool accumulates, bool fetches_v) const {
    thread_local std::vector<Segment> own_segments;
    thread_local Lookahead next_plane;
    std::vector<Segment>& segments = own_segments;  // each use of a thread_local is a call
    segments.resize(branches_);
    g.segments = segments.data();
    if (fetches_u_ || fetches_v) g.next_plane = &next_plane;
    for (int64_t plane = 0; plane < planes_; plane++, g.a += v_plane_, g.b += u_plane_, g.c += m_plane_) {
      if (plane == 0 || branches_ > 1) {
        g.segment_count = 0;
        for (const int64_t branch : filters_.branches_of(plane))
          segments[g.segment_count++] = {branch * vectors * v_vector_, branch * g.length * g.b_step};
      }
      if (g.next_plane) {
        g.next_plane->clear();
        if (fetches_u_) g.next_plane->add(g.b + u_plane_, u_plane_ * sizeof(float));
        if (fetches_v) g.next_plane->add(g.a + v_plane_, v_plane_ * sizeof(float));
        g.next_plane->pace(1.0 * g.rows * g.length * g.segment_count * g.b_step / kLanes);
      }
      g.row_units = g.a + v_units_, g.lane_units = g.b + layout_.u_units, g.start = accumulates ? g.c : nullptr;
      gemm<Layout::blocks>(g);
    }
  }

  void run_task(int64_t block, int64_t index, const float* shared_u, float* scratch) const {
    float *const own_v = layout_.v.in(scratch), *const own_u = layout_.u.in(scratch);
    float *const m = layout_.products.in(scratch), *const other = layout_.other.in(scratch);
    const Box box = reader_.boxes[index];
    const int64_t group = block / blocks_, tiles = box.points();
    float* const sums = rates_ ? layout_.guard.in(scratch) : nullptr;
    if (sums) fill(sums, 0, layout_.guard_sums);
    Repair::Failures failures;
    const Range written{group * results_ + results_of(block).first, results_of(block).count};
    thread_local Lookahead later;
    for (int64_t i = 0; i < chunks_; i++) {
      const Range c = channels_of(group * chunks_ + i);
      const int64_t next = (i + 1) % chunks_, length = words(c.count);
      later.clear();
      if (!plan_.shares_input)
        reader_.boxes.look_ahead(from_, index + !next, channels_of(group * chunks_ + next), later);
      if (const auto [weights, first_row] = profile_.weights_of(group); !shared_u && next)
        look_ahead(weights, volume(conv_.window.kernel), {first_row + results_of(block).first, written.count},
                   chunk(next), later);
      if (!next) epilogue_.look_ahead(writer_.boxes, index + 1, written, later);
      later.pace(1.0 * products_ * tiles * length * ceil_div(written.count, kLanes) +
                 (plan_.shares_input ? 0 : reader_.work(tiles, vectors(c))));
      const float* v = own_v;
      if (plan_.shares_input) {
        v = shared_v_.data() + ((index * conv_.groups + group) * chunks_ + i) * shared_floats_;
        for (int64_t j = 0; sums && j < layout_.guard_sums; j += kLanes)
          add_to(sums + j, load(v + planes_ * v_plane_ + j));
      } else {
        read(index, c, chunks_ == 1 ? m : other, own_v, sums, later);
      }
      if (sums && !next) contrast_.rate(box, sums);

      for (int64_t p = 0; panel(block, p).count; p++) {
        const Range k{group * results_ + panel(block, p).first, panel(block, p).count};
        for (int64_t j = 0; j < pieces_ && !shared_u; j++) transform_weights(block, i, p, j, index, other, own_u);
        if (sums && !next) repair_.find(contrast_, box, group, sums, limit_ / penalty_of(block, p, index), failures);
        const float* const u = shared_u ? shared_u + (i * panels_ + p) * planes_ * u_plane_ : own_u;
        float* const products = m + (chunks_ > 1 ? p : 0) * planes_ * m_plane_;
        const Gemm first_plane{.a = v,
                               .a_step = v_vector_,
                               .b = u,
                               .b_step = round_up(k.count, kLanes),
                               .c = products,
                               .rows = tiles,
                               .lanes = k.count,
                               .segments = nullptr,
                               .segment_count = 0,
                               .length = length,
                               .ahead = &later,
                               .product = plan_.product};
        if (!failures.is_whole_box)
          multiply_planes(first_plane, vectors(c), i > 0, fetches_v_ || (plan_.shares_input && p == 0));
        if (next) continue;
        PanelWriter output(epilogue_, first_box_ + index, reader_.boxes.origin(box.samples.first).first, k);
        if (!failures.is_whole_box) writer_.write(products, box, k, failures.left_out(), output, other);
        repair_.compute(failures, group, block * panels_ + p, panel(block, p), output);
        output.finish();
      }
    }
  }

  const Convolution& conv_;
  const WinogradPlan& plan_;
  const Tiling& tiling_;
  const Epilogue& epilogue_;
  const WeightProfile& profile_;
  const bool backward_;
  const int64_t first_box_;
  const Input& from_ = backward_ ? conv_.y : conv_.x;
  const Filters filters_{conv_.window, tiling_};
  const int64_t planes_ = tiling_.planes(), products_ = volume(tiling_.each(&TiledAxis::products));
  const int64_t branches_ = tiling_.branches();

  // A group's channels, and the pieces that they are cut into.
  const int64_t reduced_ = from_.channels / conv_.groups, results_ = epilogue_.to.channels / conv_.groups;
  const WinogradScratch layout_{plan_, kRegisters, tiling_.counts(conv_.window), reduced_};
  const int64_t chunks_ = ceil_div(reduced_, plan_.chunk), vectors_ = vectors(chunk(0));
  const int64_t blocks_ = ceil_div(results_, plan_.results), panels_ = layout_.panels, width_ = layout_.width;
  const int64_t channels_per_thread_ = conv_.groups * blocks_ * panels_ * reduced_ / plan_.rounds / plan_.threads;
  const int64_t piece_channels_ =
      plan_.tiles.joins
          ? reduced_
          : std::min(plan_.chunk, std::clamp<int64_t>(plan_.shares_weights ? channels_per_thread_ : plan_.chunk, 2,
                                                      WinogradScratch::kPackedChannels));
  const int64_t pieces_ = quantized() ? width_ / kLanes : ceil_div(plan_.chunk, piece_channels_);
  const int64_t channel_pieces_ =
      quantized() ? chunks_ : (chunks_ - 1) * pieces_ + ceil_div(chunk(chunks_ - 1).count, piece_channels_);

  const int64_t v_vector_ = layout_.v_vector, v_units_ = layout_.v_units, v_plane_ = layout_.v_plane;
  const int64_t u_plane_ = layout_.u_plane, m_plane_ = layout_.m_plane;
  const TileReader reader_{Carried::input, from_.batch, tiling_, layout_.pitch, quantized() ? layout_.row : v_plane_};
  const TileWriter writer_{epilogue_, tiling_, m_plane_};

  // The guard. An f32 phase of one plane has no transforms, and needs none.
  const bool rates_ = planes_ > 1 || quantized();
  const float limit_ = contrast_limit(plan_.product, (branches_ * plan_.chunk * filters_.fold), conv_.precision);
  const TileNoise noise_{tiling_};
  const Contrast contrast_{tiling_, noise_, writer_, from_.batch, tiling_.box};
  const Repair repair_{conv_, from_, tiling_, noise_, writer_, profile_, conv_.groups * blocks_ * panels_};
  std::optional<WeightProfile::Sums> weight_sums_;
  std::span<float> penalties_;                                             // [block][panel]
  const int64_t shared_floats_ = planes_ * v_plane_ + layout_.guard_sums;  // of one chunk of one box

  const bool fetches_u_ = kPrefetchesAllPlanes && plan_.shares_weights &&
                          chunks_ * panels_ * planes_ * u_plane_ + layout_.v.floats + layout_.products.floats >
                              cache_floats();
  const bool fetches_v_ = (kPrefetchesAllPlanes || plan_.shares_input) && planes_ * v_plane_ > cache_floats() / 2;

  Scratch shared_v_, shared_u_;
};

inline Verdict winograd_gather(const Convolution& conv, bool backward, const WinogradPlan& plan) {
  const Image& to = backward ? conv.x : conv.y;
  const WeightProfile profile(conv, backward, (backward ? conv.y : conv.x).channels / conv.groups,
                              to.channels / conv.groups);
  if (profile.sampled_penalty == kInfinity) return Verdict::unfit_weights;
  const std::vector<Tiling> phases = tilings(Gather(conv.window, to.size, backward), plan.tiles, plan.box);
  std::vector<int64_t> first_boxes{0};
  for (const Tiling& tiling : phases)
    first_boxes.push_back(first_boxes.back() + tiling.box.count(to.batch, tiling.input_axes()));
  const Epilogue epilogue(conv, to, first_boxes.back(), residues_of(phases[0].input_axes()) % plan.box.samples == 0);
  // The phase with the largest tiles goes first, since it is the likeliest to fail.
  const size_t largest = std::ranges::max_element(phases, {}, &Tiling::planes) - phases.begin();
  std::vector<float> penalties;
  for (size_t turn = 0; turn < phases.size(); turn++) {
    const size_t i = (largest + turn) % phases.size();
    WinogradGather gather(conv, backward, plan, phases[i], epilogue, profile, first_boxes[i]);
    if (!gather.run(penalties)) return Verdict::unfit_values;
  }
  epilogue.finish();
  return Verdict::done;
}

}  // namespace mkldnn_ext::kernels::TIER
