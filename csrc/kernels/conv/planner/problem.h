// What the planner is asked, and what the plans of all methods have in common.
#pragma once

#include <bit>
#include <cmath>

#include "kernels/scratch.h"

namespace mkldnn_ext::kernels {

enum class Pass { forward, input_gradient, weight_gradient };

// How products are formed. The 16-bit ones take pairs along the sum, and add up in 32 bits. AMX multiplies
// whole tiles of bf16.
enum class Product { f32, bf16, int16, amx };

constexpr bool is_bf16(Product product) { return product == Product::bf16 || product == Product::amx; }

// How accurate the products have to be; see docs/numerics.md.
enum class Precision { f32, tf32, bf16 };

// The error that a guard allows in an element, over the sum of its terms' magnitudes. Rounding a bf16 result takes its
// part.
constexpr double tolerance_of(Precision precision) {
  return precision == Precision::f32 ? 1e-4 : precision == Precision::tf32 ? 1e-3 : 2e-2 - 0x1p-8;
}

// A tier's vector registers.
struct Registers {
  int64_t lanes, count;

  // A panel is the block of result channels that one microkernel call holds in registers.
  constexpr int64_t panel() const { return count / 8 * lanes; }
  double vectors(int64_t channels) const { return (channels + lanes - 1) >> std::countr_zero<uint64_t>(lanes); }
  bool operator==(const Registers&) const = default;
};

struct Prices;

struct Machine : Registers {
  // Whether these multiply faster than f32 does, and whether plain instructions stand in for them if they are missing.
  bool bf16_products = false, int16_products = false, amx_products = false, has_stand_ins = false;
  const Prices* prices = nullptr;
  // How many times faster than in f32 oneDNN multiplies in bf16, or 0 if it has no such kernel.
  double onednn_bf16_forward = 0, onednn_bf16_gradients = 0;
  // AMX or BFMMLA. oneDNN then also rounds f32 operands to bf16, if fp32_precision asks for that.
  bool bf16_matrix_instructions = false;
  int64_t cache_floats = 0, shared_cache_floats = 0;  // see runtime/cpu.h
  int64_t threads = 1;

  bool operator==(const Machine&) const = default;
};

struct Problem {
  Pass pass;
  int64_t batch, x_channels, y_channels, groups;
  Extent x_size, y_size;
  Window window;
  bool bf16 = false;  // is the dtype of both operands, and of the result or of what it stands for
  // The tensors that an operand's expression reads, and its arithmetic in scalings of one. With 0 it is plain memory.
  int64_t x_terms = 0, y_terms = 0, x_effort = 0, y_effort = 0;
  Precision precision = Precision::f32;
  Precision onednn_precision = Precision::f32;  // it follows the setting for convolutions, even in a linear layer
  bool allows_winograd = true, allows_int16 = true, allows_onednn = true;
  bool only_direct = false;          // with f32 products
  bool onednn = false;               // is asked for
  int64_t x_eighths = 8;             // of its values that are not zero, or whose gradient a ReLU lets through
  int64_t y_eighths = 8;             // the same, for a weight gradient
  bool has_uneven_channels = false;  // as in a trained network, which makes the guard of a weight gradient costly
  // For a weight gradient: the cycles of the input gradient, if that is wanted too. A plan that gives both saves them.
  double input_gradient_cost = 0;

  int64_t inputs() const { return x_channels / groups; }
  int64_t outputs() const { return y_channels / groups; }
  int64_t taps() const { return volume(window.kernel); }
  bool is_one_row_of_pixels() const {
    return window.is_pointwise() && groups == 1 && x_size == y_size && x_size[2] == volume(x_size);
  }

  // For the two passes that write an image: what is read and what is written, and their channels in one group.
  bool backward() const { return pass == Pass::input_gradient; }
  const Extent& from_size() const { return backward() ? y_size : x_size; }
  const Extent& to_size() const { return backward() ? x_size : y_size; }
  int64_t reduced() const { return backward() ? outputs() : inputs(); }
  int64_t results() const { return backward() ? inputs() : outputs(); }

  bool operator==(const Problem&) const = default;
};

struct CommonPlan {
  Product product = Product::f32;
  BoxSize box = {};
  int64_t threads = 1, tasks = 1;  // of the main parallel region
  bool forced = false;     // by a PlanOverride, so that Winograd keeps to it however many results it has to repair
  double cycles = 0;       // estimated, on the thread that ends last
  double cost = HUGE_VAL;  // the same with surcharges for memory and error

  // The 32-bit words that hold so many values along a sum.
  int64_t words(int64_t values) const { return product == Product::f32 ? values : (values + 1) / 2; }

  // The scratch in which gemm/by_tiles.h copies two tiles' rows of a and a panel of b, for a sum of that many words.
  int64_t copied_floats(int64_t terms, int64_t width, int64_t lanes) const {
    const int64_t padded = whole_vectors(terms, lanes);
    return product == Product::amx ? 2 * lanes * odd_lines(padded) + padded * width : 0;
  }
};

// A plan that can give a weight gradient.
struct WeightPlan : CommonPlan {
  int64_t parts = 1;  // into which the boxes are cut, and whose sums are added at the end
};

}  // namespace mkldnn_ext::kernels
