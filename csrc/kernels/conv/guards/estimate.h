// What the planner knows of the guards: their work, and how long a sum in a scaled format may be.
#pragma once

#include "kernels/conv/planner/search.h"

namespace mkldnn_ext::kernels {

// The most terms of a sum, after Winograd's transforms amplify its error. In int16 its relative error is then what
// TF32's products leave, or under half of the limit for bf16. Paired products read their panel faster than the second
// cache delivers it, so it has to fit the first.
inline double longest_scaled_sum(Format format, Precision precision, double amplification = 1) {
  if (format == Format::paired) return 128;
  const double room = (precision == Precision::tf32 ? 2.1e-4 : 4.2e-3) / amplification / product_error(format, 1);
  return room * room;  // the error grows with the root of the length
}

// The channels in a sum of a direct forward pass or input gradient. In int16 it is short enough for TF32.
inline int64_t scaled_chunk(Format format) { return std::min(longest_scaled_sum(format, Precision::tf32), 256.0); }

// Adding up the lanes of a pixel takes as long as reading three more vectors (pixel_sums.h). A few channels are added
// up faster, but they are mostly those of a photo, whose repairs take the difference and more.
inline void count_pixel_sums(const Search& s, double pixels, int64_t channels, Work& work) {
  work.measured += pixels * (s.m.vectors(channels) + 3);
}

// The guard of a weight gradient (witnesses.h).
inline Work witness_work(const Search& s, double amplification) {
  const Problem& p = s.p;
  const double vectors = p.taps() * p.x_channels * s.m.vectors(p.results()), pixels = s.y.pixels;
  Work work(s);
  // The sample compares each element's bits, and finds those of each tap for 32 runs of pixels.
  work.measured = 0.5 * vectors + 32 * p.taps() * s.m.vectors(p.x_channels);
  // Among fewer pixels than the sample has, many pairs of channels are never coactive.
  const bool is_uneven = p.has_uneven_channels || pixels < 64;
  // The search and the repairs read both images about twice. After transforms, a few pairs may need that even if the
  // sample has found the channels even, as happens on photos.
  for (int reading = 0; reading < (is_uneven ? 2 : amplification > 1); reading++) {
    for (const ImageSize* image : {&s.x, &s.y}) {
      work.stage(*image, image->pixels, 0, 1, image->channels);
      work.move(image->bytes);
    }
  }
  if (!is_uneven) return work;
  // Their share of all products is fitted to pretrained ResNets. Its first part is for channels that are never
  // coactive, and its second follows an element's noise over its terms.
  const double contrast = amplification / std::sqrt(pixels) * tolerance_of(Precision::f32) / tolerance_of(p.precision);
  const double density = std::min(p.x.density, p.y.density);
  const double share = 8 / std::sqrt(pixels) + density * std::min(1.8 * std::pow(contrast, 0.6), 2.0);
  work.sparse_fma = share * vectors * pixels;
  return work;
}

inline int64_t witness_tasks(const Problem& p) { return p.groups * ceil_div(p.inputs(), kUnpackedRows); }

}  // namespace mkldnn_ext::kernels
