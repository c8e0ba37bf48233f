// The microkernel on AMX, for listed rows of bf16 pairs. A tile's rows have to be evenly spaced runs of kLanes words.
// An operand that lies so is loaded in place, and any other is first copied so that its terms follow each other.
#pragma once

#include "kernels/gemm/gemm.h"
#include "kernels/io/transpose.h"

namespace mkldnn_ext::kernels::TIER {

class TiledGemm {
 public:
  explicit TiledGemm(const ListedGemm& g) : g_(g) {
    if (!has_whole_steps_) copy_b();
    if (g.a.step == 1) return;
    a_terms_.clear();
    for (const Segment& s : segments_) {
      for (int64_t k = 0; k < g.sum.length; k++) a_terms_.push_back(s.a + k * g.a.step);
    }
  }

  [[gnu::noinline]] void run() const {
    TileRegisters registers;
    alignas(64) float values[2 * kLanes * kPanel];
    for_blocks({0, g_.a.count}, 2 * kLanes, [&](Range rows) {
      const TilesOfA a[2]{tiles_of_a(overlap({rows.first, kLanes}, rows), g_.copies),
                          tiles_of_a(overlap({rows.first + kLanes, kLanes}, rows), g_.copies + kLanes * copy_pitch_)};
      for (int64_t lane = 0; lane < width_; lane += 2 * kLanes) {
        with_constant<2>(ceil_div(rows.count, kLanes), [&](auto down) INLINE_LAMBDA {
          with_constant<2>(std::min<int64_t>((width_ - lane) / kLanes, 2), [&](auto across) INLINE_LAMBDA {
            multiply<decltype(down)::value, across()>(registers, a, lane, values);
          });
        });
      }
      write(rows, values);
    });
  }

 private:
  struct TilesOfA {
    const float* first;
    int64_t pitch;
    bool is_copy;
  };

  static std::vector<int64_t>& thread_offsets() {
    thread_local std::vector<int64_t> offsets;
    return offsets;
  }

  // Makes the sum one segment. Both copies end in zeros, since a zero times whatever lies beyond the other operand
  // could be a NaN.
  void copy_b() {
    float* to = g_.copies + 2 * kLanes * copy_pitch_;
    b_ = to;
    b_step_ = width_;
    tile_sum_ = {padded_terms_};
    for (const Segment& s : segments_) {
      for (int64_t k = 0; k < g_.sum.length; k++, to += width_) convert(g_.b.words + s.b + k * g_.b.step, to, width_);
    }
    fill(to, 0, (padded_terms_ - terms_) * width_);
  }

  // A copy of fewer rows than a tile's leaves the others as they are. Their results are dropped.
  TilesOfA tiles_of_a(Range rows, float* copy) const {
    if (rows.count == 0 || terms_ == 0) return {};
    const int64_t* const at = g_.a.offsets + rows.first;
    const auto run_from = [&](int64_t i, int64_t spacing) {
      int64_t end = i + 1;
      while (end < rows.count && at[end] - at[end - 1] == spacing) end++;
      return end - i;
    };
    if (has_whole_steps_ && g_.a.step == 1 && rows.count == kLanes && run_from(0, at[1] - at[0]) == kLanes)
      return {g_.a.words + at[0], at[1] - at[0], false};

    for (int64_t i = 0; i < rows.count; i++) store(copy + i * copy_pitch_ + padded_terms_ - kLanes, Vec{});
    for (int64_t i = 0, count = 1; i < rows.count; i += count) {
      const float* const from = g_.a.words + at[i];
      float* const to = copy + i * copy_pitch_;
      if (g_.a.step == 1) {
        for (size_t s = 0; s < segments_.size(); s++)
          convert(from + segments_[s].a, to + s * g_.sum.length, g_.sum.length);
      } else {
        count = run_from(i, 1);
        transpose(
            terms_, count, [&](int64_t term) { return from + a_terms_[term]; },
            [&](int64_t row) { return to + row * copy_pitch_; });
      }
    }
    return {copy, copy_pitch_, true};
  }

  // Registers 0 to 3 hold the sums, 4 and 5 tiles of a, and 6 and 7 tiles of b.
  template <int Down, int Across>
  ALWAYS_INLINE void multiply(TileRegisters& r, const TilesOfA (&a)[2], int64_t lane, float* values) const {
    const auto for_sums = [](auto body) INLINE_LAMBDA {
      for_constants<Down>([&](auto i)
                              INLINE_LAMBDA { for_constants<Across>([&](auto j) INLINE_LAMBDA { body(i, j); }); });
    };
    const int lines = g_.ahead->lines_during(Down * Across * kLanes * kLanes);
    for_sums([&](auto i, auto j) INLINE_LAMBDA { r.clear<2 * i() + j()>(); });
    for (int64_t term = 0; const Segment& s : tile_sum_.segments) {
      for (int64_t k = 0; k < tile_sum_.length; k += kLanes, term += kLanes) {
        for_sums([&](auto i, auto j) INLINE_LAMBDA {
          if (j() == 0) r.read<4 + i()>(a[i()].first + (a[i()].is_copy ? term : s.a + k), a[i()].pitch);
          if (i() == 0) r.read<6 + j()>(b_ + s.b + k * b_step_ + lane + j() * kLanes, b_step_);
          r.add_product<2 * i() + j(), 4 + i(), 6 + j()>();
        });
        g_.ahead->fetch(lines);
      }
    }
    for_sums([&](auto i, auto j) INLINE_LAMBDA {
      r.write<2 * i() + j()>(values + i() * kLanes * kPanel + lane + j() * kLanes, kPanel);
    });
  }

  void write(Range rows, float* values) const {
    for (int64_t i = 0; i < rows.count && (g_.c.start || !g_.c.consumer); i++) {
      float* const row = values + i * kPanel;
      float* const to = g_.c.consumer ? row : g_.c.values + g_.c.offsets[rows.first + i];
      for (int64_t j = 0; j < width_; j += kLanes) {
        const Vec sum =
            load(row + j) + (g_.c.start ? load(g_.c.start + (rows.first + i) * g_.c.start_pitch + j) : Vec{});
        if (g_.c.streams && !g_.c.consumer) {
          stream(to + j, sum);
        } else {
          store(to + j, sum);
        }
      }
    }
    if (g_.c.consumer) g_.c.consumer->take(values, g_.c.offsets + rows.first, rows.count);
  }

  const ListedGemm& g_;
  const std::span<const Segment> segments_ = g_.sum.segments;
  const int64_t terms_ = std::ssize(segments_) * g_.sum.length, padded_terms_ = whole_vectors(terms_, kLanes);
  const int64_t width_ = whole_vectors(g_.b.lanes, kLanes), copy_pitch_ = odd_lines(padded_terms_);
  const bool has_whole_steps_ = g_.sum.length % kLanes == 0;  // so that none spans two segments
  std::vector<int64_t>& a_terms_ = thread_offsets();          // if a has to be transposed
  // What the tiles of b are read from: b itself, or its copy.
  const float* b_ = g_.b.words;
  int64_t b_step_ = g_.b.step;
  GemmSum tile_sum_ = g_.sum;
};

}  // namespace mkldnn_ext::kernels::TIER
