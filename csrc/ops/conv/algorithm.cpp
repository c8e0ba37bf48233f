#include "ops/conv/algorithm.h"

#include <ATen/Context.h>

#include "kernels/conv/winograd/plan.h"

namespace mkldnn_ext {

using kernels::Pass;
using kernels::Precision;
using kernels::Verdict;

namespace {

constexpr double kRectifiedDensity = 0.5;  // of a ReLU's result, unless a sample is taken

Precision precision_of(at::Float32Op op) {
  const auto setting = at::globalContext().float32Precision(at::Float32Backend::MKLDNN, op);
  if (setting == at::Float32Precision::BF16) return Precision::bf16;
  return setting == at::Float32Precision::TF32 ? Precision::tf32 : Precision::f32;
}

// Judged by that many pixels. It is rounded to eighths, and up rather than down.
double density_of(const kernels::Input& image, int64_t pixels) {
  return std::ceil(8 * kernels::table().density(image, pixels) - 0.25) / 8;
}

double density_of(const FastForm& activation, int64_t pixels) {
  kernels::Program program;
  program.fast = activation.raw();
  program.channels = {0, program.fast->channels};
  return density_of({*program.fast, {&program, 1}}, pixels);
}

// Looks for zeros where a kernel could skip them, and the layer is large enough to repay the look.
void sample_densities(kernels::Problem& p, const Geometry& g, const ConvolutionPass& pass,
                      const ConvolutionOperands& operands) {
  constexpr double kProductsPerPixel = 1e6;  // which take ten times as long as a sampled pixel, or longer
  constexpr double kFewestPixels = 10, kMostPixels = 48;
  const int64_t pixels = std::min(g.products() / kProductsPerPixel, kMostPixels);
  if (pixels < kFewestPixels || p.y_channels / p.groups < 16) return;
  if (pass.pass == Pass::weight_gradient) {
    p.x.density = density_of(Reader(operands.x.expression).input(), pixels);
    p.y.density = density_of(Reader(operands.y.expression).input(), pixels);
  } else if (p.is_one_row_of_pixels() && p.y_channels >= 64) {
    if (!p.backward()) p.x.density = density_of(Reader(operands.x.expression).input(), pixels);
    if (p.backward() && p.x.density < 1) p.x.density = density_of(pass.epilogue->activation, pixels);
  }
}

// Rules out the plans that would meet the same verdict. Returns the reason to report.
const char* narrow_down(kernels::Problem& p, const kernels::Plan& plan, Verdict verdict) {
  const bool only_format =
      verdict == Verdict::unfit_values && is_scaled(plan.format) && p.pass != Pass::weight_gradient;
  // A scaled format needs five times as many witnesses as f32 does at its own tolerance.
  p.allows_scaled_formats = false;
  if (verdict == Verdict::uneven_channels) {
    p.has_uneven_channels = true;
    return "the channels vary too much for a faster plan";
  }
  if (verdict == Verdict::not_finite) {
    p.wanted_method = "direct";
    return "the gradient is not finite, or its operands are huge";
  }
  if (only_format)
    return is_16_bit(plan.format) ? "the values vary too much for int16"
                                  : "the values vary too much for paired products";
  p.allows_winograd = false;
  return verdict == Verdict::unfit_weights ? "the filters are masked, whole numbers or not finite"
                                           : "the values vary too much within tiles, or not at all";
}

// The repairs may take until the plan that would run in this one's place is faster.
void plan_with_budget(Algorithm& a, int64_t threads) {
  a.plan = plan_for(a.problem, threads);
  if (!a.plan.is_guarded()) return;
  constexpr double kLeastBudget = 0.05;  // about what the estimates are off by
  kernels::Problem without = a.problem;
  narrow_down(without, a.plan, Verdict::unfit_values);
  const double spare = plan_for(without, threads).cycles - a.plan.cycles;
  const double unit = cost_of_direct_products(a.problem, kernels::this_machine(threads));
  a.budget = {std::max(spare / unit, kLeastBudget), a.problem.has_uneven_channels};
}

const char* reason_for(const Algorithm& a, Flags flags) {
  const kernels::Problem& p = a.problem;
  if (a.is_onednn()) return flags.onednn ? "chosen by flags()" : "it is the fastest for this shape";
  if (flags.onednn)
    return p.allows_onednn ? "the layer is both strided and dilated" : "torch.backends.mkldnn is disabled";
  if (a.plan.format == kernels::Format::paired) return "paired products use the pipes for additions";
  if (is_16_bit(a.plan.format) && !p.bf16)
    return is_bf16(a.plan.format) ? "fp32_precision allows bf16 products" : "fp32_precision allows int16 products";
  if (a.name() == std::string_view("sparse")) return "it skips the zeros";
  if (a.name() != std::string_view("direct") || is_scaled(a.plan.format)) return "";
  const char* const obstacle = winograd_obstacle(p);
  return obstacle ? obstacle : "too few channels or pixels to gain by transforms";
}

}  // namespace

void Algorithm::fall_back(Verdict verdict) {
  reason = narrow_down(problem, plan, verdict);
  has_fallen_back = true;
  plan_with_budget(*this, thread_count());
}

Precision allowed_precision(const ConvolutionPass& pass) {
  return precision_of(pass.is_linear ? at::Float32Op::MATMUL : at::Float32Op::CONV);
}

kernels::Problem problem_of(const Geometry& g, const ConvolutionPass& pass, const ConvolutionOperands& operands) {
  const auto spatial = [](at::IntArrayRef sizes) { return extent_of(sizes.slice(2)); };
  kernels::Problem p{pass.pass, g.x[0], g.x[1], g.y[1], g.groups, spatial(g.x), spatial(g.y), g.window()};
  if (p.window.is_pointwise() && p.x_size == p.y_size) p.x_size = p.y_size = {1, 1, kernels::volume(p.x_size)};
  // A lone window may have any stride. With a wide one, each tap of the input gradient is a phase of its own.
  // That does not pay along a short depthwise row, where starting a phase costs more than all the taps it saves.
  const int axes = p.is_depthwise() && p.window.kernel[2] <= 16 ? 2 : 3;
  for (int d = 0; d < axes && p.backward() && kernels::volume(p.window.dilation) == 1 && !pass.flags.onednn; d++) {
    if (p.y_size[d] == 1) p.window.stride[d] = std::max(p.window.stride[d], p.window.kernel[d]);
  }
  p.bf16 = pass.rough || pass.dtype == at::kBFloat16;
  const auto read = [&](const ConvolutionInput& image) {
    p.bf16 &= image.expression->dtype == at::kBFloat16;
    return kernels::ImageTraits{image.cost.terms, image.cost.effort};
  };
  if (pass.pass != Pass::forward) p.y = read(operands.y);
  if (pass.pass != Pass::input_gradient) p.x = read(operands.x);
  if (pass.pass != Pass::weight_gradient) p.bf16 &= operands.weight.scalar_type() == at::kBFloat16;
  const FastForm* const activation = pass.epilogue ? &pass.epilogue->activation : nullptr;
  const bool is_masked = activation && activation->act.kind == kernels::Act::clamp && !activation->sample_stride;
  if (is_masked || (!p.backward() && operands.x.cost.is_rectified)) p.x.density = kRectifiedDensity;
  p.precision = p.bf16 ? Precision::bf16 : allowed_precision(pass);
  p.onednn_precision = precision_of(at::Float32Op::CONV);
  p.allows_winograd = p.allows_scaled_formats = pass.flags.winograd;
  p.allows_onednn = at::globalContext().userEnabledMkldnn();
  if (pass.flags.onednn) p.wanted_method = "oneDNN";
  p.input_gradient_cost = pass.input_gradient_cost;
  return p;
}

Algorithm choose_algorithm(const Geometry& g, const ConvolutionPass& pass, const ConvolutionOperands& operands,
                           int64_t threads) {
  Algorithm algorithm{problem_of(g, pass, operands)};
  sample_densities(algorithm.problem, g, pass, operands);
  plan_with_budget(algorithm, threads);
  algorithm.reason = reason_for(algorithm, pass.flags);
  return algorithm;
}

std::optional<std::pair<Algorithm, Algorithm>> choose_side_by_side(const Geometry& g, const ConvolutionPass& input_pass,
                                                                   const ConvolutionPass& weight_pass,
                                                                   const ConvolutionOperands& operands) {
  // Beyond so many multiply-adds for each thread, all threads are busy anyway, and planning twice would be a waste.
  constexpr double kMostProducts = 4e6;
  const int64_t threads = thread_count();
  if (threads == 1 || g.products() == 0 || g.products() > kMostProducts * threads ||
      !Trimmed(g, input_pass.flags).first.empty())
    return std::nullopt;
  const std::pair halves{choose_algorithm(g, input_pass, operands, threads - threads / 2),
                         choose_algorithm(g, weight_pass, operands, threads / 2)};
  const kernels::Prices& prices = *kernels::table().prices.load();
  double together = 0, in_turn = 0;
  for (const Algorithm* half : {&halves.first, &halves.second}) {
    if (half->is_onednn()) return std::nullopt;
    together = std::max(together, half->plan.cycles - prices.calls + prices.regions);
    in_turn += plan_for(half->problem).cycles - prices.calls;
  }
  return together < in_turn ? std::optional(halves) : std::nullopt;
}

}  // namespace mkldnn_ext
