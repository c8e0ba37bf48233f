// The guard of a weight gradient. An element's error follows the sizes of its two channels over the whole batch, and
// its own terms are large enough to hide that error only if the channels' large values meet at its tap. They do not
// where a mask takes the gradient off a fill value, or where a channel is seldom active.
//
// So the guard looks for such a meeting, for every element, in a sample of the pixels. One bit says whether a value is
// large for its channel, and one AND then tries 32 pixels. Of two channels that never meet, the cheaper is marked.
// A channel of x is marked tap by tap, since under a stride each tap may see other pixels of it.
#pragma once

#include "kernels/conv/winograd/error_limit.h"
#include "kernels/io/pixels.h"

namespace mkldnn_ext::kernels::TIER {

// One operand's channels, over all groups.
struct Marks {
  int64_t taps;
  std::vector<float> size;     // of each channel: its root mean square
  std::vector<float> density;  // of each tap of each channel: negative, or if it is marked its share of nonzero values
  std::vector<float> tails = size;  // of each channel: 1 for normal values, and more the heavier its tails are
  bool has_outliers = false;        // that dominate most channels of the sample, so that it says little of the rest

  Marks(int64_t channels, int64_t per_channel)
      : taps(per_channel), size(channels + kChannelSlack), density(channels * taps) {}

  int64_t channels() const { return std::ssize(density) / taps; }

  // A channel of zeros has a gradient of zeros under any transform.
  bool is_marked(int64_t channel, int64_t tap) const { return density[channel * taps + tap] >= 0 && size[channel] > 0; }
};

class Overlap {
 public:
  // Starts with the sizes that a sample has.
  Overlap(const Convolution& conv, float limit)
      : x(conv.x.channels, volume(conv.window.kernel)),
        y(conv.y.channels, 1),
        conv_(conv),
        threshold_(1 / std::sqrt(limit * std::sqrt(1.0 * pixels_))) {
    parallel_tasks(threads_for(2000.0 * pitch_ / kLanes), 2, (kRun + 2) * pitch_, [&](int64_t task, float* values) {
      task ? sample_sizes(y, taps_, values) : sample_sizes(x, taps_ / 2, values);
    });
  }

  Marks x, y;

  // Marks channels by the current sizes, and returns the time that they take, in units of a direct convolution's. A
  // small sample in which all pairs meet settles it. Otherwise some pairs meet seldom, and one meeting may be luck: a
  // larger sample follows, in which each pair has to meet twice.
  double mark() {
    std::ranges::fill(x.density, -1), std::ranges::fill(y.density, -1);
    if (all_meet(take_sample(kFirstWords))) return 0;
    // A sampled pixel costs as much as Winograd spends on it for 24 filters, so this share takes 3% of the pass.
    const double share = std::min(0.03 * outputs_ / 24, 0.5);
    const Sample sample = take_sample(std::clamp<int64_t>(share * pixels_ / 32, 4, 16));
    std::vector<float> y_density(y.channels());
    for (int64_t k = 0; k < y.channels(); k++) y_density[k] = sample.density(taps_, k);
    std::vector<std::vector<int64_t>> of_y(conv_.groups * pieces_);
    for_pieces([&](int64_t task, Range c, Range k) { of_y[task] = pair_up(sample, c, k, y_density.data()); });
    for (const std::vector<int64_t>& channels : of_y) {
      for (const int64_t k : channels) y.density[k] = y_density[k];
    }
    double cost = 0;
    for (const Marks* side : {&x, &y}) {
      for (const float density : side->density) cost += density < 0 ? 0 : cost_of(density) / side->density.size();
    }
    return cost > 0 ? cost + kStagingCost : 0;
  }

 private:
  static constexpr int64_t kRun = 4, kRunsInWord = 32 / kRun, kFirstWords = 2;
  static constexpr int64_t kPiece = 32;  // channels of x in one task
  static constexpr double kStagingCost = 0.1;

  // Of one mark, over the cost of the same sums in a direct convolution. Their kernel skips zeros and is a third as
  // fast on the rest. It also lists a channel's values, and writes its results one by one.
  float cost_of(float density) const { return 3 * density + 10.f / outputs_ + 200.f / pixels_; }

