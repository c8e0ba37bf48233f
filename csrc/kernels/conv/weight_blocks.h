// Divides a weight gradient between threads. It is cut into blocks that stay in cache while the batch streams past.
// Where that gives too few tasks the boxes are cut into parts as well, and all threads add the parts up by slices.
#pragma once

#include "kernels/io/boxes.h"

namespace mkldnn_ext::kernels::TIER {

struct WeightBlocks {
  int64_t count;           // of blocks
  int64_t floats;          // in one block's sums
  int64_t scratch_floats;  // that `sum` needs besides
  int64_t pieces;          // in which a block can be written
};

// sum(block, boxes, sums, scratch) overwrites `sums` with the block's gradient over a range of boxes, and
// write(block, piece, sums) stores a piece of a finished block. The order of additions depends only on the plan.
inline void reduce_weight_blocks(const Plan& plan, const WeightBlocks& blocks, int64_t boxes,
                                 const std::function<void(int64_t, Range, float*, float*)>& sum,
                                 const std::function<void(int64_t, int64_t, const float*)>& write) {
  const int64_t parts = std::min(plan.parts, boxes), floats = round_up(blocks.floats, kLineFloats);
  if (parts == 1) {
    return parallel_tasks(plan.threads, blocks.count, floats + blocks.scratch_floats, [&](int64_t block, float* sums) {
      sum(block, {0, boxes}, sums, sums + floats);
      for (int64_t i = 0; i < blocks.pieces; i++) write(block, i, sums);
    });
  }
  // Neighbouring tasks take the same boxes, which they then find in cache.
  const int64_t all = blocks.count * floats;
  const Scratch partial(parts * all);
  parallel_tasks(plan.threads, parts * blocks.count, blocks.scratch_floats, [&](int64_t task, float* scratch) {
    sum(task % blocks.count, share(boxes, parts, task / blocks.count), partial.data() + task * floats, scratch);
  });
  const int64_t threads = threads_for(0.25 * parts * all, plan.threads);
  const int64_t size = round_up(std::min(ceil_div(all, 2 * threads), kMostAddedFloats), kLineFloats);
  parallel_tasks(threads, ceil_div(all, size), 0, [&](int64_t task, float*) {
    const Range slice = piece(all, size, task);
    float* const total = partial.data() + slice.first;
    for (int64_t part = 1; part < parts; part++) {
      for (int64_t i = 0; i < slice.count; i += kLanes) add_to(total + i, load(total + part * all + i));
    }
  });
  parallel_tasks(threads_for(2.0 * all, plan.threads), blocks.count * blocks.pieces, 0, [&](int64_t task, float*) {
    write(task / blocks.pieces, task % blocks.pieces, partial.data() + task / blocks.pieces * floats);
  });
}

// Whether there is no NaN or infinity.
template <class T>
bool all_finite(const T* values, int64_t count) {
  Bits differences{};
  for_vectors(count, [&](int64_t i, auto lanes) INLINE_LAMBDA {
    const Vec value = load(values + i, lanes);
    differences |= Bits(value - value);
  });
  return !any_lane(differences << 1);
}

// The same for a weight gradient of that many filters.
inline bool is_finite(const Weights& gradient, int64_t filters, int64_t threads) {
  const int64_t size = filters * gradient.k_stride, pieces = threads_for(0.2 * size, threads);
  std::atomic<bool> result = true;
  parallel_tasks(pieces, pieces, 0, [&](int64_t task, float*) {
    const Range part = share(size, pieces, task);
    with_type(gradient.dtype, [&]<class T>(T) {
      if (!all_finite(static_cast<const T*>(gradient.data) + part.first, part.count)) result = false;
    });
  });
  return result;
}

}  // namespace mkldnn_ext::kernels::TIER
