// The switches that Python's flags() sets for each thread, and a guard that changes a variable for one block.
#pragma once

#include <utility>

namespace mkldnn_ext {

struct Flags {
  bool winograd = true;
  bool fusion = true;
  bool onednn = false;
};
inline Flags default_flags;  // new threads copy these; the `run` command sets them before any thread starts
inline thread_local Flags flags = default_flags;

// Gives a variable another value until the end of the block.
template <class T>
class Override {
 public:
  Override(T& variable, T value) : variable_(variable), before_(std::exchange(variable, std::move(value))) {}
  ~Override() { variable_ = std::move(before_); }
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;

 private:
  T& variable_;
  T before_;
};

}  // namespace mkldnn_ext
