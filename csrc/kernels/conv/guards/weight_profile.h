// What the guard of a forward pass or an input gradient knows of the weights. It models a weight's magnitude as its
// input channel's share times its filter's level. A few filters give the shares. All weights are then compared with the
// model while they are packed, and the filter that departs furthest from it sets a penalty for its panel.
#pragma once

#include "kernels/conv/guards/contract.h"
#include "kernels/conv/packed_weights.h"

namespace mkldnn_ext::kernels::TIER {

class WeightProfile {
 public:
  explicit WeightProfile(const Convolution& conv) : conv_(conv) {
    const int64_t filters = std::min(results_, kSampledFilters), width = round_up(filters, kLanes);
    const int64_t pieces = ceil_div(inputs_, kPiece), piece_floats = taps_ * std::min(inputs_, kPiece) * width;
    const Scratch packed(conv.groups * pieces * piece_floats);
    std::vector<char> has_fractions(conv.groups * pieces);
    const int64_t threads = threads_for(2.0 * conv.groups * inputs_ * taps_ * width);
    parallel_tasks(threads, conv.groups * pieces, 0, [&](int64_t task, float*) {
      has_fractions[task] =
          sample(task / pieces, piece(inputs_, kPiece, task % pieces), filters, packed.data() + task * piece_floats);
    });
    if (std::ranges::count(has_fractions, 1) == 0) return;

    Sums sums(*this, 1, filters);
    for (int64_t group = 0; group < conv.groups; group++) {
      normalize(group);
      for (int64_t i = 0; i < pieces; i++) {
        sums.add(packed.data() + (group * pieces + i) * piece_floats, width, group, {0, filters},
                 piece(inputs_, kPiece, i), 0, i > 0);
      }
    }
    sampled_penalty = 0;
    for (int64_t group = 0; group < conv.groups; group++)
      sampled_penalty = std::max(sums.penalty(group, {0, filters}, {0, 1}), sampled_penalty);
  }

  // Sums over the packed weights of each filter. Tasks that see other channels of one filter use other slots.
  class Sums {
   public:
    Sums(const WeightProfile& profile, int64_t slots, int64_t filters)
        : profile_(profile),
          filters_(filters),
          pitch_(profile.conv_.groups * filters),
          sums_(slots * kinds_ * pitch_) {}

    // `packed` is [tap][c][width]. Both ranges count within the group.
    [[gnu::noinline]] void add(const float* packed, int64_t width, int64_t group, Range k, Range c, int64_t slot,
                               bool accumulate) const {
      const float* const shares = profile_.shares(group) + c.first;
      const std::int32_t* const live = &profile_.live_[group * profile_.inputs_ + c.first];
      for_vectors(k.count, [&](int64_t first, auto lanes) INLINE_LAMBDA {
        float* const sums = sums_.data() + slot * kinds_ * pitch_ + group * filters_ + k.first + first;
        const auto write = [&](int64_t kind, Vec value) INLINE_LAMBDA {
          store(sums + kind * pitch_, accumulate ? value + load(sums + kind * pitch_, lanes) : value, lanes);
        };
        const float* row = packed + first;
        // A few weights tell that a filter is not one of whole numbers.
        Vec fractions{};
        for (int64_t i = 0; i < std::min(profile_.taps_ * c.count, kFewestInSet); i++)
          fractions += fraction_of(load(row + i * width));
        write(kFractions, fractions);
        Vec squares{};
        Ints zeros{};
        for (int64_t set = 0; set < profile_.sets_; set++) {
          Vec logarithms{}, set_squares{};
          for (int64_t tap = 0; tap < profile_.taps_in(set); tap++) {
            for (int64_t j = 0; j < c.count; j++, row += width) {
              const Vec weight = abs(load(row)), scaled = weight * kWeightPrescale;
              logarithms += logarithm(weight) * shares[j];
              set_squares += scaled * scaled;
              zeros = Ints(weight) == 0 ? zeros + live[j] : zeros;
            }
          }
          write(kLogarithms + set, logarithms);
          squares += set_squares;
        }
        write(kSquares, squares);
        write(kZeros, __builtin_convertvector(zeros, Vec));
      });
    }

    // Among filters `k`, the largest ratio of a filter's root mean square to its level at its weakest tap. The level is
    // a geometric mean, which a few large weights cannot lift. The ratio is infinite if weights are masked, whole
    // numbers or not finite. A zero or two come by chance, and a filter or a channel of zeros does no harm.
    [[gnu::noinline]] float penalty(int64_t group, Range k, Range slots) const {
      constexpr float kMeanOverGeometricMean = 1.5f;  // of a normal variable's magnitude
      const auto [total_share, typical_share] = profile_.totals_[group];
      Vec worst{}, all_zeros{};
      for_vectors(k.count, [&](int64_t first, auto lanes) INLINE_LAMBDA {
        const auto sum_of = [&](int64_t kind) INLINE_LAMBDA {
          const float* const sums = sums_.data() + kind * pitch_ + group * filters_ + k.first + first;
          Vec sum{};
          for (int64_t slot = slots.first; slot < slots.end(); slot++)
            sum += load(sums + slot * kinds_ * pitch_, lanes);
          return sum;
        };
        Vec lowest = splat(logarithm(splat(kInfinity))[0]);
        for (int64_t set = 0; set < profile_.sets_; set++)
          lowest = min(sum_of(kLogarithms + set) / (total_share * profile_.taps_in(set)), lowest);
        const Vec level = Vec(__builtin_convertvector(lowest, Ints)) * (kMeanOverGeometricMean / typical_share);
        const Vec squares = sum_of(kSquares), zeros = squares == 0.f ? Vec{} : sum_of(kZeros);
        const Vec ratio =
            sqrt(squares / static_cast<float>(profile_.inputs_ * profile_.taps_)) / kWeightPrescale / level;
        const auto is_fit = ratio < kInfinity && zeros < 3.f && sum_of(kFractions) > 0.f;
        worst = max(squares == 0.f ? Vec{} : is_fit ? ratio : splat(kInfinity), worst);
        all_zeros += zeros;
      });
      return total(all_zeros)[0] > 2 + k.count / 4 ? kInfinity : largest(worst);
    }

