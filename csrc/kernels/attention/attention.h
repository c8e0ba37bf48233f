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

// T is the type in which operands are staged and multiplied. In a bf16 product, a 32-bit word holds two neighbouring
// terms of a sum. So where a product sums over a matrix's rows, those are first interleaved in pairs.
template <class T>
class AttentionTask {
 public:
  static int64_t scratch_floats(const Attention& attention) {
    const int64_t pitch = odd_lines(attention.width);
    const int64_t key_matrices = 2 + kIsPaired + (attention.grad_out.data ? 2 : 0);
    return (key_matrices * attention.keys + (2 + kIsPaired) * kQueries) * pitch + 3 * attention.width * kPitch +
           (2 + kIsPaired) * ScoreBlock::kFloats;
  }

  AttentionTask(const Attention& attention, int64_t task, float* scratch)
      : attention_(attention),
        sample_(task / attention.parts / attention.key_heads),
        key_head_(task / attention.parts % attention.key_heads),
        part_(task % attention.parts),
        unused_scratch_(scratch) {
    const bool are_keys_moderate = stage_rows(attention.key, key_head_, {0, attention.keys}, key_);
    const bool are_values_moderate = stage_rows(attention.value, key_head_, {0, attention.keys}, value_);
    is_moderate_ = are_keys_moderate && are_values_moderate && std::abs(attention.scale) < kLargestScale;
  }

  void forward() {
    const float* const value_pairs = paired_rows(value_, pitch_, attention_.keys, attention_.width, repacked_);
    for_queries([&](Range queries) {
      const bool are_queries_moderate = stage_queries(attention_.query, queries, query_rows_, query_columns_);
      const bool may_skip = are_queries_moderate && is_moderate_;
      alignas(64) float maxima[kQueries], sums[kQueries] = {};
      fill(maxima, std::numeric_limits<float>::lowest(), kQueries);
      fill(result_, 0, attention_.width * kPitch);
      for_score_blocks(queries, may_skip, [&](Range keys, Vec factor) {
        for (int64_t q = 0; q < queries.count; q += kLanes) {
          Vec maximum = load(maxima + q);
          Vec sum{};
          for (int64_t k = 0; k < keys.count; k++) maximum = max(maximum, score(scores_ + k * kPitch + q, factor));
          for_keys(keys, queries.first + q, [&, scores = scores_](int64_t row, auto apply_dropout) INLINE_LAMBDA {
            const Vec weight = exp_or_zero(score(scores + row + q, factor) - maximum);
            store_operand(scores + row, q, apply_dropout(weight));
            sum += weight;
          });
          // The earlier keys' weights were relative to the earlier maximum.
          const Vec correction = exp_or_zero(load(maxima + q) - maximum);
          store(maxima + q, maximum);
          store(sums + q, load(sums + q) * correction + sum);
          if (keys.first) scale_results(q, correction);
        }
        const float* const weight_pairs = paired_rows(scores_, kPitch, keys.count, queries.count, block_pairs_);
        add_to_results(value_pairs, keys, weight_pairs, queries, kFormat);
      });
      for (int64_t q = 0; q < queries.count; q += kLanes) {
        const Vec sum = load(sums + q);
        const Vec inverse = sum == 0.f ? Vec{} : 1.f / sum;  // as in stock, if all scores are -inf
        scale_results(q, inverse);
        store(sums + q, inverse);
      }
      convert(maxima, statistics(0) + queries.first, queries.count);
      convert(sums, statistics(1) + queries.first, queries.count);
      write_results(attention_.out, queries);
    });
  }

