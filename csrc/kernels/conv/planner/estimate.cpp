#include "kernels/conv/planner/estimate.h"

namespace mkldnn_ext::kernels {

int64_t Estimate::region(int64_t tasks, const Counts& work, int64_t rounds) {
  const double cycles = work.cycles_at(c_.prices) / rounds + c_.prices.tasks * tasks;
  const int64_t threads = std::min(tasks, threads_for(cycles, c_.m.threads));
  double share = 1;
  if (threads > 1) {
    // Tasks differ in length, and the first finds cold caches. So some thread always ends a part of a task later than
    // the mean, and among many threads that is one of those with the most tasks.
    constexpr double kLate = 0.4;
    const double mean = 1.0 * tasks / threads, most = ceil_div(tasks, threads);
    share = std::max(most + kLate * (1 - 2.0 / threads), mean + kLate) / tasks;
    serial.regions += rounds;
  }
  serial.add(work, share);
  serial.tasks += tasks * rounds * share;
  return threads;
}

void Estimate::main_region(int64_t tasks, const Counts& work, int64_t rounds) {
  tasks_ = tasks;
  threads_ = region(tasks, work, rounds);
  // Other regions of the same plan may have more tasks.
  if (threads_ == tasks) threads_ = threads_for(work.cycles_at(c_.prices), c_.m.threads);
}

void Estimate::weight_regions(int64_t parts, int64_t blocks, double floats, Work& work, int64_t rows) {
  const double vectors = blocks * floats * c_.per_lane;
  if (parts == 1) work.pack(vectors);
  main_region(blocks * parts, work);
  if (parts == 1) return;
  held_floats += parts * blocks * floats;
  Work adding(c_), unpacking(c_);
  adding.reduced = parts * vectors;
  adding.move(4 * parts * blocks * floats);
  region(std::max<int64_t>(blocks * floats / kMostAddedFloats, 2 * c_.m.threads), adding);
  unpacking.pack(vectors);
  region(blocks * ceil_div(rows, kUnpackedRows), unpacking);
}

void Estimate::write_out(const ImageSize& image) {
  constexpr int64_t kTaskBytes = 16384;  // as in io/pixels.h
  held_floats += image.pixels * image.channels;
  Work work(c_);
  work.stage(image, image.pixels, 0, 1, image.channels);
  work.move(image.bytes);
  work.move(image.bytes);
  region(ceil_div(image.bytes, kTaskBytes), work);
}

void Estimate::share_weights(int64_t tasks, double vectors, Format format) {
  Work work(c_);
  work.pack(vectors);
  if (is_bf16(format)) work.paired = vectors;
  if (is_scaled(format)) {
    work.quantized = vectors;
    work.measured = 2 * vectors;
  }
  region(tasks, work);
  held_floats += vectors * c_.m.lanes / terms_per_word(format);
}

void Estimate::finish(Plan& plan) const {
  // Memory is ample up to five times the cores' caches, or half of the layer's images. That much costs 6%, and each
  // further such amount 50%.
  const double images = c_.x.pixels * c_.x.channels + c_.y.pixels * c_.y.channels;
  const double held = held_floats / std::max(5 * c_.m.threads * c_.cache, images / 2);
  plan.tasks = tasks_;
  plan.threads = threads_;
  plan.cycles = serial.cycles_at(c_.prices);
  plan.cost = plan.cycles * handicap * (1 + 0.06 * held + 0.5 * std::max(held - 1, 0.0)) - credit;
}

}  // namespace mkldnn_ext::kernels
