// A layer is one large product of all inputs with their weight, and then the kernel's time steps. Its backward pass is
// the kernel's time steps, and then one large product for the gradient of each weight and of the input.
#include "ops/recurrent_layer.h"

#include <ATen/ops/gru.h>
#include <ATen/ops/lstm.h>
#include <ATen/ops/tensor.h>

#include "ops/conv/algorithm.h"
#include "ops/conv/layer.h"
#include "ops/matrices.h"

namespace mkldnn_ext {
namespace {

// Where the tensors are among the node's inputs, which are x, the states, and the parameters of each direction. The
// node saves the inputs' values, and after them three matrices for each direction.
struct RecurrentIndices {
  RecurrentIndices(const RecurrentOptions& options, int64_t direction)
      : input_weight(1 + options.state_count() + direction * options.parameters_per_direction()),
        projection_weight(input_weight + options.parameters_per_direction() - 1),
        gates(1 + options.state_count() + options.directions * options.parameters_per_direction() + 3 * direction) {}

  const size_t input_weight;
  const size_t recurrent_weight = input_weight + 1;
  const size_t input_bias = input_weight + 2, recurrent_bias = input_weight + 3;  // if it has biases
  const size_t projection_weight;                                                 // if it is projected
  const size_t gates;
  const size_t previous_hidden = gates + 1;
  const size_t gated = gates + 2;
};

// Collects the arguments of the kernel, and keeps their memory alive.
class RecurrentCall {
 public:
  // `values` are those of the node's inputs. `states` are what the kernel starts from, where an undefined one is zero.
  RecurrentCall(const RecurrentOptions& options, const variable_list& values, at::TensorList states)
      : outputs(values[1].size(2)), units(values[options.state_count()].size(2)), options_(options) {
    for (size_t i = 0; i < states.size(); i++) {
      const int64_t width = i == 0 ? outputs : units;
      const Tensor padded =
          pooled({options.directions, options.batch_sizes[0], round_up(width, 16)}, at::kFloat).zero_();
      states_.push_back(padded.narrow(2, 0, width));
      if (states[i].defined()) copy_values(values_of(states[i]), states_.back());
    }
    for (int64_t d = 0; d < options.directions; d++) {
      const RecurrentIndices index(options, d);
      kernels::RecurrentDirection& direction = directions.emplace_back();
      direction.recurrent_weight = matrix(values[index.recurrent_weight]);
      if (options.is_projected) direction.projection_weight = matrix(values[index.projection_weight]);
      direction.hidden = state_matrix(states_[0], d);
      if (states.size() > 1) direction.cell = state_matrix(states_[1], d);
    }
  }

  // Returns a tensor's rows, from that column on. A plain contiguous tensor is not copied, so the kernel may write it.
  kernels::Matrix matrix(const Tensor& tensor, int64_t first_column = 0) {
    if (!tensor.defined()) return {};
    const Tensor& rows = matrices_.emplace_back(matrix_of(tensor, tensor.size(-1)));
    char* const data = static_cast<char*>(const_cast<void*>(rows.const_data_ptr()));
    return {data + first_column * rows.element_size(), dtype_of(rows), rows.size(1)};
  }

  kernels::RecurrentLayer layer() const { return {options_.cell, units, outputs, options_.batch_sizes, directions}; }

  // Copies out what the kernel has left in state `index`.
  Tensor state(size_t index, at::ScalarType dtype) const {
    return pooled(states_[index].sizes(), dtype).copy_(states_[index]);
  }

  const int64_t outputs, units;
  std::vector<kernels::RecurrentDirection> directions;

 private:
  static kernels::Matrix state_matrix(const Tensor& state, int64_t direction) {
    return {state.mutable_data_ptr<float>() + direction * state.stride(0), kernels::Dtype::f32, state.stride(1)};
  }

