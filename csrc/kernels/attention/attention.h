// dropout(softmax(scale * Q K')) V and its gradients, without ever holding all the scores. A task is one head. Scores
// are laid out [key][query], so the lanes are queries and the softmax needs no sums across lanes.
#pragma once

#include "kernels/gemm/microkernel.h"
#include "kernels/io/transpose.h"

namespace mkldnn_ext::kernels::TIER {

class AttentionHead {
 public:
  static int64_t scratch_floats(const Attention& a) {
    const int64_t pitch = odd_lines(a.width);
    return ((a.grad_out.data ? 4 : 2) * a.keys + 2 * kQueries) * pitch + (3 * a.width + 2 * kKeys) * kPitch;
  }

  AttentionHead(const Attention& a, int64_t index, float* scratch) : a_(a), index_(index), free_(scratch) {
    copy_rows(a.key, {0, a.keys}, key_), copy_rows(a.value, {0, a.keys}, value_);
  }

  void forward() {
    for_queries([&](Range queries) {
      copy_columns(a_.query, queries, query_columns_, a_.scale);
      alignas(64) float tops[kQueries], sums[kQueries] = {};
      fill(tops, std::numeric_limits<float>::lowest(), kQueries), fill(result_, 0, a_.width * kPitch);
      for_blocks({0, a_.keys}, even_size(a_.keys, kKeys, 6), [&](Range keys) {
        multiply_rows(key_, keys, query_columns_, queries, scores_);
        for (int64_t q = 0; q < queries.count; q += kLanes) {
          Vec top = load(tops + q), sum{};
          for (int64_t k = 0; k < keys.count; k++) top = max(top, load(scores_ + k * kPitch + q));
          for_keys(keys, queries.first + q, [&, scores = scores_ + q](int64_t at, auto dropped) INLINE_LAMBDA {
            const Vec weight = exp_or_zero(load(scores + at) - top);
            store(scores + at, dropped(weight)), sum += weight;
          });
          // What the earlier keys gave was relative to a lower top.
          const Vec factor = exp_or_zero(load(tops + q) - top);
          store(tops + q, top), store(sums + q, load(sums + q) * factor + sum);
          if (keys.first) scale_results(q, factor);
        }
        add_to_results(value_, keys, scores_, queries);
      });
      for (int64_t q = 0; q < queries.count; q += kLanes) {
        const Vec sum = load(sums + q),
                  inverse = sum == 0.f ? Vec{} : 1.f / sum;  // as in stock, if all scores are -inf
        scale_results(q, inverse), store(sums + q, inverse);
      }
      convert(tops, row(a_.statistics, 0) + queries.first, queries.count);
      convert(sums, row(a_.statistics, 1) + queries.first, queries.count);
      write_results(a_.out, queries);
    });
  }

