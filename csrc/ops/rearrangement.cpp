// Operators that move values between pixels and channels: pixel shuffle, unfold, and the inverse of each.
#include <ATen/ops/col2im.h>
#include <ATen/ops/im2col.h>

#include "dispatch/capture.h"
#include "lazy/scope.h"
#include "ops/node.h"

namespace mkldnn_ext {
namespace {

// A bound on factors and on the numbers that describe a window, under which their products cannot overflow.
constexpr int64_t kLargestWindowNumber = 1 << 15;

// Arguments: x and the factor. torch differentiates the shuffle by its inverse, and the inverse by the shuffle.
template <bool IsInverse>
Results shuffle_pixels(const CapturedCall& call) {
  const Tensor& x = call.tensors[0];
  const int64_t factor = call.arguments[1].toInt();
  if (x.dim() != 4 || factor < 2 || factor > kLargestWindowNumber || !is_reordered_image(x) || !may_be_lazy())
    return {};
  const int64_t subpixels = factor * factor;
  const bool divides = IsInverse ? x.size(2) % factor == 0 && x.size(3) % factor == 0 : x.size(1) % subpixels == 0;
  if (!divides) return {};
  const at::DimVector sizes =
      IsInverse ? at::DimVector{x.size(0), x.size(1) * subpixels, x.size(2) / factor, x.size(3) / factor}
                : at::DimVector{x.size(0), x.size(1) / subpixels, x.size(2) * factor, x.size(3) * factor};
  Tensor result = pooled_channels_last(sizes, x.scalar_type());
  kernels::table().pixel_shuffle(Reader(readable(expression_of(x))).input(), image_of(result));
  return {lazy(std::move(result), suggested_strides(sizes, x))};
}

const RegisterCaptures shuffle_captures{
    {"pixel_shuffle", shuffle_pixels</*IsInverse=*/false>},
    {"pixel_unshuffle", shuffle_pixels</*IsInverse=*/true>},
};

// The windows of an image. unfold maps the image to their contents, the patches, and fold is the transpose of that map.
struct PatchGrid {
  at::DimVector image_sizes;
  at::DimVector kernel, dilation, padding, stride;

  int64_t padded_size(int d) const { return image_sizes[d + 2] + 2 * padding[d]; }

  int64_t windows(int d) const {
    const int64_t possible_starts = padded_size(d) - dilation[d] * (kernel[d] - 1);
    return possible_starts > 0 ? ceil_div(possible_starts, stride[d]) : 0;
  }

  at::DimVector patch_sizes() const {
    return {image_sizes[0], image_sizes[1] * kernel[0] * kernel[1], windows(0) * windows(1)};
  }

  Tensor run(const Tensor& given, bool unfolds) const {
    const at::DimVector sizes = unfolds ? patch_sizes() : image_sizes;
    const Tensor from = as_contiguous(values_of(given));
    Tensor to = pooled(sizes, from.scalar_type());
    const kernels::Patches patches{
        .image = const_cast<void*>((unfolds ? from : to).const_data_ptr()),
        .patches = const_cast<void*>((unfolds ? to : from).const_data_ptr()),
        .dtype = dtype_of(from),
        .planes = image_sizes[0] * image_sizes[1],
        .size = {1, image_sizes[2], image_sizes[3]},
        .windows = {1, windows(0), windows(1)},
        .window = {extent_of(kernel), extent_of(stride), extent_of(padding, /*missing=*/0), extent_of(dilation)}};
    if (unfolds) {
      kernels::table().unfold(patches);
    } else {
      kernels::table().fold(patches);
    }
    return lazy(std::move(to), contiguous_strides(sizes));
  }

