// Divides a weight gradient between threads. It is cut into blocks that stay in cache while the batch streams past.
// Where that gives too few tasks the batch is cut into parts as well, and all threads add the parts up by slices.
#pragma once

#include "kernels/io/boxes.h"

namespace mkldnn_ext::kernels::TIER {

constexpr int64_t kPieceChannels = 16;  // of x, that one task writes after the parts are added

struct WeightBlocks {
  int64_t count;           // of blocks
  int64_t floats;          // in one block's result
  int64_t scratch_floats;  // that `sum` needs besides
  int64_t pieces = 1;      // in which a block can be written
};

// sum(block, boxes, result, scratch) overwrites `result` with the block's gradient over a range of boxes, and
// write(block, piece, result) stores a piece of a finished block. The order of additions depends only on the plan.
template <class Sum, class Write>
void reduce_weight_blocks(const WeightPlan& plan, const WeightBlocks& blocks, int64_t boxes, Sum sum, Write write) {
  const int64_t parts = std::min(plan.parts, boxes), floats = round_up(blocks.floats, 16);
  if (parts == 1) {
    return parallel_tasks(plan.threads, blocks.count, floats + blocks.scratch_floats,
                          [&](int64_t block, float* scratch) {
                            sum(block, Range{0, boxes}, scratch, scratch + floats);
                            for (int64_t i = 0; i < blocks.pieces; i++) write(block, i, scratch);
                          });
  }
  // Neighbouring tasks take the same boxes, which they then find in cache.
  const int64_t all = blocks.count * floats;
  const Scratch partial(parts * all);
  parallel_tasks(plan.threads, parts * blocks.count, blocks.scratch_floats, [&](int64_t task, float* scratch) {
    sum(task % blocks.count, share(boxes, parts, task / blocks.count), partial.data() + task * floats, scratch);
  });
  const int64_t threads = threads_for(0.25 * parts * all, plan.threads);
  const int64_t slice = round_up(std::min<int64_t>(ceil_div(all, 2 * threads), 2048), 16);
  parallel_tasks(threads, ceil_div(all, slice), 0, [&](int64_t task, float*) {
    const Range own = piece(all, slice, task);
    float* const total = partial.data() + own.first;
    for (int64_t part = 1; part < parts; part++) {
      for (int64_t i = 0; i < own.count; i += kLanes) add_to(total + i, load(total + part * all + i));
    }
  });
  parallel_tasks(threads_for(2.0 * all, plan.threads), blocks.count * blocks.pieces, 0, [&](int64_t task, float*) {
    write(task / blocks.pieces, task % blocks.pieces, partial.data() + task / blocks.pieces * floats);
  });
}

// Whether a weight gradient of that many filters holds no NaN or infinity.
inline bool is_finite(const Weights& gradient, int64_t filters, int64_t threads) {
  const int64_t size = filters * gradient.k_stride, pieces = threads_for(0.2 * size, threads);
  std::vector<char> is_spoilt(pieces);
  parallel_tasks(pieces, pieces, 0, [&](int64_t task, float*) {
    const Range own = share(size, pieces, task);
    Bits found{};
    with_type(gradient.dtype, [&]<class T>(T) {
      for_vectors(own.count, [&](int64_t i, auto lanes) INLINE_LAMBDA {
        const Vec value = load(static_cast<const T*>(gradient.data) + own.first + i, lanes);
        found |= Bits(value - value);
      });
    });
    is_spoilt[task] = any_lane(found);
  });
  return std::ranges::count(is_spoilt, 1) == 0;
}

}  // namespace mkldnn_ext::kernels::TIER
