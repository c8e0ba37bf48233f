// Computes the results that fail the guard of Winograd's forward pass or input gradient, as a direct convolution does.
// Their windows are staged one by one, and make up the rows of a GEMM. Windows that hold one constant share a row.
#pragma once

#include "kernels/conv/guards/contrast.h"
#include "kernels/conv/guards/weight_profile.h"
#include "kernels/gemm/microkernel.h"
#include "kernels/io/sampling.h"

namespace mkldnn_ext::kernels::TIER {

// One phase of the results.
class Repair {
 public:
  Repair(const Convolution& conv, const Tiling& tiling, const TileNoise& noise, const TileWriter& writer,
         const WeightProfile& profile)
      : conv_(conv), tiling_(tiling), noise_(noise), writer_(writer), profile_(profile) {}

  struct Row {
    Box window;
    std::vector<int64_t> offsets;  // in the image, of the results that it gives
  };

  // The results of one box whose contrast is not below a limit.
  struct Failures {
    float limit = std::numeric_limits<float>::quiet_NaN();
    std::vector<Row> rows;
    std::vector<char> has_failed;  // [tile][result]
    int64_t count = 0;
    bool is_whole_box = false;
    Scratch staged{0};          // the windows of a batch of rows, and their results
    int64_t staged_batch = -1;  // the first of those rows

    const char* left_out() const { return count ? has_failed.data() : nullptr; }
  };

  // Leaves `failures` as they are if they were found with a stricter limit. The box has been rated.
  [[gnu::noinline]] void find(const Contrast& contrast, const Box& box, int64_t group, float* guard, float limit,
                              Failures& failures) const {
    if (failures.limit <= limit) return;
    failures = {};
    failures.limit = limit;
    if (contrast.passes(box, guard, limit)) return;
    failures.has_failed.resize(box.points() * volume(tile_));
    Constants constants;
    int64_t zeros_row = -1;
    contrast.for_failures(
        box, guard, limit, [&](int64_t index, const Point& tile, const Extent& at, int64_t offset, Failure failure) {
          failures.has_failed[((index * tile_[0] + at[0]) * tile_[1] + at[1]) * tile_[2] + at[2]] = true;
          failures.count++;
          int64_t single_row = -1;
          int64_t& row = failure == Failure::zeros ? zeros_row
                         : failure == Failure::maybe_constant && is_constant(index, tile, at, group, constants)
                             ? constants.row
                             : single_row;
          if (row < 0) {
            row = std::ssize(failures.rows);
            failures.rows.push_back({box_at(tile, tile_, at), {}});
          }
          failures.rows[row].offsets.push_back(offset);
        });
    int64_t results = 0;
    contrast.maps.for_points(box, [&](int64_t, const Point& tile) {
      const Extent room = writer_.place(tile).room;
      results += std::min(room[0], tile_[0]) * std::min(room[1], tile_[1]) * std::min(room[2], tile_[2]);
    });
    failures.is_whole_box = failures.count == results;
  }

  // Writes the failures' results for one panel of the weights.
  [[gnu::noinline]] void compute(Failures& failures, int64_t group, const PackedWeights& weights, int64_t panel,
                                 PanelWriter& output) const {
    if (failures.rows.empty()) return;
    const int64_t lanes = output.channels.count;
    *conv_.repaired += failures.count * lanes;
    const int64_t window_floats = windows_.staged_floats();
    const int64_t batch =
        even_size(failures.rows.size(), std::clamp(cache_floats() / 4 / window_floats, kFewestRows, kMostRows));
    if (!failures.staged.data()) failures.staged = Scratch(batch * (window_floats + kPanel));
    float *const staged = failures.staged.data(), *const results = staged + batch * window_floats;
    const std::vector<int64_t> windows = multiples(batch, window_floats), result_rows = multiples(batch, kPanel);
    std::vector<Segment> taps;
    for (const auto& [tap, offset] : tiling_.staged_taps(conv_.window.kernel, windows_.strides()))
      taps.push_back({offset, tap * weights.tap_floats(inputs_)});
    Lookahead nothing;
    for_blocks({0, std::ssize(failures.rows)}, batch, [&](Range part) {
      const std::span rows(&failures.rows[part.first], part.count);
      for (int64_t i = 0; i < part.count && failures.staged_batch != part.first; i++)
        windows_.stage(input_, rows[i].window, {group * inputs_, inputs_}, staged + windows[i]);
      failures.staged_batch = part.first;
      gemm(ListedGemm{.format = Format::f32,
                      .a = {staged, part.count, windows.data()},
                      .b = {weights.get(panel), lanes, weights.width()},
                      .c = {results, result_rows.data()},
                      .sum = {inputs_, taps},
                      .ahead = &nothing});
      write(rows, results, round_up(lanes, kLanes), output);
    });
  }

