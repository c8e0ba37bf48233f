#include "ops/algorithm.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <cmath>
#include <cstdlib>

#include "ops/onednn.h"

namespace mkldnn_ext {
namespace {

using kernels::Extent;
using kernels::volume;

enum class Bf16Hardware { none, dot_product, matrix_unit };

Bf16Hardware bf16_hardware() {
  static const Bf16Hardware found = [] {
#ifdef __x86_64__
    // oneDNN also claims bf16 on CPUs where it only emulates it, and can be capped by ONEDNN_MAX_CPU_ISA.
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_is_mkldnn_bf16_supported", "");
    // Tests set this to run the same choices on oneDNN's emulation.
    const bool pretends = std::getenv("_TORCH_MKLDNN_EXT_PRETEND_BF16");
    if (kernels::table().lanes == 16 && (pretends || __builtin_cpu_supports("avx512bf16")) &&
        op.typed<bool()>().call()) {
      return __builtin_cpu_supports("amx-bf16") ? Bf16Hardware::matrix_unit : Bf16Hardware::dot_product;
    }
#endif
    return Bf16Hardware::none;
  }();
  return found;
}

// Estimated times, in vector multiply-adds, of one group's pass. The constants were set by timing all three
// algorithms on layers of 3 to 512 channels, from 2 to 64 pixels a side.
struct Costs {
  double batch, reduced, results, lanes;
  Extent size;  // of the result
  int rank;

  double vectors(double channels) const { return std::ceil(channels / lanes); }

  double direct() const {
    const double taps = std::pow(3, rank), points = batch * volume(size);
    return points * (taps * reduced * vectors(results) + 8 * vectors(reduced) + 8 * vectors(results)) +
           12 * taps * reduced * vectors(results);
  }

  double winograd(int tile) const {
    double tiles = batch * (rank == 2 ? size[0] : 1);
    for (int d = 3 - rank; d < 3; d++) tiles *= ceil_div(size[d], tile);
    const double planes = std::pow(tile + 2, rank), product = reduced * vectors(results);
    return planes * (std::max(tiles, 4.0) * product + tiles * 7 * rank * (vectors(reduced) + vectors(results)) +
                     8 * product) +
           12 * std::pow(3, rank) * product;
  }
};

Algorithm choose_winograd(const Geometry& g, kernels::Pass pass, bool allowed) {
  const auto refuse = [](const char* reason) { return Algorithm{Algorithm::direct, "direct", reason}; };
  const kernels::Window w = g.window();
  const bool flat = w.kernel == Extent{1, 3, 3} && w.padding[0] == 0;
  if (!flat && w.kernel != Extent{3, 3, 3}) return refuse("the kernel is not 3x3 or 3x3x3");
  if (volume(w.stride) != 1 || volume(w.dilation) != 1) return refuse("stride or dilation is not 1");
  if (!allowed) return refuse("turned off by flags()");

  const bool backward = pass == kernels::Pass::input_gradient;
  const double inputs = g.weight[1], outputs = g.weight[0] / g.groups;
  const Costs costs{static_cast<double>(g.x[0]),
                    backward ? outputs : inputs,
                    backward ? inputs : outputs,
                    static_cast<double>(kernels::table_for((backward ? g.x : g.y)[1]).lanes),
                    extent_of(at::IntArrayRef(backward ? g.x : g.y).slice(2)),
                    flat ? 2 : 3};
  int tile = costs.winograd(4) <= costs.winograd(2) ? 4 : 2;
  if (g.groups > 1 && std::min(inputs, outputs) < 32) return refuse("the groups are too narrow to gain by transforms");
  if (costs.winograd(tile) > costs.direct()) return refuse("too few channels or pixels to gain by transforms");
  return {Algorithm::winograd, "Winograd", "", tile};
}

// Staging copies every position that a window spans, whether or not a tap reads it.
bool spans_too_much(const Geometry& g) {
  const kernels::Window w = g.window();
  double span = 1, steps = 1;
  for (int d = 0; d < 3; d++) span *= (w.kernel[d] - 1.0) * w.dilation[d] + 1, steps *= w.stride[d];
  return span > 32.0 * volume(w.kernel) || steps > 64.0 * volume(w.kernel);
}

}  // namespace

bool has_native_bf16() { return bf16_hardware() != Bf16Hardware::none; }

Algorithm choose_algorithm(const Geometry& g, kernels::Pass pass, bool all_bf16, Flags flags) {
  const Bf16Hardware hardware = all_bf16 && onednn_takes_bf16(g) ? bf16_hardware() : Bf16Hardware::none;
  const auto onednn = [&](const char* reason) {
    return Algorithm{Algorithm::onednn, "oneDNN", reason, 0,
                     hardware == Bf16Hardware::none ? at::kFloat : at::kBFloat16};
  };
  if (!onednn_takes(g)) return {Algorithm::direct, "direct", "the layer is both strided and dilated"};
  if (flags.onednn) return onednn("chosen by flags()");
  if (spans_too_much(g)) return onednn("the dilation or stride is very wide");
  const int64_t inputs = g.weight[1], outputs = g.weight[0] / g.groups;
  if (g.groups > 1 && inputs == 1 && outputs == 1) return {Algorithm::direct, "depthwise", ""};
  // oneDNN needs its input written out and its result cannot be pooled, so a layer must have many multiplications for
  // each value that it moves. Dot products do two in the time of one, which F(4, 3) outruns.
  const double intensity =
      std::ranges::max(g.stride) > 1 ? 0 : 1.0 * volume(g.window().kernel) * inputs * outputs / (inputs + outputs);
  if (hardware == Bf16Hardware::matrix_unit && intensity >= 32) return onednn("bf16 runs on AMX");
  const Algorithm best = choose_winograd(g, pass, flags.winograd);
  if (hardware == Bf16Hardware::dot_product && best.tile != 4 && intensity >= 48)
    return onednn("bf16 runs in hardware");
  return best;
}

}  // namespace mkldnn_ext
