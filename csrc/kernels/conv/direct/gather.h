// The direct forward pass or input gradient of any convolution. The GEMM's rows are the box's results, its lanes are
// their channels, and its sum runs over the taps and the input's channels.
//
//   for each panel of the block
//     for each chunk of the input's channels: get its weights
//       for each tap list: one GEMM, into the partial sums or, at the last chunk, into the image
//
// In a scaled format, each pixel of each chunk has its own unit, so each tap is a GEMM. The results that fail the guard
// go through the same loops in f32.
#pragma once

#include "kernels/conv/direct/narrow_groups.h"
#include "kernels/conv/direct/plan.h"
#include "kernels/conv/driver.h"
#include "kernels/conv/guards/windows.h"
#include "kernels/conv/tap_lists.h"

namespace mkldnn_ext::kernels::TIER {

class DirectGather final : public BoxKernel {
 public:
  using BoxKernel::BoxKernel;

  Verdict run() {
    if (is_clipped(plan_)) read_in_place();
    if (is_scaled(plan_.format)) {
      guard_.emplace(conv_, plan_, chunks_);
      if (const Verdict verdict = guard_->review(); verdict != Verdict::done) return verdict;
      repair_.emplace(product_in(Format::f32));
    }
    product_.emplace(product_in(plan_.format));
    if (plan_.shares_weights) product_->weights.share(plan_.threads);
    for (int64_t p = 0; guard_ && p < panels_.count(); p++) guard_->judge_panel(panels_.writes(p));
    const Boxes result_boxes(result_.batch, gather_.result_axes(), plan_.box, 1);
    return write_image({boxes_, result_boxes, ceil_div(panels_.count(), plan_.result_block), layout_.floats});
  }

 private:
  // The weights and the taps in one format. Panel p has its chunk i at p * chunks_ + i.
  struct Product {
    Format format;
    PackedWeights weights;
    std::vector<TapList> lists, last_lists;  // the last chunk may be shorter than the others
  };

  // In a scaled plan, the product in f32 is that of the repairs.
  Product product_in(Format format) const {
    const PackedWeights::Shape shape{panels_.count() * chunks_, taps_, plan_.input_block, width_, format};
    const auto source = [this](int64_t index) { return filters(index); };
    return {format,
            format == plan_.format ? PackedWeights(shape, source, visitor()) : PackedWeights::on_demand(shape, source),
            lists_for(format, 0), chunks_ > 1 ? lists_for(format, chunks_ - 1) : std::vector<TapList>()};
  }

  Range chunk(int64_t i) const { return piece(inputs_, plan_.input_block, i); }
  Range panels_of(int64_t block) const { return piece(panels_.count(), plan_.result_block, block); }
  Range reads(int64_t block) const override { return panels_.reads(panels_of(block)); }
  Range writes(int64_t block) const override { return panels_.writes(panels_of(block)); }

  void read_in_place() {
    input_ = plain_.emplace(input_, is_bf16(plan_.format) ? Dtype::bf16 : Dtype::f32).image();
    strides_ = dense_strides(input_.size, plain_->word_pitch());
    for (int d = 0; d < 3; d++) gather_.clip(d, input_.size[d]);
  }

  WeightPanel filters(int64_t index) const {
    const int64_t p = index / chunks_;
    if (panels_.is_lanewise) return {conv_.weights, panels_.writes(p), chunk(0)};
    return filters_of(conv_, panels_.group(p), panels_.in_group(p), chunk(index % chunks_));
  }

  PackedWeights::Visitor visitor() const {
    if (!panels_.is_lanewise && !guard_) return {};
    return [this](int64_t index, float* panel) {
      const Range lanes = panels_.writes(index / chunks_);
      if (guard_)
        return guard_->weight_sums.add(panel, width_, 0, lanes, chunk(index % chunks_), index % chunks_, false);
      arrange_by_lanes(panel, taps_, inputs_, width_, lanes.count, conv_.backward());
    };
  }

