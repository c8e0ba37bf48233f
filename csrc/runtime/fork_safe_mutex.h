// A mutex for state that the whole process shares. fork() first locks all such mutexes. So a child never inherits one
// that is held by a thread of the parent, and never sees the state half changed.
#pragma once

#include <mutex>

namespace mkldnn_ext {

// An instance must live as long as the process, and must be constructed while the library is loaded.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
};

}  // namespace mkldnn_ext
