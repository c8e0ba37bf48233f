// Some threads of one parallel region, whose leader hands them the work that would otherwise open regions of its own.
// OpenMP's nested regions would start new threads each time.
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

  // For the leader: calls work(seat) for each of `seats`. It takes those that no helper does, so it needs no helper.
  void run(std::int64_t seats, const std::function<void(std::int64_t)>& work) {
    work_ = &work, unfinished_ = seats;
    open_ = seats - 1;
    open_.notify_all();
    sit(0);
    while (take_seat()) {
    }
    for (int left; (left = unfinished_) > 0;) wait(unfinished_, left);
    if (failure_) std::rethrow_exception(std::exchange(failure_, {}));
  }

  void dismiss() {
    open_ = kDismissed;
    open_.notify_all();
  }

  // For the others, until they are dismissed.
  void help() {
    while (open_ != kDismissed) {
      if (!take_seat()) wait(open_, 0);
    }
  }

 private:
  static constexpr int kDismissed = -1;

  // The next region usually comes within microseconds, sooner than a sleeping thread could be woken.
  static void wait(const std::atomic<int>& value, int old) {
    for (int spin = 0; spin < 20000 && value.load(std::memory_order_relaxed) == old; spin++) {
    }
    value.wait(old);
  }

  bool take_seat() {
    int seat = open_;
    while (seat > 0 && !open_.compare_exchange_weak(seat, seat - 1)) {
    }
    if (seat > 0) sit(seat);
    return seat > 0;
  }

  void sit(int seat) {
    try {
      (*work_)(seat);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      failure_ = std::current_exception();
    }
    if (--unfinished_ == 0) unfinished_.notify_one();
  }

  const std::function<void(std::int64_t)>* work_ = nullptr;
  alignas(64) std::atomic<int> open_{0};  // the highest seat that nobody has taken
  alignas(64) std::atomic<int> unfinished_{0};
  std::mutex mutex_;
  std::exception_ptr failure_;
};

}  // namespace mkldnn_ext
