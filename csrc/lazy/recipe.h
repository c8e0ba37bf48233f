// Values as a formula over plain memory. A norm computes only its statistics and leaves a recipe; an activation or a
// residual addition extends it; a kernel that consumes the values follows it as it reads.
#pragma once

#include "lazy/image.h"

namespace mkldnn_ext {

// (x - mean) * scale + shift, laid out [set][channel].
struct Affine {
  std::vector<float> mean, scale, shift;
  int64_t sample_stride = 0;
};

struct Activation {
  kernels::Act kind = kernels::Act::none;
  float low = 0, high = 0;
  std::shared_ptr<const std::vector<float>> slope = nullptr;

  kernels::Activation raw() const { return {kind, low, high, slope ? slope->data() : nullptr}; }

  bool operator==(const Activation& other) const {
    const auto same = [](float a, float b) { return a == b || (a != a && b != b); };
    return kind == other.kind && same(low, other.low) && same(high, other.high) && slope == other.slope;
  }

  // The same function in dense operators. `slopes` replaces `slope`, for PReLU's gradient.
  Tensor dense(const Tensor& x, const Tensor& slopes = {}) const;
};

// The values act(affine(data)). Without `affine` they are just `data`, in any order; with it `data` is readable.
struct Operand {
  Tensor data;
  std::shared_ptr<const Affine> affine = nullptr;
  Activation act = {};
  bool borrowed = false;  // `data` is a user's memory, and may change once the current operator returns

  // The same values, with `data` readable by kernels, as `source` needs.
  Operand prepared() const;
  kernels::Source source() const;

  // Some of the channels of a formula.
  Operand slice(int64_t first, int64_t count) const;

  // Whether nobody holds `data` but this operand and `others` that the caller knows of, so that it may be overwritten.
  bool is_sole_owner(size_t others = 0) const;

  // The values as a tensor; float64 holds exactly what kernels read.
  Tensor values(std::optional<at::ScalarType> dtype = std::nullopt) const;
};

// Something that the kernel which made a tensor's values knows about them, and that saves the next one a pass.
struct Fact {
  virtual ~Fact() = default;
};

// main + residual, where the residual is optional.
struct Recipe {
  Operand main, residual = {};
  std::shared_ptr<const Fact> fact = nullptr;

  bool has_residual() const { return residual.data.defined(); }
  bool is_formula() const { return main.affine || has_residual(); }

  template <class T>
  std::shared_ptr<const T> known() const {
    return std::dynamic_pointer_cast<const T>(fact);
  }

  // Writes act(main + residual) to a readable tensor, which may be either's memory.
  void write(const Activation& act, const Tensor& out) const;

  // Computes the formula into channels-last memory. With `in_place` that may be a term's own, which ends the recipe.
  Tensor evaluate(bool in_place = false) const;

  // The values in float64.
  Tensor dense() const;
};

}  // namespace mkldnn_ext
