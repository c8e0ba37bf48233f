// The routes of `lstm` and `gru`, for batches of equal lengths and for packed sequences. They check the arguments, and
// run the layers one after the other with dropout between them.
#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>

#include "ops/recurrent_layer.h"

namespace mkldnn_ext {
namespace {

// Whether stock gives an LSTM without a projection to oneDNN, if its sequences are not packed.
bool onednn_takes_lstm(const Tensor& x) {
  const auto supports_bf16 = [] {
    return c10::Dispatcher::singleton()
        .findSchemaOrThrow("mkldnn::_is_mkldnn_bf16_supported", "")
        .typed<bool()>()
        .call();
  };
  if (!at::hasMKLDNN() || !at::globalContext().userEnabledMkldnn()) return false;
  static const bool kSupportsBf16 = supports_bf16();
  return x.scalar_type() == at::kFloat || kSupportsBf16;
}

template <kernels::Cell kCell>
class Recurrent final : public MultiOutputRoute {
 public:
  explicit Recurrent(const RouteCall& call) : MultiOutputRoute(call, kIsLstm ? "lstm" : "gru", Saves::other_tensors) {}

  Acceptance accepts() override {
    if (!has_kernel_dtypes()) return "the dtypes differ, or are not float32 or bfloat16";
    if (!read_batch_sizes() || !has_usual_shapes()) return "the shapes are unusual";
    if (flags.onednn) return "oneDNN is asked for";
    const bool suits_onednn = kIsLstm && !options_.is_projected && onednn_takes_lstm(x_);
    options_.stock_is_fused = suits_onednn && !is_packed_;
    if (route_state.autocast && suits_onednn && is_packed_ && options_.batch_sizes.back() == options_.batch_sizes[0] &&
        states_.back().scalar_type() == at::kFloat) {
      return "the dtype of stock's results differs between its versions";  // later versions unpack equal lengths
    }
    if (options_.stock_is_fused && is_bf16() && kernels::this_machine().bf16_matrix_instructions)
      return "torch's kernel uses the CPU's matrix instructions";
    return is_worth_packing() ? nullptr : "the time steps are too few to pay for packing the weights";
  }

 private:
  static constexpr bool kIsLstm = kCell == kernels::Cell::lstm;

  // The arguments after the input. The overload for packed sequences has their batch sizes before these, and lacks the
  // last.
  enum Argument { kStates = 1, kParameters, kHasBiases, kLayers, kDropout, kTrains, kIsBidirectional, kIsBatchFirst };
  const c10::IValue& argument(Argument position) const { return arguments[position + is_packed_]; }

  bool is_bf16() const { return route_state.autocast || x_.scalar_type() == at::kBFloat16; }

  bool has_kernel_dtypes() const {
    const auto has_usable_dtype = [&](const Tensor& t) {
      return t.defined() && is_f32_or_bf16(t) && (route_state.autocast || t.scalar_type() == x_.scalar_type());
    };
    return has_usable_dtype(x_) && std::ranges::all_of(states_, has_usable_dtype) &&
           std::ranges::all_of(parameters_, has_usable_dtype);
  }

  // Sets the batch size of each time step, and returns whether those describe the input.
  bool read_batch_sizes() {
    std::vector<int64_t>& sizes = options_.batch_sizes;
    if (x_.dim() != (is_packed_ ? 2 : 3) || x_.numel() == 0) return false;
    if (!is_packed_) {
      sizes.assign(x_.size(is_batch_first_ ? 1 : 0), x_.size(is_batch_first_ ? 0 : 1));
      return true;
    }
    const Tensor& given = arguments[1].toTensor();
    if (given.scalar_type() != at::kLong || given.dim() != 1 || given.numel() == 0 || !given.is_contiguous())
      return false;
    sizes.assign(given.const_data_ptr<int64_t>(), given.const_data_ptr<int64_t>() + given.numel());
    return std::ranges::is_sorted(sizes, std::greater()) && sizes.back() > 0 && sizes[0] <= x_.size(0) &&
           std::accumulate(sizes.begin(), sizes.end(), int64_t{0}) == x_.size(0);
  }

