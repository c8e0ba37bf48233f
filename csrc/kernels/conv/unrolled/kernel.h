// What the unrolled method's two kernels have in common. They compute a depthwise layer with a window of 3x3, whose
// weights fit the registers, on one vector of channels of a box at a time. x is read where it lies, and its norm and
// activation are applied in registers. So one loop reads, multiplies and writes, and the core overlaps all three.
//
// A task prefetches all channels of the next box, which lie together in memory.
#pragma once

#include "kernels/conv/driver.h"
#include "kernels/conv/unrolled/plan.h"

namespace mkldnn_ext::kernels::TIER {

class UnrolledKernel : public BoxKernel {
 public:
  using BoxKernel::BoxKernel;

 protected:
  static constexpr int64_t kPixelsPerFetch = 8;

  // One vector of channels of a box of one sample.
  struct Column {
    Box box;
    Range channels;
    // The pixel of x at row h and column w of the image is at x[origin + h * row + w * pitch].
    const void* x;
    int64_t origin, row, pitch;
  };

  // Calls body(std::type_identity<Activator>, T{}, column) for each column of a panel. `x_boxes` stage x if they must.
  void for_columns(const Task& task, Range panel, const Boxes& x_boxes, float* staged, auto body) const {
    const bool is_staged = !fast_x_ && !conv_.x.is_plain();
    const int64_t pitch = is_staged ? layout_.pitch : x_form_.pitch;
    const int64_t row = is_staged ? x_boxes.strides()[1] : conv_.x.size[2] * pitch;
    with_type(conv_.x.dtype, [&]<class T>(T) {
      for (int64_t sample = task.box.samples.first; sample < task.box.samples.end(); sample++) {
        const Box box{{sample, 1}, task.box.axis};
        int64_t origin = sample * conv_.x.size[1] * row;
        if (is_staged) {
          x_boxes.in_halves().stage<T>(conv_.x, box, panel, staged);
          origin = -dot(x_boxes.first_position(box), x_boxes.strides()) - panel.first;
        }
        for_blocks(panel, kLanes, [&](Range channels) {
          const Column column{box, channels, is_staged ? staged : x_form_.data, origin + channels.first, row, pitch};
          with_activator(x_form_.act.kind, [&]<class A>(std::type_identity<A> activator) INLINE_LAMBDA {
            if constexpr (A::kKind != Act::none) body(activator, T{}, column);
          });
        });
      }
    });
  }

  template <class T>
  ALWAYS_INLINE Normalizer<T> norm_of(const Column& column) const {
    Normalizer<T> norm(x_form_, column.box.samples.first, column.channels.first);
    norm.has_offset = false;  // which the compiler then knows too
    return norm;
  }

  template <class T>
  ALWAYS_INLINE static void store_result(T* to, Vec value, int lanes, bool streams) {
    if constexpr (std::is_same_v<T, float>) {
      if (streams) return stream(to, value);
    }
    store(to, value, lanes);
  }

  // A streaming store has to fill its cache line at once.
  bool is_streamed() const { return epilogue_ && epilogue_->streamed && kLanes * bytes_of(result_.dtype) == 64; }

  // Lists the memory of a task.
  void list_memory(const Place& place, Lookahead& ahead) const {
    const Range channels = writes(place.block);
    boxes_.look_ahead(is_forward_ ? conv_.x : conv_.y, place.box, channels, ahead);
    if (!is_forward_) result_boxes_.look_ahead(conv_.x, place.box, channels, ahead);
    if (epilogue_ && !is_streamed()) result_boxes_.look_ahead({result_}, place.box, channels, ahead);
  }

  // The kernels stage panel by panel. They read across the order of memory, which no hardware prefetcher follows, so a
  // task that the one before has not prefetched does so itself.
  void stage(const Task& task) const override {
    thread_local Place prefetched{-1, -1};
    if (std::exchange(prefetched, task.next) == task.place) return;
    list_memory(task.place, task.ahead);
    task.ahead.fetch(task.ahead.lines());
    task.ahead.clear();
  }

  Grid grid() const { return {boxes_, result_boxes_, ceil_div(conv_.groups, plan_.result_block), layout_.floats}; }

  const bool is_forward_ = conv_.pass == Pass::forward;
  const Gather gather_{conv_.window, (is_forward_ ? conv_.y : conv_.x).size, !is_forward_};
  const UnrolledScratch layout_{plan_, kRegisters, gather_, is_forward_};
  const Boxes boxes_{input_.batch, gather_.axes, plan_.box, layout_.pitch};
  const Boxes result_boxes_{input_.batch, gather_.result_axes(), plan_.box, layout_.pitch};
  PackedWeights weights_{{ceil_div(conv_.groups, kPanel), taps_, 1, kPanel}, [this](int64_t p) {
                           return WeightPanel{conv_.weights, piece(conv_.groups, kPanel, p), {0, 1}};
                         }};

 private:
  // x's expression, if it is one activation of a norm.
  const FastCase* find_fast_x() const {
    const std::span programs = conv_.x.programs;
    if (programs.size() != 1 || !programs[0].fast) return nullptr;
    const FastCase& fast = *programs[0].fast;
    return fast.mean && !fast.addend && !fast.offset ? &fast : nullptr;
  }

  // So that fewer loops are compiled, a missing norm is the identity, and a missing activation a clamp without bounds.
  FastCase complete_form() const {
    FastCase form = fast_x_ ? *fast_x_ : FastCase{conv_.x, zeros_.data(), ones_.data(), zeros_.data()};
    if (form.act.kind == Act::none) form.act = {Act::clamp, NAN, NAN};
    return form;
  }

 protected:
  const FastCase* const fast_x_ = find_fast_x();
  const std::vector<float> zeros_ = std::vector<float>(fast_x_ ? 0 : conv_.groups + kChannelSlack);
  const std::vector<float> ones_ = std::vector<float>(zeros_.size(), 1);
  const FastCase x_form_ = complete_form();
};

}  // namespace mkldnn_ext::kernels::TIER
