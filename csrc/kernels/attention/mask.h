// Applies a mask and `is_causal` to one head's blocks of scores. The mask is laid out [query][key], and the scores
// [key][query]. So a block of the mask is first read as it lies, to find the keys that it removes for every query. It
// is transposed and added only if it changes a score of the other keys.
#pragma once

#include "kernels/io/transpose.h"
#include "kernels/simd/math.h"

namespace mkldnn_ext::kernels::TIER {

// A block of scores is about as large as the L1 cache. It is laid out [key][query], with rows `kPitch` apart.
struct ScoreBlock {
  // Queries are cut into blocks of 64, which is the microkernel's widest panel. The last
  // block takes in a remainder of up to 16.
  static constexpr int64_t kUsualQueries = 64, kQueries = 80;
  // Blocks of keys are multiples of the 6 rows that the microkernel computes at once.
  static constexpr int64_t kKeyUnit = 6, kKeys = 96;
  static constexpr int64_t kPitch = odd_lines(kQueries);
  static constexpr int64_t kFloats = kKeys * kPitch;

  Range queries, keys;
  bool adds_mask = false;
};

class ScoreMask {
 public:
  ScoreMask(const Attention& attention, int64_t sample, int64_t head)
      : attention_(attention), sample_(sample), head_(head) {}

  // Returns the keys up to the last that `is_causal` lets some query see. Neither this nor `visible_part` separates a
  // pair of keys, which is one word in a bf16 product.
  Range past_keys(Range queries, bool may_skip) const {
    return {0, may_skip && attention_.causal != Causal::no ? std::min(round_up(queries.end(), 2), attention_.keys)
                                                           : attention_.keys};
  }

  // If it `may_skip`, leaves out the keys at both ends of a block that the mask removes for every query.
  ScoreBlock visible_part(Range queries, Range keys, bool may_skip) const {
    if (!attention_.mask.data) return {queries, keys};
    // For each key: whether any query sees it, and whether the mask changes any of its scores.
    alignas(64) float is_seen[ScoreBlock::kKeys], is_changed[ScoreBlock::kKeys];
    with_rows(queries, keys, [&](const auto* first, int64_t step) {
      const int64_t rows = step == 0 ? 1 : queries.count;
      for_vectors(keys.count, [&](int64_t k, auto lanes) INLINE_LAMBDA {
        Vec seen{}, changed{};
        for (int64_t q = 0; q < rows; q++) {
          const Vec term = load(first + q * step + k, lanes);
          seen = term != -kInfinity ? splat(1) : seen;
          changed = term != 0.f ? splat(1) : changed;
        }
        store(is_seen + k, seen);
        store(is_changed + k, changed);
      });
    });
    int64_t first = 0, end = keys.count;
    while (may_skip && end > 0 && !is_seen[end - 1]) end--;
    while (may_skip && first < end && !is_seen[first]) first++;
    first -= first % 2;
    end = std::min(round_up(end, 2), keys.count);
    const bool adds_mask = std::find(is_changed + first, is_changed + end, 1.f) != is_changed + end;
    return {queries, {keys.first + first, end - first}, adds_mask};
  }

  // Turns a block of products of keys and queries into masked scores, except for a factor, which it returns. A block
  // that no mask changes is left alone, and its factor is the scale. `mask_scratch` has the size of a block.
  float apply(const ScoreBlock& block, float* scores, float* mask_scratch) const {
    const Range queries = block.queries, keys = block.keys;
    const bool has_future = attention_.causal != Causal::no && keys.end() - 1 > queries.first;
    if (!block.adds_mask && !has_future) return attention_.scale;
    if (block.adds_mask) stage(block, mask_scratch);
    const bool adds_mask = block.adds_mask;
    const bool overwrites = attention_.causal == Causal::overwrites;
    const Vec scale = splat(attention_.scale);
    for (int64_t k = 0; k < keys.count; k++) {
      // The first query of the block that may see this key.
      const int first_seeing = has_future ? std::clamp<int64_t>(keys.first + k - queries.first, 0, queries.count) : 0;
      for (int q = 0; q < queries.count; q += kLanes) {
        const int64_t at = k * ScoreBlock::kPitch + q;
        Vec score = as_stored<float>(load(scores + at) * scale);
        if (q < first_seeing) {
          const Vec hidden = overwrites ? splat(-kInfinity) : score - kInfinity;
          score = Ints(lane_numbers()) < first_seeing - q ? hidden : score;
        }
        if (adds_mask) score += load(mask_scratch + at);
        store(scores + at, score);
      }
    }
    return 1;
  }

 private:
  // Calls body(the block's first element in the mask, the stride between its queries).
  template <class F>
  ALWAYS_INLINE void with_rows(Range queries, Range keys, F body) const {
    with_type(attention_.mask.dtype, [&]<class T>(T) INLINE_LAMBDA {
      body(attention_.mask.row<const T>(sample_, head_, queries.first) + keys.first, attention_.mask.strides[2]);
    });
  }

  // Copies a block of the mask to [key][query].
  void stage(const ScoreBlock& block, float* to) const {
    const Range queries = block.queries, keys = block.keys;
    if (queries.count % kLanes) fill(to, 0, keys.count * ScoreBlock::kPitch);
    with_rows(queries, keys, [&](const auto* first, int64_t step) {
      transpose(
          queries.count, keys.count, [=](int64_t q) { return first + q * step; },
          [=](int64_t k) { return to + k * ScoreBlock::kPitch; });
    });
  }

  const Attention& attention_;
  const int64_t sample_, head_;
};

}  // namespace mkldnn_ext::kernels::TIER
