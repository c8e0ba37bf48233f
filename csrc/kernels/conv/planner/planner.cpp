#include "kernels/conv/planner/planner.h"

#include <sstream>
#include <unordered_map>

#include "kernels/conv/planner/search.h"

namespace mkldnn_ext::kernels {
namespace {

using Question = std::pair<Problem, Machine>;

struct QuestionHash {
  size_t operator()(const Question& question) const {
    const Problem& p = question.first;
    size_t hash = static_cast<size_t>(p.pass);
    for (const int64_t value : {p.batch, p.x_channels, p.y_channels, volume(p.x_size), p.y_size[2], p.taps()})
      hash = hash * 1000003 + value;
    return hash;
  }
};

Plan search_methods(const Problem& problem, const Machine& machine, std::span<const Method> methods) {
  Search search(problem, machine);
  for (const Method& method : methods) {
    if (method.name == problem.wanted_method) search.look_at(method);
  }
  if (search.best().method) return search.best();
  for (const Method& method : methods) search.look_at(method);
  return search.best();  // the direct method always has a plan
}

std::ostream& operator<<(std::ostream& text, const Extent& e) { return text << e[0] << 'x' << e[1] << 'x' << e[2]; }

}  // namespace

Plan best_plan(const Problem& problem, const Machine& machine, std::span<const Method> methods) {
  constexpr size_t kMostPlans = 4096;  // about 3 MB
  thread_local std::unordered_map<Question, Plan, QuestionHash> plans;
  const Question question{problem, machine};
  if (const auto found = plans.find(question); found != plans.end()) return found->second;
  if (plans.size() == kMostPlans) plans.clear();
  return plans.emplace(question, search_methods(problem, machine, methods)).first->second;
}

std::vector<CountedPlan> all_plans(const Problem& problem, const Machine& machine, const Method& method) {
  std::vector<CountedPlan> plans;
  Search(problem, machine, &plans).look_at(method);
  std::ranges::stable_sort(plans, {}, [](const CountedPlan& counted) { return counted.plan.cost; });
  // Neighbouring points of a search may give the same plan.
  const auto alike = [](const Plan& a, const Plan& b) { return a.cost == b.cost && describe(a) == describe(b); };
  plans.erase(std::ranges::unique(plans, alike, &CountedPlan::plan).begin(), plans.end());
  return plans;
}

std::string describe(const Plan& plan) {
  std::ostringstream text;
  text << plan.method->name << ' ' << name_of(plan.format) << ' ' << plan.variant << (*plan.variant ? " " : "")
       << "box=" << plan.box.size << " samples=" << plan.box.samples << " blocks=" << plan.input_block << 'x'
       << plan.result_block;
  if (volume(plan.tiles.m) > 1) text << " tile=" << plan.tiles.m << " taps=" << plan.tiles.r;
  text << (plan.tiles.space_to_depth ? " space_to_depth" : "") << (plan.shares_weights ? " shares_weights" : "")
       << (plan.shares_input ? " shares_input" : "") << (plan.shares_y ? " shares_y" : "") << " rounds=" << plan.rounds
       << " parts=" << plan.parts << " tasks=" << plan.tasks << " threads=" << plan.threads;
  return text.str();
}

double cost_of_writing(double floats, const ImageTraits& expression, const Machine& machine) {
  const Extent size{1, 1, ceil_div(floats, machine.panel())};
  const Problem problem{Pass::forward, 1, machine.panel(), 1, 1, size, {1, 1, 1}, {}, false, expression};
  const Context context(problem, machine);
  Estimate estimate(context);
  estimate.write_out(context.x);
  return estimate.counts().cycles_at(context.prices);
}

double cost_of_direct_products(const Problem& p, const Machine& m) {
  const double terms = 1.0 * p.batch * volume(p.y_size) * p.taps() * p.groups * p.inputs() / m.threads;
  const double vectors = m.vectors(p.results()), panels = ceil_div(p.results(), m.panel());
  const Prices& prices = *m.prices;
  return terms * ((prices.fma + prices.columns / m.tile_rows(vectors, true)) * vectors + prices.broadcasts * panels);
}

}  // namespace mkldnn_ext::kernels
