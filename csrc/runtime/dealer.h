// Deals tasks to threads by work stealing. Each thread starts with an even share of the tasks and runs it in order. So
// its next task is the one that it has prefetched, and consecutive layers find their data in its cache and on its NUMA
// node. A thread whose share is used up steals the second half of another's.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/parallel.h"

namespace mkldnn_ext {

class Dealer {
 public:
  static constexpr int64_t kMostTasks = UINT32_MAX;

  // The tasks [first, end). Both bounds fit in one atomic word.
  struct alignas(8) Run {
    std::uint32_t first = 0, end = 0;
    explicit operator bool() const { return first < end; }
  };

  Dealer(int64_t threads, int64_t tasks)
      : heap_shares_(threads > kInlineShares ? threads : 0),
        shares_(threads > kInlineShares ? heap_shares_.data() : inline_shares_.data(), threads) {
    for (int64_t thread = 0; thread < threads; thread++) {
      const std::uint32_t first = share_start(tasks, threads, thread);
      const std::uint32_t end = share_start(tasks, threads, thread + 1);
      shares_[thread].remaining.store({first, end}, kRelaxed);
    }
  }

  // Returns the tasks that `thread` is to run next. The run is empty once no task is left.
  Run next_run(int64_t thread) {
    const Run run = take(shares_[thread]);
    return run ? run : steal(thread);
  }

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;  // the parallel region's start and end publish all data

  // Up to this many threads, a region allocates nothing. With more, waking them takes far longer than an allocation.
  static constexpr int64_t kInlineShares = 16;

  // Each share has a cache line to itself.
  struct alignas(64) Share {
    std::atomic<Run> remaining;
  };

  // Takes an eighth of what remains. That needs few atomic operations, and leaves most of the share to be stolen.
  static Run take(Share& share) {
    Run remaining = share.remaining.load(kRelaxed);
    while (remaining) {
      const std::uint32_t cut = remaining.first + std::max<std::uint32_t>((remaining.end - remaining.first) / 8, 1);
      if (share.remaining.compare_exchange_weak(remaining, {cut, remaining.end}, kRelaxed))
        return {remaining.first, cut};
    }
    return {};
  }

  // Returns the first of the stolen tasks. The others become the thief's share.
  Run steal(int64_t thief) {
    for (std::size_t distance = 1; distance < shares_.size(); distance++) {
      Share& victim = shares_[(thief + distance) % shares_.size()];
      Run remaining = victim.remaining.load(kRelaxed);
      while (remaining) {
        const std::uint32_t middle = remaining.first + (remaining.end - remaining.first) / 2;
        if (!victim.remaining.compare_exchange_weak(remaining, {remaining.first, middle}, kRelaxed)) continue;
        shares_[thief].remaining.store({middle + 1, remaining.end}, kRelaxed);
        return {middle, middle + 1};
      }
    }
    return {};
  }

  std::array<Share, kInlineShares> inline_shares_;
  std::vector<Share> heap_shares_;
  const std::span<Share> shares_;  // one for each thread, in one of those two
};

}  // namespace mkldnn_ext
