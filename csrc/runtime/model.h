// A model of more cores than there are. While it is on, this thread plans for so many threads, but runs every task
// itself and times it. benchmarks/cores.py then deals the times to imagined threads.
#pragma once

#include <cstdint>
#include <vector>

namespace mkldnn_ext {

struct TimedRegion {
  std::int64_t threads;
  std::vector<double> seconds;  // of each task
};

// 0 turns the model off. Returns the regions since the last call.
std::vector<TimedRegion> model_threads(std::int64_t threads);

// The time until the last thread ends, if the tasks are dealt as parallel_tasks deals them.
double makespan(const TimedRegion& region);

}  // namespace mkldnn_ext
