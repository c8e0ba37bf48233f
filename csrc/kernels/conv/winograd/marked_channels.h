// The weight gradient of single channels of y, and of single taps of channels of x, without transforms. Most that the
// guard marks are sparse, so each sum runs over a list of the values in a box that are not zero.
#pragma once

#include "kernels/conv/weight_blocks.h"
#include "kernels/conv/winograd/overlap.h"
#include "kernels/gemm/microkernel.h"

namespace mkldnn_ext::kernels::TIER {

// Both operands have to be finite.
class MarkedChannels {
 public:
  MarkedChannels(const Convolution& conv, const Tiling& tiling, const Overlap& guard) : conv_(conv), tiling_(tiling) {
    for (int64_t group = 0; group < conv.groups; group++) {
      for (int64_t c = 0; c < inputs_; c++) {
        Channel channel{true, c};
        for (int64_t tap = 0; tap < taps_; tap++) {
          if (guard.x.is_marked(group * inputs_ + c, tap)) channel.taps.push_back(tap);
        }
        if (!channel.taps.empty()) add(group, std::move(channel));
      }
      for (int64_t k = 0; k < outputs_; k++) {
        if (guard.y.is_marked(group * outputs_ + k, 0)) add(group, {false, k, multiples(taps_, 1)});
      }
    }
    tiling.for_taps(conv.window.kernel, [&](int64_t tap, const Extent& offsets) {
      for (int d = 0; d < 3; d++) tap_pixels_[tap] += offsets[d] * x_boxes_.strides()[d] / x_pitch_;
    });
  }

  // Returns whether there were any.
  bool run(int64_t threads) const {
    if (blocks_.empty()) return false;
    const WeightPlan plan{{.threads = threads}, ceil_div(2 * threads, blocks_.size())};
    reduce_weight_blocks(
        plan,
        {std::ssize(blocks_), std::ranges::max(blocks_, {}, &Block::floats).floats,
         x_boxes_.staged_floats() + y_boxes_.staged_floats()},
        x_boxes_.count(),
        [&](int64_t block, Range boxes, float* sums, float* staged) { sum(blocks_[block], boxes, sums, staged); },
        [&](int64_t block, int64_t, const float* sums) { write(blocks_[block], sums); });
    return true;
  }

 private:
  // Its sums are [tap][channel of the other operand].
  struct Channel {
    bool of_x;
    int64_t index;  // in its group
    std::vector<int64_t> taps = {};
  };

  struct Block {
    int64_t group, floats = 0;
    std::vector<Channel> channels = {};
  };

  int64_t others(const Channel& channel) const { return channel.of_x ? outputs_ : inputs_; }
  int64_t width(const Channel& channel) const { return round_up(others(channel), kLanes); }

  void add(int64_t group, Channel channel) {
    if (blocks_.empty() || blocks_.back().group != group || blocks_.back().floats > cache_floats() / 3)
      blocks_.push_back({group});
    blocks_.back().floats += std::ssize(channel.taps) * width(channel);
    blocks_.back().channels.push_back(std::move(channel));
  }

  // The staged pixels of a box.
  struct Places {
    std::vector<Segment> results;    // the offset of each in y, and of its window in x
    std::vector<int64_t> pixels;     // of x
    std::vector<int64_t> result_at;  // the offset in y of the window that starts at a pixel of x, or -1
  };

  void list_places(const Box& box, Places& places) const {
    places.results.clear(), places.pixels.clear();
    places.result_at.assign(margin() + x_boxes_.staged_floats() / x_pitch_, -1);
    std::vector<int64_t> tiles;
    x_boxes_.for_points(box, [&](int64_t, const Point& point) { tiles.push_back(point.staged); });
    const Extent tile = tiling_.each(&TiledAxis::m);
    y_boxes_.for_points(box, [&](int64_t index, const Point& point) {
      for (int64_t i = 0; i < volume(tile); i++) {
        Segment place{point.staged, tiles[index]};
        for (int64_t d = 2, rest = i; d >= 0; rest /= tile[d--]) {
          place.a += rest % tile[d] * y_boxes_.strides()[d];
          place.b += rest % tile[d] * tiling_.axes[d].step * x_boxes_.strides()[d];
        }
        places.results.push_back(place);
        places.result_at[margin() + place.b / x_pitch_] = place.a;
      }
    });
    x_boxes_.for_staged_runs(box, [&](Range run) {
      for (int64_t i = run.first; i < run.end(); i++) places.pixels.push_back(i);
    });
  }

  int64_t margin() const { return tap_pixels_.back(); }

