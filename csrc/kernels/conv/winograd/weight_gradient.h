// Winograd's weight gradient. With V = B^T x and Z = A y it is G^T (V^T Z), where each plane's product sums over the
// tiles. A block of channels of x and of y needs those channels' V and Z:
//
//   for each box: stage x and y, and make V and Z, unless the plan shares them
//     for each plane, each panel and each branch: U += V^T Z
//   after the last box: the block's sums are G^T U
//
// The channels are measured on the way. Afterwards the guard computes again what it cannot vouch for.
#pragma once

#include "kernels/conv/driver.h"
#include "kernels/conv/guards/witnesses.h"
#include "kernels/conv/winograd/filters.h"
#include "kernels/conv/winograd/tiles.h"

namespace mkldnn_ext::kernels::TIER {

// Makes one operand's planes, for a box and a block of channels.
class GradientOperand : public OperandPlanes {
 public:
  GradientOperand(bool is_x, const Convolution& conv, const Plan& plan, const Tiling& tiling,
                  const WinogradGradientScratch& layout)
      : OperandPlanes(is_x ? layout.x : layout.y),
        reader(is_x ? Carried::input : Carried::gradient, conv.x.batch, tiling, is_x ? layout.x_pitch : layout.y_pitch,
               plane),
        energies((is_x ? conv.x : conv.y).channels, reader.boxes, tiling, plan.format, is_x),
        image_(is_x ? conv.x : conv.y),
        format_(plan.format),
        block_(is_x ? plan.input_block : plan.result_block),
        per_group_(image_.channels / conv.groups),
        fold_(is_x ? tiling.fold : 1),
        branches_(is_x ? tiling.branches() : 1),
        planes_(tiling.planes()) {}

  const TileReader reader;
  TileEnergies energies;

  // Blocks are counted over all groups.
  int64_t blocks_per_group() const { return ceil_div(per_group_, block_); }
  Range in_group(int64_t block) const { return piece(per_group_, block_, block % blocks_per_group()); }
  Range channels(int64_t block) const {
    return {block / blocks_per_group() * per_group_ + in_group(block).first, in_group(block).count};
  }

  // Makes the planes of these blocks for all threads, in place of those that were shared before.
  void share(int64_t threads, Range blocks) {
    const Boxes& boxes = reader.boxes;
    shared_ = Scratch();
    Scratch all(blocks.count * boxes.count() * planes_ * plane);
    parallel_tasks(threads, blocks.count * boxes.count(), boxes.staged_floats(), [&](int64_t task, float* staged) {
      const int64_t block = blocks.first + task / boxes.count(), box = task % boxes.count();
      Lookahead& ahead = thread_lookaheads()[0];
      ahead.clear();
      ahead.pace(look_ahead(block, box + 1, ahead));
      float* const planes = planes_of(block, box, staged, all.data() + task * planes_ * plane, true, ahead);
      for (int64_t i = 0; i < planes_; i++) finish(block, boxes[box].points(), planes + i * plane);
    });
    shared_ = std::move(all);
    first_shared_ = blocks.first;
  }

  // Returns the work of making one box's planes.
  double look_ahead(int64_t block, int64_t box, Lookahead& ahead) const {
    if (shared_.data()) return 0;
    reader.boxes.look_ahead(image_, box, channels(block), ahead);
    return reader.work(reader.boxes.most_points(), branch / kLanes);
  }

  // Each of these planes needs `finish` before it is multiplied. One caller for each block and box `measures`.
  float* planes_of(int64_t block, int64_t index, float* staged, float* to, bool measures, Lookahead& ahead) const {
    if (shared_.data())
      return shared_.data() + ((block - first_shared_) * reader.boxes.count() + index) * planes_ * plane;
    const Box box = reader.boxes[index];
    reader.boxes.stage(image_, box, channels(block), staged);
    if (measures) energies.measure(staged, index, channels(block));
    reader.read(staged, box, ceil_div(channels(block).count * fold_, kLanes), to, {branch, pitch, kLanes}, ahead);
    return to;
  }

  // Brings one plane into the plan's format, in place.
  void finish(int64_t block, int64_t tiles, float* values) const {
    for (int64_t b = 0; is_scaled(format_) && !shared_.data() && b < branches_; b++, values += branch) {
      for (int64_t j = 0; j < channels(block).count; j += kLanes)
        store(values + units + j,
              quantize_column(format_, values + j, pitch, tiles, splat(1 / kPrescale), values + j, pitch).unit);
    }
  }

  void look_ahead_of_plane(const float* values, Lookahead& ahead) const {
    ahead.add(values, (is_16_bit(format_) ? units / 2 + pitch : units) * sizeof(float));
    if (is_scaled(format_)) ahead.add(values + units, pitch * sizeof(float));
  }

 private:
  const Input& image_;
  const Format format_;
  const int64_t block_, per_group_, fold_, branches_, planes_;
  Scratch shared_;
  int64_t first_shared_ = 0;
};

class WinogradWeightGradient final : public BoxKernel {
 public:
  using BoxKernel::BoxKernel;

  Verdict run() {
    // In f32, adding a box's sums to the total rounds like one more term.
    const int64_t tiles = tiling_.box.points(), boxes = x_.reader.boxes.count() / plan_.parts;
    const float limit = is_scaled(plan_.format) ? patch_contrast_limit(plan_.format, tiles, conv_.precision)
                                                : contrast_limit(plan_.format, tiles + boxes, conv_.precision);
    return Witnesses(conv_, plan_, x_.energies, y_.energies, limit).guard([&] {
      if (plan_.shares_y) y_.share(plan_.threads, {0, conv_.groups * y_.blocks_per_group()});
      for (int64_t round = 0; round < plan_.rounds; round++) {
        round_ = share(conv_.groups * x_.blocks_per_group(), plan_.rounds, round);
        if (plan_.shares_input) x_.share(plan_.threads, round_);
        sum_weight_gradient({x_.reader.boxes, y_.reader.boxes, round_.count * y_.blocks_per_group(), layout_.floats},
                            {layout_.panels, packed_floats_, plan_.input_block});
      }
    });
  }

