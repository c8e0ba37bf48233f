// Every windowed kernel cuts its grid of results into boxes, and copies the input that one box needs into a thread's
// scratch ("staging"). The staged copy is padded, evaluated and in cache, so inner loops have no edge cases.
#pragma once

#include "kernels/io/pixels.h"
#include "kernels/simd/lookahead.h"

namespace mkldnn_ext::kernels::TIER {

struct Box {
  Range samples;
  std::array<Range, 3> axis;

  int64_t points() const { return samples.count * axis[0].count * axis[1].count * axis[2].count; }

  bool has_size_of(const Box& other) const {
    return samples.count == other.samples.count &&
           std::ranges::equal(axis, other.axis, {}, &Range::count, &Range::count);
  }
};

// A grid point: its sample and position, and its offset in the staged copy.
struct Point {
  int64_t sample;
  Extent at;
  int64_t staged;
};

// The staged copy is measured in floats, each of which may hold two bf16 values.
class Boxes {
 public:
  Boxes(int64_t batch, const Axes& axes, BoxSize size, int64_t pitch)
      : samples_(batch * residues_of(axes)), axes_(axes), size_(size) {
    for (int d = 0; d < 3; d++) cuts_[d] = ceil_div(axes[d].points, size.size[d]);
    strides_[2] = pitch;
    strides_[1] = strides_[2] * axes[2].staged(size.size[2]);
    strides_[0] = strides_[1] * axes[1].staged(size.size[1]);
    sample_stride_ = strides_[0] * axes[0].staged(size.size[0]);
  }

  // The same boxes for a staged copy with bf16 in place of each float. Its offsets count halves.
  Boxes in_halves() const {
    Boxes result = *this;
    result.counts_halves_ = true;
    return result;
  }

  int64_t count() const { return ceil_div(samples_, size_.samples) * volume(cuts_); }
  int64_t most_points() const { return size_.points(); }
  int64_t staged_floats() const { return kernels::staged_floats(size_.samples, sample_stride_); }
  int64_t staged_pixels() const { return size_.staged_pixels(axes_); }
  int64_t sample_stride() const { return sample_stride_; }
  const Extent& strides() const { return strides_; }
  int64_t point_stride(int d) const { return axes_[d].staged_step() * strides_[d]; }

  // A grid point finds the input at offsets o at Point::staged + o * strides() - low_offset().
  int64_t low_offset() const {
    return axes_[0].low * strides_[0] + axes_[1].low * strides_[1] + axes_[2].low * strides_[2];
  }

  // Where it finds tap number `tap` of the window that the axes were made from, relative to Point::staged.
  int64_t tap_offset(const Window& w, int64_t tap) const {
    return dot(w.reach(tap), strides_) + dot(w.padding, strides_);
  }

  Box operator[](int64_t index) const {
    Box box;
    for (int d = 2; d >= 0; d--) {
      box.axis[d] = piece(axes_[d].points, size_.size[d], index % cuts_[d]);
      index /= cuts_[d];
    }
    box.samples = piece(samples_, size_.samples, index);
    return box;
  }

  // The position along each axis of a box's first staged pixel.
  Extent first_position(const Box& box) const {
    Extent at;
    for (int d = 0; d < 3; d++) at[d] = box.axis[d].first * axes_[d].step + axes_[d].low;
    return at;
  }

  // The number of the box that has a grid point, or of the nearest.
  int64_t index_of(int64_t sample, const Extent& at) const {
    int64_t index = std::min(sample, samples_ - 1) / size_.samples;
    for (int d = 0; d < 3; d++) index = index * cuts_[d] + std::min(at[d] / size_.size[d], cuts_[d] - 1);
    return index;
  }

  // For one of the grid's samples: the image's sample, and where position 0 of each axis lies in it.
  std::pair<int64_t, Extent> origin(int64_t sample) const {
    Extent at;
    for (int d = 2; d >= 0; d--) {
      at[d] = axes_[d].offset;
      if (axes_[d].residues == 1) continue;
      at[d] += sample % axes_[d].residues;
      sample /= axes_[d].residues;
    }
    return {sample, at};
  }

  // Calls body with the first point of each row of the box.
  template <class F>
  ALWAYS_INLINE void for_rows(const Box& box, F body) const {
    const int64_t plane = point_stride(0), row = point_stride(1);
    for (int64_t n = 0; n < box.samples.count; n++) {
      for (int64_t d = 0; d < box.axis[0].count; d++) {
        for (int64_t h = 0; h < box.axis[1].count; h++) {
          body(Point{box.samples.first + n,
                     {box.axis[0].first + d, box.axis[1].first + h, box.axis[2].first},
                     n * sample_stride_ + d * plane + h * row});
        }
      }
    }
  }

  // Calls body(index, point) for each point of the box.
  template <class F>
  ALWAYS_INLINE void for_points(const Box& box, F body) const {
    const int64_t step = point_stride(2);
    int64_t index = 0;
    for_rows(box, [&](Point point) INLINE_LAMBDA {
      for (; point.at[2] < box.axis[2].end(); point.at[2]++, point.staged += step) body(index++, point);
    });
  }

  // Where the staged copy of a box ends. One that is cut short by the grid's edge leaves gaps before that.
  int64_t staged_end(const Box& box) const {
    int64_t end = (box.samples.count - 1) * sample_stride_ + strides_[2];
    for (int d = 0; d < 3; d++) end += (axes_[d].staged(box.axis[d].count) - 1) * strides_[d];
    return end;
  }

