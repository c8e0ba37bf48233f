// The guard of a weight gradient; see contract.h. An element has thousands of terms, whose magnitudes mostly add up to
// far more than its noise asks for. So those of a few boxes, its "witnesses", make a floor. The search for them goes on
// in rounds, on twice as many boxes each time, for the elements that are still "open". What stays open belongs to
// channels that are seldom active, or never together, and is computed again.
//
// Both steps run on the listed method's kernel. It lists the nonzeros of a channel of x, for a "row" of elements, or
// those of a channel of y, for a "column". Before each round, the open elements are covered with the cheapest rows and
// columns.
#pragma once

#include "kernels/conv/guards/coactivity.h"
#include "kernels/conv/guards/energies.h"
#include "kernels/conv/listed/kernel.h"
#include "kernels/gemm/matrix_product.h"

namespace mkldnn_ext::kernels::TIER {

class Witnesses {
 public:
  Witnesses(const Convolution& conv, const Plan& plan, Energies& x, Energies& y, float limit)
      : conv_(conv), plan_(plan), x_(x), y_(y), limit_(limit) {}

  // `multiply` computes the gradient, and measures the energies. It is not called if a sample of the operands says that
  // the guard would exceed its budget.
  Verdict guard(const std::function<void()>& multiply) {
    if (plan_.format == Format::paired && sample_.x.any_is_whole && sample_.y.any_is_whole)
      return Verdict::unfit_values;
    if (!sample_.has_floors && is_hopeless()) return Verdict::unfit_values;
    if (!sample_.has_floors && !conv_.budget.covers_search) return Verdict::uneven_channels;
    multiply();
    bool is_finite[2];
    parallel_tasks(threads_for(1.0 * y_.patches * (x_.pitch + y_.pitch), plan_.threads), 2, 0,
                   [&](int64_t task, float*) { is_finite[task] = (task ? y_ : x_).normalize(); });
    return is_finite[0] && is_finite[1] && search_and_repair() ? Verdict::done : Verdict::not_finite;
  }

 private:
  bool is_hopeless() const {
    // In a trained network up to half of the elements miss in the sample, and witnesses are found for nearly all.
    constexpr double kHopeless = 0.8;
    const auto mean = [](const std::vector<float>& values, int64_t count) {
      return std::reduce(&values[0], &values[count]) / count;
    };
    const double density = std::min(mean(sample_.x.density, x_.channels), mean(sample_.y.density, y_.channels));
    return sample_.missing > kHopeless && kListedSlowdown * density > conv_.budget.repairs;
  }

  // Computes again what it cannot vouch for. It returns false if it meets a value that is not finite, which the
  // energies miss if no tile holds it.
  bool search_and_repair() {
    if (!find_wanted_floors()) return true;
    Side rows(*this, false), columns(*this, true);
    // The first round has about twice the pixels that a typical element needs.
    const double first_share = std::min((8.0 * typical_floor_ + 64) / conv_.y.pixels(), 1.0);
    rows.cover.cells = open_rows(rows.kernel);
    for (bool goes_on = search(rows, first_share); goes_on;) {
      cover(rows, columns);
      goes_on = search(rows, first_share);
      goes_on |= search(columns, first_share);
    }
    *conv_.repaired += rows.kernel.repair(rows.cover.cells) + columns.kernel.repair(columns.cover.cells);
    return rows.kernel.stayed_finite() && columns.kernel.stayed_finite();
  }

  struct Cover {
    ListedGradient::Cells cells;
    double products = 0;  // that computing them again takes, in vector multiply-adds; unknown before the first round
  };

  // The rows or the columns. Their boxes overlap, so each side has its part floors.
  struct Side {
    Side(const Witnesses& guard, bool of_y) : lists_y(of_y), kernel(guard.conv_, guard.plan_, of_y) {
      const Energies& energies = of_y ? guard.y_ : guard.x_;
      const std::vector<float>& density = (of_y ? guard.sample_.y : guard.sample_.x).density;
      const double pixels = (of_y ? guard.conv_.y : guard.conv_.x).pixels();
      const double of_value = kListedSlowdown * guard.taps_ * kernel.width / kLanes * guard.conv_.y.pixels() / pixels;
      for (int64_t c = 0; c < energies.channels; c++)
        cell_products.push_back(of_value * std::max<double>(density[c] * pixels, energies.live_patches[c]));
    }

