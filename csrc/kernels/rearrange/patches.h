// unfold and fold, on contiguous memory. A task is one plane, which is one channel of one sample. It keeps a padded
// copy in which each row is split into its phases, the positions with the same remainder by the stride. What one tap
// reads of a row is then a contiguous run, whatever the stride and the dilation.
//
//   scratch  [padded row][phase][position / stride]
//   patches  [plane][tap][row of windows][window]
#pragma once

#include "kernels/io/transpose.h"

namespace mkldnn_ext::kernels::TIER {

template <class T>
class PatchPlanes {
 public:
  explicit PatchPlanes(const Patches& given) : p_(given) {}

  void unfold() const {
    for_planes([&](T* image, T* patches, float* phases, float* row) {
      fill(row, 0, pitch_);
      for (int64_t i = 0; i < p_.size[1]; i++) {
        float* const to = phases + (i + w_.padding[1]) * pitch_;
        convert(image + i * p_.size[2], (stride_ == 1 ? to : row) + w_.padding[2], p_.size[2]);
        if (stride_ > 1) transpose_matrix(steps_, stride_, row, stride_, to, steps_);
      }
      for_runs(patches, phases,
               [count = p_.windows[2]](T* run, float* values) INLINE_LAMBDA { convert(values, run, count); });
    });
  }

  void fold() const {
    for_planes([&](T* image, T* patches, float* phases, float* row) {
      for_runs(patches, phases, [count = p_.windows[2]](T* run, float* sums) INLINE_LAMBDA {
        for_vectors(count, [=](int64_t j, auto lanes) INLINE_LAMBDA { add_to(sums + j, load(run + j, lanes)); });
      });
      for (int64_t i = 0; i < p_.size[1]; i++) {
        const float* const from = phases + (i + w_.padding[1]) * pitch_;
        if (stride_ > 1) transpose_matrix(stride_, steps_, from, steps_, row, stride_);
        convert((stride_ == 1 ? from : row) + w_.padding[2], image + i * p_.size[2], p_.size[2]);
      }
    });
  }

 private:
  // Calls body(the plane's image, its patches, the padded copy full of zeros, room for one row).
  template <class F>
  void for_planes(F body) const {
    const int64_t patch_elements = volume(w_.kernel) * volume(p_.windows);
    const int64_t floats = (p_.size[1] + 2 * w_.padding[1]) * pitch_ + kLanes;
    parallel_tasks(threads_for(0.25 * p_.planes * (patch_elements + floats)), p_.planes, floats + pitch_,
                   [&](int64_t plane, float* scratch) {
                     fill(scratch, 0, floats);
                     body(static_cast<T*>(p_.image) + plane * volume(p_.size),
                          static_cast<T*>(p_.patches) + plane * patch_elements, scratch, scratch + floats);
                   });
  }

  // Calls body(a row of a tap's patches, where that lies in the padded copy).
  template <class F>
  ALWAYS_INLINE void for_runs(T* patches, float* phases, F body) const {
    const int64_t rows = p_.windows[1], count = p_.windows[2], step = w_.stride[1] * pitch_;
    for (int64_t tap = 0; tap < volume(w_.kernel); tap++) {
      const int64_t down = tap / w_.kernel[2] * w_.dilation[1], across = tap % w_.kernel[2] * w_.dilation[2];
      float* const first = phases + down * pitch_ + across % stride_ * steps_ + across / stride_;
      for (int64_t i = 0; i < rows; i++, patches += count) body(patches, first + i * step);
    }
  }

  const Patches& p_;
  const Window& w_ = p_.window;
  const int64_t stride_ = w_.stride[2], steps_ = ceil_div(p_.size[2] + 2 * w_.padding[2], stride_);
  const int64_t pitch_ = steps_ * stride_;
};

inline void unfold(const Patches& patches) {
  with_type(patches.dtype, [&]<class T>(T) { PatchPlanes<T>(patches).unfold(); });
}

inline void fold(const Patches& patches) {
  with_type(patches.dtype, [&]<class T>(T) { PatchPlanes<T>(patches).fold(); });
}

}  // namespace mkldnn_ext::kernels::TIER
