// A plan as one line of text, for tests and benchmarks.
#include <sstream>

#include "kernels/conv/planner/planner.h"

namespace mkldnn_ext::kernels {
namespace {

std::ostream& operator<<(std::ostream& text, const Extent& e) { return text << e[0] << 'x' << e[1] << 'x' << e[2]; }

std::ostream& operator<<(std::ostream& text, const Tiles& tiles) {
  return text << " tile=" << tiles.m << " taps=" << tiles.r << " joins=" << tiles.joins;
}

void add(std::ostream&, const CommonPlan&) {}

void add(std::ostream& text, const DirectPlan& p) {
  text << " panels=" << p.panels << " chunk=" << p.chunk << " shares_weights=" << p.shares_weights;
}

void add(std::ostream& text, const DirectGradientPlan& p) {
  text << " panels=" << p.panels << " channels=" << p.channels;
}

void add(std::ostream& text, const JointPlan& p) { text << " channels=" << p.channels; }

void add(std::ostream& text, const SparsePlan& p) { text << " results=" << p.results; }

void add(std::ostream& text, const MaskedPlan& p) { text << " results=" << p.results; }

void add(std::ostream& text, const PointwiseGradientPlan& p) {
  text << " x_channels=" << p.x_channels << " y_channels=" << p.y_channels;
}

void add(std::ostream& text, const SparseGradientPlan& p) {
  text << " lists=" << (p.lists_y ? 'y' : 'x') << " channels=" << p.channels << " panels=" << p.panels;
}

void add(std::ostream& text, const PlanarPlan& p) {
  text << " joins=" << p.joins << " groups=" << p.groups << " filters=" << p.filters;
}

void add(std::ostream& text, const PlanarGradientPlan& p) { text << " joins=" << p.joins << " groups=" << p.groups; }

void add(std::ostream& text, const DepthwisePlan& p) { text << " channels=" << p.channels; }

void add(std::ostream& text, const WinogradPlan& p) {
  text << p.tiles << " results=" << p.results << " chunk=" << p.chunk << " shares_weights=" << p.shares_weights
       << " shares_input=" << p.shares_input << " rounds=" << p.rounds;
}

void add(std::ostream& text, const WinogradGradientPlan& p) {
  text << p.tiles << " x_channels=" << p.x_channels << " y_channels=" << p.y_channels << " shares_x=" << p.shares_x
       << " shares_y=" << p.shares_y << " rounds=" << p.rounds;
}

}  // namespace

const char* name_of(Product product) { return std::array{"f32", "bf16", "int16", "amx"}[static_cast<int>(product)]; }

std::string describe(const Plan& plan) {
  std::ostringstream text;
  text << plan.name() << ' ' << name_of(plan->product) << " box=" << plan->box.size << " samples=" << plan->box.samples;
  std::visit(
      [&]<class P>(const P& own) {
        add(text, own);
        if constexpr (std::derived_from<P, WeightPlan>) text << " parts=" << own.parts;
      },
      plan.method);
  text << " tasks=" << plan->tasks << " threads=" << plan->threads;
  return text.str();
}

}  // namespace mkldnn_ext::kernels