  // Calls body(pixels) for each run of staged pixels between those gaps.
  template <class F>
  ALWAYS_INLINE void for_staged_runs(const Box& box, F body) const {
    Extent count, step;
    for (int d = 0; d < 3; d++) count[d] = axes_[d].staged(box.axis[d].count);
    for (int d = 0; d < 3; d++) step[d] = strides_[d] / strides_[2];
    const int64_t sample = sample_stride_ / strides_[2];
    Range run{0, 0};
    for (int64_t n = 0; n < box.samples.count; n++) {
      for (int64_t d = 0; d < count[0]; d++) {
        for (int64_t h = 0; h < count[1]; h++) {
          const int64_t first = n * sample + d * step[0] + h * step[1];
          if (first != run.end()) body(std::exchange(run, {first, 0}));
          run.count += count[2];
        }
      }
    }
    body(run);
  }

  // With T = Bf16, an odd channel's partner is zero only if the pitch holds whole vectors. `ahead` is fetched on the
  // way, and a vector counts as one unit of its work.
  template <class T = float>
  [[gnu::noinline]] void stage(const Input& x, const Box& box, Range channels, float* to, float padding = 0,
                               Lookahead* ahead = nullptr) const {
    const int64_t unit = counts_halves_ ? 1 : sizeof(float) / sizeof(T);
    const int64_t pitch = strides_[2] * unit;
    for_input_rows(x, box, [&](int64_t offset, int64_t left, const Run& run, int64_t right) INLINE_LAMBDA {
      T* const row = reinterpret_cast<T*>(to) + offset * unit;
      fill(row, padding, left * pitch);
      for_blocks({0, run.count}, ahead ? round_up(ceil_div(kVectorsPerFetch * kLanes, channels.count), 4) : run.count,
                 [&](Range part) INLINE_LAMBDA {
                   if (ahead) ahead->fetch(ahead->lines_during(part.count * ceil_div(channels.count, kLanes)));
                   load_pixels(x, {run.sample, run.pixel + part.first * run.step, part.count, run.step}, channels,
                               row + (left + part.first) * pitch, pitch);
                 });
      fill(row + (left + run.count) * pitch, padding, right * pitch);
    });
  }

  // Lists what staging box number `index` will read, if there is such a box.
  void look_ahead(const Input& x, int64_t index, Range channels, Lookahead& ahead) const {
    if (index < count() && is_far(x)) look_ahead(x, (*this)[index], channels, ahead);
  }

  [[gnu::noinline]] void look_ahead(const Input& x, const Box& box, Range channels, Lookahead& ahead) const {
    if (!is_far(x)) return;
    const int64_t element = bytes_of(x.dtype);
    for_input_rows(x, box, [&](int64_t, int64_t, const Run& run, int64_t) INLINE_LAMBDA {
      if (!run.count) return;
      if (!x.is_plain()) {
        return for_programs(x.programs, channels, [&](const Program& program, Range part, int64_t) INLINE_LAMBDA {
          look_ahead_of(program, run, part, ahead);
        });
      }
      const int64_t first = (run.sample * volume(x.size) + run.pixel) * x.pitch + channels.first;
      ahead.add(static_cast<const char*>(x.data) + first * element, channels.count * element, run.count,
                run.step * x.pitch * element);
    });
  }

 private:
  static constexpr int64_t kVectorsPerFetch = 48;  // whose lines are about as many as a core can wait for at once

  // Calls body(offset, left, run, right) for each row of the staged copy: a run between so many pixels of padding. Rows
  // that follow each other both there and in the image count as one.
  template <class F>
  ALWAYS_INLINE void for_input_rows(const Image& x, const Box& box, F body) const {
    Extent start = first_position(box), count, step;
    for (int d = 0; d < 3; d++) {
      start[d] *= axes_[d].spacing;
      count[d] = axes_[d].staged(box.axis[d].count);
      step[d] = axes_[d].skip() * axes_[d].spacing;
    }
    for (int64_t n = 0; n < box.samples.count; n++) {
      auto [sample, first] = origin(box.samples.first + n);
      for (int d = 0; d < 3; d++) first[d] += start[d];
      const Range columns = inside(first[2], step[2], count[2], x.size[2]);
      const bool rows_touch =
          columns.count == x.size[2] && strides_[1] == x.size[2] * strides_[2] && step[1] * step[2] == 1;
      for (int64_t d = 0; d < count[0]; d++) {
        for (int64_t h = 0, rows; h < count[1]; h += rows) {
          const Extent at{first[0] + d * step[0], first[1] + h * step[1], first[2] + columns.first * step[2]};
          const bool real = at[0] >= 0 && at[0] < x.size[0] && at[1] >= 0 && at[1] < x.size[1];
          rows = real && rows_touch ? std::min(count[1] - h, x.size[1] - at[1]) : 1;
          const Run run{sample, real ? pixel_at(x, at) : 0, real ? rows * columns.count : 0, step[2]};
          body(n * sample_stride_ + d * strides_[0] + h * strides_[1], columns.first, run,
               rows * count[2] - columns.first - run.count);
        }
      }
    }
  }

  int64_t samples_, sample_stride_;
  Axes axes_;
  BoxSize size_;
  Extent cuts_, strides_;
  bool counts_halves_ = false;
};

// Offsets 0, step, 2 * step, ...
inline std::vector<int64_t> multiples(int64_t count, int64_t step) {
  std::vector<int64_t> result(count);
  for (int64_t i = 0; i < count; i++) result[i] = i * step;
  return result;
}

}  // namespace mkldnn_ext::kernels::TIER
