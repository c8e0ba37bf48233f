// Computes the results that fail the guard of a forward pass or an input gradient again, as a direct convolution does.
// Their tiles are staged one by one, and the windows of several tiles make up the rows of one GEMM.
#pragma once

#include "kernels/conv/winograd/contrast.h"
#include "kernels/conv/winograd/weight_profile.h"
#include "kernels/gemm/microkernel.h"

namespace mkldnn_ext::kernels::TIER {

// One phase of the results. Its boxes are numbered from `first_box` in the epilogue.
class Repair {
 public:
  Repair(const Input& from, const Tiling& tiling, const Epilogue& epilogue, const TileWriter& writer,
         const WeightProfile& profile, const Convolution& conv, int64_t first_box)
      : from_(from),
        tiling_(tiling),
        epilogue_(epilogue),
        writer_(writer),
        profile_(profile),
        conv_(conv),
        first_box_(first_box) {}

  // Whether a direct convolution would be faster than Winograd and the repairs, judged by a sample of the tiles.
  bool costs_too_much(float limit) const {
    constexpr int kFirstTiles = 4, kMostTiles = 32;  // the first miss one time in 250 that three quarters fail
    const Scratch scratch(tile_floats_ + guard_floats_);
    double tiles = 0, results = 0;
    for (int i = 0; i < (tiles > 0 ? kMostTiles : kFirstTiles); i++) {
      const Box tile = tiles_[spread_sample(i, tiles_.count())];
      tiles_.stage(from_, tile, {i % conv_.groups * reduced_, reduced_}, scratch.data());
      if (is_uniform(scratch.data())) {
        tiles += std::any_of(scratch.data(), scratch.data() + reduced_, [](float value) { return value != 0; });
        continue;
      }
      bool fails = false;
      for_failures(tile, i % conv_.groups, scratch.data(), scratch.data() + tile_floats_, limit,
                   [&](int64_t, int64_t, bool blank) { fails = true, results += !blank; });
      tiles += fails;
    }
    // In units of a direct convolution's time. A repair stages and writes its tile again, and its GEMM has few rows.
    const double repairs = (0.25 * tiles + 1.25 * results / volume(tiling_.each(&TiledAxis::m))) / kMostTiles;
    return repairs > 0.05 && tiling_.cost() + repairs > 1;
  }

  // `contrasts` is [box][group][tile]. Returns whether any was over the limit.
  bool run(int64_t threads, const float* contrasts, float limit) {
    const Boxes& boxes = writer_.boxes;
    std::vector<int64_t> failed;
    for (int64_t i = 0; i < boxes.count() * conv_.groups; i++) {
      Bits over{};
      for_vectors(boxes[i / conv_.groups].points(), [&](int64_t tile, auto lanes) INLINE_LAMBDA {
        over |= ~Bits(load(contrasts + i * boxes.most_points() + tile, lanes) <= limit);
      });
      if (any_lane(over)) failed.push_back(i);
    }
    if (failed.empty()) return false;

    packed_ = Scratch(conv_.groups * panels_ * panel_floats_);
    is_packed_ = std::vector<std::once_flag>(conv_.groups * panels_);
    tiling_.for_taps(conv_.window.kernel, [&](int64_t tap, const Extent& offsets) {
      const int64_t input = std::inner_product(offsets.begin(), offsets.end(), tiles_.strides().begin(), int64_t{0});
      segments_.push_back({input, tap * reduced_ * width_});
    });
    const int64_t blocks = std::min(ceil_div(2 * threads, failed.size()), panels_);
    parallel_tasks(threads, std::ssize(failed) * blocks, slots_ * tile_floats_ + guard_floats_ + panels_ * kPanel,
                   [&](int64_t task, float* scratch) {
                     const int64_t i = failed[task / blocks];
                     run_task({i / conv_.groups, i % conv_.groups, share(panels_, blocks, task % blocks)},
                              contrasts + i * boxes.most_points(), limit, scratch);
                   });
    return true;
  }

 private:
  static constexpr int64_t kBatchRows = 96, kCopiedRows = 16;

