// dropout(softmax(scale * Q K' + mask)) V and its gradients, without ever holding all the scores. Scores are laid out
// [key][query], so the lanes are queries and the softmax needs no sums across lanes.
//
//   in parallel: samples, key heads, parts
//     stage all keys and values
//     for the part's blocks of queries, in all heads that share these keys
//       for each block of keys that the mask leaves
//         forward:  scores = K Q', update the running softmax, result += V' weights
//         backward: the weights again, the scores' gradient, and a product for each of the three gradients
#pragma once

#include "kernels/attention/mask.h"
#include "kernels/gemm/matrix_product.h"
#include "kernels/gemm/packing.h"

namespace mkldnn_ext::kernels::TIER {

// T is the type in which operands are staged and multiplied. A word of bf16 holds two neighbouring terms of a sum. So a
// matrix whose rows are summed over needs a second form, in which each word has an element from two rows.
template <class T>
class AttentionTask {
 public:
  static int64_t scratch_floats(const Attention& a) {
    const int64_t pitch = odd_lines(a.width);
    const int64_t key_matrices = 2 + kIsPaired + (a.grad_out.data ? 2 : 0);
    return (key_matrices * a.keys + (2 + kIsPaired) * kQueries) * pitch + 3 * a.width * kPitch +
           (2 + kIsPaired) * ScoreBlock::kFloats;
  }

  AttentionTask(const Attention& a, int64_t task, float* scratch)
      : a_(a),
        sample_(task / a.parts / a.key_heads),
        key_head_(task / a.parts % a.key_heads),
        part_(task % a.parts),
        free_(scratch) {
    const bool are_keys_moderate = stage_rows(a.key, key_head_, {0, a.keys}, key_);
    is_moderate_ =
        stage_rows(a.value, key_head_, {0, a.keys}, value_) && are_keys_moderate && std::abs(a.scale) < kLargestScale;
  }

  void forward() {
    const float* const value_pairs = paired_rows(value_, pitch_, a_.keys, a_.width, second_form_);
    for_queries([&](Range queries) {
      const bool may_skip = stage_queries(a_.query, queries, query_rows_, query_columns_) && is_moderate_;
      alignas(64) float tops[kQueries], sums[kQueries] = {};
      fill(tops, std::numeric_limits<float>::lowest(), kQueries);
      fill(result_, 0, a_.width * kPitch);
      for_score_blocks(queries, may_skip, [&](Range keys, Vec factor) {
        for (int64_t q = 0; q < queries.count; q += kLanes) {
          Vec top = load(tops + q), sum{};
          for (int64_t k = 0; k < keys.count; k++) top = max(top, score(scores_ + k * kPitch + q, factor));
          for_keys(keys, queries.first + q, [&, scores = scores_](int64_t row, auto dropped) INLINE_LAMBDA {
            const Vec weight = exp_or_zero(score(scores + row + q, factor) - top);
            replace(scores + row, q, dropped(weight));
            sum += weight;
          });
          // What the earlier keys gave was relative to a lower top.
          const Vec correction = exp_or_zero(load(tops + q) - top);
          store(tops + q, top);
          store(sums + q, load(sums + q) * correction + sum);
          if (keys.first) scale_results(q, correction);
        }
        const float* const weight_pairs = paired_rows(scores_, kPitch, keys.count, queries.count, block_pairs_);
        add_to_results(value_pairs, keys, weight_pairs, queries, kProduct);
      });
      for (int64_t q = 0; q < queries.count; q += kLanes) {
        const Vec sum = load(sums + q);
        const Vec inverse = sum == 0.f ? Vec{} : 1.f / sum;  // as in stock, if all scores are -inf
        scale_results(q, inverse);
        store(sums + q, inverse);
      }
      convert(tops, statistics(0) + queries.first, queries.count);
      convert(sums, statistics(1) + queries.first, queries.count);
      write_results(a_.out, queries);
    });
  }

