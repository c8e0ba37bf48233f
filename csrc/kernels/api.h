// What the kernels take, and the table through which they are called. No size is 0. Sums are f32 or wider whatever the
// storage type.
#pragma once

#include <atomic>
#include <string_view>

#include "kernels/attention/arguments.h"
#include "kernels/conv/planner/plan.h"
#include "kernels/loss/arguments.h"
#include "kernels/pointwise/program.h"
#include "kernels/pooling/stencil.h"
#include "kernels/recurrent/arguments.h"
#include "kernels/warp/warp.h"
#include "runtime/cpu.h"

namespace mkldnn_ext::kernels {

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

// The epilogue of an input gradient g, where the convolution read act(norm(x)). It stores g * act'(norm(x)), and
// gathers the sums with which the norm's backward pass begins. A kernel that cannot do so stores g, and leaves `sums`
// empty.
struct FusedBackward {
  // At the end of a residual block, g first gains the skip connection's gradient, and the sums are for another norm.
  struct Residual {
    Image skip_gradient, norm_input;
    const float* centre;
  };

  FastCase x;  // all images are laid out like the gradient
  std::optional<Residual> residual = {};
  std::vector<double> sums = {};  // [set][kSums][channel]; a set is a sample if the norm has statistics for each
};
enum Sum { kSumOut, kSumOutTimesCentred, kSums };

// The time that a guard may take, before the caller would rather have another plan.
struct GuardBudget {
  double repairs = HUGE_VAL;  // in units of a direct convolution's time in f32
  bool covers_search = true;  // for the floors of a weight gradient whose channels are uneven
};

// One pass of a convolution from x to y. Both images have their sizes, and those that the pass reads have values.
struct Convolution {
  Pass pass;
  Window window;
  int64_t groups;
  Input x = {}, y = {};
  Weights weights = {};
  // What is written. An input gradient has both if its plan gives both gradients.
  Image result = {};
  Weights weight_gradient = {};
  const float* bias = nullptr;  // is added to the result
  Moments* moments = nullptr;   // of the result; filled in if that saves reading it again
  FusedBackward* fused = nullptr;
  Precision precision = Precision::f32;  // that the guards keep
  GuardBudget budget = {};
  std::atomic<int64_t>* repaired = nullptr;  // counts the elements that a guard has computed again

