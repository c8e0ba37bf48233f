// The plans of gather.h and weight_gradient.h.
#include "kernels/conv/planner/search.h"

namespace mkldnn_ext::kernels {
namespace {

// Beyond so many results in each channel, the direct kernel's packing of the weights pays.
constexpr double kFewPixels = 40;

class PlanarCosts {
 public:
  explicit PlanarCosts(const Costs& costs) : c_(costs) {}

  void search_gather(bool splits_filters, Search& search) {
    const Ladder filters_of = splits_filters ? Ladder::cutting(results_, 24, 4096, 6) : Ladder{results_};
    const auto estimate = [&](const Search::Point& at) -> std::optional<PlanarPlan> {
      const int64_t groups = groups_of_[at[2]], filters = filters_of[at[3]], pieces = ceil_div(results_, filters);
      const Cut* const cut = boxes_.at(at[0], splits_filters ? m_.cache_floats / reduced_ : most_staged(groups));
      if (!cut || (groups > 1 && pieces > 1)) return {};
      PlanarPlan plan{{.box = cut->box}, at[1] && cut->box.size[1] > 1, groups, filters};
      const PlanarScratch scratch(plan, m_, gather_.axes, fold_, reduced_);
      const Work w = work(*cut, scratch, groups, pieces, ceil_div(filters, 6) * pieces);
      const double calls = whole(w.length * m_.lanes / m_.panel()), weights = w.products * results_;
      Estimate e(c_, plan);
      if (p_.bf16) e.serial(c_.price.copied * weights / m_.lanes);
      e.main_region(cut->count * ceil_div(p_.groups, groups) * pieces,
                    w.cycles + c_.price.planar_fma * w.loads * std::max<double>(results_, 6 * calls / w.length) +
                        c_.price.planar_calls * w.lines * phases_ * p_.groups * calls * w.passes +
                        c_.move(4 * weights, w.lines * calls));
      e.serial(c_.price.listed_taps * (reduced_ * p_.taps() / segment_length(reduced_, p_.taps()) + 30 * phases_));
      return e.finish(), plan;
    };
    const int box = splits_filters ? boxes_.size() : likely_box(), groups = splits_filters ? 0 : likely_groups();
    search.explore({boxes_.size(), ways_to_join_, groups_of_.size(), filters_of.size()},
                   {box, 1, groups, filters_of.below(results_ / (2 * m_.threads))}, estimate);
  }

  void search_weight_gradient(Search& search) {
    const auto estimate = [&](const Search::Point& at) -> std::optional<PlanarGradientPlan> {
      const int64_t groups = groups_of_[at[2]], blocks = ceil_div(p_.groups, groups);
      const Cut* const cut = boxes_.at(at[0], most_staged(groups));
      if (!cut) return {};
      const double floats = groups * reduced_ * results_ * p_.taps();
      PlanarGradientPlan plan{
          {{.box = cut->box}, parts_for(m_, blocks, floats, cut->count, at[3])}, at[1] && cut->box.size[1] > 1, groups};
      const PlanarGradientScratch scratch(plan, m_.lanes, gather_.axes, reduced_, results_, p_.taps());
      const Work w = work(*cut, scratch, groups, 1, ceil_div(results_, m_.count / 8));
      Estimate e(c_, plan);
      e.weight_regions(plan.parts, blocks, floats,
                       w.cycles + c_.price.planar_dots * w.loads * results_ +
                           c_.price.segments * w.lines * p_.groups * w.passes * whole(reduced_ * p_.taps() / 6.0) +
                           c_.price.reduced * blocks * floats * (cut->count + 8 * plan.parts));
      e.serial(c_.price.listed_taps * (reduced_ * p_.taps() + 30 * phases_));
      return e.finish(), plan;
    };
    search.explore({boxes_.size(), ways_to_join_, groups_of_.size(), kPartRungs}, {likely_box(), 1, likely_groups(), 2},
                   estimate);
  }