  Tensor run_dense(const Tensor& given, bool unfolds) const {
    return unfolds ? at::im2col(given, kernel, dilation, padding, stride)
                   : at::col2im(given, at::IntArrayRef(image_sizes).slice(2), kernel, dilation, padding, stride);
  }
};

// The gradient of unfold is fold, and the other way round.
class PatchesBackward final : public KernelNode {
 public:
  PatchesBackward(const char* name, const Tensor& x, PatchGrid grid, bool unfolds_gradient)
      : KernelNode(name, x), grid_(std::move(grid)), unfolds_gradient_(unfolds_gradient) {}

 private:
  variable_list gradients(Tensor grad, const variable_list&) override { return {grid_.run(grad, unfolds_gradient_)}; }

  variable_list dense_gradients(const Tensor& grad, const variable_list&) override {
    return {grid_.run_dense(grad, unfolds_gradient_)};
  }

  Terms terms(size_t, int64_t, const Tensor&, const variable_list&) const override { return {}; }

  const PatchGrid grid_;
  const bool unfolds_gradient_;
};

// Arguments: x, for fold the image's size, and then the kernel, the dilation, the padding and the stride.
template <bool Unfolds>
class PatchesRoute final : public Route {
 public:
  explicit PatchesRoute(const RouteCall& call) : Route(call, Unfolds ? "unfold" : "fold", Saves::as_stock) {}

  Acceptance accepts() override {
    if (!is_f32_or_bf16(x_)) return "the dtype is not float32 or bfloat16";
    if (!read_grid()) return "the arguments are invalid, or the input is unbatched";
    // The kernel moves a row of windows as vectors, so that has to fill half of one. It also copies all of the padded
    // image, so the windows have to read a quarter of that.
    const at::DimVector patch_sizes = grid_.patch_sizes();
    const int64_t plane_reads = patch_sizes[2] * c10::multiply_integers(grid_.kernel);
    if (grid_.windows(1) < 8 || grid_.padded_size(0) * grid_.padded_size(1) > 4 * plane_reads)
      return "the windows are few";
    return c10::multiply_integers(patch_sizes) < kSmallestActivation ? "the tensor is small" : nullptr;
  }

 private:
  static bool is_pair(const at::DimVector& list, int64_t least) {
    return list.size() == 2 && std::ranges::min(list) >= least && std::ranges::max(list) < kLargestWindowNumber;
  }

  // Returns whether the arguments are valid.
  bool read_grid() {
    const Arguments window = arguments.slice(Unfolds ? 1 : 2);
    grid_.kernel = window[0].toDimVector();
    grid_.dilation = window[1].toDimVector();
    grid_.padding = window[2].toDimVector();
    grid_.stride = window[3].toDimVector();
    if (!is_pair(grid_.kernel, 1) || !is_pair(grid_.dilation, 1) || !is_pair(grid_.padding, 0) ||
        !is_pair(grid_.stride, 1))
      return false;
    if (x_.dim() != (Unfolds ? 4 : 3) || x_.numel() == 0) return false;
    if (Unfolds) {
      grid_.image_sizes.assign(x_.sizes().begin(), x_.sizes().end());
      return grid_.patch_sizes()[2] > 0;
    }
    const at::DimVector image = arguments[1].toDimVector();
    if (!is_pair(image, 1)) return false;
    grid_.image_sizes = {x_.size(0), x_.size(1) / c10::multiply_integers(grid_.kernel), image[0], image[1]};
    return x_.sizes() == at::IntArrayRef(grid_.patch_sizes());
  }

  Tensor run() override {
    const Tensor result = grid_.run(x_, Unfolds);
    if (needs_history(x_)) c10::make_intrusive<PatchesBackward>(name_, x_, grid_, !Unfolds)->attach(result);
    return result;
  }

  const Tensor& x_ = arguments[0].toTensor();
  PatchGrid grid_;
};

const RegisterRoute<PatchesRoute</*Unfolds=*/true>> unfold_route("unfold");
const RegisterRoute<PatchesRoute</*Unfolds=*/false>> fold_route("fold");

}  // namespace
}  // namespace mkldnn_ext
