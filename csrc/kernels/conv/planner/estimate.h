// What a plan costs. All work is in cycles, at the machine's prices.
#pragma once

#include <cmath>
#include <numeric>

#include "kernels/conv/planner/planner.h"

namespace mkldnn_ext::kernels {

// The floats that a pass may hold besides its operands and the threads' own scratch.
constexpr double kMostSharedFloats = 6 << 20;

// Rounds a count up. Without SSE4.1, std::ceil is much slower.
inline double whole(double count) {
  const double down = static_cast<int64_t>(count);
  return down + (down < count);
}

// One of a convolution's images.
struct Side {
  int64_t channels, terms, effort;
  double pixels, bytes;

  Side(const Problem& p, bool is_x)
      : channels(is_x ? p.x_channels : p.y_channels),
        terms(is_x ? p.x_terms : p.y_terms),
        effort(is_x ? p.x_effort : p.y_effort),
        pixels(1.0 * p.batch * volume(is_x ? p.x_size : p.y_size)),
        bytes(pixels * channels * (p.bf16 ? 2 : 4) * std::max<int64_t>(terms, 1)) {}
};

// The work that all methods have in common, for one problem.
class Costs {
 public:
  Costs(const Problem& given, const Machine& on) : problem(given), machine(on) {}

  const Problem& problem;
  const Machine& machine;
  const Prices& price = *machine.prices;
  const Side x{problem, true}, y{problem, false}, &from = problem.backward() ? y : x, &to = problem.backward() ? x : y;

  // Reads or writes `bytes` that many times. What is read again comes from the nearest cache that holds it.
  double move(double bytes, double times = 1) const {
    const double distant = within_one(bytes * per_shared_byte_ - 0.5);
    const double reads = 1 + (times - 1) * within_one(bytes * per_cache_ - 1);
    return bytes / 4 * per_lane_ * reads * (price.memory * distant + price.far * (1 - distant));
  }

  // Copies `pixels` of an image in `rows` runs, each time in `pieces` of `channels` each.
  double stage(const Side& side, double pixels, double rows, double pieces, int64_t channels) const {
    const bool one_run = channels == side.channels && channels < machine.lanes && !side.terms;
    const double vectors = pixels * (one_run ? channels * per_lane_ : machine.vectors(channels));
    const double runs = channels < side.channels ? pixels : 0;
    return pieces * (vectors * (price.staged + price.normalized * side.effort) + rows * price.staged_rows +
                     runs * price.written_rows);
  }

  // The same for results.
  double write(double pieces, int64_t channels) const {
    return to.pixels * pieces * (machine.vectors(channels) * price.written + price.written_rows);
  }

  // Packs all weights that many times, or unpacks their gradient.
  double pack(double vectors, double times = 1) const {
    return vectors * times * packing_ + move(weight_bytes_, times);
  }

  // A task whose `floats` of scratch overflow its cache sends its `vectors` through the next.
  double spill(double floats, double vectors) const {
    return price.spilled * vectors * within_one(floats * per_cache_ - 0.4);
  }

  // A box's input is read once more for each panel, and is slow to come back where it does not stay in the cache.
  double read_again(double floats, double times) const {
    return price.far * floats * per_lane_ * times * within_one(2.5 * (floats * per_cache_ - 0.45));
  }

  static double within_one(double share) { return std::min(std::max(share, 0.0), 1.0); }

 private:
  const double per_lane_ = 1.0 / machine.lanes, per_cache_ = 1.0 / machine.cache_floats,
               per_shared_byte_ = 0.25 / machine.shared_cache_floats;
  const double packing_ = problem.backward() && problem.taps() == 1 ? price.copied : price.packed;
  const double weight_bytes_ = 1.0 * problem.y_channels * problem.inputs() * problem.taps() * (problem.bf16 ? 2 : 4);
};

// Adds up a plan's parallel regions. Each takes the work of all its tasks together.
class Estimate {
 public:
  Estimate(const Costs& costs, CommonPlan& plan) : c_(costs), plan_(plan) { plan.cycles = costs.price.calls; }

  // Returns the number of threads.
  int64_t region(int64_t tasks, double work, int64_t rounds = 1);
  void main_region(int64_t tasks, double work, int64_t rounds = 1);
  void serial(double work) { plan_.cycles += work; }

  // Writes an image that is an expression out first.
  void make_plain(const Side& side);

  // The main region of a weight gradient of `blocks` with `floats` each, and what reduce_weight_blocks does after it.
  // A block has `channels` of x.
  void weight_regions(int64_t parts, int64_t blocks, double floats, double work, int64_t channels = 1);

  // Memory that the pass holds for all threads. It adds to a step's peak, so it has to pay for itself.
  void hold(double floats) { held_ += floats; }

  // Gives the plan its cost.
  void finish(double handicap = 1);

 private:
  const Costs& c_;
  CommonPlan& plan_;
  double held_ = 0;
};

}  // namespace mkldnn_ext::kernels
