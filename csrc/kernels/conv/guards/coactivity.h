// A weight gradient's floors from a sample, for operands whose channels are all alike, as in an untrained network; see
// contract.h. A channel of x and one of y are coactive at a pixel if both are large there. One bit says so for each
// value, and one AND tries 32 pixels. An element "misses" if its two channels are coactive at none of 128 sampled
// pixels.
//
// If nearly no element misses, then pairs are coactive at one pixel in twenty or more, and on average their products
// there are several times the least that counts. That gives the floor. It says nothing of a pair that misses, of a
// channel that misses many others, or of any pair if others miss too: those need witnesses.h.
#pragma once

#include "kernels/conv/guards/contract.h"
#include "kernels/io/boxes.h"
#include "kernels/io/sampling.h"

namespace mkldnn_ext::kernels::TIER {

class CoactivitySample {
 public:
  // What the sample says of each channel of one operand.
  struct Channels {
    std::vector<float> least;    // the magnitude above which it is large, or zero if it has no floors
    std::vector<float> density;  // its share of nonzeros
    bool any_is_whole = false;   // has only whole numbers
  };

  // `wanted` is the floor that two independent channels of size 1 need.
  CoactivitySample(const Convolution& conv, float wanted, Format format, int64_t threads)
      : conv_(conv),
        // The first bound keeps the floors well above what is wanted. The second leaves out values that add little.
        threshold_(std::sqrt(std::max(4 * wanted / conv.y.pixels(), 0.1f))) {
    const double vectors = 32.0 * kWords * (pitch_ / kLanes + 8);
    parallel_tasks(threads_for(6 * vectors, threads), 2, (kRun + 4) * pitch_, [&](int64_t task, float* scratch) {
      (task ? y : x) = sample_sizes(task ? conv.y : conv.x, scratch);
    });
    parallel_tasks(threads_for(3 * vectors * (taps_ + 1), threads), kWords,
                   std::max(x_boxes_.staged_floats(), y_boxes_.staged_floats()),
                   [&](int64_t word, float* staged) { find_bits(word, staged); });
    pair_up(threads);
    // With fewer pixels than the sample wants, the floors are too uncertain for a format whose errors are near the
    // limit.
    if (is_scaled(format) && conv.y.pixels() < kRuns * kRun) has_floors = false;
  }

  Channels x, y;
  bool has_floors = false;
  double missing = 0;  // the share of the elements that miss, among those of channels that are not all zeros

  // For channel c of x, and a vector of the channels of y that starts at number k of its group, whose first is
  // `first_y`.
  ALWAYS_INLINE Vec floors(int64_t c, int64_t first_y, int64_t k) const {
    constexpr float kShare = 0.6f;  // of the pixels, times the mean product over the least
    const Vec of_y = load(&y.least[first_y + k]);
    const auto is_coactive = (Bits{} + missed_[c * vectors_ + k / kLanes]) >> lane_numbers() << 31 == 0;
    return is_coactive ? of_y * (x.least[c] * kShare * conv_.y.pixels()) : Vec{};
  }

 private:
  static constexpr int64_t kWords = 4, kRun = 4, kRunsInWord = 32 / kRun, kRuns = kWords * kRunsInWord;

