// The last step of every convolution that writes an image. It takes results from a small f32 block, and adds the bias,
// does the work of a neighbouring norm or activation while the values are at hand, rounds and stores.
#pragma once

#include "kernels/boxes.h"
#include "kernels/moments.h"

namespace mkldnn_ext::kernels::TIER {

// A panel is the block of result channels that one microkernel call holds in registers.
constexpr int kPanelVectors = TIER_REGISTERS / 8;
constexpr int kPanel = kPanelVectors * kLanes;

// Takes rows of a microkernel's results, which are kPanel apart, and may change them. `rows` says where each belongs.
struct Taker {
  virtual void take(float* values, const int64_t* rows, int64_t count) = 0;
};

// One pass's image and what is fused into writing it. Sums are kept for each box and added in a fixed order.
class Outlet {
 public:
  // `single_samples` says that no box spans two samples.
  Outlet(const Convolution& conv, const Image& image, int64_t boxes, bool single_samples)
      : to(image),
        bias(conv.bias),
        streamed(streams(image)),
        fused(conv.fused && (single_samples || !conv.fused->x.sample_stride) ? &conv.fused->x : nullptr),
        measures(conv.moments != nullptr),
        conv_(conv),
        sets_(single_samples ? image.batch : 1),
        pitch_(round_up(image.channels, 16) + 16),
        boxes_(fused || measures ? boxes : 0),
        sums_(std::ssize(boxes_) * 3 * pitch_) {}

  // Whether a microkernel can do without a Sink.
  bool is_plain() const { return to.dtype == Dtype::f32 && !fused && !measures; }

  // Hands the sums to the convolution's caller.
  void finish() const {
    if (boxes_.empty()) return;
    const int64_t channels = to.channels, slices = ceil_div(channels, kSlice);
    if (measures) conv_.moments->mean.resize(sets_ * channels), conv_.moments->variance.resize(sets_ * channels);
    if (fused) conv_.fused->sums.resize(sets_ * kSums * channels);
    std::vector<int64_t> order(boxes_.size());
    std::iota(order.begin(), order.end(), 0);
    const auto set_of = [&](int64_t box) { return sets_ > 1 ? boxes_[box].sample : 0; };
    if (!std::ranges::is_sorted(order, {}, set_of)) std::ranges::stable_sort(order, {}, set_of);
    parallel_tasks(threads_for(2.0 * boxes_.size() * channels), sets_ * slices, 0, [&](int64_t task, float*) {
      const int64_t set = task / slices;
      const Range own = piece(channels, kSlice, task % slices);
      MomentSums moments(measures ? own.count : 0);
      for (const int64_t box : std::ranges::equal_range(order, set, {}, set_of)) {
        if (boxes_[box].rows == 0) continue;
        const float* sums = sums_of(box) + own.first;
        if (measures) moments.add(sums, pitch_, boxes_[box].rows);
        for (int64_t i = 0; fused && i < kSumSlopeGradient; i++) {
          double* const totals = &conv_.fused->sums[(set * kSums + i) * channels + own.first];
          for (int64_t c = 0; c < own.count; c++) totals[c] += sums[i * pitch_ + c];
        }
      }
      if (measures) moments.write(*conv_.moments, set * channels + own.first);
    });
    if (!fused || fused->sample_stride) return;
    std::vector<double>& sums = conv_.fused->sums;
    for (int64_t set = 1; set < sets_; set++) {
      for (int64_t i = 0; i < kSumSlopeGradient * channels; i++) sums[i] += sums[set * kSums * channels + i];
    }
    sums.resize(kSums * channels);
  }

  const Image& to;
  const float* const bias;
  const bool streamed;
  const Source* const fused;
  const bool measures;

 private:
  friend class Sink;
  static constexpr int64_t kSlice = 32;  // channels that one task adds up
  struct Filled {
    int64_t sample = 0, rows = 0;
  };

  float* sums_of(int64_t box) const { return sums_.data() + box * 3 * pitch_; }

  const Convolution& conv_;
  const int64_t sets_, pitch_;
  mutable std::vector<Filled> boxes_;
  const Scratch sums_;
};

// Writes at most one panel's channels of one box. Rows are given as offsets into the image.
class Sink final : public Taker {
 public:
  Sink(const Outlet& outlet, int64_t box, int64_t sample, Range channels)
      : outlet_(outlet),
        box_(box),
        sample_(sample),
        channels_(channels),
        streamed_(outlet.streamed && (channels.first | channels.count) * bytes_of(outlet.to.dtype) % 64 == 0) {}

