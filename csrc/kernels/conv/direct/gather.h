// The forward pass or input gradient of any convolution, as GEMMs whose lanes are result channels. A task is one box of
// results for one block of panels. It stages the box with its padding or, if the plan is clipped, reads the image
// where it lies, and gives each result only the taps that are inside it.
#pragma once

#include "kernels/conv/direct/narrow_groups.h"
#include "kernels/conv/direct/walks.h"
#include "kernels/gemm/packing.h"

namespace mkldnn_ext::kernels::TIER {

class DirectGather {
 public:
  DirectGather(const Convolution& conv, bool backward, const DirectPlan& plan)
      : conv_(conv),
        plan_(plan),
        backward_(backward),
        from_(backward ? conv.y : conv.x),
        to_(backward ? conv.x : conv.y),
        panels_(from_.channels, to_.channels, conv.groups, kRegisters),
        gather_(conv.window, to_.size, backward),
        layout_(plan, panels_, plan.box.staged_pixels(gather_.axes), volume(gather_.result_step),
                volume(conv.window.kernel)),
        boxes_(to_.batch, gather_.axes, plan.box, layout_.pitch),
        result_boxes_(to_.batch, gather_.result_axes(), plan.box, 1),
        epilogue_(conv, to_, boxes_.count(), plan.box.samples == 1) {
    strides_ = boxes_.strides();
    const int64_t origin = plan.clipped ? 0 : boxes_.low_offset();
    if (plan.clipped) {
      plain_.emplace(from_, is_bf16(plan.product) ? Dtype::bf16 : Dtype::f32);
      strides_ = strides_of(from_, plain_->word_pitch());
      for (int d = 0; d < 3; d++) gather_.clip(d, from_.size[d]);
    }
    // The last chunk of the reduced channels may be shorter, and so has walks of its own.
    for (int last = 0; last < (chunks_ > 1 ? 2 : 1); last++) {
      const int64_t length = plan_.words(chunk(last ? chunks_ - 1 : 0).count);
      walks_[last] = walks(gather_, conv.window.kernel, strides_, origin, length * width_);
      for (Walk& walk : walks_[last]) {
        int64_t& joined = lengths_[last].emplace_back(length);
        if (!panels_.lanewise) join_segments(walk.segments, joined, walk.phases[2]->taps.size(), {1, width_});
      }
    }
  }

  void run() {
    if (plan_.shares_weights) share_weights();
    partial_rows_ = multiples(layout_.partial.floats / width_, width_);
    parallel_tasks(plan_.threads, boxes_.count() * blocks_, layout_.floats,
                   [&](int64_t task, float* scratch) { run_task(task, scratch); });
    epilogue_.finish();
  }

 private:
  // Where each row of the GEMM reads and writes. Walk i has the rows from starts[i] to starts[i + 1].
  struct RowTables {
    std::vector<int64_t> a, c, starts;
  };

  bool paired() const { return is_bf16(plan_.product); }
  Range chunk(int64_t i) const { return piece(panels_.reduced, plan_.chunk, i); }
  Range panels_of(int64_t task) const { return piece(panels_.count(), plan_.panels, task % blocks_); }

  void list_rows(const Box& box, RowTables& tables) const {
    tables.a.resize(box.points() * volume(gather_.result_step));
    tables.c.resize(tables.a.size());
    tables.starts.assign(1, 0);
    const Extent &step = gather_.result_step, to_strides = strides_of(to_, to_.pitch);
    Extent a_steps;
    for (int d = 0; d < 3; d++) a_steps[d] = plain_ ? gather_.axes[d].step * strides_[d] : boxes_.point_stride(d);
    const int64_t a_sample = strides_[0] * (plain_ ? from_.size[0] : gather_.axes[0].staged(plan_.box.size[0]));
    int64_t *a_row = tables.a.data(), *c_row = tables.c.data();
    for (const Walk& walk : walks_[0]) {
      const Box part = walk.within(box);
      const int64_t count = part.axis[2].count, a_step = a_steps[2], c_step = step[2] * to_strides[2];
      if (part.points()) {
        boxes_.for_rows(part, [&](const Point& point) INLINE_LAMBDA {
          int64_t a = (point.sample - (plain_ ? 0 : box.samples.first)) * a_sample;
          int64_t c = point.sample * to_.size[0] * to_strides[0];
          for (int d = 0; d < 3; d++) {
            a += (point.at[d] - (plain_ ? 0 : box.axis[d].first)) * a_steps[d];
            c += (point.at[d] * step[d] + walk.phases[d]->first) * to_strides[d];
          }
          for (int64_t i = 0; i < count; i++) a_row[i] = a + i * a_step, c_row[i] = c + i * c_step;
          a_row += count, c_row += count;
        });
      }
      tables.starts.push_back(a_row - tables.a.data());
    }
  }

  void stage(const Box& box, Range channels, float* staged) const {
    if (!paired()) return boxes_.stage(from_, box, channels, staged);
    if (channels.count % 2) fill(staged, 0, layout_.staged.floats);
    boxes_.stage<Bf16>(from_, box, channels, staged);
  }