  Channels sample_sizes(const Input& image, float* values) const {
    float *const squares = values + kRun * pitch_, *const magnitudes = squares + pitch_,
                 *const nonzeros = magnitudes + pitch_, *const fractions = nonzeros + pitch_;
    fill(squares, 0, 4 * pitch_);
    // No pixel is taken twice, or one outlier would pass for several values.
    const int64_t pixels = volume(image.size), runs = ceil_div(pixels, kRun);
    float count = 0;
    for (int64_t i = 0; i < kRuns; i++) {
      const Range chosen = stratified_sample(i, kRuns, image.batch * runs);
      if (chosen.count == 0) continue;
      const auto [first, run] = piece(pixels, kRun, chosen.first % runs);
      count += run;
      load_pixels(image, {chosen.first / runs, first, run}, {0, image.channels}, values, pitch_);
      for (int64_t c = 0; c < image.channels; c += kLanes) {
        Vec square{}, magnitude{}, found{};
        for (int64_t row = 0; row < run; row++) {
          const Vec value = abs(load(values + row * pitch_ + c)) * kPrescale;
          square += value * value;
          magnitude += value;
          found += value != 0.f ? splat(1) : Vec{};
        }
        add_to(squares + c, square);
        add_to(magnitudes + c, magnitude);
        add_to(nonzeros + c, found);
        add_to(fractions + c, fraction_of(load(values + c)));
      }
    }
    Channels result{std::vector<float>(pitch_), std::vector<float>(pitch_),
                    std::count(fractions, fractions + image.channels, 0.f) > 0};
    for (int64_t c = 0; c < image.channels; c += kLanes) {
      const Vec square = load(squares + c), least = sqrt(square / count) * (threshold_ / kPrescale);
      // A channel is never large if it is out of range, or if a few values make up most of it.
      constexpr float kFewestValues = 4;
      const Vec magnitude = load(magnitudes + c);
      const auto is_fit =
          square > kLeastSquare * count && square < kMostSquare && magnitude * magnitude > kFewestValues * square;
      store(&result.least[c], is_fit ? least : splat(kInfinity));
      store(&result.density[c], load(nonzeros + c) / count);
    }
    return result;
  }

  // The bits are [tap][word][channel], with y after the last tap of x.
  float* bits(int64_t tap, int64_t word) const {
    return bits_.data() + tap * kWords * x_pitch_ + word * (tap < taps_ ? x_pitch_ : pitch_);
  }

  void find_bits(int64_t word, float* staged) const {
    for (int64_t tap = 0; tap <= taps_; tap++) fill(bits(tap, word), 0, tap < taps_ ? x_pitch_ : pitch_);
    const auto add = [&](const float* pixel, int64_t step, Range places, const Channels& side, int64_t channels,
                         float* to) INLINE_LAMBDA {
      for (int64_t c = 0; c < channels; c += kLanes) {
        const Vec least = load(&side.least[c]);
        Bits large = Bits(load(to + c));
        for (int64_t i = 0; i < places.count; i++)
          large = abs(load(pixel + i * step + c)) > least ? large | 1u << (places.first + i) : large;
        store(to + c, Vec(large));
      }
    };
    for (int64_t run = 0; run < kRunsInWord; run++) {
      const Range chosen = stratified_sample(word * kRunsInWord + run, kRuns, x_boxes_.count());
      if (chosen.count == 0) continue;
      const Box box = x_boxes_[chosen.first];
      const Range places{run * kRun, box.points()};
      y_boxes_.stage(conv_.y, box, {0, conv_.y.channels}, staged);
      add(staged, pitch_, places, y, conv_.y.channels, bits(taps_, word));
      x_boxes_.stage(conv_.x, box, {0, conv_.x.channels}, staged);
      for (const auto& [tap, offset] : offsets_)
        add(staged + offset, x_boxes_.point_stride(2), places, x, conv_.x.channels, bits(tap, word));
    }
  }

  // Returns the number of elements of a channel of x that miss, and notes the pairs that have one.
  [[gnu::noinline]] float count_misses(int64_t c) {
    Vec all{};
    const int64_t first_y = c / inputs_ * outputs_;
    for_vectors(outputs_, [&](int64_t k, auto lanes) INLINE_LAMBDA {
      const int64_t first = first_y + k;
      Bits of_y[kWords];
      UNROLL for (int word = 0; word < kWords; word++) of_y[word] = Bits(load(bits(taps_, word) + first));
      Vec misses{};
      for (int64_t tap = 0; tap < taps_; tap++) {
        Bits coactive{};
        UNROLL for (int word = 0; word < kWords; word++) coactive |= of_y[word] & Bits(broadcast(bits(tap, word) + c));
        misses = coactive == 0 ? misses + 1 : misses;
      }
      misses = first_lanes(misses, lanes);
      missed_[c * vectors_ + k / kLanes] = nonzero_lanes(misses);
      all += load(&y.density[first]) > 0.f ? misses : Vec{};
    });
    return x.density[c] > 0 ? total(all)[0] : 0;
  }

