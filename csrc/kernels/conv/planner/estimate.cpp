#include "kernels/conv/planner/estimate.h"

namespace mkldnn_ext::kernels {

int64_t Estimate::region(int64_t tasks, double work, int64_t rounds) {
  work += c_.price.tasks * tasks * rounds;
  const int64_t threads = std::min(tasks, threads_for(work / rounds, c_.machine.threads));
  if (threads == 1) return serial(work), 1;
  // Tasks differ in length, and the first finds cold caches. So some thread always ends a part of one later than the
  // mean, and among many threads that is one of those with the most tasks.
  constexpr double kLate = 0.4;
  const double share = 1.0 / threads;
  const double turns = std::max(ceil_div(tasks, threads) + kLate * (1 - 2 * share), tasks * share + kLate);
  serial(work * turns / tasks + rounds * c_.price.regions);
  return threads;
}

void Estimate::main_region(int64_t tasks, double work, int64_t rounds) {
  plan_.tasks = tasks, plan_.threads = region(tasks, work, rounds);
  // Other regions of the same plan may have more tasks.
  if (plan_.threads == tasks) plan_.threads = threads_for(work, c_.machine.threads);
}

void Estimate::make_plain(const Side& side) {
  hold(side.pixels * side.channels);
  region(ceil_div(side.bytes, 16384), c_.stage(side, side.pixels, 0, 1, side.channels) + 2 * c_.move(side.bytes));
}

void Estimate::weight_regions(int64_t parts, int64_t blocks, double floats, double work, int64_t channels) {
  const double vectors = blocks * floats / c_.machine.lanes, unpacking = c_.pack(vectors);
  if (parts == 1) return main_region(blocks, work + unpacking);
  main_region(blocks * parts, work);
  hold(parts * blocks * floats);
  region(std::max<int64_t>(blocks * floats / 2048, 2 * c_.machine.threads),
         c_.price.reduced * parts * vectors + c_.move(4 * parts * blocks * floats));
  region(blocks * ceil_div(channels, 16), unpacking);
}

void Estimate::finish(double handicap) {
  plan_.cost = plan_.cycles * handicap;
  if (held_ == 0) return;
  // Memory costs a little, and much more once it is large beside both the caches and the layer's images.
  const double caches = c_.machine.threads * c_.machine.cache_floats;
  const double images = c_.x.pixels * c_.x.channels + c_.y.pixels * c_.y.channels,
               ample = std::max(5 * caches, images / 2);
  plan_.cost *= 1 + 0.06 * held_ / ample + (held_ > ample ? 0.5 * (held_ / ample - 1) : 0);
}

double cost_of_writing(double floats, int64_t terms, int64_t effort, const Machine& machine) {
  const int64_t pixels = ceil_div(floats, machine.panel());
  const Problem image{Pass::forward, 1, machine.panel(), 1, 1, {1, 1, pixels}, {1, 1, 1}, {}, false, terms, 0, effort};
  const Costs costs(image, machine);
  CommonPlan plan;
  Estimate(costs, plan).make_plain(costs.x);
  return plan.cycles;
}

}  // namespace mkldnn_ext::kernels