  const RecurrentOptions& options_;
  variable_list states_, matrices_;
};

int64_t row_count(const Tensor& x) { return x.numel() / x.size(-1); }

// Inputs and saved tensors: see RecurrentIndices. Outputs: the layer's output and its final states.
class RecurrentLayerBackward final : public MultiOutputNode {
 public:
  RecurrentLayerBackward(const RecurrentOptions& options, const variable_list& inputs, Strides input_strides,
                         std::vector<ConvolutionPass> weight_passes)
      : MultiOutputNode(options.name(), inputs), options_(options), weight_passes_(std::move(weight_passes)) {
    input_strides_ = std::move(input_strides);
  }

 private:
  // What the kernel writes for one direction; see kernels::RecurrentDirection.
  struct StepGradients {
    Tensor input_product, recurrent_product, unprojected, projected;
  };

  variable_list gradients_from(variable_list grads, const variable_list& saved) override {
    variable_list result(num_outputs());
    std::vector<StepGradients> steps = run_time_steps(std::move(grads), saved, result);
    for (int64_t d = 0; d < options_.directions; d++) add_large_products(d, std::exchange(steps[d], {}), saved, result);
    if (wanted(0)) result[0] = result_of(std::exchange(result[0], {}), input_strides_);
    return result;
  }

  // Also gives `result` the gradients of the initial states.
  std::vector<StepGradients> run_time_steps(variable_list grads, const variable_list& saved,
                                            variable_list& result) const {
    RecurrentCall call(options_, saved, at::TensorList(grads).slice(1));
    const auto new_rows = [&](int64_t width) { return pooled({row_count(saved[0]), width}, saved[0].scalar_type()); };
    const Tensor grad_output = grads[0].defined() ? matrix_of(grads[0], grads[0].size(-1)) : Tensor();
    std::vector<StepGradients> steps(options_.directions);
    for (int64_t d = 0; d < options_.directions; d++) {
      const RecurrentIndices index(options_, d);
      kernels::RecurrentDirection& direction = call.directions[d];
      direction.output = call.matrix(grad_output, d * call.outputs);
      direction.gates = call.matrix(saved[index.gates]);
      direction.previous_hidden = call.matrix(saved[index.previous_hidden]);
      direction.gated = call.matrix(saved[index.gated]);
      StepGradients& written = steps[d];
      written.input_product = new_rows(saved[index.gates].size(1));
      written.recurrent_product = written.input_product;  // in an LSTM the two gradients are equal
      direction.grad_input_product = call.matrix(written.input_product);
      if (options_.cell == kernels::Cell::gru) {
        written.recurrent_product = new_rows(saved[index.gates].size(1));
        direction.grad_recurrent_product = call.matrix(written.recurrent_product);
      }
      if (options_.is_projected) {
        written.unprojected = new_rows(call.units);
        written.projected = new_rows(call.outputs);
        direction.unprojected = call.matrix(written.unprojected);
        direction.grad_projected = call.matrix(written.projected);
      }
    }
    kernels::table().recur_backward(call.layer());
    for (size_t i = 0; i < options_.state_count(); i++) {
      if (wanted(1 + i)) result[1 + i] = call.state(i, saved[1 + i].scalar_type());
    }
    return steps;
  }

