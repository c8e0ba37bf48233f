// Deals tasks to threads, by work stealing. Each thread owns an even share and takes it in order. So the next task is
// the one that it has prefetched, and consecutive layers find their data in its cache and on its NUMA node.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

namespace mkldnn_ext {

class Dealer {
 public:
  static constexpr std::int64_t kMostTasks = UINT32_MAX;

  struct alignas(8) Run {
    std::uint32_t first = 0, end = 0;
    explicit operator bool() const { return first < end; }
  };

  Dealer(std::int64_t threads, std::int64_t tasks) : shares_(threads) {
    const auto start = [&](std::int64_t thread) -> std::uint32_t { return tasks * thread / threads; };
    for (std::int64_t i = 0; i < threads; i++) shares_[i].left.store({start(i), start(i + 1)}, kRelaxed);
  }

  // It is empty once no task is left.
  Run next_run(std::int64_t thread) {
    auto& own = shares_[thread].left;
    for (Run left = own.load(kRelaxed); left;) {
      // An eighth at a time takes few atomic operations, and leaves most of the share for others to steal.
      const std::uint32_t cut = left.first + std::max<std::uint32_t>((left.end - left.first) / 8, 1);
      if (own.compare_exchange_weak(left, {cut, left.end}, kRelaxed)) return {left.first, cut};
    }
    for (std::size_t i = 1; i < shares_.size(); i++) {
      auto& other = shares_[(thread + i) % shares_.size()].left;
      for (Run left = other.load(kRelaxed); left;) {
        const std::uint32_t half = left.first + (left.end - left.first) / 2;
        if (!other.compare_exchange_weak(left, {left.first, half}, kRelaxed)) continue;
        own.store({half + 1, left.end}, kRelaxed);
        return {half, half + 1};
      }
    }
    return {};
  }

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;  // the region's start and end publish all data

  struct alignas(64) Share {
    std::atomic<Run> left;
  };
  std::vector<Share> shares_;
};

}  // namespace mkldnn_ext