  // Loads run number i of the sample, from x at a tap, or from y if `tap` is the number of taps. Returns which of the
  // run's pixels lie inside the image; they come first in `values`.
  Range load_run(int64_t i, int64_t tap, float* values) const {
    const Window& w = conv_.window;
    const Extent& size = conv_.y.size;
    const int64_t pixel = spread_sample(i, pixels_), sample = pixel / volume(size);
    Extent at{pixel / size[2] / size[1] % size[0], pixel / size[2] % size[1],
              std::max<int64_t>(std::min(pixel % size[2], size[2] - kRun), 0)};
    Range own{0, std::min(kRun, size[2])};
    if (tap == taps_) {
      load_pixels(conv_.y, {sample, pixel_at(conv_.y, at), own.count}, {0, conv_.y.channels}, values, pitch_);
      return own;
    }
    for (int d = 2; d >= 0; tap /= w.kernel[d--]) {
      at[d] = at[d] * w.stride[d] + tap % w.kernel[d] * w.dilation[d] - w.padding[d];
      if (d < 2 && (at[d] < 0 || at[d] >= conv_.x.size[d])) return {};
    }
    own = inside(at[2], w.stride[2], own.count, conv_.x.size[2]);
    at[2] += own.first * w.stride[2];
    if (own.count > 0)
      load_pixels(conv_.x, {sample, pixel_at(conv_.x, at), own.count, w.stride[2]}, {0, conv_.x.channels}, values,
                  pitch_);
    return own;
  }

  void sample_sizes(Marks& side, int64_t tap, float* values) const {
    float *const magnitudes = values + kRun * pitch_, *const nonzero = magnitudes + pitch_;
    fill(magnitudes, 0, 2 * pitch_);
    float count = 0;
    for (int64_t i = 0; i < std::clamp<int64_t>(pixels_ / 64, 16, 64); i++) {
      const int64_t rows = load_run(i, tap, values).count;
      count += rows;
      for (int64_t c = 0; c < side.channels(); c += kLanes) {
        Vec squares{}, sum{}, found{};
        for (int64_t row = 0; row < rows; row++) {
          const Vec value = load(values + row * pitch_ + c) * kPrescale;
          squares += value * value, sum += abs(value), found += value != 0.f ? splat(1) : Vec{};
        }
        add_to(&side.size[c], squares), add_to(magnitudes + c, sum), add_to(nonzero + c, found);
      }
    }
    // Among the values that are not zero, the squared mean is 0.64 of the mean square if they are normal, and about 0.1
    // in the gradient behind a norm and a max pool.
    constexpr float kNormalEvenness = 0.64f, kLeastEvenness = 0.05f;
    int64_t dominated = 0;
    for (int64_t c = 0; c < side.channels(); c++) {
      const float evenness = side.size[c] > 0 ? magnitudes[c] / nonzero[c] * (magnitudes[c] / side.size[c]) : 1;
      dominated += evenness < kLeastEvenness;
      side.tails[c] = std::max(kNormalEvenness / evenness, 1.f);
      side.size[c] = std::sqrt(side.size[c] / std::max(count, 1.f)) / kPrescale;
    }
    side.has_outliers = 2 * dominated > side.channels();
  }

  // A sample's bits are [tap][word][large, nonzero][channel], with y after the last tap of x.
  struct Sample {
    Scratch bits;
    int64_t words, pitch;

    const float* large(int64_t tap, int64_t word, int64_t channel) const {
      return bits.data() + 2 * (tap * words + word) * pitch + channel;
    }

    float density(int64_t tap, int64_t channel) const {
      int count = 0;
      for (int64_t word = 0; word < words; word++)
        count += std::popcount(std::bit_cast<std::uint32_t>(large(tap, word, channel)[pitch]));
      return count / (32.f * words);
    }
  };

  // Sets one word of all channels of x at a tap, or of y.
  void find_bits(int64_t word, int64_t tap, float* bits, float* values) const {
    const Marks& side = tap == taps_ ? y : x;
    const int64_t channels = side.channels(), pitch = pitch_;
    fill(bits, 0, 2 * pitch);
    for (int64_t run = 0; run < kRunsInWord; run++) {
      const Range own = load_run(word * kRunsInWord + run, tap, values);
      for (int64_t c = 0; c < channels; c += kLanes) {
        // Heavy tails gather the error in a few tiles, and leave fewer values well above the threshold.
        const Vec least = load(&side.size[c]) * load(&side.tails[c]) * threshold_;
        Bits large = Bits(load(bits + c)), nonzero = Bits(load(bits + pitch + c));
        for (int64_t i = 0; i < own.count; i++) {
          const Vec value = abs(load(values + i * pitch + c));
          const std::uint32_t bit = 1u << (run * kRun + own.first + i);
          large = value > least ? large | bit : large, nonzero = value != 0.f ? nonzero | bit : nonzero;
        }
        store(bits + c, Vec(large)), store(bits + pitch + c, Vec(nonzero));
      }
    }
  }

  Sample take_sample(int64_t words) const {
    Sample sample{Scratch((taps_ + 1) * words * 2 * pitch_), words, pitch_};
    const double loads = 32.0 * (taps_ + 1) * words * (pitch_ / kLanes + 4);
    parallel_tasks(threads_for(6 * loads), (taps_ + 1) * words, kRun * pitch_, [&](int64_t task, float* values) {
      find_bits(task % words, task / words, sample.bits.data() + task * 2 * pitch_, values);
    });
    return sample;
  }