  void backward() {
    float *const grad_key = take(a_.keys * pitch_), *const grad_value = take(a_.keys * pitch_);
    fill(grad_key, 0, a_.keys * pitch_), fill(grad_value, 0, a_.keys * pitch_);
    for_queries([&](Range queries) {
      copy_rows(a_.query, queries, query_rows_), copy_columns(a_.query, queries, query_columns_, a_.scale);
      copy_rows(a_.grad_out, queries, grad_rows_), copy_columns(a_.grad_out, queries, grad_columns_, 1);
      alignas(64) float tops[kQueries] = {}, inverses[kQueries] = {}, dots[kQueries] = {};
      convert(row(a_.statistics, 0) + queries.first, tops, queries.count);
      convert(row(a_.statistics, 1) + queries.first, inverses, queries.count);
      // The softmax's derivative needs each query's sum of weight * gradient. That is also the dot product of its
      // result and the result's gradient, which is known before the weights are. But only the sum itself cancels
      // exactly where one key has all the weight, so it is used if the keys are one block.
      const bool sums_weights = a_.keys <= kKeys;
      for (int64_t q = 0; q < queries.count && !sums_weights; q++) {
        const float* const out = row(a_.out, queries.first + q);
        Vec dot{};
        for_vectors(a_.width, [&](int64_t i, auto lanes)
                                  INLINE_LAMBDA { dot += load(out + i, lanes) * load(grad_rows_ + q * pitch_ + i); });
        dots[q] = total(dot)[0];
      }
      fill(result_, 0, a_.width * kPitch);
      for_blocks({0, a_.keys}, even_size(a_.keys, kKeys, 6), [&](Range keys) {
        multiply_rows(key_, keys, query_columns_, queries, scores_);
        multiply_rows(value_, keys, grad_columns_, queries, grad_scores_);
        for (int64_t q = 0; q < queries.count; q += kLanes) {
          const Vec top = load(tops + q), inverse = load(inverses + q), scale = splat(a_.scale);
          float *const scores = scores_ + q, *const grads = grad_scores_ + q;
          Vec dot = load(dots + q);
          if (sums_weights) {
            for_keys(keys, queries.first + q, [&](int64_t at, auto dropped) INLINE_LAMBDA {
              dot += exp_or_zero(load(scores + at) - top) * inverse * dropped(load(grads + at));
            });
          }
          for_keys(keys, queries.first + q, [=](int64_t at, auto dropped) INLINE_LAMBDA {
            const Vec weight = exp_or_zero(load(scores + at) - top) * inverse;
            store(scores + at, dropped(weight)), store(grads + at, (dropped(load(grads + at)) - dot) * scale * weight);
          });
        }
        add_to_results(key_, keys, grad_scores_, queries);
        add_to_rows(grad_value, keys, scores_, grad_rows_, queries);
        add_to_rows(grad_key, keys, grad_scores_, query_rows_, queries);
      });
      write_results(a_.grad_query, queries);
    });
    for (int64_t k = 0; k < a_.keys; k++) {
      convert(grad_key + k * pitch_, row(a_.grad_key, k), a_.width);
      convert(grad_value + k * pitch_, row(a_.grad_value, k), a_.width);
    }
  }

 private:
  // A block of scores is about as large as the L1 cache.
  static constexpr int64_t kQueries = 80, kKeys = 96, kPitch = odd_lines(kQueries);

  // Blocks of whole panels, where the last takes in what would be too few for another.
  template <class F>
  ALWAYS_INLINE void for_queries(F body) const {
    for (Range block{0, 0}; block.end() < a_.queries; body(block))
      block = {block.end(), a_.queries - block.end() <= kQueries ? a_.queries - block.end() : 64};
  }

  float* take(int64_t floats) { return std::exchange(free_, free_ + floats); }

  float* row(const Heads& of, int64_t number) const {
    return of.data + index_ / a_.heads * of.strides[0] + index_ % a_.heads * of.strides[1] + number * of.strides[2];
  }

  // Calls body(offset in the scores, dropout as a function) for each key, and the vector of queries from `query` on.
  template <class F>
  ALWAYS_INLINE void for_keys(Range keys, int64_t query, F body) const {
    const void* const bits = a_.kept_bits;
    const int64_t pitch = round_up(a_.queries, 16), first = (index_ * a_.keys + keys.first) * pitch + query;
    const Vec factor = splat(1 / a_.kept);
    for (int64_t k = 0; k < keys.count && !bits; k++) body(k * kPitch, [](Vec v) INLINE_LAMBDA { return v; });
    for (int64_t k = 0; k < keys.count && bits; k++) {
      body(k * kPitch, [noise = bits_at(bits, first + k * pitch) != 0 ? factor : Vec{}](Vec v)
                           INLINE_LAMBDA { return as_stored<float>(v * noise); });
    }
  }

  void copy_rows(const Heads& from, Range rows, float* to) const {
    for (int64_t i = 0; i < rows.count; i++, to += pitch_) {
      const float* const own = row(from, rows.first + i);
      for_vectors(a_.width, [&](int64_t j, auto lanes) INLINE_LAMBDA { store(to + j, load(own + j, lanes)); });
    }
  }