  void backward() {
    const float* const wide_keys = widened_keys();
    float *const grad_key = take(a_.keys * pitch_), *const grad_value = take(a_.keys * pitch_);
    fill(grad_key, 0, a_.keys * pitch_);
    fill(grad_value, 0, a_.keys * pitch_);
    for_queries([&](Range queries) {
      bool may_skip = is_moderate_;
      may_skip &= stage_queries(a_.query, queries, query_rows_, query_columns_);
      may_skip &= stage_queries(a_.grad_out, queries, grad_rows_, grad_columns_);
      const float* const query_pairs = paired_rows(query_rows_, pitch_, queries.count, a_.width, query_pairs_);
      const float* const grad_pairs = paired_rows(grad_rows_, pitch_, queries.count, a_.width, grad_pairs_);
      alignas(64) float tops[kQueries] = {}, inverses[kQueries] = {}, dots[kQueries] = {};
      convert(statistics(0) + queries.first, tops, queries.count);
      convert(statistics(1) + queries.first, inverses, queries.count);
      for (int64_t q = 0; q < queries.count; q += kLanes) may_skip &= is_moderate(load(inverses + q));
      // The softmax's derivative needs each query's sum of weight * gradient. That is also the dot product of its
      // result and the result's gradient, which is known before the weights are. But only the sum itself cancels
      // exactly where one key has all the weight, so it is used if the keys are one block.
      const bool sums_weights = ScoreMask(a_, sample_, head_).past_keys(queries, may_skip).count <= kKeys;
      if (!sums_weights) dot_results(queries, dots);
      fill(result_, 0, a_.width * kPitch);
      for_score_blocks(queries, may_skip, [&](Range keys, Vec factor) {
        multiply_rows(value_, keys, grad_columns_, queries, grad_scores_);
        for (int64_t q = 0; q < queries.count; q += kLanes) {
          const Vec top = load(tops + q), inverse = load(inverses + q), scale = splat(a_.scale);
          float *const scores = scores_, *const grads = grad_scores_;
          const auto weight_in = [=](int64_t row) INLINE_LAMBDA {
            return exp_or_zero(score(scores + row + q, factor) - top) * inverse;
          };
          Vec dot = load(dots + q);
          if (sums_weights) {
            for_keys(keys, queries.first + q, [&](int64_t row, auto dropped) INLINE_LAMBDA {
              dot += weight_in(row) * dropped(load(grads + row + q));
            });
          }
          for_keys(keys, queries.first + q, [=](int64_t row, auto dropped) INLINE_LAMBDA {
            const Vec weight = weight_in(row);
            replace(scores + row, q, dropped(weight));
            store(grads + row + q, (dropped(load(grads + row + q)) - dot) * scale * weight);
          });
        }
        // A query's gradients of its scores add up to zero. Rounding them to bf16 would spoil that cancellation.
        add_to_results(wide_keys, keys, grad_scores_, queries, Product::f32);
        for (int64_t row = 0; kIsPaired && row < keys.count * kPitch; row += kPitch) {
          for (int64_t q = 0; q < queries.count; q += kLanes)
            replace(grad_scores_ + row, q, load(grad_scores_ + row + q));
        }
        add_to_rows(grad_value, keys, scores_, grad_pairs, queries);
        add_to_rows(grad_key, keys, grad_scores_, query_pairs, queries);
      });
      write_results(a_.grad_query, queries);
    });
    write_key_rows(grad_key, a_.grad_key);
    write_key_rows(grad_value, a_.grad_value);
  }

 private:
  static constexpr int64_t kQueries = ScoreBlock::kQueries, kKeys = ScoreBlock::kKeys, kPitch = ScoreBlock::kPitch;
  static constexpr bool kIsPaired = std::is_same_v<T, Bf16>;
  static constexpr Product kProduct = kIsPaired ? Product::bf16 : Product::f32;

  // In stock a NaN or an overflow spreads through a masked key, as 0 * NaN or inf - inf. So keys are skipped only if
  // all operands are below these limits, under which a scaled sum of 2^24 products stays below 2^127.
  static constexpr float kLargestOperand = 0x1p40f, kLargestScale = 0x1p23f;

  ALWAYS_INLINE static Bits immoderate_lanes(Vec v) { return ~Bits(abs(v) < kLargestOperand); }
  ALWAYS_INLINE static bool is_moderate(Vec v) { return !any_lane(immoderate_lanes(v)); }

  // It is rounded before the top score is subtracted, so that the top one gives exactly zero.
  ALWAYS_INLINE static Vec score(const float* product, Vec factor) { return as_stored<float>(load(product) * factor); }

  // Writes an operand over a row of a block. A bf16 one takes the place of floats that have been read already.
  ALWAYS_INLINE static void replace(float* row, int64_t query, Vec v) { store(reinterpret_cast<T*>(row) + query, v); }

  float* take(int64_t floats) { return std::exchange(free_, free_ + floats); }

  float* statistics(int64_t row) const { return a_.statistics.row<float>(sample_, head_, row); }

  // Calls body(queries) for this part's blocks, with `head_` set. Blocks are whole panels, and the last takes in what
  // would be too few for another. Parts take them in turn, since a causal mask makes the later ones longer.
  template <class F>
  ALWAYS_INLINE void for_queries(F body) {
    const int64_t group = a_.heads / a_.key_heads;
    int64_t turn = 0;
    for (head_ = key_head_ * group; head_ < (key_head_ + 1) * group; head_++) {
      for (Range block{0, 0}; block.end() < a_.queries; turn++) {
        block = {block.end(), a_.queries - block.end() <= kQueries ? a_.queries - block.end() : 64};
        if (turn % a_.parts == part_) body(block);
      }
    }
  }

