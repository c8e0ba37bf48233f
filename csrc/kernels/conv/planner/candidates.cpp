#include "kernels/conv/planner/candidates.h"

#include <numeric>

namespace mkldnn_ext::kernels {

Candidates Candidates::doubling(int64_t least, int64_t most) {
  Candidates result{least};
  for (int64_t size = 2 * least; size <= most; size *= 2) result.add(size);
  return result;
}

Candidates Candidates::cutting(int64_t total, int64_t least, int64_t most, int64_t unit) {
  Candidates result{even_size(total, least, unit)};
  for (int64_t size = 2 * least; size <= most && result[result.size_ - 1] < total; size *= 2)
    result.add(even_size(total, size, unit));
  return result;
}

int Candidates::below(double value) const {
  int index = 0;
  while (index + 1 < size_ && sizes_[index + 1] <= value) index++;
  return index;
}

int64_t parts_for(const Machine& machine, int64_t blocks, double block_floats, int64_t boxes, int index) {
  const int64_t threads = machine.threads, turns = (1 << index) / 2;
  if (index == 0 || threads == 1 || blocks >= 8 * threads) return 1;
  // One task for each thread may take much memory, and further ones only about what the caches hold.
  const double per_part = 1 / (blocks * block_floats);
  const double cheap = std::max<double>(ceil_div(threads, blocks), threads * machine.cache_floats * per_part);
  const int64_t most = std::min({1.0 * boxes, kMostSharedFloats * per_part, cheap});
  const int64_t parts = std::min(most, std::max<int64_t>(turns * threads / blocks, turns >= 4 ? 2 : 1));
  const int64_t even = threads / std::gcd(threads, blocks);  // parts that give all threads as many tasks
  return std::max<int64_t>(parts > even ? parts - parts % even : parts, 1);
}

BoxCandidates::BoxCandidates(int64_t batch, const Axes& axes, const Candidates& points)
    : batch_(batch), axes_(axes), points_(points) {
  const int64_t all = batch * residues_of(axes) * volume(points_of(axes));
  while (size_ < points.size() && points[size_ - 1] < all) size_++;
}

Cut BoxCandidates::work_out(int index, double most_staged) const {
  BoxSize box = box_size(batch_, axes_, points_[index]);
  // With a huge stride, a box stages far more between its windows than in them. Single windows are better then.
  if (index == 0 && box.staged_pixels(axes_) > std::max(most_staged, 4.0 * points_[0] * BoxSize{}.staged_pixels(axes_)))
    box = {};
  const double samples = batch_ * residues_of(axes_);
  Cut cut{box, ceil_div(samples, box.samples), 1.0 * box.points(), 1.0 * box.staged_pixels(axes_), samples, samples};
  for (int d = 0; d < 3; d++) {
    const int64_t pieces = ceil_div(axes_[d].points, box.size[d]);
    const double staged = (axes_[d].points - pieces) * axes_[d].staged_step() + pieces * axes_[d].staged(1);
    cut.count *= pieces;
    cut.all_pixels *= staged;
    cut.all_rows *= d < 2 ? staged : pieces;
  }
  return cut;
}

}  // namespace mkldnn_ext::kernels