  std::vector<TapList> lists_for(Format format, int64_t chunk_index) const {
    const int64_t length = words_for(format, chunk(chunk_index).count), origin = plain_ ? 0 : boxes_.low_offset();
    std::vector<TapList> lists = tap_lists(gather_, conv_.window.kernel, strides_, origin, length * width_);
    for (TapList& list : lists) {
      const int64_t run = panels_.is_lanewise || is_scaled(format) ? 1 : list.phases[2]->taps.size();
      list.length = join_segments(list.segments, length, run, {1, width_});
    }
    return lists;
  }

  void stage(const Task& task) const override {
    if (plain_) return;
    if (!is_bf16(plan_.format)) return BoxKernel::stage(task);
    const Range channels = reads(task.place.block);
    if (channels.count % 2) fill(task.scratch, 0, layout_.staged.floats);
    boxes_.stage<Bf16>(input_, task.box, channels, task.scratch);
  }

  // Turns the staged box into words, and makes the guard's sums. A vector of pixels of one chunk stays in the first
  // cache between the two.
  [[gnu::noinline]] void quantize(const Task& task) const {
    const int64_t pitch = layout_.pitch;
    fill(layout_.pixel_sums.in(task.scratch), 0, layout_.pixel_sums.floats);
    boxes_.for_staged_runs(task.box, [&](Range run) {
      for_blocks(run, kLanes, [&](Range pixels) {
        float* const first = task.scratch + pixels.first * pitch;
        const PixelSums sums = pixel_sums(task).from(pixels.first);
        for (int64_t i = 0; i < chunks_; i++) {
          const auto [channel, count] = chunk(i);
          const Vec squares = sums.add_vector(first + channel, pitch, pixels.count, count, guard_->shares() + channel);
          quantize_measured_rows(
              plan_.format, first + channel, pitch, pixels.count, count, squares,
              {first + plan_.words(channel), pitch, block_words(plan_.format), first + units_ + i, pitch, chunks_});
        }
      });
    });
  }

  PixelSums pixel_sums(const Task& task) const {
    return {layout_.pixel_sums.in(task.scratch), layout_.pixel_sums.floats / 2};
  }

  void list_rows(const Box& box, RowTable& table) const {
    table.a.resize(box.points() * volume(gather_.result_step));
    table.c.resize(table.a.size());
    table.starts.assign(1, 0);
    Extent a_steps;
    for (int d = 0; d < 3; d++) a_steps[d] = plain_ ? gather_.axes[d].step * strides_[d] : boxes_.point_stride(d);
    const int64_t a_sample = strides_[0] * (plain_ ? input_.size[0] : gather_.axes[0].staged(plan_.box.size[0]));
    const Extent corner{box.axis[0].first, box.axis[1].first, box.axis[2].first};
    const int64_t a_origin = plain_ ? 0 : box.samples.first * a_sample + dot(corner, a_steps);
    const int64_t a_step = a_steps[2], c_step = gather_.result_step[2] * result_.pitch;
    int64_t row = 0;
    for (const TapList& list : product_->lists) {
      const Box part = list.within(box);
      const int64_t count = part.axis[2].count;
      boxes_.for_rows(part, [&](const Point& point) INLINE_LAMBDA {
        const int64_t a = point.sample * a_sample + dot(point.at, a_steps) - a_origin;
        const int64_t c = offset_at(result_, point.sample, list.result_of(gather_, point.at));
        int64_t *const a_rows = table.a.data() + row, *const c_rows = table.c.data() + row;
        for (int64_t i = 0; i < count; i++) a_rows[i] = a + i * a_step;
        for (int64_t i = 0; i < count; i++) c_rows[i] = c + i * c_step;
        row += count;
      });
      table.starts.push_back(row);
    }
  }