 private:
  // Each block of x in the round meets each block of y in its group.
  int64_t x_block(int64_t block) const { return round_.first + block % round_.count; }
  int64_t y_block(int64_t block) const {
    return x_block(block) / x_.blocks_per_group() * y_.blocks_per_group() + block / round_.count;
  }
  Range panel(int64_t block, int64_t p) const { return piece_of(y_.channels(y_block(block)), layout_.width, p); }

  std::pair<WeightPanel, int64_t> gradient_panel(int64_t block, int64_t p) const override {
    return {{conv_.weight_gradient, panel(block, p), x_.in_group(x_block(block)), taps_},
            round_up(panel(block, p).count, kLanes)};
  }

  // The transforms fetch too, so `compute` stages after it has looked ahead.
  void stage(const Task&) const override {}

  void look_ahead(const Task& task) const override {
    const auto [box, block] = task.next;
    const double of_x = x_.look_ahead(x_block(block), box, task.ahead),
                 of_y = y_.look_ahead(y_block(block), box, task.ahead);
    task.ahead.pace(of_x + of_y + volume(tiling_.each(&TiledAxis::products)) * multiplications(task));
  }

  // Of one branch of one plane.
  double multiplications(const Task& task) const override {
    const int64_t rows = x_.channels(x_block(task.place.block)).count * tiling_.fold;
    return rows * plan_.words(task.box.points()) * kRegisters.vectors(y_.channels(y_block(task.place.block)).count);
  }

  void compute(const Task& task) const override {
    float *const u = layout_.sums.in(task.scratch), *const staged = layout_.staged.in(task.scratch);
    const auto [box, block] = task.place;
    const int64_t of_x = x_block(block), of_y = y_block(block), tiles = task.box.points();
    const int64_t channels = x_.channels(of_x).count, rows = channels * tiling_.fold;
    const int64_t lanes = round_up(y_.channels(of_y).count, kLanes);
    const bool measures_x = (box - of_y) % y_.blocks_per_group() == 0,
               measures_y = (box - of_x) % x_.blocks_per_group() == 0;
    float* v = x_.planes_of(of_x, box, staged, layout_.v.in(task.scratch), measures_x, task.ahead);
    float* z = y_.planes_of(of_y, box, staged, layout_.z.in(task.scratch), measures_y, task.ahead);
    const bool fetches_v = overflows_cache_ || plan_.shares_input, fetches_z = overflows_cache_ || plan_.shares_y;
    const double of_branch = multiplications(task);
    for (int64_t plane = 0; plane < tiling_.planes(); plane++, v += x_.plane, z += y_.plane) {
      const std::vector<int64_t>& branches = filters_.branches_of(plane);
      float* const sums = u + plane * layout_.sums_plane;
      if (task.is_first && std::ssize(branches) < tiling_.branches()) fill(sums, 0, layout_.sums_plane);
      x_.finish(of_x, tiles, v);
      y_.finish(of_y, tiles, z);
      if (fetches_v || fetches_z) {
        task.soon.clear();
        if (fetches_v) x_.look_ahead_of_plane(v + x_.plane, task.soon);
        if (fetches_z) y_.look_ahead_of_plane(z + y_.plane, task.soon);
        if (overflows_cache_) task.soon.add(sums + layout_.sums_plane, layout_.sums_plane * sizeof(float));
        task.soon.pace(branches.size() * of_branch);
      }
      for (int64_t p = 0; p * layout_.width < lanes; p++) {
        const auto [first, width] = piece(lanes, layout_.width, p);
        for (const int64_t branch : branches) {
          const float* const a = v + branch * x_.branch;
          gemm(Gemm<ColumnRows>{.format = plan_.format,
                                .a = {a, rows, x_.pitch, {a + x_.units}},
                                .b = {z + first, width, y_.pitch, {z + first + y_.units}},
                                .c = {sums + p * layout_.panel + branch * rows * width, !task.is_first},
                                .sum = {plan_.words(tiles)},
                                .ahead = &task.ahead,
                                .soon = fetches_v || fetches_z ? &task.soon : nullptr});
        }
      }
    }
    for (int64_t p = 0; task.is_last && p * layout_.width < lanes; p++) {
      const int64_t width = piece(lanes, layout_.width, p).count;
      filters_.from_planes(u + p * layout_.panel, layout_.sums_plane, rows * width, task.sums + p * packed_floats_,
                           channels * width);
    }
  }

  const Tiling tiling_ = tilings(Gather(conv_.window, conv_.y.size, false), plan_.tiles, plan_.box)[0];
  const Filters filters_{conv_.window, tiling_};
  const WinogradGradientScratch layout_{plan_, kRegisters, tiling_.counts(conv_.window)};
  const bool overflows_cache_ = kPrefetchesAllPlanes && layout_.floats - layout_.staged.floats > cache_floats();
  const int64_t packed_floats_ = padded_taps(conv_.window.kernel, tiling_.fold) * plan_.input_block * layout_.width;
  GradientOperand x_{true, conv_, plan_, tiling_, layout_}, y_{false, conv_, plan_, tiling_, layout_};
  Range round_{};  // of x's blocks
};

}  // namespace mkldnn_ext::kernels::TIER
