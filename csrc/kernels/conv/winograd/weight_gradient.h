// Winograd's weight gradient. With V = B^T x and Z = A grad_y it is G^T (V^T Z), where each plane's product sums over
// the tiles. A block of channels of x and of y needs those channels' V and Z. It makes them as it goes, unless the plan
// shares them.
//
// The channels are measured on the way. Afterwards the guard computes again what it cannot vouch for
// (guards/witnesses.h).
#pragma once

#include "kernels/conv/guards/witnesses.h"
#include "kernels/conv/weight_blocks.h"
#include "kernels/conv/winograd/filters.h"
#include "kernels/conv/winograd/quantize.h"
#include "kernels/conv/winograd/tiles.h"
#include "kernels/gemm/microkernel.h"

namespace mkldnn_ext::kernels::TIER {

// Makes one operand's planes, for a box and a block of channels.
class GradientOperand : public OperandPlanes {
 public:
  GradientOperand(Carried what, const Convolution& conv, const WinogradGradientPlan& plan, const Tiling& tiling,
                  const WinogradGradientScratch& layout, int64_t fold)
      : OperandPlanes(what == Carried::input ? layout.x : layout.y),
        is_x_(what == Carried::input),
        image_(is_x_ ? conv.x : conv.y),
        quantized_(plan.product == Product::int16),
        block_(is_x_ ? plan.x_channels : plan.y_channels),
        per_group_(image_.channels / conv.groups),
        fold_(fold),
        branches_(is_x_ ? tiling.branches() : 1),
        planes_(tiling.planes()),
        reader_(what, image_.batch, tiling, is_x_ ? layout.x_pitch : layout.y_pitch, plane),
        energies_(image_, reader_.boxes, tiling, plan.product, is_x_) {}

  Energies& energies() { return energies_; }
  const Boxes& boxes() const { return reader_.boxes; }
  int64_t blocks_per_group() const { return ceil_div(per_group_, block_); }

  // Blocks are counted over all groups.
  Range in_group(int64_t block) const { return piece(per_group_, block_, block % blocks_per_group()); }
  Range channels(int64_t block) const {
    return {block / blocks_per_group() * per_group_ + in_group(block).first, in_group(block).count};
  }

  // Makes the planes of these blocks for all threads, in place of those that were shared before.
  void share(int64_t threads, Range blocks) {
    shared_ = Scratch();
    Scratch all(blocks.count * boxes().count() * planes_ * plane);
    parallel_tasks(threads, blocks.count * boxes().count(), boxes().staged_floats(), [&](int64_t task, float* staged) {
      thread_local Lookahead ahead;
      ahead.clear();
      const int64_t block = blocks.first + task / boxes().count(), box = task % boxes().count();
      ahead.pace(look_ahead(block, box + 1, ahead));
      float* const own = planes_of(block, box, staged, all.data() + task * planes_ * plane, true, ahead);
      for (int64_t i = 0; i < planes_; i++) finish(block, boxes()[box].points(), own + i * plane);
    });
    shared_ = std::move(all), first_shared_ = blocks.first;
  }

  // Returns the work of making one box's planes.
  double look_ahead(int64_t block, int64_t box, Lookahead& ahead) const {
    if (shared_.data()) return 0;
    boxes().look_ahead(image_, box, channels(block), ahead);
    return reader_.work(boxes().most_points(), branch / kLanes);
  }

  // Each of these planes needs `finish` before it is multiplied. One caller for each block and box `measures`.
  float* planes_of(int64_t block, int64_t index, float* staged, float* own, bool measures, Lookahead& ahead) const {
    if (shared_.data()) return shared_.data() + ((block - first_shared_) * boxes().count() + index) * planes_ * plane;
    const Box box = boxes()[index];
    const bool is_plane = reader_.is_identity() && boxes().staged_end(box) == box.points() * pitch;
    boxes().stage(image_, box, channels(block), is_plane ? own : staged);
    if (measures) energies_.measure(is_plane ? own : staged, index, channels(block));
    if (!is_plane)
      reader_.read(staged, box, ceil_div(channels(block).count * fold_, kLanes), own, {branch, pitch, kLanes}, ahead);
    return own;
  }

