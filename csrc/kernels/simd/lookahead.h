// Memory that a thread will read next. The microkernel fetches it a few lines at a time between multiplications, which
// hides the wait that one core has for main memory and for a shared cache. A long burst would stall like a plain read.
#pragma once

#include "kernels/simd/vector.h"

namespace mkldnn_ext::kernels::TIER {

class Lookahead {
 public:
  void clear() {
    spans_.clear();
    next_ = lines_ = 0;
    at_ = end_ = 0;
    rate_ = 0;
  }

  // `count` pieces of `bytes`, each `step` bytes after the one before.
  void add(const void* first, int64_t bytes, int64_t count = 1, int64_t step = 0) {
    if (count > 1 && step - bytes < kLine) bytes += (std::exchange(count, 1) - 1) * step;
    lines_ += count * ceil_div(bytes, kLine);
    Span& span = spans_.emplace_back();  // a copy of a new one would wait for its four stores
    span.first = reinterpret_cast<std::uintptr_t>(first);
    span.bytes = bytes;
    span.count = count;
    span.step = step;
  }

  int64_t lines() const { return lines_; }

  // Spreads the list over this many vector multiply-adds.
  void pace(double work) { rate_ = lines_ / std::max(work, 1.0); }
  int lines_during(int64_t work) const { return rate_ > 0 ? static_cast<int>(std::min(rate_ * work, 64.0)) + 1 : 0; }

  ALWAYS_INLINE void fetch(int lines) {
    while (lines > 0) {
      if (at_ >= end_) {
        if (next_ == spans_.size()) return;
        Span& span = spans_[next_];
        at_ = span.first & -kLine;
        end_ = span.first + span.bytes;
        span.first += span.step;
        next_ += --span.count == 0;
      }
      std::uintptr_t at = at_;
      do {
        __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
        at += kLine;
      } while (--lines && at < end_);
      at_ = at;
    }
  }

 private:
  static constexpr int64_t kLine = 64;
  struct Span {
    std::uintptr_t first;
    int64_t bytes, count, step;
  };
  std::vector<Span> spans_;
  size_t next_ = 0;
  std::uintptr_t at_ = 0, end_ = 0;  // in the current piece
  int64_t lines_ = 0;
  double rate_ = 0;
};

}  // namespace mkldnn_ext::kernels::TIER
