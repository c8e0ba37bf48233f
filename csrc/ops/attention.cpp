// scaled_dot_product_attention in f32 and without a mask. Stock has two ways, flash attention and a composite of plain
// operators, which differ in their strides and in what they save.
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_safe_softmax.h>

#include "dispatch/capture.h"
#include "ops/dropout.h"
#include "ops/node.h"

namespace mkldnn_ext {
namespace {

constexpr const char* kAttention = "attention";

// Contiguous but for two dimensions, which have changed places.
Strides swapped_strides(at::DimVector sizes, int first, int second) {
  std::swap(sizes[first], sizes[second]);
  Strides strides = contiguous_strides(sizes);
  std::swap(strides[first], strides[second]);
  return strides;
}

// Rows with their heads side by side, as the linear layers before and after attention have them.
Tensor new_heads(at::IntArrayRef sizes) {
  return pooled(sizes, swapped_strides(at::DimVector(sizes), 1, 2), at::kFloat);
}

Tensor readable_heads(const Tensor& tensor) {
  const Tensor values = values_of(tensor);
  return values.stride(3) == 1 ? values : as_contiguous(values);
}

kernels::Heads heads_of(const Tensor& memory) {
  return {const_cast<float*>(memory.const_data_ptr<float>()), {memory.stride(0), memory.stride(1), memory.stride(2)}};
}

struct AttentionOptions {
  double scale, kept;
  bool is_flash;
  Tensor bits = {};  // dropout's, as the kernel reads them

  // The memory is that of the query, key, value, result and softmax statistics.
  kernels::Attention raw(at::ArrayRef<Tensor> memory) const {
    const Tensor& query = memory[0];
    return {query.size(0),
            query.size(1),
            query.size(2),
            memory[1].size(2),
            query.size(3),
            static_cast<float>(scale),
            static_cast<float>(kept),
            bits.defined() ? bits.const_data_ptr() : nullptr,
            heads_of(memory[0]),
            heads_of(memory[1]),
            heads_of(memory[2]),
            heads_of(memory[3]),
            heads_of(memory[4])};
  }
};

// Inputs: query, key, value. Saved: those, the result, and the softmax statistics.
class AttentionBackward final : public KernelNode {
 public:
  AttentionBackward(at::ArrayRef<Tensor> inputs, AttentionOptions options)
      : KernelNode(kAttention, inputs), options_(std::move(options)) {}

 private:
  variable_list gradients(Tensor grad, const variable_list& saved) override {
    variable_list memory, result;
    for (const Tensor& t : saved) memory.push_back(readable_heads(t));
    kernels::Attention raw = options_.raw(memory);
    raw.grad_out = heads_of(grad = readable_heads(grad));
    for (kernels::Heads* heads : {&raw.grad_query, &raw.grad_key, &raw.grad_value})
      *heads = heads_of(result.emplace_back(new_heads(saved[result.size()].sizes())));
    kernels::table().attend(raw);
    for (int i = 0; i < 3; i++) {
      const at::DimVector sizes(saved[i].sizes());
      const Strides strides =
          options_.is_flash ? swapped_strides(sizes, 1, 2) : swapped_strides(sizes, i == 1 ? 2 : 3, 3);
      result[i] = lazy(std::exchange(result[i], {}), strides);
    }
    return result;
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    return differentiate(grad, {saved[0], saved[1], saved[2]}, [&](const variable_list& in) {
      Tensor weights = at::_safe_softmax((in[0] * options_.scale).matmul(in[1].mT()), 3);
      if (options_.bits.defined()) {
        const Grid grid{{weights.size(0) * weights.size(1), weights.size(2), weights.size(3)}};
        const Expression noise =
            dropout_noise(options_.bits, grid, round_up(grid.channels(), 16), options_.kept, at::kFloat);
        weights = weights * evaluated(noise, weights.scalar_type()).view(weights.sizes());
      }
      return weights.matmul(in[2]);
    });
  }

  const AttentionOptions options_;
};

// Arguments: query, key, value, the mask, dropout's probability, is_causal, the scale, enable_gqa.
class Attention final : public Route {
 public:
  explicit Attention(const RouteCall& call) : Route(call, kAttention, Saves::own) {}

  Acceptance accepts() override {
    const auto& [query, key, value] = inputs_;
    if (route_state.autocast ||
        std::ranges::any_of(inputs_, [](const Tensor& t) { return t.scalar_type() != at::kFloat; }))
      return "the dtype is not float32";
    if (!a[3].isNone() || a[5].toBool()) return "it has a mask";
    if (query.dim() != 4 || key.dim() != 4 || value.sizes() != key.sizes() ||
        key.sizes() != at::IntArrayRef{query.size(0), query.size(1), key.size(2), query.size(3)}) {
      return "the shapes are unusual";
    }
    if (query.size(2) < 16 || query.size(3) < 8 || key.numel() == 0 || query.numel() < kSmallestActivation)
      return "the queries are few or short";
    if (query.size(0) * query.size(1) < thread_count()) return "there are fewer heads than threads";
    // A checkpoint may draw another mask when it recomputes.
    if (kept_ != 1 && !(kept_ > 0 && kept_ < 1 && may_choose() && stock_uses_twister()))
      return "its dropout is unusual";
    const auto backend = static_cast<at::SDPBackend>(at::_fused_sdp_choice(
        stand_in(query), stand_in(key), stand_in(value), {}, a[4].toDouble(), false, {}, a[7].toBool()));
    is_flash_ = backend == at::SDPBackend::flash_attention;
    return is_flash_ || backend == at::SDPBackend::math ? nullptr : "another backend is chosen";
  }

 private:
  Tensor run() override {
    const auto& [query, key, value] = inputs_;
    AttentionOptions options{a[6].toOptional<double>().value_or(1 / std::sqrt(query.size(3))), kept_, is_flash_};
    if (kept_ < 1)
      options.bits = transposed_dropout_bits(kept_, {query.size(0) * query.size(1), query.size(2), key.size(2)});
    const Tensor statistics = pooled({query.size(0), query.size(1), 2, query.size(2)}, at::kFloat);
    const std::array memory{readable_heads(query), readable_heads(key), readable_heads(value), new_heads(query.sizes()),
                            statistics};
    kernels::table().attend(options.raw(memory));
    const Tensor result = lazy(memory[3], is_flash_ ? preserved_strides(query) : contiguous_strides(query.sizes()));
    if (!needs_history(inputs_)) return result;
    const auto node = c10::make_intrusive<AttentionBackward>(inputs_, std::move(options));
    node->attach(result);
    // The composite saves copies, so these may be written afterwards.
    for (const Tensor* t : {&query, &key, &value, &result})
      node->save(is_flash_ ? *t : lazy(expression_of(*t), preserved_strides(*t)));
    node->save(statistics);
    return result;
  }

  const std::array<Tensor, 3> inputs_{a[0].toTensor(), a[1].toTensor(), a[2].toTensor()};
  const double kept_ = 1 - a[4].toDouble();
  bool is_flash_ = false;
};

const RegisterRoute<Attention> attention_route("attention");

}  // namespace
}  // namespace mkldnn_ext
