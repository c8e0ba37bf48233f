// The noise of a weight gradient's elements; see contract.h. Transforms mix the values of a tile, and a scaled format
// mixes those of a box, but nothing mixes two channels. So the squared noise is a sum over such "patches", of the
// product of the two channels' "energies" there: their sums of squares, each weighted by its place in the tile.
#pragma once

#include "kernels/conv/guards/contract.h"
#include "kernels/io/boxes.h"

namespace mkldnn_ext::kernels::TIER {

// How the tiles of y make up patches. Without Winograd's transforms, a tile is a pixel.
struct PatchGrid {
  static constexpr int64_t kLeastResults = 16;  // of a patch, which bounds the memory

  const Boxes& boxes;
  Extent tile;
  int64_t patch_tiles, box_tiles;  // the second may be more than a box has, so that the next starts a patch

  int64_t count() const { return ceil_div(boxes.count() * box_tiles, patch_tiles); }

  // Calls body(patch, sample, position) for evenly spread pixels of y, and for at least one in each patch.
  template <class F>
  void for_places(F body) const {
    const int64_t step = ceil_div(kLeastResults, volume(tile));
    for (int64_t box = 0; box < boxes.count(); box++) {
      int64_t next = 0;
      boxes.for_points(boxes[box], [&](int64_t index, const Point& point) {
        if (index < next) return;
        next += step;
        Extent middle;
        for (int d = 0; d < 3; d++) middle[d] = point.at[d] * tile[d] + tile[d] / 2;
        body((box * box_tiles + index) / patch_tiles, point.sample, middle);
      });
    }
  }
};

// Those of one operand, [patch][channel]. An energy is zero only if all of its values are.
class Energies {
 public:
  Energies(int64_t channel_count, const PatchGrid& of, float weight)
      : channels(channel_count), grid(of), patch_weight(weight) {}

  // Once all boxes are measured, this divides each channel's energies by their sum. It returns false if a channel is
  // not finite, or too large.
  bool normalize() {
    Bits is_spoilt{};
    for_vectors(channels, [&](int64_t c, auto lanes) INLINE_LAMBDA {
      Vec sum{}, count{};
      for (int64_t patch = 0; patch < patches; patch++) {
        const Vec energy = load(of(patch) + c, lanes);
        sum += energy;
        count += energy > 0.f ? splat(1) : Vec{};
      }
      is_spoilt |= ~Bits(sum < kMostSquare);
      store(&norms[c], sqrt(max(sum, splat(kLeastSquare))) / kPrescale);
      store(&live_patches[c], count);
      const Vec inverse = 1.f / sum;
      for (int64_t patch = 0; patch < patches; patch++) {
        constexpr float kQuietest = 1e-18f;  // whose square does not underflow
        const Vec energy = load(of(patch) + c, lanes);
        store(of(patch) + c, energy > 0.f ? max(energy * inverse, splat(kQuietest)) : Vec{});
      }
    });
    fill(of(patches), 0, kLanes);  // which a GEMM reads
    return !any_lane(is_spoilt);
  }

  float* of(int64_t patch) const { return energies_.data() + patch * pitch; }

  const int64_t channels, pitch = round_up(channels, kLanes);
  const PatchGrid grid;
  const int64_t patches = grid.count();
  float patch_weight;  // the energy of a patch of ones
  // Of each channel: the root of the sum of its energies, and the number of those that are not zero.
  std::vector<float> norms = std::vector<float>(pitch + kChannelSlack), live_patches = norms;

 private:
  const Scratch energies_{patches * pitch + kLanes};
};

// Measures them for Winograd's tiles. In a scaled format a patch is a box.
class TileEnergies : public Energies {
 public:
  TileEnergies(int64_t channel_count, const Boxes& boxes, const Tiling& tiling, Format format, bool is_x)
      : Energies(channel_count, patches_of(boxes, tiling.each(&TiledAxis::m), format), 0) {
    const auto along = [&](int d) { return gradient_error_weights(tiling.axes[d], is_x, d == 2 ? tiling.fold : 1); };
    const std::array weights{along(0), along(1), along(2)};
    const int64_t step = boxes.strides()[2];
    for (size_t d = 0; d < weights[0].size(); d++) {
      for (size_t h = 0; h < weights[1].size(); h++) {
        for_blocks({0, std::ssize(weights[2])}, joined_, [&](Range run) {
          loads_.push_back({static_cast<int>(d * boxes.strides()[0] + h * boxes.strides()[1] + run.first * step),
                            static_cast<int>(run.count * step)});
          for (int64_t lane = 0; lane < (joined_ > 1 ? kLanes : 1); lane++) {
            const float weight =
                lane / step < run.count ? weights[0][d] * weights[1][h] * weights[2][run.first + lane / step] : 0;
            factors_.push_back(kPrescale * std::sqrt(weight));
          }
        });
      }
    }
    patch_weight = grid.patch_tiles;
    for (const std::vector<float>& axis : weights) patch_weight *= std::reduce(axis.begin(), axis.end());
  }