 private:
  // What all passes have in common.
  struct Work {
    double lines, length;  // the second is in vectors
    double products;       // of each pixel with one filter of each group
    double loads, passes;  // vectors of the planes that one pass over some filters reads
    double cycles;
  };

  // The filters of a group are cut into `pieces`, each of which stages the input again.
  Work work(const Cut& cut, const PlanesScratch& scratch, int64_t groups, int64_t pieces, int64_t passes) const {
    const Lines& lines = scratch.lines;
    const Axes& axes = gather_.axes;
    const int64_t columns = cut.box.size[2], written = groups * ceil_div(results_, pieces);
    const double blocks = ceil_div(p_.groups, groups) * pieces, own = scratch.floats;
    Work w{1.0 * p_.batch * axes[0].points * ceil_div(axes[1].points, lines.rows) * ceil_div(axes[2].points, columns),
           m_.vectors(lines.length(lines.rows, columns)),
           1.0 * p_.groups * reduced_ * p_.taps(),
           0,
           1.0 * passes,
           0};
    w.loads = w.lines * w.length * w.products;
    const double transposed = 1.0 * cut.count * lines.floats / m_.lanes * transposing(lines.fold * scratch.channels) +
                              w.lines * phases_ / fold_ * w.length * transposing(fold_ * written);
    w.cycles = c_.move(c_.x.bytes) + c_.move(c_.y.bytes) + c_.price.planar_loads * w.loads * passes +
               c_.price.transposed * blocks * transposed +
               c_.stage(c_.from, cut.pixels, cut.rows, blocks, scratch.channels) +
               c_.stage(c_.to, c_.to.pixels, c_.to.pixels / (columns * fold_), blocks, written) +
               c_.spill(own, own / m_.lanes * cut.count * blocks);
    return w;
  }

  // Few channels are shuffled apart, and more take whole blocks.
  double transposing(int64_t channels) const {
    return channels == 1 ? 0 : channels <= 6 ? channels * (1 + channels) / 6.0 : m_.vectors(channels) * m_.lanes;
  }

  double most_staged(int64_t groups) const { return m_.cache_floats / 2 / (groups * widest_); }
  int likely_groups() const { return groups_of_.below(16 * m_.lanes / widest_); }

  int likely_box() const {
    const int64_t groups = groups_of_[likely_groups()];
    return boxes_.below(
        std::min(most_staged(groups) / 4, c_.to.pixels / phases_ * ceil_div(p_.groups, groups) / (4 * m_.threads)));
  }

  const Costs& c_;
  const Problem& p_ = c_.problem;
  const Machine& m_ = c_.machine;
  const int64_t reduced_ = p_.reduced(), results_ = p_.results(), widest_ = std::max(reduced_, results_);
  const Gather gather_{p_.window, p_.to_size(), p_.backward()};
  const double phases_ = volume(gather_.result_step);
  const int64_t fold_ = p_.backward() ? gather_.phases[2].size() : 1;
  const int ways_to_join_ = gather_.axes[1].points > 1 ? 2 : 1;
  // A block has half a vector of channels at least.
  const Ladder groups_of_ = Ladder::cutting(p_.groups, std::bit_ceil<uint64_t>(ceil_div(m_.lanes / 2, widest_)), 32);
  BoxLadder boxes_{p_.batch, gather_.axes, Ladder::doubling(32, 16384)};
};

}  // namespace

void search_planar(const Costs& c, Search& search) {
  const Problem& p = c.problem;
  const Machine& m = c.machine;
  const bool is_narrow = p.results() < m.lanes * 3 / 2;
  const int64_t filter = p.reduced() * p.taps();
  if (p.pass == Pass::weight_gradient) {
    // It keeps a vector of sums for each weight.
    if (is_narrow && filter * p.results() * m.lanes <= m.cache_floats) PlanarCosts(c).search_weight_gradient(search);
  } else if (filter <= m.cache_floats) {
    // An input gradient would read its weights across their rows.
    if (is_narrow || (!p.backward() && c.y.pixels <= kFewPixels)) PlanarCosts(c).search_gather(!is_narrow, search);
  }
}

}  // namespace mkldnn_ext::kernels