  [[gnu::noinline]] void finish(int64_t block, int64_t tiles, float* values) const {
    if (shared_.data() || !quantized_) return;
    const Range c = channels(block);
    for (int64_t b = 0; b < branches_; b++, values += branch) {
      for (int64_t j = 0; j < c.count; j += kLanes)
        store(values + units + j, quantize_column(values + j, pitch, tiles, splat(1 / kPrescale), values + j, pitch));
    }
  }

  void look_ahead_plane(const float* values, Lookahead& ahead) const {
    ahead.add(values, (quantized_ ? units / 2 + pitch : units) * sizeof(float));
    if (quantized_) ahead.add(values + units, pitch * sizeof(float));
  }

 private:
  const bool is_x_;
  const Input& image_;
  const bool quantized_;
  const int64_t block_, per_group_, fold_, branches_, planes_;
  const TileReader reader_;
  Energies energies_;
  Scratch shared_;
  int64_t first_shared_ = 0;
};

class WinogradWeightGradient {
 public:
  WinogradWeightGradient(const Convolution& conv, const WinogradGradientPlan& plan) : conv_(conv), plan_(plan) {}

  Verdict run() {
    const bool quantized = plan_.product == Product::int16;
    // In f32, adding a box's sums to the total rounds like one more term.
    const int64_t tiles = tiling_.box.points(), length = quantized ? tiles : tiles + x_.boxes().count() / plan_.parts;
    const float limit = contrast_limit(plan_.product, length, conv_.precision);
    // With int16 a product of energies has all pairs of a box's tiles, and the error model counts the mean of those.
    Witnesses guard(conv_, x_.energies(), y_.energies(), plan_.product, limit * std::sqrt(quantized ? tiles : 1),
                    plan_.threads);
    if (!plan_.forced && !guard.has_even_channels()) {
      if (guard.is_hopeless(repair_budget(tiling_, Product::f32))) return Verdict::unfit_values;
      if (!plan_.expects_uneven_channels) return Verdict::uneven_channels;
    }
    multiply();
    if (!x_.energies().normalize() || !y_.energies().normalize()) return Verdict::not_finite;
    return guard.run() ? Verdict::done : Verdict::not_finite;
  }

 private:
  void multiply() {
    if (plan_.shares_y) y_.share(plan_.threads, {0, conv_.groups * y_.blocks_per_group()});
    for (int64_t round = 0; round < plan_.rounds; round++) {
      const Range x_blocks = share(conv_.groups * x_.blocks_per_group(), plan_.rounds, round);
      if (plan_.shares_x) x_.share(plan_.threads, x_blocks);
      multiply(x_blocks);
    }
  }

  // Each block of x meets each block of y in its group.
  void multiply(Range x_blocks) const {
    const auto x_block = [&](int64_t block) { return x_blocks.first + block % x_blocks.count; };
    const auto y_block = [&](int64_t block) {
      return x_block(block) / x_.blocks_per_group() * y_.blocks_per_group() + block / x_blocks.count;
    };
    const int64_t pieces = ceil_div(plan_.x_channels, kPieceChannels);
    const WeightBlocks blocks{x_blocks.count * y_.blocks_per_group(), panels_ * packed_floats_, layout_.floats,
                              panels_ * pieces};
    reduce_weight_blocks(
        plan_, blocks, x_.boxes().count(),
        [&](int64_t block, Range boxes, float* result, float* scratch) {
          sum(x_block(block), y_block(block), boxes, result, scratch);
        },
        [&](int64_t block, int64_t i, const float* result) {
          const Range k = panel(y_block(block), i / pieces), c = x_.in_group(x_block(block)),
                      part = piece(c.count, kPieceChannels, i % pieces);
          const int64_t width = round_up(k.count, kLanes);
          if (k.count == 0 || part.count <= 0) return;
          unpack_panel(result + i / pieces * packed_floats_ + part.first * width, width, c.count * width,
                       volume(conv_.window.kernel), k, {c.first + part.first, part.count}, conv_.weights);
        });
  }

  Range panel(int64_t of_y, int64_t p) const {
    const Range all = y_.channels(of_y);
    return overlap(all, {all.first + p * width_, width_});
  }

