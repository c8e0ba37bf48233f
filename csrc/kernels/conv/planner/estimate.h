// What the implementations' offers are made of.
#pragma once

#include <cmath>
#include <numeric>

#include "kernels/conv/planner/planner.h"

namespace mkldnn_ext::kernels {

using Offer = std::function<void(const Candidate&)>;

void offer_direct(const Problem&, const Machine&, const Offer&);
void offer_scatter(const Problem&, const Machine&, const Offer&);
void offer_joint(const Problem&, const Machine&, const Offer&);
void offer_sparse(const Problem&, const Machine&, const Offer&);
void offer_planar(const Problem&, const Machine&, const Offer&);
void offer_depthwise(const Problem&, const Machine&, const Offer&);
void offer_winograd(const Problem&, const Machine&, const Offer&);
void offer_onednn(const Problem&, const Machine&, const Offer&);

double cycles_of(const Work& work, const Machine& machine);

// The floats that a pass may hold besides its operands and the threads' own scratch.
constexpr double kMostSharedFloats = 6 << 20;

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

// Adds up a plan's parallel regions. Each takes the work of all its tasks together.
class Estimate {
 public:
  Estimate(const Problem& problem, const Machine& machine, const Plan& plan)
      : x(problem, true),
        y(problem, false),
        from(problem.backward() ? y : x),
        to(problem.backward() ? x : y),
        problem_(problem),
        machine_(machine),
        candidate_{plan, {.calls = 1}} {}

  const Side x, y, &from, &to;

  // Reads or writes `bytes` that many times. What is read again comes from the nearest cache that holds it.
  void move(Work& work, double bytes, double times = 1) const;

  // Copies `pixels` of an image in `rows` runs, each time in `pieces` of `channels` each.
  void stage(Work& work, const Side& side, double pixels, double rows, double pieces, int64_t channels) const;

  // The same for results.
  void write(Work& work, double pieces, int64_t channels) const;

  // Packs all weights that many times, or unpacks their gradient.
  void pack(Work& work, double vectors, double times = 1) const;

  // A task whose `floats` of scratch overflow its cache sends its `vectors` through the next.
  void spill(Work& work, double floats, double vectors) const;

  // A box's input is read once more for each panel, and is slow to come back where it does not stay in the cache.
  void read_again(Work& work, double floats, double times) const;

  void region(int64_t tasks, const Work& total);
  void main_region(int64_t tasks, const Work& total, int64_t rounds = 1);
  void serial(const Work& work) { add(work, 1); }

  // Writes an image that is an expression out first.
  void make_plain(const Side& side);

  // The main region of a weight gradient of `blocks` with `floats` each, and what reduce_weight_blocks does after it.
  void weight_regions(int64_t blocks, double floats, Work total);

  // Memory that the pass holds for all threads. It adds to a step's peak, so it has to pay for itself.
  void hold(double floats) { held_ += floats; }

  const Candidate& finish(double handicap = 1);

 private:
  int64_t add_region(int64_t tasks, Work total, int64_t rounds);
  void add(const Work& work, double share);

  const Problem& problem_;
  const Machine& machine_;
  Candidate candidate_;
  double held_ = 0;
};

// Distinct boxes of `least`, twice as many, ... points. The first is always there, and the others stage at most
// `most_staged` pixels.
std::vector<BoxSize> box_ladder(int64_t batch, const Axes& axes, int64_t least, int64_t most, double most_staged);

// Distinct even cuts of `total` into pieces of about `least`, twice as many, ... up to `most`.
std::vector<int64_t> size_ladder(int64_t total, int64_t least, int64_t most, int64_t unit = 1);

// Into how many parts a weight gradient's boxes might be cut, so that all threads have work.
std::vector<int64_t> part_counts(const Machine& machine, int64_t blocks, double block_floats, int64_t boxes);

// The pixels and the rows that all boxes stage together.
struct Staged {
  double pixels, rows;
  Staged(int64_t batch, const Axes& axes, const BoxSize& box);
};

}  // namespace mkldnn_ext::kernels
