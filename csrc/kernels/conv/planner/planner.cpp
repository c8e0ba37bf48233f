#include "kernels/conv/planner/planner.h"

#include <unordered_map>

#include "kernels/conv/planner/search.h"

namespace mkldnn_ext::kernels {
namespace {

// The likeliest come first, since a search soon gives up on a method that is far behind.
void search_all(const Problem& problem, const Machine& machine, Search& search) {
  const Costs costs(problem, machine);
  for (const auto method : {search_depthwise, search_winograd, search_direct, search_scatter, search_joint,
                            search_sparse, search_planar, search_onednn})
    method(costs, search);
}

std::optional<Plan> overridden(const Problem& problem, Machine machine, const PlanOverride& wanted) {
  if (machine.has_stand_ins && !wanted.product.empty())
    machine.bf16_products = machine.int16_products = machine.amx_products = true;
  std::vector<Plan> plans;
  Search search(machine, &plans);
  search_all(problem, machine, search);
  std::erase_if(plans, [&](const Plan& plan) {
    return (!wanted.method.empty() && wanted.method != plan.name()) ||
           (!wanted.product.empty() && wanted.product != name_of(plan->product));
  });
  if (plans.empty()) return std::nullopt;
  std::ranges::stable_sort(plans, {}, [](const Plan& plan) { return plan->cost; });
  // Neighbouring rungs may give the same plan.
  const auto alike = [](const Plan& a, const Plan& b) { return a->cost == b->cost && describe(a) == describe(b); };
  plans.erase(std::unique(plans.begin(), plans.end(), alike), plans.end());
  Plan chosen = plans[wanted.rank % plans.size()];
  std::visit([](CommonPlan& common) { common.forced = true; }, chosen.method);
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

Plan best_plan(const Problem& problem, const Machine& machine, const PlanOverride& wanted) {
  Search search(machine);
  if (problem.only_direct || problem.onednn) {
    (problem.only_direct ? search_direct : search_onednn)(Costs(problem, machine), search);
    if (search.best()->cost < HUGE_VAL) return search.best();
  }
  if (const auto plan = wanted != PlanOverride{} ? overridden(problem, machine, wanted) : std::nullopt) return *plan;
  search_all(problem, machine, search);
  return search.best();  // a direct plan always applies
}

Plan cached_plan(const Problem& problem, const Machine& machine) {
  constexpr size_t kMostPlans = 4096;  // about 2 MB
  thread_local std::unordered_map<Question, Plan, QuestionHash> plans;
  const Question question{problem, machine, plan_override};
  if (const auto found = plans.find(question); found != plans.end()) return found->second;
  if (plans.size() == kMostPlans) plans.clear();
  return plans[question] = best_plan(problem, machine, plan_override);
}

// The cycles are linear in the prices, so a small rise in one shows how often it is paid.
std::vector<std::pair<const char*, double>> work_of(const Problem& problem, const Machine& machine) {
#define MKLDNN_EXT_KIND(name) {#name, &Prices::name},
  static constexpr std::pair<const char*, double Prices::*> kKinds[]{MKLDNN_EXT_KINDS_OF_WORK(MKLDNN_EXT_KIND)};
#undef MKLDNN_EXT_KIND
  const PlanOverride wanted = plan_override;
  const double cycles = best_plan(problem, machine, wanted)->cycles;
  std::vector<std::pair<const char*, double>> counts(std::size(kKinds));
  parallel_tasks(thread_count(), counts.size(), 0, [&](int64_t i, float*) {
    const auto [name, kind] = kKinds[i];
    Prices prices = *machine.prices;
    Machine dearer = machine;
    const double rise = 1e-8 * prices.*kind;
    prices.*kind += rise, dearer.prices = &prices;
    counts[i] = {name, (best_plan(problem, dearer, wanted)->cycles - cycles) / rise};
  });
  return counts;
}

}  // namespace mkldnn_ext::kernels
