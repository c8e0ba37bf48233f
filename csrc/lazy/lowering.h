// From expressions to what the kernels run. All of this needs a Graph that holds the nodes, none of them pending.
#pragma once

#include <list>

#include "lazy/graph.h"

namespace mkldnn_ext {

// An expression that has the steps of a kernels::FastCase, and rounds where that does.
struct FastForm {
  Tensor x, addend = {};
  std::weak_ptr<ExpressionNode> x_node = {};
  std::vector<float> mean = {}, scale = {}, shift = {}, offset = {}, addend_scale = {}, slopes = {};
  int64_t sample_stride = 0;
  kernels::Activation act = {};
  bool is_norm = false;

  static std::optional<FastForm> of(const Expression& root);

  // The activation whose derivative a step takes, if its input is a fast case.
  static std::optional<FastForm> differentiated_by(const ExpressionNode& derivative);

  kernels::FastCase raw() const;
  bool is_same(const FastForm& other) const;
};

// One program for each run of channels in which no concatenation changes its part. The object keeps their memory.
class Programs {
 public:
  // The last of `values` is the result. The first `stored` go to Evaluation::images, and the others to its sums.
  Programs(at::ArrayRef<Expression> values, size_t stored, const Grid& grid, bool may_be_fast);
  Programs(Programs&&) = default;

  // Treats the batch as one sample if every array allows that.
  bool join_samples(int64_t pixels);

  std::span<const kernels::Program> raw() const { return programs_; }

 private:
  void add(at::ArrayRef<Expression> values, size_t stored, const Grid& grid, kernels::Range channels, bool may_be_fast);

  std::vector<kernels::Program> programs_;
  std::list<FastForm> forms_;
  std::vector<Tensor> memory_;
};

}  // namespace mkldnn_ext
