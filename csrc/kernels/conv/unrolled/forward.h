// The unrolled method's forward pass. It walks along two rows of results at once. Each pixel of x that they meet is
// read once, and is added to the sums of the up to six results whose windows hold it.
#pragma once

#include "kernels/conv/unrolled/kernel.h"

namespace mkldnn_ext::kernels::TIER {

class UnrolledForward final : public UnrolledKernel {
 public:
  using UnrolledKernel::UnrolledKernel;

  Verdict run() {
    weights_.share(plan_.threads);
    return write_image(grid());
  }

 private:
  static constexpr int kRows = 2, kSide = kUnrolledSide;

  // The unit of work is a vector of results.
  void look_ahead(const Task& task) const override {
    list_memory(task.next, task.ahead);
    task.ahead.pace(task.box.points() * kRegisters.vectors(writes(task.place.block).count));
  }

  void compute(const Task& task) const override {
    float* const values = layout_.values.in(task.scratch);
    for_blocks(writes(task.place.block), kPanel, [&](Range panel) {
      PanelWriter writer = writer_for(task, panel);
      for_columns(task, panel, boxes_, layout_.staged.in(task.scratch),
                  [&]<class A, class T>(std::type_identity<A>, T, const Column& column) {
                    with_constant<2>(conv_.window.stride[2],
                                     [&](auto stride) { multiply<A, T, stride()>(column, values, task.ahead); });
                    writer.measure_vector<T>(column.channels.first, values, column.box.points());
                  });
      writer.finish();
    });
  }

  // It also leaves the results in `values`, for their moments.
  template <class A, class T, int Stride>
  [[gnu::noinline]] void multiply(const Column& column, float* values, Lookahead& ahead) const {
    constexpr int kInputRows = (kRows - 1) * Stride + kSide, kOpen = Stride == 1 ? kSide : 2;
    const auto [channel, sample] = std::pair(column.channels.first, column.box.samples.first);
    const auto [rows, columns] = std::pair(column.box.axis[1], column.box.axis[2]);
    const int lanes = column.channels.count;
    const A act(x_form_.act, channel);
    const Normalizer<T> norm = norm_of<T>(column);
    const Vec bias = conv_.bias ? load(conv_.bias + channel) : Vec{};
    Vec weights[kSide][kSide];
    const float* const packed = weights_.get(channel / kPanel) + channel % kPanel;
    for_tile<kSide, kSide>([&](int h, int w)
                               INLINE_LAMBDA { weights[h][w] = load(packed + (h * kSide + w) * kPanel); });
    const int64_t x_ahead = kRows * Stride * column.row;  // the next rows come from the second cache
    const int lines = ahead.lines_during(kRows * kPixelsPerFetch);
    const int64_t pitch = column.pitch, result_pitch = result_.pitch;
    const bool streams = is_streamed();

    for (int64_t row = rows.first; row < rows.end(); row += kRows) {
      const int64_t top = row * Stride - conv_.window.padding[1];
      // The loop has no branches for the edges. A row of x that is padding is read elsewhere, and masked. If the second
      // row of results is beyond the box, the first overwrites it.
      const bool has_second_row = row + 1 < rows.end();
      const Range real = overlap({top, has_second_row ? kInputRows : kSide}, {0, conv_.x.size[1]});
      int64_t x_rows[kInputRows];
      Bits masks[kInputRows];
      UNROLL for (int h = 0; h < kInputRows; h++) {
        const bool is_real = top + h >= real.first && top + h < real.end();
        x_rows[h] = (is_real ? top + h : real.first) * column.row;
        masks[h] = Bits{} - is_real;
      }
      const uint64_t width = real.count > 0 ? conv_.x.size[2] : 0;
      const int64_t result_row = has_second_row * result_.size[2] * result_pitch;
      const int64_t values_row = has_second_row * columns.count * kLanes;
      int64_t position = columns.first * Stride - conv_.window.padding[2];
      const T* x = static_cast<const T*>(column.x) + (column.origin + position * pitch);
      T* result = address<T>(result_, sample, row * result_.size[2] + columns.first) + channel;

      Vec sums[kRows][kOpen];  // of the next result of each row, and of those after it
      for_tile<kRows, kOpen>([&](int i, int j) INLINE_LAMBDA { sums[i][j] = bias; });
      // Reads the next column of x, which is number `tap` in the next result's window.
      const auto add_column = [&](auto tap) INLINE_LAMBDA {
        if (static_cast<uint64_t>(position) < width) [[likely]] {
          UNROLL for (int h = 0; h < kInputRows; h++) {
            if (h >= kSide - Stride) __builtin_prefetch(x + x_ahead + x_rows[h]);
            const Vec value = Vec(Bits(activated(act, norm, load(x + x_rows[h], lanes))) & masks[h]);
            for_tile<kRows, kOpen>([&](int i, int j) INLINE_LAMBDA {
              const int down = h - i * Stride, across = tap - j * Stride;
              if (down >= 0 && down < kSide && across >= 0)
                sums[i][j] = multiply_add(value, weights[down][across], sums[i][j]);
            });
          }
        }
        position++;
        x += pitch;
        asm("" : "+r"(x));  // or the compiler keeps a pointer for each row
      };
      for_constants<kSide - Stride>(add_column);
      for (int64_t left = columns.count; left > 0; left -= kPixelsPerFetch) {
        ahead.fetch(lines);
        for (int64_t n = std::min(left, kPixelsPerFetch); n > 0; n--, result += result_pitch, values += kLanes) {
          for_constants<Stride>([&](auto i)
                                    INLINE_LAMBDA { add_column(std::integral_constant<int, kSide - Stride + i>{}); });
          UNROLL for (int i = kRows - 1; i >= 0; i--) {
            store_result(result + i * result_row, sums[i][0], lanes, streams);
            store(values + i * values_row, sums[i][0]);
            UNROLL for (int j = 0; j < kOpen; j++) sums[i][j] = j + 1 < kOpen ? sums[i][j + 1] : bias;
          }
        }
      }
      values += values_row;
    }
  }
};

}  // namespace mkldnn_ext::kernels::TIER
