// unfold and fold, on contiguous memory. A plane is one channel of one sample. A task keeps a padded copy of its plane,
// in which each row is split into its phases: the columns with the same remainder by the stride. What one tap reads of
// a row is then a contiguous run, whatever the stride and the dilation.
//
//   padded copy  [padded row][phase][column / stride]
//   patches      [plane][tap][row of windows][window]
//
//   in parallel: planes
//     unfold: fill the padded copy from the image; for each tap and row of windows, copy a run to the patches
//     fold:   for each tap and row of windows, add a run to the padded copy; copy that to the image
#pragma once

#include "kernels/io/transpose.h"

namespace mkldnn_ext::kernels::TIER {

template <class T>
class PatchPlanes {
 public:
  explicit PatchPlanes(const Patches& arguments) : arguments_(arguments) {}

  void unfold() const {
    for_planes([&](T* image, T* patches, float* padded, float* unsplit_row) {
      fill(unsplit_row, 0, pitch_);
      for (int64_t i = 0; i < height_; i++) {
        float* const row = padded + (i + window_.padding[1]) * pitch_;
        convert(image + i * width_, (stride_ == 1 ? row : unsplit_row) + window_.padding[2], width_);
        if (stride_ > 1) transpose_matrix(phase_length_, stride_, unsplit_row, stride_, row, phase_length_);
      }
      for_runs(patches, padded,
               [](T* run, float* values, int64_t count) INLINE_LAMBDA { convert(values, run, count); });
    });
  }

  void fold() const {
    for_planes([&](T* image, T* patches, float* padded, float* unsplit_row) {
      for_runs(patches, padded, [](T* run, float* sums, int64_t count) INLINE_LAMBDA {
        for_vectors(count, [=](int64_t j, auto lanes) INLINE_LAMBDA { add_to(sums + j, load(run + j, lanes)); });
      });
      for (int64_t i = 0; i < height_; i++) {
        const float* const row = padded + (i + window_.padding[1]) * pitch_;
        if (stride_ > 1) transpose_matrix(stride_, phase_length_, row, phase_length_, unsplit_row, stride_);
        convert((stride_ == 1 ? row : unsplit_row) + window_.padding[2], image + i * width_, width_);
      }
    });
  }

 private:
  // Calls body(the plane's image, its patches, a padded copy full of zeros, scratch for one row) for each plane.
  template <class F>
  void for_planes(F body) const {
    const int64_t patch_elements = volume(window_.kernel) * volume(arguments_.windows);
    const int64_t padded_floats = (height_ + 2 * window_.padding[1]) * pitch_ + kLanes;  // fold adds whole vectors
    const int64_t threads = threads_for(0.25 * arguments_.planes * (patch_elements + padded_floats));
    parallel_tasks(threads, arguments_.planes, padded_floats + pitch_, [&](int64_t plane, float* scratch) {
      T* const image = static_cast<T*>(arguments_.image) + plane * height_ * width_;
      T* const patches = static_cast<T*>(arguments_.patches) + plane * patch_elements;
      fill(scratch, 0, padded_floats);
      body(image, patches, scratch, scratch + padded_floats);
    });
  }

  // Calls body(a run in the patches, the same run in the padded copy, its length) for each tap and row of windows.
  template <class F>
  ALWAYS_INLINE void for_runs(T* patches, float* padded, F body) const {
    const int64_t window_rows = arguments_.windows[1], run_length = arguments_.windows[2];
    const int64_t row_step = window_.stride[1] * pitch_;
    for (int64_t tap = 0; tap < volume(window_.kernel); tap++) {
      const int64_t row = tap / window_.kernel[2] * window_.dilation[1];
      const int64_t column = tap % window_.kernel[2] * window_.dilation[2];
      float* const first = padded + row * pitch_ + column % stride_ * phase_length_ + column / stride_;
      for (int64_t i = 0; i < window_rows; i++) {
        body(patches, first + i * row_step, run_length);
        patches += run_length;
      }
    }
  }

  const Patches& arguments_;
  const Window& window_ = arguments_.window;
  const int64_t height_ = arguments_.size[1], width_ = arguments_.size[2];
  const int64_t stride_ = window_.stride[2];  // along a row
  const int64_t phase_length_ = ceil_div(width_ + 2 * window_.padding[2], stride_);
  const int64_t pitch_ = phase_length_ * stride_;  // of the padded copy
};

inline void unfold(const Patches& patches) {
  with_type(patches.dtype, [&]<class T>(T) { PatchPlanes<T>(patches).unfold(); });
}

inline void fold(const Patches& patches) {
  with_type(patches.dtype, [&]<class T>(T) { PatchPlanes<T>(patches).fold(); });
}

}  // namespace mkldnn_ext::kernels::TIER