    const bool lists_y;
    const ListedGradient kernel;
    Cover cover;
    std::vector<float> cell_products;                         // for each listed channel
    std::vector<float> floors;                                // [cell][width], in units of the two channels' norms
    std::vector<int64_t> boxes = multiples(kernel.boxes, 1);  // of which the first have been searched
    int64_t searched = 0;
    std::vector<std::pair<int64_t, int64_t>> places;  // a patch, and a box that it lies in
  };

  // The floors that channel c of x wants with each channel of y in its group, in units of their two norms. Those of a
  // pair that is not open are zero.
  float* wanted(int64_t c) const { return wanted_.data() + c * wanted_pitch_; }

  // Returns whether any pair is open.
  bool find_wanted_floors() const {
    constexpr int64_t kRows = 24;
    const int64_t pieces = ceil_div(inputs_, kRows);
    const std::vector<int64_t> channels = multiples(kRows, 1), rows = multiples(kRows, wanted_pitch_);
    const double work = (0.5 * x_.patches + 20) * x_.channels * outputs_ / kLanes;
    std::atomic<bool> any_is_open = false;
    parallel_tasks(threads_for(work, plan_.threads), conv_.groups * pieces, 0, [&](int64_t task, float*) {
      const Range part = piece(inputs_, kRows, task % pieces);
      const int64_t first_x = task / pieces * inputs_ + part.first, first_y = task / pieces * outputs_;
      Lookahead nothing;
      multiply_matrices({.a = x_.of(0) + first_x,
                         .a_rows = channels.data(),
                         .a_step = x_.pitch,
                         .b = y_.of(0) + first_y,
                         .b_step = y_.pitch,
                         .c = wanted(first_x),
                         .c_rows = rows.data(),
                         .rows = part.count,
                         .lanes = outputs_,
                         .terms = x_.patches,
                         .accumulates = false},
                        Format::f32, nothing);
      Bits open{};
      for (int64_t c = first_x; c < first_x + part.count; c++) {
        const float inverse_norm = 1 / x_.norms[c];
        for_vectors(outputs_, [&](int64_t k, auto lanes) INLINE_LAMBDA {
          const Vec least = sqrt(load(wanted(c) + k)) * (1 / limit_);
          const Vec floor = sample_.has_floors ? sample_.floors(c, first_y, k) * inverse_norm : Vec{};
          const Vec left = first_lanes(least * load(&y_.norms[first_y + k]) < floor ? Vec{} : least, lanes);
          store(wanted(c) + k, left);
          open |= Bits(left);
        });
      }
      if (any_lane(open)) any_is_open = true;
    });
    return any_is_open;
  }

  // Runs a round on one side's cover, if that pays.
  bool search(Side& side, double first_share) {
    const ListedGradient& kernel = side.kernel;
    const int64_t first_count = std::ceil(first_share * kernel.boxes);
    const int64_t count = std::min(std::max(side.searched, first_count), kernel.boxes - side.searched);
    if (count == 0 || std::ranges::count(side.cover.cells, 1) == 0) return false;
    // A round saves about half of the products. It may save the staging too, unless the cells are all but empty.
    const double products = side.cover.products, saving = 0.5 * (products + std::min(staging_, 4 * products));
    if (products > 0 && (staging_ + products) * count / kernel.boxes > saving) return false;
    sort_boxes(side);
    side.floors.resize(side.cover.cells.size() * kernel.width);
    kernel.sum_cells(side.cover.cells, std::span(side.boxes).subspan(side.searched, count), true,
                     [&](Range listed, Range others, const float* sums) { credit(side, listed, others, sums); });
    side.searched += count;
    return true;
  }