  // Measures channels `c` of the staged copy of a box.
  [[gnu::noinline]] void measure(const float* staged, int64_t index, Range c) const {
    if (joined_ > 1) return measure_vectors<1, true>(staged, index, c);
    for_blocks({0, c.count}, 4 * kLanes, [&](Range part) {
      with_constant<4>(ceil_div(part.count, kLanes), [&](auto vectors) {
        measure_vectors<vectors(), false>(staged + part.first, index, {c.first + part.first, part.count});
      });
    });
  }

 private:
  // Small tiles share a patch, which can only raise the noise.
  static PatchGrid patches_of(const Boxes& boxes, const Extent& tile, Format format) {
    const int64_t tiles = is_scaled(format) ? boxes.most_points() : ceil_div(PatchGrid::kLeastResults, volume(tile));
    return {boxes, tile, tiles, round_up(boxes.most_points(), tiles)};
  }

  struct Load {
    int offset, lanes;
  };

  template <int Vectors, bool Joined>
  void measure_vectors(const float* staged, int64_t index, Range c) const {
    constexpr int kSets = 4 / Vectors;  // of sums, which take turns to hide the FMA's latency
    Vec sums[kSets][Vectors] = {};
    Bits bits[Vectors] = {};  // which tell zeros from values that are too small to square
    int64_t patch = index * box_patches_, tiles = 0;
    const auto end_patch = [&]() INLINE_LAMBDA {
      UNROLL for (int v = 0; v < Vectors; v++) {
        Vec energy = bits[v] << 1 != 0 ? splat(kLeastSquare * PatchGrid::kLeastResults) : Vec{};
        bits[v] = Bits{};
        UNROLL for (int set = 0; set < kSets; set++) {
          energy += sums[set][v];
          sums[set][v] = Vec{};
        }
        store(of(patch) + c.first + v * kLanes, Joined ? folded(energy) : energy,
              static_cast<int>(std::min<int64_t>(c.count - v * kLanes, kLanes)));
      }
      patch++;
      tiles = 0;
    };
    boxes_.for_points(boxes_[index], [&](int64_t, const Point& tile) INLINE_LAMBDA {
      const float* factor = factors_.data();
      for (const Load& part : loads_) {
        const float* const from = staged + tile.staged + part.offset;
        UNROLL for (int v = 0; v < Vectors; v++) {
          const Vec value = Joined ? load(from, part.lanes) : load(from + v * kLanes);
          const Vec scaled = value * (Joined ? load(factor) : splat(*factor)), sum = sums[0][v] + scaled * scaled;
          bits[v] |= Bits(value);
          UNROLL for (int set = 1; set < kSets; set++) sums[set - 1][v] = sums[set][v];
          sums[kSets - 1][v] = sum;
        }
        factor += Joined ? kLanes : 1;
      }
      if (++tiles == grid.patch_tiles) end_patch();
    });
    while (patch < (index + 1) * box_patches_) end_patch();
  }

  // Adds up the lanes of joined pixels.
  ALWAYS_INLINE Vec folded(Vec energy) const {
    const unsigned step = boxes_.strides()[2];
    Vec sum = energy;
    for (unsigned pixel = 1; pixel < joined_; pixel++) sum += permute(energy, (lane_numbers() + pixel * step) % kLanes);
    return sum;
  }

  const Boxes& boxes_ = grid.boxes;
  const int64_t box_patches_ = grid.box_tiles / grid.patch_tiles;
  const int64_t joined_ = std::max<int64_t>(kLanes / boxes_.strides()[2], 1);  // pixels in one vector
  std::vector<Load> loads_;                                                    // of a tile
  std::vector<float> factors_;  // one for each load, or with joined pixels a vector
};

}  // namespace mkldnn_ext::kernels::TIER