  // Calls body(task, a piece of the channels of x, the channels of y in its group) on all threads.
  template <class F>
  void for_pieces(F body) const {
    const int64_t threads = threads_for(2.0 * x.channels() * taps_ * outputs_ / kLanes);
    parallel_tasks(threads, conv_.groups * pieces_, 0, [&](int64_t task, float*) {
      const int64_t group = task / pieces_;
      const Range c = piece(inputs_, kPiece, task % pieces_);
      body(task, Range{group * inputs_ + c.first, c.count}, Range{group * outputs_, outputs_});
    });
  }

  // Whether a tap of a channel of x meets each of a vector of channels of y in one word.
  ALWAYS_INLINE Bits meetings(const Sample& sample, int64_t word, int64_t tap, int64_t c, int64_t k) const {
    return Bits(broadcast(sample.large(tap, word, c))) & Bits(load(sample.large(taps_, word, k)));
  }

  bool all_meet(const Sample& sample) const {
    std::vector<char> met(conv_.groups * pieces_);
    for_pieces([&](int64_t task, Range c, Range k) {
      for (int64_t j = k.first; j < k.end(); j += kLanes) {
        const Bits beyond = Bits(lane_numbers() >= static_cast<unsigned>(k.end() - j));
        const Bits first = Bits(load(sample.large(taps_, 0, j))), second = Bits(load(sample.large(taps_, 1, j)));
        for (int64_t tap = 0; tap < taps_; tap++) {
          const float *const own_first = sample.large(tap, 0, 0), *const own_second = sample.large(tap, 1, 0);
          for (int64_t i = c.first; i < c.end(); i++) {
            if (any_zero_lane(beyond | (first & Bits(broadcast(own_first + i))) |
                              (second & Bits(broadcast(own_second + i)))))
              return;
          }
        }
      }
      met[task] = true;
    });
    return std::ranges::count(met, true) == std::ssize(met);
  }

  // Marks channels `c` of x, and returns those of channels `k` of y that have to be marked.
  [[gnu::noinline]] std::vector<int64_t> pair_up(const Sample& sample, Range c, Range k, const float* y_density) {
    // The meetings that each lane still needs: none once it is marked, or if it is no channel.
    std::vector<float> needed(round_up(k.count, kLanes));
    std::fill_n(needed.begin(), k.count, 2);
    // A channel of y costs all taps of all channels of x. What has been spent on x in its stead counts as paid, and a
    // quarter of the other tasks are taken to spend as much.
    const float tasks_like_this = std::max(0.25f * pieces_, 1.f);
    std::vector<float> y_costs(k.count);
    for (int64_t j = 0; j < k.count; j++) y_costs[j] = cost_of(y_density[k.first + j]) * inputs_ * taps_;
    std::vector<int64_t> marked, apart;
    float spent = 0;  // in units of one tap of one channel of x in a direct convolution
    for (int64_t channel = c.first; channel < c.end(); channel++) {
      // There is no use in going on once the marks cost more than a direct convolution would.
      if (const int64_t done = channel - c.first; done >= 4 && spent > done * taps_) {
        std::fill(&x.density[channel * taps_], &x.density[c.end() * taps_ - 1] + 1, 1);
        break;
      }
      for (int64_t tap = 0; tap < taps_; tap++) {
        apart.clear();
        for (int64_t j = 0; j < k.count; j += kLanes) {
          Vec left = load(&needed[j]);
          for (int64_t word = 0; word < sample.words && (word % 4 || any_lane(Bits(left > 0.f))); word++)
            left = meetings(sample, word, tap, channel, k.first + j) != 0 ? left - 1 : left;
          for (unsigned lanes = nonzero_lanes(max(left, Vec{})); lanes; lanes &= lanes - 1)
            apart.push_back(j + std::countr_zero(lanes));
        }
        if (apart.empty()) continue;
        const float density = sample.density(tap, channel), cost = cost_of(density) * k.count;
        float other_cost = 0;
        for (const int64_t j : apart) other_cost += y_costs[j];
        if (cost < other_cost) {
          x.density[channel * taps_ + tap] = density, spent += cost / k.count;
          for (const int64_t j : apart) y_costs[j] -= cost * tasks_like_this / apart.size();
        } else {
          for (const int64_t j : apart) marked.push_back(k.first + j), needed[j] = 0;
        }
      }
    }
    return marked;
  }

  const Convolution& conv_;
  const int64_t taps_ = volume(conv_.window.kernel), pixels_ = conv_.y.pixels();
  const int64_t inputs_ = conv_.x.channels / conv_.groups, outputs_ = conv_.y.channels / conv_.groups;
  const int64_t pieces_ = ceil_div(inputs_, kPiece);
  const int64_t pitch_ = round_up(std::max(conv_.x.channels, conv_.y.channels), 16) + 16;
  // The share of its channel's size above which a value is large: if all were that large, they would just suffice.
  const float threshold_;
};

}  // namespace mkldnn_ext::kernels::TIER
