// Divides a weight gradient between threads. It is cut into blocks that stay in cache while the whole batch streams
// past. Only when there are too few blocks is the batch cut as well, so that a large gradient is never replicated.
#pragma once

#include "kernels/boxes.h"

namespace mkldnn_ext::kernels::TIER {

struct WeightBlocks {
  int64_t count;           // of blocks
  int64_t floats;          // in one block's result
  int64_t scratch_floats;  // that `sum` needs besides
};

// sum(block, boxes, result, scratch) overwrites `result` with the block's gradient over a range of boxes, and
// write(block, result) stores a finished block. The order of additions depends only on `threads`.
template <class Sum, class Write>
void reduce_weight_blocks(int64_t threads, const WeightBlocks& blocks, int64_t boxes, Sum sum, Write write) {
  const int64_t balanced = blocks.count >= 4 * threads ? 1 : threads / std::gcd(threads, blocks.count);
  // A small gradient is cut finer still, so that a thread that is ahead can take over work.
  const bool fine =
      blocks.count * blocks.floats <= cache_floats() / 4 && boxes * blocks.count >= 64 * threads && threads > 1;
  const int64_t parts = std::min({fine ? boxes : balanced, ceil_div(4 * threads, blocks.count), boxes});
  const int64_t floats = round_up(blocks.floats, 16);
  if (parts == 1) {
    return parallel_tasks(threads, blocks.count, floats + blocks.scratch_floats, [&](int64_t block, float* scratch) {
      sum(block, Range{0, boxes}, scratch, scratch + floats);
      write(block, scratch);
    });
  }
  const Scratch partial(blocks.count * parts * floats);
  parallel_tasks(threads, blocks.count * parts, blocks.scratch_floats, [&](int64_t task, float* scratch) {
    float* result = partial.data() + task * floats;
    fill(result, 0, floats);  // its padding is added below too
    sum(task / parts, share(boxes, parts, task % parts), result, scratch);
  });
  parallel_tasks(threads, blocks.count, 0, [&](int64_t block, float*) {
    float* total = partial.data() + block * parts * floats;
    for (int64_t part = 1; part < parts; part++) {
      for (int64_t i = 0; i < floats; i += kLanes) store(total + i, load(total + i) + load(total + part * floats + i));
    }
    write(block, total);
  });
}

// The size that cuts `total` evenly into pieces of at most about `most`, in multiples of `unit`.
inline int64_t even_size(int64_t total, int64_t most, int64_t unit) {
  return std::min(total, round_up(ceil_div(total, ceil_div(total, std::max(most, unit))), unit));
}

}  // namespace mkldnn_ext::kernels::TIER