  // The lists are built without branches, which sparse values would make hard to predict.
  [[gnu::noinline]] void sum(const Block& block, Range boxes, float* all_sums, float* x) const {
    float* const y = x + x_boxes_.staged_floats();
    fill(all_sums, 0, block.floats);
    Places places;
    std::vector<Segment> terms;
    std::vector<int64_t> nonzero;
    Box listed{};
    for (int64_t index = boxes.first; index < boxes.end(); index++) {
      const Box box = x_boxes_[index];
      if (!box.has_size_of(listed)) list_places(listed = box, places);
      x_boxes_.stage(conv_.x, box, {block.group * inputs_, inputs_}, x);
      y_boxes_.stage(conv_.y, box, {block.group * outputs_, outputs_}, y);
      nonzero.resize(places.pixels.size()), terms.resize(places.pixels.size());
      float* sums = all_sums;
      for (const Channel& channel : block.channels) {
        const float* const values = (channel.of_x ? x : y) + channel.index;
        const int64_t pitch = x_pitch_;
        size_t count = 0;
        if (channel.of_x) {
          for (const int64_t pixel : places.pixels) nonzero[count] = pixel, count += is_nonzero(values + pixel * pitch);
        } else {
          for (const Segment& result : places.results) terms[count] = result, count += is_nonzero(values + result.a);
        }
        for (const int64_t tap : channel.taps) {
          size_t length = channel.of_x ? 0 : count;
          const int64_t* const result_at = places.result_at.data() + margin() - tap_pixels_[tap];
          for (size_t i = 0; channel.of_x && i < count; i++) {
            const int64_t result = result_at[nonzero[i]];
            terms[length] = {nonzero[i] * pitch, result}, length += result >= 0;
          }
          add_terms(values, channel.of_x ? y : x + tap_pixels_[tap] * pitch, {terms.data(), length}, width(channel),
                    sums);
          sums += width(channel);
        }
      }
    }
  }

  ALWAYS_INLINE static bool is_nonzero(const float* value) { return std::bit_cast<std::uint32_t>(*value) << 1; }

  // sums[j] += values[term.a] * other[term.b + j]
  ALWAYS_INLINE static void add_terms(const float* values, const float* other, std::span<const Segment> terms,
                                      int64_t width, float* sums) {
    for (int64_t j = 0; j < width && !terms.empty(); j += 4 * kLanes) {
      with_constant<4>((width - j) / kLanes, [&](auto vectors) INLINE_LAMBDA {
        Vec sum[vectors()] = {};
        for (const Segment& term : terms) {
          UNROLL for (int v = 0; v < vectors.value; v++) sum[v] +=
              load(other + term.b + j + v * kLanes) * values[term.a];
        }
        UNROLL for (int v = 0; v < vectors.value; v++) add_to(sums + j + v * kLanes, sum[v]);
      });
    }
  }

  void write(const Block& block, const float* sums) const {
    const Weights& w = conv_.weights;
    with_type(w.dtype, [&]<class T>(T) {
      std::vector<T> rounded(std::max(x_pitch_, y_pitch_));
      for (const Channel& channel : block.channels) {
        T* const to = static_cast<T*>(w.data) + block.group * outputs_ * w.k_stride +
                      channel.index * (channel.of_x ? w.c_stride : w.k_stride);
        const int64_t step = channel.of_x ? w.k_stride : w.c_stride;
        for (const int64_t tap : channel.taps) {
          convert(sums, rounded.data(), width(channel));
          for (int64_t j = 0; j < others(channel); j++) to[tap * w.tap_stride + j * step] = rounded[j];
          sums += width(channel);
        }
      }
    });
  }

  const Convolution& conv_;
  const Tiling& tiling_;
  const int64_t inputs_ = conv_.x.channels / conv_.groups, outputs_ = conv_.y.channels / conv_.groups;
  const int64_t taps_ = volume(conv_.window.kernel), x_pitch_ = staged_pitch(inputs_, kLanes),
                y_pitch_ = staged_pitch(outputs_, kLanes);
  const int64_t tile_floats_ =
      BoxSize{}.staged_pixels(tiling_.input_axes()) * x_pitch_ + volume(tiling_.each(&TiledAxis::m)) * y_pitch_;
  const BoxSize size_ = box_size(conv_.x.batch, tiling_.input_axes(), cache_floats() / 4 / tile_floats_);
  const Boxes x_boxes_{conv_.x.batch, tiling_.input_axes(), size_, x_pitch_};
  const Boxes y_boxes_{conv_.y.batch, tiling_.result_axes(), size_, y_pitch_};
  std::vector<int64_t> tap_pixels_ = std::vector<int64_t>(taps_);  // from the first pixel of a staged window
  std::vector<Block> blocks_;
};

}  // namespace mkldnn_ext::kernels::TIER