  void take(float* values, const int64_t* rows, int64_t count) override { take(values, 0, rows, count); }

  [[gnu::noinline]] void take(float* values, int64_t base, const int64_t* rows, int64_t count) {
    base += channels_.first;
    with_type(outlet_.to.dtype, [&]<class T>(T) {
      if (outlet_.fused) {
        with_activator(outlet_.fused->act.kind, [&]<class A>(std::type_identity<A>) {
          differentiate<A>(values, static_cast<const T*>(outlet_.fused->data) + base, rows, count);
        });
      } else if (outlet_.measures || outlet_.bias) {
        measure(values, count);
      }
      T* const to = static_cast<T*>(outlet_.to.data) + base;
      const bool streamed = streamed_;
      if (const int64_t channels = channels_.count; channels == kPanel) {
        for (int64_t i = 0; i < count; i++) store_row(values + i * kPanel, to + rows[i], kPanel, streamed);
      } else {
        for (int64_t i = 0; i < count; i++) store_row(values + i * kPanel, to + rows[i], channels, streamed);
      }
    });
    rows_ += count;
  }

  void finish() {
    if (outlet_.boxes_.empty()) return;
    if (outlet_.measures && rows_) recentre();
    for (int i = 0; i < 3; i++)
      convert(sums_ + i * kPanel, outlet_.sums_of(box_) + i * outlet_.pitch_ + channels_.first, channels_.count);
    if (channels_.first == 0) outlet_.boxes_[box_] = {sample_, rows_};
  }

 private:
  // Moves the pivot to the mean. The sum of the distances is then small, and f32 holds it with what rounding had lost.
  void recentre() {
    const double rows = rows_;
    for (int64_t c = 0; c < round_up(channels_.count, kLanes); c++) {
      const double sum = static_cast<double>(sums_[kPanel + c]) + lost_[c], before = sums_[c];
      const double moved = (sums_[c] = before + sum * (1 / rows)) - before;
      sums_[kPanel + c] = sum - rows * moved;
      sums_[2 * kPanel + c] -= moved * (2 * sum - rows * moved);
    }
  }

  ALWAYS_INLINE void measure(float* values, int64_t count) {
    for (int64_t c = 0; c < channels_.count; c += kLanes) {
      float* const column = values + c;
      if (outlet_.bias) {
        const Vec bias = load(outlet_.bias + channels_.first + c);
        for (int64_t i = 0; i < count; i++) add_to(column + i * kPanel, bias);
      }
      if (!outlet_.measures) continue;
      if (rows_ == 0) {
        const auto row = [&](int64_t i) INLINE_LAMBDA { return load(column + i * kPanel); };
        store(sums_ + c, pivot_of(std::min<int64_t>(count, kPivotRows), row));
      }
      const Vec pivot = load(sums_ + c);
      Vec distances{}, squares{};
      for (int64_t i = 0; i < count; i++) {
        const Vec distance = load(column + i * kPanel) - pivot;
        distances += distance;
        squares += distance * distance;
      }
      const Vec before = load(sums_ + kPanel + c), after = before + distances;
      store(sums_ + kPanel + c, after);
      add_to(lost_ + c, distances - (after - before));
      add_to(sums_ + 2 * kPanel + c, squares);
    }
  }

  template <class A, class T>
  [[gnu::noinline]] void differentiate(float* values, const T* x, const int64_t* rows, int64_t count) {
    for_vectors(channels_.count, [&](int64_t c, auto lanes) INLINE_LAMBDA {
      const A act(outlet_.fused->act, channels_.first + c);
      const Normalizer norm(*outlet_.fused, sample_, channels_.first + c);
      Vec sum{}, centred{};
      for (int64_t i = 0; i < count; i++) {
        const Vec input = load(x + rows[i] + c, lanes), grad = act.backward(load(values + i * kPanel + c), norm(input));
        store(values + i * kPanel + c, grad);
        sum += grad;
        centred += grad * (input - norm.mean);
      }
      add_to(sums_ + kSumOut * kPanel + c, sum);
      add_to(sums_ + kSumOutTimesCentred * kPanel + c, centred);
    });
  }

  const Outlet& outlet_;
  const int64_t box_, sample_;
  const Range channels_;
  const bool streamed_;
  int64_t rows_ = 0;
  alignas(64) float sums_[3 * kPanel] = {}, lost_[kPanel] = {};
};

}  // namespace mkldnn_ext::kernels::TIER
