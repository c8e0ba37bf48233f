// The microkernel on AMX, for listed rows of bf16 pairs. A tile's rows have to be evenly spaced runs of kLanes words.
// An operand that lies so is loaded in place, and any other is first copied so that its terms follow each other.
#pragma once

#include "kernels/gemm/gemm.h"
#include "kernels/io/transpose.h"

namespace mkldnn_ext::kernels::TIER {

class TiledGemm {
 public:
  explicit TiledGemm(const Gemm& g) : g_(g) {
    const int64_t a_floats = 2 * kLanes * copy_pitch_, b_floats = has_whole_steps_ ? 0 : steps_ * kLanes * width_;
    if (std::ssize(own_.floats) < a_floats + b_floats + 16) own_.floats.resize(a_floats + b_floats + 16);
    copy_of_a_ = own_.floats.data() + -reinterpret_cast<std::uintptr_t>(own_.floats.data()) % 64 / 4;
    own_.a_terms.clear(), own_.a_steps.clear(), own_.copied_steps.clear(), own_.b_steps.clear();
    for (int64_t step = 0; step < steps_; step++) own_.copied_steps.push_back(step * kLanes);
    for (const Segment& s : segments_) {
      for (int64_t k = 0; k < g.length && g.a_step != 1; k++) own_.a_terms.push_back(s.a + k * g.a_step);
      for (int64_t k = 0; k < g.length && has_whole_steps_; k += kLanes)
        own_.a_steps.push_back(s.a + k), own_.b_steps.push_back(s.b + k * g.b_step);
    }
    b_ = has_whole_steps_ ? Tiles{g.b, g.b_step, own_.b_steps.data()} : copy_b(copy_of_a_ + a_floats);
  }

  void run() const {
    TileRegisters registers;
    alignas(64) float values[2 * kLanes * kPanel];
    for (int64_t first = 0; first < g_.rows; first += 2 * kLanes) {
      const Range rows = overlap({first, 2 * kLanes}, {0, g_.rows});
      const Tiles a[2]{tiles_of_a(overlap({first, kLanes}, rows), copy_of_a_),
                       tiles_of_a(overlap({first + kLanes, kLanes}, rows), copy_of_a_ + kLanes * copy_pitch_)};
      for (int64_t lane = 0; lane < width_; lane += 2 * kLanes) {
        with_constant<2>(ceil_div(rows.count, kLanes), [&](auto down) INLINE_LAMBDA {
          with_constant<2>(std::min<int64_t>((width_ - lane) / kLanes, 2), [&](auto across) INLINE_LAMBDA {
            multiply<decltype(down)::value, across()>(registers, a, lane, values);
          });
        });
      }
      deliver(rows, values);
    }
  }

 private:
  // The tile for step i of the sum begins at first + steps[i].
  struct Tiles {
    const float* first;
    int64_t pitch;
    const int64_t* steps;
  };

  // A thread keeps these between calls.
  struct Buffers {
    std::vector<float> floats;
    std::vector<int64_t> a_terms, a_steps, copied_steps, b_steps;
  };

  static Buffers& buffers() {
    thread_local Buffers kept;
    return kept;
  }

  // Both copies end in zeros, since a zero times whatever lies beyond the other operand could be a NaN.
  Tiles copy_b(float* copy) const {
    float* to = copy;
    for (const Segment& s : segments_) {
      for (int64_t k = 0; k < g_.length; k++, to += width_) convert(g_.b + s.b + k * g_.b_step, to, width_);
    }
    fill(to, 0, (steps_ * kLanes - terms_) * width_);
    for (int64_t step = 0; step < steps_; step++) own_.b_steps.push_back(step * kLanes * width_);
    return {copy, width_, own_.b_steps.data()};
  }

