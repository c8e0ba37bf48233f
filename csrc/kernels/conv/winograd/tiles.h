// Carries the tiles of an image to the planes on which Winograd multiplies, and back.
#pragma once

#include "kernels/conv/winograd/plan.h"
#include "kernels/conv/winograd/transform.h"
#include "kernels/io/epilogue.h"

namespace mkldnn_ext::kernels::TIER {

// Planes of an image that threads share are always prefetched. This says whether those of the weights are too, and a
// task's own that overflow its cache. Narrower vectors read them no faster than the hardware's prefetcher follows.
constexpr bool kPrefetchesAllPlanes = kLanes >= 16;

// The floats between neighbouring branches, tiles and vectors of channels in a plane.
struct PlaneLayout {
  int64_t branch, tile, vector;
};

// Reads the inputs of every branch or, with Carried::gradient, the gradient of the results.
class TileReader {
 public:
  TileReader(Carried what, int64_t batch, const Tiling& tiling, int64_t pitch, int64_t plane)
      : boxes(batch, what == Carried::input ? tiling.input_axes() : tiling.result_axes(), tiling.box, pitch),
        transform_(what, tiling.each(&TiledAxis::n),
                   what == Carried::input ? tiling.each(&TiledAxis::n) : tiling.each(&TiledAxis::m),
                   line_strides(what, tiling), plane) {
    for (int64_t b = 0; b < (what == Carried::input ? tiling.branches() : 1); b++) {
      const auto branch = tiling.branch(b);
      int64_t& offset = offsets_.emplace_back(0);
      for (int d = 0; d < 3; d++) offset += branch[d].position * boxes.strides()[d];
    }
  }

  double work(int64_t tiles, int64_t vectors) const {
    return 1.0 * tiles * vectors * offsets_.size() * transform_.work();
  }

  // `tiles` neighbours in a row of the staged copy.
  void read(const float* staged, int64_t tiles, int64_t vectors, float* to, PlaneLayout layout,
            Lookahead& ahead) const {
    for (const int64_t offset : offsets_) {
      transform_(staged + offset, to, {tiles, boxes.point_stride(2), layout.tile}, {vectors, kLanes, layout.vector},
                 &ahead);
      to += layout.branch;
    }
  }

  void read(const float* staged, const Box& box, int64_t vectors, float* to, PlaneLayout layout,
            Lookahead& ahead) const {
    boxes.for_rows(box, [&](const Point& row) {
      read(staged + row.staged, box.axis[2].count, vectors, to, layout, ahead);
      to += box.axis[2].count * layout.tile;
    });
  }

  const Boxes boxes;

 private:
  Extent line_strides(Carried what, const Tiling& tiling) const {
    Extent strides = boxes.strides();
    for (int d = 0; d < 3 && what == Carried::input; d++) strides[d] *= tiling.axes[d].step;
    return strides;
  }

  const Transform transform_;
  std::vector<int64_t> offsets_;
};

// Writes one panel's results from planes that are laid out [tile][width].
class TileWriter {
 public:
  TileWriter(const Epilogue& epilogue, const Tiling& tiling, int64_t plane)
      : boxes(epilogue.to.batch, tiling.result_axes(), tiling.box, 1),
        epilogue_(epilogue),
        tile_(tiling.each(&TiledAxis::m)),
        spacing_(tiling.each([](const TiledAxis& axis) { return axis.results.spacing; })),
        steps_(result_steps()),
        run_(std::max<int64_t>(WinogradScratch::kWrittenRows / volume(tile_), 1)),
        to_rows_(Carried::results, tiling.each(&TiledAxis::n), tile_, dense_strides(tile_, kPanel), plane),
        to_image_(Carried::results, tiling.each(&TiledAxis::n), tile_, steps_, plane) {
    for (int64_t t = 0; t < run_; t++) {
      for (int64_t d = 0; d < tile_[0]; d++) {
        for (int64_t h = 0; h < tile_[1]; h++) {
          for (int64_t w = 0; w < tile_[2]; w++)
            rows_.push_back(d * steps_[0] + h * steps_[1] + (t * tile_[2] + w) * steps_[2]);
        }
      }
    }
  }

  struct Place {
    int64_t base;  // the offset of a tile's first result in the image
    Extent room;   // the results from there to the end of the image
  };