  // Calls body(keys, factor) for each block of keys that is not skipped, with the scores divided by `factor` in
  // `scores_`.
  template <class F>
  ALWAYS_INLINE void for_score_blocks(Range queries, bool may_skip, F body) {
    const ScoreMask mask(a_, sample_, head_);
    const Range past = mask.past_keys(queries, may_skip);
    for_blocks(past, even_size(past.count, kKeys, 6), [&](Range keys) {
      const ScoreBlock block = mask.visible_part(queries, keys, may_skip);
      if (block.keys.count == 0) return;
      multiply_rows(key_, block.keys, query_columns_, queries, scores_);
      body(block.keys, splat(mask.apply(block, scores_, grad_scores_)));
    });
  }

  // Calls body(the key's row in a block, dropout as a function) for each key, and the vector of queries from `query`
  // on.
  template <class F>
  ALWAYS_INLINE void for_keys(Range keys, int64_t query, F body) const {
    const void* const bits = a_.kept_bits;
    const int64_t pitch = round_up(a_.queries, 16);
    const int64_t first = ((sample_ * a_.heads + head_) * a_.keys + keys.first) * pitch + query;
    const Vec factor = splat(1 / a_.kept);
    for (int64_t k = 0; k < keys.count && !bits; k++) body(k * kPitch, [](Vec v) INLINE_LAMBDA { return v; });
    for (int64_t k = 0; k < keys.count && bits; k++) {
      body(k * kPitch, [noise = bits_at(bits, first + k * pitch) != 0 ? factor : Vec{}](Vec v)
                           INLINE_LAMBDA { return as_stored<float>(v * noise); });
    }
  }

  // Copies rows as T, padded by zeros. Returns whether all their values are moderate.
  [[gnu::noinline]] bool stage_rows(const Heads& from, int64_t head, Range rows, float* to) const {
    Bits immoderate{};
    with_type(from.dtype, [&]<class Stored>(Stored) {
      for (int64_t i = 0; i < rows.count; i++) {
        const Stored* const source = from.row<Stored>(sample_, head, rows.first + i);
        T* const target = reinterpret_cast<T*>(to + i * pitch_);
        for_vectors(a_.width, [&](int64_t j, auto lanes) INLINE_LAMBDA {
          const Vec values = load(source + j, lanes);
          immoderate |= immoderate_lanes(values);
          store(target + j, values);
        });
      }
    });
    return !any_lane(immoderate);
  }

  // The same for a block of queries, whose words are also transposed to `columns`.
  bool stage_queries(const Heads& from, Range queries, float* rows, float* columns) const {
    const bool are_moderate = stage_rows(from, head_, queries, rows);
    const int64_t words = words_for(kProduct, a_.width);
    if (queries.count % kLanes) fill(columns, 0, words * kPitch);
    transpose_matrix(queries.count, words, rows, pitch_, columns, kPitch);
    return are_moderate;
  }

  // Returns staged rows in the form for a sum over them. For bf16 that is written to `pairs`, at the same pitch.
  static const float* paired_rows(const float* rows, int64_t pitch, int64_t count, int64_t width, float* pairs) {
    if (!kIsPaired) return rows;
    const auto row = [&](int64_t i) { return i < count ? reinterpret_cast<const Bf16*>(rows + i * pitch) : nullptr; };
    for (int64_t i = 0; i < count; i += 2) interleave(row(i), row(i + 1), pairs + i / 2 * pitch, width);
    return pairs;
  }

  // Returns the staged keys in f32.
  const float* widened_keys() const {
    if (!kIsPaired) return key_;
    for (int64_t row = 0; row < a_.keys * pitch_; row += pitch_)
      convert(reinterpret_cast<const T*>(key_ + row), second_form_ + row, a_.width);
    return second_form_;
  }

  // Writes the dot product of each query's result with its staged gradient.
  void dot_results(Range queries, float* dots) const {
    with_type(a_.out.dtype, [&]<class Stored>(Stored) {
      for (int64_t q = 0; q < queries.count; q++) {
        const Stored* const out = a_.out.row<Stored>(sample_, head_, queries.first + q);
        const T* const grad = reinterpret_cast<const T*>(grad_rows_ + q * pitch_);
        Vec dot{};
        for_vectors(a_.width,
                    [&](int64_t j, auto lanes) INLINE_LAMBDA { dot += load(out + j, lanes) * load(grad + j); });
        dots[q] = total(dot)[0];
      }
    });
  }

