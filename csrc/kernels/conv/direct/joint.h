// Both gradients of a 1x1 layer from one pass over memory. A task takes a block of x's channels through some boxes. The
// staged grad_y gives the box its own gradient, and with the staged x it adds to the weight's.
#pragma once

#include "kernels/conv/weight_blocks.h"
#include "kernels/gemm/microkernel.h"
#include "kernels/gemm/packing.h"

namespace mkldnn_ext::kernels::TIER {

// Stages boxes of x or of grad_y, whose pixels follow each other.
class StagedBox {
 public:
  StagedBox(const Input& image, const JointPlan& plan, const JointScratch::Operand& layout)
      : boxes(image.batch, window_axes({}, image.size), plan.box, layout.pixel_pitch),
        paired_(is_bf16(plan.product)),
        image_(image),
        layout_(layout) {}

  // Returns the columns.
  const float* stage(const Box& box, Range channels, float* scratch) const {
    float *const pixels = layout_.pixels.in(scratch), *const columns = layout_.columns.in(scratch);
    if (!paired_) return boxes.stage(image_, box, channels, pixels), columns;
    boxes.stage<Bf16>(image_, box, channels, pixels);
    for (int64_t i = 0; i < box.points(); i += 2) {
      const Bf16* const first = reinterpret_cast<const Bf16*>(pixels + i * layout_.pixel_pitch);
      interleave(first, i + 1 < box.points() ? first + 2 * layout_.pixel_pitch : nullptr,
                 columns + i / 2 * layout_.column_pitch, channels.count);
    }
    return columns;
  }

  const Boxes boxes;

 private:
  const bool paired_;
  const Input& image_;
  const JointScratch::Operand layout_;
};

class JointGradients {
 public:
  JointGradients(const Convolution& conv, const JointPlan& plan) : conv_(conv), plan_(plan) {}

  void run() const {
    pack();
    const int64_t sum_panels = ceil_div(layout_.lanes, kPanel), pieces = ceil_div(rows_, kPieceChannels);
    const WeightBlocks blocks{ceil_div(inputs_, plan_.channels), layout_.block_floats, layout_.floats,
                              sum_panels * pieces};
    reduce_weight_blocks(
        plan_, blocks, x_.boxes.count(),
        [&](int64_t block, Range boxes, float* result, float* scratch) {
          for (int64_t i = boxes.first; i < boxes.end(); i++)
            run_box(i, inputs_of(block), result, i > boxes.first, scratch);
        },
        [&](int64_t block, int64_t i, const float* result) {
          const auto [rows, lanes] = oriented(inputs_of(block), Range{0, outputs_});
          const Range k = overlap(lanes, {lanes.first + i / pieces * kPanel, kPanel});
          const Range c = overlap(rows, {rows.first + i % pieces * kPieceChannels, kPieceChannels});
          if (k.count == 0 || c.count == 0) return;
          unpack_panel(result + (i / pieces * rows_ + c.first - rows.first) * width_, width_, 0, 1, k, c,
                       layout_.lanes_are_inputs ? swapped(conv_.weight_gradient, 0) : conv_.weight_gradient);
        });
    epilogue_.finish();
  }

 private:
  bool paired() const { return is_bf16(plan_.product); }
  Range inputs_of(int64_t block) const { return piece(inputs_, plan_.channels, block); }

  // Of something of x and of y: that of the weight gradient's rows, and that of its lanes.
  template <class T>
  std::pair<T, T> oriented(T x, T y) const {
    return layout_.lanes_are_inputs ? std::pair(y, x) : std::pair(x, y);
  }

  void pack() const {
    const int64_t panels = ceil_div(inputs_, kPanel), slices = ceil_div(outputs_, kPieceChannels);
    parallel_tasks(threads_for(1.0 * inputs_ * outputs_, plan_.threads), panels * slices, kPieceChannels * x_width_,
                   [&](int64_t task, float* scratch) {
                     const Range c = piece(outputs_, kPieceChannels, task / panels);
                     (paired() ? pack_pairs : pack_panel)(swapped(conv_.weights, 0), 1,
                                                          piece(inputs_, kPanel, task % panels), c, scratch, x_width_);
                     convert(scratch, packed_.data() + task % panels * packed_floats_ + plan_.words(c.first) * x_width_,
                             plan_.words(c.count) * x_width_);
                   });
  }