  void sum(int64_t of_x, int64_t of_y, Range own_boxes, float* result, float* scratch) const {
    float *const u = layout_.sums.in(scratch), *const staged = layout_.staged.in(scratch);
    float *const own_v = layout_.v.in(scratch), *const own_z = layout_.z.in(scratch);
    const int64_t channels = x_.channels(of_x).count, rows = channels * filters_.fold;
    const int64_t vectors = ceil_div(y_.channels(of_y).count, kLanes);
    const bool far = kPrefetchesAllPlanes && layout_.floats - layout_.staged.floats > cache_floats();
    const Segment whole{0, 0};
    thread_local Lookahead later, soon;
    for (int64_t index = own_boxes.first; index < own_boxes.end(); index++) {
      const int64_t tiles = x_.boxes()[index].points(), length = plan_.words(tiles);
      later.clear();
      const double reading = x_.look_ahead(of_x, index + 1, later) + y_.look_ahead(of_y, index + 1, later);
      later.pace(reading + 1.0 * volume(tiling_.each(&TiledAxis::products)) * rows * length * vectors);
      float* v = x_.planes_of(of_x, index, staged, own_v, (index - of_y) % y_.blocks_per_group() == 0, later);
      float* z = y_.planes_of(of_y, index, staged, own_z, (index - of_x) % x_.blocks_per_group() == 0, later);
      Gemm g{.a = v,
             .a_step = x_.pitch,
             .b = z,
             .b_step = y_.pitch,
             .c = u,
             .rows = rows,
             .lanes = width_,
             .segments = &whole,
             .segment_count = 1,
             .length = length,
             .ahead = &later,
             .product = plan_.product,
             .next_plane = far || plan_.shares_x || plan_.shares_y ? &soon : nullptr};
      for (int64_t plane = 0; plane < planes_; plane++, v += x_.plane, z += y_.plane) {
        const std::vector<int64_t>& branches = filters_.branches_of(plane);
        float* const sums = u + plane * u_plane_;
        if (index == own_boxes.first && std::ssize(branches) < tiling_.branches()) fill(sums, 0, u_plane_);
        if (plan_.product == Product::int16) x_.finish(of_x, tiles, v), y_.finish(of_y, tiles, z);
        if (g.next_plane) {
          soon.clear();
          if (far || plan_.shares_x) x_.look_ahead_plane(v + x_.plane, soon);
          if (far || plan_.shares_y) y_.look_ahead_plane(z + y_.plane, soon);
          if (far) soon.add(sums + u_plane_, u_plane_ * sizeof(float));
          soon.pace(1.0 * branches.size() * rows * length * vectors);
        }
        for (int64_t p = 0; p * width_ < vectors * kLanes; p++) {
          g.lanes = std::min(width_, vectors * kLanes - p * width_);
          g.b = z + p * width_, g.lane_units = g.b + y_.units;
          for (const int64_t branch : branches) {
            g.a = v + branch * x_.branch, g.row_units = g.a + x_.units;
            g.c = sums + p * panel_floats_ + branch * rows * g.lanes;
            g.start = index != own_boxes.first ? g.c : nullptr;
            gemm<Layout::columns>(g);
          }
        }
      }
    }
    for (int64_t p = 0; panel(of_y, p).count; p++) {
      const int64_t width = round_up(panel(of_y, p).count, kLanes);
      filters_.from_planes(u + p * panel_floats_, u_plane_, rows * width, result + p * packed_floats_,
                           channels * width);
    }
  }

  const Convolution& conv_;
  const WinogradGradientPlan& plan_;
  const Tiling tiling_ = tilings(Gather(conv_.window, conv_.y.size, false), plan_.tiles, plan_.box)[0];
  const Filters filters_{conv_.window, tiling_};
  const WinogradGradientScratch layout_{plan_, kRegisters, tiling_.counts(conv_.window)};
  GradientOperand x_{Carried::input, conv_, plan_, tiling_, layout_, filters_.fold},
      y_{Carried::gradient, conv_, plan_, tiling_, layout_, 1};
  const int64_t planes_ = tiling_.planes(), panels_ = layout_.panels, width_ = layout_.width;
  const int64_t panel_floats_ = layout_.panel, u_plane_ = layout_.sums_plane;
  const int64_t packed_floats_ = padded_taps(conv_.window.kernel, filters_.fold) * plan_.x_channels * width_;
};

}  // namespace mkldnn_ext::kernels::TIER
