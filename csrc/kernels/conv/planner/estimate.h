// The estimate of a plan: counts of work, which are added up over its parallel regions. Bounds such as "from 0.4 of the
// cache on" were fitted together with the prices.
#pragma once

#include "kernels/conv/planner/planner.h"

namespace mkldnn_ext::kernels {

// The floats that a pass may hold besides its operands and the threads' own scratch.
constexpr double kMostSharedFloats = 6 << 20;

// Rounds a count up. Without SSE4.1, std::ceil is much slower.
inline double whole(double count) {
  const double down = static_cast<int64_t>(count);
  return down + (down < count);
}

inline double within_one(double share) { return std::min(std::max(share, 0.0), 1.0); }

struct ImageSize : ImageTraits {
  int64_t channels;
  double pixels, bytes;  // the second is of all that reading it reads

  ImageSize(const Problem& p, const ImageTraits& traits, int64_t channel_count, const Extent& size)
      : ImageTraits(traits),
        channels(channel_count),
        pixels(1.0 * p.batch * volume(size)),
        bytes(pixels * channels * (p.bf16 ? 2 : 4) * std::max<int64_t>(terms, 1)) {}
};

// A problem and a machine, with the sizes that all estimates use.
struct Context {
  Context(const Problem& problem, const Machine& machine) : p(problem), m(machine) {}

  const Problem& p;
  const Machine& m;
  const Prices& prices = *m.prices;
  const ImageSize x{p, p.x, p.x_channels, p.x_size}, y{p, p.y, p.y_channels, p.y_size};
  const ImageSize &input = p.backward() ? y : x, &result = p.backward() ? x : y;
  const double cache = m.cache_floats, per_cache = 1 / cache, per_lane = 1.0 / m.lanes;
  const double per_shared_byte = 0.25 / m.shared_cache_floats;
  const double weight_bytes = 1.0 * p.groups * p.inputs() * p.results() * p.taps() * (p.bf16 ? 2 : 4);
};

// The work of all tasks of a region together. The functions add what most methods do.
class Work : public Counts {
 public:
  explicit Work(const Context& context) : c_(context) {}

  // Reads or writes `bytes` that many times. What is read again comes from the nearest cache that holds it.
  void move(double bytes, double times = 1) {
    const double uncached = within_one(bytes * c_.per_shared_byte - 0.5);
    const double vectors = bytes / 4 * c_.per_lane * (1 + (times - 1) * within_one(bytes * c_.per_cache - 1));
    memory += vectors * uncached;
    far += vectors * (1 - uncached);
  }

  void move_both_images() {
    move(c_.x.bytes);
    move(c_.y.bytes);
  }

  // Copies `pixels` of an image in `rows` runs, and that for each of `blocks` of `channels`.
  void stage(const ImageSize& image, double pixels, double rows, double blocks, int64_t channels) {
    const bool is_one_run = channels == image.channels && channels < c_.m.lanes && !image.terms;
    const double vectors = blocks * pixels * (is_one_run ? channels * c_.per_lane : c_.m.vectors(channels));
    staged += vectors;
    normalized += vectors * image.effort;
    staged_rows += blocks * rows;
    if (channels < image.channels) written_rows += blocks * pixels;
  }

  // Sends the result through the epilogue, in `panels` of `channels`.
  void write(double panels, int64_t channels) {
    written += c_.result.pixels * panels * c_.m.vectors(channels);
    written_rows += c_.result.pixels * panels;
  }

  // Packs all weights that many times, or unpacks their gradient.
  void pack(double vectors, double times = 1) {
    (c_.p.backward() && c_.p.taps() == 1 ? copied : packed) += vectors * times;
    move(c_.weight_bytes, times);
  }

  // A task whose `floats` of scratch overflow its cache sends `vectors` through the next one.
  void spill(double floats, double vectors) { spilled += vectors * within_one(floats * c_.per_cache - 0.4); }

  // The same for scratch that is used once in each of `visits`.
  void use_scratch(double floats, double visits) { spill(floats, floats * c_.per_lane * visits); }

  // A box's input is read once more for each panel, and is slow to come back where it does not stay in the cache.
  void read_again(double floats, double times) {
    far += floats * c_.per_lane * times * within_one(2.5 * (floats * c_.per_cache - 0.45));
  }

 private:
  const Context& c_;
};

class Estimate {
 public:
  explicit Estimate(const Context& context) : c_(context) { serial.calls = 1; }

  // Adds a region that runs that many times. Returns its number of threads.
  int64_t region(int64_t tasks, const Counts& work, int64_t rounds = 1);
  void main_region(int64_t tasks, const Counts& work, int64_t rounds = 1);

  // The regions of a weight gradient (weight_blocks.h). Each of its `blocks` has `floats`, and `rows` channels of x.
  void weight_regions(int64_t parts, int64_t blocks, double floats, Work& work, int64_t rows = 1);

  // A region that writes an image out as plain memory.
  void write_out(const ImageSize& image);

  // A region that packs that many vectors of weights for all threads.
  void share_weights(int64_t tasks, double vectors, Format format = Format::f32);

  const Counts& counts() const { return serial; }

  // Gives the plan its threads and its cost.
  void finish(Plan& plan) const;

  Counts serial;           // the work of the thread that ends last
  double held_floats = 0;  // for all threads. They add to a step's peak, so they have to pay for themselves.
  double handicap = 1;     // a factor on the cost
  double credit = 0;       // the cycles of other work that the plan makes needless

 private:
  const Context& c_;
  int64_t tasks_ = 1, threads_ = 1;
};

}  // namespace mkldnn_ext::kernels
