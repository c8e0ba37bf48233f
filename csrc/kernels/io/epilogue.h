// The last step of every convolution that writes an image. It takes results from a small f32 block, and adds the bias,
// does the work of a neighbouring norm or activation while the values are at hand, rounds and stores.
#pragma once

#include "kernels/io/boxes.h"
#include "kernels/io/moments.h"

namespace mkldnn_ext::kernels::TIER {

constexpr Registers kRegisters{kLanes, TIER_REGISTERS};
constexpr int kPanel = kRegisters.panel(), kPanelVectors = kPanel / kLanes;

// Takes rows of a microkernel's results, which are kPanel apart, and may change them. `rows` says where each belongs.
struct RowConsumer {
  virtual void take(float* values, const int64_t* rows, int64_t count) = 0;
};

// One pass's image and what is fused into writing it. Sums are kept for each box and added in a fixed order.
class Epilogue {
 public:
  // `single_samples` says that no box spans two samples.
  Epilogue(const Convolution& conv, int64_t boxes, bool single_samples, bool may_differentiate = true)
      : to(conv.result),
        bias(conv.bias),
        // A layer beside a norm is in training, whose steps touch far more memory than the caches hold.
        streamed(streams(to, /*is_cold=*/conv.moments || conv.fused)),
        fused(may_differentiate && conv.fused && (single_samples || !conv.fused->x.sample_stride) ? &conv.fused->x
                                                                                                  : nullptr),
        residual(fused && conv.fused->residual ? &*conv.fused->residual : nullptr),
        measures(conv.moments != nullptr),
        conv_(conv),
        sets_(single_samples ? to.batch : 1),
        pitch_(round_up(to.channels, 16) + 16),
        boxes_(fused || measures ? boxes : 0),
        sums_(std::ssize(boxes_) * 3 * pitch_) {}

  // Whether a microkernel can do without a PanelWriter.
  bool is_plain() const { return to.dtype == Dtype::f32 && !fused && !measures; }

  bool has_sums() const { return !boxes_.empty(); }

  // Lists what writing a box, or a box's number, will touch. A store that misses the cache holds up the core as a load
  // does.
  void look_ahead(const Boxes& boxes, const auto& box, Range channels, Lookahead& ahead) const {
    if (fused) boxes.look_ahead({*fused}, box, channels, ahead);
    if (residual) boxes.look_ahead({residual->skip_gradient}, box, channels, ahead);
    if (residual) boxes.look_ahead({residual->norm_input}, box, channels, ahead);
    if (!streamed) boxes.look_ahead({to}, box, channels, ahead);
  }

  // Hands the sums to the convolution's caller.
  void finish() const {
    if (boxes_.empty()) return;
    const int64_t channels = to.channels, slices = ceil_div(channels, kSlice),
                  sets = fused && !fused->sample_stride ? 1 : sets_;
    const auto set_of = [&](int64_t box) { return sets > 1 ? boxes_[box].sample : 0; };
    std::vector<int64_t> order(boxes_.size());
    std::iota(order.begin(), order.end(), 0);
    if (!std::ranges::is_sorted(order, {}, set_of)) std::ranges::stable_sort(order, {}, set_of);

    // Each slice of each set is added up in parts, if it has many boxes and there are threads to spare.
    const int64_t threads = threads_for(6.0 * boxes_.size() * channels), totals = sets * slices;
    const int64_t parts = std::max<int64_t>(std::min(ceil_div(threads, totals), std::ssize(boxes_) / sets / 16), 1);
    std::vector<std::optional<Totals>> partial(totals * parts);
    const auto write = [&](int64_t index, float*) {
      const int64_t set = index / slices;
      const Range slice = piece(channels, kSlice, index % slices);
      Totals& all = *partial[index * parts];
      for (int64_t part = 1; part < parts; part++) all.add(*partial[index * parts + part]);
      if (measures) all.moments.write(*conv_.moments, set * channels + slice.first);
      for (int64_t i = 0; fused && i < kSums; i++)
        std::copy_n(all.sums[i], slice.count, &conv_.fused->sums[(set * kSums + i) * channels + slice.first]);
    };
    if (measures) *conv_.moments = {std::vector<double>(sets * channels), std::vector<double>(sets * channels)};
    if (fused) conv_.fused->sums.resize(sets * kSums * channels);
    parallel_tasks(threads, totals * parts, 0, [&](int64_t task, float*) {
      const Range slice = piece(channels, kSlice, task / parts % slices);
      const auto boxes = std::ranges::equal_range(order, task / parts / slices, {}, set_of);
      const Range run = share(boxes.size(), parts, task % parts);
      Totals& total = partial[task].emplace(MomentSums(measures ? slice.count : 0));
      for (const int64_t box : std::span(boxes).subspan(run.first, run.count)) {
        if (boxes_[box].rows == 0) continue;
        const float* sums = sums_of(box) + slice.first;
        if (measures) total.moments.add(sums, pitch_, boxes_[box].rows);
        for (int64_t i = 0; fused && i < kSums; i++) {
          for (int64_t c = 0; c < slice.count; c++) total.sums[i][c] += sums[i * pitch_ + c];
        }
      }
      if (parts == 1) write(task, nullptr);
    });
    if (parts > 1) parallel_tasks(threads_for(200.0 * totals * parts), totals, 0, write);
  }

