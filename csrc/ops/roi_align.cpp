// torchvision's roi_align. The boxes become stencils here, and the kernels apply those.
#include "ops/node.h"

namespace mkldnn_ext {
namespace {

// The boxes are rows of (sample, left, top, right, bottom). The sampling ratio is the number of points along each side
// of a bin; if it is not positive, there is about one point for each pixel.
enum RoiAlignArgument { kRoiInput, kRoiBoxes, kRoiScale, kRoiBinRows, kRoiBinColumns, kRoiSamplingRatio, kRoiAligned };

// More points along a side of a box are left to torchvision, as are coordinates that are not finite.
constexpr double kMostPointsAlongBox = 1 << 20;

// The points along one side of a box. They are placed in f32, as torchvision does, since a point's weight drops to zero
// at once when it leaves the image.
struct BoxSide {
  BoxSide(float from, float to, int64_t bin_count, Arguments arguments) : bins(bin_count) {
    const float scale = arguments[kRoiScale].toDouble();
    const float shift = arguments[kRoiAligned].toBool() ? 0.5f : 0.0f;
    start = from * scale - shift;
    const float length = to * scale - shift - start;
    bin_length = (arguments[kRoiAligned].toBool() ? length : std::max(length, 1.0f)) / bins;
    points = arguments[kRoiSamplingRatio].toInt() > 0 ? arguments[kRoiSamplingRatio].toInt()
                                                      : std::max(std::ceil(bin_length), 0.0f);
  }

  bool is_usual() const { return std::isfinite(start + bin_length) && 1.0 * points * bins <= kMostPointsAlongBox; }

  // The stencil along an axis of that many pixels.
  kernels::Region::Axis axis(int64_t size) const {
    kernels::Region::Axis result;
    std::map<int64_t, double> weights;  // neighbouring points share pixels
    for (int64_t bin = 0; bin < bins; bin++) {
      result.leaves_image.push_back(false);
      for (int point = 0; point < points; point++) {
        const float coordinate = start + bin * bin_length + (point + 0.5f) * bin_length / points;
        if (!(coordinate >= -1 && coordinate <= size)) {
          result.leaves_image.back() = true;
          continue;
        }
        const double inside = std::clamp<double>(coordinate, 0, size - 1);
        const int64_t before = inside;
        weights[before] += before + 1 - inside;
        weights[std::min(before + 1, size - 1)] += inside - before;
      }
      for (const auto& [position, weight] : weights) result.taps.add(position, weight / points);
      weights.clear();
      result.taps.end_result();
    }
    return result;
  }

  int64_t bins;
  float start, bin_length;
  float points;  // along one bin. A huge box may have more than an integer holds
};

// Returns nothing if torchvision has to take these boxes.
std::optional<std::vector<kernels::Region>> regions_of(const Tensor& boxes, at::IntArrayRef sizes,
                                                       Arguments arguments) {
  const std::vector<float> values = channel_values(boxes, boxes.numel());
  std::vector<kernels::Region> regions;
  for (int64_t i = 0; i < boxes.size(0); i++) {
    const float* const box = &values[5 * i];
    TORCH_CHECK_INDEX(box[0] > -1 && box[0] < sizes[0], "roi_align: box ", i, " names image ", box[0],
                      ", but the batch has ", sizes[0]);
    const BoxSide down(box[2], box[4], arguments[kRoiBinRows].toInt(), arguments);
    const BoxSide across(box[1], box[3], arguments[kRoiBinColumns].toInt(), arguments);
    if (!down.is_usual() || !across.is_usual()) return std::nullopt;
    regions.push_back({static_cast<int64_t>(box[0]), {down.axis(sizes[2]), across.axis(sizes[3])}});
    // A box without points reads nothing.
    if (down.points == 0 || across.points == 0) {
      for (auto& axis : regions.back().axes) axis.leaves_image.assign(axis.leaves_image.size(), false);
    }
  }
  return regions;
}

// torchvision's own kernel, which has no bf16. In float64 it would place the points differently.
Tensor stock_roi_align(const RepeatableCall& call, const Tensor& x, const Tensor& boxes) {
  return call({x.to(at::kFloat), boxes.detach().to(at::kFloat)}).to(x.dtype());
}

// Saved: the boxes, which get no gradient.
class RoiAlignBackward final : public KernelNode {
 public:
  explicit RoiAlignBackward(const RouteCall& call)
      : KernelNode("roi_align", call.arguments[kRoiInput].toTensor()),
        stock_(call, 2),
        sizes_(call.arguments[kRoiInput].toTensor().sizes()) {
    save(call.arguments[kRoiBoxes].toTensor());
  }

