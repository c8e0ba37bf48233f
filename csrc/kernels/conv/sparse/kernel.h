// The two passes of a 1x1 layer that multiply x, without the zeros that a ReLU has left in it. A bit mask names each
// row's nonzeros. The row's sums fill the registers, and each nonzero multiplies a row of a panel in the first cache.
#pragma once

#include "kernels/conv/driver.h"
#include "kernels/conv/sparse/plan.h"

namespace mkldnn_ext::kernels::TIER {

constexpr int kSparseWidth = kSparseVectors * kLanes, kSparseDepth = sparse_depth(kLanes);

constexpr std::uint64_t lowest_bits(int64_t count) { return ~std::uint64_t{0} >> (64 - count); }

// For each row, one bit for each of its `length` factors that is not zero. A row's last vector is read whole.
inline void find_nonzeros(const float* a, int64_t pitch, int64_t rows, int64_t length, std::uint64_t* masks) {
  for (int64_t i = 0; i < rows; i++, a += pitch) {
    std::uint64_t mask = 0;
    for (int64_t k = 0; k < length; k += kLanes) mask |= std::uint64_t{nonzero_lanes(load(a + k))} << k;
    masks[i] = mask & lowest_bits(length);
  }
}

// For each row i and lane j:
//   c[j / kPanel * c_panel + i * kPanel + j % kPanel] (+)= sum over k < length of a[i * a_pitch + k] * b[k][j]
struct SparseGemm {
  const float* a;
  const std::uint64_t* masks;
  int64_t a_pitch;
  const float* b;
  float* c;
  int64_t c_panel, length;
  bool skips;  // A zero times an infinity is NaN, so b has to be finite for that.
  bool accumulates;
};

[[gnu::noinline]] inline void multiply(const SparseGemm& given, Range rows, Lookahead& ahead) {
  const SparseGemm g = given;  // a local copy, which the stores below cannot alias
  const std::uint64_t always = g.skips ? 0 : lowest_bits(g.length);
  const int lines = ahead.lines_during(kSparseVectors * g.length);
  for (int64_t i = rows.first; i < rows.end(); i++) {
    const float* const a = g.a + i * g.a_pitch;
    ahead.fetch(lines);
    Vec sum[kSparseVectors] = {};
    for (std::uint64_t mask = g.masks[i] | always; mask; mask &= mask - 1) {
      const std::uint64_t k = __builtin_ctzll(mask);
      const Vec factor = broadcast(a + k);
      const float* b = g.b + k * kSparseWidth;
      asm("" : "+r"(b));  // a plain address keeps each load fused with its multiplication
      UNROLL for (int v = 0; v < kSparseVectors; v++) sum[v] += factor * load(b + v * kLanes);
    }
    UNROLL for (int v = 0; v < kSparseVectors; v++) {
      float* const c = g.c + v / kPanelVectors * g.c_panel + i * kPanel + v % kPanelVectors * kLanes;
      store(c, g.accumulates ? sum[v] + load(c) : sum[v]);
    }
  }
}

// The rows are pixels, and the sum runs over the channels of x, a chunk of kSparseDepth at a time.
class SparseForward final : public BoxKernel {
 public:
  using BoxKernel::BoxKernel;

  Verdict run() {
    weights_.share(plan_.threads);
    return write_image({boxes_, boxes_, ceil_div(results_, plan_.result_block), layout_.floats});
  }

 private:
  Range chunk(int64_t i) const { return piece(inputs_, kSparseDepth, i % chunks_); }

  // It also fetches this task's weights. About a fifth of the products' time goes into other work.
  void look_ahead(const Task& task) const override {
    const Range channels = writes(task.place.block);
    if (weights_.overflow_cache())
      task.ahead.add(weights_.get(channels.first / kSparseWidth * chunks_),
                     4 * channels.count * chunks_ * kSparseDepth);
    boxes_.look_ahead(input_, task.next.box, reads(0), task.ahead);
    task.ahead.pace(0.8 * multiplications(task));
  }

  void compute(const Task& task) const override {
    const int64_t pixels = task.box.points();
    thread_local std::vector<std::uint64_t> masks;
    masks.resize(chunks_ * pixels);
    for (int64_t i = 0; i < chunks_; i++)
      find_nonzeros(task.scratch + chunk(i).first, layout_.pitch, pixels, chunk(i).count, &masks[i * pixels]);
    for_blocks(writes(task.place.block), kSparseWidth, [&](Range panel) {
      for (int64_t i = 0; i < chunks_; i++) {
        const int64_t index = panel.first / kSparseWidth * chunks_ + i;
        const SparseGemm g{.a = task.scratch + chunk(i).first,
                           .masks = &masks[i * pixels],
                           .a_pitch = layout_.pitch,
                           .b = weights_.get(index),
                           .c = layout_.y.in(task.scratch),
                           .c_panel = boxes_.most_points() * kPanel,
                           .length = chunk(i).count,
                           .skips = is_finite_[index] != 0,
                           .accumulates = i > 0};
        i + 1 < chunks_ ? multiply(g, {0, pixels}, task.ahead) : multiply_and_write(task, g, panel);
      }
    });
  }

