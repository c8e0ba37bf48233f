// A box of an image as planes.
#pragma once

#include "kernels/conv/planar/plan.h"
#include "kernels/io/boxes.h"
#include "kernels/io/transpose.h"

namespace mkldnn_ext::kernels::TIER {

class Planes {
 public:
  Planes(int64_t batch, BoxSize box, const PlanesScratch& layout)
      : lines(layout.lines),
        boxes(batch, lines.axes, box, layout.channels),
        pitch(layout.pitch),
        channels_(layout.channels) {}

  // Where grid point 0 finds channel c at these offsets.
  int64_t offset(const Extent& at, int64_t c) const {
    const int64_t pixel =
        (at[0] * boxes.strides()[0] + at[1] * boxes.strides()[1] - boxes.low_offset()) / channels_ + at[2];
    return (pixel % lines.fold * channels_ + c) * pitch + pixel / lines.fold;
  }

  // Everything that a line's last vector reads is defined afterwards.
  void stage(const Input& x, const Box& box, Range channels, float* staged, float* planes) const {
    const int64_t count = lines.fold * channels_;
    float* const dense = count == 1 ? planes : staged;
    if (box.points() < boxes.most_points() || channels.count < channels_) fill(dense, 0, count * lines.floats);
    boxes.stage(x, box, channels, dense);
    if (count > 1) transpose_matrix(lines.floats, count, staged, count, planes, pitch);
    for (int64_t i = 0; i < count; i++) store(planes + i * pitch + lines.floats, Vec{});
  }

  // Calls body(first point, its place in a plane, rows) for each line of the box.
  template <class F>
  void for_lines(Box box, F body) const {
    const int64_t rows = std::min(lines.rows, box.axis[1].count);
    if (rows > 1) box.axis[1].count = 1;
    boxes.for_rows(box, [&](const Point& point) { body(point, point.staged / channels_ / lines.fold, rows); });
  }

  const Lines lines;
  const Boxes boxes;
  const int64_t pitch;  // between planes

 private:
  const int64_t channels_;
};

}  // namespace mkldnn_ext::kernels::TIER
