#include "ops/dropout.h"

#include <ATen/CPUGeneratorImpl.h>

#include "dispatch/capture.h"
#include "ops/node.h"

namespace mkldnn_ext {
namespace {

// The kernels read bits a 32-bit word at a time, so two 16-bit words of slack follow.
Tensor bit_memory(int64_t bits) { return pooled({ceil_div(bits, 16) + 2}, at::kShort); }

std::uint16_t* words_of(const Tensor& bits) { return static_cast<std::uint16_t*>(bits.mutable_data_ptr()); }

Tensor twister_bits(const at::Generator& handle, double keep_probability, int64_t count) {
  Tensor bits = bit_memory(count);
  auto* const generator = handle.get<at::CPUGeneratorImpl>();
  const std::lock_guard lock(generator->mutex_);
  at::mt19937 engine = generator->engine();
  at::mt19937_data_pod state = engine.data();
  kernels::Twister twister{state.state_, kernels::Twister::kWords + 1 - state.left_};
  // torch compares a uniform double, which is a 53-bit number over 2^53, with the probability.
  const std::uint64_t limit = std::ceil(std::ldexp(keep_probability, 53));
  kernels::table().draw_bits(twister, limit, count, words_of(bits));
  state.state_ = twister.words;
  state.next_ = twister.used;
  state.left_ = kernels::Twister::kWords + 1 - twister.used;
  engine.set_data(state);
  generator->set_engine(engine);
  return bits;
}

}  // namespace

bool stock_uses_twister() {
  static const bool is_twister = [] {
    constexpr int64_t kCount = 1000;
    const BelowAutogradGuard below_autograd;
    const at::Generator our_generator = at::detail::createCPUGenerator(1);
    const at::Generator stock_generator = our_generator.clone();
    const Tensor bits = twister_bits(our_generator, 0.5, kCount);
    const Tensor stock_mask = pooled({kCount}, at::kFloat).bernoulli_(0.5, stock_generator);
    for (int64_t i = 0; i < kCount; i++) {
      if ((words_of(bits)[i / 16] >> (i % 16) & 1) != stock_mask.const_data_ptr<float>()[i]) return false;
    }
    return our_generator.get_state().equal(stock_generator.get_state());
  }();
  return is_twister;
}

Tensor transposed_dropout_bits(double keep_probability, const kernels::Extent& shape) {
  const Tensor planes = twister_bits(at::detail::getDefaultCPUGenerator(), keep_probability, kernels::volume(shape));
  Tensor bits = bit_memory(shape[0] * shape[2] * round_up(shape[1], 16));
  kernels::table().transpose_bits(words_of(planes), shape, words_of(bits));
  return bits;
}

Expression dropout_noise(const Tensor& bits, const Grid& grid, int64_t pitch, double keep_probability,
                         at::ScalarType dtype) {
  return step(grid, dtype, kernels::Op::multiply,
              {bit_mask(bits, grid, pitch), constant(1 / static_cast<float>(keep_probability))});
}

namespace {

// As in stock, the result is the product of the input and a tensor of noise. Here that tensor is lazy, so the product
// is fused in both passes. Arguments: x, the probability of dropping, and whether it trains.
class Dropout final : public Route {
 public:
  explicit Dropout(const RouteCall& call) : Route(call, "dropout", Saves::as_stock) {}

  Acceptance accepts() override {
    if (!arguments[2].toBool() || !(keep_probability_ > 0 && keep_probability_ < 1)) return "it keeps all or nothing";
    if (!is_f32_or_bf16(x_)) return "the dtype is not float32 or bfloat16";
    if (x_.dim() < 2 || x_.numel() < kSmallestActivation / 4) return "the tensor is small";
    return stock_uses_twister() ? nullptr : "this build of torch draws its mask in another way";
  }

 private:
  // Stock draws in the order of the noise's memory. Where the kernels will read it in another order, the bits are
  // transposed.
  Tensor noise_for(at::IntArrayRef sizes, at::IntArrayRef strides, bool is_read_channels_last) const {
    const bool is_contiguous = same_order(sizes, strides, contiguous_strides(sizes));
    if (!is_contiguous && !(sizes.size() <= 5 && same_order(sizes, strides, channels_last_strides(sizes)))) {
      at::DimVector sorted_sizes, sorted_positions(sizes.size());
      for (const int64_t d : memory_order(strides)) {
        sorted_positions[d] = sorted_sizes.size();
        sorted_sizes.push_back(sizes[d]);
      }
      return noise_for(sorted_sizes, contiguous_strides(sorted_sizes), /*is_read_channels_last=*/false)
          .permute(sorted_positions);
    }
    const bool transposes = is_contiguous && is_read_channels_last;
    const Grid grid{at::DimVector(sizes),
                    is_contiguous && !transposes && sizes.size() > 2 ? Order::rows : Order::channels_last};
    const Tensor bits = transposes
                            ? transposed_dropout_bits(keep_probability_, {sizes[0], grid.channels(), grid.pixels()})
                            : twister_bits(at::detail::getDefaultCPUGenerator(), keep_probability_, grid.numel());
    const int64_t pitch = transposes ? round_up(grid.channels(), 16) : grid.channels();
    return lazy(dropout_noise(bits, grid, pitch, keep_probability_, x_.scalar_type()), strides);
  }

  Tensor run() override {
    const Tensor noise = noise_for(x_.sizes(), preserved_strides(x_), is_reordered_image(x_));
    return op.schema().is_mutable() ? x_.mul_(noise) : x_.mul(noise);
  }

  const Tensor& x_ = arguments[0].toTensor();
  const double keep_probability_ = 1 - arguments[1].toDouble();
};

const RegisterRoute<Dropout> dropout_route("dropout");

}  // namespace
}  // namespace mkldnn_ext