  void backward() {
    const float* const wide_keys = widened_keys();
    float* const grad_key = take(attention_.keys * pitch_);
    float* const grad_value = take(attention_.keys * pitch_);
    fill(grad_key, 0, attention_.keys * pitch_);
    fill(grad_value, 0, attention_.keys * pitch_);
    for_queries([&](Range queries) {
      bool may_skip = is_moderate_;
      may_skip &= stage_queries(attention_.query, queries, query_rows_, query_columns_);
      may_skip &= stage_queries(attention_.grad_out, queries, grad_rows_, grad_columns_);
      const float* const query_pairs = paired_rows(query_rows_, pitch_, queries.count, attention_.width, query_pairs_);
      const float* const grad_pairs = paired_rows(grad_rows_, pitch_, queries.count, attention_.width, grad_pairs_);
      alignas(64) float maxima[kQueries] = {}, inverses[kQueries] = {}, dots[kQueries] = {};
      convert(statistics(0) + queries.first, maxima, queries.count);
      convert(statistics(1) + queries.first, inverses, queries.count);
      for (int64_t q = 0; q < queries.count; q += kLanes) may_skip &= is_moderate(load(inverses + q));
      // The softmax's derivative needs each query's sum of weight * gradient. That is also the dot product of its
      // result and the result's gradient, which is known before the weights are. But only the sum itself cancels
      // exactly where one key has all the weight, so it is used if the keys are one block.
      const bool keys_fit_one_block = ScoreMask(attention_, sample_, head_).past_keys(queries, may_skip).count <= kKeys;
      if (!keys_fit_one_block) dot_results(queries, dots);
      fill(result_, 0, attention_.width * kPitch);
      for_score_blocks(queries, may_skip, [&](Range keys, Vec factor) {
        multiply_rows(value_, keys, grad_columns_, queries, grad_scores_);
        for (int64_t q = 0; q < queries.count; q += kLanes) {
          const Vec maximum = load(maxima + q);
          const Vec inverse = load(inverses + q);
          const Vec scale = splat(attention_.scale);
          // Local copies of the pointers, which the compiler knows that no store changes.
          float* const scores = scores_;
          float* const grads = grad_scores_;
          const auto weight_in = [=](int64_t row) INLINE_LAMBDA {
            return exp_or_zero(score(scores + row + q, factor) - maximum) * inverse;
          };
          Vec dot = load(dots + q);
          if (keys_fit_one_block) {
            for_keys(keys, queries.first + q, [&](int64_t row, auto apply_dropout) INLINE_LAMBDA {
              dot += weight_in(row) * apply_dropout(load(grads + row + q));
            });
          }
          for_keys(keys, queries.first + q, [=](int64_t row, auto apply_dropout) INLINE_LAMBDA {
            const Vec weight = weight_in(row);
            store_operand(scores + row, q, apply_dropout(weight));
            store(grads + row + q, (apply_dropout(load(grads + row + q)) - dot) * scale * weight);
          });
        }
        // A query's gradients of its scores add up to zero. Rounding them to bf16 would spoil that cancellation.
        add_to_results(wide_keys, keys, grad_scores_, queries, Format::f32);
        for (int64_t row = 0; kIsPaired && row < keys.count * kPitch; row += kPitch) {
          for (int64_t q = 0; q < queries.count; q += kLanes)
            store_operand(grad_scores_ + row, q, load(grad_scores_ + row + q));
        }
        add_to_rows(grad_value, keys, scores_, grad_pairs, queries);
        add_to_rows(grad_key, keys, grad_scores_, query_pairs, queries);
      });
      write_results(attention_.grad_query, queries);
    });
    write_key_rows(grad_key, attention_.grad_key);
    write_key_rows(grad_value, attention_.grad_value);
  }

 private:
  static constexpr int64_t kQueries = ScoreBlock::kQueries, kKeys = ScoreBlock::kKeys, kPitch = ScoreBlock::kPitch;
  static constexpr bool kIsPaired = std::is_same_v<T, Bf16>;
  static constexpr Format kFormat = kIsPaired ? Format::bf16 : Format::f32;

  // In stock a NaN or an overflow spreads through a masked key, as 0 * NaN or inf - inf. So keys are skipped only if
  // all operands are below these limits, under which a scaled sum of 2^24 products stays below 2^127.
  static constexpr float kLargestOperand = 0x1p40f, kLargestScale = 0x1p23f;

