#include "kernels/conv/planner/ladders.h"

namespace mkldnn_ext::kernels {

Ladder Ladder::doubling(int64_t least, int64_t most) {
  Ladder ladder{least};
  for (int64_t size = 2 * least; size <= most; size *= 2) ladder.add(size);
  return ladder;
}

Ladder Ladder::cutting(int64_t total, int64_t least, int64_t most, int64_t unit) {
  Ladder ladder{even_size(total, least, unit)};
  for (int64_t size = 2 * least; size <= most && ladder[ladder.size_ - 1] < total; size *= 2)
    ladder.add(even_size(total, size, unit));
  return ladder;
}

int Ladder::below(double value) const {
  int rung = 0;
  while (rung + 1 < size_ && rungs_[rung + 1] <= value) rung++;
  return rung;
}

int64_t parts_for(const Machine& machine, int64_t blocks, double block_floats, int64_t boxes, int rung) {
  const int64_t threads = machine.threads, turns = (1 << rung) / 2;
  if (rung == 0 || threads == 1 || blocks >= 8 * threads) return 1;
  // One turn for each thread may take much memory, and further ones only about what the caches hold.
  const double per_part = 1 / (blocks * block_floats);
  const double cheap = std::max<double>(ceil_div(threads, blocks), threads * machine.cache_floats * per_part);
  const int64_t most = std::min({1.0 * boxes, kMostSharedFloats * per_part, cheap});
  const int64_t parts = std::min(most, std::max<int64_t>(turns * threads / blocks, turns >= 4 ? 2 : 1));
  const int64_t even = threads / std::gcd(threads, blocks);  // parts that give all threads as many tasks
  return std::max<int64_t>(parts > even ? parts - parts % even : parts, 1);
}

BoxLadder::BoxLadder(int64_t batch, const Axes& axes, const Ladder& points)
    : batch_(batch), axes_(axes), points_(points) {
  const int64_t all = batch * residues_of(axes) * volume(points_of(axes));
  while (size_ < points.size() && points[size_ - 1] < all) size_++;
}

void BoxLadder::work_out(int rung, double most_staged) {
  BoxSize box = box_size(batch_, axes_, points_[rung]);
  // A huge stride has a box stage far more between its windows than in them.
  if (rung == 0 && box.staged_pixels(axes_) > std::max(most_staged, 4.0 * points_[0] * BoxSize{}.staged_pixels(axes_)))
    box = {};
  const int64_t samples = batch_ * residues_of(axes_);
  Cut& cut = cuts_[rung] = {
      box,          ceil_div(samples, box.samples), 1.0 * box.points(), 1.0 * box.staged_pixels(axes_), 1.0 * samples,
      1.0 * samples};
  for (int d = 0; d < 3; d++) {
    const int64_t pieces = ceil_div(axes_[d].points, box.size[d]);
    const double along = (axes_[d].points - pieces) * axes_[d].staged_step() + pieces * axes_[d].staged(1);
    cut.count *= pieces, cut.pixels *= along, cut.rows *= d < 2 ? along : pieces;
  }
  known_ |= 1 << rung;
}

}  // namespace mkldnn_ext::kernels
