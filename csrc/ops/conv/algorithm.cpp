#include "ops/conv/algorithm.h"

#include <ATen/Context.h>
#include <torch/library.h>

#include <set>

#include "runtime/model.h"

namespace mkldnn_ext {

using kernels::Pass;
using kernels::Precision;

namespace {

thread_local std::set<int64_t> granted_passes;
thread_local int64_t repaired_elements = 0;

Precision precision_of(at::Float32Op op) {
  const auto setting = at::globalContext().float32Precision(at::Float32Backend::MKLDNN, op);
  return setting == at::Float32Precision::BF16   ? Precision::bf16
         : setting == at::Float32Precision::TF32 ? Precision::tf32
                                                 : Precision::f32;
}

// The eighths of the values that are not zero, judged by that many pixels.
int64_t eighths_of(const kernels::Input& x, int64_t pixels) {
  return std::ceil(8 * kernels::table().density(x, pixels) - 0.25);
}

int64_t eighths_of(const FastForm& activation, int64_t pixels) {
  kernels::Program program;
  program.fast = activation.raw(), program.channels = {0, program.fast->channels};
  return eighths_of({*program.fast, {&program, 1}}, pixels);
}

// Looks for zeros where a sparse kernel could skip them, and the layer is large enough to repay the look.
void sample_densities(kernels::Problem& p, const Geometry& g, const ConvolutionPass& pass,
                      const ConvolutionOperands& operands) {
  constexpr double kProductsPerPixel = 1e6;  // which take ten times as long as a sampled pixel, or longer
  const int64_t pixels = std::min(g.products() / kProductsPerPixel, 48.0);
  if (pixels < 10 || p.outputs() < 16) return;
  if (pass.pass == Pass::weight_gradient) {
    p.x_eighths = eighths_of(Reader(operands.x.expression).input(), pixels);
    p.y_eighths = eighths_of(Reader(operands.y.expression).input(), pixels);
  } else if (p.is_one_row_of_pixels() && p.y_channels >= 64) {
    if (!p.backward()) p.x_eighths = eighths_of(Reader(operands.x.expression).input(), pixels);
    if (p.backward() && p.x_eighths < 8) p.x_eighths = eighths_of(*pass.epilogue, pixels);
  }
}

// Pass number `which` of a layer with plain operands, and the machine that would run it.
std::pair<kernels::Problem, kernels::Machine> question(int64_t which, at::IntArrayRef x, at::IntArrayRef weight,
                                                       at::IntArrayRef padding, at::IntArrayRef stride,
                                                       at::IntArrayRef dilation, int64_t groups, at::ScalarType dtype) {
  const Geometry g = Geometry::checked("plan", x, weight, padding, stride, dilation, groups);
  ConvolutionInput image;
  image.expression = buffer(pooled({0}, dtype));
  const kernels::Problem problem = problem_of(Trimmed(g, flags).geometry, {static_cast<Pass>(which), dtype, flags},
                                              {image, image, pooled({0}, dtype)});
  return {problem, kernels::machine_for(*kernels::choose(problem).table)};
}

template <class... A>
void define_planner_queries(torch::Library& m, std::pair<kernels::Problem, kernels::Machine> (*)(A...)) {
  m.def(
      "plan", +[](A... layer) {
        const auto [problem, machine] = question(layer...);
        const kernels::Plan plan = cached_plan(problem, machine);
        return c10::str(describe(plan), " lanes=", machine.lanes, " cost=", std::llround(plan->cost));
      });
  m.def(
      "planned_work", +[](A... layer) {
        c10::Dict<std::string, double> counts;
        for (const auto& [kind, count] : std::apply(kernels::work_of, question(layer...))) counts.insert(kind, count);
        return counts;
      });
}

TORCH_LIBRARY_FRAGMENT(_mkldnn_ext, m) {
  define_planner_queries(m, question);
  m.def(
      "fast_products", +[] {
        const kernels::Machine machine = kernels::table().features();
        std::vector<std::string> names{"f32"};
        if (machine.bf16_products) names.push_back("bf16");
        if (machine.int16_products) names.push_back("int16");
        if (machine.amx_products) names.push_back("amx");
        return names;
      });
  // Returns the passes that were computed under the override before.
  m.def(
      "override_plan", +[](std::string method, std::string product, int64_t rank) {
        kernels::plan_override = {method, product, rank};
        const std::set<int64_t> passes = std::exchange(granted_passes, {});
        return std::vector(passes.begin(), passes.end());
      });
  // Returns those since the last call.
  m.def("repaired_elements", +[] { return std::exchange(repaired_elements, 0); });
  m.def(
      "model_threads", +[](int64_t threads) {
        std::tuple<std::vector<int64_t>, std::vector<std::vector<double>>> lists;
        for (TimedRegion& region : model_threads(threads))
          std::get<0>(lists).push_back(region.threads), std::get<1>(lists).push_back(std::move(region.seconds));
        return lists;
      });
  m.def(
      "makespan", +[](int64_t threads, std::vector<double> seconds) {
        TORCH_CHECK(threads >= 1 && threads <= std::ssize(seconds), "makespan: each thread needs a task");
        return makespan({threads, std::move(seconds)});
      });
}

}  // namespace

const char* Algorithm::name() const {
  using namespace kernels;
  if (plan.is<MaskedPlan>()) return "sparse";
  return plan.is<DirectPlan, DirectGradientPlan, ScatterPlan, JointPlan, PlanarPlan, PlanarGradientPlan>()
             ? "direct"
             : plan.name();
}

void Algorithm::note_run(Pass pass) const {
  if (plan->forced) granted_passes.insert(static_cast<int64_t>(pass));
}

void note_repairs(int64_t elements) { repaired_elements += elements; }

void Algorithm::fall_back(kernels::Verdict verdict) {
  const bool by_weights = verdict == kernels::Verdict::unfit_weights;
  if (verdict == kernels::Verdict::not_finite) {
    problem.only_direct = true, reason = "the gradient is not finite, or its operands are huge";
  } else if (verdict == kernels::Verdict::uneven_channels) {
    // int16 needs five times as many witnesses as f32 does at its own tolerance, and f32 next to none at int16's.
    problem.has_uneven_channels = true, problem.allows_int16 = false;
    reason = "the channels vary too much for a faster plan";
  } else if (!by_weights && plan->product == kernels::Product::int16 && problem.pass != Pass::weight_gradient) {
    problem.allows_int16 = false, reason = "the values vary too much for int16";
  } else {
    problem.allows_winograd = false;
    reason = by_weights ? "the filters are masked, whole numbers or not finite"
                        : "the values vary too much within tiles, or not at all";
  }
  static_cast<kernels::Choice&>(*this) = kernels::choose(problem);
}

Precision allowed_precision(const ConvolutionPass& pass) {
  return precision_of(pass.is_linear ? at::Float32Op::MATMUL : at::Float32Op::CONV);
}

kernels::Problem problem_of(const Geometry& g, const ConvolutionPass& pass, const ConvolutionOperands& operands) {
  kernels::Problem p{pass.pass,
                     g.x[0],
                     g.x[1],
                     g.y[1],
                     g.groups,
                     extent_of(at::IntArrayRef(g.x).slice(2)),
                     extent_of(at::IntArrayRef(g.y).slice(2)),
                     g.window()};
  if (p.window.is_pointwise() && p.x_size == p.y_size) p.x_size = p.y_size = {1, 1, kernels::volume(p.x_size)};
  // A lone window may have any stride. With a wide one, each tap of the input gradient is a phase of its own.
  // That does not pay along a short depthwise row, where starting a phase costs more than all the taps it saves.
  const int axes = p.inputs() == 1 && p.outputs() == 1 && p.groups > 1 && p.window.kernel[2] <= 16 ? 2 : 3;
  for (int d = 0; d < axes && p.backward() && kernels::volume(p.window.dilation) == 1 && !pass.flags.onednn; d++) {
    if (p.y_size[d] == 1) p.window.stride[d] = std::max(p.window.stride[d], p.window.kernel[d]);
  }
  p.bf16 = pass.rough || pass.dtype == at::kBFloat16;
  if (pass.pass != Pass::weight_gradient) p.bf16 &= operands.weight.scalar_type() == at::kBFloat16;
  if (const ConvolutionInput& y = operands.y; pass.pass != Pass::forward)
    p.bf16 &= y.expression->dtype == at::kBFloat16, p.y_terms = y.cost.terms, p.y_effort = y.cost.effort;
  if (const ConvolutionInput& x = operands.x; pass.pass != Pass::input_gradient) {
    p.bf16 &= x.expression->dtype == at::kBFloat16, p.x_terms = x.cost.terms, p.x_effort = x.cost.effort;
    if (x.cost.is_rectified) p.x_eighths = 4;
  }
  p.precision = p.bf16 ? Precision::bf16 : allowed_precision(pass);
  p.onednn_precision = precision_of(at::Float32Op::CONV);
  if (pass.epilogue && pass.epilogue->act.kind == kernels::Act::clamp && !pass.epilogue->sample_stride) p.x_eighths = 4;
  p.allows_winograd = pass.flags.winograd, p.allows_onednn = at::globalContext().userEnabledMkldnn();
  p.onednn = pass.flags.onednn, p.input_gradient_cost = pass.input_gradient_cost;
  return p;
}

Algorithm choose_algorithm(const Geometry& g, const ConvolutionPass& pass, const ConvolutionOperands& operands,
                           int64_t threads) {
  Algorithm a{{}, problem_of(g, pass, operands)};
  sample_densities(a.problem, g, pass, operands);
  static_cast<kernels::Choice&>(a) = kernels::choose(a.problem, threads);
  if (a.plan.is<kernels::OnednnPlan>()) {
    a.reason = pass.flags.onednn ? "chosen by flags()" : "it is the fastest for this shape";
  } else if (pass.flags.onednn) {
    a.reason = a.problem.allows_onednn ? "the layer is both strided and dilated" : "torch.backends.mkldnn is disabled";
  } else if (a.plan->product != kernels::Product::f32 && !a.problem.bf16) {
    a.reason = a.plan->product == kernels::Product::int16 ? "fp32_precision allows int16 products"
                                                          : "fp32_precision allows bf16 products";
  } else if (a.plan.is<kernels::SparseGradientPlan>() && !a.problem.window.is_pointwise()) {
    a.reason = "it skips the zeros";
  } else if (!a.plan.is<kernels::WinogradPlan, kernels::WinogradGradientPlan, kernels::DepthwisePlan>()) {
    const char* const obstacle = kernels::winograd_obstacle(a.problem);
    a.reason = obstacle ? obstacle : "too few channels or pixels to gain by transforms";
  }
  return a;
}

std::optional<std::pair<Algorithm, Algorithm>> choose_side_by_side(const Geometry& g, const ConvolutionPass& input_pass,
                                                                   const ConvolutionPass& weight_pass,
                                                                   const ConvolutionOperands& operands) {
  // Beyond so many multiply-adds for each thread, all threads are busy anyway, and planning twice would be a waste.
  constexpr double kMostProducts = 4e6;
  const int64_t threads = thread_count();
  if (threads == 1 || g.products() == 0 || g.products() > kMostProducts * threads ||
      kernels::plan_override != kernels::PlanOverride{} || !Trimmed(g, input_pass.flags).first.empty())
    return std::nullopt;
  const std::pair halves{choose_algorithm(g, input_pass, operands, threads - threads / 2),
                         choose_algorithm(g, weight_pass, operands, threads / 2)};
  const kernels::Prices& price = *kernels::table().prices.load();
  double together = 0, in_turn = 0;
  for (const Algorithm* half : {&halves.first, &halves.second}) {
    if (half->plan.is<kernels::OnednnPlan>()) return std::nullopt;
    together = std::max(together, half->plan->cycles - price.calls + price.regions);
    in_turn += kernels::choose(half->problem).plan->cycles - price.calls;
  }
  return together < in_turn ? std::optional(halves) : std::nullopt;
}

}  // namespace mkldnn_ext
