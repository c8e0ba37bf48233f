// The input gradient of a 1x1 layer, without the elements that a ReLU's derivative is about to mask. Each of the others
// is a dot product of a pixel of grad_y, which is held in registers, with a column of the weights.
#pragma once

#include "kernels/conv/sparse/rows.h"
#include "kernels/gemm/packing.h"

namespace mkldnn_ext::kernels::TIER {

class MaskedGradient {
 public:
  MaskedGradient(const Convolution& conv, const MaskedPlan& plan) : conv_(conv), plan_(plan) {}

  void run() const {
    parallel_tasks(threads_for(1.0 * strips_ * strip_floats_, plan_.threads), strips_ * chunks_, 0,
                   [&](int64_t task, float*) {
                     pack_panel(conv_.weights, 1, {task % chunks_ * kSparseWidth, kSparseWidth}, strip(task / chunks_),
                                packed_.data() + task * kChunkFloats, kSparseWidth);
                   });
    parallel_tasks(plan_.threads, boxes_.count() * blocks_, layout_.floats,
                   [&](int64_t task, float* scratch) { run_task(task, scratch); });
    epilogue_.finish();
  }

 private:
  static constexpr int64_t kChunkFloats = kMaskedStrip * kSparseWidth;

  Range strip(int64_t i) const { return piece(conv_.x.channels, kMaskedStrip, i); }

  // One bit for each of a pixel's channels `c` that the derivative lets through.
  void find_masks(const Box& box, int64_t base, Range c, std::uint64_t* masks) const {
    const FastCase* const x = epilogue_.fused;
    const bool clamps = x && x->act.kind == Act::clamp;
    std::fill_n(masks, box.points(), clamps ? 0 : ~std::uint64_t{0} >> (64 - c.count));
    if (!clamps) return;
    with_type(x->dtype, [&]<class T>(T) {
      for_vectors(c.count, [&](int64_t j, auto lanes) INLINE_LAMBDA {
        const Activator<Act::clamp> act(x->act, c.first + j);
        const Normalizer<T> norm(*x, box.samples.first, c.first + j);
        const T* values = static_cast<const T*>(x->data) + base + c.first + j;
        const Vec ones = first_lanes(splat(1), lanes);
        for (int64_t i = 0; i < box.points(); i++, values += conv_.x.pitch)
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
      for (grad += pitch; mask; mask &= mask - 1, sums += kLanes) {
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

  // Hands channels `c` of a box to the epilogue. Pixel i goes to base + rows_[i].
  void write(int64_t index, const Box& box, int64_t base, Range c, float* values) const {
    for_blocks(c, kPanel, [&](Range k) {
      PanelWriter writer(epilogue_, index, box.samples.first, k);
      for_blocks({0, box.points()}, 32,
                 [&](Range run) { writer.take(values + run.first * kPanel, base, &rows_[run.first], run.count); });
      writer.finish();
      values += box.points() * kPanel;
    });
  }

  void run_task(int64_t task, float* scratch) const {
    float *const grad = layout_.staged.in(scratch), *const sums = layout_.sums.in(scratch);
    float* const values = layout_.values.in(scratch);
    // A box is part of one sample or several whole ones, so its pixels follow each other.
    const int64_t index = task / blocks_;
    const Box box = boxes_[index];
    const int64_t base = (box.samples.first * conv_.x.size[2] + box.axis[2].first) * conv_.x.pitch;
    const Range own = piece(strips_, plan_.results / kMaskedStrip, task % blocks_);
    boxes_.stage(conv_.y, box, {0, conv_.y.channels}, grad);
    thread_local std::vector<std::uint64_t> masks;
    thread_local Lookahead ahead;
    masks.resize(box.points());
    for (int64_t s = own.first; s < own.end(); s++) {
      const Range c = strip(s);
      const float* const weights = packed_.data() + s * strip_floats_;
      find_masks(box, base, c, masks.data());
      ahead.clear();
      if (strips_ * strip_floats_ > cache_floats() / 2) ahead.add(weights + kChunkFloats, 4 * strip_floats_);
      const bool last = s + 1 == own.end();
      epilogue_.look_ahead(boxes_, last ? (task + 1) / blocks_ : index, strip((s + 1) % strips_), ahead);
      if (last) boxes_.look_ahead(conv_.y, (task + 1) / blocks_, {0, conv_.y.channels}, ahead);
      ahead.pace(1.0 * box.points() * chunks_ * kSparseVectors * kMaskedStrip);
      float* const end = multiply<false>(grad, weights, masks, sums, ahead);
      for (int64_t i = 1; i < chunks_; i++)
        multiply<true>(grad + i * kSparseWidth, weights + i * kChunkFloats, masks, sums, ahead);
      spread(sums, end, masks, values);
      write(index, box, base, c, values);
    }
  }

  const Convolution& conv_;
  const MaskedPlan& plan_;
  const MaskedScratch layout_{plan_, kRegisters, conv_.y.channels};
  const Boxes boxes_{conv_.y.batch, window_axes({}, conv_.y.size), plan_.box, layout_.pitch};
  const Epilogue epilogue_{conv_, conv_.x, boxes_.count(), plan_.box.samples == 1};
  const int64_t strips_ = ceil_div(conv_.x.channels, kMaskedStrip), blocks_ = ceil_div(conv_.x.channels, plan_.results);
  const int64_t chunks_ = conv_.y.channels / kSparseWidth, strip_floats_ = chunks_ * kChunkFloats;
  const Scratch packed_{strips_ * strip_floats_};  // [strip][chunk][channel of x][channel of y]
  const std::vector<int64_t> rows_ = multiples(boxes_.most_points(), conv_.x.pitch);
};

}  // namespace mkldnn_ext::kernels::TIER
