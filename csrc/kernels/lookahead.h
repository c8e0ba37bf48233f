// Memory that a thread will read next. The microkernel fetches it a few lines at a time between multiplications, which
// hides the wait that one core has for main memory and for a shared cache. A long burst would stall like a plain read.
#pragma once

#include "kernels/vector.h"

namespace mkldnn_ext::kernels::TIER {

class Lookahead {
 public:
  void clear() {
    spans_.clear();
    next_ = lines_ = 0;
  }

  void add(const void* first, int64_t bytes) {
    const auto start = reinterpret_cast<std::uintptr_t>(first);
    lines_ += ceil_div(bytes, kLine);
    if (!spans_.empty() && spans_.back().end == start) {
      spans_.back().end += bytes;
    } else {
      spans_.push_back({start & -kLine, start + bytes});
    }
  }

  // Moves one of `parts` shares of another list to this one.
  void take_share(Lookahead& other, int64_t parts) {
    for (int64_t left = ceil_div(other.lines_, parts); left > 0 && other.next_ < other.spans_.size();) {
      Span& span = other.spans_[other.next_];
      const int64_t lines = std::min(left, ceil_div(span.end - span.first, kLine));
      add(reinterpret_cast<const void*>(span.first), lines * kLine);
      left -= lines;
      span.first += lines * kLine;
      other.next_ += span.first >= span.end;
    }
  }

  // Spreads the list over this many vector multiply-adds.
  void pace(double work) { rate_ = lines_ / std::max(work, 1.0); }
  int lines_during(int64_t work) const { return rate_ > 0 ? static_cast<int>(std::min(rate_ * work, 64.0)) + 1 : 0; }

  ALWAYS_INLINE void fetch(int lines) {
    while (lines > 0 && next_ < spans_.size()) {
      auto [first, end] = spans_[next_];
      do {
        __builtin_prefetch(reinterpret_cast<const void*>(first), 0, 2);
        first += kLine;
      } while (--lines && first < end);
      spans_[next_].first = first;
      next_ += first >= end;
    }
  }

 private:
  static constexpr int64_t kLine = 64;
  struct Span {
    std::uintptr_t first, end;
  };
  std::vector<Span> spans_;
  size_t next_ = 0;
  int64_t lines_ = 0;
  double rate_ = 0;
};

}  // namespace mkldnn_ext::kernels::TIER