   private:
    enum Kind { kSquares, kZeros, kFractions, kLogarithms };
    static constexpr float kWeightPrescale = 0x1p30f;  // which keeps the squares of 1e-28 to 1e8 in range

    const WeightProfile& profile_;
    const int64_t filters_, kinds_ = kLogarithms + profile_.sets_, pitch_;
    const Scratch sums_;  // [slot][kind][group][filter]
  };

  int64_t filters() const { return results_; }  // of one group

  // Between 0 and 1, which stands for the mean of the group's channels or more.
  const float* shares(int64_t group) const { return &shares_[group * inputs_]; }

  // The penalty of the sampled filters. It is infinite for small whole numbers too: users count on those to be exact.
  float sampled_penalty = kInfinity;

  // In trained networks, the worst filter of a panel has about a quarter more than the worst of the sample.
  float likely_penalty() const { return sampled_penalty * (results_ > kSampledFilters ? 1.25f : 1); }

 private:
  static constexpr int64_t kSampledFilters = 16, kPiece = 64;  // the second is the channels that a task samples
  static constexpr int64_t kFewestInSet = 16;                  // weights whose geometric mean is steady to a third

  // A float's bits are a linear function of its logarithm, to within 6%.
  ALWAYS_INLINE static Vec logarithm(Vec magnitude) { return __builtin_convertvector(Ints(magnitude), Vec); }

  // With few channels, neighbouring taps are judged together.
  int64_t taps_in(int64_t set) const { return set + 1 < sets_ ? set_taps_ : taps_ - set * set_taps_; }

  // Packs evenly spaced filters and adds up each channel's magnitudes. Returns whether any has more than five digits.
  bool sample(int64_t group, Range c, int64_t filters, float* packed) {
    const WeightPanel all = filters_of(conv_, group, {0, results_}, c);
    Weights weights = all.weights;
    weights.data = static_cast<char*>(weights.data) + all.lanes.first * weights.k_stride * bytes_of(weights.dtype);
    if (weights.k_stride > 1) weights.k_stride *= results_ / filters;
    const int64_t width = round_up(filters, kLanes);
    pack_panel(weights, taps_, {0, filters}, c, packed, width);
    Bits digits{};
    for (int64_t j = 0; j < c.count; j++) {
      Vec sum{};
      for (int64_t tap = 0; tap < taps_; tap++) {
        for (int64_t i = 0; i < width; i += kLanes) {
          const Vec weight = load(packed + (tap * c.count + j) * width + i);
          sum += abs(weight);
          digits |= Bits(weight);
        }
      }
      shares_[group * inputs_ + c.first + j] = total(sum)[0];
    }
    return any_lane(digits & 0x7ffff);
  }

  void normalize(int64_t group) {
    const std::span of_group(&shares_[group * inputs_], inputs_);
    const float mean = std::reduce(of_group.begin(), of_group.end()) / inputs_;
    double sum = 0, logarithms = 0;
    for (int64_t c = 0; c < inputs_; c++) {
      of_group[c] = of_group[c] < mean ? of_group[c] / mean : 1;
      live_[group * inputs_ + c] = of_group[c] > 0;
      sum += of_group[c];
      logarithms += 1.0 * of_group[c] * std::bit_cast<std::int32_t>(of_group[c]);
    }
    totals_[group] = {sum, std::bit_cast<float>(static_cast<std::int32_t>(logarithms / sum))};
  }

  const Convolution& conv_;
  const int64_t inputs_ = conv_.input().channels / conv_.groups, results_ = conv_.result.channels / conv_.groups;
  const int64_t taps_ = volume(conv_.window.kernel);
  const int64_t set_taps_ = ceil_div(kFewestInSet, inputs_), sets_ = std::max<int64_t>(taps_ / set_taps_, 1);
  std::vector<float> shares_ = std::vector<float>(conv_.groups * inputs_ + kChannelSlack);
  std::vector<std::int32_t> live_ = std::vector<std::int32_t>(shares_.size());
  // Of each group's shares: their sum, and their geometric mean weighted by themselves.
  std::vector<std::pair<float, float>> totals_ = std::vector<std::pair<float, float>>(conv_.groups);
};

}  // namespace mkldnn_ext::kernels::TIER