  // Gives `result` the gradients of a direction's parameters, and adds that direction's share of the input's gradient.
  void add_large_products(int64_t direction, const StepGradients& steps, const variable_list& saved,
                          variable_list& result) const {
    const RecurrentIndices index(options_, direction);
    const Tensor& x = saved[0];
    const auto geometry = [&](size_t weight) { return linear_geometry(row_count(x), saved[weight].sizes()); };
    const auto set_weight_gradient = [&](size_t weight, const Tensor& grad, const Tensor& input) {
      if (!wanted(weight)) return;
      const ConvolutionOperands operands{as_pixels(grad), as_pixels(input), {}};
      result[weight] = as_rows(convolve(geometry(weight), weight_passes_[weight], operands), saved[weight].sizes());
    };
    const auto set_bias_gradient = [&](size_t bias, const Tensor& grad) {
      if (!options_.has_biases || !wanted(bias)) return;
      result[bias] = bias_gradient(as_pixels(grad).expression, saved[bias].scalar_type(), /*is_linear=*/true);
    };
    set_bias_gradient(index.input_bias, steps.input_product);
    if (options_.cell == kernels::Cell::lstm && options_.has_biases && wanted(index.input_bias) &&
        saved[index.input_bias].dtype() == saved[index.recurrent_bias].dtype()) {
      // An LSTM adds its two biases to the same sums, so they have the same gradient.
      result[index.recurrent_bias] = result[index.input_bias].clone();
    } else {
      set_bias_gradient(index.recurrent_bias, steps.recurrent_product);
    }
    set_weight_gradient(index.recurrent_weight, steps.recurrent_product, saved[index.previous_hidden]);
    set_weight_gradient(index.input_weight, steps.input_product, x);
    if (options_.is_projected) set_weight_gradient(index.projection_weight, steps.projected, steps.unprojected);
    if (!wanted(0)) return;
    const ConvolutionPass pass{
        .pass = kernels::Pass::input_gradient, .dtype = x.scalar_type(), .flags = flags_, .is_linear = true};
    const ConvolutionOperands operands{as_pixels(steps.input_product), {}, as_filters(saved[index.input_weight])};
    const Tensor grad_x = as_rows(convolve(geometry(index.input_weight), pass, operands), x.sizes());
    result[0] = result[0].defined() ? result[0].add_(grad_x) : grad_x;
  }

  variable_list dense_gradients_from(const variable_list& grads, const variable_list& saved) override {
    const variable_list inputs(saved.begin(), saved.begin() + num_outputs());
    return differentiate_all(grads, inputs, [&](const variable_list& values) {
      const Tensor rows = values[0].flatten(0, -2);
      const Tensor batch_sizes = at::tensor(options_.batch_sizes, at::kLong);
      const at::TensorList parameters = at::TensorList(values).slice(1 + options_.state_count());
      const bool is_bidirectional = options_.directions == 2;
      variable_list out(1 + options_.state_count());
      if (options_.cell == kernels::Cell::lstm) {
        std::tie(out[0], out[1], out[2]) =
            at::lstm(rows, batch_sizes, {values[1], values[2]}, parameters, options_.has_biases,
                     /*num_layers=*/1, /*dropout=*/0, /*train=*/true, is_bidirectional);
      } else {
        std::tie(out[0], out[1]) =
            at::gru(rows, batch_sizes, values[1], parameters, options_.has_biases, /*num_layers=*/1,
                    /*dropout=*/0, /*train=*/true, is_bidirectional);
      }
      out[0] = out[0].unflatten(0, values[0].sizes().slice(0, values[0].dim() - 1));
      return out;
    });
  }

  Terms terms(size_t index, int64_t size, const Tensor& grad, const variable_list& saved) const override {
    Terms terms = MultiOutputNode::terms(index, size, grad, saved);
    terms.tolerance = recurrent_tolerance(saved[0].scalar_type() == at::kBFloat16);
    return terms;
  }