  void copy_columns(const Heads& from, Range rows, float* to, float scale) const {
    if (rows.count % kLanes) fill(to, 0, a_.width * kPitch);
    transpose(
        rows.count, a_.width,
        [first = row(from, rows.first), step = from.strides[2]](int64_t i) { return first + i * step; },
        [=](int64_t j) { return to + j * kPitch; });
    for (int64_t j = 0; j < a_.width && scale != 1; j++, to += kPitch) {
      for (int64_t q = 0; q < rows.count; q += kLanes) store(to + q, load(to + q) * scale);
    }
  }

  void scale_results(int64_t query, Vec factor) const {
    for (float* at = result_ + query; at < result_ + a_.width * kPitch; at += kPitch) store(at, load(at) * factor);
  }

  void write_results(const Heads& to, Range rows) const {
    transpose(
        a_.width, rows.count, [&](int64_t j) { return result_ + j * kPitch; },
        [first = row(to, rows.first), step = to.strides[2]](int64_t i) { return first + i * step; });
  }

  // `g` has any number of lanes.
  void multiply(Gemm g, bool accumulates) {
    static constexpr Segment kWhole{0, 0};
    g.segments = &kWhole, g.segment_count = 1, g.ahead = &nothing_, g.start_pitch = g.c_rows[1];
    for (int64_t left = g.lanes; left > 0; left -= kPanel, g.b += kPanel, g.c += kPanel) {
      g.lanes = std::min<int64_t>(left, kPanel), g.start = accumulates ? g.c : nullptr;
      gemm(g);
    }
  }

  // to[key][query] is the sum over j of rows[key][j] * columns[j][query].
  void multiply_rows(const float* rows, Range keys, const float* columns, Range queries, float* to) {
    multiply({rows + keys.first * pitch_, by_rows_.data(), 1, columns, kPitch, to, by_scores_.data(), keys.count,
              queries.count, nullptr, 0, a_.width, nullptr},
             false);
  }

  // result[j][query] gains the sum over the keys of rows[key][j] * scores[key][query].
  void add_to_results(const float* rows, Range keys, const float* scores, Range queries) {
    multiply({rows + keys.first * pitch_, by_one_.data(), pitch_, scores, kPitch, result_, by_scores_.data(), a_.width,
              queries.count, nullptr, 0, keys.count, nullptr},
             true);
  }

  // to[key][j] gains the sum over the queries of scores[key][query] * rows[query][j].
  void add_to_rows(float* to, Range keys, const float* scores, const float* rows, Range queries) {
    multiply({scores, by_scores_.data(), 1, rows, pitch_, to + keys.first * pitch_, by_rows_.data(), keys.count,
              a_.width, nullptr, 0, queries.count, nullptr},
             true);
  }

  const Attention& a_;
  const int64_t index_, pitch_ = odd_lines(a_.width);
  float* free_;
  float *const key_ = take(a_.keys * pitch_), *const value_ = take(a_.keys * pitch_);
  float *const query_rows_ = take(kQueries * pitch_), *const grad_rows_ = take(kQueries * pitch_);
  float *const query_columns_ = take(a_.width * kPitch), *const grad_columns_ = take(a_.width * kPitch);
  float *const scores_ = take(kKeys * kPitch), *const grad_scores_ = take(kKeys * kPitch);
  float* const result_ = take(a_.width * kPitch);  // [j][query]
  const std::vector<int64_t> by_one_ = multiples(a_.width, 1), by_rows_ = multiples(kKeys, pitch_),
                             by_scores_ = multiples(std::max(kKeys, a_.width), kPitch);
  Lookahead nothing_;
};

inline void attend(const Attention& a) {
  const int64_t heads = a.samples * a.heads;
  parallel_tasks(threads_for(0.1 * heads * a.queries * a.keys * a.width), heads, AttentionHead::scratch_floats(a),
                 [&](int64_t index, float* scratch) {
                   AttentionHead head(a, index, scratch);
                   a.grad_out.data ? head.backward() : head.forward();
                 });
}

}  // namespace mkldnn_ext::kernels::TIER