  Place place(const Point& tile) const {
    const Image& y = epilogue_.to;
    auto [sample, at] = boxes.origin(tile.sample);
    Extent room;
    for (int d = 0; d < 3; d++) {
      at[d] += tile.at[d] * tile_[d] * spacing_[d];
      room[d] = std::max<int64_t>(spacing_[d] == 1 ? y.size[d] - at[d] : ceil_div(y.size[d] - at[d], spacing_[d]), 0);
    }
    return {offset_at(y, sample, at), room};
  }

  // Of a result in the image, from its tile's first.
  int64_t offset_in_tile(int64_t d, int64_t h, int64_t w) const {
    return d * steps_[0] + h * steps_[1] + w * steps_[2];
  }

  // `left_out` is null, or says for each result of each tile whether the caller will write it afterwards.
  [[gnu::noinline]] void write(float* m, const Box& box, const char* left_out, PanelWriter& output,
                               float* values) const {
    const Image& y = epilogue_.to;
    const Range k = output.channels;
    const int64_t vectors = ceil_div(k.count, kLanes), width = vectors * kLanes, area = volume(tile_);
    const bool in_place = epilogue_.is_plain() && !epilogue_.bias && !epilogue_.streamed && k.count == width;
    boxes.for_rows(box, [&](const Point& row) {
      const auto [base, room] = place(row);
      const int64_t tiles = box.axis[2].count, tile_step = tile_[2] * steps_[2];
      const int64_t whole = room[0] >= tile_[0] && room[1] >= tile_[1] ? std::min(tiles, room[2] / tile_[2]) : 0;
      int64_t t = 0;
      if (in_place && whole) {
        to_image_(m, static_cast<float*>(y.data) + base + k.first, {whole, width, tile_step},
                  {vectors, kLanes, kLanes});
        t = whole;
      }
      for (int64_t count; t < tiles; t += count) {
        count = std::min(run_, tiles - t);
        const char* const skips = left_out ? left_out + t * area : nullptr;
        const int64_t skipped = skips ? std::count(skips, skips + count * area, 1) : 0;
        if (skipped == count * area) continue;
        float* const rows = area == 1 && width == kPanel ? m + t * width : values;  // one plane needs no transform
        if (rows == values) to_rows_(m + t * width, values, {count, width, area * kPanel}, {vectors, kLanes, kLanes});
        if (t + count <= whole && !skipped) {
          output.take(rows, base + t * tile_step, rows_.data(), count * area);
        } else {
          take_some(output, rows, base + t * tile_step, count, width, {room[0], room[1], room[2] - t * tile_[2]},
                    skips);
        }
      }
      m += tiles * width;
      if (left_out) left_out += tiles * area;
    });
  }

  const Boxes boxes;

 private:
  Extent result_steps() const {
    Extent steps = dense_strides(epilogue_.to.size, epilogue_.to.pitch);
    for (int d = 0; d < 3; d++) steps[d] *= spacing_[d];
    return steps;
  }

  // Leaves out the results that lie beyond the image, and those that `skips` names.
  void take_some(PanelWriter& output, float* values, int64_t base, int64_t tiles, int64_t width, const Extent& room,
                 const char* skips) const {
    int64_t rows[kMostPlanes], count = 0;
    for (int64_t t = 0; t < tiles; t++) {
      const int64_t columns = std::min(tile_[2], room[2] - t * tile_[2]);
      for (int64_t d = 0; d < std::min(tile_[0], room[0]); d++) {
        for (int64_t h = 0; h < std::min(tile_[1], room[1]); h++) {
          const int64_t first = ((t * tile_[0] + d) * tile_[1] + h) * tile_[2];
          for (int64_t i = first; i < first + columns; i++) {
            if (skips && skips[i]) continue;
            for (int64_t c = 0; c < width && i != count; c += kLanes)
              store(values + count * kPanel + c, load(values + i * kPanel + c));
            rows[count++] = rows_[i];
          }
        }
      }
    }
    if (count) output.take(values, base, rows, count);
  }

  const Epilogue& epilogue_;
  const Extent tile_, spacing_, steps_;
  const int64_t run_;
  const Transform to_rows_, to_image_;
  std::vector<int64_t> rows_;
};

}  // namespace mkldnn_ext::kernels::TIER