  const RecurrentOptions options_;
  const std::vector<ConvolutionPass> weight_passes_;  // for each input that is a weight
};

// Makes the node for these inputs, and saves their `values`.
c10::intrusive_ptr<RecurrentLayerBackward> recurrent_node(const RecurrentOptions& options, const variable_list& inputs,
                                                          variable_list values, const Tensor& given_x) {
  std::vector<ConvolutionPass> weight_passes(inputs.size());
  for (size_t i = 1; i < inputs.size(); i++) {
    widen_gradient_sum(inputs[i]);
    if (inputs[i].dim() != 2) continue;
    Layer layer({inputs[0], inputs[i], {}});
    layer.weight = values[i];
    weight_passes[i] = layer.weight_pass(false);
    weight_passes[i].is_linear = true;
  }
  const bool is_by_columns = !options.stock_is_fused && is_column_major(given_x);
  const Strides strides = is_by_columns ? Strides(given_x.strides()) : contiguous_strides(given_x.sizes());
  const auto node = c10::make_intrusive<RecurrentLayerBackward>(options, inputs, strides, std::move(weight_passes));

  // Second derivatives need all inputs, and the user may write to those that stock would not have saved. These are the
  // states and biases, and x and its weight unless the other's gradient needs them.
  for (size_t i = 1; i < inputs.size(); i++) {
    if (inputs[i].dim() != 2) values[i] = snapshot(values[i]);
  }
  bool stock_saves_x = options.stock_is_fused;
  for (int64_t d = 0; d < options.directions && !options.stock_is_fused; d++) {
    const size_t weight = RecurrentIndices(options, d).input_weight;
    stock_saves_x |= inputs[weight].requires_grad();
    if (!given_x.requires_grad() && values[weight].is_same(inputs[weight])) values[weight] = snapshot(values[weight]);
  }
  if (!stock_saves_x) values[0] = snapshot(values[0]);
  for (const Tensor& value : values) node->save(value);
  return node;
}

}  // namespace

double recurrent_tolerance(bool is_bf16) {
  return tolerance_for(
      is_bf16 ? kernels::Precision::bf16
              : allowed_precision(
                    {.pass = kernels::Pass::forward, .dtype = at::kFloat, .flags = flags, .is_linear = true}));
}

variable_list recurrent_layer(const RecurrentOptions& options, const Tensor& given_x, at::TensorList states,
                              at::TensorList parameters) {
  const auto dtype = route_state.autocast ? at::kBFloat16 : given_x.scalar_type();
  const Tensor x = given_x.to(dtype).contiguous();
  variable_list inputs{x};
  inputs.insert(inputs.end(), states.begin(), states.end());
  inputs.insert(inputs.end(), parameters.begin(), parameters.end());
  // Under autocast the weights' gradients go straight to the f32 weights, and so are never rounded to bf16.
  variable_list values = inputs;
  for (Tensor& value : values) {
    if (value.dim() == 2 && value.scalar_type() != dtype) value = pooled(value.sizes(), dtype).copy_(value.detach());
  }
  const auto node = needs_history(inputs) ? recurrent_node(options, inputs, values, given_x) : nullptr;

  RecurrentCall call(options, values, states);
  const int64_t rows = row_count(x);
  at::DimVector sizes(x.sizes());
  sizes.back() = options.directions * call.outputs;
  const Tensor output = pooled(sizes, options.hidden_dtype);
  variable_list saved_matrices;
  for (int64_t d = 0; d < options.directions; d++) {
    const RecurrentIndices index(options, d);
    const Tensor& weight = values[index.input_weight];
    const Computed product =
        convolve(linear_geometry(rows, weight.sizes()),
                 {.pass = kernels::Pass::forward, .dtype = dtype, .flags = flags, .is_linear = true},
                 {{}, as_pixels(x), as_filters(weight)}, options.has_biases ? values[index.input_bias] : Tensor());
    const Tensor gates = as_rows(product, {rows, weight.size(0)});
    const Tensor previous_hidden = node ? pooled({rows, call.outputs}, dtype) : Tensor();
    const Tensor gated = node ? pooled({rows, call.units}, at::kFloat) : Tensor();
    kernels::RecurrentDirection& direction = call.directions[d];
    if (options.has_biases) direction.bias = call.matrix(values[index.recurrent_bias]);
    direction.output = call.matrix(output, d * call.outputs);
    direction.gates = call.matrix(gates);
    direction.previous_hidden = call.matrix(previous_hidden);
    direction.gated = call.matrix(gated);
    saved_matrices.insert(saved_matrices.end(), {gates, previous_hidden, gated});
  }
  kernels::table().recur(call.layer());

  variable_list results{result_of(output, contiguous_strides(sizes)), call.state(0, options.hidden_dtype)};
  if (states.size() > 1) results.push_back(call.state(1, options.cell_dtype));
  if (!node) return results;
  for (const Tensor& matrix : saved_matrices) node->save(matrix);
  for (const Tensor& result : results) node->attach(result);
  return results;
}

}  // namespace mkldnn_ext