 private:
  variable_list gradients(Tensor grad, const variable_list& saved) override {
    const auto regions = regions_of(saved[0], sizes_, stock_.arguments());
    if (!regions) return dense_gradients(grad, saved);  // the boxes have been written through `.data`
    Tensor result = pooled_channels_last(sizes_, at::kFloat);
    if (regions->empty()) {
      result.zero_();
    } else {
      const Tensor values = as_channels_last(values_of(grad));
      kernels::table().pool_regions_backward(image_of(values), *regions, image_of(result));
    }
    return {lazy(result.to(grad.dtype()), contiguous_strides(sizes_))};
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    return differentiate(grad, {pooled(sizes_, at::kFloat).zero_()},
                         [&](const variable_list& in) { return stock_roi_align(stock_, in[0], saved[0]); });
  }

  Terms terms(size_t, int64_t, const Tensor&, const variable_list&) const override { return {}; }

  const RepeatableCall stock_;
  const at::DimVector sizes_;
};

class RoiAlign final : public Route {
 public:
  explicit RoiAlign(const RouteCall& call) : Route(call, "roi_align", Saves::as_stock) {}

  Acceptance accepts() override {
    if (!is_f32_or_bf16(x_) || !is_f32_or_bf16(boxes_)) return "the dtype is not float32 or bfloat16";
    if (x_.dim() != 4 || x_.numel() == 0 || boxes_.dim() != 2 || boxes_.size(1) != 5 ||
        std::min(arguments[kRoiBinRows].toInt(), arguments[kRoiBinColumns].toInt()) < 1 ||
        std::max(arguments[kRoiBinRows].toInt(), arguments[kRoiBinColumns].toInt()) > kMostPointsAlongBox)
      return "the shapes are unusual";
    if (needs_history(boxes_)) return "the boxes require a gradient";
    // torchvision would refuse bf16, which a converted model may give it.
    if (x_.scalar_type() == at::kFloat && boxes_.scalar_type() == at::kFloat &&
        (x_.size(1) < 8 || !is_reordered_image(x_)))
      return "not channels-last with 8 channels or more";
    regions_ = regions_of(boxes_, x_.sizes(), arguments);
    return regions_ ? nullptr : "a box is huge or not finite";
  }

 private:
  Tensor pooled_regions(at::IntArrayRef sizes) const {
    if (regions_->empty()) return boxes_.new_empty(sizes, x_.dtype());
    const Tensor values = as_channels_last(values_of(x_));
    Tensor result = pooled_channels_last(sizes, x_.scalar_type());
    kernels::table().pool_regions(image_of(values), *regions_, image_of(result));
    return lazy(std::move(result), contiguous_strides(sizes));
  }

  Tensor run() override {
    Tensor result =
        pooled_regions({boxes_.size(0), x_.size(1), arguments[kRoiBinRows].toInt(), arguments[kRoiBinColumns].toInt()});
    if (needs_history(x_)) c10::make_intrusive<RoiAlignBackward>(static_cast<const RouteCall&>(*this))->attach(result);
    return result;
  }

  Tensor reference() override { return stock_roi_align({*this, 2}, exact_values(x_), boxes_); }
  Terms terms() const override { return {root_mean_square(exact_values(x_)) / 8}; }

  const Tensor& x_ = arguments[kRoiInput].toTensor();
  const Tensor& boxes_ = arguments[kRoiBoxes].toTensor();
  std::optional<std::vector<kernels::Region>> regions_;
};

const RegisterRoute<RoiAlign> roi_align_route("roi_align");

}  // namespace
}  // namespace mkldnn_ext
