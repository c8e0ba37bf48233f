// scaled_dot_product_attention, with masks, dropout and grouped queries. Stock has two ways, flash attention and a
// composite of plain operators, which differ in their strides and in what they save.
#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include "dispatch/capture.h"
#include "ops/dropout.h"
#include "ops/node.h"

namespace mkldnn_ext {
namespace {

constexpr const char* kAttention = "attention";
constexpr double kRemovedScore = -std::numeric_limits<double>::infinity();

// The strides of a tensor that is contiguous once two of its dimensions are swapped.
Strides swapped_strides(at::DimVector sizes, int first, int second) {
  std::swap(sizes[first], sizes[second]);
  Strides strides = contiguous_strides(sizes);
  std::swap(strides[first], strides[second]);
  return strides;
}

// Allocates [sample][head][row][column] with the heads of a row side by side in memory, as the linear layers before and
// after attention have them.
Tensor new_heads(at::IntArrayRef sizes, at::ScalarType dtype) {
  return pooled(sizes, swapped_strides(at::DimVector(sizes), 1, 2), dtype);
}

// The tensor's values, in memory with contiguous rows.
Tensor readable_heads(const Tensor& tensor) {
  const Tensor values = values_of(tensor);
  return values.stride(3) == 1 ? values : as_contiguous(values);
}

// The mask without the repeats of a dimension that has been expanded.
Tensor without_repeats(Tensor mask) {
  for (int64_t d = 0; d < mask.dim(); d++) {
    if (mask.stride(d) == 0 && mask.size(d) > 1) mask = mask.narrow(d, 0, 1);
  }
  return mask;
}

// What a boolean mask adds to the scores. It is true where a key takes part.
Tensor additive_mask(const Tensor& mask, at::ScalarType dtype) {
  return at::where(mask, at::scalar_tensor(0, dtype), at::scalar_tensor(kRemovedScore, dtype));
}

// The mask with the sizes of the scores, and with a contiguous row for each query.
Tensor readable_mask(const Tensor& mask, at::IntArrayRef scores) {
  if (!mask.defined()) return mask;
  Tensor values = without_repeats(values_of(mask));
  at::DimVector sizes(values.sizes());
  sizes.back() = scores.back();
  if (values.size(-1) != scores.back() || values.stride(-1) != 1) values = values.expand(sizes).contiguous();
  return values.expand(scores);
}

at::DimVector score_sizes(const Tensor& query, const Tensor& key) {
  return {query.size(0), query.size(1), query.size(2), key.size(2)};
}

kernels::Heads heads_of(const Tensor& memory) {
  if (!memory.defined()) return {};
  return {const_cast<void*>(memory.const_data_ptr()),
          dtype_of(memory),
          {memory.stride(0), memory.stride(1), memory.stride(2)}};
}

// Chooses kernels::Attention::parts. There is more than one part only if the key heads are too few to occupy the
// threads.
int64_t attention_parts(const Tensor& query, const Tensor& key) {
  constexpr int64_t kQueriesPerPart = 64;  // the kernel's usual block of queries
  const int64_t most_parts = query.size(1) / key.size(1) * std::max<int64_t>(query.size(2) / kQueriesPerPart, 1);
  return std::min(ceil_div(thread_count(), key.size(0) * key.size(1)), most_parts);
}

// The tensors that the kernel reads, in the order in which the node saves them. The mask is optional.
struct AttentionTensors {
  Tensor query, key, value, result, statistics, mask;

  static AttentionTensors from(const variable_list& t) { return {t[0], t[1], t[2], t[3], t[4], t[5]}; }

  AttentionTensors readable() const {
    return {readable_heads(query),  readable_heads(key),        readable_heads(value),
            readable_heads(result), readable_heads(statistics), readable_mask(mask, score_sizes(query, key))};
  }
};

struct AttentionOptions {
  double scale, keep_probability;
  bool is_flash, is_causal;
  Tensor bits = {};  // dropout's mask, laid out as kernels::Attention::kept_bits

  kernels::Attention raw(const AttentionTensors& memory) const {
    using kernels::Causal;
    return {.samples = memory.query.size(0),
            .heads = memory.query.size(1),
            .key_heads = memory.key.size(1),
            .queries = memory.query.size(2),
            .keys = memory.key.size(2),
            .width = memory.query.size(3),
            .parts = attention_parts(memory.query, memory.key),
            .scale = static_cast<float>(scale),
            .keep_probability = static_cast<float>(keep_probability),
            .kept_bits = bits.defined() ? bits.const_data_ptr() : nullptr,
            .causal = is_causal ? (is_flash ? Causal::overwrites : Causal::adds) : Causal::no,
            .query = heads_of(memory.query),
            .key = heads_of(memory.key),
            .value = heads_of(memory.value),
            .out = heads_of(memory.result),
            .statistics = heads_of(memory.statistics),
            .mask = heads_of(memory.mask)};
  }
};

// Inputs: query, key, value. Saved: AttentionTensors.
class AttentionBackward final : public KernelNode {
 public:
  AttentionBackward(at::ArrayRef<Tensor> inputs, AttentionOptions options)
      : KernelNode(kAttention, inputs), options_(std::move(options)) {}