  // A copy of fewer rows than a tile's leaves the others as they are. Their results are dropped.
  Tiles tiles_of_a(Range rows, float* copy) const {
    if (rows.count == 0) return {};
    const int64_t* const at = g_.a_rows + rows.first;
    const auto run_from = [&](int64_t i, int64_t spacing) {
      int64_t end = i + 1;
      while (end < rows.count && at[end] - at[end - 1] == spacing) end++;
      return end - i;
    };
    if (has_whole_steps_ && g_.a_step == 1 && rows.count == kLanes && run_from(0, at[1] - at[0]) == kLanes)
      return {g_.a + at[0], at[1] - at[0], own_.a_steps.data()};

    for (int64_t i = 0; i < rows.count && steps_ > 0; i++) store(copy + i * copy_pitch_ + (steps_ - 1) * kLanes, Vec{});
    for (int64_t i = 0, count = 1; i < rows.count && steps_ > 0; i += count) {
      const float* const from = g_.a + at[i];
      float* to = copy + i * copy_pitch_;
      if (g_.a_step == 1) {
        for (const Segment& s : segments_) convert(from + s.a, to, g_.length), to += g_.length;
      } else {
        count = run_from(i, 1);
        transpose(
            terms_, count, [&](int64_t term) { return from + own_.a_terms[term]; },
            [&](int64_t row) { return to + row * copy_pitch_; });
      }
    }
    return {copy, copy_pitch_, own_.copied_steps.data()};
  }

  // Registers 0 to 3 hold the sums, 4 and 5 tiles of a, and 6 and 7 tiles of b.
  template <int Down, int Across>
  ALWAYS_INLINE void multiply(TileRegisters& r, const Tiles (&a)[2], int64_t lane, float* values) const {
    const auto for_sums = [](auto body) INLINE_LAMBDA {
      for_constants<Down>([&](auto i)
                              INLINE_LAMBDA { for_constants<Across>([&](auto j) INLINE_LAMBDA { body(i, j); }); });
    };
    const int lines = g_.ahead->lines_during(Down * Across * kLanes * kLanes);
    for_sums([&](auto i, auto j) INLINE_LAMBDA { r.clear<2 * i() + j()>(); });
    for (int64_t step = 0; step < steps_; step++) {
      for_sums([&](auto i, auto j) INLINE_LAMBDA {
        if (j() == 0) r.read<4 + i()>(a[i()].first + a[i()].steps[step], a[i()].pitch);
        if (i() == 0) r.read<6 + j()>(b_.first + b_.steps[step] + lane + j() * kLanes, b_.pitch);
        r.add_product<2 * i() + j(), 4 + i(), 6 + j()>();
      });
      g_.ahead->fetch(lines);
    }
    for_sums([&](auto i, auto j) INLINE_LAMBDA {
      r.write<2 * i() + j()>(values + i() * kLanes * kPanel + lane + j() * kLanes, kPanel);
    });
  }

  void deliver(Range rows, float* values) const {
    for (int64_t i = 0; i < rows.count && (g_.start || !g_.consumer); i++) {
      float* const own = values + i * kPanel;
      float* const to = g_.consumer ? own : g_.c + g_.c_rows[rows.first + i];
      for (int64_t j = 0; j < width_; j += kLanes) {
        const Vec sum = load(own + j) + (g_.start ? load(g_.start + (rows.first + i) * g_.start_pitch + j) : Vec{});
        g_.streams && !g_.consumer ? stream(to + j, sum) : store(to + j, sum);
      }
    }
    if (g_.consumer) g_.consumer->take(values, g_.c_rows + rows.first, rows.count);
  }

  const Gemm& g_;
  const std::span<const Segment> segments_{g_.segments, static_cast<size_t>(g_.segment_count)};
  const int64_t terms_ = g_.segment_count * g_.length, steps_ = ceil_div(terms_, kLanes);
  const int64_t width_ = whole_vectors(g_.lanes, kLanes), copy_pitch_ = odd_lines(steps_ * kLanes);
  const bool has_whole_steps_ = g_.length % kLanes == 0;  // so that none spans two segments
  Buffers& own_ = buffers();
  float* copy_of_a_;
  Tiles b_;
};

[[gnu::noinline]] inline void gemm_by_tiles(const Gemm& g) { TiledGemm(g).run(); }

}  // namespace mkldnn_ext::kernels::TIER