  // Orders the boxes that are left by the energy of the covered channels in them, times that of the other operand.
  void sort_boxes(Side& side) const {
    const Energies &listed = side.lists_y ? y_ : x_, &other = side.lists_y ? x_ : y_;
    if (side.places.empty()) {
      y_.grid.for_places([&](int64_t patch, int64_t sample, const Extent& at) {
        side.places.emplace_back(patch, side.kernel.box_near(sample, at));
      });
    }
    std::vector<float> weights(listed.pitch), loudness(side.kernel.boxes);
    for (size_t cell = 0; cell < side.cover.cells.size(); cell += side.kernel.panels)
      weights[cell / side.kernel.panels] =
          std::count(&side.cover.cells[cell], &side.cover.cells[cell] + side.kernel.panels, 1);
    std::vector<float> of_patches(y_.patches);
    const int64_t threads = threads_for(0.5 * y_.patches * (listed.pitch + other.pitch), plan_.threads);
    parallel_tasks(threads, threads, 0, [&](int64_t task, float*) {
      const Range patches = share(y_.patches, threads, task);
      for (int64_t patch = patches.first; patch < patches.end(); patch++) {
        Vec covered{}, others{};
        for (int64_t c = 0; c < listed.pitch; c += kLanes) covered += load(listed.of(patch) + c) * load(&weights[c]);
        for (int64_t c = 0; c < other.pitch; c += kLanes) others += load(other.of(patch) + c);
        of_patches[patch] = total(covered)[0] * total(others)[0];
      }
    });
    for (const auto& [patch, box] : side.places) loudness[box] += of_patches[patch];
    // Boxes that are about as loud come in a spread order.
    for (int64_t box = 0; box < side.kernel.boxes; box++) loudness[box] /= 0.25 + spread_fraction(box);
    std::ranges::stable_sort(std::span(side.boxes).subspan(side.searched), std::greater(),
                             [&](int64_t box) { return loudness[box]; });
  }

  // A pair of channels is credited with the witnesses of its weakest tap.
  void credit(Side& side, Range listed, Range others, const float* sums) const {
    const Energies &of_listed = side.lists_y ? y_ : x_, &of_others = side.lists_y ? x_ : y_;
    const int64_t width = side.kernel.width, first = others.first % (side.lists_y ? inputs_ : outputs_);
    for (int64_t i = listed.first; i < listed.end(); i++, sums += taps_ * width) {
      for_vectors(others.count, [&](int64_t j, auto lanes) INLINE_LAMBDA {
        Vec least = load(sums + j);
        for (int64_t tap = 1; tap < taps_; tap++) least = min(load(sums + tap * width + j), least);
        float* const floors = &side.floors[i * side.kernel.panels * width + first + j];
        add_to(floors, first_lanes(least * (1 / of_listed.norms[i]) / load(&of_others.norms[others.first + j]), lanes));
        if (!side.lists_y) {
          const Vec left = load(wanted(i) + first + j);
          return store(wanted(i) + first + j, left <= load(floors) ? Vec{} : left);
        }
        float* column = wanted(others.first + j) + i % outputs_;
        for (int lane = 0; lane < lanes; lane++, column += wanted_pitch_)
          *column = *column <= floors[lane] ? 0 : *column;
      });
    }
  }

  // Calls body(first channel of y, 1 for each pair that is open) over a row's vectors.
  template <class F>
  ALWAYS_INLINE void for_pairs(int64_t c, const ListedGradient& rows, int64_t panel, F body) const {
    const Range part = piece(outputs_, rows.width, panel);
    for (int64_t k = part.first; k < part.end(); k += kLanes) body(k, load(wanted(c) + k) != 0.f ? splat(1) : Vec{});
  }

  ListedGradient::Cells open_rows(const ListedGradient& rows) const {
    ListedGradient::Cells cells = rows.cells(false);
    for (int64_t c = 0; c < x_.channels; c++) {
      for (int64_t panel = 0; panel < rows.panels; panel++)
        for_pairs(c, rows, panel,
                  [&](int64_t, Vec open) INLINE_LAMBDA { cells[c * rows.panels + panel] |= any_lane(Bits(open)); });
    }
    return cells;
  }

