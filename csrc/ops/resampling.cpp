// Average pooling, interpolation and mirrored padding. Each is a stencil for each axis, and one kernel runs them all.
#include "ops/resampling.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/AdaptivePooling.h>
#include <ATen/native/Pool.h>
#include <ATen/native/UpSample.h>

#include "ops/node.h"

namespace mkldnn_ext {
namespace {

using kernels::Stencil;

struct Resampling {
  const char* name;       // in report() and verify()
  std::string operation;  // torch's own
  const char* overload;
  std::vector<c10::IValue> options;  // its arguments after the first
  at::DimVector sizes;               // of the result
  std::array<Stencil, 3> stencils = {};
  bool follows_gradient = false;  // stock orders the input's gradient like the result's

  Resampling(const char* family, const std::string& op, const char* variant, Arguments a)
      : name(family),
        operation("aten::" + op),
        overload(variant),
        options(a.begin() + 1, a.end()),
        sizes(a[0].toTensor().sizes()) {
    for (int64_t d = 0; d < 5 - std::ssize(sizes); d++) stencils[d].add(0, 1), stencils[d].end_result();
  }

  // Calls taps(result, stencil) for each of that many results along spatial dimension d.
  template <class F>
  void set(int64_t d, int64_t results, F taps) {
    Stencil& stencil = stencils[d + 5 - sizes.size()];
    sizes[d + 2] = results;
    for (int64_t i = 0; i < results; i++) taps(i, stencil), stencil.end_result();
  }

  Tensor dense(const Tensor& x) const {
    std::vector<c10::IValue> stack{x};
    stack.insert(stack.end(), options.begin(), options.end());
    c10::Dispatcher::singleton().findSchemaOrThrow(operation.c_str(), overload).callBoxed(stack);
    return stack[0].toTensor();
  }
};

class ResamplingBackward final : public KernelNode {
 public:
  ResamplingBackward(const Tensor& x, Resampling forward)
      : KernelNode(forward.name, x), sizes_(x.sizes()), forward_(std::move(forward)) {}

 private:
  variable_list gradients(Tensor given, const variable_list&) override {
    const Trace trace(operator_name_, "backward", "fused", given);
    const Strides strides = forward_.follows_gradient ? suggested_strides(sizes_, given) : contiguous_strides(sizes_);
    const Operand grad = consume(given);
    Tensor result = pooled_channels_last(sizes_, grad.data.scalar_type());
    const kernels::Image image = image_of(result);
    const auto along = [&](int d) { return forward_.stencils[d].transposed(image.size[d]); };
    kernels::table().resample(grad.source(), {along(0), along(1), along(2)}, image);
    return {deferred({{std::move(result)}}, strides)};
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list&) override {
    return differentiate(grad, {pooled(sizes_, at::kFloat).zero_()},
                         [&](const variable_list& in) { return forward_.dense(in[0]); });
  }

  Terms terms(size_t, int64_t, const Tensor&, const variable_list&) const override { return {}; }

