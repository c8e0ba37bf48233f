// Every windowed kernel cuts its grid of results into boxes, and copies the input that one box needs into a thread's
// scratch ("staging"). The staged copy is f32, padded, normalised and in cache, so inner loops have no edge cases.
#pragma once

#include "kernels/lookahead.h"
#include "kernels/pixels.h"

namespace mkldnn_ext::kernels::TIER {

// Grid point i reads input positions i * step + low to i * step + high.
struct Axis {
  int64_t points, step, low, high;

  // Positions that no point reads are left out of the staged copy when each point reads just one.
  int64_t skip() const { return low == high ? step : 1; }
  int64_t staged_step() const { return step / skip(); }
  int64_t staged(int64_t count) const { return (count - 1) * staged_step() + high - low + 1; }
};
using Axes = std::array<Axis, 3>;

inline Axes window_axes(const Window& w, const Extent& points) {
  Axes axes;
  for (int d = 0; d < 3; d++) {
    axes[d] = {points[d], w.stride[d], -w.padding[d], (w.kernel[d] - 1) * w.dilation[d] - w.padding[d]};
  }
  return axes;
}

struct Box {
  Range samples;
  std::array<Range, 3> axis;

  int64_t points() const { return samples.count * axis[0].count * axis[1].count * axis[2].count; }
};

// A grid point: its sample and position, and its offset in the staged copy.
struct Point {
  int64_t sample;
  Extent at;
  int64_t staged;
};

class Boxes {
 public:
  // Boxes hold at most `most` points. Axes without overlap are cut first, then the longest; rows count a quarter of
  // their length, since long rows stream best.
  Boxes(int64_t batch, const Axes& axes, int64_t most, int64_t pitch) : batch_(batch), axes_(axes) {
    most = std::max<int64_t>(most, 1);
    for (int d = 0; d < 3; d++) size_[d] = axes[d].points;
    samples_ = even(batch, std::max<int64_t>(most / volume(size_), 1));
    while (volume(size_) > most) {
      const auto urge = [&](int d) {
        const bool overlaps = axes[d].high - axes[d].low >= axes[d].step;
        return size_[d] == 1 ? 0 : !overlaps && d < 2 ? INT64_MAX : size_[d] * (d == 2 ? 1 : 4);
      };
      const int d = urge(0) >= std::max(urge(1), urge(2)) ? 0 : urge(1) >= urge(2) ? 1 : 2;
      size_[d] = even(axes[d].points, std::max(most / (volume(size_) / size_[d]), ceil_div(size_[d], 2)));
    }
    for (int d = 0; d < 3; d++) cuts_[d] = ceil_div(axes[d].points, size_[d]);
    lay_out(pitch);
  }

  // The same boxes over another operand.
  Boxes restaged(const Axes& axes, int64_t pitch) const {
    Boxes result = *this;
    result.axes_ = axes;
    result.lay_out(pitch);
    return result;
  }

  int64_t count() const { return ceil_div(batch_, samples_) * volume(cuts_); }
  int64_t most_points() const { return samples_ * volume(size_); }
  int64_t staged_floats() const { return round_up(samples_ * sample_stride_ + kLanes, 16); }
  const Extent& strides() const { return strides_; }
  int64_t point_stride(int d) const { return axes_[d].staged_step() * strides_[d]; }

  // Where a grid point finds the input at `offset` along axis d, relative to Point::staged.
  int64_t staged_offset(int d, int64_t offset) const { return (offset - axes_[d].low) * strides_[d]; }

  // The same for tap number `tap` of the window that the axes were made from.
  int64_t tap_offset(const Window& w, int64_t tap) const {
    int64_t offset = 0;
    for (int d = 2; d >= 0; tap /= w.kernel[d--]) offset += tap % w.kernel[d] * w.dilation[d] * strides_[d];
    return offset;
  }