  void compute(const Task& task) const override {
    thread_local RatedRows thread_rows;
    RatedRows& rows = thread_rows;
    list_rows(task.box, rows.all);
    const Range panels = panels_of(task.place.block);
    const float* const input = plain_ ? plain_->words() : task.scratch - plan_.words(reads(task.place.block).first);
    if (guard_) {
      quantize(task);
      guard_->rate(pixel_sums(task), layout_.pitch, product_->lists, rows);
    }
    float* unscaled = nullptr;
    for (int64_t p = panels.first; p < panels.end(); p++) {
      PanelWriter writer = writer_for(task, panels_.writes(p));
      const bool has_failures = guard_ && guard_->split(p, writer.channels.count, rows);
      multiply(task, *product_, input, has_failures ? rows.passing : rows.all, p, writer);
      if (has_failures && !unscaled) {
        unscaled = layout_.unscaled.in(task.scratch);
        boxes_.stage(input_, task.box, reads(task.place.block), unscaled);
      }
      if (has_failures) multiply(task, *repair_, unscaled, rows.failing, p, writer);
      writer.finish();
    }
  }

  void multiply(const Task& task, const Product& product, const float* input, const RowTable& table, int64_t p,
                PanelWriter& writer) const {
    for (int64_t i = 0; i < chunks_; i++) {
      const int64_t index = p * chunks_ + i;
      const float* const weights = product.weights.get(index, layout_.weights.in(task.scratch));
      const float* const words = input + words_for(product.format, panels_.reads(p).first + chunk(i).first);
      const std::vector<TapList>& lists = i > 0 && i + 1 == chunks_ ? product.last_lists : product.lists;
      Lookahead& ahead = plan_.shares_weights ? task.ahead : look_ahead_of_weights(task, index + 1);
      for (size_t l = 0; l < lists.size(); l++) {
        const Range rows = table.rows_of(l);
        const std::span<const Segment> taps = lists[l].segments;
        float* const partial = layout_.partial.in(task.scratch) + rows.first * width_;
        ListedGemm g{.format = taps.empty() ? Format::f32 : product.format,
                     .a = {words, rows.count, table.a.data() + rows.first},
                     .b = {weights, writer.channels.count, width_},
                     .c = {partial, partial_rows_.data()},
                     .sum = {lists[l].length, taps},
                     .ahead = &ahead,
                     .copies = layout_.copies.in(task.scratch)};
        const int64_t calls = is_scaled(g.format) ? std::ssize(taps) : 1;
        for (int64_t call = 0; call < calls && rows.count; call++) {
          if (is_scaled(g.format)) {
            g.sum.segments = taps.subspan(call, 1);
            g.a.scales = {input + taps[call].a + units_ + i, chunks_};
            g.a.unit_offsets = g.a.offsets;
            g.b.scales = product.weights.scales(weights, taps[call].b / (g.sum.length * width_));
          }
          g.c.start = i > 0 || call > 0 ? partial : nullptr;
          g.c.start_pitch = width_;
          if (i + 1 == chunks_ && call + 1 == calls) g.c = results_for(writer, &table.c[rows.first], g.c.start, width_);
          panels_.is_lanewise ? narrow_gather(g, inputs_, writer) : gemm(g);
        }
      }
    }
  }

  // A task that packs its own weights has few rows, so it is the weights that it would wait for.
  Lookahead& look_ahead_of_weights(const Task& task, int64_t index) const {
    if (index == panels_.count() * chunks_) return task.ahead;
    task.soon.clear();
    product_->weights.look_ahead(index, task.soon);
    task.soon.pace(1.0 * task.box.points() * product_->weights.floats / kLanes);
    return task.soon;
  }

  const Panels panels_{inputs_, results_, conv_.groups, kRegisters};
  Gather gather_{conv_.window, result_.size, conv_.backward()};
  const DirectScratch layout_{plan_, panels_, plan_.box.staged_pixels(gather_.axes), volume(gather_.result_step),
                              taps_};
  const Boxes boxes_{result_.batch, gather_.axes, plan_.box, layout_.pitch};
  const int64_t width_ = panels_.width, chunks_ = ceil_div(inputs_, plan_.input_block);
  const int64_t units_ = round_up(inputs_, kLanes);  // where they begin in a quantized pixel
  const std::vector<int64_t> partial_rows_ = multiples(layout_.partial.floats / width_, width_);
  Extent strides_ = boxes_.strides();  // of what the microkernel reads
  std::optional<Plain> plain_;
  std::optional<WindowGuard> guard_;
  std::optional<Product> product_, repair_;
};

}  // namespace mkldnn_ext::kernels::TIER
