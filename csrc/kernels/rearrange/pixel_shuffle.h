// Pixel shuffle and its inverse, between the channels of a coarse image and the pixels of a fine one. Both are
// channels-last. With a factor r, one row of the coarse image holds the same values as r rows of the fine image:
//
//   coarse row  [column][channel][i][j]
//   fine rows   [i][column][j][channel]
//
//   in parallel: runs of coarse rows, or of the columns of one long row
//     load the run, evaluating it if it is an expression
//     reorder it in scratch, by permutes if a coarse pixel is a few vectors, and otherwise by a transpose
//     store it
#pragma once

#include "kernels/io/pixels.h"
#include "kernels/io/transpose.h"

namespace mkldnn_ext::kernels::TIER {

// Reorders coarse pixels that are at most kMostVectors vectors on either side. Each vector of the result is a blend of
// permutes of all vectors of the source.
class PixelPermutation {
 public:
  static constexpr int kMostVectors = 4;  // beyond this, a transpose needs fewer shuffles

  // Vectors of four lanes are filled by few channels too, and the portable tier has no instruction for a permute.
  static bool suits(int64_t factor, int64_t fine_channels) {
    return kLanes > 4 && factor * ceil_div(factor * fine_channels, kLanes) <= kMostVectors;
  }

  // In scratch, the fine rows lie `fine_row_pitch` apart.
  PixelPermutation(int64_t factor, int64_t fine_channels, int64_t fine_row_pitch, bool to_fine) {
    const int64_t fine_floats = factor * fine_channels;  // that a coarse pixel has in one fine row
    const int64_t vectors_in_fine_row = ceil_div(fine_floats, kLanes);
    Side coarse{.pixel_pitch = factor * fine_floats}, fine{.pixel_pitch = fine_floats};
    for (int64_t first = 0; first < coarse.pixel_pitch; first += kLanes) coarse.add_vector(first);
    for (int64_t i = 0; i < factor; i++) {
      for (int64_t first = 0; first < fine_floats; first += kLanes) fine.add_vector(i * fine_row_pitch + first);
    }
    from_ = to_fine ? coarse : fine;
    to_ = to_fine ? fine : coarse;
    for (int64_t coarse_lane = 0; coarse_lane < coarse.pixel_pitch; coarse_lane++) {
      const int64_t channel = coarse_lane / (factor * factor);
      const int64_t i = coarse_lane / factor % factor, j = coarse_lane % factor;
      const int64_t fine_lane = i * vectors_in_fine_row * kLanes + j * fine_channels + channel;
      source_lanes_[to_fine ? fine_lane : coarse_lane] = to_fine ? coarse_lane : fine_lane;
    }
  }

  // Both sides need room for a vector past their last pixel. A pixel's last vector spills into the next pixels, so the
  // vectors are written from the last to the first.
  [[gnu::noinline]] void apply(const float* from, float* to, int64_t pixels) const {
    const Side source = from_, target = to_;  // local copies, which the stores below cannot alias
    with_constant<kMostVectors>(source.vectors, [&](auto source_vectors) INLINE_LAMBDA {
      for (int vector = target.vectors - 1; vector >= 0; vector--) {
        Bits lanes;
        std::memcpy(&lanes, source_lanes_ + vector * kLanes, sizeof lanes);
        float* const first = to + target.offsets[vector];
        for (int64_t pixel = 0; pixel < pixels; pixel++) {
          Vec result{};
          UNROLL for (int k = 0; k < source_vectors.value; k++) {
            const Vec values = permute(load(from + pixel * source.pixel_pitch + source.offsets[k]), lanes % kLanes);
            result = k == 0 ? values : lanes / kLanes == k ? values : result;
          }
          store(first + pixel * target.pixel_pitch, result);
        }
      }
    });
  }

 private:
  // Where the vectors of one coarse pixel lie.
  struct Side {
    int64_t pixel_pitch = 0;
    int vectors = 0;
    int64_t offsets[kMostVectors] = {};

    void add_vector(int64_t offset) {
      offsets[vectors] = offset;
      vectors++;
    }
  };

  Side from_, to_;
  std::uint32_t source_lanes_[kMostVectors * kLanes] = {};  // for each lane of the result, counted over all vectors
};

// It is a shuffle if y is the fine image, and otherwise the inverse.
class PixelShuffle {
 public:
  PixelShuffle(const Input& x, const Image& y) : x_(x), y_(y) {
    if (PixelPermutation::suits(factor_, fine_.channels))
      permutation_.emplace(factor_, fine_.channels, fine_row_pitch_, to_fine_);
  }

