// Threads and scratch memory for the kernels, declared without torch's headers.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace mkldnn_ext {

using std::int64_t;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Returns where part `index` begins when [0, total) is cut into `parts` nearly equal pieces.
constexpr int64_t share_start(int64_t total, int64_t parts, int64_t index) { return total * index / parts; }

// Returns how many threads a kernel may use: torch's setting, a part of that under side_by_side, or 1 inside a task.
int64_t thread_count();

// Returns how many of the `available` threads are worth waking for about `cycles` of work.
inline int64_t threads_for(double cycles, int64_t available = thread_count()) {
  // OpenMP's threads spin between regions, so waking them all takes a microsecond or two however many there are. Once
  // that is paid for, a thread is worth a much smaller share.
  constexpr double kCyclesToWake = 12000, kCyclesPerThread = 2000;
  if (cycles < kCyclesToWake) return 1;
  if (cycles >= kCyclesPerThread * available) return available;
  return static_cast<int64_t>(cycles / kCyclesPerThread);
}

// Calls body(task, scratch) for every task in [0, tasks). A thread that runs out of tasks takes another's, so a result
// must not depend on which thread ran a task. `scratch` is private to the thread, 64-byte aligned and uninitialised.
void parallel_tasks(int64_t threads, int64_t tasks, int64_t scratch_floats,
                    const std::function<void(int64_t, float*)>& body);

// Runs two jobs at once. The second gets half of the threads for its parallel_tasks, and the first the rest. Neither
// may use torch's operators, since it may run on any thread.
void side_by_side(const std::function<void()>& first, const std::function<void()>& second);

// Uninitialised floats from the buffer pool.
class Scratch {
 public:
  explicit Scratch(int64_t floats = 0);
  float* data() const { return data_; }

 private:
  std::unique_ptr<void, void (*)(void*)> owner_{nullptr, nullptr};
  float* data_ = nullptr;
};

}  // namespace mkldnn_ext
