#include "runtime/pool.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdint>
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
constexpr std::size_t kGranule = 256;       // sizes are rounded up to this, which keeps every buffer aligned
constexpr std::size_t kHugePage = 2 << 20;  // the unit in which regions grow, and in which memory is given back

// A region maps only what it has needed, since `ulimit -v` counts address space. It is placed this far below the
// address that the kernel would choose, so that it has room to grow in place.
constexpr std::uintptr_t kHeadroom = std::uintptr_t{1} << 40;

// The pool's patience is the number of forward passes after which an unused page is given back. It starts here, so that
// a cycle of a few passes, such as a GAN's two models, never costs a page fault. It grows if the job has longer cycles.
constexpr std::uint64_t kFirstPatience = 16;

// A page is also given back after this many periods of the timer. Faulting it in again takes under a millisecond.
constexpr std::uint64_t kIdlePeriods = 6;
constexpr std::chrono::seconds kPeriod{5};

constexpr std::size_t kTimerStack = 256 << 10;  // the default of 8 MB would count against `ulimit -v`

// The pool has two clocks: forward passes, and periods of the timer.
struct Time {
  std::uint64_t passes = 0, periods = 0;
};

// One huge page of a region.
struct Page {
  Time last_use;               // when a buffer on it was last allocated or freed
  bool is_given_back = false;  // whether the operating system has had it back since then
};

std::size_t rounded_up(std::size_t bytes, std::size_t unit) { return (bytes + unit - 1) / unit * unit; }

