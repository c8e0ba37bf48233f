// Lets `tune`, the tests and the benchmarks list the plans of a pass and run any of them. Training never comes here.
// torch_mkldnn_ext/_planning/plans.py is the Python side.
#include <ATen/ops/tensor.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "lazy/graph.h"
#include "lazy/storage.h"
#include "ops/conv/kernel_call.h"
#include "runtime/model.h"

namespace mkldnn_ext {
namespace {

using kernels::Pass;
using Sizes = std::vector<int64_t>;

// What a problem and its plans have in common.
struct StudiedPass {
  Geometry geometry;
  ConvolutionPass pass;
  std::optional<ConvolutionPass> input_pass = {};  // if both gradients are wanted
  ConvolutionOperands operands = {};
  Tensor bias = {};
  std::optional<EpilogueForm> epilogue = {};
  bool has_values = true;
};

struct PlanHandle : torch::CustomClassHolder {
  PlanHandle(std::shared_ptr<const StudiedPass> of, const kernels::Problem& problem,
             const kernels::CountedPlan& counted)
      : studied(std::move(of)), algorithm{problem, counted.plan}, counts(counted.counts) {}

  c10::Dict<std::string, double> work() const {
    c10::Dict<std::string, double> result;
    for (const auto& [name, count] : kernels::kKindsOfWork) result.insert(name, counts.*count);
    return result;
  }

  // Its guard has no budget, so it repairs any share of the results. A plan that gives way has no "result".
  c10::Dict<std::string, Tensor> run() const {
    const auto& [g, pass, input_pass, operands, bias, epilogue, has_values] = *studied;
    TORCH_CHECK(has_values, "Plan.run: an operand has no values");
    const NoRoutingGuard no_routing;
    const at::NoGradGuard no_grad;
    const Outcome outcome =
        input_pass ? run_plan(g, *input_pass, pass, algorithm, operands) : run_plan(g, pass, algorithm, operands, bias);
    c10::Dict<std::string, Tensor> found;
    const auto& [result, facts] = outcome.result;
    if (result.defined()) found.insert("result", result);
    if (outcome.weight_gradient.defined()) found.insert("weight_gradient", outcome.weight_gradient);
    if (outcome.repaired) found.insert("repaired", at::tensor(outcome.repaired));
    if (facts.moments) found.insert("mean", at::tensor(facts.moments->mean));
    if (facts.moments) found.insert("variance", at::tensor(facts.moments->variance));
    if (facts.sums) found.insert("sums", at::tensor(facts.sums->values));
    return found;
  }

  const std::shared_ptr<const StudiedPass> studied;
  const Algorithm algorithm;
  const kernels::Counts counts;
};

struct ProblemHandle : torch::CustomClassHolder {
  static constexpr int64_t kBothGradients = 3;

  // `which` is the number of a Pass, or kBothGradients. The operands are y, x and the weight, and those on the meta
  // device have only their sizes and dtypes. An input gradient `fuses` the derivative of the activation that x is.
  ProblemHandle(int64_t which, std::vector<Tensor> operands, std::optional<Tensor> bias, Sizes padding, Sizes stride,
                Sizes dilation, int64_t groups, bool weight_last, bool fuses, std::vector<double> densities) {
    TORCH_CHECK(which >= 0 && which <= kBothGradients && operands.size() == 3 && densities.size() == 2,
                "Problem: it takes a pass from 0 to 3, three operands and two densities");
    const NoRoutingGuard no_routing;
    const Pass pass = which == kBothGradients ? Pass::weight_gradient : static_cast<Pass>(which);
    const auto dtype = operands[which == 0].scalar_type();
    const Geometry g =
        Geometry::checked("Problem", operands[1].sizes(), operands[2].sizes(), padding, stride, dilation, groups);
    TORCH_CHECK(operands[0].sizes() == at::IntArrayRef(g.y), "Problem: y must have size ", at::IntArrayRef(g.y));
    StudiedPass& s = *(studied = std::make_shared<StudiedPass>(g, ConvolutionPass{pass, dtype, flags, weight_last}));
    for (int64_t i = 0; i < 3; i++) {
      const bool is_read = i != which && !operands[i].is_meta();
      s.has_values &= is_read || i == which;
      TORCH_CHECK(is_f32_or_bf16(operands[i]), "Problem: the operands must be float32 or bfloat16");
      const Tensor operand = is_read ? operands[i] : pooled({0}, operands[i].scalar_type());
      if (i == 2) s.operands.weight = values_of(operand);
      if (i < 2 && is_read) (i ? s.operands.x : s.operands.y) = expression_of(operand);
      if (i < 2 && !is_read) (i ? s.operands.x : s.operands.y).expression = buffer(operand);
    }
    s.bias = bias.value_or(Tensor());
    check_bias("Problem", s.bias, g.sizes_of(pass)[1], dtype);
    if (which == kBothGradients) s.input_pass = {Pass::input_gradient, operands[1].scalar_type(), flags};
    s.pass.expects_norm = fuses && pass == Pass::forward;
    if (fuses && which % 2) {
      const Expression x = expression_of(operands[1]);
      const Graph graph(x);
      const std::optional<FastForm> activation = FastForm::of(x);
      TORCH_CHECK(activation && suits_epilogue(*activation), "Problem: x is not an activation of a norm");
      (s.input_pass ? *s.input_pass : s.pass).epilogue = &s.epilogue.emplace(*activation);
    }
    if (s.input_pass) s.pass.input_gradient_cost = cycles_of(g, *s.input_pass, s.operands);
    problem = problem_of(s.input_pass ? g : Trimmed(g, flags).geometry, s.pass, s.operands);
    problem.y.density = densities[0];
    problem.x.density = densities[1];
  }

