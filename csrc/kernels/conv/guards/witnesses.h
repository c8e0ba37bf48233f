// The guard of a weight gradient; see contract.h. An element has thousands of terms, whose magnitudes mostly add up to
// far more than its noise asks for. So those of a few boxes, its "witnesses", make a floor. The search for them goes on
// in rounds, on twice as many boxes each time, for the elements that still lack some.
//
// What is left belongs to channels that are seldom active, or never together. It is computed again from the nonzeros of
// whichever of an element's two channels has fewer.
#pragma once

#include "kernels/conv/guards/energies.h"
#include "kernels/conv/guards/meetings.h"
#include "kernels/conv/sparse/weight_gradient.h"
#include "kernels/gemm/microkernel.h"

namespace mkldnn_ext::kernels::TIER {

class Witnesses {
 public:
  // The energies are measured later.
  Witnesses(const Convolution& conv, const Energies& x, const Energies& y, float limit, int64_t threads)
      : conv_(conv), x_(x), y_(y), limit_(limit), threads_(threads) {}

  // Whether the sample says that another plan would be faster.
  bool would_be_slow(const Tiling& tiling, Product product) const {
    if (meetings_.has_floors) return false;
    // int16 needs five times as many witnesses as f32 does at its own tolerance, and f32 next to none at int16's.
    if (product == Product::int16) return true;
    // In a trained network up to half of the elements miss in the sample, and witnesses are found for nearly all.
    constexpr double kHopeless = 0.8;
    const auto mean = [](const std::vector<float>& values, int64_t count) {
      return std::reduce(&values[0], &values[count]) / count;
    };
    const double density = std::min(mean(meetings_.x.density, x_.channels), mean(meetings_.y.density, y_.channels));
    return meetings_.missing > kHopeless && kSparseSlowdown * density > repair_budget(tiling, product);
  }

  // Computes again what it cannot vouch for.
  void run() {
    find_shortfalls();
    if (std::ranges::count(open_, 1) == 0) return;
    const std::vector<int64_t> order = loudest_first();
    // The first round has about twice the pixels that a typical element needs.
    const double first_share = std::min((8.0 * wanted_ + 64) / conv_.y.pixels(), 1.0);
    Cover cover{open_, {}};
    for (int64_t done = 0, count = std::ceil(first_share * by_x_.boxes); count > 0;
         count = std::min(done, by_x_.boxes - done)) {
      // A round settles about half of what is left, or all of it if it is an early one.
      const double share = 1.0 * count / by_x_.boxes, staging = cover.staging / (cover.column_products > 0 ? 2 : 1);
      constexpr double kEarly = 1.0 / 16;
      if (share > kEarly && share * (staging + cover.row_products) > 0.5 * (cover.row_products + cover.column_products))
        break;
      by_x_.sum_cells(cover.rows, std::span(order).subspan(done, count), true, threads_,
                      std::bind_front(&Witnesses::credit, this));
      if (std::ranges::count(open_, 1) == 0) return;
      cover = cheapest_cover();
      done += count;
    }
    *conv_.repaired += by_x_.repair(cover.rows, threads_) + by_y_->repair(cover.columns, threads_);
  }

 private:
  // Cells that hold all elements which lack witnesses: "rows" list a channel of x, and "columns" one of y. Their costs
  // are in vector multiply-adds.
  struct Cover {
    SparseGradient::Cells rows, columns;
    double row_products = 0, column_products = 0, staging = 0;

    double cost() const { return row_products + column_products + staging; }
  };

  // What the floors of channel c of x and each channel of y in its group still lack, in units of their two norms.
  float* shortfalls(int64_t c) const { return shortfalls_.data() + c * by_x_.panels * by_x_.width; }

  // NaN lacks witnesses too.
  ALWAYS_INLINE static Vec is_open(const float* shortfall) { return load(shortfall) <= 0.f ? Vec{} : splat(1); }