  void scale_results(int64_t query, Vec factor) const {
    for (float* at = result_ + query; at < result_ + a_.width * kPitch; at += kPitch) store(at, load(at) * factor);
  }

  [[gnu::noinline]] void write_results(const Heads& to, Range queries) const {
    with_type(to.dtype, [&]<class Stored>(Stored) {
      Stored* const first = to.row<Stored>(sample_, head_, queries.first);
      transpose(
          a_.width, queries.count, [result = result_](int64_t j) { return result + j * kPitch; },
          [first, step = to.strides[2]](int64_t q) { return first + q * step; });
    });
  }

  void write_key_rows(const float* rows, const Heads& to) const {
    with_type(to.dtype, [&]<class Stored>(Stored) {
      for (int64_t k = 0; k < a_.keys; k++)
        convert(rows + k * pitch_, to.row<Stored>(sample_, key_head_ * a_.parts + part_, k), a_.width);
    });
  }

  // to[key][query] is the sum over j of rows[key][j] * columns[j][query].
  void multiply_rows(const float* rows, Range keys, const float* columns, Range queries, float* to) {
    multiply_matrices({rows + keys.first * pitch_, by_rows_.data(), 1, columns, kPitch, to, by_scores_.data(),
                       keys.count, queries.count, a_.width, /*accumulates=*/false},
                      kProduct, nothing_);
  }

  // result[j][query] gains the sum over the keys of rows[key][j] * block[key][query]. For bf16 both have paired rows.
  void add_to_results(const float* rows, Range keys, const float* block, Range queries, Product product) {
    multiply_matrices({rows + words_for(product, keys.first) * pitch_, by_one_.data(), pitch_, block, kPitch, result_,
                       by_scores_.data(), a_.width, queries.count, keys.count, /*accumulates=*/true},
                      product, nothing_);
  }

  // to[key][j] gains the sum over the queries of block[key][query] * pairs[query][j].
  void add_to_rows(float* to, Range keys, float* block, const float* pairs, Range queries) {
    // An odd query shares its word with a lane that has no query, and which may hold a NaN.
    for (int64_t k = 0; kIsPaired && queries.count % 2 && k < keys.count; k++)
      std::memset(reinterpret_cast<T*>(block + k * kPitch) + queries.count, 0, sizeof(T));
    multiply_matrices({block, by_scores_.data(), 1, pairs, pitch_, to + keys.first * pitch_, by_rows_.data(),
                       keys.count, a_.width, queries.count, /*accumulates=*/true},
                      kProduct, nothing_);
  }

  const Attention& a_;
  const int64_t sample_, key_head_, part_;
  const int64_t pitch_ = odd_lines(a_.width);  // of staged rows, in words
  int64_t head_ = 0;
  bool is_moderate_ = false;  // whether the keys, the values and the scale are
  float* free_;
  float *const key_ = take(a_.keys * pitch_), *const value_ = take(a_.keys * pitch_);
  float *const query_rows_ = take(kQueries * pitch_), *const grad_rows_ = take(kQueries * pitch_);
  float *const query_columns_ = take(a_.width * kPitch), *const grad_columns_ = take(a_.width * kPitch);
  float *const scores_ = take(ScoreBlock::kFloats), *const grad_scores_ = take(ScoreBlock::kFloats);
  float* const result_ = take(a_.width * kPitch);                  // [j][query]
  float* const second_form_ = take(kIsPaired * a_.keys * pitch_);  // the values in pairs, or the keys in f32
  float *const query_pairs_ = take(kIsPaired * kQueries / 2 * pitch_), *const grad_pairs_ =
                                                                           take(kIsPaired * kQueries / 2 * pitch_);
  float* const block_pairs_ = take(kIsPaired * ScoreBlock::kFloats);
  const std::vector<int64_t> by_one_ = multiples(a_.width, 1), by_rows_ = multiples(kKeys, pitch_),
                             by_scores_ = multiples(std::max(kKeys, a_.width), kPitch);
  Lookahead nothing_;
};

template <class T>
void attend_in(const Attention& a) {
  const int64_t threads = threads_for(0.1 * a.samples * a.heads * a.queries * a.keys * a.width);
  parallel_tasks(threads, a.samples * a.key_heads * a.parts, AttentionTask<T>::scratch_floats(a),
                 [&](int64_t index, float* scratch) {
                   AttentionTask<T> task(a, index, scratch);
                   a.grad_out.data ? task.backward() : task.forward();
                 });
}

inline void attend(const Attention& a) {
  product_for(a.query.dtype) == Product::bf16 ? attend_in<Bf16>(a) : attend_in<float>(a);
}

}  // namespace mkldnn_ext::kernels::TIER
