// What the kernels take, and the table through which they are called. All activations are channels-last; 1-D and 2-D
// data has leading spatial sizes of 1. No size is 0. Arithmetic is f32 whatever the storage type.
#pragma once

#include <array>
#include <vector>

#include "runtime/parallel.h"

namespace mkldnn_ext::kernels {

using Extent = std::array<int64_t, 3>;  // depth, height, width

constexpr int64_t volume(const Extent& e) { return e[0] * e[1] * e[2]; }

enum class Dtype { f32, bf16 };

constexpr int64_t bytes_of(Dtype dtype) { return dtype == Dtype::f32 ? 4 : 2; }

// Per-channel float arrays carry this many readable elements past their end, so that kernels load whole vectors.
constexpr int64_t kChannelSlack = 64;

struct Image {
  void* data = nullptr;
  Dtype dtype = Dtype::f32;
  int64_t batch = 0;
  Extent size{};
  int64_t channels = 0;
  int64_t pitch = 0;  // elements from one pixel to the next; more than `channels` in a slice
};

enum class Act { none, clamp, leaky, silu, hardswish, gelu, gelu_tanh };

struct Activation {
  Act kind = Act::none;
  float low = 0, high = 0;       // clamp; NaN for no bound
  const float* slope = nullptr;  // leaky; one for each channel
};

// An image as a kernel reads it: act((x - mean) * scale + shift). This is how a norm and its activation are applied
// by their consumer, without a memory pass of their own.
struct Source : Image {
  const float *mean = nullptr, *scale = nullptr, *shift = nullptr;  // all null for no normalisation
  int64_t sample_stride = 0;                                        // in those three; 0 if the batch shares them
  Activation act;
};

// Element (k, c, tap) is at k * k_stride + c * c_stride + tap * tap_stride. Either taps or c are innermost.
struct Weights {
  void* data;
  Dtype dtype;
  int64_t k_stride, c_stride, tap_stride;
};

struct Window {
  Extent kernel{1, 1, 1}, stride{1, 1, 1}, padding{0, 0, 0}, dilation{1, 1, 1};
};

// Per-channel means and biased variances.
struct Moments {
  std::vector<double> mean, variance;
};

// The values that a convolution read were clamp(norm(x)). An input gradient may then go through the clamp's derivative
// before it is stored. If it does, it fills in `sums` as a GradientSweep over the batch would.
struct Gate {
  Source x;  // f32, laid out like the gradient
  std::vector<double> sums = {};
};

// A convolution from x to y. Each pass reads two of x, y and the weights, and writes the third.
struct Convolution {
  Source x, y;
  Weights weights;
  const float* bias = nullptr;  // added to x or y, whichever is written
  Window window;
  int64_t groups = 1;
  int tile = 0;                // Winograd's output tile edge, 2 or 4
  Moments* moments = nullptr;  // of y over the batch; a forward pass fills it in if that saves reading y again
  Gate* gate = nullptr;
};

enum class Pass { forward, input_gradient, weight_gradient };

// One sweep over `grad`: out = grad * act'(gate), with per-channel sums of the result in `sums`, laid out
// [set][kSums][channel]. A set is a sample if `per_sample`, else the batch. All images share one dtype.
struct GradientSweep {
  Image grad;
  Source gate;  // read only if it has an activation
  Image out;    // optional; may be `grad`
  Source x;     // optional; only its data and mean are read
  bool per_sample = false;
  double* sums = nullptr;  // optional
};
enum Sum { kSumOut, kSumOutTimesCentred, kSumSlopeGradient, kSums };

struct Matrices {
  const void* data;
  Dtype dtype;
  int64_t batch, rows, columns;
  int64_t matrix_stride, row_stride;
};

struct Table {
  const char* name;
  int64_t lanes;
  void (*direct)(const Convolution&, Pass);
  void (*winograd)(const Convolution&, Pass);
  // Laid out [set][channel].
  Moments (*moments)(const Image& x, bool per_sample);
  // out = act(x + residual); `residual` is optional, and `out` may share memory with either.
  void (*apply)(const Source& x, const Source& residual, const Activation& act, const Image& out);
  void (*gradient_sweep)(const GradientSweep&);
  // out = grad * grad_scale + (x - mean) * scale + shift; `grad_scale` is laid out like x's coefficients.
  void (*norm_input_gradient)(const Image& grad, const float* grad_scale, const Source& x, const Image& out);
  // `taps` is bf16, which holds tap numbers up to 256 exactly; it is optional in the forward pass.
  void (*max_pool)(const Source& x, const Window&, const Image& y, const Image& taps);
  void (*max_pool_backward)(const Image& grad, const Image& taps, const Window&, const Image& out);
  // Copies x to position `before` in `out`, and fills the rest.
  void (*pad)(const Source& x, const Extent& before, float fill, const Image& out);
  // Transposes each matrix into a dense one.
  void (*transpose)(const Matrices& from, void* to);
  // On dense [outer][size][inner] arrays: out (+)= y * (grad - sum(grad * y)). `out` may be `grad` or `y`.
  void (*softmax_backward)(const void* grad, const void* y, void* out, Dtype, const Extent& shape, bool accumulate);
};

// The best tier that this CPU runs and that ATEN_CPU_CAPABILITY allows.
const Table& table();

// The same, or the next narrower tier if that holds this many channels in one vector too.
const Table& table_for(int64_t channels);

namespace portable {
extern const Table kTable;
}
namespace avx2 {
extern const Table kTable;
}
namespace avx512 {
extern const Table kTable;
}

}  // namespace mkldnn_ext::kernels
