// A mutex for state that the whole process shares. fork() waits until it can take all of these, so a child never finds
// one locked by a thread that it does not have, or the state half changed.
#pragma once

#include <mutex>

namespace mkldnn_ext {

// It has to have static storage, and to be made when the library is loaded.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
};

}  // namespace mkldnn_ext
