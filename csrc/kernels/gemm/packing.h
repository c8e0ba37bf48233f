// Weights to and from the panels that the microkernels read and write.
#pragma once

#include "kernels/io/transpose.h"
#include "kernels/simd/lookahead.h"

namespace mkldnn_ext::kernels::TIER {

// The weights of the convolution that maps y back to x, for one group whose first row is `k_first`.
inline Weights swapped(Weights w, int64_t k_first) {
  w.data = static_cast<char*>(w.data) + k_first * w.k_stride * bytes_of(w.dtype);
  std::swap(w.k_stride, w.c_stride);
  return w;
}

// Copies the weights of result channels `k` and reduced channels `c` to [tap][c][k], with k padded by zeros to
// `width`.
[[gnu::noinline]] inline void pack_panel(const Weights& w, int64_t taps, Range k, Range c, float* to, int64_t width) {
  const int64_t plane = c.count * width;
  if (k.count % kLanes) fill(to, 0, taps * plane);
  with_type(w.dtype, [&]<class T>(T) {
    const T* from = static_cast<const T*>(w.data) + k.first * w.k_stride + c.first * w.c_stride;
    const auto rows_from = [&](int64_t offset) {
      return [first = from + offset, step = w.k_stride](int64_t i) { return first + i * step; };
    };
    const auto rows_to = [](float* first, int64_t step) { return [=](int64_t j) { return first + j * step; }; };
    if (w.k_stride == 1) {
      for (int64_t j = 0; j < c.count; j++) {
        for (int64_t t = 0; t < taps; t++) {
          convert(from + j * w.c_stride + t * w.tap_stride, to + t * plane + j * width, k.count);
        }
      }
    } else if (w.c_stride == 1 && (taps == 1 || w.tap_stride != 1)) {
      for (int64_t t = 0; t < taps; t++) {
        transpose(k.count, c.count, rows_from(t * w.tap_stride), rows_to(to + t * plane, width));
      }
    } else if (w.c_stride == taps) {
      std::vector<float*> rows(c.count * taps);
      for (int64_t j = 0; j < c.count; j++) {
        for (int64_t t = 0; t < taps; t++) rows[j * taps + t] = to + t * plane + j * width;
      }
      transpose(k.count, c.count * taps, rows_from(0), [first = rows.data()](int64_t j) { return first[j]; });
    } else {
      for (int64_t j = 0; j < c.count; j++) {
        transpose(k.count, taps, rows_from(j * w.c_stride), rows_to(to + j * width, plane));
      }
    }
  });
}

// Rounds both to bf16.
ALWAYS_INLINE Vec bf16_pair(Vec first, Vec second) {
  return Vec(Bits(as_stored<Bf16>(first)) >> 16 | Bits(as_stored<Bf16>(second)));
}

// As pack_panel, for bf16 products: [tap][pair of c][k]. `to` has room for the unpaired panel.
inline void pack_pairs(const Weights& w, int64_t taps, Range k, Range c, float* to, int64_t width) {
  const bool even = (w.k_stride | c.first | c.count | (taps > 1 ? w.tap_stride : 0)) % 2 == 0;
  if (w.dtype == Dtype::bf16 && w.c_stride == 1 && even && reinterpret_cast<std::uintptr_t>(w.data) % 4 == 0 &&
      w.k_stride > 2) {
    const Weights words{w.data, Dtype::f32, w.k_stride / 2, 1, taps > 1 ? w.tap_stride / 2 : 0};
    if (words.tap_stride != 1) return pack_panel(words, taps, k, {c.first / 2, c.count / 2}, to, width);
  }
  pack_panel(w, taps, k, c, to, width);
  float* pair = to;
  for (int64_t t = 0; t < taps; t++) {
    for (int64_t j = 0; j < c.count; j += 2, pair += width) {
      const float* const row = to + (t * c.count + j) * width;
      for (int64_t i = 0; i < k.count; i += kLanes) {
        store(pair + i, bf16_pair(load(row + i), j + 1 < c.count ? load(row + width + i) : Vec{}));
      }
    }
  }
}

// Word i of `to` gets value i of both rows, over whole vectors. Without a second row it is zero.
ALWAYS_INLINE void interleave(const Bf16* first, const Bf16* second, float* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes)
    store(to + i, Vec(Bits(load(first + i)) >> 16 | (second ? Bits(load(second + i)) : Bits{})));
}

// Lists what pack_panel will read.
inline void look_ahead(const Weights& w, int64_t taps, Range k, Range c, Lookahead& ahead) {
  const int64_t element = bytes_of(w.dtype);
  const bool k_outer = w.k_stride > w.c_stride;
  const int64_t first = k.first * w.k_stride + c.first * w.c_stride, runs = w.tap_stride == 1 ? 1 : taps;
  for (int64_t t = 0; t < runs; t++) {
    ahead.add(static_cast<const char*>(w.data) + (first + t * w.tap_stride) * element,
              (k_outer ? c : k).count * taps / runs * element, (k_outer ? k : c).count,
              (k_outer ? w.k_stride : w.c_stride) * element);
  }
}

// The reverse of pack_panel, for a weight gradient whose rows are `pitch` apart and whose taps are `plane` apart.
[[gnu::noinline]] inline void unpack_panel(const float* from, int64_t pitch, int64_t plane, int64_t taps, Range k,
                                           Range c, const Weights& w) {
  with_type(w.dtype, [&]<class T>(T) {
    T* to = static_cast<T*>(w.data) + k.first * w.k_stride + c.first * w.c_stride;
    const auto rows_to = [&](int64_t offset) {
      return [first = to + offset, step = w.k_stride](int64_t j) { return first + j * step; };
    };
    if (w.k_stride == 1) {
      for (int64_t j = 0; j < c.count; j++) {
        for (int64_t t = 0; t < taps; t++)
          convert(from + t * plane + j * pitch, to + j * w.c_stride + t * w.tap_stride, k.count);
      }
      return;
    }
    if (taps > 1 && w.tap_stride == 1) {
      std::vector<const float*> rows;
      rows.reserve(c.count * taps);
      for (int64_t j = 0; j < c.count; j++) {
        for (int64_t t = 0; t < taps; t++) rows.push_back(from + t * plane + j * pitch);
      }
      return transpose(c.count * taps, k.count, [&](int64_t i) { return rows[i]; }, rows_to(0));
    }
    for (int64_t t = 0; t < taps; t++) {
      transpose(c.count, k.count, [=](int64_t i) { return from + t * plane + i * pitch; }, rows_to(t * w.tap_stride));
    }
  });
}

}  // namespace mkldnn_ext::kernels::TIER
