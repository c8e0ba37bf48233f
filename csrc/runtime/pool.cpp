#include "runtime/pool.h"

#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/Exception.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

namespace mkldnn_ext::pool {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t kSmallest = SIZE_MAX;  // the sanitizer has to see every buffer's bounds
#else
constexpr std::size_t kSmallest = 32 << 10;  // malloc recycles smaller buffers well
#endif
constexpr std::size_t kGranule = 256;
constexpr std::size_t kRegionBytes = std::size_t{2} << 30;  // address space; only the pages in use are resident

std::size_t rounded(std::size_t bytes, std::size_t unit) { return (bytes + unit - 1) / unit * unit; }

struct Region {
  char* base;
  std::size_t size;
  std::size_t touched = 0;                  // no page beyond this offset is resident
  std::map<std::size_t, std::size_t> gaps;  // offset -> size
};

class Pool {
 public:
  void* allocate(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    // The best fit among resident gaps; failing that, the gap that makes the fewest new pages resident.
    Region* best = nullptr;
    std::size_t offset = 0;
    std::pair<std::size_t, std::size_t> lowest{SIZE_MAX, SIZE_MAX};
    for (auto& region : regions_) {
      for (const auto& [start, size] : region.gaps) {
        const std::pair cost{std::max(start + bytes, region.touched) - region.touched, size};
        if (size >= bytes && cost < lowest) best = &region, offset = start, lowest = cost;
      }
    }
    if (!best) best = &map_region(bytes);
    auto gap = best->gaps.extract(offset);
    gap.key() += bytes;
    gap.mapped() -= bytes;
    if (gap.mapped()) best->gaps.insert(std::move(gap));
    best->touched = std::max(best->touched, offset + bytes);
    live_ += bytes;
    return best->base + offset;
  }

  void release(char* data, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    auto& region = *std::ranges::find_if(regions_, [&](auto& r) { return data >= r.base && data < r.base + r.size; });
    const auto gap = region.gaps.emplace(data - region.base, bytes).first;
    const auto absorb_next = [&](auto left) {
      const auto right = std::next(left);
      if (right == region.gaps.end() || left->first + left->second != right->first) return;
      left->second += right->second;
      region.gaps.erase(right);
    };
    absorb_next(gap);
    if (gap != region.gaps.begin()) absorb_next(std::prev(gap));
    live_ -= bytes;
  }

  void empty_cache() {
    const std::lock_guard lock(mutex_);
    trim();
  }

  Usage usage() {
    const std::lock_guard lock(mutex_);
    Usage result{live_, 0};
    for (const auto& region : regions_) result.held += region.touched;
    return result;
  }

  static Pool& instance() {
    // Never destroyed, since tensors can outlive static destructors. Holding the lock across fork() keeps the child's
    // copy consistent.
    static Pool* const pool = [] {
      const auto unlock = [] { instance().mutex_.unlock(); };
      pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
      return new Pool;
    }();
    return *pool;
  }

 private:
  Region& map_region(std::size_t bytes) {
    trim();  // nothing held is large enough, so holding it only raises the peak
    for (const std::size_t size : {std::max(bytes, kRegionBytes), bytes}) {
      void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (base == MAP_FAILED) continue;
#ifdef MADV_HUGEPAGE
      madvise(base, size, MADV_HUGEPAGE);
#endif
      return regions_.emplace_back(Region{static_cast<char*>(base), size, 0, {{0, size}}});
    }
    TORCH_CHECK_WITH(OutOfMemoryError, false, "torch_mkldnn_ext: can't allocate memory: ", bytes,
                     " bytes were asked for, with ", live_, " bytes in use");
  }

  void trim() {
    const std::size_t page = sysconf(_SC_PAGESIZE);
    std::erase_if(regions_, [&](Region& region) {
      for (const auto& [start, size] : region.gaps) {
        if (size == region.size) return munmap(region.base, region.size) == 0;
        const std::size_t first = rounded(start, page), last = (start + size) / page * page;
        if (first < last) madvise(region.base + first, last - first, MADV_DONTNEED);
        if (start + size == region.size) region.touched = start;
      }
      return false;
    });
  }

  std::mutex mutex_;
  std::vector<Region> regions_;
  std::size_t live_ = 0;
};

}  // namespace

void* allocate(std::size_t bytes) {
  return bytes < kSmallest ? c10::alloc_cpu(bytes) : Pool::instance().allocate(rounded(bytes, kGranule));
}

void release(void* data, std::size_t bytes) {
  bytes < kSmallest ? c10::free_cpu(data)
                    : Pool::instance().release(static_cast<char*>(data), rounded(bytes, kGranule));
}

void empty_cache() { Pool::instance().empty_cache(); }

Usage usage() { return Pool::instance().usage(); }

}  // namespace mkldnn_ext::pool
