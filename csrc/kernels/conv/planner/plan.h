// What the planner answers: the plan of one method.
#pragma once

#include <variant>

#include "kernels/conv/depthwise/plan.h"
#include "kernels/conv/direct/plan.h"
#include "kernels/conv/planar/plan.h"
#include "kernels/conv/sparse/plan.h"
#include "kernels/conv/winograd/plan.h"

namespace mkldnn_ext::kernels {

struct OnednnPlan : CommonPlan {
  const char* name() const { return "oneDNN"; }
};

struct Plan {
  std::variant<DirectPlan, DirectGradientPlan, ScatterPlan, JointPlan, SparsePlan, PointwiseGradientPlan,
               SparseGradientPlan, MaskedPlan, PlanarPlan, PlanarGradientPlan, DepthwisePlan, WinogradPlan,
               WinogradGradientPlan, OnednnPlan>
      method;

  const CommonPlan* operator->() const {
    return std::visit([](const CommonPlan& common) { return &common; }, method);
  }

  const char* name() const {
    return std::visit([](const auto& plan) { return plan.name(); }, method);
  }

  template <class... P>
  bool is() const {
    return (std::holds_alternative<P>(method) || ...);
  }
};

}  // namespace mkldnn_ext::kernels
