// Concatenation and constant padding that stay channels-last and follow their inputs' recipes.
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include "lazy/scope.h"
#include "ops/node.h"
#include "ops/resampling.h"

namespace mkldnn_ext {
namespace {

// Each input is a block of the result, so its gradient is a view, or for padding a copy of one.
class BlocksBackward final : public KernelNode {
 public:
  struct Block {
    at::DimVector first, sizes;
  };
  BlocksBackward(const char* name, at::ArrayRef<Tensor> inputs, std::vector<Block> blocks, bool copies)
      : KernelNode(name, inputs), blocks_(std::move(blocks)), copies_(copies) {}

 private:
  variable_list gradients(Tensor grad, const variable_list&) override {
    variable_list result = views(grad);
    if (copies_) result[0] = deferred({memory_of(result[0])}, preserved_strides(result[0]));
    return result;
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list&) override {
    return copies_ ? variable_list{views(grad)[0].clone()} : views(grad);
  }

  variable_list views(const Tensor& grad) const {
    variable_list result(blocks_.size(), grad);
    for (size_t i = 0; i < blocks_.size(); i++) {
      for (int64_t d = 1; d < grad.dim(); d++) {
        if (blocks_[i].sizes[d] != grad.size(d))
          result[i] = result[i].narrow(d, blocks_[i].first[d], blocks_[i].sizes[d]);
      }
      if (is_guarded(result[i])) watch(result[i]);
    }
    return result;
  }

  const std::vector<Block> blocks_;
  const bool copies_;
};

Routed cat(Arguments a) {
  const std::vector<Tensor> inputs = a[0].toTensorVector();
  const auto model = std::ranges::find_if(inputs, is_reordered_image);
  if (model == inputs.end()) return "no input is a channels-last activation";
  if (a[1].toInt() != 1 && a[1].toInt() != 1 - model->dim()) return "not along the channels";
  at::DimVector sizes(model->sizes());
  sizes[1] = 0;
  auto format = model->suggest_memory_format();
  std::vector<BlocksBackward::Block> blocks;
  for (const Tensor& t : inputs) {
    if (t.dim() != model->dim() || t.numel() == 0 || t.size(0) != sizes[0] || !is_f32_or_bf16(t) ||
        t.sizes().slice(2) != model->sizes().slice(2)) {
      return "the inputs differ in shape or dtype";
    }
    blocks.push_back({at::DimVector(t.dim(), 0), at::DimVector(t.sizes())});
    blocks.back().first[1] = std::exchange(sizes[1], sizes[1] + t.size(1));
    if (t.suggest_memory_format() != format) format = at::MemoryFormat::Contiguous;
  }
  std::vector<Operand> operands;
  for (const Tensor& t : inputs) operands.push_back(operand_of(t).prepared());
  const auto parts = std::make_shared<const Parts>(std::move(operands));
  if (verifying("cat")) {
    std::vector<Tensor> values;
    for (const Operand& part : parts->operands()) values.push_back(part.values(at::kDouble));
    verify("cat", "forward", inputs, parts->joined(), at::cat(values, 1));
  }
  const Trace trace("cat", "forward", "fused", parts->shape());
  Tensor result = deferred(parts, strides_in(sizes, format));
  if (needs_history(inputs))
    c10::make_intrusive<BlocksBackward>("cat", inputs, std::move(blocks), false)->attach(result);
  return result;
}

Routed pad(Arguments a) {
  const Tensor& input = a[0].toTensor();
  const at::DimVector amounts = a[1].toDimVector();
  if (a[2].toStringView() == "reflect" || a[2].toStringView() == "replicate") return pad_from_inside(a);
  if (a[2].toStringView() != "constant") return "the mode is circular or unknown";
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
  const bool unchanged = sizes == block.sizes;
  Operand padded = x;
  if (!unchanged) {
    const Trace trace("pad", "forward", "fused", input);
    padded = {pooled_channels_last(sizes, input.scalar_type())};
    kernels::table().pad(x.source(), extent_of(at::IntArrayRef(block.first).slice(2), 0), value, image_of(padded.data));
  }
  if (verifying("pad"))
    verify("pad", "forward", {input}, padded.values(), at::constant_pad_nd(x.values(at::kDouble), amounts, value));
  Tensor result = deferred({std::move(padded)}, unchanged ? preserved_strides(input) : suggested_strides(sizes, input));
  if (needs_history(input)) c10::make_intrusive<BlocksBackward>("pad", input, std::vector{block}, true)->attach(result);
  return result;
}

const RegisterRoutes assembly_routes{
    {"aten::cat", {cat}},
    {"aten::concat", {cat}},
    {"aten::pad", {pad}},
};

}  // namespace
}  // namespace mkldnn_ext