  bool has_usual_shapes() {
    const auto is_state = [&](const Tensor& t) {
      return t.dim() == 3 && t.numel() > 0 && t.size(0) == layers_ * options_.directions &&
             t.size(1) == options_.batch_sizes[0];
    };
    if (states_.size() != options_.state_count() || !std::ranges::all_of(states_, is_state)) return false;
    const int64_t outputs = states_[0].size(2);
    const int64_t units = states_.back().size(2);
    const int64_t gate_rows = kernels::gate_count(kCell) * units;
    options_.is_projected = outputs != units;
    std::vector<at::DimVector> expected;
    for (int64_t i = 0; i < layers_ * options_.directions; i++) {
      expected.push_back({gate_rows, i < options_.directions ? x_.size(-1) : options_.directions * outputs});
      expected.push_back({gate_rows, outputs});
      if (options_.has_biases) expected.insert(expected.end(), 2, {gate_rows});
      if (options_.is_projected) expected.push_back({outputs, units});
    }
    return std::ranges::equal(parameters_, expected, [](const Tensor& parameter, const at::DimVector& sizes) {
      return parameter.sizes() == at::IntArrayRef(sizes) && parameter.is_contiguous();
    });
  }

  // oneDNN packs the weights, as we do. Stock's other code does not. With few rows and a weight that is larger than a
  // core's cache, a time step of that code takes as long as reading the weight, and packing takes several times that.
  bool is_worth_packing() const {
    constexpr size_t kFewSteps = 8;
    constexpr int64_t kFewRows = 64;  // as for a linear layer
    const size_t steps = options_.batch_sizes.size();
    const bool has_large_weight = std::max(parameters_[0].numel(), parameters_[1].numel()) > cache_floats();
    const bool is_short = steps < kFewSteps && x_.numel() / x_.size(-1) < kFewRows;
    return steps > 1 && (options_.stock_is_fused || !has_large_weight || !is_short);
  }

  // Under autocast, oneDNN's kernel gives bf16 throughout. In stock's other code only the products are bf16, and the
  // elementwise operators promote them to the dtype of the cell, or of a GRU's hidden state.
  void choose_result_dtypes() {
    const bool is_all_bf16 = route_state.autocast && options_.stock_is_fused;
    options_.cell_dtype = is_all_bf16 ? at::kBFloat16 : states_.back().scalar_type();
    options_.hidden_dtype = route_state.autocast && options_.is_projected ? at::kBFloat16 : options_.cell_dtype;
  }

  std::vector<Tensor> run_all() override {
    choose_result_dtypes();
    const int64_t directions = options_.directions;
    const int64_t per_layer = directions * options_.parameters_per_direction();
    const double dropout = argument(kTrains).toBool() ? argument(kDropout).toDouble() : 0;
    Tensor x = is_batch_first_ ? x_.transpose(0, 1) : x_;
    std::vector<variable_list> final_states(states_.size());
    for (int64_t layer = 0; layer < layers_; layer++) {
      if (layer > 0 && dropout != 0) {
        const RoutingGuard routing;
        x = at::dropout(x, dropout, /*train=*/true);
      }
      variable_list states;
      for (const Tensor& state : states_) states.push_back(state.narrow(0, layer * directions, directions));
      const variable_list results =
          recurrent_layer(options_, x, states, at::TensorList(parameters_).slice(layer * per_layer, per_layer));
      x = results[0];
      for (size_t i = 0; i < states.size(); i++) final_states[i].push_back(results[1 + i]);
    }
    // Stock's LSTM returns a view, and its GRU does not.
    if (is_batch_first_) x = kIsLstm ? x.transpose(0, 1) : x.transpose_(0, 1);
    std::vector<Tensor> results{x};
    for (const variable_list& parts : final_states) results.push_back(layers_ > 1 ? at::cat(parts) : parts[0]);
    return results;
  }

  Terms terms() const override { return {.tolerance = recurrent_tolerance(is_bf16())}; }

  const bool is_packed_ = op.schema().argumentIndexWithName("batch_sizes").has_value();
  const bool is_batch_first_ = !is_packed_ && arguments[kIsBatchFirst].toBool();
  const Tensor& x_ = arguments[0].toTensor();
  const variable_list states_ =
      kIsLstm ? argument(kStates).toTensorVector() : variable_list{argument(kStates).toTensor()};
  const variable_list parameters_ = argument(kParameters).toTensorVector();
  const int64_t layers_ = argument(kLayers).toInt();
  RecurrentOptions options_{.cell = kCell,
                            .directions = argument(kIsBidirectional).toBool() ? 2 : 1,
                            .has_biases = argument(kHasBiases).toBool()};
};

const RegisterRoute<Recurrent<kernels::Cell::lstm>> lstm_route("lstm");
const RegisterRoute<Recurrent<kernels::Cell::gru>> gru_route("gru");

}  // namespace
}  // namespace mkldnn_ext
