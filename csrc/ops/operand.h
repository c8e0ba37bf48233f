// Deferred values. Inside a converted model a norm computes only its statistics, and returns a tensor whose contents
// are a recipe. An activation or a residual addition extends the recipe; a kernel that consumes the tensor follows it
// as it reads, and anything else makes it be written out first. Backward keeps the recipe in place of the values.
#pragma once

#include "runtime/image.h"

namespace mkldnn_ext {

// (x - mean) * scale + shift, laid out [set][channel].
struct Affine {
  std::vector<float> mean, scale, shift;
  int64_t sample_stride = 0;
  // The norm keeps x for its own backward. Keeping x for others then costs no memory and forbids no write to it.
  bool input_is_saved = false;
};

struct Activation {
  kernels::Act kind = kernels::Act::none;
  float low = 0, high = 0;
  std::shared_ptr<const std::vector<float>> slope = nullptr;

  kernels::Activation raw() const { return {kind, low, high, slope ? slope->data() : nullptr}; }

  // The same function in dense operators. `slopes` replaces `slope`, for PReLU's gradient.
  Tensor dense(const Tensor& x, const Tensor& slopes = {}) const;
};

// The values act(affine(data)). Without `affine` they are just `data`.
struct Operand {
  Tensor data;
  std::shared_ptr<const Affine> affine = nullptr;
  Activation act = {};

  // The same values, with `data` readable by kernels, as `source` needs.
  Operand prepared() const { return {readable(data), affine, act}; }
  kernels::Source source() const;

  // The values as a tensor; float64 holds exactly what kernels read.
  Tensor values(std::optional<at::ScalarType> dtype = std::nullopt) const;
};

// main + residual, where the residual is optional.
struct Recipe : Note {
  Operand main, residual;

  explicit Recipe(Operand first, Operand second = {}) : main(std::move(first)), residual(std::move(second)) {}
  bool deferred() const override { return true; }
  void close(void* data) const override;
  bool reads(const c10::StorageImpl* storage) const override;

  // Writes act(main + residual).
  void write(const Activation& act, const kernels::Image& out) const;
  Tensor dense() const;
};

// The recipe of a tensor that is still deferred, if any.
std::shared_ptr<const Recipe> recipe_of(const Tensor& tensor);

// How to read a tensor, with as little as possible written out.
Operand operand_of(const Tensor& tensor);

// Makes the recipe the contents of `out`, at once if no converted model is running.
void defer(const Tensor& out, Recipe recipe);

// With fewer elements than this a kernel gains nothing, unless it continues a recipe.
constexpr int64_t kSmallestActivation = 16384;

// Whether kernels can read the tensor as it lies, in an order other than the contiguous one.
bool is_reordered_image(const Tensor& tensor);

// Tags a result whose order its caller would not expect.
Tensor tagged_if_reordered(Tensor tensor);

}  // namespace mkldnn_ext