  Box operator[](int64_t index) const {
    Box box;
    for (int d = 2; d >= 0; d--) {
      box.axis[d] = piece(axes_[d].points, size_[d], index % cuts_[d]);
      index /= cuts_[d];
    }
    box.samples = piece(batch_, samples_, index);
    return box;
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

  void stage(const Source& x, const Box& box, Range channels, float* to, float padding = 0) const {
    const int64_t pitch = strides_[2], length = axes_[2].staged(box.axis[2].count);
    for_input_rows(x, box, [&](int64_t offset, int64_t left, const Run& run) INLINE_LAMBDA {
      fill(to + offset, padding, left * pitch);
      if (run.count) load_pixels(x, run, channels, to + offset + left * pitch, pitch);
      fill(to + offset + (left + run.count) * pitch, padding, (length - left - run.count) * pitch);
    });
  }

  // Lists what staging box number `index` will read, if there is such a box.
  void look_ahead(const Image& x, int64_t index, Range channels, Lookahead& ahead) const {
    if (index >= count()) return;
    const int64_t element = bytes_of(x.dtype);
    for_input_rows(x, (*this)[index], [&](int64_t, int64_t, const Run& run) INLINE_LAMBDA {
      if (!run.count) return;
      const int64_t first = (run.sample * volume(x.size) + run.pixel) * x.pitch + channels.first;
      const int64_t step = run.step * x.pitch, pieces = step == channels.count ? 1 : run.count;
      for (int64_t i = 0; i < pieces; i++) {
        ahead.add(static_cast<const char*>(x.data) + (first + i * step) * element,
                  run.count / pieces * channels.count * element);
      }
    });
  }

 private:
  // Calls body(offset, left, run) for each row of the staged copy: `left` pixels of padding, the run, and padding
  // again.
  template <class F>
  ALWAYS_INLINE void for_input_rows(const Image& x, const Box& box, F body) const {
    Extent first, count, skip;
    for (int d = 0; d < 3; d++) {
      first[d] = box.axis[d].first * axes_[d].step + axes_[d].low;
      count[d] = axes_[d].staged(box.axis[d].count);
      skip[d] = axes_[d].skip();
    }
    const auto before = [&](int64_t column) {
      return std::min(ceil_div(std::max<int64_t>(column - first[2], 0), skip[2]), count[2]);
    };
    const int64_t left = before(0), right = before(x.size[2]);
    for (int64_t n = 0; n < box.samples.count; n++) {
      for (int64_t d = 0; d < count[0]; d++) {
        for (int64_t h = 0; h < count[1]; h++) {
          const Extent at{first[0] + d * skip[0], first[1] + h * skip[1], first[2] + left * skip[2]};
          const bool inside = at[0] >= 0 && at[0] < x.size[0] && at[1] >= 0 && at[1] < x.size[1];
          body(n * sample_stride_ + d * strides_[0] + h * strides_[1], left,
               Run{box.samples.first + n, pixel_at(x, at), inside ? right - left : 0, skip[2]});
        }
      }
    }
  }

  void lay_out(int64_t pitch) {
    strides_[2] = pitch;
    strides_[1] = strides_[2] * axes_[2].staged(size_[2]);
    strides_[0] = strides_[1] * axes_[1].staged(size_[1]);
    sample_stride_ = strides_[0] * axes_[0].staged(size_[0]);
  }

  // The smallest size that cuts `total` into as few pieces as `most` does.
  static int64_t even(int64_t total, int64_t most) { return ceil_div(total, ceil_div(total, most)); }

  int64_t batch_, samples_, sample_stride_;
  Axes axes_;
  Extent size_, cuts_, strides_;
};

// The staged pitch for `channels`: whole vectors, and never a multiple of 256 bytes, which would crowd few cache sets.
constexpr int64_t staged_pitch(int64_t channels) {
  const int64_t pitch = round_up(channels, kLanes);
  return pitch % 64 ? pitch : pitch + 16;
}

}  // namespace mkldnn_ext::kernels::TIER
