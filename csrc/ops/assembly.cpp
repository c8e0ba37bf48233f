// Concatenation and constant padding that stay channels-last and follow their inputs' recipes.
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include "ops/node.h"
#include "runtime/report.h"
#include "runtime/routes.h"

namespace mkldnn_ext {
namespace {

// Each input is a block of the result, so its gradient is a view.
class BlocksBackward final : public KernelNode {
 public:
  struct Block {
    at::DimVector first, sizes;
  };
  BlocksBackward(const char* name, at::ArrayRef<Tensor> inputs, std::vector<Block> blocks)
      : KernelNode(name, inputs), blocks_(std::move(blocks)) {}

 private:
  variable_list gradients(Tensor grad, const Operands& saved) override { return dense_gradients(grad, saved); }

  variable_list dense_gradients(const Tensor& grad, const Operands&) override {
    variable_list result(blocks_.size(), grad);
    for (size_t i = 0; i < blocks_.size(); i++) {
      for (int64_t d = 1; d < grad.dim(); d++) {
        if (blocks_[i].sizes[d] != grad.size(d))
          result[i] = result[i].narrow(d, blocks_[i].first[d], blocks_[i].sizes[d]);
      }
    }
    return result;
  }

  const std::vector<Block> blocks_;
};

Routed cat(Arguments a) {
  const std::vector<Tensor> inputs = a[0].toTensorVector();
  const auto model = std::ranges::find_if(inputs, is_reordered_image);
  if (model == inputs.end() || !is_tagged(*model)) return "no input is a channels-last activation";
  if (a[1].toInt() != 1 && a[1].toInt() != 1 - model->dim()) return "not along the channels";
  at::DimVector sizes(model->sizes());
  sizes[1] = 0;
  auto dtype = at::kBFloat16;
  std::vector<BlocksBackward::Block> blocks;
  for (const Tensor& t : inputs) {
    if (t.dim() != model->dim() || t.numel() == 0 || t.size(0) != sizes[0] || !is_f32_or_bf16(t) ||
        t.sizes().slice(2) != model->sizes().slice(2)) {
      return "the inputs differ in shape or dtype";
    }
    blocks.push_back({at::DimVector(t.dim(), 0), at::DimVector(t.sizes())});
    blocks.back().first[1] = std::exchange(sizes[1], sizes[1] + t.size(1));
    if (t.scalar_type() == at::kFloat) dtype = at::kFloat;
  }
  const Tensor result = tagged_if_reordered(pooled_channels_last(sizes, dtype));
  {
    const Trace trace("cat", "forward", "fused", result);
    for (size_t i = 0; i < inputs.size(); i++) {
      const Tensor part = result.narrow(1, blocks[i].first[1], blocks[i].sizes[1]);
      Recipe(operand_of(inputs[i]).prepared()).write({}, output_image(part));
    }
  }
  if (verifying("cat")) {
    std::vector<Tensor> values;
    for (const Tensor& t : inputs) values.push_back(operand_of(t).values(at::kDouble));
    verify("cat", "forward", inputs, result, at::cat(values, 1));
  }
  if (needs_history(inputs)) c10::make_intrusive<BlocksBackward>("cat", inputs, std::move(blocks))->attach(result);
  return result;
}

Routed pad(Arguments a) {
  const Tensor& input = a[0].toTensor();
  const at::DimVector amounts = a[1].toDimVector();
  if (a[2].toStringView() != "constant") return "the mode is not constant";
  if (!is_reordered_image(input)) return "not a channels-last activation";
  if (amounts.empty() || amounts.size() % 2 || std::ssize(amounts) > 2 * (input.dim() - 2) ||
      std::ranges::min(amounts) < 0 || std::ranges::max(amounts) > INT32_MAX) {
    return "it crops, or pads the channels";
  }
  const double value = a[3].isNone() ? 0 : a[3].toDouble();
  BlocksBackward::Block block{at::DimVector(input.dim(), 0), at::DimVector(input.sizes())};
  at::DimVector sizes = block.sizes;
  for (size_t i = 0, d = input.dim() - 1; i < amounts.size(); i += 2, d--) {
    block.first[d] = amounts[i];
    sizes[d] += amounts[i] + amounts[i + 1];
  }
  const Operand x = operand_of(input);
  const Tensor result = tagged_if_reordered(pooled_channels_last(sizes, input.scalar_type()));
  if (x.affine && sizes == block.sizes) {
    defer(result, Recipe(x));
  } else {
    const Trace trace("pad", "forward", "fused", input);
    kernels::table().pad(x.source(), extent_of(at::IntArrayRef(block.first).slice(2), 0), value, output_image(result));
  }
  if (verifying("pad")) {
    verify("pad", "forward", {input}, operand_of(result).values(),
           at::constant_pad_nd(x.values(at::kDouble), amounts, value));
  }
  if (needs_history(input)) c10::make_intrusive<BlocksBackward>("pad", input, std::vector{block})->attach(result);
  return result;
}

const RegisterRoutes registered{
    {"aten::cat", {cat}},
    {"aten::concat", {cat}},
    {"aten::pad", {pad}},
};

}  // namespace
}  // namespace mkldnn_ext