  struct Task {
    int64_t box, group;
    Range panels;
  };

  bool has_same_values(const float* a, const float* b) const {
    Bits differs{};
    for_vectors(reduced_, [&](int64_t c, auto lanes)
                              INLINE_LAMBDA { differs |= Bits(load(a + c, lanes) != load(b + c, lanes)); });
    return !any_lane(differs);
  }

  bool is_uniform(const float* staged) const {
    for (int64_t i = tile_pixels_ - 1; i > 0; i--) {
      if (!has_same_values(staged, staged + i * pitch_)) return false;
    }
    return tile_pixels_ > 1;
  }

  static Point point_of(const Box& tile) {
    return {tile.samples.first, {tile.axis[0].first, tile.axis[1].first, tile.axis[2].first}, 0};
  }

  // Calls body(its window's first pixel in the tile, its offset in the image, whether the window is blank) for each
  // result of a staged tile that fails.
  template <class F>
  void for_failures(const Box& tile, int64_t group, const float* staged, float* sums, float limit, F body) const {
    float *const scratch = sums + contrast_.layout.sums_floats(), highest;
    fill(sums, 0, contrast_.layout.sums_floats());
    contrast_.measure(staged, pitch_, tile, reduced_, profile_.shares(group), sums);
    contrast_.rate(tile, sums, scratch, &highest);
    if (highest <= limit) return;
    const float norm = contrast_.tile_norm(sums);
    writer_.for_results(point_of(tile), [&](const Extent& at, int64_t offset) {
      int64_t pixel = 0;
      for (int d = 0; d < 3; d++) pixel += at[d] * tiling_.axes[d].step * contrast_.maps.strides()[d];
      if (!(contrast_.contrast_of(scratch, pixel, norm) <= limit))
        body(pixel, offset, contrast_.is_blank(scratch, pixel));
    });
  }

  void run_task(const Task& task, const float* contrasts, float limit, float* staged) const {
    float *const guard = staged + slots_ * tile_floats_, *const constant_results = guard + guard_floats_;
    std::vector<int64_t> windows, results, copies, blanks;
    std::vector<float> constant;  // the pixel that `constant_results` belong to
    int64_t slot = 0;
    const auto flush = [&] {
      for_panels(task, [&](int64_t p, PanelWriter& output) {
        multiply(task, p, staged, windows, nullptr, results.data(), &output);
      });
      windows.clear(), results.clear(), slot = 0;
    };
    const Box box = writer_.boxes[task.box];
    writer_.boxes.for_points(box, [&](int64_t index, const Point& point) {
      if (contrasts[index] <= limit) return;
      const Box tile{{point.sample, 1}, {{{point.at[0], 1}, {point.at[1], 1}, {point.at[2], 1}}}};
      float* const own = staged + slot * tile_floats_;
      tiles_.stage(from_, tile, {task.group * reduced_, reduced_}, own);
      if (is_uniform(own)) {
        if (constant.empty() || !has_same_values(constant.data(), own)) {
          write_copies(task, constant_results, copies);
          constant.assign(own, own + reduced_);
          const int64_t first = 0;
          for (int64_t p = task.panels.first; p < task.panels.end(); p++)
            multiply(task, p, own, {&first, 1}, constant_results + p * kPanel, &first, nullptr);
        }
        return writer_.for_results(point, [&](const Extent&, int64_t offset) { copies.push_back(offset); });
      }
      const size_t before = windows.size();
      for_failures(tile, task.group, own, guard, limit, [&](int64_t pixel, int64_t offset, bool blank) {
        if (!blank) windows.push_back(slot * tile_floats_ + pixel * pitch_);
        (blank ? blanks : results).push_back(offset);
      });
      slot += windows.size() > before;
      if (slot == slots_ || std::ssize(windows) >= kBatchRows) flush();
    });
    if (!windows.empty()) flush();
    write_copies(task, constant_results, copies);
    fill(constant_results, 0, panels_ * kPanel);
    write_copies(task, constant_results, blanks);
    if (!epilogue_.has_sums()) return;

    // The sums that the box's first results went into may be NaN, or a rounding error off where they should be exact.
    writer_.boxes.for_points(box, [&](int64_t, const Point& point) {
      writer_.for_results(point, [&](const Extent&, int64_t offset) { results.push_back(offset); });
    });
    for_panels(task, [&](int64_t, PanelWriter& output) {
      output.recount(results);
      output.finish();
    });
  }

