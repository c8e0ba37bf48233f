#include "runtime/parallel.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <numeric>

#include "runtime/dealer.h"
#include "runtime/flags.h"
#include "runtime/model.h"
#include "runtime/pool.h"
#include "runtime/team.h"

namespace mkldnn_ext {
namespace {

using Body = std::function<void(int64_t, float*)>;

constexpr int64_t kSmallestThreadScratch = 1 << 17;  // floats: 512 KB, the smallest L2 cache that plans assume

// A thread keeps its scratch between regions, and is the first to touch it. So the scratch stays in that thread's cache
// and on its NUMA node.
float* thread_scratch(int64_t floats) {
  thread_local std::unique_ptr<void, void (*)(void*)> memory(nullptr, &c10::free_cpu);
  thread_local int64_t capacity = 0;
  if (floats > capacity) {
    memory.reset();
    capacity = 0;  // in case the allocation throws
    const int64_t wanted = std::max<int64_t>(std::bit_ceil<uint64_t>(floats), kSmallestThreadScratch);
    memory.reset(c10::alloc_cpu(wanted * sizeof(float)));
    capacity = wanted;
  }
  return static_cast<float*>(memory.get());
}

// Returns the most floats that a thread keeps; larger scratch comes from the pool. Up to four threads usually share one
// L3 cache. The pool's memory then serves them nearly as well, and adds less to the process's peak.
int64_t largest_thread_scratch() {
#ifdef __SANITIZE_ADDRESS__
  return 0;  // the sanitizer has to see every buffer's bounds
#else
  return thread_count() > 4 ? 8 * kSmallestThreadScratch : kSmallestThreadScratch;
#endif
}

// torch.set_flush_denormal sets the mode of the thread that calls it. Which thread runs a task must not matter, so a
// worker takes on the caller's mode for the length of a region.
class DenormalMode {
 public:
#if defined(__x86_64__)
  static constexpr uint64_t kBits = 0x8040;  // MXCSR's flush-to-zero and denormals-are-zero
  static uint64_t control() { return __builtin_ia32_stmxcsr(); }
  static void set_control(uint64_t value) { __builtin_ia32_ldmxcsr(value); }
#elif defined(__aarch64__)
  static constexpr uint64_t kBits = 1 << 24;  // FPCR's flush-to-zero
  static uint64_t control() {
    uint64_t value;
    asm volatile("mrs %0, fpcr" : "=r"(value));
    return value;
  }
  static void set_control(uint64_t value) { asm volatile("msr fpcr, %0" : : "r"(value) : "memory"); }
#else
  static constexpr uint64_t kBits = 0;
  static uint64_t control() { return 0; }
  static void set_control(uint64_t) {}
#endif

  explicit DenormalMode(uint64_t callers_control) : differing_bits_((control() ^ callers_control) & kBits) { toggle(); }
  ~DenormalMode() { toggle(); }

 private:
  void toggle() const {
    if (differing_bits_) set_control(control() ^ differing_bits_);
  }

