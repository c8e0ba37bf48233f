// A team is a subset of the threads of one parallel region: a leader and its helpers. Where the leader would open a
// nested parallel region, it hands the work to the team instead, because OpenMP would start new threads each time.
//
// A job is cut into numbered slots, one for each thread that it asks for. Any member may claim any slot.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <utility>

namespace mkldnn_ext {

class Team {
 public:
  explicit Team(std::int64_t threads) : size(threads) {}

  const std::int64_t size;

  // The leader calls this to run job(slot) for each slot in [0, slots). It runs every slot that no helper claims, so
  // the job finishes even without helpers.
  void run(std::int64_t slots, const std::function<void(std::int64_t)>& job) {
    job_ = &job;
    unfinished_slots_ = slots;
    unclaimed_slots_ = slots - 1;
    unclaimed_slots_.notify_all();
    run_slot(0);
    while (try_run_slot()) {
    }
    for (int unfinished = unfinished_slots_; unfinished > 0; unfinished = unfinished_slots_)
      wait_for_change(unfinished_slots_, unfinished);
    if (failure_) std::rethrow_exception(std::exchange(failure_, {}));
  }

  // The helpers call this. It runs slots of the leader's jobs, and returns once the team is dismissed.
  void help() {
    while (unclaimed_slots_ != kDismissed) {
      if (!try_run_slot()) wait_for_change(unclaimed_slots_, 0);
    }
  }

  void dismiss() {
    unclaimed_slots_ = kDismissed;
    unclaimed_slots_.notify_all();
  }

 private:
  static constexpr int kDismissed = -1;

  // The next job usually comes within microseconds, sooner than a sleeping thread could be woken. So a thread first
  // spins this many times, at about a cycle each.
  static constexpr int kSpins = 20000;

  static void wait_for_change(const std::atomic<int>& value, int old) {
    for (int spin = 0; spin < kSpins && value.load(std::memory_order_relaxed) == old; spin++) {
    }
    value.wait(old);
  }

  // Claims the highest free slot and runs it. Returns false if there is none.
  bool try_run_slot() {
    int slot = unclaimed_slots_;
    while (slot > 0) {
      if (!unclaimed_slots_.compare_exchange_weak(slot, slot - 1)) continue;
      run_slot(slot);
      return true;
    }
    return false;
  }

  void run_slot(int slot) {
    try {
      (*job_)(slot);
    } catch (...) {
      const std::lock_guard lock(failure_mutex_);
      failure_ = std::current_exception();
    }
    if (unfinished_slots_.fetch_sub(1) == 1) unfinished_slots_.notify_one();
  }

  const std::function<void(std::int64_t)>* job_ = nullptr;
  alignas(64) std::atomic<int> unclaimed_slots_{0};  // slots 1 to this one are free; slot 0 is the leader's
  alignas(64) std::atomic<int> unfinished_slots_{0};
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
};

}  // namespace mkldnn_ext
