// The guard of a direct forward pass or input gradient in a scaled format; see contract.h. Nothing mixes two windows,
// so a result's noise and its floor both come from its own pixels' sums. Equal windows get equal results either way.
#pragma once

#include "kernels/conv/guards/pixel_sums.h"
#include "kernels/conv/guards/weight_profile.h"
#include "kernels/conv/tap_lists.h"
#include "kernels/io/sampling.h"

namespace mkldnn_ext::kernels::TIER {

// Where each row of a box's GEMMs reads and writes. Tap list i has the rows from starts[i] to starts[i + 1].
struct RowTable {
  std::vector<int64_t> a, c, starts;

  Range rows_of(size_t list) const { return {starts[list], starts[list + 1] - starts[list]}; }
};

struct RatedRows {
  RowTable all, passing, failing;
  std::vector<float> contrasts;
  float worst;
};

// The layer has one group.
class WindowGuard {
 public:
  WindowGuard(const Convolution& conv, const Plan& plan, int64_t chunks)
      : conv_(conv),
        chunks_(chunks),
        // One tap may have all of a filter's weight, so its sum counts as having the terms of all taps.
        limit_(contrast_limit(plan.format, volume(conv.window.kernel) * plan.input_block, conv.precision)) {}

  // Judges the pass by a sample, in which as many neighbouring pixels as there are taps stand for a window.
  Verdict review() const {
    if (profile_.sampled_penalty == kInfinity) return Verdict::unfit_weights;
    const Input& input = conv_.input();
    const int64_t pixels = volume(input.size), run = std::min(volume(conv_.window.kernel), pixels);
    const int64_t pitch = round_up(input.channels, kLanes), map = staged_floats(run, 1);
    const Scratch scratch(2 * map + run * pitch);
    float *const sums = scratch.data(), *const staged = sums + 2 * map;
    double failed = 0;
    for (int i = 0; i < (failed > 0 ? kMostSamples : kFirstSamples); i++) {
      const int64_t first = spread_sample(i, input.pixels());
      load_pixels(input, {first / pixels, std::min(first % pixels, pixels - run), run}, {0, input.channels}, staged,
                  pitch);
      fill(sums, 0, 2 * map);
      PixelSums{sums, map}.add(staged, pitch, run, input.channels, shares());
      const float contrast = contrast_of(std::reduce(sums, sums + run), std::reduce(sums + map, sums + map + run));
      failed += !(contrast < limit_ / profile_.likely_penalty());
    }
    constexpr double kExtraTime = 0.6;  // of a result that fails, which is spared its product in half of the time
    return kExtraTime * failed / kMostSamples > conv_.budget.repairs ? Verdict::unfit_values : Verdict::done;
  }

  // Each panel is judged in turn, once all of its chunks are in `weight_sums`.
  void judge_panel(Range filters) { limits_.push_back(limit_ / weight_sums.penalty(0, filters, {0, chunks_})); }

  // With which PixelSums weighs the input's channels.
  const float* shares() const { return profile_.shares(0); }

  // Finds the contrast of each row, whose offsets count in a staged copy of that pitch.
  static void rate(const PixelSums& sums, int32_t pitch, std::span<const TapList> lists, RatedRows& rows) {
    rows.contrasts.resize(rows.all.starts.back());
    rows.worst = 0;
    std::vector<int32_t> taps;
    for (size_t l = 0; l < lists.size(); l++) {
      taps.clear();
      for (const Segment& segment : lists[l].segments) taps.push_back(segment.a / pitch);
      for (int64_t row = rows.all.starts[l]; row < rows.all.starts[l + 1]; row++) {
        const float* const window = sums.magnitudes + static_cast<int32_t>(rows.all.a[row]) / pitch;
        float magnitudes = 0, squares = 0;
        for (const int32_t tap : taps) {
          magnitudes += window[tap];
          squares += window[tap + sums.map];
        }
        rows.contrasts[row] = contrast_of(magnitudes, squares);
        rows.worst = std::max(rows.contrasts[row], rows.worst);
      }
    }
  }

  // Returns whether any rows fail for a panel of that many filters, and if so sorts them into the two tables.
  bool split(int64_t panel, int64_t filters, RatedRows& rows) const {
    if (rows.worst < limits_[panel]) return false;
    rows.passing = rows.failing = {{}, {}, {0}};
    for (size_t l = 1; l < rows.all.starts.size(); l++) {
      for (int64_t row = rows.all.starts[l - 1]; row < rows.all.starts[l]; row++) {
        RowTable& table = rows.contrasts[row] < limits_[panel] ? rows.passing : rows.failing;
        table.a.push_back(rows.all.a[row]);
        table.c.push_back(rows.all.c[row]);
      }
      for (RowTable* table : {&rows.passing, &rows.failing}) table->starts.push_back(std::ssize(table->a));
    }
    *conv_.repaired += std::ssize(rows.failing.a) * filters;
    return true;
  }

 private:
  // It is never NaN.
  static float contrast_of(float magnitudes, float squares) {
    if (magnitudes == 0 && squares == 0) return 0;
    const float norm = std::sqrt(squares + kLeastSquare), floor = magnitudes - kLargestTerms * norm;
    return squares < kMostSquare && floor > 0 ? norm / floor : kInfinity;
  }

  const Convolution& conv_;
  const int64_t chunks_;
  const float limit_;
  const WeightProfile profile_{conv_};
  std::vector<float> limits_;  // for each panel

 public:
  const WeightProfile::Sums weight_sums{profile_, chunks_, conv_.output().channels};
};

}  // namespace mkldnn_ext::kernels::TIER