  // The time that all repairs take in units of a direct convolution's, judged by a sample of the tiles.
  double sampled_cost(float limit) const {
    const Contrast contrast(tiling_, noise_, writer_, input_.batch, {});
    const Scratch scratch(contrast.layout.floats + tiles_.staged_floats());
    float *const guard = scratch.data(), *const staged = guard + contrast.layout.floats;
    double failed = 0, unshared = 0;
    for (int i = 0; i < (failed > 0 ? kMostSamples : kFirstSamples); i++) {
      const Box tile = tiles_[spread_sample(i, tiles_.count())];
      const int64_t group = i % conv_.groups;
      tiles_.stage(input_, tile, {group * inputs_, inputs_}, staged);
      fill(guard, 0, contrast.layout.sums.floats);
      contrast.measure(staged, tiles_.strides()[2], tile, inputs_, profile_.shares(group), guard);
      contrast.rate(tile, guard);
      Failures failures;
      find(contrast, tile, group, guard, limit, failures);
      failed += failures.count;
      unshared += std::ranges::count_if(failures.rows, [](const Row& row) { return row.offsets.size() == 1; });
    }
    // In vector multiply-adds: listing and writing a result, staging its window, and a direct convolution's work on it.
    constexpr double kListing = 60, kStaging = 300, kSlowdown = 1.2;  // the last is that of a GEMM with few rows
    const double direct = 1.0 * tiling_.taps() * inputs_ * ceil_div(profile_.filters(), kLanes);
    // Packing the weights takes as long as a direct convolution does for this many results.
    constexpr double kPacking = 50;
    const double packing = failed > 0 ? kPacking / (tiles_.count() * volume(tile_)) : 0;
    return packing +
           (failed * kListing + unshared * (kStaging + kSlowdown * direct)) / (direct * kMostSamples * volume(tile_));
  }

 private:
  // Of one GEMM. With fewer it would wait for the weights, and more gain nothing.
  static constexpr int64_t kFewestRows = 24, kMostRows = 96;

  // The constant that was met last, and which pixels of the tile that was staged last hold it.
  struct Constants {
    std::vector<float> value, staged;
    std::vector<char> holds_value;
    bool fills_tile = false;
    int64_t tile = -1, row = -1;
  };

  // The box of one point of a grid that has `scale` points for each tile.
  static Box box_at(const Point& tile, const Extent& scale = {1, 1, 1}, const Extent& at = {}) {
    Box box{{tile.sample, 1}, {}};
    for (int d = 0; d < 3; d++) box.axis[d] = {tile.at[d] * scale[d] + at[d], 1};
    return box;
  }

  // The grid of single results.
  Axes window_axes() const {
    Axes axes = tiling_.input_axes();
    for (int d = 0; d < 3; d++) {
      axes[d].points *= tile_[d];
      axes[d].step = tiling_.axes[d].step;
      axes[d].high = tiling_.axes[d].taps.back().offset;
    }
    return axes;
  }

  ALWAYS_INLINE bool are_equal(const float* a, const float* b) const {
    Bits differs{};
    for_vectors(inputs_, [&](int64_t c, auto lanes)
                             INLINE_LAMBDA { differs |= Bits(load(a + c, lanes) != load(b + c, lanes)); });
    return !any_lane(differs);
  }

  // Whether all pixels in the window of a tile's result are equal. If so, `known` then holds their value.
  bool is_constant(int64_t index, const Point& tile, const Extent& at, int64_t group, Constants& known) const {
    const bool is_new_tile = std::exchange(known.tile, index) != index;
    if (!is_new_tile && known.fills_tile) return true;
    if (is_new_tile) {
      known.staged.resize(tiles_.staged_floats());
      known.holds_value.resize(tile_pixels_);
      tiles_.stage(input_, box_at(tile), {group * inputs_, inputs_}, known.staged.data());
    }
    const int64_t pitch = tiles_.strides()[2];
    const int64_t first = at[0] * window_steps_[0] + at[1] * window_steps_[1] + at[2] * tiling_.axes[2].step;
    const float* const pixel = &known.staged[first * pitch];
    const bool is_new_value = known.value.empty() || !are_equal(known.value.data(), pixel);
    if (is_new_value) {
      known.value.assign(pixel, pixel + inputs_);
      known.row = -1;
    }
    if (is_new_tile || is_new_value) {
      for (int64_t i = 0; i < tile_pixels_; i++) known.holds_value[i] = are_equal(&known.staged[i * pitch], pixel);
      known.fills_tile = std::ranges::count(known.holds_value, 0) == 0;
    }
    char all = true;
    for (const Phase::Tap& tap : tile_taps_) all &= known.holds_value[first + tap.offset];
    return all;
  }

  // The epilogue changes what it takes, so each result gets a copy of its row.
  static void write(std::span<const Row> rows, const float* results, int64_t width, PanelWriter& output) {
    constexpr int64_t kCopies = 32;
    alignas(64) float values[kCopies * kPanel];
    int64_t offsets[kCopies], count = 0;
    for (const Row& row : rows) {
      for (const int64_t offset : row.offsets) {
        convert(results, values + count * kPanel, width);
        offsets[count++] = offset;
        if (count == kCopies) output.take(values, offsets, std::exchange(count, 0));
      }
      results += kPanel;
    }
    if (count) output.take(values, offsets, count);
  }

  const Convolution& conv_;
  const Input& input_ = conv_.input();
  const Tiling& tiling_;
  const TileNoise& noise_;
  const TileWriter& writer_;
  const WeightProfile& profile_;
  const int64_t inputs_ = input_.channels / conv_.groups;
  const Extent tile_ = tiling_.each(&TiledAxis::m);
  const Boxes tiles_{input_.batch, tiling_.input_axes(), {}, compact_pitch(inputs_, kLanes)};
  const Boxes windows_{input_.batch, window_axes(), {}, inputs_};
  const int64_t tile_pixels_ = BoxSize{}.staged_pixels(tiling_.input_axes());
  const Extent pixel_strides_ = Boxes(input_.batch, tiling_.input_axes(), {}, 1).strides();  // of a staged tile
  const std::array<int64_t, 2> window_steps_{tiling_.axes[0].step * pixel_strides_[0],
                                             tiling_.axes[1].step * pixel_strides_[1]};
  const std::vector<Phase::Tap> tile_taps_ = tiling_.staged_taps(conv_.window.kernel, pixel_strides_);
};

}  // namespace mkldnn_ext::kernels::TIER
