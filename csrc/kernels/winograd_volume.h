// 3-D Winograd for many channels, where a box of whole 3-D tiles would overflow the cache. The transform along the
// depth is a pass of its own, which leaves Tile + 2 independent 2-D convolutions with the same number of
// multiplications.
#pragma once

#include "kernels/blanks.h"
#include "kernels/winograd.h"

namespace mkldnn_ext::kernels::TIER {

// A slab is one tile deep and as wide as the image. The batch is a list of slabs, taken a few at a time.
template <int Tile>
class WinogradByDepth {
 public:
  WinogradByDepth(const Convolution& conv, Pass pass)
      : conv_(conv),
        pass_(pass),
        per_sample_(ceil_div((pass == Pass::input_gradient ? conv.x : conv.y).size[0], Tile)),
        weight_floats_(round_up(9 * conv.x.channels * conv.y.channels, 16)) {}

  void run() const {
    const int64_t slabs = conv_.x.batch * per_sample_, budget = 6 * cache_floats() * thread_count();
    const int64_t enough_tiles = ceil_div(64 * Tile * Tile, slice_floats(conv_.y) / conv_.y.channels);
    const int64_t fitting = budget / kEdge / (slice_floats(conv_.x) + slice_floats(conv_.y));
    const int64_t most = even_size(slabs, std::max(fitting, enough_tiles), 1);
    const int64_t x_floats = odd_lines(most * slice_floats(conv_.x)),
                  y_floats = odd_lines(most * slice_floats(conv_.y));
    const bool sums = pass_ == Pass::weight_gradient;
    const Scratch x(kEdge * x_floats), y(kEdge * y_floats), weights((kEdge + (sums && most < slabs)) * weight_floats_);
    const int64_t padding = conv_.window.padding[0];

    if (!sums) transform_weights(weights.data());
    for (int64_t i = 0; i * most < slabs; i++) {
      const Range own = piece(slabs, most, i);
      if (pass_ == Pass::input_gradient) {
        split<InputTransform<Tile>>(conv_.y, 2 - padding, own, y.data(), y_floats);
      } else {
        split<InputTransform<Tile>>(conv_.x, padding, own, x.data(), x_floats);
      }
      if (sums) split<Evaluate<Tile, Tile, false>>(conv_.y, 0, own, y.data(), y_floats);
      for (int d = 0; d < kEdge; d++) {
        float* const w = weights.data() + d * weight_floats_;
        float* const part = sums && i > 0 ? weights.data() + kEdge * weight_floats_ : w;
        Convolution flat{slices(conv_.x, own, x.data() + d * x_floats), slices(conv_.y, own, y.data() + d * y_floats),
                         flat_weights(part), nullptr, conv_.window};
        flat.window.kernel[0] = 1, flat.window.padding[0] = 0;
        winograd_pass<Tile, 2>(flat, pass_);
        for (int64_t j = 0; part != w && j < 9 * conv_.x.channels * conv_.y.channels; j += kLanes)
          store(w + j, load(w + j) + load(part + j));
      }
      if (pass_ == Pass::forward) join(y.data(), y_floats, own, conv_.y);
      if (pass_ == Pass::input_gradient) join(x.data(), x_floats, own, conv_.x);
    }
    if (sums) write_weights(weights.data());
  }

 private:
  static constexpr int kEdge = Tile + 2;

  static int64_t slice_floats(const Image& image) { return image.size[1] * image.size[2] * image.channels; }

  static Source slices(const Image& like, Range slabs, float* data) {
    return {{data, Dtype::f32, slabs.count, {1, like.size[1], like.size[2]}, like.channels, like.channels},
            nullptr,
            nullptr,
            nullptr,
            0,
            {}};
  }

  Weights flat_weights(float* data) const {
    const int64_t channels = conv_.x.channels;
    return conv_.weights.tap_stride == 1 ? Weights{data, Dtype::f32, 9 * channels, 9, 1}
                                         : Weights{data, Dtype::f32, 9 * channels, 1, channels};
  }

  // Calls body(slab, pixels, at, scratch) on short runs of each slab's slice; `at` is the run's place among the slices.
  template <class F>
  void for_runs(const Image& image, Range slabs, F body) const {
    const int64_t pixels = image.size[1] * image.size[2], length = ceil_div(kRunFloats, image.channels),
                  runs = ceil_div(pixels, length);
    const int64_t threads = threads_for(2.0 * slabs.count * slice_floats(image));
    parallel_tasks(threads, slabs.count * runs, kEdge * run_floats(image), [&](int64_t task, float* scratch) {
      const Range run = piece(pixels, length, task % runs);
      body(slabs.first + task / runs, run, task / runs * slice_floats(image) + run.first * image.channels, scratch);
    });
  }
  static constexpr int64_t kRunFloats = 1024;
  static int64_t run_floats(const Image& image) { return odd_lines(kRunFloats + image.channels + kLanes); }