  void run_task(int64_t task, float* scratch) const {
    float *const staged = layout_.staged.in(scratch), *const partial = layout_.partial.in(scratch),
                 *const own_panel = layout_.weights.in(scratch);
    const int64_t index = task / blocks_;
    const Box box = boxes_[index];
    const Range own = panels_of(task), channels = panels_.reads(own);
    if (!plain_) stage(box, channels, staged);
    const float* const input = plain_ ? plain_->words() : staged - plan_.words(channels.first);
    thread_local RowTables rows;
    list_rows(box, rows);

    thread_local Lookahead next_task, next_weights;
    next_task.clear();
    const Range next = panels_of(task + 1);
    boxes_.look_ahead(plain_ ? plain_->image() : from_, (task + 1) / blocks_, panels_.reads(next), next_task);
    if (!epilogue_.is_plain())
      epilogue_.look_ahead(result_boxes_, (task + 1) / blocks_, panels_.writes(next), next_task);
    const double chunk_work = 1.0 * box.points() * chunk_floats_ / kLanes;
    next_task.pace(chunk_work * chunks_ * own.count);

    for (int64_t p = own.first; p < own.end(); p++) {
      const Range k = panels_.writes(p);
      PanelWriter writer(epilogue_, index, box.samples.first, k);
      for (int64_t i = 0; i < chunks_; i++) {
        if (!plan_.shares_weights) pack(p, chunk(i), own_panel);
        // With few rows, it is the weights that the core would wait for.
        Lookahead* ahead = &next_task;
        if (const int64_t after = p * chunks_ + i + 1; !plan_.shares_weights && after < panels_.count() * chunks_) {
          ahead = &next_weights;
          ahead->clear();
          const auto [weights, filters] = source_of(after / chunks_);
          look_ahead(weights, taps_, filters, chunk(after % chunks_), *ahead);
          ahead->pace(chunk_work);
        }
        const bool last = i + 1 == chunks_, own_walks = last && i > 0;
        for (size_t w = 0; w < walks_[0].size(); w++) {
          const int64_t first = rows.starts[w];
          Gemm g{.a = input + plan_.words(panels_.reads(p).first + chunk(i).first),
                 .a_rows = rows.a.data() + first,
                 .a_step = 1,
                 .b = plan_.shares_weights ? packed_.data() + (p * chunks_ + i) * chunk_floats_ : own_panel,
                 .b_step = width_,
                 .c = partial + first * width_,
                 .c_rows = last ? rows.c.data() + first : partial_rows_.data(),
                 .rows = rows.starts[w + 1] - first,
                 .lanes = k.count,
                 .segments = walks_[own_walks][w].segments.data(),
                 .segment_count = std::ssize(walks_[own_walks][w].segments),
                 .length = lengths_[own_walks][w],
                 .ahead = ahead,
                 .product = plan_.product,
                 .group = panels_.lane_group(),
                 .copies = layout_.copies.in(scratch)};
          if (g.rows == 0) continue;
          if (i > 0) g.start = g.c, g.start_pitch = width_;
          if (last) deliver(g, epilogue_, writer, k);
          g.group ? narrow_gemm<false>(g) : gemm(g);
        }
      }
      writer.finish();
    }
  }

  // The weights, and their rows, that make up a panel.
  std::pair<Weights, Range> source_of(int64_t p) const {
    if (!backward_ || panels_.lanewise) return {conv_.weights, panels_.writes(p)};
    return {swapped(conv_.weights, panels_.group(p) * panels_.reduced), panels_.in_group(p)};
  }

  void pack(int64_t p, Range channels, float* packed) const {
    const auto [weights, filters] = source_of(p);
    (paired() ? pack_pairs : pack_panel)(weights, taps_, filters, channels, packed, width_);
    if (panels_.lanewise) arrange_by_lanes(packed, taps_, panels_.reduced, width_, filters.count, backward_);
  }

  // Packs all chunks of all panels. Where those are fewer than the threads, each is packed in slices of its channels.
  void share_weights() {
    const int64_t count = panels_.count() * chunks_, threads = threads_for(1.0 * count * chunk_floats_, plan_.threads);
    const int64_t wanted = panels_.lanewise ? 1 : ceil_div(threads, count);
    const int64_t size = round_up(ceil_div(plan_.chunk, wanted), taps_ == 1 ? 8 : 2);
    const int64_t slices = ceil_div(plan_.chunk, size);
    const bool in_place = slices == 1 && !paired();
    packed_ = Scratch(count * chunk_floats_);
    parallel_tasks(threads, count * slices, in_place ? 0 : unpaired_floats_, [&](int64_t task, float* scratch) {
      const int64_t i = task / slices;
      const Range all = chunk(i % chunks_), own = piece(all.count, size, task % slices);
      if (own.count <= 0) return;
      float* const target = packed_.data() + i * chunk_floats_ + plan_.words(own.first) * width_;
      pack(i / chunks_, {all.first + own.first, own.count}, in_place ? target : scratch);
      const int64_t floats = plan_.words(own.count) * width_;
      for (int64_t t = 0; t < taps_ && !in_place; t++)
        convert(scratch + t * floats, target + t * plan_.words(all.count) * width_, floats);
    });
  }

  const Convolution& conv_;
  const DirectPlan& plan_;
  const bool backward_;
  const Input& from_;
  const Image& to_;
  const Panels panels_;
  Gather gather_;
  const DirectScratch layout_;
  const Boxes boxes_, result_boxes_;
  const Epilogue epilogue_;
  const int64_t taps_ = volume(conv_.window.kernel), width_ = panels_.width;
  const int64_t blocks_ = ceil_div(panels_.count(), plan_.panels);
  const int64_t chunks_ = ceil_div(panels_.reduced, plan_.chunk);
  const int64_t chunk_floats_ = taps_ * plan_.words(plan_.chunk) * width_;
  const int64_t unpaired_floats_ = taps_ * plan_.chunk * width_;
  std::optional<Plain> plain_;
  Extent strides_;  // of what the microkernel reads
  std::array<std::vector<Walk>, 2> walks_;
  std::array<std::vector<int64_t>, 2> lengths_;
  std::vector<int64_t> partial_rows_;
  Scratch packed_;
};

}  // namespace mkldnn_ext::kernels::TIER