  void run_box(int64_t index, Range c, float* result, bool accumulate, float* scratch) const {
    const Box box = x_.boxes[index];
    const Range all{0, outputs_};
    const float *const y = y_.stage(box, all, scratch), *const x = x_.stage(box, c, scratch);
    thread_local Lookahead ahead;
    ahead.clear();
    y_.boxes.look_ahead(conv_.y, index + 1, all, ahead);
    if (!epilogue_.fused) x_.boxes.look_ahead(conv_.saved_x, index + 1, c, ahead);
    epilogue_.look_ahead(x_.boxes, index + 1, c, ahead);
    ahead.pace(2.0 * box.points() * plan_.words(outputs_) * ceil_div(c.count, kLanes));
    const Segment whole{0, 0};

    const auto [a, b] = oriented(x, y);
    const auto [a_step, b_step] = oriented(layout_.x.column_pitch, layout_.y.column_pitch);
    const auto [rows, lanes] = oriented(c.count, outputs_);
    for (int64_t j = 0; j < lanes; j += kPanel, result += rows_ * width_) {
      gemm({.a = a,
            .a_rows = channel_rows_.data(),
            .a_step = a_step,
            .b = b + j,
            .b_step = b_step,
            .c = result,
            .c_rows = sum_rows_.data(),
            .rows = rows,
            .lanes = std::min<int64_t>(lanes - j, kPanel),
            .segments = &whole,
            .segment_count = 1,
            .length = plan_.words(box.points()),
            .ahead = &ahead,
            .product = plan_.product,
            .start = accumulate ? result : nullptr,
            .start_pitch = width_,
            .copies = layout_.copies.in(scratch)});
    }

    thread_local std::vector<int64_t> places;
    places.resize(box.points());
    const int64_t first = box.samples.first * conv_.x.size[2] + box.axis[2].first;
    for (int64_t i = 0; i < box.points(); i++) places[i] = (first + i) * conv_.x.pitch;
    for_blocks(c, kPanel, [&](Range k) {
      PanelWriter writer(epilogue_, index, box.samples.first, k);
      Gemm g{.a = layout_.y.pixels.in(scratch),
             .a_rows = pixel_rows_.data(),
             .a_step = 1,
             .b = packed_.data() + k.first / kPanel * packed_floats_,
             .b_step = x_width_,
             .c = nullptr,
             .c_rows = places.data(),
             .rows = box.points(),
             .lanes = k.count,
             .segments = &whole,
             .segment_count = 1,
             .length = plan_.words(outputs_),
             .ahead = &ahead,
             .product = plan_.product,
             .copies = layout_.copies.in(scratch)};
      deliver(g, epilogue_, writer, k);
      gemm(g);
      writer.finish();
    });
  }

  const Convolution& conv_;
  const JointPlan& plan_;
  const int64_t inputs_ = conv_.x.channels, outputs_ = conv_.y.channels;
  const JointScratch layout_{plan_, kRegisters, outputs_};
  const StagedBox x_{conv_.saved_x, plan_, layout_.x}, y_{conv_.y, plan_, layout_.y};
  const Epilogue epilogue_{conv_, conv_.x, x_.boxes.count(), plan_.box.samples == 1};
  const int64_t x_width_ = round_up(std::min<int64_t>(inputs_, kPanel), kLanes),
                packed_floats_ = plan_.words(outputs_) * x_width_;
  const Scratch packed_{ceil_div(inputs_, kPanel) * packed_floats_};
  const int64_t rows_ = layout_.rows, width_ = layout_.width;
  const std::vector<int64_t> channel_rows_ = multiples(rows_, 1), sum_rows_ = multiples(rows_, width_),
                             pixel_rows_ = multiples(x_.boxes.most_points(), layout_.y.pixel_pitch);
};

}  // namespace mkldnn_ext::kernels::TIER
