#include "runtime/parallel.h"

#include <ATen/Parallel.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "runtime/pool.h"

namespace mkldnn_ext {

int64_t thread_count() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

int64_t cache_floats() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
  constexpr int64_t bytes = 0;
#endif
  return std::clamp<int64_t>(bytes, 512 << 10, 2 << 20) / 4;
}

int64_t threads_for(double cycles) {
  constexpr double kCyclesPerWakeUp = 15000;
  return static_cast<int64_t>(std::clamp(cycles / kCyclesPerWakeUp, 1.0, static_cast<double>(thread_count())));
}

void parallel_tasks(int64_t threads, int64_t tasks, int64_t scratch_floats,
                    const std::function<void(int64_t, float*)>& body) {
  threads = std::min(threads, tasks);
  const int64_t share = round_up(scratch_floats, 32);
  const Scratch scratch(threads * share);
  // Each thread starts on a run of neighbouring tasks, which keeps its memory accesses sequential, and then helps the
  // others to finish theirs.
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Run> runs(threads);
  for (int64_t i = 0; i < threads; i++) {
    runs[i].next = tasks * i / threads;
    runs[i].end = tasks * (i + 1) / threads;
  }
  at::parallel_for(0, threads, 1, [&](int64_t thread, int64_t) {
    for (int64_t i = 0; i < threads; i++) {
      Run& run = runs[(thread + i) % threads];
      for (int64_t task; (task = run.next.fetch_add(1, std::memory_order_relaxed)) < run.end;) {
        body(task, scratch.data() + thread * share);
      }
    }
#ifdef __x86_64__
    __builtin_ia32_sfence();  // publishes streaming stores
#endif
  });
}

Scratch::Scratch(int64_t floats) {
  c10::DataPtr memory = pool::allocate(floats * sizeof(float));
  data_ = static_cast<float*>(memory.get());
  owner_ = memory.move_context();
}

}  // namespace mkldnn_ext
