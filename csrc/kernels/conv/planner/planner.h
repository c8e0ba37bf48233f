// The planner: a pure function from a convolution's shape and a machine to the way of computing one pass. Each method
// estimates the plans that apply, and the cheapest wins. Nothing is timed, so results repeat.
#pragma once

#include <optional>
#include <string>

#include "kernels/conv/planner/plan.h"

namespace mkldnn_ext::kernels {

// What an estimate counts. The unit is one vector, unless the name is that of something else.
// clang-format off
#define MKLDNN_EXT_KINDS_OF_WORK(X)                                                                       \
  X(calls) X(regions) X(tasks) X(memory) X(far) X(spilled) X(staged) X(staged_rows) X(normalized)         \
  X(written) X(written_rows) X(packed) X(copied) X(reduced)                                               \
  X(fma) X(dot_bf16) X(broadcasts) X(columns) X(far_columns) X(sums) X(segments) X(gemm_calls)            \
  X(crowded) X(table_rows) X(listed_taps) X(paired) X(narrow_fma) X(scattered)                            \
  X(tile_products) X(tile_calls)                                                                          \
  X(planar_fma) X(planar_loads) X(planar_calls) X(transposed) X(planar_dots) X(sparse_fma) X(sparse_rows) \
  X(depthwise_fma) X(slides) X(depthwise_rows)                                                            \
  X(plane_fma) X(plane_dot) X(plane_broadcasts) X(plane_columns) X(plane_sums) X(plane_calls)             \
  X(transformed) X(transform_fma) X(transform_calls) X(filtered) X(quantized) X(measured) X(tilings)      \
  X(onednn_calls) X(onednn_fma) X(onednn_gradient_fma) X(onednn_memory)
// clang-format on

// Cycles for each unit. Python sets them; see torch_mkldnn_ext/_prices.
struct Prices {
#define MKLDNN_EXT_FIELD(name) double name = 0;
  MKLDNN_EXT_KINDS_OF_WORK(MKLDNN_EXT_FIELD)
#undef MKLDNN_EXT_FIELD
};

const char* name_of(Product product);
std::string describe(const Plan& plan);

// Tests and the `tune` command ask for plans that are not the cheapest. An empty name matches all. A product
// that is named runs on a plain stand-in if the machine lacks it. Where nothing matches, the cheapest plan runs.
struct PlanOverride {
  std::string method, product;
  int64_t rank = 0;  // by cost, modulo the number that match
  bool operator==(const PlanOverride&) const = default;
};
inline thread_local PlanOverride plan_override;

Plan best_plan(const Problem& problem, const Machine& machine, const PlanOverride& plan_override = {});

// The same for this thread's override, remembered.
Plan cached_plan(const Problem& problem, const Machine& machine);

// How many units of each kind of work that plan has. This takes milliseconds.
std::vector<std::pair<const char*, double>> work_of(const Problem& problem, const Machine& machine);

// The cycles that it takes to write an image of this many floats from an expression; see Problem.
double cost_of_writing(double floats, int64_t terms, int64_t effort, const Machine& machine);

// Why Winograd makes no offer, or null.
const char* winograd_obstacle(const Problem& problem, Product product = Product::f32);

// Which layers oneDNN can be trusted with in channels-last order.
bool onednn_takes_channels_last(const Window& window);

}  // namespace mkldnn_ext::kernels
