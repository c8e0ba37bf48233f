// How the passes that treat each pixel alike walk an image: as sets of rows, where a set is a sample or the whole
// batch.
#pragma once

#include "kernels/io/pixels.h"

namespace mkldnn_ext::kernels::TIER {

// Cuts each sample of an image into parts for the threads and, if it has few rows, its channels into slices.
class Rows {
 public:
  struct Task {
    int64_t index, set;
    Range rows, channels;
  };

  explicit Rows(const Image& x, bool sliced = true)
      : sets_(x.batch), rows_(x.size[2]), channels_(x.channels), threads_(threads_for(0.25 * x.pixels() * x.channels)) {
    const int64_t wanted = threads_ == 1 ? 1 : ceil_div(4 * threads_, sets_);
    width =
        sliced ? even_size(channels_, std::max<int64_t>(channels_ * ceil_div(rows_, 128) / wanted, 64), 64) : channels_;
    slices_ = ceil_div(channels_, width);
    parts_ = std::min(ceil_div(wanted, slices_), ceil_div(rows_, 16));
  }

  int64_t tasks() const { return sets_ * parts_ * slices_; }

  template <class F>
  void run(int64_t scratch_floats, F body) const {
    parallel_tasks(threads_, tasks(), scratch_floats, [&](int64_t task, float* scratch) {
      body(Task{task, task / slices_ / parts_, share(rows_, parts_, task / slices_ % parts_),
                piece(channels_, width, task % slices_)},
           scratch);
    });
  }

  // Calls body(set, channels, holders) on pieces of the channels, where a row holds `fold` pixels. Each holder is a
  // task that has them, and where they start among its own.
  template <class F>
  void merge(int64_t fold, F body) const {
    const int64_t channels = channels_ / fold, size = fold > 1 && slices_ > 1 ? 1 : 32,
                  pieces = ceil_div(channels, size);
    parallel_tasks(threads_for(3.0 * tasks() * width), sets_ * pieces, 0, [&](int64_t task, float*) {
      const int64_t set = task / pieces;
      const Range slice = piece(channels, size, task % pieces);
      thread_local std::vector<std::pair<int64_t, int64_t>> holders;
      holders.clear();
      for (int64_t part = set * parts_; part < (set + 1) * parts_; part++) {
        for (int64_t first = slice.first; first < channels_; first += channels)
          holders.emplace_back(part * slices_ + first / width, first % width);
      }
      body(set, slice, holders);
    });
  }

  int64_t width;  // of a slice

 private:
  const int64_t sets_, rows_, channels_, threads_;
  int64_t slices_, parts_;
};

// Per-channel sums of several kinds, which each task keeps in double precision.
class TaskSums {
 public:
  TaskSums(const Rows& rows, int64_t kinds)
      : rows_(rows), kinds_(kinds), memory_(2 * rows.tasks() * kinds * rows.width) {}

  // Adds f32 sums that are laid out [kind][pitch].
  void add(const Rows::Task& task, bool is_first, const float* sums, int64_t pitch) const {
    double* to = of(task.index);
    for (int64_t i = 0; i < kinds_; i++, to += rows_.width, sums += pitch) {
      if (is_first) std::fill_n(to, task.channels.count, 0.0);
      for (int64_t c = 0; c < task.channels.count; c++) to[c] += sums[c];
    }
  }

  // Adds the totals to [set][kind][channel].
  void write(int64_t fold, int64_t channels, double* result) const {
    rows_.merge(fold, [&](int64_t set, Range slice, const auto& holders) {
      for (int64_t i = 0; i < kinds_; i++) {
        double* const to = result + (set * kinds_ + i) * channels + slice.first;
        for (const auto& [task, first] : holders) {
          for (int64_t c = 0; c < slice.count; c++) to[c] += of(task)[i * rows_.width + first + c];
        }
      }
    });
  }

  // A task's own, laid out [kind][Rows::width].
  double* of(int64_t task) const { return reinterpret_cast<double*>(memory_.data()) + task * kinds_ * rows_.width; }

 private:
  const Rows& rows_;
  const int64_t kinds_;
  const Scratch memory_;
};

}  // namespace mkldnn_ext::kernels::TIER