  ALWAYS_INLINE static Bits immoderate_lanes(Vec v) { return ~Bits(abs(v) < kLargestOperand); }
  ALWAYS_INLINE static bool is_moderate(Vec v) { return !any_lane(immoderate_lanes(v)); }

  // A score is rounded before the maximum is subtracted from it, so that the largest one gives exactly zero.
  ALWAYS_INLINE static Vec score(const float* product, Vec factor) { return as_stored<float>(load(product) * factor); }

  // Overwrites part of a block's row with the next product's operand. In bf16 that covers only floats that have been
  // read.
  ALWAYS_INLINE static void store_operand(float* row, int64_t query, Vec v) {
    store(reinterpret_cast<T*>(row) + query, v);
  }

  // Returns the next so many floats of the task's scratch.
  float* take(int64_t floats) { return std::exchange(unused_scratch_, unused_scratch_ + floats); }

  float* statistics(int64_t row) const { return attention_.statistics.row<float>(sample_, head_, row); }

  // Calls body(queries) for this part's blocks, with `head_` set. The parts take the blocks in turn, since a
  // causal mask gives the later ones more keys.
  template <class F>
  ALWAYS_INLINE void for_queries(F body) {
    const int64_t group = attention_.heads / attention_.key_heads;
    int64_t block_index = 0;
    for (head_ = key_head_ * group; head_ < (key_head_ + 1) * group; head_++) {
      for (Range block{0, 0}; block.end() < attention_.queries; block_index++) {
        const int64_t remaining = attention_.queries - block.end();
        block = {block.end(), remaining <= kQueries ? remaining : ScoreBlock::kUsualQueries};
        if (block_index % attention_.parts == part_) body(block);
      }
    }
  }

  // Calls body(keys, factor) for each block of keys that is not skipped. The block's scores are then `scores_` times
  // `factor`.
  template <class F>
  ALWAYS_INLINE void for_score_blocks(Range queries, bool may_skip, F body) {
    const ScoreMask mask(attention_, sample_, head_);
    const Range past = mask.past_keys(queries, may_skip);
    for_blocks(past, even_size(past.count, kKeys, ScoreBlock::kKeyUnit), [&](Range keys) {
      const ScoreBlock block = mask.visible_part(queries, keys, may_skip);
      if (block.keys.count == 0) return;
      multiply_rows(key_, block.keys, query_columns_, queries, scores_);
      const float factor = mask.apply(block, scores_, /*mask_scratch=*/grad_scores_);
      body(block.keys, splat(factor));
    });
  }

  // Calls body(the offset of the key's row in a block, apply_dropout) for each key. The second argument is a function
  // that applies the key's dropout to the vector of queries that begins at `query`.
  template <class F>
  ALWAYS_INLINE void for_keys(Range keys, int64_t query, F body) const {
    const void* const bits = attention_.kept_bits;
    if (!bits) {
      for (int64_t k = 0; k < keys.count; k++) body(k * kPitch, [](Vec v) INLINE_LAMBDA { return v; });
      return;
    }
    const int64_t pitch = round_up(attention_.queries, 16);
    const int64_t first = ((sample_ * attention_.heads + head_) * attention_.keys + keys.first) * pitch + query;
    const Vec factor = splat(1 / attention_.keep_probability);
    for (int64_t k = 0; k < keys.count; k++) {
      const Vec noise = bits_at(bits, first + k * pitch) != 0 ? factor : Vec{};
      body(k * kPitch, [noise](Vec v) INLINE_LAMBDA { return as_stored<float>(v * noise); });
    }
  }

