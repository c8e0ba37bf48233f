// The two passes of a 1x1 layer that multiply x, without the zeros that a ReLU has left in it.
#pragma once

#include "kernels/conv/sparse/rows.h"
#include "kernels/conv/weight_blocks.h"
#include "kernels/gemm/packing.h"

namespace mkldnn_ext::kernels::TIER {

// The microkernel's rows are pixels, and its sum runs over the channels of x.
inline void sparse_forward(const Convolution& conv, const SparsePlan& plan) {
  constexpr int kWrittenRows = 4;
  const SparseScratch layout(plan, kLanes, conv.x.channels);
  const int64_t inputs = conv.x.channels, pitch = layout.pitch, panel_floats = inputs * kSparseWidth;
  const int64_t panels = conv.y.channels / kSparseWidth, chunks = ceil_div(inputs, kSparseDepth);
  const Scratch packed(panels * panel_floats);
  std::vector<char> finite(panels * chunks);
  parallel_tasks(threads_for(panels * panel_floats, plan.threads), panels * chunks, 0, [&](int64_t task, float*) {
    const Range c = piece(inputs, kSparseDepth, task % chunks);
    float* const to = packed.data() + task / chunks * panel_floats + c.first * kSparseWidth;
    pack_panel(conv.weights, 1, {task / chunks * kSparseWidth, kSparseWidth}, c, to, kSparseWidth);
    finite[task] = all_finite(to, c.count * kSparseWidth);
  });

  const Boxes boxes(conv.y.batch, window_axes({}, conv.y.size), plan.box, pitch);
  const Epilogue epilogue(conv, conv.y, boxes.count(), plan.box.samples == 1);
  const int64_t blocks = ceil_div(conv.y.channels, plan.results), c_panel = boxes.most_points() * kPanel;
  const std::vector<int64_t> rows = multiples(boxes.most_points(), conv.y.pitch);
  parallel_tasks(plan.threads, boxes.count() * blocks, layout.floats, [&](int64_t task, float* scratch) {
    // A box is part of one sample or several whole ones, so its pixels follow each other.
    const Box box = boxes[task / blocks];
    const Range own = piece(panels, plan.results / kSparseWidth, task % blocks);
    const int64_t base = (box.samples.first * conv.y.size[2] + box.axis[2].first) * conv.y.pitch;
    float *const staged = layout.staged.in(scratch), *const sums = layout.sums.in(scratch);
    boxes.stage(conv.x, box, {0, inputs}, staged);
    thread_local Lookahead ahead;
    ahead.clear();
    ahead.add(packed.data() + own.first * panel_floats,
              panels * panel_floats > cache_floats() / 2 ? 4 * own.count * panel_floats : 1);
    boxes.look_ahead(conv.x, (task + 1) / blocks, {0, inputs}, ahead);
    ahead.pace(0.8 * box.points() * inputs * own.count * kSparseVectors);
    thread_local std::vector<std::uint64_t> own_masks;
    own_masks.resize(chunks * box.points());
    std::uint64_t* const masks = own_masks.data();
    for (int64_t i = 0; i < chunks; i++) {
      const Range c = piece(inputs, kSparseDepth, i);
      find_nonzeros(staged + c.first, pitch, box.points(), c.count, masks + i * box.points());
    }
    for (int64_t p = own.first; p < own.end(); p++) {
      const auto chunk = [&](int64_t i) {
        const Range c = piece(inputs, kSparseDepth, i);
        return SparseRows{staged + c.first,
                          masks + i * box.points(),
                          pitch,
                          packed.data() + p * panel_floats + c.first * kSparseWidth,
                          sums,
                          c_panel,
                          c.count,
                          finite[p * chunks + i] != 0,
                          i > 0};
      };
      for (int64_t i = 0; i + 1 < chunks; i++) multiply(chunk(i), {0, box.points()}, ahead);
      // A few rows at a time, so that their stores drain while the next are multiplied.
      std::optional<PanelWriter> writers[kSparseWidth / kPanel];
      for (int64_t first = p * kSparseWidth; auto& writer : writers)
        writer.emplace(epilogue, task / blocks, box.samples.first, Range{first, kPanel}), first += kPanel;
      const SparseRows last = chunk(chunks - 1);
      for_blocks({0, box.points()}, kWrittenRows, [&](Range run) {
        multiply(last, run, ahead);
        for (float* values = sums + run.first * kPanel; auto& writer : writers)
          writer->take(values, base, &rows[run.first], run.count), values += c_panel;
      });
      for (auto& writer : writers) writer->finish();
    }
  });
  epilogue.finish();
}

// The microkernel's rows are channels of x, and its sum runs over a box of at most kSparseDepth pixels.
inline void sparse_weight_gradient(const Convolution& conv, const SparseGradientPlan& plan) {
  const SparseGradientScratch layout(plan, kLanes);
  const Axes axes = window_axes({}, conv.y.size);
  const int64_t pitch = layout.pitch, x_blocks = ceil_div(conv.x.channels, plan.x_channels);
  const Boxes x_boxes(conv.y.batch, axes, plan.box, pitch), y_boxes(conv.y.batch, axes, plan.box, kSparseWidth);
  const int64_t c_panel = plan.x_channels * kPanel, panels = plan.y_channels / kPanel;
  const auto inputs = [&](int64_t block) { return piece(conv.x.channels, plan.x_channels, block % x_blocks); };
  const auto outputs = [&](int64_t block) { return piece(conv.y.channels, plan.y_channels, block / x_blocks); };
  const auto sum = [&](int64_t block, Range own, float* result, float* scratch) {
    float *const x = layout.x.in(scratch), *const transposed = layout.transposed.in(scratch),
                 *const grad = layout.y.in(scratch);
    const Range c = inputs(block), k = outputs(block);
    fill(transposed, 0, layout.transposed.floats);
    thread_local Lookahead ahead;
    std::vector<std::uint64_t> masks(c.count);
    for (int64_t index = own.first; index < own.end(); index++) {
      const Box box = x_boxes[index];
      x_boxes.stage(conv.x, box, c, x);
      transpose_matrix(box.points(), c.count, x, pitch, transposed, kSparseDepth);
      find_nonzeros(transposed, kSparseDepth, c.count, box.points(), masks.data());
      ahead.clear();
      x_boxes.look_ahead(conv.x, index + 1, c, ahead), y_boxes.look_ahead(conv.y, index + 1, k, ahead);
      ahead.pace(1.0 * box.points() * c.count * k.count / kLanes);
      for (int64_t j = 0; j < k.count; j += kSparseWidth) {
        y_boxes.stage(conv.y, box, {k.first + j, kSparseWidth}, grad);
        multiply({transposed, masks.data(), kSparseDepth, grad, result + j / kPanel * c_panel, c_panel, box.points(),
                  all_finite(grad, box.points() * kSparseWidth), index > own.first},
                 {0, c.count}, ahead);
      }
    }
  };
  const WeightBlocks blocks{x_blocks * ceil_div(conv.y.channels, plan.y_channels), panels * c_panel, layout.floats,
                            panels};
  reduce_weight_blocks(plan, blocks, x_boxes.count(), sum, [&](int64_t block, int64_t p, const float* result) {
    const Range k = overlap(outputs(block), {outputs(block).first + p * kPanel, kPanel});
    if (k.count) unpack_panel(result + p * c_panel, kPanel, 0, 1, k, inputs(block), conv.weights);
  });
}

}  // namespace mkldnn_ext::kernels::TIER
