// What the kernels take, and the table through which they are called. All activations are channels-last; 1-D and 2-D
// data has leading spatial sizes of 1. No size is 0. Sums are f32 or wider whatever the storage type.
#pragma once

#include "kernels/conv/planner/plan.h"
#include "kernels/pooling/stencil.h"

namespace mkldnn_ext::kernels {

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

  int64_t pixels() const { return batch * volume(size); }
};

enum class Act { none, clamp, leaky, silu, hardswish, elu, mish, gelu, gelu_tanh };

constexpr bool has_exponential(Act kind) {
  return kind != Act::none && kind != Act::clamp && kind != Act::leaky && kind != Act::hardswish;
}

struct Activation {
  Act kind = Act::none;
  float low = 0, high = 0;       // clamp, with NaN for no bound; elu falls towards `low`
  const float* slope = nullptr;  // leaky; one for each channel
};

// An image as a kernel reads it: act((x - mean) * scale + shift). This is how a norm and its activation are applied
// by their consumer, without a memory pass of their own. A norm's input gradient has no activation, but adds
// addend * addend_scale.
struct Source : Image {
  const float *mean = nullptr, *scale = nullptr, *shift = nullptr;  // all null for no normalisation
  int64_t sample_stride = 0;  // in those and `addend_scale`; 0 if the batch shares them
  Activation act = {};
  const void* addend = nullptr;  // of the same dtype and size
  int64_t addend_pitch = 0;
  const float* addend_scale = nullptr;
  // Only for a convolution: in place of `data`, images that lie side by side, from their channel `first_channel` on.
  const Source* parts = nullptr;
  int64_t first_channel = 0;

  // Whether `data` holds the values.
  bool is_plain() const { return !mean && !parts; }
};

// Element (k, c, tap) is at k * k_stride + c * c_stride + tap * tap_stride. Either taps or c are innermost.
struct Weights {
  void* data = nullptr;
  Dtype dtype = Dtype::f32;
  int64_t k_stride = 0, c_stride = 0, tap_stride = 0;
};

// Means and biased variances, laid out [set][channel]. A set is a sample, or the whole batch.
struct Moments {
  std::vector<double> mean, variance;
};

// The values that a convolution read were act(norm(x)). An input gradient may then go through the activation's
// derivative before it is stored. If it does, it fills in `sums` as a GradientSweep would.
struct FusedBackward {
  Source x;  // laid out like the gradient
  std::vector<double> sums = {};
};

// A convolution from x to y. Each pass reads two of x, y and the weights, and writes the third.
struct Convolution {
  Source x, y;
  Weights weights;
  const float* bias = nullptr;  // added to x or y, whichever is written
  Window window = {};
  int64_t groups = 1;
  Moments* moments = nullptr;  // of what is written; filled in if that saves reading it again
  FusedBackward* fused = nullptr;
  // A depthwise or joint input gradient computes the weight gradient as well if it is given these.
  Source saved_x = {};
  Weights weight_gradient = {};
};

// How a pass went. The first two leave a result. The others ask for another plan: Winograd's guard has failed the
// values or the weights, or a weight gradient is not finite and its kernel may be to blame.
enum class Verdict { clean, repaired, unfit_values, unfit_weights, not_finite };
constexpr bool has_result(Verdict verdict) { return verdict <= Verdict::repaired; }

// One sweep over `grad`: out = grad * act'(input), with per-channel sums of the result in `sums`, laid out
// [set][kSums][channel]. A set is a sample if `per_sample`, else the batch. All images share one dtype.
struct GradientSweep {
  Image grad;
  Source input;  // read only if it has an activation
  Image out;     // optional; may be either gradient
  Source x;      // optional; only its data and mean are read
  bool per_sample = false;
  double* sums = nullptr;  // optional; zeros
  Image other_grad = {};   // optional; added to `grad`
};
enum Sum { kSumOut, kSumOutTimesCentred, kSumSlopeGradient, kSums };

struct Matrices {
  const void* data;
  Dtype dtype;
  int64_t batch, rows, columns;
  int64_t matrix_stride, row_stride;
};

// What a layer norm keeps of a row. `rest` is what rounding took from the mean.
struct RowMoments {
  float mean, rest, inverse_deviation;
};

// The rows are the pixels of one sample. `out` is the result, or x's gradient if that is wanted.
struct LayerNorm {
  Image x;
  const float* weight;  // whose slack is zero
  RowMoments* moments;
  Image out;
};

struct Table {
  const char* name;
  int64_t lanes, registers;
  Verdict (*convolve)(const Convolution&, Pass, const Plan&);
  Moments (*moments)(const Image& x, bool per_sample);
  // out = act(x + residual); `residual` is optional, and `out` may share memory with any of them.
  void (*apply)(const Source& x, const Source& residual, const Activation& act, const Image& out);
  void (*gradient_sweep)(const GradientSweep&);
  void (*layer_norm)(const LayerNorm&, const float* bias, float eps);
  // Adds the weight's gradient, and after it the bias's, to `sums`.
  void (*layer_norm_backward)(const LayerNorm&, const Image& grad, double* sums);
  // `taps` is bf16, which holds tap numbers up to 256 exactly; it is optional in the forward pass.
  void (*max_pool)(const Source& x, const Window&, const Image& y, const Image& taps);
  void (*max_pool_backward)(const Image& grad, const Image& taps, const Window&, const Image& out);
  // Copies x to position `before` in `out`, and fills the rest.
  void (*pad)(const Source& x, const Extent& before, float fill, const Image& out);
  void (*resample)(const Source& x, const std::array<Stencil, 3>&, const Image& y);
  // Transposes each matrix into a dense one.
  void (*transpose)(const Matrices& from, void* to);
  // On dense [outer][size][inner] arrays: out (+)= y * (grad - sum(grad * y)). `out` may be `grad` or `y`.
  void (*softmax_backward)(const void* grad, const void* y, void* out, Dtype, const Extent& shape, bool accumulate);
};

// The best tier that this CPU runs and that ATEN_CPU_CAPABILITY allows.
const Table& table();

// A table that this CPU runs, and a plan for it on the current number of threads.
struct Choice {
  const Table* table;
  Plan plan;
};
Choice choose(const Problem& problem);

// This CPU as the planner sees it, when it runs that table on the current number of threads.
Machine machine_for(const Table& table);

// Whether oneDNN multiplies bf16 in hardware here.
bool has_native_bf16();

// The floats that fit in one core's own cache.
int64_t cache_floats();

// Whether the AVX-512 tier may use these instructions.
extern const bool kHasAvx512Bf16, kHasAvx512Vnni;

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