  void run() const {
    const int64_t height = coarse_.size[1];
    const int64_t runs_in_row = ceil_div(width_, run_columns_);
    const int64_t task_rows = even_size(height, kRunFloats / (run_columns_ * coarse_.channels));
    const int64_t bands = ceil_div(height, task_rows);
    const int64_t side_floats = factor_ * fine_row_pitch_;
    const int64_t threads = threads_for(0.5 * x_.pixels() * x_.channels);
    parallel_tasks(threads, coarse_.batch * bands * runs_in_row, 2 * side_floats, [&](int64_t task, float* scratch) {
      const int64_t sample = task / runs_in_row / bands;
      const Range rows = piece(height, task_rows, task / runs_in_row % bands);
      const Range columns = piece(width_, run_columns_, task % runs_in_row);
      for (int64_t row = rows.first; row < rows.end(); row++) {
        const Run coarse_run{sample, row * width_ + columns.first, columns.count};
        const int64_t first_fine_pixel = pixel_at(fine_, {0, row * factor_, columns.first * factor_});
        if (permutation_) {
          move_by_permutes(coarse_run, first_fine_pixel, scratch, scratch + side_floats);
        } else {
          move_by_transpose(coarse_run, first_fine_pixel, scratch, scratch + side_floats);
        }
      }
    });
  }

 private:
  static constexpr int64_t kRunFloats = 4096;  // 16 KB, so that both orders of a run stay in the L1 cache

  void move_by_permutes(Run coarse_run, int64_t first_fine_pixel, float* coarse, float* fine) const {
    const auto fine_run = [&](int64_t i) {
      return Run{coarse_run.sample, first_fine_pixel + i * fine_.size[2], coarse_run.count * factor_};
    };
    if (to_fine_) {
      load_run(coarse_run, coarse);
      permutation_->apply(coarse, fine, coarse_run.count);
      for (int64_t i = 0; i < factor_; i++) store_run(fine + i * fine_row_pitch_, fine_run(i));
    } else {
      for (int64_t i = 0; i < factor_; i++) load_run(fine_run(i), fine + i * fine_row_pitch_);
      permutation_->apply(fine, coarse, coarse_run.count);
      store_run(coarse, coarse_run);
    }
  }

  // A coarse run is a matrix with a column for each subpixel (i, j). Each row of its transpose is a run of fine pixels
  // that lie r apart.
  void move_by_transpose(Run coarse_run, int64_t first_fine_pixel, float* coarse, float* fine) const {
    const auto fine_run = [&](int64_t subpixel) {
      const int64_t first = first_fine_pixel + subpixel / factor_ * fine_.size[2] + subpixel % factor_;
      return Run{coarse_run.sample, first, coarse_run.count, factor_};
    };
    const int64_t subpixels = factor_ * factor_;
    const int64_t run_floats = coarse_run.count * fine_.channels;
    if (to_fine_) {
      load_run(coarse_run, coarse);
      transpose_matrix(run_floats, subpixels, coarse, subpixels, fine, run_floats);
      for (int64_t k = 0; k < subpixels; k++) store_run(fine + k * run_floats, fine_run(k));
    } else {
      for (int64_t k = 0; k < subpixels; k++) load_run(fine_run(k), fine + k * run_floats);
      transpose_matrix(subpixels, run_floats, fine, run_floats, coarse, subpixels);
      store_run(coarse, coarse_run);
    }
  }

  void load_run(Run run, float* to) const { load_pixels(x_, run, {0, x_.channels}, to, x_.channels); }
  void store_run(const float* from, Run run) const {
    store_pixels(from, y_.channels, y_, run, {0, y_.channels}, streamed_);
  }

  const Input& x_;
  const Image& y_;
  const bool to_fine_ = y_.channels < x_.channels;
  const Image& coarse_ = to_fine_ ? x_ : y_;
  const Image& fine_ = to_fine_ ? y_ : x_;
  const int64_t width_ = coarse_.size[2];
  const int64_t factor_ = fine_.size[2] / width_;
  const int64_t run_columns_ = even_size(width_, kRunFloats / coarse_.channels);
  const int64_t fine_row_pitch_ = round_up(run_columns_ * factor_ * fine_.channels, kLanes) + kLanes;
  const bool streamed_ = streams(y_);
  std::optional<PixelPermutation> permutation_;
};

inline void pixel_shuffle(const Input& x, const Image& y) { PixelShuffle(x, y).run(); }

}  // namespace mkldnn_ext::kernels::TIER
