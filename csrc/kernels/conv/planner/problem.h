// What the planner is asked: one pass of a convolution, on one machine.
#pragma once

#include <bit>
#include <span>
#include <string_view>

#include "kernels/conv/planner/counts.h"
#include "kernels/scratch.h"

namespace mkldnn_ext::kernels {

enum class Pass { forward, input_gradient, weight_gradient };

// How accurate the products have to be; see docs/numerics.md.
enum class Precision { f32, tf32, bf16 };

// The error that a guard allows in an element, over the sum of its terms' magnitudes. Rounding a result to bf16 takes
// 2^-8 of it.
constexpr double tolerance_of(Precision precision) {
  return std::array{1e-4, 1e-3, 2e-2 - 0x1p-8}[static_cast<int>(precision)];
}

// A tier's vector registers.
struct Registers {
  int64_t lanes, count;

  // The result channels that the microkernel holds in registers. Six rows of them take three quarters of the registers.
  constexpr int64_t panel() const { return count / 8 * lanes; }

  // The rows of the microkernel's tile. It takes eight sums to hide the FMA's latency, and more than eight listed rows
  // would not have a pointer register each.
  constexpr int tile_rows(double vectors, bool is_listed) const {
    if (vectors == 1) return is_listed ? 8 : 12;
    return !is_listed && 2 * vectors * lanes <= panel() ? 8 : 6;
  }

  // The same for paired products, whose operands take two rows of b and four more registers.
  constexpr int paired_tile_rows(double vectors) const { return std::min<int>((count - 4) / vectors - 2, 8); }

  double vectors(int64_t channels) const { return (channels + lanes - 1) >> std::countr_zero<uint64_t>(lanes); }
  bool operator==(const Registers&) const = default;
};

struct Machine : Registers {
  const Prices* prices = nullptr;
  std::array<bool, kFormats.size()> formats = {};  // that plans may use
  // How many times faster than in f32 oneDNN multiplies in bf16, or 0 if it has no such kernel.
  double onednn_bf16_forward = 0, onednn_bf16_gradients = 0;
  // AMX or BFMMLA. oneDNN then also rounds f32 operands to bf16, if fp32_precision asks for that.
  bool bf16_matrix_instructions = false;
  int64_t cache_floats = 0, shared_cache_floats = 0;  // see runtime/cpu.h
  int64_t threads = 1;

  bool has(Format format) const { return formats[static_cast<int>(format)]; }
  bool operator==(const Machine&) const = default;
};

// What it takes to read one of a convolution's images.
struct ImageTraits {
  int64_t terms = 0;   // the tensors that its expression reads; 0 for plain memory
  int64_t effort = 0;  // the expression's arithmetic, in units of a multiplication and an addition
  // The share of its values that are not zero, or whose gradient a ReLU lets through. It is rounded to eighths, so that
  // the cache of plans sees few different ones.
  double density = 1;

  bool operator==(const ImageTraits&) const = default;
};

struct Problem {
  Pass pass;
  int64_t batch, x_channels, y_channels, groups;
  Extent x_size, y_size;
  Window window;
  bool bf16 = false;  // is the dtype of both operands, and of the result or of what it stands for
  ImageTraits x = {}, y = {};
  Precision precision = Precision::f32;
  Precision onednn_precision = Precision::f32;  // oneDNN follows the setting for convolutions, even in a linear layer
  bool allows_winograd = true, allows_scaled_formats = true, allows_onednn = true;
  std::string_view wanted_method = {};  // is taken if it has a plan, whatever the others cost
  bool has_uneven_channels = false;     // as in a trained network, which makes the guard of a weight gradient costly
  // For a weight gradient: the cycles of the input gradient, if that is wanted too. A plan that gives both saves them.
  double input_gradient_cost = 0;

  bool backward() const { return pass == Pass::input_gradient; }
  int64_t taps() const { return volume(window.kernel); }
  bool is_depthwise() const { return groups > 1 && x_channels == groups && y_channels == groups; }
  bool is_one_row_of_pixels() const {
    return window.is_pointwise() && groups == 1 && x_size == y_size && x_size[2] == volume(x_size);
  }

  // An input gradient has y as its input and x as its result. The other passes have them the other way round.
  const Extent& input_size() const { return backward() ? y_size : x_size; }
  const Extent& result_size() const { return backward() ? x_size : y_size; }
  // The channels of one group.
  int64_t inputs() const { return (backward() ? y_channels : x_channels) / groups; }
  int64_t results() const { return (backward() ? x_channels : y_channels) / groups; }

  bool operator==(const Problem&) const = default;
};

}  // namespace mkldnn_ext::kernels