  // They start as the noise over the limit, unless the sample gives a floor that is as high.
  void find_shortfalls() {
    constexpr int64_t kRows = 24;
    const int64_t pieces = ceil_div(inputs_, kRows), row = by_x_.panels * by_x_.width;
    const std::vector<int64_t> channels = multiples(kRows, 1), rows = multiples(kRows, row);
    const double work = (0.5 * x_.patches + 20) * x_.channels * row / kLanes;
    parallel_tasks(threads_for(work, threads_), conv_.groups * pieces, 0, [&](int64_t task, float*) {
      const Range own = piece(inputs_, kRows, task % pieces);
      const int64_t first_x = task / pieces * inputs_ + own.first, first_y = task / pieces * outputs_;
      const Segment whole{0, 0};
      Lookahead nothing;
      for_blocks({0, outputs_}, kPanel, [&](Range k) {
        gemm({.a = x_.of(0) + first_x,
              .a_rows = channels.data(),
              .a_step = x_.pitch,
              .b = y_.of(0) + first_y + k.first,
              .b_step = y_.pitch,
              .c = shortfalls(first_x) + k.first,
              .c_rows = rows.data(),
              .rows = own.count,
              .lanes = k.count,
              .segments = &whole,
              .segment_count = 1,
              .length = x_.patches,
              .ahead = &nothing});
      });
      for (int64_t c = first_x; c < first_x + own.count; c++) {
        fill(shortfalls(c) + outputs_, 0, row - outputs_);
        const float inverse_norm = 1 / x_.norms[c];
        for_vectors(outputs_, [&](int64_t k, auto lanes) INLINE_LAMBDA {
          const Vec wanted = sqrt(load(shortfalls(c) + k)) * (1 / limit_);
          const Vec floor = meetings_.has_floors ? meetings_.floors(c, k) * inverse_norm : Vec{};
          const Vec shortfall = first_lanes(wanted * load(&y_.norms[first_y + k]) < floor ? Vec{} : wanted, lanes);
          store(shortfalls(c) + k, shortfall);
          if (any_lane(Bits(shortfall))) open_[c * by_x_.panels + k / by_x_.width] = true;
        });
      }
    });
  }

  // A random order of the boxes that favours the loud ones, since a few samples may have most of the gradient. A box
  // has about the patches with the same place in their order, since both follow the order of memory.
  std::vector<int64_t> loudest_first() const {
    const auto loudness = [](const Energies& side, Range patches) {
      Vec sum{};
      for (const float* at = side.of(patches.first); at < side.of(patches.end()); at += kLanes) sum += load(at);
      return 1.0 * total(sum)[0] / patches.count;
    };
    std::vector<double> keys(by_x_.boxes);
    for (int64_t i = 0; i < by_x_.boxes; i++) {
      Range patches = share(x_.patches, by_x_.boxes, i);
      patches.count = std::max<int64_t>(patches.count, 1);
      keys[i] = -loudness(x_, patches) * loudness(y_, patches) / spread_fraction(i);
    }
    std::vector<int64_t> order = multiples(by_x_.boxes, 1);
    std::ranges::stable_sort(order, {}, [&](int64_t i) { return keys[i]; });
    return order;
  }

  static double nonzeros(const Meetings::Channels& sampled, const Energies& energies, const Image& image, int64_t c) {
    return std::max(1.f * sampled.density[c] * image.pixels(), energies.live_patches[c]);
  }

  // A pair of channels is credited with the witnesses of its weakest tap.
  void credit(Range c, Range k, const float* sums) {
    const int64_t width = by_x_.width, first = k.first % outputs_;
    for (int64_t i = c.first; i < c.end(); i++, sums += taps_ * width) {
      Vec open{};
      for_vectors(k.count, [&](int64_t j, auto lanes) INLINE_LAMBDA {
        Vec floor = load(sums + j);
        for (int64_t tap = 1; tap < taps_; tap++) floor = min(load(sums + tap * width + j), floor);
        float* const shortfall = shortfalls(i) + first + j;
        add_to(shortfall, first_lanes(-floor * (1 / x_.norms[i]) / load(&y_.norms[k.first + j]), lanes));
        open += is_open(shortfall);
      });
      open_[i * by_x_.panels + first / width] = any_lane(Bits(open));
    }
  }