  const Image& to;
  const float* const bias;
  const bool streamed;
  const FastCase* const fused;
  const FusedBackward::Residual* const residual;
  const bool measures;

 private:
  friend class PanelWriter;
  static constexpr int64_t kSlice = 32;  // channels that one task adds up
  struct Filled {
    int64_t sample = 0, rows = 0;
  };

  struct Totals {
    MomentSums moments;
    double sums[kSums][kSlice] = {};

    void add(const Totals& other) {
      moments.add(other.moments, 0);
      for (int i = 0; i < kSums; i++) std::ranges::transform(sums[i], other.sums[i], sums[i], std::plus());
    }
  };

  float* sums_of(int64_t box) const { return sums_.data() + box * 3 * pitch_; }

  const Convolution& conv_;
  const int64_t sets_, pitch_;
  mutable std::vector<Filled> boxes_;
  const Scratch sums_;
};

// Writes at most one panel's channels of one box. Rows are given as offsets into the image.
class PanelWriter final : public RowConsumer {
 public:
  PanelWriter(const Epilogue& of, int64_t box, int64_t sample, Range panel)
      : epilogue(of),
        channels(panel),
        box_(box),
        sample_(sample),
        streamed_(epilogue.streamed && (channels.first | channels.count) * bytes_of(epilogue.to.dtype) % 64 == 0) {}

  void take(float* values, const int64_t* rows, int64_t count) override { take(values, 0, rows, count); }

  [[gnu::noinline]] void take(float* values, int64_t base, const int64_t* rows, int64_t count) {
    base += channels.first;
    with_type(epilogue.to.dtype, [&]<class T>(T) {
      if (epilogue.fused) {
        with_activator(epilogue.fused->act.kind, [&]<class A>(std::type_identity<A>) {
          epilogue.residual ? differentiate<A, T, true>(values, base, rows, count)
                            : differentiate<A, T, false>(values, base, rows, count);
        });
      } else if (epilogue.measures || epilogue.bias) {
        measure<T>(values, count, epilogue.bias);
      }
      T* const to = static_cast<T*>(epilogue.to.data) + base;
      const bool streamed = streamed_;
      if (const int64_t width = channels.count; width == kPanel) {
        for (int64_t i = 0; i < count; i++) store_row(values + i * kPanel, to + rows[i], kPanel, streamed);
      } else {
        for (int64_t i = 0; i < count; i++) store_row(values + i * kPanel, to + rows[i], width, streamed);
      }
    });
    rows_ += count;
  }

  // These two are for a kernel that stores by itself. It gives the same rows for each vector of channels in turn.
  template <class T>
  [[gnu::noinline]] void measure_vector(int64_t channel, const float* values, int64_t rows) {
    if (epilogue.measures) add_moments<T, kLanes>(channel - channels.first, values, rows, rows_ == 0);
    if (channel + kLanes >= channels.end()) rows_ += rows;
  }

  ALWAYS_INLINE void add_gradient_sums(int64_t channel, Vec sum, Vec centred, int64_t rows) {
    add_to(sums_ + kSumOut * kPanel + channel - channels.first, sum);
    add_to(sums_ + kSumOutTimesCentred * kPanel + channel - channels.first, centred);
    if (channel + kLanes >= channels.end()) rows_ += rows;
  }

  void finish() {
    if (!epilogue.has_sums()) return;
    if (epilogue.measures && rows_) recentre();
    for (int i = 0; i < 3; i++)
      convert(sums_ + i * kPanel, epilogue.sums_of(box_) + i * epilogue.pitch_ + channels.first, channels.count);
    if (channels.first == 0) epilogue.boxes_[box_] = {sample_, rows_};
  }

  const Epilogue& epilogue;
  const Range channels;

 private:
  // Moves the pivot to the mean. The sum of the distances is then small, and f32 holds it with what rounding had lost.
  void recentre() {
    const double rows = rows_;
    for (int64_t c = 0; c < round_up(channels.count, kLanes); c++) {
      const double sum = static_cast<double>(sums_[kPanel + c]) + lost_[c], before = sums_[c];
      sums_[c] = before + sum * (1 / rows);
      const double moved = sums_[c] - before;
      sums_[kPanel + c] = sum - rows * moved;
      sums_[2 * kPanel + c] -= moved * (2 * sum - rows * moved);
    }
  }

