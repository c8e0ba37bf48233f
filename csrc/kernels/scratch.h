// The layout of a task's scratch memory. Each method has one class that derives from ScratchLayout. The planner builds
// it to see what fits the cache, and the kernel builds it to find its buffers.
#pragma once

#include "kernels/format.h"
#include "kernels/grid.h"

namespace mkldnn_ext::kernels {

struct ScratchPart {
  int64_t first = 0, floats = 0;
  float* in(float* scratch) const { return scratch + first; }
};

class ScratchLayout {
 public:
  int64_t floats = 0;

 protected:
  // Each part starts on a cache line.
  ScratchPart take(int64_t count) {
    const ScratchPart part{floats, count};
    floats += round_up(count, kLineFloats);
    return part;
  }
};

// As round_up, without a division: `lanes` is a power of two.
constexpr int64_t whole_vectors(int64_t count, int64_t lanes) { return (count + lanes - 1) & -lanes; }

// The staged pitch for `words`: whole vectors, and never a multiple of 256 bytes, which would crowd few cache sets.
constexpr int64_t staged_pitch(int64_t words, int64_t lanes) {
  const int64_t pitch = whole_vectors(words, lanes);
  return pitch % 64 ? pitch : pitch + kLineFloats;
}

// The same where few channels stay unpadded, so that a row of a window is one run.
constexpr int64_t compact_pitch(int64_t words, int64_t lanes, bool pads = false) {
  return !pads && words < lanes ? words : staged_pitch(words, lanes);
}

// A staged copy has room for a whole vector at its last pixel.
constexpr int64_t staged_floats(int64_t pixels, int64_t pitch) {
  return round_up(pixels * pitch + kLineFloats, kLineFloats);
}

// The scratch in which gemm/by_tiles.h copies two tiles' rows of a and a panel of b, for a sum of that many words.
constexpr int64_t amx_copy_floats(Format format, int64_t words, int64_t width, int64_t lanes) {
  const int64_t padded = whole_vectors(words, lanes);
  return format == Format::amx ? 2 * lanes * odd_lines(padded) + padded * width : 0;
}

}  // namespace mkldnn_ext::kernels