  template <class F>
  void for_panels(const Task& task, F body) const {
    const int64_t sample = writer_.boxes.origin(writer_.boxes[task.box].samples.first).first;
    for (int64_t p = task.panels.first; p < task.panels.end(); p++) {
      const Range k = piece(results_, kPanel, p);
      PanelWriter output(epilogue_, first_box_ + task.box, sample, {task.group * results_ + k.first, k.count});
      body(p, output);
    }
  }

  void multiply(const Task& task, int64_t p, const float* staged, std::span<const int64_t> windows, float* results,
                const int64_t* rows, PanelWriter* output) const {
    // A panel is packed when it is first needed, since blank windows need none.
    float* const panel = packed_.data() + (task.group * panels_ + p) * panel_floats_;
    const Range k = piece(results_, kPanel, p);
    std::call_once(is_packed_[task.group * panels_ + p], [&] {
      const auto [weights, first] = profile_.weights_of(task.group);
      pack_panel(weights, volume(conv_.window.kernel), {first + k.first, k.count}, {0, reduced_}, panel, width_);
    });
    Lookahead nothing;
    gemm({.a = staged,
          .a_rows = windows.data(),
          .a_step = 1,
          .b = panel,
          .b_step = width_,
          .c = results,
          .c_rows = rows,
          .rows = std::ssize(windows),
          .lanes = k.count,
          .segments = segments_.data(),
          .segment_count = std::ssize(segments_),
          .length = reduced_,
          .ahead = &nothing,
          .consumer = output});
  }

  // Gives one set of results to all the rows, and empties their list.
  void write_copies(const Task& task, const float* results, std::vector<int64_t>& rows) const {
    if (rows.empty()) return;
    for_panels(task, [&](int64_t p, PanelWriter& output) {
      alignas(64) float values[kCopiedRows * kPanel];
      const int64_t width = round_up(piece(results_, kPanel, p).count, kLanes);
      for_blocks({0, std::ssize(rows)}, kCopiedRows, [&](Range own) {
        for (int64_t i = 0; i < own.count; i++) convert(results + p * kPanel, values + i * kPanel, width);
        output.take(values, &rows[own.first], own.count);
      });
    });
    rows.clear();
  }

  const Input& from_;
  const Tiling& tiling_;
  const Epilogue& epilogue_;
  const TileWriter& writer_;
  const WeightProfile& profile_;
  const Convolution& conv_;
  const int64_t first_box_;
  const int64_t reduced_ = from_.channels / conv_.groups, results_ = epilogue_.to.channels / conv_.groups;
  const int64_t panels_ = ceil_div(results_, kPanel), width_ = round_up(std::min<int64_t>(results_, kPanel), kLanes);
  const int64_t panel_floats_ = volume(conv_.window.kernel) * reduced_ * width_,
                pitch_ = compact_pitch(reduced_, kLanes);
  const Boxes tiles_{from_.batch, tiling_.input_axes(), {}, pitch_};
  const Contrast contrast_{tiling_, writer_, from_.batch, {}};
  const int64_t tile_pixels_ = BoxSize{}.staged_pixels(tiling_.input_axes()), tile_floats_ = tiles_.staged_floats();
  const int64_t guard_floats_ = contrast_.layout.sums_floats() + contrast_.layout.scratch_floats();
  const int64_t slots_ = std::clamp<int64_t>(cache_floats() / 5 / tile_floats_, 1, 32);
  Scratch packed_;
  mutable std::vector<std::once_flag> is_packed_;
  std::vector<Segment> segments_;
};

}  // namespace mkldnn_ext::kernels::TIER
