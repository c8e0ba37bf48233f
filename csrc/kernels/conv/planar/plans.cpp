// The plans of gather.h and weight_gradient.h.
#include "kernels/conv/planar/plan.h"
#include "kernels/conv/planner/gemm_work.h"

namespace mkldnn_ext::kernels {
namespace {

class PlanarSearch {
 public:
  explicit PlanarSearch(Search& search) : s_(search) {}

  void gather(bool splits_filters) {
    constexpr int64_t kRows = 6;  // of the microkernel's tile
    const Candidates filters_of =
        splits_filters ? Candidates::cutting(results_, 24, 4096, kRows) : Candidates{results_};
    const auto estimate = [&](const Search::Point& at, Estimate& e) -> std::optional<Plan> {
      const int64_t groups = groups_of_[at[2]], filters = filters_of[at[3]], pieces = ceil_div(results_, filters);
      const Cut* const cut = boxes_.at(at[0], splits_filters ? s_.cache / inputs_ : most_staged(groups));
      if (!cut || (groups > 1 && pieces > 1)) return {};
      const Plan plan{Format::f32, cut->box, groups, filters, variant_for(at[1], *cut)};
      const int64_t tiles = ceil_div(filters, kRows) * pieces;
      Work work(s_);
      const auto [lines, vectors] = count(plan, *cut, PlanarScratch(plan, m_, axes_, fold_, inputs_), tiles, work);
      const double calls = whole(vectors * m_.lanes / m_.panel());
      work.planar_fma = lines * terms_ * std::max(vectors * results_, kRows * calls);
      work.planar_calls = lines * phases_ * p_.groups * calls * tiles;
      work.move(4 * terms_ * results_, lines * calls);
      work.move(s_.result.bytes);  // a norm reads the result again, since this kernel gathers no sums for it
      e.main_region(cut->count * ceil_div(p_.groups, groups) * pieces, work);
      if (p_.bf16) e.serial.copied += terms_ * results_ * s_.per_lane;
      e.serial.listed_taps += inputs_ * p_.taps() / segment_length(inputs_, p_.taps()) + starting_lists_;
      return plan;
    };
    const int box = splits_filters ? boxes_.size() : likely_box(), groups = splits_filters ? 0 : likely_groups();
    s_.explore({boxes_.size(), variants_, groups_of_.size(), filters_of.size()},
               {box, 1, groups, filters_of.below(results_ / (2 * m_.threads))}, estimate);
  }

  void weight_gradient() {
    const auto estimate = [&](const Search::Point& at, Estimate& e) -> std::optional<Plan> {
      const int64_t groups = groups_of_[at[2]], blocks = ceil_div(p_.groups, groups);
      const Cut* const cut = boxes_.at(at[0], most_staged(groups));
      if (!cut) return {};
      const double floats = groups * inputs_ * results_ * p_.taps(), tiles = ceil_div(results_, m_.panel() / m_.lanes);
      Plan plan{Format::f32, cut->box, groups, results_, variant_for(at[1], *cut)};
      plan.parts = parts_for(m_, blocks, floats, cut->count, at[3]);
      const PlanarGradientScratch scratch(plan, m_.lanes, axes_, inputs_, results_, p_.taps());
      Work work(s_);
      const auto [lines, vectors] = count(plan, *cut, scratch, tiles, work);
      work.planar_dots = lines * vectors * terms_ * results_;
      work.segments = lines * p_.groups * tiles * whole(inputs_ * p_.taps() / 6.0);  // a tile has six taps
      work.reduced = blocks * floats * (cut->count + 8 * plan.parts);  // adding up a weight's lanes counts eight times
      e.weight_regions(plan.parts, blocks, floats, work);
      e.serial.listed_taps += inputs_ * p_.taps() + starting_lists_;
      return plan;
    };
    s_.explore({boxes_.size(), variants_, groups_of_.size(), kPartChoices},
               {likely_box(), 1, likely_groups(), kLikelyParts}, estimate);
  }

 private:
  static const char* variant_for(int index, const Cut& cut) { return index && cut.box.size[1] > 1 ? kJoinsRows : ""; }

