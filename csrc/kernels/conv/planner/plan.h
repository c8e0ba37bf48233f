// What the planner answers: a method, and how that method cuts the pass into tasks.
#pragma once

#include "kernels/conv/planner/problem.h"

namespace mkldnn_ext::kernels {

struct Convolution;
struct Plan;
class Search;

// How a pass went. All but the first leave no result, and ask for another plan.
enum class Verdict {
  done,
  unfit_values,     // a sample of the images says that the repairs would exceed the guard's budget
  unfit_weights,    // they are masked, whole numbers or not finite
  uneven_channels,  // the guard of a weight gradient would need a search, which its budget does not cover
  not_finite,       // a weight gradient has a NaN or an infinity, and the kernel may be to blame
};

// One line of the list in methods.h.
struct Method {
  const char* name;
  const char* reported_as;  // in report()
  void (*search)(Search&);
  Verdict (*run)(const Convolution&, const Plan&);  // null for oneDNN, which works on tensors
};

// Winograd's F(m, r) along each axis: m results from r taps.
struct Tiles {
  Extent m{1, 1, 1}, r{1, 1, 1};
  bool space_to_depth = false;  // the pixels of one stride along the width count as the channels of one pixel
};

// After the parts of a weight gradient are summed, a task adds up that many floats or unpacks that many rows.
constexpr int64_t kMostAddedFloats = 2048, kUnpackedRows = 16;

// A method sets the fields that it has a use for.
struct Plan {
  Format format = Format::f32;
  BoxSize box = {};
  // The channels of the input and of the result that a task takes at a time. Some methods count them in larger units.
  int64_t input_block = 0, result_block = 0;
  const char* variant = "";  // a choice of the method's own, among the constants in its plan.h
  Tiles tiles = {};
  // Whether an operand is prepared once for all threads, and not by each task as it goes.
  bool shares_weights = false, shares_input = false, shares_y = false;
  int64_t rounds = 1;  // in which it is shared, a part at a time
  int64_t parts = 1;   // into which a weight gradient's boxes are cut, and whose sums are added at the end
  bool gives_both_gradients = false;

  // The search fills in the rest.
  const Method* method = nullptr;
  int64_t threads = 1, tasks = 1;  // of the main parallel region
  double cycles = 0;               // estimated, on the thread that ends last
  double cost = HUGE_VAL;          // the same with surcharges for memory and error

  int64_t words(int64_t terms) const { return words_for(format, terms); }
  bool is_guarded() const { return is_scaled(format) || volume(tiles.m) > 1; }
};

}  // namespace mkldnn_ext::kernels