  // Copies rows as T, padded by zeros. Returns whether all their values are moderate.
  [[gnu::noinline]] bool stage_rows(const Heads& from, int64_t head, Range rows, float* to) const {
    Bits immoderate{};
    with_type(from.dtype, [&]<class Stored>(Stored) {
      for (int64_t i = 0; i < rows.count; i++) {
        const Stored* const source = from.row<Stored>(sample_, head, rows.first + i);
        T* const target = reinterpret_cast<T*>(to + i * pitch_);
        for_vectors(attention_.width, [&](int64_t j, auto lanes) INLINE_LAMBDA {
          const Vec values = load(source + j, lanes);
          immoderate |= immoderate_lanes(values);
          store(target + j, values);
        });
      }
    });
    return !any_lane(immoderate);
  }

  // Stages a block of queries as `stage_rows` does, and also writes its transpose, word by word, to `columns`.
  bool stage_queries(const Heads& from, Range queries, float* rows, float* columns) const {
    const bool are_moderate = stage_rows(from, head_, queries, rows);
    const int64_t words = words_for(kFormat, attention_.width);
    if (queries.count % kLanes) fill(columns, 0, words * kPitch);
    transpose_matrix(queries.count, words, rows, pitch_, columns, kPitch);
    return are_moderate;
  }

  // Returns staged rows as a product that sums over them needs them. In bf16 they are interleaved into `pairs`.
  static const float* paired_rows(const float* rows, int64_t pitch, int64_t count, int64_t width, float* pairs) {
    if (!kIsPaired) return rows;
    const auto row = [&](int64_t i) { return i < count ? reinterpret_cast<const Bf16*>(rows + i * pitch) : nullptr; };
    for (int64_t i = 0; i < count; i += 2) interleave(row(i), row(i + 1), pairs + i / 2 * pitch, width);
    return pairs;
  }

  // Returns the staged keys in f32.
  const float* widened_keys() const {
    if (!kIsPaired) return key_;
    for (int64_t row = 0; row < attention_.keys * pitch_; row += pitch_)
      convert(reinterpret_cast<const T*>(key_ + row), repacked_ + row, attention_.width);
    return repacked_;
  }

  // Writes the dot product of each query's result with its staged gradient.
  void dot_results(Range queries, float* dots) const {
    with_type(attention_.out.dtype, [&]<class Stored>(Stored) {
      for (int64_t q = 0; q < queries.count; q++) {
        const Stored* const out = attention_.out.row<Stored>(sample_, head_, queries.first + q);
        const T* const grad = reinterpret_cast<const T*>(grad_rows_ + q * pitch_);
        Vec dot{};
        for_vectors(attention_.width,
                    [&](int64_t j, auto lanes) INLINE_LAMBDA { dot += load(out + j, lanes) * load(grad + j); });
        dots[q] = total(dot)[0];
      }
    });
  }

  void scale_results(int64_t query, Vec factor) const {
    for (float* at = result_ + query; at < result_ + attention_.width * kPitch; at += kPitch)
      store(at, load(at) * factor);
  }

  [[gnu::noinline]] void write_results(const Heads& to, Range queries) const {
    with_type(to.dtype, [&]<class Stored>(Stored) {
      Stored* const first = to.row<Stored>(sample_, head_, queries.first);
      transpose(
          attention_.width, queries.count, [result = result_](int64_t j) { return result + j * kPitch; },
          [first, step = to.strides[2]](int64_t q) { return first + q * step; });
    });
  }

  void write_key_rows(const float* rows, const Heads& to) const {
    with_type(to.dtype, [&]<class Stored>(Stored) {
      for (int64_t k = 0; k < attention_.keys; k++)
        convert(rows + k * pitch_, to.row<Stored>(sample_, key_head_ * attention_.parts + part_, k), attention_.width);
    });
  }

  // to[key][query] is the sum over j of rows[key][j] * columns[j][query].
  void multiply_rows(const float* rows, Range keys, const float* columns, Range queries, float* to) {
    multiply_matrices({rows + keys.first * pitch_, staged_row_offsets_.data(), 1, columns, kPitch, to,
                       score_row_offsets_.data(), keys.count, queries.count, attention_.width, /*accumulates=*/false},
                      kFormat, no_prefetch_);
  }