  // The moments are those of the rounded values. A norm would magnify the difference where a channel is nearly
  // constant.
  template <class T>
  ALWAYS_INLINE void measure(float* values, int64_t count, const float* biases) {
    for (int64_t c = 0; c < channels.count; c += kLanes) {
      float* const column = values + c;
      if (biases) {
        const Vec bias = load(biases + channels.first + c);
        for (int64_t i = 0; i < count; i++) add_to(column + i * kPanel, bias);
      }
      if (epilogue.measures) add_moments<T, kPanel>(c, column, count, rows_ == 0);
    }
  }

  // Of the vector of channels that begins at `lane`, whose rows are that far apart.
  template <class T, int Pitch>
  ALWAYS_INLINE void add_moments(int64_t lane, const float* values, int64_t count, bool is_first) {
    const auto row = [&](int64_t i) INLINE_LAMBDA { return as_stored<T>(load(values + i * Pitch)); };
    if (is_first) store(sums_ + lane, pivot_of(std::min<int64_t>(count, kPivotRows), row));
    const Vec pivot = load(sums_ + lane);
    Vec sums[2][2] = {};  // two sets, to hide the latency of long runs
    const auto add = [&](int set, int64_t i) INLINE_LAMBDA {
      const Vec distance = row(i) - pivot;
      sums[set][0] += distance;
      sums[set][1] += distance * distance;
    };
    for (int64_t i = 1; i < count; i += 2) {
      add(0, i - 1);
      add(1, i);
    }
    if (count % 2) add(0, count - 1);
    const Vec distances = sums[0][0] + sums[1][0], squares = sums[0][1] + sums[1][1];
    const Vec before = load(sums_ + kPanel + lane), after = before + distances;
    store(sums_ + kPanel + lane, after);
    add_to(lost_ + lane, distances - (after - before));
    add_to(sums_ + 2 * kPanel + lane, squares);
  }

  // A whole panel goes row by row, since the lines of one column may all fall into one set of the first cache. An
  // activation with an exponential has too few registers for that, and does not wait for the cache anyway.
  template <class A, class T, bool IsResidual>
  [[gnu::noinline]] void differentiate(float* values, int64_t base, const int64_t* rows, int64_t count) {
    if (!has_exponential(A::kKind) && channels.count == kPanel)
      return differentiate_vectors<A, T, IsResidual, kPanelVectors>(values, base, rows, count, 0, Whole{});
    for_vectors(channels.count, [&](int64_t c, auto lanes) INLINE_LAMBDA {
      differentiate_vectors<A, T, IsResidual, 1>(values, base, rows, count, c, lanes);
    });
  }

  template <class A, class T, bool IsResidual, int Vectors>
  ALWAYS_INLINE void differentiate_vectors(float* values, int64_t base, const int64_t* rows, int64_t count,
                                           int64_t first, auto lanes) {
    const auto start_of = [&](const Image& image)
                              INLINE_LAMBDA { return static_cast<const T*>(image.data) + base + first; };
    const T* const x = start_of(*epilogue.fused);
    const T* const skip = IsResidual ? start_of(epilogue.residual->skip_gradient) : nullptr;
    const T* const norm_input = IsResidual ? start_of(epilogue.residual->norm_input) : x;
    struct Column {
      A act;
      Normalizer<T> norm;
      Vec centre, sum = {}, centred = {};
    };
    const auto column_at = [&](int64_t channel) INLINE_LAMBDA {
      const Normalizer<T> norm(*epilogue.fused, sample_, channel);
      return Column{A(epilogue.fused->act, channel), norm,
                    IsResidual ? load(epilogue.residual->centre + channel) : norm.mean};
    };
    [&]<int... V>(std::integer_sequence<int, V...>) INLINE_LAMBDA {
      Column columns[]{column_at(channels.first + first + V * kLanes)...};
      for (int64_t i = 0; i < count; i++) {
        const int64_t row = rows[i];
        UNROLL for (int v = 0; v < Vectors; v++) {
          auto& [act, norm, centre, sum, centred] = columns[v];
          float* const value = values + i * kPanel + first + v * kLanes;
          const int64_t at = row + v * kLanes;
          const Vec input = load(x + at, lanes);
          const Vec result = IsResidual ? as_stored<T>(load(value)) + load(skip + at, lanes) : load(value);
          const Vec grad = differentiated(act, norm, input, result);
          store(value, grad);
          sum += grad;
          centred += grad * ((IsResidual ? load(norm_input + at, lanes) : input) - centre);
        }
      }
      UNROLL for (int v = 0; v < Vectors; v++) {
        add_to(sums_ + kSumOut * kPanel + first + v * kLanes, columns[v].sum);
        add_to(sums_ + kSumOutTimesCentred * kPanel + first + v * kLanes, columns[v].centred);
      }
    }(std::make_integer_sequence<int, Vectors>{});
  }

  const int64_t box_, sample_;
  const bool streamed_;
  int64_t rows_ = 0;
  alignas(64) float sums_[3 * kPanel] = {}, lost_[kPanel] = {};
};

}  // namespace mkldnn_ext::kernels::TIER
