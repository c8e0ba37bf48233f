// How the passes that treat each pixel alike walk an image: as sets of rows, where a set is a sample or the whole
// batch.
#pragma once

#include "kernels/io/pixels.h"

namespace mkldnn_ext::kernels::TIER {

// Where the channels leave a vector partly empty, several pixels make one row, and per-channel values are repeated.
class Fold {
 public:
  Fold(std::initializer_list<const Source*> images, bool per_sample)
      : sets_(per_sample ? (*images.begin())->batch : 1), channels_((*images.begin())->channels) {
    const int64_t pixels = (*images.begin())->pixels() / sets_;
    const auto has_gaps = [&](const Source* x) {
      return x->data && (x->pitch != channels_ || (x->addend && x->addend_pitch != channels_));
    };
    if (channels_ % kLanes == 0 || pixels < 256 || std::ranges::any_of(images, has_gaps)) return;
    const auto filled = [&](int64_t count) {
      return 1.0 * count * channels_ / (round_up(count * channels_, kLanes) + 1);
    };
    for (int64_t count = 2; count * channels_ <= 6 * kLanes; count++) {
      if (pixels % count == 0 && filled(count) > filled(factor)) factor = count;
    }
  }

  Activation operator()(Activation act) {
    act.slope = repeated(act.slope, 0);
    return act;
  }

  Source operator()(Source x) {
    if (!x.data) return x;
    x.size = {1, 1, x.pixels() / sets_ / factor}, x.batch = sets_;
    x.channels *= factor, x.pitch *= factor, x.addend_pitch *= factor;
    for (const float** values : {&x.mean, &x.scale, &x.shift, &x.addend_scale})
      *values = repeated(*values, x.sample_stride);
    x.sample_stride *= factor;
    x.act = (*this)(x.act);
    return x;
  }

  int64_t factor = 1;

 private:
  const float* repeated(const float* values, int64_t sample_stride) {
    if (!values || factor == 1) return values;
    std::vector<float>& copy = copies_.emplace_back();
    for (int64_t i = 0; i < (sample_stride ? sets_ : 1) * factor; i++) {
      const float* const own = values + i / factor * sample_stride;
      copy.insert(copy.end(), own, own + channels_);
    }
    copy.resize(copy.size() + kChannelSlack);
    return copy.data();
  }

  const int64_t sets_, channels_;
  std::vector<std::vector<float>> copies_;
};

// Cuts each sample of a folded image into parts for the threads and, if it has few rows, its channels into slices.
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

  // Calls body(set, channels, holders) on pieces of the channels before folding. Each holder is a task that has them,
  // and where they start among its own.
  template <class F>
  void merge(int64_t fold, F body) const {
    const int64_t channels = channels_ / fold, size = fold > 1 && slices_ > 1 ? 1 : 32,
                  pieces = ceil_div(channels, size);
    parallel_tasks(threads_for(3.0 * tasks() * width), sets_ * pieces, 0, [&](int64_t task, float*) {
      const int64_t set = task / pieces;
      const Range own = piece(channels, size, task % pieces);
      thread_local std::vector<std::pair<int64_t, int64_t>> holders;
      holders.clear();
      for (int64_t part = set * parts_; part < (set + 1) * parts_; part++) {
        for (int64_t first = own.first; first < channels_; first += channels)
          holders.emplace_back(part * slices_ + first / width, first % width);
      }
      body(set, own, holders);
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
    rows_.merge(fold, [&](int64_t set, Range own, const auto& holders) {
      for (int64_t i = 0; i < kinds_; i++) {
        double* const to = result + (set * kinds_ + i) * channels + own.first;
        for (const auto& [task, first] : holders) {
          for (int64_t c = 0; c < own.count; c++) to[c] += of(task)[i * rows_.width + first + c];
        }
      }
    });
  }

 private:
  double* of(int64_t task) const { return reinterpret_cast<double*>(memory_.data()) + task * kinds_ * rows_.width; }

  const Rows& rows_;
  const int64_t kinds_;
  const Scratch memory_;
};

}  // namespace mkldnn_ext::kernels::TIER
