// Lowers expressions to what the kernels run: a Program for the general evaluator, and where possible a FastCase. The
// caller must hold a Graph that lists the nodes, and none of them may be pending.
#pragma once

#include <list>

#include "lazy/graph.h"

namespace mkldnn_ext {

// An expression that has the steps of a kernels::FastCase, and rounds where that does. It owns the memory to which the
// FastCase points. kernels/pointwise/program.h gives the formula and the meaning of the fields.
struct FastForm {
  Tensor x, addend = {};
  std::weak_ptr<ExpressionNode> x_node = {};
  std::vector<float> mean = {}, scale = {}, shift = {}, offset = {}, addend_scale = {}, slopes = {};
  int64_t sample_stride = 0;
  kernels::Activation act = {};
  bool is_norm = false;  // its first step is a norm, and not a plain product or sum

  // Returns the expression in this form, if it has it.
  static std::optional<FastForm> of(const Expression& root);

  // For a step that multiplies a gradient by an activation's derivative, returns the activation and its input in this
  // form, if they have it.
  static std::optional<FastForm> differentiated_by(const ExpressionNode& derivative);

  kernels::FastCase raw() const;
  bool is_same(const FastForm& other) const;
};

// The programs that compute some expressions. Concatenations cut the channels into runs, and each run gets one program.
// The object keeps alive the memory that they read.
class Programs {
 public:
  // The first `stored` of the `values` go to kernels::Evaluation's images, and the others to its sums. With
  // `may_be_fast`, a program also gets a FastCase for the last value if there is one.
  Programs(at::ArrayRef<Expression> values, size_t stored, const Grid& grid, bool may_be_fast);
  Programs(Programs&&) = default;

  // Rewrites the programs to treat the whole batch as one sample, and returns true, if every array's strides allow it.
  bool join_samples(int64_t pixels);

  std::span<const kernels::Program> raw() const { return programs_; }

 private:
  void add(at::ArrayRef<Expression> values, size_t stored, const Grid& grid, kernels::Range channels, bool may_be_fast);

  std::vector<kernels::Program> programs_;
  std::list<FastForm> forms_;
  std::vector<Tensor> memory_;
};

}  // namespace mkldnn_ext
