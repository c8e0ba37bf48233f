#include "kernels/conv/planner/planner.h"

#include <sstream>
#include <unordered_map>

#include "kernels/conv/planner/estimate.h"

namespace mkldnn_ext::kernels {
namespace {

constexpr void (*kImplementations[])(const Problem&, const Machine&, const Offer&) = {
    offer_direct, offer_scatter,   offer_joint,    offer_sparse,
    offer_planar, offer_depthwise, offer_winograd, offer_onednn};

std::optional<Candidate> overridden(const Problem& problem, Machine machine, const PlanOverride& wanted) {
  if (machine.lanes < 16 && !wanted.product.empty()) machine.bf16_products = machine.int16_products = true;
  std::vector<Candidate> matching;
  for (const auto implementation : kImplementations) {
    implementation(problem, machine, [&](const Candidate& c) {
      if ((wanted.method.empty() || wanted.method == name_of(c.plan.method)) &&
          (wanted.product.empty() || wanted.product == name_of(c.plan.product)))
        matching.push_back(c);
    });
  }
  if (matching.empty()) return std::nullopt;
  std::ranges::stable_sort(matching, {}, [](const Candidate& c) { return c.plan.cost; });
  Candidate chosen = matching[wanted.rank % matching.size()];
  chosen.plan.forced = true;
  return chosen;
}

struct Question {
  Problem problem;
  Machine machine;
  PlanOverride plan_override;
  bool operator==(const Question&) const = default;
};

struct QuestionHash {
  size_t operator()(const Question& q) const {
    const Problem& p = q.problem;
    size_t hash = q.plan_override.rank;
    for (const int64_t value : {static_cast<int64_t>(p.pass), p.batch, p.x_channels, p.y_channels, p.x_size[0],
                                p.x_size[1], p.x_size[2], p.y_size[2], p.taps()})
      hash = hash * 1000003 + value;
    return hash;
  }
};

}  // namespace

const char* name_of(Method method) {
  return std::array{
      "direct", "clipped", "scatter", "joint", "sparse", "planar", "depthwise", "Winograd", "oneDNN"}[static_cast<int>(
      method)];
}

const char* name_of(Product product) { return std::array{"f32", "bf16", "int16"}[static_cast<int>(product)]; }

std::string describe(const Plan& plan) {
  std::ostringstream text;
  const auto extent = [&](const char* name, const Extent& e) { text << name << e[0] << 'x' << e[1] << 'x' << e[2]; };
  text << name_of(plan.method) << ' ' << name_of(plan.product);
  if (plan.method == Method::winograd) extent(" tile=", plan.tile), extent(" taps=", plan.taps);
  extent(" box=", plan.box.size);
  text << " samples=" << plan.box.samples << " results=" << plan.result_block << " reduced=" << plan.reduced_block
       << " parts=" << plan.parts << " rounds=" << plan.rounds << " tasks=" << plan.tasks << " threads=" << plan.threads
       << (plan.shares_weights ? " shares_weights" : "") << (plan.shares_input ? " shares_input" : "")
       << (plan.shares_gradient ? " shares_gradient" : "") << (plan.joins ? " joins" : "");
  return text.str();
}

Candidate best_candidate(const Problem& problem, const Machine& machine, const PlanOverride& wanted) {
  std::optional<Candidate> best;
  const auto keep_cheapest = [&](const Candidate& c) {
    if (!best || c.plan.cost < best->plan.cost) best = c;
  };
  if (problem.only_direct) {
    offer_direct(problem, machine, [&](const Candidate& c) {
      if (c.plan.product == Product::f32) keep_cheapest(c);
    });
    return *best;
  }
  if (problem.onednn) offer_onednn(problem, machine, [&](const Candidate& c) { best = c; });
  if (!best && wanted != PlanOverride{}) best = overridden(problem, machine, wanted);
  if (best) return *best;
  for (const auto implementation : kImplementations) implementation(problem, machine, keep_cheapest);
  return *best;  // a direct plan always applies
}

Plan cached_plan(const Problem& problem, const Machine& machine) {
  constexpr size_t kMostPlans = 16384;  // inputs of ever new sizes must not fill the memory
  thread_local std::unordered_map<Question, Plan, QuestionHash> plans;
  const Question question{problem, machine, plan_override};
  if (const auto found = plans.find(question); found != plans.end()) return found->second;
  if (plans.size() == kMostPlans) plans.clear();
  return plans[question] = best_candidate(problem, machine, plan_override).plan;
}

}  // namespace mkldnn_ext::kernels