// Maps new memory at `hint` if that address is free, and elsewhere if not. Returns null if there is none.
char* map_pages(void* hint, std::size_t bytes) {
  void* pages = mmap(hint, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return nullptr;
  madvise(pages, bytes, MADV_HUGEPAGE);
  return static_cast<char*>(pages);
}

// One contiguous mapping, from which buffers are cut.
struct Region {
  char* base;
  std::size_t size;
  std::size_t touched = 0;                  // no page beyond this offset is resident
  std::map<std::size_t, std::size_t> gaps;  // the free ranges: offset -> size
  std::vector<Page> pages = {};             // covers the offsets below `touched`

  // Marks the pages of a buffer as used. Some of them may have been given back for lack of patience, which was too
  // soon. Returns the most forward passes for which one of those went unused, or 0 if there are none.
  std::uint64_t mark_used(std::size_t offset, std::size_t bytes, Time now) {
    touched = std::max(touched, offset + bytes);
    pages.resize(rounded_up(touched, kHugePage) / kHugePage);
    std::uint64_t unused_passes = 0;
    for (std::size_t i = offset / kHugePage; i * kHugePage < offset + bytes; i++) {
      Page& page = pages[i];
      if (page.is_given_back && now.periods - page.last_use.periods < kIdlePeriods)
        unused_passes = std::max(unused_passes, now.passes - page.last_use.passes);
      page = {now};
    }
    return unused_passes;
  }

  // Gives back the free pages for which is_stale(time of last use) holds. Returns whether there were any.
  template <class F>
  bool give_back(const F& is_stale) {
    bool found = false;
    for (const auto& [start, bytes] : gaps) {
      const std::size_t end = std::min((start + bytes) / kHugePage, pages.size());
      for (std::size_t i = rounded_up(start, kHugePage) / kHugePage; i < end; i++) {
        if (pages[i].is_given_back || !is_stale(pages[i].last_use)) continue;
        madvise(base + i * kHugePage, kHugePage, MADV_DONTNEED);
        pages[i].is_given_back = true;
        found = true;
      }
    }
    return found;
  }

  std::size_t resident_bytes() const {
    std::size_t bytes = 0;
    for (std::size_t i = 0; i < pages.size(); i++) {
      if (!pages[i].is_given_back) bytes += std::min(kHugePage, touched - i * kHugePage);
    }
    return bytes;
  }

  // Frees a range, and merges it with the gaps on either side.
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

  std::size_t free_bytes_at_end() const {
    if (gaps.empty()) return 0;
    const auto& [start, bytes] = *gaps.rbegin();
    return start + bytes == size ? bytes : 0;
  }

  // Grows in place until `bytes` are free at the end. Returns false if the addresses that follow are taken.
  bool extend(std::size_t bytes) {
    const std::size_t added = rounded_up(bytes - free_bytes_at_end(), kHugePage);
    char* const mapped = map_pages(base + size, added);
    if (mapped != base + size) {
      if (mapped) munmap(mapped, added);
      return false;
    }
    add_gap(size, added);
    size += added;
    return true;
  }

  // Gives back all free memory, and unmaps the free end of the region.
  void trim() {
    const std::size_t small_page = sysconf(_SC_PAGESIZE);
    for (const auto& [start, bytes] : gaps) {
      const std::size_t first = rounded_up(start, small_page);
      const std::size_t end = (start + bytes) / small_page * small_page;
      if (first < end) madvise(base + first, end - first, MADV_DONTNEED);
    }
    touched = size - free_bytes_at_end();
    const std::size_t new_size = rounded_up(touched, kHugePage);
    pages.resize(new_size / kHugePage);
    if (new_size == size) return;
    if (munmap(base + new_size, size - new_size) != 0) return;
    gaps.erase(touched);
    size = new_size;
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
    const std::uint64_t unused_passes = region->mark_used(offset, bytes, now_);
    patience_ = std::max(patience_, 2 * unused_passes);
    if (!has_timer_) start_timer();
    has_timer_ = true;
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
    region.mark_used(data - region.base, bytes, now_);
    account(data, -static_cast<int64_t>(bytes));
    return true;
  }

  void end_pass() {
    const std::lock_guard lock(mutex_);
    now_.passes++;
    if (now_.passes % kFirstPatience != 0) return;
    for (Region& region : regions_)
      region.give_back([&](Time last_use) { return now_.passes - last_use.passes > patience_; });
  }

  void empty_cache() {
    const std::lock_guard lock(mutex_);
    trim();
    patience_ = kFirstPatience;
  }

  Usage usage() {
    const std::lock_guard lock(mutex_);
    return {live_bytes_, resident_bytes()};
  }

  static Pool& instance() {
    // The pool is never destroyed, since tensors can outlive static destructors. A forked child gives back the unused
    // pages. Otherwise copy-on-write would leave it with a private copy of each page that the parent writes again.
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
  // The timer gives memory back once a process has stopped running models. If its thread cannot be started, only
  // forward passes give memory back.
  static void start_timer() {
    const auto run = [](void*) -> void* {
      while (true) {
        std::this_thread::sleep_for(kPeriod);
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

  // Pages that stay unused for this long mean that the job has changed, so the patience starts afresh.
  void end_period() {
    const std::lock_guard lock(mutex_);
    now_.periods++;
    for (Region& region : regions_) {
      const bool had_idle_pages =
          region.give_back([&](Time last_use) { return now_.periods - last_use.periods >= kIdlePeriods; });
      if (had_idle_pages) patience_ = kFirstPatience;
    }
  }

  // Returns the region and offset of the smallest resident gap that fits. Failing that, it returns the gap that makes
  // the fewest new bytes resident, or a null region. A region's last gap can grow, so it counts as the largest.
  std::pair<Region*, std::size_t> best_gap(std::size_t bytes) {
    std::pair<Region*, std::size_t> best{nullptr, 0};
    std::pair<std::size_t, std::size_t> lowest_cost{SIZE_MAX, SIZE_MAX};
    for (auto& region : regions_) {
      for (const auto& [start, size] : region.gaps) {
        if (size < bytes) continue;
        const std::size_t new_bytes = std::max(start + bytes, region.touched) - region.touched;
        const bool is_last = start + size == region.size;
        const std::pair cost{new_bytes, is_last ? SIZE_MAX - 1 : size};
        if (cost >= lowest_cost) continue;
        best = {&region, start};
        lowest_cost = cost;
      }
    }
    return best;
  }

  void grow(std::size_t bytes) {
    if (!regions_.empty() && regions_.back().extend(bytes)) return;
    trim();  // no gap is large enough, so keeping the gaps resident would only raise the peak
    // The address of a function in this library shows where the kernel maps by default.
    const auto neighbour = regions_.empty() ? reinterpret_cast<std::uintptr_t>(&map_pages)
                                            : reinterpret_cast<std::uintptr_t>(regions_.back().base);
    const std::size_t size = rounded_up(bytes, kHugePage);
    char* const base = map_pages(reinterpret_cast<void*>((neighbour - kHeadroom) / kHugePage * kHugePage), size);
    TORCH_CHECK_WITH(OutOfMemoryError, base, "torch_mkldnn_ext: can't allocate memory: ", bytes,
                     " bytes were asked for, with ", live_bytes_, " bytes in use");
    regions_.push_back({base, size, 0, {{0, size}}});
  }

  void trim() {
    for (Region& region : regions_) region.trim();
    std::erase_if(regions_, [](const Region& region) { return region.size == 0; });
  }

  std::size_t resident_bytes() const {
    std::size_t bytes = 0;
    for (const Region& region : regions_) bytes += region.resident_bytes();
    return bytes;
  }

  void account(void* data, int64_t change) {
    live_bytes_ += change;
    if (c10::memoryProfilingEnabled())
      c10::reportMemoryUsageToProfiler(data, change, live_bytes_, resident_bytes(), c10::kCPU);
  }

  static inline ForkSafeMutex mutex_;
  std::vector<Region> regions_;
  std::unordered_map<char*, std::size_t> blocks_;  // the size of each allocated buffer
  std::size_t live_bytes_ = 0;
  Time now_;
  std::uint64_t patience_ = kFirstPatience;
  bool has_timer_ = false;
};

void release(void* data) { release_if_ours(data); }

}  // namespace

c10::DataPtr allocate(std::size_t bytes) {
  if (bytes < kSmallest) return c10::GetDefaultCPUAllocator()->allocate(bytes);
  void* const data = Pool::instance().allocate(rounded_up(bytes, kGranule));
  return {data, data, &release, c10::kCPU};
}

bool release_if_ours(void* data) { return Pool::instance().release(static_cast<char*>(data)); }

void end_pass() { Pool::instance().end_pass(); }

void empty_cache() { Pool::instance().empty_cache(); }

Usage usage() { return Pool::instance().usage(); }

}  // namespace mkldnn_ext::pool
