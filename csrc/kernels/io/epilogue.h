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
  Epilogue(const Convolution& conv, int64_t boxes, bool single_samples)
      : to(conv.result),
        bias(conv.bias),
        streamed(streams(to)),
        fused(conv.fused && (single_samples || !conv.fused->x.sample_stride) ? &conv.fused->x : nullptr),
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
          differentiate<A>(values, static_cast<const T*>(epilogue.fused->data) + base, rows, count);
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
      if (!epilogue.measures) continue;
      if (rows_ == 0) {
        const auto row = [&](int64_t i) INLINE_LAMBDA { return as_stored<T>(load(column + i * kPanel)); };
        store(sums_ + c, pivot_of(std::min<int64_t>(count, kPivotRows), row));
      }
      const Vec pivot = load(sums_ + c);
      Vec sums[2][2] = {};  // two sets, to hide the latency of long runs
      const auto add = [&](int set, int64_t i) INLINE_LAMBDA {
        const Vec distance = as_stored<T>(load(column + i * kPanel)) - pivot;
        sums[set][0] += distance;
        sums[set][1] += distance * distance;
      };
      for (int64_t i = 1; i < count; i += 2) {
        add(0, i - 1);
        add(1, i);
      }
      if (count % 2) add(0, count - 1);
      const Vec distances = sums[0][0] + sums[1][0], squares = sums[0][1] + sums[1][1];
      const Vec before = load(sums_ + kPanel + c), after = before + distances;
      store(sums_ + kPanel + c, after);
      add_to(lost_ + c, distances - (after - before));
      add_to(sums_ + 2 * kPanel + c, squares);
    }
  }

  template <class A, class T>
  [[gnu::noinline]] void differentiate(float* values, const T* x, const int64_t* rows, int64_t count) {
    // The convolution's result is rounded, and so is its product with the derivative. If that is 0 or 1, once will do.
    constexpr bool kPicks = A::kKind == Act::none || A::kKind == Act::clamp;
    for_vectors(channels.count, [&](int64_t c, auto lanes) INLINE_LAMBDA {
      const A act(epilogue.fused->act, channels.first + c);
      const Normalizer<T> norm(*epilogue.fused, sample_, channels.first + c);
      Vec sum{}, centred{};
      for (int64_t i = 0; i < count; i++) {
        const Vec input = load(x + rows[i] + c, lanes);
        const Vec result = load(values + i * kPanel + c);
        const Vec grad = as_stored<T>(act.backward(kPicks ? result : as_stored<T>(result), norm(input)));
        store(values + i * kPanel + c, grad);
        sum += grad;
        centred += grad * (input - norm.mean);
      }
      add_to(sums_ + kSumOut * kPanel + c, sum);
      add_to(sums_ + kSumOutTimesCentred * kPanel + c, centred);
    });
  }

  const int64_t box_, sample_;
  const bool streamed_;
  int64_t rows_ = 0;
  alignas(64) float sums_[3 * kPanel] = {}, lost_[kPanel] = {};
};

}  // namespace mkldnn_ext::kernels::TIER
