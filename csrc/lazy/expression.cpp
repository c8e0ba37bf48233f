#include "lazy/expression.h"

namespace mkldnn_ext {
namespace {

Expression new_node(ExpressionNode::Kind kind, Grid grid, at::ScalarType dtype,
                    at::ArrayRef<Expression> operands = {}) {
  auto node = std::make_shared<ExpressionNode>(kind, std::move(grid), dtype);
  node->operands.assign(operands.begin(), operands.end());
  for (const Expression& operand : operands) node->held_bytes += operand->held_bytes;
  return node;
}

}  // namespace

std::optional<kernels::Array> Grid::array_of(const Tensor& memory) const {
  const auto stride = [&](int64_t d) { return memory.size(d) == 1 ? 0 : memory.stride(d); };
  const int64_t channel_stride = channels() == 1 ? 1 : stride(channel_dim());
  int64_t pixel_stride = 0, inner_pixels = 1;
  for (int64_t d = sizes.size() - 1; d > 0; d--) {
    if (d == channel_dim() || sizes[d] == 1) continue;
    if (inner_pixels == 1) pixel_stride = stride(d);
    if (stride(d) != pixel_stride * inner_pixels) return std::nullopt;
    inner_pixels *= sizes[d];
  }
  if (channel_stride > 1) return std::nullopt;
  return kernels::Array{memory.const_data_ptr(), dtype_of(memory), 0, stride(0), pixel_stride, channel_stride};
}

Expression buffer(Tensor memory, bool borrowed) {
  Expression node = new_node(ExpressionNode::buffer, {at::DimVector(memory.sizes())}, memory.scalar_type());
  node->held_bytes = storage_of(memory).nbytes();
  node->memory = std::move(memory);
  node->borrowed = borrowed;
  return node;
}

Expression buffer(Computed computed) {
  Expression node = buffer(std::move(computed.memory));
  node->facts = std::move(computed.facts);
  return node;
}

Expression constant(float value) {
  Expression node = new_node(ExpressionNode::constant, {}, at::kFloat);
  node->value = value;
  return node;
}

Expression bit_mask(Tensor memory, const Grid& grid, int64_t pitch) {
  Expression node = new_node(ExpressionNode::bits, grid, at::kBool);
  node->held_bytes = storage_of(memory).nbytes();
  node->memory = std::move(memory);
  node->bit_pitch = pitch;
  return node;
}

Expression pending(Pending convolution, at::IntArrayRef sizes, at::ScalarType dtype) {
  Expression node = new_node(ExpressionNode::pending, {at::DimVector(sizes)}, dtype);
  node->held_bytes = node->bytes();
  node->convolution = std::move(convolution);
  return node;
}

Expression step(const Grid& grid, at::ScalarType dtype, kernels::Op op, at::ArrayRef<Expression> operands,
                kernels::Act act) {
  Expression node = new_node(ExpressionNode::step, grid, dtype, operands);
  node->op = op;
  node->act = act;
  node->borrowed = std::ranges::any_of(operands, &ExpressionNode::borrowed);
  return node;
}

Expression concatenation(at::ArrayRef<Expression> parts, at::ScalarType dtype) {
  Expression node = new_node(ExpressionNode::concatenation, {parts[0]->grid.sizes}, dtype, parts);
  for (const Expression& part : parts.slice(1)) node->grid.sizes[1] += part->sizes()[1];
  node->borrowed = std::ranges::any_of(parts, &ExpressionNode::borrowed);
  return node;
}

Expression per_channel(at::ArrayRef<float> values, const Grid& grid) {
  at::DimVector sizes(grid.sizes.size(), 1);
  sizes[1] = grid.sizes[1];
  sizes[0] = values.size() / sizes[1];
  Tensor memory = pooled(sizes, at::kFloat);
  std::ranges::copy(values, memory.mutable_data_ptr<float>());
  return buffer(std::move(memory));
}

}  // namespace mkldnn_ext
