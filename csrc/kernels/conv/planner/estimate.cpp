#include "kernels/conv/planner/estimate.h"

#include "kernels/conv/planner/prices.h"

namespace mkldnn_ext::kernels {

double cycles_of(const Work& work, const Machine& machine) {
  const Work& prices = machine.lanes == 16 ? kPricesAvx512 : kPricesAvx2;
  double cycles = 0;
#define MKLDNN_EXT_ADD(name) cycles += work.name * prices.name;
  MKLDNN_EXT_KINDS_OF_WORK(MKLDNN_EXT_ADD)
#undef MKLDNN_EXT_ADD
  return cycles;
}

void Estimate::add(const Work& work, double share) {
#define MKLDNN_EXT_ADD(name) candidate_.work.name += work.name * share;
  MKLDNN_EXT_KINDS_OF_WORK(MKLDNN_EXT_ADD)
#undef MKLDNN_EXT_ADD
}

void Estimate::move(Work& work, double bytes, double times) const {
  constexpr double kSharedCache = 12 << 20;  // the bytes that one can count on
  const double vectors = bytes / 4 / machine_.lanes, distant = std::clamp(bytes / kSharedCache - 0.5, 0.0, 1.0);
  const double reads = 1 + (times - 1) * std::clamp(bytes / machine_.cache_floats - 1, 0.0, 1.0);
  work.memory += vectors * reads * distant;
  work.far += vectors * reads * (1 - distant);
}

void Estimate::stage(Work& work, const Side& side, double pixels, double rows, double pieces, int64_t channels) const {
  const bool one_run = channels == side.channels && channels < machine_.lanes && !side.terms;
  const double vectors = pixels * pieces * (one_run ? 1.0 * channels / machine_.lanes : machine_.vectors(channels));
  work.staged += vectors, work.staged_rows += rows * pieces, work.normalized += vectors * side.effort;
  if (channels < side.channels) work.written_rows += pixels * pieces;  // each pixel is a run of its own
}

void Estimate::write(Work& work, double pieces, int64_t channels) const {
  work.written += to.pixels * pieces * machine_.vectors(channels), work.written_rows += to.pixels * pieces;
}

void Estimate::pack(Work& work, double vectors, double times) const {
  (problem_.backward() && problem_.taps() == 1 ? work.copied : work.packed) += vectors * times;
  move(work, 1.0 * problem_.y_channels * problem_.inputs() * problem_.taps() * (problem_.bf16 ? 2 : 4), times);
}

void Estimate::spill(Work& work, double floats, double vectors) const {
  work.spilled += vectors * std::clamp(floats / machine_.cache_floats - 0.4, 0.0, 1.0);
}

void Estimate::read_again(Work& work, double floats, double times) const {
  work.far += floats / machine_.lanes * times * std::clamp(2.5 * (floats / machine_.cache_floats - 0.45), 0.0, 1.0);
}

int64_t Estimate::add_region(int64_t tasks, Work total, int64_t rounds) {
  total.tasks += tasks * rounds;
  const int64_t threads = std::min(tasks, threads_for(cycles_of(total, machine_) / rounds, machine_.threads));
  // Tasks differ in length, and the first finds cold caches. So some thread always ends a part of one later than the
  // mean, and among many threads that is one of those with the most tasks.
  const double late = threads > 1 ? 0.4 : 0;
  const double turns =
      std::max(ceil_div(tasks, threads) + late * (threads - 2) / threads, 1.0 * tasks / threads + late);
  add(total, turns / tasks);
  candidate_.work.regions += rounds * (threads > 1);
  return threads;
}

void Estimate::region(int64_t tasks, const Work& total) { add_region(tasks, total, 1); }

void Estimate::main_region(int64_t tasks, const Work& total, int64_t rounds) {
  candidate_.plan.tasks = tasks;
  candidate_.plan.threads = std::max(candidate_.plan.threads, add_region(tasks, total, rounds));
  // Other regions of the same plan may have more tasks.
  if (candidate_.plan.threads == tasks)
    candidate_.plan.threads = threads_for(cycles_of(total, machine_), machine_.threads);
}

void Estimate::make_plain(const Side& side) {
  Work work;
  hold(side.pixels * side.channels);
  stage(work, side, side.pixels, 0, 1, side.channels);
  move(work, side.bytes), move(work, side.bytes);
  region(ceil_div(side.bytes, 16384), work);
}

void Estimate::weight_regions(int64_t blocks, double floats, Work total) {
  const int64_t parts = candidate_.plan.parts;
  const double vectors = blocks * floats / machine_.lanes;
  if (parts == 1) pack(total, vectors);
  main_region(blocks * parts, total);
  if (parts == 1) return;
  hold(parts * blocks * floats);
  Work sum{.reduced = parts * vectors}, store;
  move(sum, 4 * parts * blocks * floats);
  region(std::max<int64_t>(blocks * floats / 2048, 2 * machine_.threads), sum);
  pack(store, vectors);
  region(blocks * ceil_div(candidate_.plan.reduced_block, 16), store);
}

const Candidate& Estimate::finish(double handicap) {
  // Memory costs a little, and much more once it is large beside both the caches and the layer's images.
  const double caches = machine_.threads * machine_.cache_floats;
  const double ample = std::max(5 * caches, (x.pixels * x.channels + y.pixels * y.channels) / 2);
  const double of_memory = 0.03 * held_ / caches + 0.5 * std::max(held_ / ample - 1, 0.0);
  candidate_.plan.cost = cycles_of(candidate_.work, machine_) * handicap * (1 + of_memory);
  return candidate_;
}

double cost_of_writing(double floats, int64_t terms, int64_t effort, const Machine& machine) {
  const int64_t pixels = ceil_div(floats, machine.panel());
  const Problem image{Pass::forward, 1, machine.panel(), 1, 1, {1, 1, pixels}, {1, 1, 1}, {}, false, terms, 0, effort};
  Estimate estimate(image, machine, {});
  estimate.make_plain(estimate.x);
  return cycles_of(estimate.finish().work, machine);
}

std::vector<BoxSize> box_ladder(int64_t batch, const Axes& axes, int64_t least, int64_t most, double most_staged) {
  std::vector<BoxSize> boxes;
  for (int64_t points = least; points <= most; points *= 2) {
    const BoxSize box = box_size(batch, axes, points);
    if (box.staged_pixels(axes) > most_staged) {
      if (!boxes.empty()) break;
      // A huge stride has a box stage far more between its windows than in them.
      const BoxSize single = box_size(batch, axes, 1);
      if (box.staged_pixels(axes) > 4 * points * single.staged_pixels(axes)) return {single};
    }
    if (boxes.empty() || box != boxes.back()) boxes.push_back(box);
  }
  return boxes;
}

std::vector<int64_t> size_ladder(int64_t total, int64_t least, int64_t most, int64_t unit) {
  std::vector<int64_t> sizes;
  for (int64_t size = least; sizes.empty() || (size <= most && sizes.back() < total); size *= 2) {
    const int64_t even = even_size(total, size, unit);
    if (sizes.empty() || even != sizes.back()) sizes.push_back(even);
  }
  return sizes;
}

std::vector<int64_t> part_counts(const Machine& machine, int64_t blocks, double block_floats, int64_t boxes) {
  const int64_t threads = machine.threads;
  // One turn for each thread may take much memory, and further ones only about what the caches hold.
  const double all = blocks * block_floats;
  const double cheap = std::max<double>(ceil_div(threads, blocks), threads * machine.cache_floats / all);
  const int64_t most = std::min({1.0 * boxes, kMostSharedFloats / all, cheap});
  std::vector<int64_t> counts{1};
  for (int64_t turns = 1; threads > 1 && turns <= 8 && blocks < 8 * threads; turns *= 2) {
    const int64_t parts = std::min(most, std::max(turns * threads / blocks, turns >= 4 ? int64_t{2} : 1));
    if (parts > counts.back()) counts.push_back(parts);
  }
  return counts;
}

Staged::Staged(int64_t batch, const Axes& axes, const BoxSize& box) : pixels(batch * residues_of(axes)), rows(pixels) {
  for (int d = 0; d < 3; d++) {
    const int64_t cuts = ceil_div(axes[d].points, box.size[d]);
    const double along = (axes[d].points - cuts) * axes[d].staged_step() + cuts * axes[d].staged(1);
    pixels *= along, rows *= d < 2 ? along : cuts;
  }
}

}  // namespace mkldnn_ext::kernels
