// The microkernel on its own: a product of two small matrices in any format and layout. It proves an instruction before
// the instruction's first use, and lets the tests check every tile.
#pragma once

#include "kernels/gemm/microkernel.h"

namespace mkldnn_ext::kernels::TIER {

// The word of the terms that begin at `first` and are `step` apart, of which `count` are left.
inline float trial_word(Format format, const float* first, int64_t step, int64_t count, float unit) {
  if (!is_16_bit(format)) return is_scaled(format) ? *first / unit : *first;
  std::uint32_t word = 0;
  for (int64_t k = 0; k < std::min<int64_t>(count, 2); k++) {
    const float value = first[k * step];
    const std::uint32_t half = is_bf16(format) ? std::bit_cast<std::uint32_t>(value) >> 16
                                               : static_cast<std::uint16_t>(static_cast<int>(value / unit));
    word |= half << 16 * k;
  }
  return std::bit_cast<float>(word);
}

inline void multiply_trial(const GemmTrial& trial) {
  const auto& [format, layout, a, b, c, rows, lanes, terms] = trial;
  const int64_t length = words_for(format, terms), width = round_up(lanes, kLanes), block = block_words(format);
  std::vector<float> a_words(rows * round_up(length, block) + kLanes), b_words(length * width), sums(rows * width);
  // Neighbouring rows and lanes get different units.
  const int64_t count = std::max(rows, width);
  std::vector<float> units(3 * count);  // and then the corrections of the rows, and those of the lanes
  for (int64_t i = 0; i < count; i++) units[i] = 1.f / (1 << i % 3);
  const Scales of_rows{units.data(), count}, of_lanes{units.data(), 2 * count};
  for (int64_t k = 0; k < terms && format == Format::paired; k++) {
    if (!begins_pair(k, terms)) continue;
    for (int64_t i = 0; i < rows; i++)
      units[count + i] += a[i * terms + k] * a[i * terms + k + 1] / (units[i] * units[i]);
    for (int64_t j = 0; j < lanes; j++)
      units[2 * count + j] += b[k * lanes + j] * b[(k + 1) * lanes + j] / (units[j] * units[j]);
  }
  for (int64_t word = 0, k = 0; word < length; word++, k += terms_per_word(format)) {
    for (int64_t i = 0; i < rows; i++) {
      const std::array places{i * length + word, i + word * rows, (i + word / block * rows) * block + word % block};
      a_words[places[static_cast<int>(layout)]] = trial_word(format, a + i * terms + k, 1, terms - k, units[i]);
    }
    for (int64_t j = 0; j < lanes; j++)
      b_words[word * width + j] = trial_word(format, b + k * lanes + j, lanes, terms - k, units[j]);
  }
  for (int64_t i = 0; i < rows; i++) std::copy_n(c + i * lanes, lanes, &sums[i * width]);

  const std::vector<int64_t> a_rows = multiples(rows, length), c_rows = multiples(rows, width);
  const std::vector<int64_t> numbers = multiples(rows, 1);
  std::vector<float> copies(amx_copy_floats(format, length, width, kLanes));
  Lookahead nothing;
  const auto multiply = [&]<class Layout>(const Layout& a_layout, const Layout::Results& results) {
    const GemmPanel panel{b_words.data(), lanes, width, of_lanes};
    gemm(Gemm<Layout>{format, a_layout, panel, results, {length}, &nothing, copies.data()});
  };
  if (layout == GemmTrial::Layout::listed) {
    multiply(ListedRows{a_words.data(), rows, a_rows.data(), 1, of_rows, numbers.data()},
             {sums.data(), c_rows.data(), sums.data(), width});
  } else if (layout == GemmTrial::Layout::columns) {
    multiply(ColumnRows{a_words.data(), rows, rows, of_rows}, {sums.data(), true});
  } else {
    multiply(BlockRows{a_words.data(), rows, rows * block, of_rows}, {sums.data(), true});
  }
  for (int64_t i = 0; i < rows; i++) std::copy_n(&sums[i * width], lanes, c + i * lanes);
}

}  // namespace mkldnn_ext::kernels::TIER