  // So few rows are written at a time that their stores drain while the next are multiplied.
  void multiply_and_write(const Task& task, const SparseGemm& g, Range panel) const {
    constexpr int kRows = 4, kWriters = kSparseWidth / kPanel;
    std::optional<PanelWriter> writers[kWriters];
    for (int j = 0; j < kWriters; j++) writers[j].emplace(writer_for(task, piece_of(panel, kPanel, j)));
    const int64_t base = offset_of(task.box, result_);
    for_blocks({0, task.box.points()}, kRows, [&](Range rows) {
      multiply(g, rows, task.ahead);
      for (int j = 0; j < kWriters; j++)
        writers[j]->take(g.c + j * g.c_panel + rows.first * kPanel, base, &offsets_[rows.first], rows.count);
    });
    for (auto& writer : writers) writer->finish();
  }

  const int64_t chunks_ = ceil_div(inputs_, kSparseDepth);
  const SparseScratch layout_{plan_, kLanes, conv_.pass};
  const Boxes boxes_{input_.batch, window_axes({}, input_.size), plan_.box, layout_.pitch};
  const std::vector<int64_t> offsets_ = multiples(boxes_.most_points(), result_.pitch);
  std::vector<char> is_finite_ = std::vector<char>(results_ / kSparseWidth * chunks_);
  PackedWeights weights_{
      {std::ssize(is_finite_), 1, kSparseDepth, kSparseWidth},
      [this](int64_t i) { return filters_of(conv_, 0, piece(results_, kSparseWidth, i / chunks_), chunk(i)); },
      [this](int64_t i, float* panel) { is_finite_[i] = all_finite(panel, chunk(i).count * kSparseWidth); }};
};

// The rows are channels of x, and the sum runs over a box of at most kSparseDepth pixels. With one tap, the listed
// method's lists would be used too few times to repay making them.
class SparseWeightGradient final : public BoxKernel {
 public:
  using BoxKernel::BoxKernel;

  Verdict run() {
    sum_weight_gradient({x_boxes_, y_boxes_, x_blocks_ * ceil_div(results_, plan_.result_block), layout_.floats},
                        {plan_.result_block / kPanel, panel_floats_, plan_.input_block});
    return Verdict::done;
  }

 private:
  Range reads(int64_t block) const override { return piece(inputs_, plan_.input_block, block % x_blocks_); }
  Range writes(int64_t block) const override { return piece(results_, plan_.result_block, block / x_blocks_); }

  std::pair<WeightPanel, int64_t> gradient_panel(int64_t block, int64_t p) const override {
    return {{conv_.weight_gradient, piece_of(writes(block), kPanel, p), reads(block)}, kPanel};
  }

  void compute(const Task& task) const override {
    float *const x = layout_.transposed_x.in(task.scratch), *const y = layout_.y.in(task.scratch);
    const int64_t pixels = task.box.points(), rows = reads(task.place.block).count;
    const Range channels = writes(task.place.block);
    thread_local std::vector<std::uint64_t> masks;
    masks.resize(rows);
    transpose_matrix(pixels, rows, task.scratch, layout_.pitch, x, kSparseDepth);
    find_nonzeros(x, kSparseDepth, rows, pixels, masks.data());
    for_blocks(channels, kSparseWidth, [&](Range panel) {
      y_boxes_.stage(conv_.y, task.box, panel, y);
      float* const sums = task.sums + (panel.first - channels.first) / kPanel * panel_floats_;
      const bool skips = all_finite(y, pixels * kSparseWidth);
      multiply({x, masks.data(), kSparseDepth, y, sums, panel_floats_, pixels, skips, !task.is_first}, {0, rows},
               task.ahead);
    });
  }

  const SparseScratch layout_{plan_, kLanes, conv_.pass};
  const Boxes x_boxes_{input_.batch, window_axes({}, input_.size), plan_.box, layout_.pitch};
  const Boxes y_boxes_{input_.batch, window_axes({}, input_.size), plan_.box, kSparseWidth};
  const int64_t x_blocks_ = ceil_div(inputs_, plan_.input_block), panel_floats_ = plan_.input_block * kPanel;
};

}  // namespace mkldnn_ext::kernels::TIER
