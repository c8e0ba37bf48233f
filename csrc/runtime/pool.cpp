#include "runtime/pool.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <thread>
#include <unordered_map>
#include <vector>

#include "runtime/fork_safe_mutex.h"

namespace mkldnn_ext::pool {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t kSmallest = SIZE_MAX;  // the sanitizer has to see every buffer's bounds
#else
constexpr std::size_t kSmallest = 32 << 10;  // malloc recycles smaller buffers well
#endif
constexpr std::size_t kGranule = 256;
constexpr std::size_t kGrowth = 2 << 20;  // a huge page

// A region maps only what it has needed, since `ulimit -v` counts address space. It is placed this far below the
// kernel's own choice of address, where nothing stands in the way of its growing in place.
constexpr std::uintptr_t kHeadroom = std::uintptr_t{1} << 40;

// A page is returned after so many forward passes without a use, unless the job has shown longer gaps. A few passes, as
// of a GAN's two models, then never cost a page fault.
constexpr std::uint64_t kFirstPatience = 16;

// A page is also returned after this many periods of the timer. To fault it in again takes under a millisecond.
constexpr std::uint64_t kIdlePeriods = 6;
constexpr std::chrono::milliseconds kPeriod{5000};

constexpr std::size_t kTimerStack = 256 << 10;  // the default of 8 MB would count against `ulimit -v`

struct Time {
  std::uint64_t passes = 0, periods = 0;
};

// kGrowth bytes of a region.
struct Page {
  Time used;              // when a buffer on it was last allocated or freed
  bool returned = false;  // to the operating system, since then
};

std::size_t rounded(std::size_t bytes, std::size_t unit) { return (bytes + unit - 1) / unit * unit; }

// `hint` is only a preference.
char* map_pages(void* hint, std::size_t bytes) {
  void* pages = mmap(hint, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return nullptr;
  madvise(pages, bytes, MADV_HUGEPAGE);
  return static_cast<char*>(pages);
}

struct Region {
  char* base;
  std::size_t size;
  std::size_t touched = 0;                  // no page beyond this offset is resident
  std::map<std::size_t, std::size_t> gaps;  // offset -> size
  std::vector<Page> pages = {};             // up to `touched`

  // Marks the pages of a buffer as used. Returns the longest wait, in passes, of those that were returned too soon.
  std::uint64_t use(std::size_t offset, std::size_t bytes, Time now) {
    touched = std::max(touched, offset + bytes);
    pages.resize(rounded(touched, kGrowth) / kGrowth);
    std::uint64_t wait = 0;
    for (std::size_t i = offset / kGrowth; i * kGrowth < offset + bytes; i++) {
      const Page before = std::exchange(pages[i], {now});
      if (before.returned && now.periods - before.used.periods < kIdlePeriods)
        wait = std::max(wait, now.passes - before.used.passes);
    }
    return wait;
  }

  // Returns the free pages for which is_stale(time of last use) holds, and tells whether there were any.
  template <class F>
  bool return_pages(const F& is_stale) {
    bool any = false;
    for (const auto& [start, bytes] : gaps) {
      const std::size_t end = std::min((start + bytes) / kGrowth, pages.size());
      for (std::size_t i = rounded(start, kGrowth) / kGrowth; i < end; i++) {
        if (pages[i].returned || !is_stale(pages[i].used)) continue;
        madvise(base + i * kGrowth, kGrowth, MADV_DONTNEED);
        any = pages[i].returned = true;
      }
    }
    return any;
  }

  std::size_t held() const {
    std::size_t bytes = 0;
    for (std::size_t i = 0; i < pages.size(); i++) {
      if (!pages[i].returned) bytes += std::min(kGrowth, touched - i * kGrowth);
    }
    return bytes;
  }

  void add_gap(std::size_t offset, std::size_t bytes) {
    const auto gap = gaps.emplace(offset, bytes).first;
    const auto absorb_next = [&](auto left) {
      const auto right = std::next(left);
      if (right == gaps.end() || left->first + left->second != right->first) return;
      left->second += right->second;
      gaps.erase(right);
    };
    absorb_next(gap);
    if (gap != gaps.begin()) absorb_next(std::prev(gap));
  }

  std::size_t free_at_end() const {
    return !gaps.empty() && gaps.rbegin()->first + gaps.rbegin()->second == size ? gaps.rbegin()->second : 0;
  }

  // Grows until `bytes` are free at the end.
  bool extend(std::size_t bytes) {
    const std::size_t more = rounded(bytes - free_at_end(), kGrowth);
    char* const mapped = map_pages(base + size, more);
    if (mapped != base + size) {
      if (mapped) munmap(mapped, more);
      return false;
    }
    add_gap(std::exchange(size, size + more), more);
    return true;
  }

  void trim() {
    const std::size_t page = sysconf(_SC_PAGESIZE);
    for (const auto& [start, bytes] : gaps) {
      const std::size_t first = rounded(start, page), last = (start + bytes) / page * page;
      if (first < last) madvise(base + first, last - first, MADV_DONTNEED);
    }
    touched = size - free_at_end();
    const std::size_t kept = rounded(touched, kGrowth);
    pages.resize(kept / kGrowth);
    if (kept == size || munmap(base + kept, size - kept) != 0) return;
    gaps.erase(touched);
    size = kept;
    if (touched < size) add_gap(touched, size - touched);
  }
};

class Pool {
 public:
  void* allocate(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    auto [region, offset] = best_gap(bytes);
    if (!region) {
      grow(bytes);
      std::tie(region, offset) = best_gap(bytes);
    }
    auto gap = region->gaps.extract(offset);
    gap.key() += bytes;
    gap.mapped() -= bytes;
    if (gap.mapped()) region->gaps.insert(std::move(gap));
    patience_ = std::max(patience_, 2 * region->use(offset, bytes, now_));
    if (!std::exchange(has_timer_, true)) start_timer();
    char* const data = region->base + offset;
    blocks_.emplace(data, bytes);
    account(data, static_cast<int64_t>(bytes));
    return data;
  }

  bool release(char* data) {
    const std::lock_guard lock(mutex_);
    const auto block = blocks_.extract(data);
    if (!block) return false;
    const std::size_t bytes = block.mapped();
    auto& region = *std::ranges::find_if(regions_, [&](auto& r) { return data >= r.base && data < r.base + r.size; });
    region.add_gap(data - region.base, bytes);
    region.use(data - region.base, bytes, now_);
    account(data, -static_cast<int64_t>(bytes));
    return true;
  }

  void end_pass() {
    const std::lock_guard lock(mutex_);
    if (++now_.passes % kFirstPatience != 0) return;
    for (Region& region : regions_)
      region.return_pages([&](Time used) { return now_.passes - used.passes > patience_; });
  }

  void empty_cache() {
    const std::lock_guard lock(mutex_);
    trim();
    patience_ = kFirstPatience;
  }

  Usage usage() {
    const std::lock_guard lock(mutex_);
    return {live_, held()};
  }

  static Pool& instance() {
    // Never destroyed, since tensors can outlive static destructors. A forked child lets go of the unused pages, or it
    // would keep each one that the parent writes again.
    static Pool* const pool = [] {
      pthread_atfork(nullptr, nullptr, [] {
        instance().trim();
        instance().has_timer_ = false;  // threads do not survive a fork
      });
      return new Pool;
    }();
    return *pool;
  }

 private:
  // The timer serves a process that has stopped running models. If no thread can be had, only passes return memory.
  static void start_timer() {
    const auto run = [](void*) -> void* {
      const bool hurried = std::getenv("_TORCH_MKLDNN_EXT_FAST_TIMER");  // spares tests the wait
      for (;;) {
        std::this_thread::sleep_for(hurried ? kPeriod / 100 : kPeriod);
        instance().end_period();
      }
    };
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, kTimerStack);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    // The thread inherits this mask, and so leaves every signal to the program's own threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    pthread_create(&thread, &attributes, run, nullptr);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    pthread_attr_destroy(&attributes);
  }

  // Pages that stay unused for this long mean that the job has changed, so its gaps are forgotten.
  void end_period() {
    const std::lock_guard lock(mutex_);
    now_.periods++;
    for (Region& region : regions_) {
      if (region.return_pages([&](Time used) { return now_.periods - used.periods >= kIdlePeriods; }))
        patience_ = kFirstPatience;
    }
  }

  // The best fit among resident gaps; failing that, the gap that makes the fewest new pages resident. A region's last
  // gap can grow, so it counts as the largest.
  std::pair<Region*, std::size_t> best_gap(std::size_t bytes) {
    std::pair<Region*, std::size_t> best{nullptr, 0};
    std::pair<std::size_t, std::size_t> lowest{SIZE_MAX, SIZE_MAX};
    for (auto& region : regions_) {
      for (const auto& [start, size] : region.gaps) {
        const std::pair cost{std::max(start + bytes, region.touched) - region.touched,
                             start + size == region.size ? SIZE_MAX - 1 : size};
        if (size >= bytes && cost < lowest) best = {&region, start}, lowest = cost;
      }
    }
    return best;
  }

  void grow(std::size_t bytes) {
    if (!regions_.empty() && regions_.back().extend(bytes)) return;
    trim();  // nothing held is large enough, so holding it only raises the peak
    // Shared libraries lie where the kernel maps by default.
    const auto near = regions_.empty() ? reinterpret_cast<std::uintptr_t>(&map_pages)
                                       : reinterpret_cast<std::uintptr_t>(regions_.back().base);
    const std::size_t size = rounded(bytes, kGrowth);
    char* const base = map_pages(reinterpret_cast<void*>((near - kHeadroom) / kGrowth * kGrowth), size);
    TORCH_CHECK_WITH(OutOfMemoryError, base, "torch_mkldnn_ext: can't allocate memory: ", bytes,
                     " bytes were asked for, with ", live_, " bytes in use");
    regions_.push_back({base, size, 0, {{0, size}}});
  }

  void trim() {
    for (Region& region : regions_) region.trim();
    std::erase_if(regions_, [](const Region& region) { return region.size == 0; });
  }

  std::size_t held() const {
    std::size_t bytes = 0;
    for (const Region& region : regions_) bytes += region.held();
    return bytes;
  }

  void account(void* data, int64_t change) {
    live_ += change;
    if (c10::memoryProfilingEnabled()) c10::reportMemoryUsageToProfiler(data, change, live_, held(), c10::kCPU);
  }

  static inline ForkSafeMutex mutex_;
  std::vector<Region> regions_;
  std::unordered_map<char*, std::size_t> blocks_;  // the size of each live one
  std::size_t live_ = 0;
  Time now_;
  std::uint64_t patience_ = kFirstPatience;
  bool has_timer_ = false;
};

void release(void* data) { release_if_ours(data); }

}  // namespace

c10::DataPtr allocate(std::size_t bytes) {
  if (bytes < kSmallest) return c10::GetDefaultCPUAllocator()->allocate(bytes);
  void* const data = Pool::instance().allocate(rounded(bytes, kGranule));
  return {data, data, &release, c10::kCPU};
}

bool release_if_ours(void* data) { return Pool::instance().release(static_cast<char*>(data)); }

void end_pass() { Pool::instance().end_pass(); }

void empty_cache() { Pool::instance().empty_cache(); }

Usage usage() { return Pool::instance().usage(); }

}  // namespace mkldnn_ext::pool