  // With a format, they include those of one that is slow here. The cheapest come first.
  std::vector<c10::intrusive_ptr<PlanHandle>> plans(const std::string& method_name,
                                                    const std::string& format_name) const {
    kernels::Machine machine = kernels::this_machine();
    for (const kernels::Format format : kernels::kFormats) {
      if (format_name.empty()) break;
      machine.formats[static_cast<int>(format)] =
          format_name == name_of(format) && kernels::table().support_for(format) != kernels::FormatSupport::none;
    }
    std::vector<c10::intrusive_ptr<PlanHandle>> found;
    for (const kernels::Method& method : kernels::table().methods) {
      if (method_name != method.name) continue;
      for (const kernels::CountedPlan& counted : all_plans(problem, machine, method)) {
        if (!format_name.empty() && format_name != name_of(counted.plan.format)) continue;
        if (studied->input_pass && !counted.plan.gives_both_gradients) continue;
        found.push_back(c10::make_intrusive<PlanHandle>(studied, problem, counted));
      }
    }
    return found;
  }

  std::shared_ptr<StudiedPass> studied;
  kernels::Problem problem;
};

// c + a b, through the microkernel alone; see kernels::GemmTrial.
Tensor multiply_trial(const std::string& format_name, int64_t layout, const Tensor& a, const Tensor& b,
                      const Tensor& c) {
  const auto format = std::ranges::find(kernels::kFormats, format_name, kernels::name_of);
  TORCH_CHECK(
      format != kernels::kFormats.end() && kernels::table().support_for(*format) != kernels::FormatSupport::none,
      "multiply_trial: this CPU has no format ", format_name);
  TORCH_CHECK(
      layout >= 0 && layout < 3 && a.mm(b).sizes() == c.sizes() && b.size(1) <= kernels::table().registers.panel(),
      "multiply_trial: the layout or the sizes are wrong");
  const Tensor rows = a.contiguous(), columns = b.contiguous(), sums = c.clone(at::MemoryFormat::Contiguous);
  kernels::table().multiply_trial({*format, static_cast<kernels::GemmTrial::Layout>(layout),
                                   rows.const_data_ptr<float>(), columns.const_data_ptr<float>(),
                                   sums.mutable_data_ptr<float>(), a.size(0), b.size(1), a.size(1)});
  return sums;
}

TORCH_LIBRARY_FRAGMENT(_mkldnn_ext, m) {
  using PlanPointer = const c10::intrusive_ptr<PlanHandle>&;
  m.class_<PlanHandle>("Plan")
      .def("describe", [](PlanPointer self) { return describe(self->algorithm.plan); })
      .def("cost", [](PlanPointer self) { return self->algorithm.plan.cost; })
      .def("cycles", [](PlanPointer self) { return self->algorithm.plan.cycles; })
      .def("variant", [](PlanPointer self) { return std::string(self->algorithm.plan.variant); })
      .def("work", &PlanHandle::work)
      .def("run", &PlanHandle::run);
  m.class_<ProblemHandle>("Problem")
      .def(torch::init<int64_t, std::vector<Tensor>, std::optional<Tensor>, Sizes, Sizes, Sizes, int64_t, bool, bool,
                       std::vector<double>>())
      .def("plans", &ProblemHandle::plans)
      .def("chosen", [](const c10::intrusive_ptr<ProblemHandle>& self) {
        return c10::make_intrusive<PlanHandle>(self->studied, self->problem,
                                               kernels::CountedPlan{plan_for(self->problem), {}});
      });
  m.def(
      "methods", +[] {
        std::vector<std::string> names;
        for (const kernels::Method& method : kernels::table().methods) names.emplace_back(method.name);
        return names;
      });
  // For each format that runs here, whether it is fast.
  m.def(
      "formats", +[] {
        c10::Dict<std::string, bool> formats;
        for (const kernels::Format format : kernels::kFormats) {
          if (kernels::table().support_for(format) != kernels::FormatSupport::none)
            formats.insert(name_of(format), is_fast(format));
        }
        return formats;
      });
  m.def("panel", +[] { return kernels::table().registers.panel(); });
  m.def("multiply_trial", multiply_trial);
  m.def(
      "model_threads", +[](int64_t threads) {
        std::tuple<std::vector<int64_t>, std::vector<std::vector<double>>> lists;
        for (TimedRegion& region : model_threads(threads)) {
          std::get<0>(lists).push_back(region.threads);
          std::get<1>(lists).push_back(std::move(region.seconds));
        }
        return lists;
      });
  m.def(
      "makespan", +[](int64_t threads, std::vector<double> seconds) {
        TORCH_CHECK(threads >= 1 && threads <= std::ssize(seconds), "makespan: each thread needs a task");
        return makespan({threads, std::move(seconds)});
      });
}

}  // namespace
}  // namespace mkldnn_ext
