// Operators that move values between pixels and channels: pixel shuffle, unfold, and the inverse of each.
#include <ATen/ops/col2im.h>
#include <ATen/ops/im2col.h>

#include "dispatch/capture.h"
#include "lazy/scope.h"
#include "ops/node.h"

namespace mkldnn_ext {
namespace {

// Arguments: x and the factor. torch differentiates each of the two by the other.
Results shuffle_pixels(const CapturedCall& call, bool refines) {
  const Tensor& x = call.tensors[0];
  const int64_t factor = call.a[1].toInt();
  if (x.dim() != 4 || factor < 2 || factor > 1 << 15 || !is_reordered_image(x) || !may_be_lazy()) return {};
  const int64_t places = factor * factor;
  if (refines ? x.size(1) % places : x.size(2) % factor || x.size(3) % factor) return {};
  const at::DimVector sizes =
      refines ? at::DimVector{x.size(0), x.size(1) / places, x.size(2) * factor, x.size(3) * factor}
              : at::DimVector{x.size(0), x.size(1) * places, x.size(2) / factor, x.size(3) / factor};
  Tensor result = pooled_channels_last(sizes, x.scalar_type());
  kernels::table().pixel_shuffle(Reader(readable(expression_of(x))).input(), image_of(result));
  return {lazy(std::move(result), suggested_strides(sizes, x))};
}

const RegisterCaptures shuffle_captures{
    {"pixel_shuffle", [](const CapturedCall& call) { return shuffle_pixels(call, true); }},
    {"pixel_unshuffle", [](const CapturedCall& call) { return shuffle_pixels(call, false); }},
};

// The windows of an image, and the two linear maps between the image and their contents.
struct PatchGrid {
  at::DimVector image;                  // its sizes
  std::array<at::DimVector, 4> window;  // kernel, dilation, padding, stride

  int64_t windows(int d) const {
    const int64_t room = image[d + 2] + 2 * window[2][d] - window[1][d] * (window[0][d] - 1);
    return room > 0 ? ceil_div(room, window[3][d]) : 0;
  }

  at::DimVector patch_sizes() const {
    return {image[0], image[1] * window[0][0] * window[0][1], windows(0) * windows(1)};
  }

  Tensor run(const Tensor& given, bool unfolds) const {
    const at::DimVector sizes = unfolds ? patch_sizes() : image;
    const Tensor from = as_contiguous(values_of(given));
    Tensor to = pooled(sizes, from.scalar_type());
    const auto memory = [&](bool is_given) { return const_cast<void*>((is_given ? from : to).const_data_ptr()); };
    const kernels::Patches patches{
        memory(unfolds),
        memory(!unfolds),
        dtype_of(from),
        image[0] * image[1],
        {1, image[2], image[3]},
        {1, windows(0), windows(1)},
        {extent_of(window[0]), extent_of(window[3]), extent_of(window[2], 0), extent_of(window[1])}};
    (unfolds ? kernels::table().unfold : kernels::table().fold)(patches);
    return lazy(std::move(to), contiguous_strides(sizes));
  }

  Tensor run_dense(const Tensor& given, bool unfolds) const {
    const auto& [kernel, dilation, padding, stride] = window;
    return unfolds ? at::im2col(given, kernel, dilation, padding, stride)
                   : at::col2im(given, at::IntArrayRef(image).slice(2), kernel, dilation, padding, stride);
  }
};

class PatchesBackward final : public KernelNode {
 public:
  PatchesBackward(const char* name, const Tensor& x, PatchGrid grid, bool unfolds)
      : KernelNode(name, x), grid_(std::move(grid)), unfolds_(unfolds) {}

 private:
  variable_list gradients(Tensor grad, const variable_list&) override { return {grid_.run(grad, unfolds_)}; }
  variable_list dense_gradients(const Tensor& grad, const variable_list&) override {
    return {grid_.run_dense(grad, unfolds_)};
  }
  Terms terms(size_t, int64_t, const Tensor&, const variable_list&) const override { return {}; }

  const PatchGrid grid_;
  const bool unfolds_;  // this node, and not its forward pass
};

// Arguments: x, for fold the image's size, and then the kernel, dilation, padding and stride.
template <bool Unfolds>
class PatchesRoute final : public Route {
 public:
  explicit PatchesRoute(const RouteCall& call) : Route(call, Unfolds ? "unfold" : "fold", Saves::as_stock) {}

  Acceptance accepts() override {
    constexpr const char* kInvalid = "the arguments are invalid, or the input is unbatched";
    if (!is_f32_or_bf16(x_)) return "the dtype is not float32 or bfloat16";
    const auto is_pair = [](const at::DimVector& list, int64_t least) {
      return list.size() == 2 && std::ranges::min(list) >= least && std::ranges::max(list) < 1 << 15;
    };
    for (int i = 0; i < 4; i++) {
      grid_.window[i] = a[i + 2 - Unfolds].toDimVector();
      if (!is_pair(grid_.window[i], i != 2)) return kInvalid;
    }
    if (x_.dim() != 3 + Unfolds || x_.numel() == 0 || (!Unfolds && !is_pair(a[1].toDimVector(), 1))) return kInvalid;
    grid_.image.assign(x_.sizes().begin(), x_.sizes().end());
    if (!Unfolds) {
      grid_.image = {x_.size(0), x_.size(1) / c10::multiply_integers(grid_.window[0])};
      grid_.image.append(a[1].toDimVector());
    }
    const at::DimVector patches = grid_.patch_sizes();
    if (patches[2] == 0 || (!Unfolds && x_.sizes() != at::IntArrayRef(patches))) return kInvalid;
    // The kernel moves a row of windows as vectors, and copies all of the padded image.
    const int64_t padded = (grid_.image[2] + 2 * grid_.window[2][0]) * (grid_.image[3] + 2 * grid_.window[2][1]);
    if (grid_.windows(1) < 8 || padded > 4 * patches[2] * c10::multiply_integers(grid_.window[0]))
      return "the windows are few";
    return c10::multiply_integers(patches) < kSmallestActivation ? "the tensor is small" : nullptr;
  }

 private:
  Tensor run() override {
    const Tensor result = grid_.run(x_, Unfolds);
    if (needs_history(x_)) c10::make_intrusive<PatchesBackward>(name_, x_, grid_, !Unfolds)->attach(result);
    return result;
  }

  const Tensor& x_ = a[0].toTensor();
  PatchGrid grid_;
};

const RegisterRoute<PatchesRoute<true>> unfold_route("unfold");
const RegisterRoute<PatchesRoute<false>> fold_route("fold");

}  // namespace
}  // namespace mkldnn_ext
