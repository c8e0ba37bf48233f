// A pass of its own over an expression, which writes or sums any of its values.
#pragma once

#include "kernels/io/rows.h"
#include "kernels/io/transpose.h"

namespace mkldnn_ext::kernels::TIER {

class EvaluationPass {
 public:
  explicit EvaluationPass(const Evaluation& given) : e_(given) {}

  void run() const {
    rows_.run(0, [&](const Rows::Task& task, float*) {
      for (int64_t i = 0; i < kinds_; i++)
        std::fill_n(totals_.of(task.index) + i * rows_.width, task.channels.count, 0);
      Lookahead ahead;
      for_blocks(task.rows, std::max<int64_t>(kChunkFloats / task.channels.count, 64), [&](Range pixels) {
        for_programs(e_.programs, task.channels, [&](const Program& program, Range its_channels, int64_t) {
          for_blocks(its_channels, even_size(its_channels.count, kBlockFloats, 32), [&](Range channels) {
            // The fast case has a vector for each pixel, and the evaluator leaves no lane empty.
            const bool is_narrow = 2 * channels.count <= kLanes && program.fast && program.fast->dtype == Dtype::f32 &&
                                   !program.steps.empty();
            program.fast && !is_narrow ? write_fast(task.set, program, pixels, channels)
                                       : run_chunk(task, program, pixels, channels, ahead);
          });
        });
      });
    });
    if (e_.channel_sums) totals_.write(1, e_.channels, e_.channel_sums);
  }

 private:
  // A chunk stays in the L2 cache while several programs visit its pixels, and its f32 sums have few terms.
  static constexpr int64_t kChunkFloats = 32768;
  static constexpr int kMostSums = 2;

  [[gnu::noinline]] void write_fast(int64_t sample, const Program& program, Range pixels, Range channels) const {
    const Evaluation::Target& to = e_.images[0];
    const Range placed{program.channels.first + channels.first, channels.count};
    if (to.image.dtype == Dtype::f32 && channels.count % kLanes == 0 && (to.is_read || !streams(to.image))) {
      return load_fast(*program.fast, {sample, pixels.first, pixels.count}, channels,
                       address<float>(to.image, sample, pixels.first) + placed.first, to.image.pitch, true);
    }
    alignas(64) float values[4 * kBlockFloats];
    for_blocks(pixels, std::max<int64_t>(2 * kBlockFloats / channels.count & -4, 4), [&](Range block) {
      const Run run{sample, block.first, block.count};
      load_fast(*program.fast, run, channels, values, channels.count, false);
      write(values, to, run, placed);
    });
  }

  [[gnu::noinline]] void run_chunk(const Rows::Task& task, const Program& program, Range pixels, Range channels,
                                   Lookahead& ahead) const {
    Evaluator evaluator(program, task.set, 1, pixels.count, channels);
    const Range placed{program.channels.first + channels.first, channels.count};
    alignas(64) float sums[kMostSums][kBlockFloats + kLanes];
    // A block's rows are added up in registers, down to the fewest that are whole vectors.
    const int64_t sum_rows = std::min(evaluator.rows, std::lcm<int64_t>(channels.count, kLanes) / channels.count);
    for (int64_t i = 0; i < kinds_; i++) fill(sums[i], 0, round_up(sum_rows * channels.count, kLanes));

    for_blocks(pixels, evaluator.rows, [&](Range block) {
      const Range next = overlap(task.rows, {block.end() + evaluator.rows, evaluator.rows});
      evaluator.run(block.first, block.count, &ahead, look_ahead(program, task.set, next, channels, ahead));
      for (size_t i = 0; i < e_.images.size(); i++)
        write(evaluator[program.stored[i]], e_.images[i], {task.set, block.first, block.count}, placed);
      for (int64_t i = 0; i < kinds_; i++)
        add_pieces(evaluator[program.summed[i]], block.count * channels.count, sum_rows * channels.count, sums[i]);
      if (e_.pixel_sums) {
        add_rows(evaluator[program.summed[0]], block.count, channels.count,
                 e_.pixel_sums + task.set * e_.pixels + block.first);
      }
    });

    for (int64_t i = 0; i < kinds_; i++) {
      double* const to = totals_.of(task.index) + i * rows_.width + placed.first - task.channels.first;
      for (int64_t row = 0; row < sum_rows; row++) {
        for (int64_t c = 0; c < channels.count; c++) to[c] += sums[i][row * channels.count + c];
      }
    }
  }

  // Lists what a block will touch, and returns the number of lines.
  int64_t look_ahead(const Program& program, int64_t sample, Range pixels, Range channels, Lookahead& ahead) const {
    ahead.clear();
    if (pixels.count == 0 || !is_far_) return 0;
    look_ahead_of(program, {sample, pixels.first, pixels.count}, channels, ahead);
    for (const auto& [image, is_read] : e_.images) {
      if (is_read || streams(image)) continue;
      const int64_t bytes = bytes_of(image.dtype), first = (sample * e_.pixels + pixels.first) * image.pitch;
      ahead.add(static_cast<const char*>(image.data) + (first + program.channels.first + channels.first) * bytes,
                channels.count * bytes, pixels.count, image.pitch * bytes);
    }
    return ahead.lines();
  }

  static void write(const float* values, const Evaluation::Target& to, Run run, Range channels) {
    if (to.image.dtype != Dtype::boolean) {
      const bool whole_lines = (channels.first | channels.count) * bytes_of(to.image.dtype) % 64 == 0;
      return store_pixels(values, channels.count, to.image, run, channels,
                          whole_lines && !to.is_read && streams(to.image));
    }
    for (int64_t row = 0; row < run.count; row++) {
      auto* const first = address<std::uint8_t>(to.image, run.sample, run.pixel + row) + channels.first;
      convert(values + row * channels.count, first, channels.count);
    }
  }

  // Cuts `count` values into pieces of that length, and adds each piece to `sums`.
  static void add_pieces(const float* values, int64_t count, int64_t length, float* sums) {
    for (int64_t lane = 0; lane < std::min(length, count); lane += kLanes) {
      Vec even{}, odd{};
      int64_t at = lane;
      for (; at + length + kLanes <= count; at += 2 * length) {
        even += load(values + at);
        odd += load(values + at + length);
      }
      for (; at < count; at += length)
        even += load(values + at, static_cast<int>(std::min<int64_t>(count - at, kLanes)));
      add_to(sums + lane, even + odd);
    }
  }

  static void add_rows(const float* values, int64_t rows, int64_t channels, float* sums) {
    for_vectors(rows, [&](int64_t first, auto count) INLINE_LAMBDA {
      Vec partial[kLanes] = {};
      for_vectors(channels, [&](int64_t c, auto lanes) INLINE_LAMBDA {
        UNROLL for (int i = 0; i < kLanes; i++) {
          if (i < count) partial[i] += load(values + (first + i) * channels + c, lanes);
        }
      });
      store(sums + first, load(sums + first, count) + totals(partial), count);
    });
  }

  const Evaluation& e_;
  const Image grid_{nullptr, Dtype::f32, e_.samples, {1, 1, e_.pixels}, e_.channels};
  const bool is_far_ = is_far(grid_);
  const Rows rows_{grid_, /*sliced=*/!e_.pixel_sums};
  const int64_t kinds_ = e_.channel_sums ? e_.programs[0].summed.size() : 0;
  const TaskSums totals_{rows_, kinds_};
};

inline void evaluate(const Evaluation& evaluation) { EvaluationPass(evaluation).run(); }

}  // namespace mkldnn_ext::kernels::TIER