 private:
  variable_list gradients(Tensor grad, const variable_list& saved) override {
    const AttentionTensors memory = AttentionTensors::from(saved).readable();
    const auto dtype = memory.query.scalar_type();
    kernels::Attention raw = options_.raw(memory);
    grad = readable_heads(grad);
    const at::DimVector part_sizes{raw.samples, raw.key_heads * raw.parts, raw.keys, raw.width};
    const auto part_dtype = raw.parts > 1 ? at::kFloat : dtype;
    variable_list result{new_heads(grad.sizes(), dtype), new_heads(part_sizes, part_dtype),
                         new_heads(part_sizes, part_dtype)};
    raw.grad_out = heads_of(grad);
    raw.grad_query = heads_of(result[0]);
    raw.grad_key = heads_of(result[1]);
    raw.grad_value = heads_of(result[2]);
    kernels::table().attend(raw);
    enum Input { kQuery, kKey, kValue };
    for (const Input i : {kQuery, kKey, kValue}) {
      if (i != kQuery && raw.parts > 1) result[i] = result[i].unflatten(1, {raw.key_heads, raw.parts}).sum(2).to(dtype);
      const at::DimVector sizes(saved[i].sizes());
      // The composite multiplies by the transposed keys, so their gradient is transposed, unless it has first repeated
      // them for a group of heads.
      const bool is_transposed = i == kKey && raw.heads == raw.key_heads;
      const Strides composite_strides = is_transposed ? swapped_strides(sizes, 2, 3) : contiguous_strides(sizes);
      const Strides strides = options_.is_flash ? swapped_strides(sizes, 1, 2) : composite_strides;
      result[i] = lazy(std::exchange(result[i], {}), strides);
    }
    return result;
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    const AttentionTensors tensors = AttentionTensors::from(saved);
    return differentiate(grad, {tensors.query, tensors.key, tensors.value}, [&](const variable_list& inputs) {
      const int64_t group = inputs[0].size(1) / inputs[1].size(1);
      const auto repeated = [&](const Tensor& t) { return group > 1 ? t.repeat_interleave(group, 1) : t; };
      const Tensor scores = (inputs[0] * options_.scale).matmul(repeated(inputs[1]).mT());
      Tensor weights = at::_safe_softmax(masked(scores, tensors.mask), 3);
      if (options_.bits.defined()) {
        const Grid grid{{weights.size(0) * weights.size(1), weights.size(2), weights.size(3)}};
        const Expression noise =
            dropout_noise(options_.bits, grid, round_up(grid.channels(), 16), options_.keep_probability, at::kFloat);
        weights = weights * evaluated(noise, weights.scalar_type()).view(weights.sizes());
      }
      return weights.matmul(repeated(inputs[2]));
    });
  }

  Tensor masked(Tensor scores, const Tensor& mask) const {
    if (options_.is_causal) {
      const Tensor past = at::ones(scores.sizes().slice(2), at::kBool).tril();
      scores = options_.is_flash ? scores.where(past, kRemovedScore) : scores + additive_mask(past, at::kFloat);
    }
    return mask.defined() ? scores + mask : scores;
  }

  const AttentionOptions options_;
};

class Attention final : public Route {
 public:
  explicit Attention(const RouteCall& call) : Route(call, kAttention, Saves::other_tensors) {}

  Acceptance accepts() override {
    const auto& [query, key, value] = inputs_;
    if (!has_kernel_dtypes()) return "the dtype is not float32 or bfloat16";
    if (!has_usual_shapes()) return "the shapes are unusual";
    if (mask_.defined() && mask_.requires_grad()) return "the mask needs a gradient";
    // The kernel's lanes are queries, and its products sum over a head's width.
    if (query.size(2) < 16 || query.size(3) < 8 || query.numel() < kSmallestActivation)
      return "the queries are few or short";
    // A checkpoint may draw another mask when it recomputes.
    const bool drops_some = keep_probability_ > 0 && keep_probability_ < 1;
    if (keep_probability_ != 1 && !(drops_some && may_choose() && stock_uses_twister()))
      return "its dropout is unusual";
    cast_as_autocast_would();
    const auto backend = static_cast<at::SDPBackend>(
        at::_fused_sdp_choice(stand_in(query), stand_in(key), stand_in(value),
                              mask_.defined() ? std::optional(stand_in(mask_)) : std::nullopt,
                              arguments[kDropout].toDouble(), is_causal_, {}, arguments[kEnableGqa].toBool()));
    is_flash_ = backend == at::SDPBackend::flash_attention;
    if (!is_flash_ && backend != at::SDPBackend::math) return "another backend is chosen";
    if (!is_flash_ && is_causal_ && mask_.defined()) return "stock's composite refuses a mask with is_causal";
    if (is_flash_ && query.scalar_type() == at::kBFloat16 && kernels::this_machine().bf16_matrix_instructions)
      return "torch's kernel uses the CPU's matrix instructions";
    return {};
  }