  template <class F>
  void split(const Source& x, int64_t padding, Range slabs, float* to, int64_t step) const {
    for_runs(x, slabs, [&](int64_t slab, Range run, int64_t at, float* rows) {
      const int64_t row = run_floats(x), count = run.count * x.channels;
      for (int i = 0; i < F::kIn; i++) {
        const int64_t depth = slab % per_sample_ * Tile + i - padding;
        if (depth < 0 || depth >= x.size[0]) {
          fill(rows + i * row, 0, count);
        } else {
          load_pixels(x, {slab / per_sample_, pixel_at(x, {depth, 0, run.first}), run.count}, {0, x.channels},
                      rows + i * row, x.channels);
        }
      }
      for_vectors(count, [=](int64_t j, auto lanes) INLINE_LAMBDA {
        transform_line<F>([&](int i) INLINE_LAMBDA { return load(rows + i * row + j, lanes); },
                          [&](int i, Vec v) INLINE_LAMBDA { store(to + i * step + at + j, v, lanes); });
      });
    });
  }

  void join(const float* from, int64_t step, Range slabs, const Image& y) const {
    const bool streamed = streams(y);
    std::vector<float> biases(run_floats(y));  // repeated for a whole run
    for (size_t i = 0; conv_.bias && i < biases.size(); i++) biases[i] = conv_.bias[i % y.channels];
    for_runs(y, slabs, [&](int64_t slab, Range run, int64_t at, float* rows) {
      const int64_t row = run_floats(y);
      for_vectors(run.count * y.channels, [=, bias = biases.data()](int64_t j, auto lanes) INLINE_LAMBDA {
        transform_line<Combine<Tile, Tile, false>>(
            [&](int i) INLINE_LAMBDA { return load(from + i * step + at + j, lanes); },
            [&](int i, Vec v) INLINE_LAMBDA { store(rows + i * row + j, v + load(bias + j)); });
      });
      for (int64_t i = 0, depth = slab % per_sample_ * Tile; i < Tile && depth < y.size[0]; i++, depth++) {
        store_pixels(rows + i * row, y.channels, y, {slab / per_sample_, pixel_at(y, {depth, 0, run.first}), run.count},
                     {0, y.channels}, streamed);
      }
    });
  }

  // Calls body(deep, step, flat, lanes) for each vector of the 2-D weights. `deep` points at the first of the three
  // vectors, `step` apart, that it stands for in the 3-D weights.
  template <class F>
  void for_weights(F body) const {
    const Weights& w = conv_.weights;
    const int64_t channels = conv_.x.channels, length = w.tap_stride == 1 ? 9 : 9 * channels;
    parallel_tasks(threads_for(4.0 * weight_floats_), conv_.y.channels, 0, [&](int64_t k, float*) {
      with_type(w.dtype, [&]<class T>(T) {
        for (int64_t first = 0; first < 9 * channels; first += length) {
          T* const deep = static_cast<T*>(w.data) + k * w.k_stride + 3 * first;
          for_vectors(length, [&](int64_t j, auto lanes)
                                  INLINE_LAMBDA { body(deep + j, length, 9 * channels * k + first + j, lanes); });
        }
      });
    });
  }

  void transform_weights(float* to) const {
    const bool mirrored = pass_ == Pass::input_gradient;
    for_weights([=, plane = weight_floats_](const auto* deep, int64_t step, int64_t flat, auto lanes) INLINE_LAMBDA {
      transform_line<Evaluate<Tile, 3, true>>(
          [&](int i) INLINE_LAMBDA { return load(deep + (mirrored ? 2 - i : i) * step, lanes); },
          [&](int i, Vec v) INLINE_LAMBDA { store(to + i * plane + flat, v, lanes); });
    });
  }

  void write_weights(const float* from) const {
    for_weights([=, plane = weight_floats_](auto* deep, int64_t step, int64_t flat, auto lanes) INLINE_LAMBDA {
      transform_line<Combine<Tile, 3, true>>([&](int i) INLINE_LAMBDA { return load(from + i * plane + flat, lanes); },
                                             [&](int i, Vec v) INLINE_LAMBDA { store(deep + i * step, v, lanes); });
    });
  }

  const Convolution& conv_;
  const Pass pass_;
  const int64_t per_sample_, weight_floats_;
};

// Channels [first, first + count) of a source.
inline Source slice(Source x, Range channels) {
  x.data = static_cast<char*>(x.data) + channels.first * bytes_of(x.dtype);
  x.channels = channels.count;
  for (const float** values : {&x.mean, &x.scale, &x.shift, &x.act.slope}) {
    if (*values) *values += channels.first;
  }
  return x;
}

inline void winograd(const Convolution& conv, Pass pass) {
  for (int64_t g = 0; g < conv.groups; g++) {
    const Range c = share(conv.x.channels, conv.groups, g), k = share(conv.y.channels, conv.groups, g);
    Convolution group = conv;
    group.x = slice(conv.x, c);
    group.y = slice(conv.y, k);
    group.weights.data = swapped(conv.weights, k.first).data;
    if (conv.bias) group.bias += (pass == Pass::forward ? k : c).first;
    with_constant<2>(conv.tile / 2, [&](auto half_tile) {
      constexpr int kTile = 2 * half_tile();
      if (conv.window.kernel[0] == 1) return winograd_pass<kTile, 2>(group, pass);
      // The weights of few channels stay in cache, and the extra pass over the image would cost more than it saves.
      const bool narrow = Tiles<kTile, 3>::kPlanes * c.count * k.count <= cache_floats() * 3 / 4;
      narrow ? winograd_pass<kTile, 3>(group, pass) : WinogradByDepth<kTile>(group, pass).run();
    });
    if (pass != Pass::weight_gradient) Blanks(group, pass == Pass::input_gradient).restore();
  }
}

}  // namespace mkldnn_ext::kernels::TIER