  const uint64_t differing_bits_;
};

// Calls work(begin, end) on torch's threads, for ranges that cover [0, threads). It goes through the at::parallel_for
// that is compiled into torch, so it uses torch's OpenMP runtime whichever one our compiler has.
template <class F>
void on_threads(int64_t threads, const F& work) {
  if (threads == 1) return work(0, 1);
  struct Region {
    const F& work;
    std::atomic<bool> has_failed = false;
    std::exception_ptr failure = nullptr;  // kept here, because torch would keep only its message
  } region{work};
  const auto run = [](int64_t begin, int64_t end, void* context) {
    Region& shared = *static_cast<Region*>(context);
    try {
      shared.work(begin, end);
    } catch (...) {
      if (!shared.has_failed.exchange(true)) shared.failure = std::current_exception();
    }
  };
  const auto status = torch_parallel_for(0, threads, 1, run, &region);
  TORCH_CHECK(status == AOTI_TORCH_SUCCESS, "torch could not start its threads");
  if (region.failure) std::rethrow_exception(region.failure);
}

thread_local Team* led_team = nullptr;      // set while this thread runs a job of side_by_side
thread_local int64_t modelled_threads = 0;  // see model.h
thread_local std::vector<TimedRegion> timed_regions;

void run_modelled(int64_t threads, int64_t tasks, float* scratch, const Body& body) {
  std::vector<double> seconds(tasks);
  auto start = std::chrono::steady_clock::now();
  for (int64_t task = 0; task < tasks; task++) {
    body(task, scratch);
    const auto end = std::chrono::steady_clock::now();
    seconds[task] = std::chrono::duration<double>(end - start).count();
    start = end;
  }
  timed_regions.push_back({threads, std::move(seconds)});
}

}  // namespace

int64_t thread_count() {
  if (led_team) return led_team->size;
  if (modelled_threads) return modelled_threads;
  return at::in_parallel_region() ? 1 : at::get_num_threads();
}

void parallel_tasks(int64_t threads, int64_t tasks, int64_t scratch_floats, const Body& body) {
  if (tasks == 0) return;
  TORCH_INTERNAL_ASSERT(tasks <= Dealer::kMostTasks);
  threads = std::min(threads, tasks);
  // Multiples of two cache lines keep each thread's part clear of its neighbour's adjacent-line prefetches.
  const int64_t pooled_floats = scratch_floats > largest_thread_scratch() ? round_up(scratch_floats, 32) : 0;
  const Scratch pooled_scratch((modelled_threads ? 1 : threads) * pooled_floats);
  const auto scratch_of = [&](int64_t thread) {
    return pooled_floats ? pooled_scratch.data() + thread * pooled_floats : thread_scratch(scratch_floats);
  };
  if (modelled_threads) return run_modelled(threads, tasks, scratch_of(0), body);
  Dealer dealer(threads, tasks);
  const uint64_t control = DenormalMode::control();
  const auto work = [&](int64_t thread) {
    const DenormalMode mode(control);
    float* const scratch = scratch_of(thread);
    while (const Dealer::Run run = dealer.next_run(thread)) {
      for (int64_t task = run.first; task < run.end; task++) body(task, scratch);
    }
#ifdef __x86_64__
    __builtin_ia32_sfence();  // publishes streaming stores
#endif
  };
  if (Team* const team = led_team) {
    const Override inside_task(led_team, static_cast<Team*>(nullptr));
    return team->run(threads, work);
  }
  on_threads(threads, [&](int64_t thread, int64_t) { work(thread); });
}

void side_by_side(const std::function<void()>& first, const std::function<void()>& second) {
  if (modelled_threads) {
    first();
    second();
    return;
  }
  // The threads [0, second_leader) are the first team, and the others are the second. Each team's lowest leads it.
  const int64_t threads = thread_count();
  const int64_t second_leader = threads - threads / 2;
  Team first_team(second_leader), second_team(threads - second_leader);
  const uint64_t control = DenormalMode::control();
  // OpenMP may give one real thread a range of these numbers. It meets a team's leader before that team's helpers, so a
  // helper never waits for a job that its own thread has yet to run.
  on_threads(threads, [&](int64_t begin, int64_t end) {
    const DenormalMode mode(control);
    const auto dismiss_even_after_error = c10::make_scope_exit([&] {
      if (begin == 0) first_team.dismiss();
      if (begin <= second_leader && second_leader < end) second_team.dismiss();
    });
    for (int64_t thread = begin; thread < end; thread++) {
      Team& team = thread < second_leader ? first_team : second_team;
      if (thread == 0 || thread == second_leader) {
        const Override leading(led_team, &team);
        const auto& job = thread == 0 ? first : second;
        job();
        team.dismiss();
      }
      team.help();
    }
  });
}

std::vector<TimedRegion> model_threads(int64_t threads) {
  modelled_threads = threads;
  return std::exchange(timed_regions, {});
}

double makespan(const TimedRegion& region) {
  std::vector<double> finish_times(region.threads);
  Dealer dealer(region.threads, region.seconds.size());
  while (true) {
    const auto earliest = std::ranges::min_element(finish_times);
    const Dealer::Run run = dealer.next_run(earliest - finish_times.begin());
    if (!run) return std::ranges::max(finish_times);
    *earliest = std::accumulate(region.seconds.begin() + run.first, region.seconds.begin() + run.end, *earliest);
  }
}

Scratch::Scratch(int64_t floats) {
  if (floats == 0) return;
  c10::DataPtr memory = pool::allocate(floats * sizeof(float));
  data_ = static_cast<float*>(memory.get());
  owner_ = memory.move_context();
}

}  // namespace mkldnn_ext