  void pair_up(int64_t threads) {
    constexpr int64_t kPiece = 32;
    std::vector<float> misses(conv_.x.channels);
    parallel_tasks(threads_for(3.0 * conv_.x.channels * vectors_ * taps_, threads), ceil_div(conv_.x.channels, kPiece),
                   0, [&](int64_t task, float*) {
                     const Range part = piece(conv_.x.channels, kPiece, task);
                     for (int64_t c = part.first; c < part.end(); c++) misses[c] = count_misses(c);
                   });
    const auto live = [](const Channels& side, int64_t channels) {
      return std::max<double>(channels - std::count(&side.density[0], &side.density[channels], 0.f), 1);
    };
    missing = std::reduce(misses.begin(), misses.end(), 0.0) * conv_.groups /
              (live(x, conv_.x.channels) * live(y, conv_.y.channels) * taps_);

    // A channel that misses more than a quarter of the others is set aside. The pairs of the rest must not miss.
    constexpr double kMostMissing = 0.25, kStrayMisses = 1.0 / 4096;
    if (missing > kMostMissing) return;
    std::vector<int64_t> of_y(conv_.y.channels);
    int64_t strays = 0, rows = 0;
    for (int64_t c = 0; c < conv_.x.channels; c++) {
      const std::span row(&missed_[c * vectors_], vectors_);
      int64_t count = 0;
      for (const unsigned lanes : row) count += lanes ? std::popcount(lanes) : 0;
      if (count > kMostMissing * outputs_ || x.least[c] == kInfinity) {
        x.least[c] = 0;
        continue;
      }
      rows++;
      for (int64_t v = 0; v < vectors_ && count; v++) {
        for (unsigned lanes = row[v]; lanes; lanes &= lanes - 1)
          of_y[c / inputs_ * outputs_ + v * kLanes + std::countr_zero(lanes)]++;
      }
    }
    int64_t columns = 0;
    for (int64_t k = 0; k < conv_.y.channels; k++) {
      if (of_y[k] > kMostMissing * rows / conv_.groups || y.least[k] == kInfinity) {
        y.least[k] = 0;
      } else {
        columns++;
        strays += of_y[k];
      }
    }
    const double pairs = 1.0 * rows * columns / conv_.groups;
    has_floors = strays <= kStrayMisses * pairs && pairs > (1 - kMostMissing) * conv_.x.channels * outputs_;
  }

  const Convolution& conv_;
  const float threshold_;  // over a channel's root mean square
  const int64_t taps_ = volume(conv_.window.kernel);
  const int64_t inputs_ = conv_.x.channels / conv_.groups, outputs_ = conv_.y.channels / conv_.groups;
  const int64_t vectors_ = ceil_div(outputs_, kLanes);
  const int64_t pitch_ = odd_lines(std::max(conv_.x.channels, conv_.y.channels) + kLanes);
  const int64_t x_pitch_ = odd_lines(conv_.x.channels);  // a layer of few inputs may have thousands of taps
  const Tiling runs_ = tilings(Gather(conv_.window, conv_.y.size, false), {}, {1, {1, 1, kRun}})[0];
  const Boxes x_boxes_{conv_.x.batch, runs_.input_axes(), runs_.box, x_pitch_};
  const Boxes y_boxes_{conv_.y.batch, runs_.result_axes(), runs_.box, pitch_};
  const std::vector<Phase::Tap> offsets_ = runs_.staged_taps(conv_.window.kernel, x_boxes_.strides());
  const Scratch bits_{kWords * (taps_ * x_pitch_ + pitch_)};
  std::vector<std::uint16_t> missed_ = std::vector<std::uint16_t>(conv_.x.channels * vectors_);  // a bit for each pair
};

}  // namespace mkldnn_ext::kernels::TIER