  // Counts what all passes do. A group's filters make up that many `tiles`. Returns the lines, and the vectors of each.
  std::pair<double, double> count(const Plan& plan, const Cut& cut, const PlanesScratch& scratch, double tiles,
                                  Work& work) const {
    const Lines& lines = scratch.lines;
    const int64_t columns = cut.box.size[2], pieces = ceil_div(results_, plan.result_block);
    const int64_t written = plan.input_block * ceil_div(results_, pieces);
    const double blocks = ceil_div(p_.groups, plan.input_block) * pieces;
    const double count =
        1.0 * p_.batch * axes_[0].points * ceil_div(axes_[1].points, lines.rows) * ceil_div(axes_[2].points, columns);
    const double vectors = m_.vectors(lines.length(lines.rows, columns));
    work.planar_loads = count * vectors * terms_ * tiles;
    work.transposed = blocks * (cut.count * lines.floats * s_.per_lane * transposing(lines.fold * scratch.channels) +
                                count * phases_ / fold_ * vectors * transposing(fold_ * written));
    work.move_both_images();
    work.stage(s_.input, cut.all_pixels, cut.all_rows, blocks, scratch.channels);
    work.stage(s_.result, s_.result.pixels, s_.result.pixels / (columns * fold_), blocks, written);
    work.use_scratch(scratch.floats, cut.count * blocks);
    return {count, vectors};
  }

  // Up to six channels are shuffled apart, each from all of the others. More take whole blocks.
  double transposing(int64_t channels) const {
    if (channels > 6) return m_.vectors(channels) * m_.lanes;
    return channels == 1 ? 0 : channels * (1 + channels) / 6.0;
  }

  double most_staged(int64_t groups) const { return s_.cache / 2 / (groups * widest_); }
  int likely_groups() const { return groups_of_.below(16 * m_.lanes / widest_); }

  int likely_box() const {
    const int64_t groups = groups_of_[likely_groups()];
    const double points = s_.result.pixels / phases_ * ceil_div(p_.groups, groups);
    return boxes_.below(std::min(most_staged(groups) / 4, points / (4 * m_.threads)));
  }

  Search& s_;
  const Problem& p_ = s_.p;
  const Machine& m_ = s_.m;
  const int64_t inputs_ = p_.inputs(), results_ = p_.results(), widest_ = std::max(inputs_, results_);
  const double terms_ = 1.0 * p_.groups * inputs_ * p_.taps();  // of a pixel, for one filter of each group
  const Gather gather_{p_.window, p_.result_size(), p_.backward()};
  const Axes& axes_ = gather_.axes;
  const double phases_ = volume(gather_.result_step), starting_lists_ = TapListSizes::kListEntries * phases_;
  const int64_t fold_ = p_.backward() ? gather_.phases[2].size() : 1;
  const int variants_ = axes_[1].points > 1 ? 2 : 1;
  // A block has half a vector of channels at least.
  const Candidates groups_of_ =
      Candidates::cutting(p_.groups, std::bit_ceil<uint64_t>(ceil_div(m_.lanes / 2, widest_)), 32);
  BoxCandidates boxes_{p_.batch, axes_, Candidates::doubling(32, 16384)};
};

}  // namespace

void search_planar(Search& s) {
  constexpr double kFewPixels = 40;  // beyond which the direct kernel's packing of the weights pays
  const Problem& p = s.p;
  const bool is_narrow = p.results() < s.m.lanes * 3 / 2;
  const int64_t filter = p.inputs() * p.taps();
  if (p.pass == Pass::weight_gradient) {
    // It keeps a vector of sums for each weight.
    if (is_narrow && filter * p.results() * s.m.lanes <= s.cache) PlanarSearch(s).weight_gradient();
  } else if (filter <= s.cache) {
    // An input gradient would read its weights across their rows.
    if (is_narrow || (!p.backward() && s.y.pixels <= kFewPixels)) PlanarSearch(s).gather(!is_narrow);
  }
}

}  // namespace mkldnn_ext::kernels