  // Each side that is used has to stage the images once more, so one alone may be best.
  Cover cheapest_cover() {
    if (!by_y_) by_y_.emplace(conv_, true);
    Cover best = cover_with(0);
    for (const float bias : {1.f, 1e20f}) {
      if (best.row_products < best.staging) break;
      if (Cover other = cover_with(bias); other.cost() < best.cost()) best = std::move(other);
    }
    return best;
  }

  // A row's cost is shared among its open elements. A column is taken if it costs less than `bias` times the shares
  // of its elements, and a row if it still has open elements then.
  Cover cover_with(float bias) const {
    const int64_t width = by_x_.width, panels = by_x_.panels;
    const double of_value = kSparseSlowdown * taps_ / kLanes;
    const double of_row = of_value * width * conv_.y.pixels() / conv_.x.pixels(), of_column = of_value * by_y_->width;
    Cover cover{by_x_.cells(false), by_y_->cells(false)};
    std::vector<float> shares(panels * width), is_left(panels * width);
    const auto for_open_cells = [&](Range channels, auto body) INLINE_LAMBDA {
      for (int64_t c = channels.first; c < channels.end(); c++) {
        for (int64_t panel = 0; panel < panels; panel++) {
          if (open_[c * panels + panel]) body(c, panel * width, (panel + 1) * width);
        }
      }
    };
    for (int64_t group = 0; group < conv_.groups; group++) {
      for (int64_t x_panel = 0; x_panel < by_y_->panels; x_panel++) {
        const Range own = piece(inputs_, by_y_->width, x_panel), channels{group * inputs_ + own.first, own.count};
        std::ranges::fill(shares, 0);
        for_open_cells(channels, [&](int64_t c, int64_t first, int64_t end) INLINE_LAMBDA {
          Vec open{};
          for (int64_t k = first; k < end; k += kLanes) open += is_open(shortfalls(c) + k);
          const Vec share = static_cast<float>(bias * of_row * nonzeros(meetings_.x, x_, conv_.x, c)) / total(open);
          for (int64_t k = first; k < end; k += kLanes) add_to(&shares[k], share * is_open(shortfalls(c) + k));
        });
        for (int64_t k = 0; k < outputs_; k++) {
          const double cost = of_column * nonzeros(meetings_.y, y_, conv_.y, group * outputs_ + k);
          is_left[k] = !(cost < shares[k]);
          if (is_left[k]) continue;
          cover.columns[(group * outputs_ + k) * by_y_->panels + x_panel] = true;
          cover.column_products += cost;
        }
        for_open_cells(channels, [&](int64_t c, int64_t first, int64_t end) INLINE_LAMBDA {
          Vec open{};
          for (int64_t k = first; k < end; k += kLanes) open += is_open(shortfalls(c) + k) * load(&is_left[k]);
          if (!any_lane(Bits(open))) return;
          cover.rows[c * panels + first / width] = true;
          cover.row_products += of_row * nonzeros(meetings_.x, x_, conv_.x, c);
        });
      }
    }
    constexpr double kStaging = 8;  // multiply-adds that take as long as staging a vector from the shared cache
    const double floats = 1.0 * conv_.x.pixels() * conv_.x.channels + 1.0 * conv_.y.pixels() * conv_.y.channels;
    cover.staging = kStaging * floats / kLanes * ((cover.row_products > 0) + (cover.column_products > 0));
    return cover;
  }

  const Convolution& conv_;
  const Energies &x_, &y_;
  const float limit_;
  // The floor that two independent channels of size 1 need.
  const float wanted_ = std::sqrt(x_.patch_weight * y_.patch_weight * x_.patches) / limit_;
  const int64_t threads_;
  const int64_t inputs_ = conv_.x.channels / conv_.groups, outputs_ = conv_.y.channels / conv_.groups;
  const int64_t taps_ = volume(conv_.window.kernel);
  const Meetings meetings_{conv_, wanted_, threads_};
  const SparseGradient by_x_{conv_, false};
  std::optional<SparseGradient> by_y_;
  const Scratch shortfalls_{conv_.x.channels * by_x_.panels * by_x_.width};
  SparseGradient::Cells open_ = by_x_.cells(false);  // the rows with an element that lacks witnesses
};

}  // namespace mkldnn_ext::kernels::TIER
