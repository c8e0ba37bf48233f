// The input gradient of a 1x1 layer, without the elements that a ReLU's derivative is about to mask. Each of the others
// is a dot product of a pixel of y, which is held in registers, with a column of the weights.
//
//   for each strip of x's channels: find each pixel's mask
//     for each chunk of y's channels, each pixel, and each bit of its mask: add to a vector of sums
//     add up each vector's lanes, and spread the totals to their places
#pragma once

#include "kernels/conv/masked/plan.h"
#include "kernels/conv/sparse/kernel.h"

namespace mkldnn_ext::kernels::TIER {

class MaskedGradient final : public BoxKernel {
 public:
  using BoxKernel::BoxKernel;

  Verdict run() {
    weights_.share(plan_.threads);
    return write_image({boxes_, boxes_, ceil_div(results_, plan_.result_block), layout_.floats});
  }

 private:
  Range strip(int64_t i) const { return piece(results_, kMaskedStrip, i); }

  // One bit for each of a pixel's channels `c` that the derivative lets through.
  void find_masks(const Box& box, int64_t base, Range c, std::uint64_t* masks) const {
    const FastCase* const x = epilogue_->fused;
    const bool clamps = x && x->act.kind == Act::clamp;
    std::fill_n(masks, box.points(), clamps ? 0 : lowest_bits(c.count));
    if (!clamps) return;
    with_type(x->dtype, [&]<class T>(T) {
      for_vectors(c.count, [&](int64_t j, auto lanes) INLINE_LAMBDA {
        const Activator<Act::clamp> act(x->act, c.first + j);
        const Normalizer<T> norm(*x, box.samples.first, c.first + j);
        const T* values = static_cast<const T*>(x->data) + base + c.first + j;
        const Vec ones = first_lanes(splat(1), lanes);
        for (int64_t i = 0; i < box.points(); i++, values += result_.pitch)
          masks[i] |= std::uint64_t{nonzero_lanes(act.backward(ones, norm(load(values, lanes))))} << j;
      });
    });
  }

  // Adds one chunk to a vector of sums for each bit of the masks. Returns where those end.
  template <bool Accumulates>
  [[gnu::noinline]] float* multiply(const float* grad, const float* weights, std::span<const std::uint64_t> masks,
                                    float* sums, Lookahead& ahead) const {
    const int lines = ahead.lines_during(kSparseVectors * kMaskedStrip);
    const int64_t pitch = layout_.pitch;
    for (std::uint64_t mask : masks) {
      ahead.fetch(lines);
      Vec row[kSparseVectors];
      UNROLL for (int v = 0; v < kSparseVectors; v++) row[v] = load(grad + v * kLanes);
      grad += pitch;
      for (; mask; mask &= mask - 1, sums += kLanes) {
        const float* column = weights + static_cast<std::uint64_t>(__builtin_ctzll(mask)) * kSparseWidth;
        asm("" : "+r"(column));  // a plain address keeps each load fused with its multiplication
        Vec sum = Accumulates ? load(sums) : Vec{};
        UNROLL for (int v = 0; v < kSparseVectors; v++) sum += row[v] * load(column + v * kLanes);
        store(sums, sum);
      }
    }
    return sums;
  }

  // Adds up the lanes of each vector of sums, and puts the totals in their places as [panel][pixel][channel].
  [[gnu::noinline]] void spread(float* sums, float* end, std::span<const std::uint64_t> masks, float* values) const {
    fill(end, 0, kLanes * kLanes);
    for (float *from = sums, *to = sums; from < end; from += kLanes * kLanes, to += kLanes) {
      Vec vectors[kLanes];
      UNROLL for (int i = 0; i < kLanes; i++) vectors[i] = load(from + i * kLanes);
      store(to, totals(vectors));
    }
    const std::uint64_t panel = masks.size() * kPanel;
    fill(values, 0, kMaskedStrip * masks.size());
    for (std::uint64_t mask : masks) {
      for (; mask; mask &= mask - 1) {
        const std::uint64_t c = __builtin_ctzll(mask);
        values[c / kPanel * panel + c % kPanel] = *sums++;
      }
      values += kPanel;
    }
  }

  // A task has too much to fetch at once, so `compute` looks ahead for each strip.
  void look_ahead(const Task&) const override {}

  void compute(const Task& task) const override {
    float *const sums = layout_.sums.in(task.scratch), *const values = layout_.values.in(task.scratch);
    const int64_t base = offset_of(task.box, result_), pixels = task.box.points();
    const Range block = writes(task.place.block);
    thread_local std::vector<std::uint64_t> masks;
    masks.resize(pixels);
    for_blocks(block, kMaskedStrip, [&](Range channels) {
      const int64_t index = channels.first / kMaskedStrip;
      const float* const weights = weights_.get(index * chunks_);
      find_masks(task.box, base, channels, masks.data());

      const bool is_last = channels.end() == block.end();
      task.ahead.clear();
      if (weights_.overflow_cache()) task.ahead.add(weights + weights_.floats, 4 * chunks_ * weights_.floats);
      epilogue_->look_ahead(boxes_, (is_last ? task.next : task.place).box, strip((index + 1) % strips_), task.ahead);
      if (is_last) boxes_.look_ahead(input_, task.next.box, reads(0), task.ahead);
      task.ahead.pace(1.0 * pixels * chunks_ * kSparseVectors * kMaskedStrip);

      float* const end = multiply<false>(task.scratch, weights, masks, sums, task.ahead);
      for (int64_t i = 1; i < chunks_; i++)
        multiply<true>(task.scratch + i * kSparseWidth, weights + i * weights_.floats, masks, sums, task.ahead);
      spread(sums, end, masks, values);
      for_blocks(channels, kPanel, [&](Range panel) {
        constexpr int64_t kRows = 32;  // that stay in the first cache between the epilogue's steps
        PanelWriter writer = writer_for(task, panel);
        float* const first = values + (panel.first - channels.first) * pixels;
        for_blocks({0, pixels}, kRows,
                   [&](Range run) { writer.take(first + run.first * kPanel, base, &offsets_[run.first], run.count); });
        writer.finish();
      });
    });
  }

  const MaskedScratch layout_{plan_, kRegisters, inputs_};
  const Boxes boxes_{input_.batch, window_axes({}, input_.size), plan_.box, layout_.pitch};
  const int64_t strips_ = ceil_div(results_, kMaskedStrip), chunks_ = inputs_ / kSparseWidth;
  const std::vector<int64_t> offsets_ = multiples(boxes_.most_points(), result_.pitch);
  // [strip][chunk][channel of x][channel of y]
  PackedWeights weights_{{strips_ * chunks_, 1, kMaskedStrip, kSparseWidth}, [this](int64_t i) {
                           return WeightPanel{conv_.weights, piece(inputs_, kSparseWidth, i % chunks_),
                                              strip(i / chunks_)};
                         }};
};

}  // namespace mkldnn_ext::kernels::TIER