 private:
  enum Argument { kQuery, kKey, kValue, kMask, kDropout, kIsCausal, kScale, kEnableGqa };

  bool has_kernel_dtypes() const {
    const auto has_usable_dtype = [&](const Tensor& t) {
      return is_f32_or_bf16(t) && (route_state.autocast || t.scalar_type() == inputs_[0].scalar_type());
    };
    return std::ranges::all_of(inputs_, has_usable_dtype) &&
           (!mask_.defined() || mask_.scalar_type() == at::kBool || has_usable_dtype(mask_));
  }

  bool has_usual_shapes() const {
    const auto& [query, key, value] = inputs_;
    if (query.dim() != 4 || key.dim() != 4 || value.sizes() != key.sizes() || key.numel() == 0) return false;
    const bool heads_match =
        arguments[kEnableGqa].toBool() ? query.size(1) % key.size(1) == 0 : query.size(1) == key.size(1);
    if (!heads_match || key.size(0) != query.size(0) || key.size(3) != query.size(3)) return false;
    return !mask_.defined() || (mask_.dim() >= 2 && at::is_expandable_to(mask_.sizes(), score_sizes(query, key)));
  }

  void cast_as_autocast_would() {
    if (!route_state.autocast) return;
    for (Tensor& input : inputs_) input = input.to(at::kBFloat16);
    if (mask_.defined() && mask_.is_floating_point()) mask_ = without_repeats(mask_).to(at::kBFloat16);
  }

  Tensor reference() override {
    Stack stack(arguments.begin(), arguments.end());
    std::ranges::copy(inputs_, stack.begin());
    if (mask_.defined()) stack[kMask] = mask_;
    return in_float64(op, stack)[0];
  }

  Tensor run() override {
    const auto& [query, key, value] = inputs_;
    AttentionOptions options{arguments[kScale].toOptional<double>().value_or(1 / std::sqrt(query.size(3))),
                             keep_probability_, is_flash_, is_causal_};
    if (keep_probability_ < 1)
      options.bits =
          transposed_dropout_bits(keep_probability_, {query.size(0) * query.size(1), query.size(2), key.size(2)});
    if (mask_.defined() && mask_.scalar_type() == at::kBool)
      mask_ = additive_mask(without_repeats(mask_), query.scalar_type());
    const Tensor values = new_heads(query.sizes(), query.scalar_type());
    const Tensor statistics = pooled({query.size(0), query.size(1), 2, query.size(2)}, at::kFloat);
    const AttentionTensors memory = AttentionTensors{query, key, value, values, statistics, mask_}.readable();
    kernels::table().attend(options.raw(memory));
    const Tensor result = lazy(values, is_flash_ ? preserved_strides(query) : contiguous_strides(query.sizes()));
    if (!needs_history(inputs_)) return result;
    const auto node = c10::make_intrusive<AttentionBackward>(inputs_, std::move(options));
    node->attach(result);
    // The composite saves copies, so these may be written afterwards.
    for (const Tensor* t : {&query, &key, &value, &result}) node->save(is_flash_ ? *t : snapshot(*t));
    node->save(statistics);
    // So may the mask. Stock saves the user's tensor itself only in flash attention, and only if that needs no cast.
    const bool is_users_mask = mask_.defined() && same_storage(mask_, arguments[kMask].toTensor());
    node->save(is_users_mask && !is_flash_ ? without_repeats(mask_).clone() : mask_);
    return result;
  }

  std::array<Tensor, 3> inputs_{arguments[kQuery].toTensor(), arguments[kKey].toTensor(), arguments[kValue].toTensor()};
  Tensor mask_ = optional_tensor(arguments[kMask]);
  const double keep_probability_ = 1 - arguments[kDropout].toDouble();
  const bool is_causal_ = arguments[kIsCausal].toBool();
  bool is_flash_ = false;
};

const RegisterRoute<Attention> attention_route("attention");

}  // namespace
}  // namespace mkldnn_ext
