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

// A thread keeps its scratch, and is the first to touch it. So it stays in its own cache and on its own NUMA node.
float* own_scratch(int64_t floats) {
  thread_local std::unique_ptr<void, void (*)(void*)> memory(nullptr, &c10::free_cpu);
  thread_local int64_t size = 0;
  if (floats > size) {
    memory.reset(), size = 0;
    const int64_t wanted = std::max<int64_t>(std::bit_ceil<uint64_t>(floats), 1 << 17);
    memory.reset(c10::alloc_cpu(wanted * sizeof(float))), size = wanted;
  }
  return static_cast<float*>(memory.get());
}

// Larger scratch comes from the pool. A few threads share their last cache, so the pool's memory serves them nearly as
// well, and adds less to the peak.
int64_t most_own_floats() {
#ifdef __SANITIZE_ADDRESS__
  return 0;  // the sanitizer has to see every buffer's bounds
#else
  return thread_count() > 4 ? 1 << 20 : 1 << 17;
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

  explicit DenormalMode(uint64_t callers) : changed_((control() ^ callers) & kBits) { toggle(); }
  ~DenormalMode() { toggle(); }

 private:
  void toggle() const {
    if (changed_) set_control(control() ^ changed_);
  }

  const uint64_t changed_;
};

// at::parallel_for as torch has compiled it. So the threads are torch's own, whichever OpenMP our compiler has.
template <class F>
void on_threads(int64_t threads, const F& work) {
  if (threads == 1) return work(0, 1);
  struct Region {
    const F& work;
    std::atomic<bool> has_failed = false;
    std::exception_ptr failure = nullptr;  // of which torch would keep only a message
  } region{work};
  const auto run = [](int64_t begin, int64_t end, void* context) {
    Region& own = *static_cast<Region*>(context);
    try {
      own.work(begin, end);
    } catch (...) {
      if (!own.has_failed.exchange(true)) own.failure = std::current_exception();
    }
  };
  TORCH_CHECK(torch_parallel_for(0, threads, 1, run, &region) == AOTI_TORCH_SUCCESS,
              "torch could not start its threads");
  if (region.failure) std::rethrow_exception(region.failure);
}

thread_local Team* led_team = nullptr;
thread_local int64_t modelled_threads = 0;
thread_local std::vector<TimedRegion> timed_regions;

void run_modelled(int64_t threads, int64_t tasks, float* scratch, const Body& body) {
  std::vector<double> seconds(tasks);
  auto start = std::chrono::steady_clock::now();
  for (int64_t task = 0; task < tasks; task++) {
    body(task, scratch);
    const auto end = std::chrono::steady_clock::now();
    seconds[task] = std::chrono::duration<double>(end - std::exchange(start, end)).count();
  }
  timed_regions.push_back({threads, std::move(seconds)});
}

}  // namespace

int64_t thread_count() {
  if (led_team) return led_team->size;
  return modelled_threads ? modelled_threads : at::in_parallel_region() ? 1 : at::get_num_threads();
}

void parallel_tasks(int64_t threads, int64_t tasks, int64_t scratch_floats, const Body& body) {
  if (tasks == 0) return;
  TORCH_INTERNAL_ASSERT(tasks <= Dealer::kMostTasks);
  threads = std::min(threads, tasks);
  const int64_t share = scratch_floats > most_own_floats() ? round_up(scratch_floats, 32) : 0;
  const Scratch large((modelled_threads ? 1 : threads) * share);
  const auto scratch_of = [&](int64_t thread) {
    return share ? large.data() + thread * share : own_scratch(scratch_floats);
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
  const int64_t threads = thread_count(), split = threads - threads / 2;
  if (modelled_threads) return first(), second();
  Team teams[]{Team(split), Team(threads - split)};
  const uint64_t control = DenormalMode::control();
  // A thread may be given several places. Each team's leader has its first, so no helper waits for its own thread.
  on_threads(threads, [&](int64_t begin, int64_t end) {
    const DenormalMode mode(control);
    const auto dismiss = c10::make_scope_exit([&] {
      if (begin == 0) teams[0].dismiss();
      if (begin <= split && split < end) teams[1].dismiss();
    });
    for (int64_t place = begin; place < end; place++) {
      Team& team = teams[place >= split];
      if (place == 0 || place == split) {
        const Override leading(led_team, &team);
        (place == 0 ? first : second)();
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
  std::vector<double> busy(region.threads);
  Dealer dealer(region.threads, region.seconds.size());
  while (true) {
    const auto idle = std::ranges::min_element(busy);
    const Dealer::Run run = dealer.next_run(idle - busy.begin());
    if (!run) return std::ranges::max(busy);
    *idle = std::accumulate(region.seconds.begin() + run.first, region.seconds.begin() + run.end, *idle);
  }
}

Scratch::Scratch(int64_t floats) {
  if (floats == 0) return;
  c10::DataPtr memory = pool::allocate(floats * sizeof(float));
  data_ = static_cast<float*>(memory.get());
  owner_ = memory.move_context();
}

}  // namespace mkldnn_ext
