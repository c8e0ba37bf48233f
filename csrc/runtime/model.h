// Simulates a machine with more cores than this one. During a simulation the calling thread plans for the simulated
// number of threads, but runs every task itself and times it. benchmarks/cores.py turns the times into a prediction.
#pragma once

#include <cstdint>
#include <vector>

namespace mkldnn_ext {

// One call of parallel_tasks.
struct TimedRegion {
  std::int64_t threads;
  std::vector<double> seconds;  // one entry for each task
};

// Sets the simulated number of threads; 0 ends the simulation. Returns the regions that ran since the previous call.
std::vector<TimedRegion> model_threads(std::int64_t threads);

// Returns the seconds until the last thread would finish, with the tasks dealt as parallel_tasks deals them.
double makespan(const TimedRegion& region);

}  // namespace mkldnn_ext