  bool backward() const { return pass == Pass::input_gradient; }
  const Input& input() const { return backward() ? y : x; }
  // The image at the other end, which for a weight gradient is y.
  const Image& output() const { return pass == Pass::weight_gradient ? y : result; }
};

// c += a b for dense matrices of small whole numbers, which every format holds exactly. b has at most a panel of lanes.
struct GemmTrial {
  enum class Layout { listed, columns, blocks };
  Format format;
  Layout layout;
  const float *a, *b;
  float* c;
  int64_t rows, lanes, terms;
};

// A slow format runs on plain instructions, so that the tests reach its code on any CPU.
enum class FormatSupport { none, slow, fast };

// The state of torch's generator.
struct Twister {
  static constexpr int kWords = 624;
  std::array<std::uint32_t, kWords> words;
  int64_t used;  // of those
};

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

// One box of RoIAlign.
struct Region {
  struct Axis {
    Stencil taps;                    // of each bin, as single positions
    std::vector<bool> leaves_image;  // whether some of the bin's points do
  };
  int64_t sample;
  std::array<Axis, 2> axes;  // down, and across
};

// Planes of two dimensions, and the contents of their windows. Both are contiguous.
struct Patches {
  void *image, *patches;
  Dtype dtype;
  int64_t planes;
  Extent size, windows;  // of a plane, and how many windows it has along each axis
  Window window;
};

struct Table {
  const char* name;
  Registers registers;
  FormatSupport (*support_for)(Format);
  void (*multiply_trial)(const GemmTrial&);
  std::span<const Method> methods;  // of convolutions
  void (*attend)(const Attention&);
  void (*multiply_batches)(const BatchedProduct&);
  void (*recur)(const RecurrentLayer&);
  void (*recur_backward)(const RecurrentLayer&);
  void (*evaluate)(const Evaluation&);
  // The share of the values that are not zero, judged by that many pixels.
  double (*density)(const Input& x, int64_t pixels);
  Moments (*moments)(const Input& x, bool per_sample);  // an expression's are always for each sample
  void (*draw_bits)(Twister&, std::uint64_t limit, int64_t count, std::uint16_t* bits);
  void (*transpose_bits)(const std::uint16_t* from, const Extent& shape, std::uint16_t* to);
  void (*layer_norm)(const LayerNorm&, const float* bias, float eps);
  // Adds the weight's gradient, and after it the bias's, to `sums`.
  void (*layer_norm_backward)(const LayerNorm&, const Image& grad, double* sums);
  // `taps` is bf16, which holds tap numbers up to 256 exactly; it is optional in the forward pass.
  void (*max_pool)(const Input& x, const Window&, const Image& y, const Image& taps);
  void (*max_pool_backward)(const Image& grad, const Image& taps, const Window&, const Image& out);
  // Copies x to position `before` in `out`, and fills the rest.
  void (*pad)(const Input& x, const Extent& before, float fill, const Image& out);
  void (*resample)(const Input& x, const std::array<Stencil, 3>&, const Image& y);
  // Sample i of `y` and of `grad` has the bins of region i.
  void (*pool_regions)(const Image& x, std::span<const Region>, const Image& y);
  void (*pool_regions_backward)(const Image& grad, std::span<const Region>, const Image& out);
  // Returns false if some point is not finite, or is too far away. `y` is then of no use.
  bool (*grid_sample)(const Warp&, const Image& y);
  // Either gradient is left out if it has no memory. That of the points is laid out as they are.
  void (*grid_sample_backward)(const Warp&, const Input& grad, const Image& grad_x, float* grad_points);
  // Of two dimensions. It is the inverse if y has more channels than x.
  void (*pixel_shuffle)(const Input& x, const Image& y);
  void (*unfold)(const Patches&);
  void (*fold)(const Patches&);
  // Over the channels of each pixel. The maxima, and the numbers of their channels, are contiguous.
  void (*channel_softmax)(const Input& x, bool logarithm, const Image& y);
  void (*channel_softmax_backward)(const Input& grad, const Input& y, bool logarithm, const Image& out);
  void (*channel_maxima)(const Input& x, float* maxima, float* winners);
  ClassLossSums (*cross_entropy)(const ClassLoss&, float* losses);  // `losses` is optional, and gets each pixel's
  // Returns false if a class is invalid.
  bool (*cross_entropy_backward)(const ClassLoss&, const ClassLossGradient&, const Image& grad_x);
  double (*regression_loss)(const RegressionLoss&);  // the sum over all elements
  void (*regression_loss_backward)(const RegressionLoss&, float scale, float grad, const Image& grad_x);
  // Transposes each matrix into a dense one.
  void (*transpose)(const Matrices& from, void* to);
  // On dense [outer][size][inner] arrays: out (+)= y * (grad - sum(grad * y)). `out` may be `grad` or `y`.
  void (*softmax_backward)(const void* grad, const void* y, void* out, Dtype, const Extent& shape, bool accumulate);
  mutable std::atomic<const Prices*> prices = nullptr;
};

// The best tier that this CPU runs and that ATEN_CPU_CAPABILITY allows.
const Table& table();

// Whether a format multiplies faster than f32 here. One that has not been tested on its hardware first has to give the
// right result for a small product. If it does not, there is one warning, and the process does without it.
bool is_fast(Format format);

// This CPU as the planner sees it, on so many threads.
Machine this_machine(int64_t threads = thread_count());

Plan plan_for(const Problem& problem, int64_t threads = thread_count());

// Gives a tier the planner's price for each kind of work, unless it is another architecture's.
void set_prices(std::string_view tier, const std::function<double(const char* kind)>& price_of);

// Whether oneDNN multiplies bf16 in hardware here.
bool has_native_bf16();

// Whether the widest tier may use the CPU's instructions for bf16 and for int16.
extern const bool kHasBf16, kHasVnni;

namespace portable {
extern const Table kTable;
}
namespace neon {
extern const Table kTable;
}
namespace avx2 {
extern const Table kTable;
}
namespace avx512 {
extern const Table kTable;
}

}  // namespace mkldnn_ext::kernels
