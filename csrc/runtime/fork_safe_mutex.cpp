#include "runtime/fork_safe_mutex.h"

#include <pthread.h>

#include <algorithm>
#include <vector>

namespace mkldnn_ext {
namespace {

std::vector<std::mutex*>& all_mutexes() {
  static auto& all = *new std::vector<std::mutex*>;
  return all;
}

// Another thread may hold one mutex while it waits for a second. To avoid a deadlock, this blocks only while it holds
// none. If a later mutex is busy, it releases them all and starts again with that one.
void lock_all() {
  std::vector<std::mutex*> order = all_mutexes();
  while (true) {
    order[0]->lock();
    const auto busy =
        std::find_if(order.begin() + 1, order.end(), [](std::mutex* mutex) { return !mutex->try_lock(); });
    if (busy == order.end()) return;
    std::for_each(order.begin(), busy, [](std::mutex* mutex) { mutex->unlock(); });
    std::iter_swap(order.begin(), busy);
  }
}

void unlock_all() {
  for (std::mutex* mutex : all_mutexes()) mutex->unlock();
}

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  if (all_mutexes().empty()) pthread_atfork(lock_all, unlock_all, unlock_all);
  all_mutexes().push_back(this);
}

}  // namespace mkldnn_ext
