#include "kernels/conv/planner/gemm_work.h"
#include "kernels/conv/unrolled/plan.h"

namespace mkldnn_ext::kernels {
namespace {

bool suits(const Problem& p) {
  const Window& w = p.window;
  const bool is_square = w.kernel == Extent{1, kUnrolledSide, kUnrolledSide} && w.stride[1] == w.stride[2];
  const bool is_flat = p.x_size[0] == 1 && p.y_size[0] == 1 && w.stride[0] == 1 && w.padding[0] == 0;
  return p.is_depthwise() && !p.backward() && is_square && is_flat && w.stride[2] <= 2 && volume(w.dilation) == 1;
}

}  // namespace

void search_unrolled(Search& s) {
  const Problem& p = s.p;
  const Machine& m = s.m;
  if (!suits(p)) return;
  const bool forward = p.pass == Pass::forward;
  const Gather gather(p.window, forward ? p.y_size : p.x_size, !forward);
  const double vectors = m.vectors(p.groups), phases = volume(gather.result_step);
  const int64_t panels = ceil_div(p.groups, m.panel()), width = std::min(p.groups, m.panel());
  const Candidates blocks_of = Candidates::cutting(p.groups, m.panel(), 1024, m.panel());
  // The loops need 32 registers, and a vector has to be a whole cache line. With AVX2 they took up to twice as long as
  // the sliding kernels, so narrower tiers list these plans for the tests, and do not choose them.
  const bool suits_tier = m.lanes == kLineFloats;
  const double effort = suits_tier ? 0.6 : 2;  // of a multiplication, against one of the sliding kernels
  BoxCandidates boxes(p.batch, gather.axes, Candidates::doubling(16, 512));

  const auto estimate = [&](const Search::Point& at, Estimate& e) -> std::optional<Plan> {
    const int64_t block = blocks_of[at[1]], blocks = ceil_div(p.groups, block);
    const Cut* const cut = boxes.at(at[0], s.cache / 4 / width);
    if (!cut) return {};
    Plan plan{.box = cut->box, .result_block = block, .gives_both_gradients = !forward};
    const double columns = cut->count * cut->box.samples * phases * vectors, rows = columns * cut->box.size[1];
    Work work(s);
    work.depthwise_fma = s.y.pixels * p.taps() * vectors * effort;
    e.handicap = suits_tier ? 1 : 10;
    work.depthwise_rows = 1.6 * columns;  // each loads its weights and coefficients
    work.slides = rows;
    work.move_both_images();
    // An expression of several images is staged. Any other is taken to be computed in registers.
    if (s.x.terms > 1) work.stage(s.x, forward ? cut->all_pixels : s.x.pixels, cut->all_rows, panels, width);
    // The forward pass evaluates a row of x again for each pair of rows of results that meets it. Nothing hides that
    // work, which takes about three times as long as in staging.
    const double repeats = forward ? 1.0 / (p.window.stride[1] * p.window.stride[1]) : 0;
    constexpr int kRoundingEffort = 8;  // of widening a bf16 value, and of rounding its activation
    const double x_effort = s.x.effort + (forward && p.bf16) * kRoundingEffort;
    if (s.x.terms == 1) work.normalized += (1 + 3 * repeats) * s.x.pixels * vectors * x_effort;
    if (block < p.groups) work.written_rows += s.x.pixels * blocks;
    // The next box is fetched while this one is in use.
    const double fetched =
        block *
        (forward ? cut->staged_pixels : cut->staged_pixels * std::max<int64_t>(s.y.terms, 1) + cut->points * phases);
    work.spill(2 * fetched, 4 * s.x.pixels * vectors);
    if (forward) {
      work.written += s.y.pixels * vectors;
      if (p.groups % m.lanes) work.written_rows += 3 * s.y.pixels;  // a masked store that overlaps the one before waits
      work.pack(vectors * p.taps());
      e.main_region(cut->count * blocks, work);
      return plan;
    }
    work.stage(s.y, cut->all_pixels, cut->all_rows, panels, width);
    work.far_columns = 3 * cut->all_pixels * vectors * within_one(cut->staged_pixels * width / kFirstCacheFloats - 1.5);
    const double floats = 1.0 * p.taps() * round_up(block, m.panel());
    plan.parts = parts_for(m, blocks, floats, cut->count, at[2]);
    e.weight_regions(plan.parts, blocks, floats, work);
    // No estimate counts the input gradient that comes with it. Here that adds a third, and to the sliding kernels
    // half.
    e.handicap *= 0.85;
    return plan;
  };
  const int box = boxes.below(kFirstCacheFloats / width);
  const int block = blocks_of.below(s.cache / 8 / boxes.at(box)->staged_pixels);
  s.explore({boxes.size(), blocks_of.size(), forward ? 1 : kPartChoices}, {box, block, kLikelyParts}, estimate);
}

}  // namespace mkldnn_ext::kernels
