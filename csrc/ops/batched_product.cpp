// bmm and baddbmm in f32. nn.MultiheadAttention is made of them when it has to return its weights, as it does by
// default, and so are hand-written attention blocks.
#include <ATen/ExpandUtils.h>

#include "ops/node.h"

namespace mkldnn_ext {
namespace {

constexpr const char* kBatchedProduct = "bmm";

// The tensor's values, in memory where either the rows or the columns are contiguous.
Tensor readable_matrices(const Tensor& tensor) {
  const Tensor values = values_of(tensor);
  return values.stride(1) == 1 || values.stride(2) == 1 ? values : as_contiguous(values);
}

kernels::StridedMatrices strided_matrices(const Tensor& memory, bool transposes) {
  return {memory.const_data_ptr<float>(), memory.stride(0), memory.stride(transposes ? 2 : 1),
          memory.stride(transposes ? 1 : 2)};
}

enum class Transposed { neither, first, second };

// The operands come from readable_matrices. The result is contiguous, as all of stock's are.
Tensor multiply_batches(const Tensor& first, const Tensor& second, Transposed transposed) {
  const bool transposes_first = transposed == Transposed::first, transposes_second = transposed == Transposed::second;
  const int64_t rows = first.size(transposes_first ? 2 : 1);
  const int64_t columns = second.size(transposes_second ? 1 : 2);
  const Tensor result = pooled({first.size(0), rows, columns}, at::kFloat);
  kernels::table().multiply_batches({.batch = first.size(0),
                                     .rows = rows,
                                     .columns = columns,
                                     .terms = first.size(transposes_first ? 1 : 2),
                                     .a = strided_matrices(first, transposes_first),
                                     .b = strided_matrices(second, transposes_second),
                                     .c = result.mutable_data_ptr<float>()});
  return result;
}

// Inputs: the two factors. As in stock, each is saved only if the other's gradient needs it.
class BatchedProductBackward final : public KernelNode {
 public:
  BatchedProductBackward(const Tensor& first, const Tensor& second) : KernelNode(kBatchedProduct, {first, second}) {
    save(second.requires_grad() ? first : Tensor());
    save(first.requires_grad() ? second : Tensor());
  }

 private:
  variable_list gradients(Tensor grad, const variable_list& saved) override {
    grad = readable_matrices(grad);
    variable_list result(2);
    if (wanted(0)) result[0] = multiply_batches(grad, readable_matrices(saved[1]), Transposed::second);
    if (wanted(1)) result[1] = multiply_batches(readable_matrices(saved[0]), grad, Transposed::first);
    return result;
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    variable_list result(2);
    if (wanted(0)) result[0] = grad.bmm(saved[1].mT().to(grad.dtype()));
    if (wanted(1)) result[1] = saved[0].mT().to(grad.dtype()).bmm(grad);
    return result;
  }

  Terms terms(size_t index, int64_t, const Tensor& grad, const variable_list& saved) const override {
    return {root_mean_square(grad) * root_mean_square(saved[1 - index]), 1.0 * grad.size(index == 0 ? 2 : 1)};
  }
};

// Arguments of bmm: the two factors. Of baddbmm: the addend, the two factors, and the scales of the addend and the
// product.
class BatchedProduct final : public Route {
 public:
  explicit BatchedProduct(const RouteCall& call) : Route(call, kBatchedProduct, Saves::other_tensors) {}

  Acceptance accepts() override {
    if (first_.scalar_type() != at::kFloat || second_.scalar_type() != at::kFloat || route_state.autocast)
      return "the dtype is not float32";
    if (first_.dim() != 3 || second_.dim() != 3 || first_.size(0) != second_.size(0) ||
        first_.size(2) != second_.size(1))
      return "the shapes are invalid";
    if (has_addend_ && !has_plain_addend()) return "the addend is unusual, or the terms are scaled";
    // Each of the three sizes is that of the lanes, or of the terms, in one of the passes. The smallest product takes
    // about as long as our route and node.
    constexpr int64_t kShortestSide = 16, kFewestMultiplications = 1 << 21;
    const bool is_narrow = std::min({first_.size(1), first_.size(2), second_.size(2)}) < kShortestSide;
    if (is_narrow || 1.0 * first_.numel() * second_.size(2) < kFewestMultiplications || flags.onednn)
      return "torch's matrix product is as fast";
    return {};
  }

 private:
  bool has_plain_addend() const {
    const Tensor& addend = arguments[0].toTensor();
    return !op.schema().is_mutable() && addend.scalar_type() == at::kFloat &&
           at::is_expandable_to(addend.sizes(), {first_.size(0), first_.size(1), second_.size(2)}) &&
           arguments[3].toScalar().equal(1) && arguments[4].toScalar().equal(1);
  }

  Tensor run() override {
    const Tensor product = multiply_batches(readable_matrices(first_), readable_matrices(second_), Transposed::neither);
    if (needs_history({first_, second_})) c10::make_intrusive<BatchedProductBackward>(first_, second_)->attach(product);
    return has_addend_ ? product.add_(arguments[0].toTensor()) : product;
  }

  Terms terms() const override {
    return {root_mean_square(exact_values(first_)) * root_mean_square(exact_values(second_)), 1.0 * first_.size(2)};
  }

  const bool has_addend_ = arguments.size() > 2;
  const Tensor& first_ = arguments[has_addend_ ? 1 : 0].toTensor();
  const Tensor& second_ = arguments[has_addend_ ? 2 : 1].toTensor();
};

const RegisterRoute<BatchedProduct> batched_product_route("batched_product");

}  // namespace
}  // namespace mkldnn_ext