  // Each side that is used has to stage the images, so one alone may be best.
  void cover(Side& rows, Side& columns) const {
    const ListedGradient::Cells open = open_rows(rows.kernel);
    double least = HUGE_VAL;
    for (const float bias : {0.f, 1.f, 1e20f}) {
      auto [of_rows, of_columns] = cover_with(bias, open, rows, columns);
      const double cost =
          of_rows.products + of_columns.products + staging_ * ((of_rows.products > 0) + (of_columns.products > 0));
      if (cost >= least) continue;
      least = cost;
      rows.cover = std::move(of_rows);
      columns.cover = std::move(of_columns);
      if (least < 2 * staging_) break;
    }
  }

  // A row's cost is shared among its open pairs. A column is taken if it costs less than `bias` times the shares of its
  // pairs, and a row if it still has open pairs then.
  std::pair<Cover, Cover> cover_with(float bias, const ListedGradient::Cells& open, const Side& rows,
                                     const Side& columns) const {
    Cover of_rows{rows.kernel.cells(false)}, of_columns{columns.kernel.cells(false)};
    std::vector<float> shares(wanted_pitch_), is_left(wanted_pitch_);
    const int64_t panels = rows.kernel.panels;
    for (int64_t block = 0; block < conv_.groups * columns.kernel.panels; block++) {
      const int64_t group = block / columns.kernel.panels, x_panel = block % columns.kernel.panels;
      const Range part = piece(inputs_, columns.kernel.width, x_panel);
      // Calls body(channel of x, panel, the number of its open pairs whose columns are left).
      const auto for_open_rows = [&](auto body) INLINE_LAMBDA {
        for (int64_t c = group * inputs_ + part.first; c < group * inputs_ + part.end(); c++) {
          for (int64_t panel = 0; panel < panels; panel++) {
            if (!open[c * panels + panel]) continue;
            Vec count{};
            for_pairs(c, rows.kernel, panel,
                      [&](int64_t k, Vec pairs) INLINE_LAMBDA { count += pairs * load(&is_left[k]); });
            if (any_lane(Bits(count))) body(c, panel, total(count));
          }
        }
      };
      std::ranges::fill(shares, 0);
      std::ranges::fill(is_left, 1);
      for_open_rows([&](int64_t c, int64_t panel, Vec count) INLINE_LAMBDA {
        const Vec share = bias * rows.cell_products[c] / count;
        for_pairs(c, rows.kernel, panel,
                  [&](int64_t k, Vec pairs) INLINE_LAMBDA { add_to(&shares[k], share * pairs); });
      });
      for (int64_t k = 0; k < outputs_; k++) {
        const float products = columns.cell_products[group * outputs_ + k];
        if (products >= shares[k]) continue;
        is_left[k] = 0;
        of_columns.cells[(group * outputs_ + k) * columns.kernel.panels + x_panel] = true;
        of_columns.products += products;
      }
      for_open_rows([&](int64_t c, int64_t panel, Vec) INLINE_LAMBDA {
        of_rows.cells[c * panels + panel] = true;
        of_rows.products += rows.cell_products[c];
      });
    }
    return {std::move(of_rows), std::move(of_columns)};
  }

  const Convolution& conv_;
  const Plan& plan_;
  Energies &x_, &y_;
  const float limit_;
  const int64_t inputs_ = x_.channels / conv_.groups, outputs_ = y_.channels / conv_.groups;
  const int64_t taps_ = volume(conv_.window.kernel), wanted_pitch_ = round_up(outputs_, kLanes);
  // That two independent channels of size 1 want.
  const float typical_floor_ = std::sqrt(x_.patch_weight * y_.patch_weight * x_.patches) / limit_;
  // Of both images, in vector multiply-adds: about ten for each vector that comes from the shared cache.
  const double staging_ = 10.0 * (conv_.x.pixels() * x_.channels + conv_.y.pixels() * y_.channels) / kLanes;
  const CoactivitySample sample_{conv_, typical_floor_, plan_.format, plan_.threads};
  const Scratch wanted_{x_.channels * wanted_pitch_};
};

}  // namespace mkldnn_ext::kernels::TIER