  const at::DimVector sizes_;
  const Resampling forward_;
};

// Stock's strides for other orders differ between its kernels. It runs those on their own memory, at no loss.
const char* obstacle(const Tensor& x, int64_t rank, bool autocast_widens = false) {
  if (x.dim() != rank + 2 || !is_reordered_image(x) || x.size(1) < 8 || !x.is_contiguous())
    return "not a kernel's result with 8 channels or more";
  if (autocast_widens && route_state.autocast) return "autocast changes the dtype";
  return has_saved_tensor_hooks() ? "saved-tensor hooks are on" : nullptr;
}

Tensor run(const Tensor& input, Resampling map) {
  const Operand x = operand_of(input);
  Tensor result = pooled_channels_last(map.sizes, input.scalar_type());
  {
    const Trace trace(map.name, "forward", "fused", input);
    kernels::table().resample(x.source(), map.stencils, image_of(result));
  }
  if (verifying(map.name)) {
    const Tensor values = x.values(at::kDouble).contiguous();
    verify(map.name, "forward", {input}, result, map.dense(values),
           {root_mean_square(values) * result.numel() / input.numel() / 8});
  }
  result = deferred({{std::move(result)}}, contiguous_strides(map.sizes));
  if (needs_history(input)) c10::make_intrusive<ResamplingBackward>(input, std::move(map))->attach(result);
  return result;
}

template <size_t Rank>
Routed average_pool(Arguments a) {
  const Tensor& x = a[0].toTensor();
  if (const char* reason = obstacle(x, Rank, Rank == 3)) return reason;
  if (a.size() > 6 && !a[6].isNone()) return "the divisor is overridden";
  Resampling map("avg_pool", c10::str("avg_pool", Rank, "d"), "", a);
  std::array<at::DimVector, 3> lists;  // kernel, stride, padding
  for (int i = 0; i < 3; i++) {
    lists[i] = i == 1 && a[2].toListRef().empty() ? lists[0] : a[i + 1].toDimVector();
    if (lists[i].size() == 1) lists[i].assign(Rank, int64_t{lists[i][0]});
    if (lists[i].size() != Rank || std::ranges::min(lists[i]) < (i < 2) || std::ranges::max(lists[i]) > INT32_MAX)
      return "the window is invalid";
  }
  for (size_t d = 0; d < Rank; d++) {
    const int64_t size = x.size(d + 2), kernel = lists[0][d], stride = lists[1][d], padding = lists[2][d];
    if (padding > kernel / 2 || kernel > size) return "the window is invalid or larger than the input";
    const int64_t results = at::native::pooling_output_shape<int64_t>(size, kernel, padding, stride, 1, a[4].toBool());
    map.set(d, results, [&](int64_t i, Stencil& stencil) {
      const kernels::Range window = kernels::overlap({i * stride - padding, kernel}, {-padding, size + 2 * padding});
      const kernels::Range inside = kernels::overlap(window, {0, size});
      stencil.add_window(inside, 1.0 / (a[5].toBool() ? window : inside).count);
    });
  }
  return run(x, std::move(map));
}

enum class Mode { nearest, nearest_exact, linear };

// Arguments: the input, the result's size, whether to align corners if it is linear, and the factors.
template <size_t Rank, Mode M>
Routed interpolate(Arguments a) {
  const Tensor& x = a[0].toTensor();
  if (const char* reason = obstacle(x, Rank)) return reason;
  const char* const linear = std::array{"upsample_linear", "upsample_bilinear", "upsample_trilinear"}[Rank - 1];
  const char* const stem = M == Mode::linear    ? linear
                           : M == Mode::nearest ? "upsample_nearest"
                                                : "_upsample_nearest_exact";
  Resampling map("upsample", c10::str(stem, Rank, "d"), "vec", a);
  map.follows_gradient = Rank == 2 || (Rank == 3 && M == Mode::linear);
  const c10::IValue &sizes = a[1], &factors = a.back();
  if (sizes.isNone() == factors.isNone() || (sizes.isNone() ? factors : sizes).toListRef().size() != Rank)
    return "the size is invalid";
  for (size_t d = 0; d < Rank; d++) {
    const int64_t size = x.size(d + 2);
    const double exact = sizes.isNone() ? factors.toListRef()[d].toDouble() * size : sizes.toListRef()[d].toInt();
    if (!(exact >= 1 && exact <= INT32_MAX) || exact != std::floor(exact)) return "the size is invalid or rounded";
    const int64_t results = exact;
    map.set(d, results, [&](int64_t i, Stencil& stencil) {
      using namespace at::native;
      if (M != Mode::linear)
        return stencil.add((M == Mode::nearest ? nearest_idx : nearest_exact_idx)(i, size, results, std::nullopt), 1);
      int64_t first, second;
      double first_weight, second_weight;
      const double ratio = area_pixel_compute_scale<double>(size, results, a[2].toBool(), std::nullopt);
      compute_source_index_and_lambda(first, second, first_weight, second_weight, ratio, i, size, results,
                                      a[2].toBool());
      stencil.add(first, first_weight), stencil.add(second, second_weight);
    });
    // At other ratios, torch's kernels round the nearest position in several ways.
    if (M != Mode::linear && results % size) return "the factor is not a whole number";
  }
  return run(x, std::move(map));
}

const RegisterRoutes resampling_routes{
    {"aten::avg_pool1d", {average_pool<1>}},
    {"aten::avg_pool2d", {average_pool<2>}},
    {"aten::avg_pool3d", {average_pool<3>}},
    {"aten::adaptive_avg_pool1d", {[](Arguments a) { return adaptive_average_pool(a, 1); }}},
    {"aten::adaptive_avg_pool3d", {[](Arguments a) { return adaptive_average_pool(a, 3); }}},
    {"aten::upsample_nearest1d.vec", {interpolate<1, Mode::nearest>}},
    {"aten::upsample_nearest2d.vec", {interpolate<2, Mode::nearest>}},
    {"aten::upsample_nearest3d.vec", {interpolate<3, Mode::nearest>}},
    {"aten::_upsample_nearest_exact1d.vec", {interpolate<1, Mode::nearest_exact>}},
    {"aten::_upsample_nearest_exact2d.vec", {interpolate<2, Mode::nearest_exact>}},
    {"aten::_upsample_nearest_exact3d.vec", {interpolate<3, Mode::nearest_exact>}},
    {"aten::upsample_linear1d.vec", {interpolate<1, Mode::linear>}},
    {"aten::upsample_bilinear2d.vec", {interpolate<2, Mode::linear>}},
    {"aten::upsample_trilinear3d.vec", {interpolate<3, Mode::linear>}},
};

}  // namespace

Routed adaptive_average_pool(Arguments a, size_t rank) {
  const Tensor& x = a[0].toTensor();
  const at::DimVector results = a[1].toDimVector();
  if (const char* reason = obstacle(x, rank, rank == 3)) return reason;
  if (results.size() != rank || std::ranges::min(results) < 1 || std::ranges::max(results) > INT32_MAX)
    return "the size is invalid";
  Resampling map("avg_pool", c10::str("adaptive_avg_pool", results.size(), "d"), "", a);
  for (size_t d = 0; d < results.size(); d++) {
    map.set(d, results[d], [&](int64_t i, Stencil& stencil) {
      const int64_t first = at::native::start_index(i, results[d], x.size(d + 2)),
                    end = at::native::end_index(i, results[d], x.size(d + 2));
      stencil.add_window({first, end - first}, 1.0 / (end - first));
    });
  }
  return run(x, std::move(map));
}

Routed pad_from_inside(Arguments a) {
  const Tensor& x = a[0].toTensor();
  const at::DimVector amounts = a[1].toDimVector();
  const int64_t rank = amounts.size() / 2;
  const bool reflects = a[2].toStringView() == "reflect";
  if (const char* reason = obstacle(x, rank, x.scalar_type() != at::kFloat)) return reason;
  if (amounts.size() % 2 || std::ranges::min(amounts) < 0 || !a[3].isNone()) return "it crops, or is given a value";
  Resampling map("pad", "pad", "", a);
  for (int64_t d = 0; d < rank; d++) {
    const int64_t last = x.size(d + 2) - 1, before = amounts[2 * (rank - 1 - d)],
                  after = amounts[2 * (rank - 1 - d) + 1];
    if (std::max(before, after) > last) return "the padding is as wide as the input";
    map.set(d, before + last + 1 + after, [&](int64_t i, Stencil& stencil) {
      stencil.add(reflects ? last - std::abs(last - std::abs(i - before)) : std::clamp<int64_t>(i - before, 0, last),
                  1);
    });
  }
  return run(x, std::move(map));
}

}  // namespace mkldnn_ext