  // result[j][query] gains the sum over the keys of rows[key][j] * block[key][query]. For bf16 both have paired rows.
  void add_to_results(const float* rows, Range keys, const float* block, Range queries, Format format) {
    multiply_matrices(
        {rows + words_for(format, keys.first) * pitch_, adjacent_offsets_.data(), pitch_, block, kPitch, result_,
         score_row_offsets_.data(), attention_.width, queries.count, keys.count, /*accumulates=*/true},
        format, no_prefetch_);
  }

  // to[key][j] gains the sum over the queries of block[key][query] * pairs[query][j].
  void add_to_rows(float* to, Range keys, float* block, const float* pairs, Range queries) {
    // If the count is odd, the last query shares its word with an unused lane, which may hold a NaN.
    for (int64_t k = 0; kIsPaired && queries.count % 2 && k < keys.count; k++)
      std::memset(reinterpret_cast<T*>(block + k * kPitch) + queries.count, 0, sizeof(T));
    multiply_matrices({block, score_row_offsets_.data(), 1, pairs, pitch_, to + keys.first * pitch_,
                       staged_row_offsets_.data(), keys.count, attention_.width, queries.count, /*accumulates=*/true},
                      kFormat, no_prefetch_);
  }

  const Attention& attention_;
  const int64_t sample_, key_head_, part_;
  const int64_t pitch_ = odd_lines(attention_.width);  // of staged rows, in words
  int64_t head_ = 0;
  bool is_moderate_ = false;  // whether the keys, the values and the scale are all below their limits
  float* unused_scratch_;

  // Staged operands: [key][j] or [query][j], where j runs over the width of a head.
  float* const key_ = take(attention_.keys * pitch_);
  float* const value_ = take(attention_.keys * pitch_);
  float* const query_rows_ = take(kQueries * pitch_);
  float* const grad_rows_ = take(kQueries * pitch_);
  // Their transposes: [j][query].
  float* const query_columns_ = take(attention_.width * kPitch);
  float* const grad_columns_ = take(attention_.width * kPitch);
  // [key][query]
  float* const scores_ = take(ScoreBlock::kFloats);
  float* const grad_scores_ = take(ScoreBlock::kFloats);
  // [j][query]: the output in the forward pass, and the queries' gradient in the backward pass.
  float* const result_ = take(attention_.width * kPitch);
  // For bf16 alone. The first holds the paired values in the forward pass, and the keys in f32 in the backward pass.
  float* const repacked_ = take(kIsPaired * attention_.keys * pitch_);
  float* const query_pairs_ = take(kIsPaired * kQueries / 2 * pitch_);
  float* const grad_pairs_ = take(kIsPaired * kQueries / 2 * pitch_);
  float* const block_pairs_ = take(kIsPaired * ScoreBlock::kFloats);

  // The microkernel takes the rows of a matrix as a list of offsets.
  const std::vector<int64_t> adjacent_offsets_ = multiples(attention_.width, 1);
  const std::vector<int64_t> staged_row_offsets_ = multiples(kKeys, pitch_);
  const std::vector<int64_t> score_row_offsets_ = multiples(std::max(kKeys, attention_.width), kPitch);
  Lookahead no_prefetch_;
};

template <class T>
void attend_in(const Attention& attention) {
  const int64_t threads =
      threads_for(0.1 * attention.samples * attention.heads * attention.queries * attention.keys * attention.width);
  const int64_t tasks = attention.samples * attention.key_heads * attention.parts;
  parallel_tasks(threads, tasks, AttentionTask<T>::scratch_floats(attention), [&](int64_t index, float* scratch) {
    AttentionTask<T> task(attention, index, scratch);
    if (attention.grad_out.data) {
      task.backward();
    } else {
      task.forward();
    }
  });
}

inline void attend(const Attention& attention) {
  if (format_for(attention.query.dtype) == Format::bf16) {
    attend_in<Bf16>(attention);
  } else {
    attend_in<float>(attention);
  }
}

}  // namespace mkldnn_ext::kernels::TIER
