// Exact zeros for Winograd. A result whose window holds only zeros is exactly the bias in a direct convolution, but
// Winograd leaves in it the rounding noise of its tile, and a ReLU would then decide by that noise. So such results are
// written again. A sparse sample of the input shows whether there can be any, so most calls end there.
#pragma once

#include "kernels/pixels.h"

namespace mkldnn_ext::kernels::TIER {

class Blanks {
 public:
  // For the forward pass, or with `backward` the input gradient, of one group.
  Blanks(const Convolution& conv, bool backward, int64_t group)
      : window_(conv.window),
        backward_(backward),
        from_(slice(backward ? conv.y : conv.x, share((backward ? conv.y : conv.x).channels, conv.groups, group))),
        to_(slice(backward ? conv.x : conv.y, share((backward ? conv.x : conv.y).channels, conv.groups, group))),
        bias_(conv.bias ? conv.bias + group * to_.channels : nullptr) {}

  void restore() const {
    if (!may_exist()) return;
    std::vector<char> blank(from_.batch * volume(from_.size));
    for_rows(from_, [&](int64_t sample, const Extent& at, float* scratch) {
      const int64_t first = pixel_at(from_, at);
      for_blanks({sample, first, from_.size[2]}, scratch,
                 [&](int64_t i) { blank[sample * volume(from_.size) + first + i] = true; });
    });
    for_rows(to_, [&](int64_t sample, Extent at, float*) {
      for (; at[2] < to_.size[2]; at[2]++) {
        if (sees_only(&blank[sample * volume(from_.size)], at)) write_bias(sample, pixel_at(to_, at));
      }
    });
  }

 private:
  static constexpr int64_t kBatch = 64;  // pixels that are tested at a time

  // The position that result `at` reads through `tap` along axis d; negative for none.
  int64_t source(int d, int64_t at, int64_t tap) const {
    const int64_t reach = tap * window_.dilation[d] - window_.padding[d], stride = window_.stride[d];
    const int64_t position = !backward_ ? at * stride + reach : (at - reach) % stride ? -1 : (at - reach) / stride;
    return position < from_.size[d] ? position : -1;
  }

  // Positions along axis d of which every result reads one; nothing if some result reads none at all.
  std::vector<int64_t> probes(int d) const {
    std::vector<int64_t> chosen;
    std::vector<char> taken(from_.size[d]);
    for (int64_t at = 0; at < to_.size[d]; at++) {
      int64_t last = -1;
      bool covered = false;
      for (int64_t tap = 0; tap < window_.kernel[d] && !covered; tap++) {
        const int64_t position = source(d, at, tap);
        covered = position >= 0 && taken[position];
        last = std::max(last, position);
      }
      if (last < 0) return {};
      if (!covered) taken[last] = true, chosen.push_back(last);
    }
    return chosen;
  }

  bool may_exist() const {
    const std::array lattice{probes(0), probes(1), probes(2)};
    const int64_t rows = from_.batch * std::ssize(lattice[0]) * std::ssize(lattice[1]);
    if (rows == 0 || lattice[2].empty()) return true;
    std::vector<char> found(rows);
    parallel_tasks(
        threads_for(30.0 * rows * lattice[2].size()), rows, scratch_floats(), [&](int64_t row, float* scratch) {
          const int64_t plane = row / std::ssize(lattice[1]), sample = plane / std::ssize(lattice[0]);
          const int64_t first =
              pixel_at(from_, {lattice[0][plane % lattice[0].size()], lattice[1][row % lattice[1].size()], 0});
          found[row] = any_blank(sample, first, lattice[2], scratch);
        });
    return std::ranges::count(found, 1) > 0;
  }

  static bool all_zero(const float* values, int64_t count) {
    Bits any{};
    for_vectors(count, [&](int64_t c, auto lanes) INLINE_LAMBDA { any |= Bits(load(values + c, lanes) != 0.f); });
    return !any_lane(any);
  }

  // Calls body(i) for each pixel of the run that is blank. Its first cache line nearly always shows that it is not.
  template <class F>
  void for_blanks(Run run, float* lines, F body) const {
    const Range line{0, std::min<int64_t>(from_.channels, 16)};
    float* const pixel = lines + kBatch * 16;
    for (int64_t first = 0; first < run.count; first += kBatch) {
      const int64_t count = std::min(kBatch, run.count - first);
      load_pixels(from_, {run.sample, run.pixel + first * run.step, count, run.step}, line, lines, 16);
      for (int64_t i = 0; i < count; i++) {
        if (!all_zero(lines + i * 16, line.count)) continue;
        load_pixels(from_, {run.sample, run.pixel + (first + i) * run.step, 1}, {0, from_.channels}, pixel,
                    from_.channels);
        if (all_zero(pixel, from_.channels)) body(first + i);
      }
    }
  }

  bool any_blank(int64_t sample, int64_t row, const std::vector<int64_t>& columns, float* scratch) const {
    bool found = false;
    for (size_t first = 0, end; first < columns.size(); first = end) {
      const int64_t step = first + 1 < columns.size() ? columns[first + 1] - columns[first] : 1;
      for (end = first + 1; end < columns.size() && columns[end] - columns[end - 1] == step;) end++;
      for_blanks({sample, row + columns[first], static_cast<int64_t>(end - first), step}, scratch,
                 [&](int64_t) { found = true; });
    }
    return found;
  }

  bool sees_only(const char* blank, const Extent& at) const {
    for (int64_t i = 0; i < window_.kernel[0]; i++) {
      const int64_t depth = source(0, at[0], i);
      for (int64_t j = 0; depth >= 0 && j < window_.kernel[1]; j++) {
        const int64_t row = source(1, at[1], j);
        for (int64_t k = 0; row >= 0 && k < window_.kernel[2]; k++) {
          const int64_t column = source(2, at[2], k);
          if (column >= 0 && !blank[pixel_at(from_, {depth, row, column})]) return false;
        }
      }
    }
    return true;
  }

  // What is not finite stays, since it may come from a weight.
  void write_bias(int64_t sample, int64_t pixel) const {
    with_type(to_.dtype, [&]<class T>(T) {
      T* const to = address<T>(to_, sample, pixel);
      for_vectors(to_.channels, [&](int64_t c, auto lanes) INLINE_LAMBDA {
        const Vec value = load(to + c, lanes);
        store(to + c, value - value != 0.f ? value : bias_ ? load(bias_ + c) : Vec{}, lanes);
      });
    });
  }

  template <class F>
  void for_rows(const Image& image, F body) const {
    const int64_t height = image.size[1], rows = image.batch * image.size[0] * height;
    parallel_tasks(threads_for(20.0 * rows * image.size[2]), rows, scratch_floats(), [&](int64_t row, float* scratch) {
      body(row / height / image.size[0], Extent{row / height % image.size[0], row % height, 0}, scratch);
    });
  }

  int64_t scratch_floats() const { return kBatch * 16 + from_.channels + kLanes; }

  const Window& window_;
  const bool backward_;
  const Source from_;
  const Image to_;
  const float* const bias_;
};

}  // namespace mkldnn_ext::kernels::TIER
