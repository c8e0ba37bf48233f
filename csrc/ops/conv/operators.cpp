// The convolution operators of torch.ops.mkldnn_ext. They check their arguments and decompose into one private
// operator, `convolve`, whose fake kernel and autograd formula are in _routing/convolve.py.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "lazy/storage.h"
#include "ops/buffers.h"
#include "ops/conv/passes.h"

namespace mkldnn_ext {
namespace {

using c10::SymInt;
using c10::SymIntArrayRef;
using kernels::Pass;
using OptionalTensor = std::optional<Tensor>;

// `first` and `second` are the two of y, x and weight, in that order, that pass number `which` does not compute.
Tensor convolve_cpu(int64_t which, const Tensor& first, const Tensor& second, const OptionalTensor& bias,
                    at::IntArrayRef x_size, at::IntArrayRef weight_size, at::IntArrayRef padding,
                    at::IntArrayRef stride, at::IntArrayRef dilation, int64_t groups, at::ScalarType dtype,
                    bool winograd, bool channels_last, bool onednn) {
  constexpr const char* kName = "mkldnn_convolution";
  const NoRoutingGuard no_routing;
  TORCH_CHECK(which >= 0 && which < 3 && (dtype == at::kFloat || dtype == at::kBFloat16), kName,
              ": no such pass or dtype");
  const Geometry g = Geometry::checked(kName, x_size, weight_size, padding, stride, dilation, groups);
  ConvolutionOperands operands;
  for (int i = 0, given = 0; i < 3; i++) {
    if (i == which) continue;
    const Tensor& tensor = given++ ? second : first;
    const auto sizes = g.sizes_of(static_cast<Pass>(i));
    TORCH_CHECK(tensor.sizes() == sizes && is_f32_or_bf16(tensor), kName, ": ",
                std::array{"grad_output", "self", "weight"}[i], " must be float32 or bfloat16 of size ", sizes,
                ", got ", tensor.scalar_type(), " of size ", tensor.sizes());
    if (i == 2) operands.weight = values_of(tensor);
    if (i < 2) (i ? operands.x : operands.y) = expression_of(tensor);
  }
  const Pass pass = static_cast<Pass>(which);
  check_bias(kName, bias.value_or(Tensor()), g.sizes_of(pass)[1], dtype);
  const ConvolutionPass call{pass, dtype, {winograd, flags.fusion, onednn}, channels_last};
  Tensor result = convolve(g, call, operands, bias.value_or(Tensor())).memory;
  const auto sizes = g.sizes_of(pass);
  if (channels_last) return restrided(result, sizes, channels_last_strides(sizes), 0);
  return presented(std::move(result), contiguous_strides(sizes));
}

// One call of a public operator. Sizes may be symbolic.
struct PublicCall {
  const char* name;
  SymIntArrayRef x_size, weight_size, padding, stride, dilation;
  SymInt groups;

  Tensor run(const ConvolutionPass& pass, const Tensor& first, const Tensor& second, const Tensor& bias = {}) const {
    static const auto op =
        c10::Dispatcher::singleton()
            .findSchemaOrThrow("_mkldnn_ext::convolve", "")
            .typed<Tensor(int64_t, const Tensor&, const Tensor&, const OptionalTensor&, SymIntArrayRef, SymIntArrayRef,
                          SymIntArrayRef, SymIntArrayRef, SymIntArrayRef, SymInt, at::ScalarType, bool, bool, bool)>();
    return op.call(static_cast<int64_t>(pass.pass), first, second, bias.defined() ? OptionalTensor(bias) : std::nullopt,
                   x_size, weight_size, padding, stride, dilation, groups, pass.dtype, pass.flags.winograd,
                   pass.channels_last, pass.flags.onednn);
  }

  // Symbolic sizes are checked when the traced program runs.
  void check(const Tensor& grad_output = {}) const {
    const std::array lists{x_size, weight_size, padding, stride, dilation};
    std::array<at::IntArrayRef, 5> known;
    for (size_t i = 0; i < lists.size(); i++) {
      for (const SymInt& value : lists[i]) {
        if (value.is_symbolic()) return;
        TORCH_CHECK(!value.is_heap_allocated(), name, ": a size, padding, stride or dilation overflows: ", lists[i]);
      }
      known[i] = c10::asIntArrayRefUnchecked(lists[i]);
    }
    const auto count = groups.maybe_as_int();
    if (!count) return;
    const Geometry g = Geometry::checked(name, known[0], known[1], known[2], known[3], known[4], *count);
    if (!grad_output.defined() || grad_output.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) return;
    TORCH_CHECK(grad_output.sizes() == at::IntArrayRef(g.y), name, ": grad_output must have size ",
                at::IntArrayRef(g.y), ", got ", grad_output.sizes());
  }
};

bool suggests_channels_last(const Tensor& tensor) {
  return tensor.suggest_memory_format() != at::MemoryFormat::Contiguous;
}

// A pass whose result is like `model` in dtype and order.
ConvolutionPass like(Pass pass, const Tensor& model) {
  return {pass, model.scalar_type(), flags, suggests_channels_last(model)};
}

Tensor forward(const Tensor& self, const Tensor& weight, const OptionalTensor& bias, SymIntArrayRef padding,
               SymIntArrayRef stride, SymIntArrayRef dilation, SymInt groups) {
  const PublicCall call{"mkldnn_convolution", self.sym_sizes(), weight.sym_sizes(), padding, stride, dilation, groups};
  check_convolution_dtypes(call.name, "self", self.scalar_type(), weight.scalar_type());
  call.check();
  const Tensor x = densified(self), w = densified(weight);
  ConvolutionPass pass = like(Pass::forward, x);
  pass.channels_last |= suggests_channels_last(w);
  return call.run(pass, x, w, densified(bias.value_or(Tensor())));
}

// The checked and densified tensors of a backward operator.
struct Backward {
  PublicCall call;
  Tensor x, grad_output, weight;

  Backward(PublicCall given, const Tensor& self, const Tensor& grad, const Tensor& w) : call(std::move(given)) {
    const Tensor& activation = self.defined() ? self : grad;
    check_convolution_dtypes(call.name, self.defined() ? "self" : "grad_output", activation.scalar_type(),
                             w.scalar_type());
    TORCH_CHECK(grad.scalar_type() == activation.scalar_type(), call.name,
                ": the dtype of grad_output must be that of self (", activation.scalar_type(), "), got ",
                grad.scalar_type());
    call.check(grad);
    x = densified(self);
    grad_output = densified(grad);
    weight = densified(w);
  }

  Tensor input_gradient(const Tensor& model) const {
    return call.run(like(Pass::input_gradient, model), grad_output, weight);
  }
  Tensor weight_gradient(const Tensor& model) const {
    return call.run(like(Pass::weight_gradient, model), grad_output, x);
  }

  Tensor bias_gradient(const Tensor& model) const {
    at::DimVector others{0};
    for (int64_t d = 2; d < grad_output.dim(); d++) others.push_back(d);
    return grad_output.sum(others, false, at::kFloat).to(model.scalar_type());
  }
};

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& self, const Tensor& grad_output, const Tensor& weight,
                                            SymIntArrayRef padding, SymIntArrayRef stride, SymIntArrayRef dilation,
                                            SymInt groups, std::array<bool, 3> mask) {
  const Backward b(
      {"mkldnn_convolution_backward", self.sym_sizes(), weight.sym_sizes(), padding, stride, dilation, groups}, self,
      grad_output, weight);
  return {mask[0] ? b.input_gradient(b.x) : Tensor(), mask[1] ? b.weight_gradient(b.weight) : Tensor(),
          mask[2] ? b.bias_gradient(b.weight) : Tensor()};
}

Tensor backward_input(SymIntArrayRef self_size, const Tensor& grad_output, const Tensor& weight, SymIntArrayRef padding,
                      SymIntArrayRef stride, SymIntArrayRef dilation, SymInt groups, bool /*bias_defined*/) {
  const Backward b({"mkldnn_convolution_backward_input (self_size)", self_size, weight.sym_sizes(), padding, stride,
                    dilation, groups},
                   {}, grad_output, weight);
  return b.input_gradient(b.grad_output);
}

std::tuple<Tensor, Tensor> backward_weights(const Tensor& weight, const Tensor& grad_output, const Tensor& self,
                                            SymIntArrayRef padding, SymIntArrayRef stride, SymIntArrayRef dilation,
                                            SymInt groups, bool bias_defined) {
  const Backward b(
      {"mkldnn_convolution_backward_weights", self.sym_sizes(), weight.sym_sizes(), padding, stride, dilation, groups},
      self, grad_output, weight);
  return {b.weight_gradient(b.weight), bias_defined ? b.bias_gradient(b.weight) : Tensor()};
}

void backward_into(const Tensor& self, const Tensor& grad_output, const Tensor& weight, SymIntArrayRef padding,
                   SymIntArrayRef stride, SymIntArrayRef dilation, SymInt groups, const OptionalTensor& grad_input,
                   const OptionalTensor& grad_weight, const OptionalTensor& grad_bias, std::array<bool, 3> accumulate) {
  constexpr const char* kName = "mkldnn_convolution_backward_into";
  const Backward b({kName, self.sym_sizes(), weight.sym_sizes(), padding, stride, dilation, groups}, self, grad_output,
                   weight);
  const std::array buffers{grad_input.value_or(Tensor()), grad_weight.value_or(Tensor()), grad_bias.value_or(Tensor())};
  const std::array sizes{self.sym_sizes(), weight.sym_sizes(), weight.sym_sizes().slice(0, 1)};
  const std::array names{"grad_input", "grad_weight", "grad_bias"};
  for (int i = 0; i < 3; i++) {
    if (!buffers[i].defined()) continue;
    check_buffer(kName, names[i], buffers[i], sizes[i], self);
    const auto dtype = buffers[i].scalar_type(), expected = (i ? weight : self).scalar_type();
    TORCH_CHECK(dtype == expected || (i && dtype == at::kFloat), kName, ": the dtype of ", names[i], " must be ",
                expected, i && expected != at::kFloat ? " or Float" : "", ", got ", dtype);
    for (int j = 0; j < i; j++) {
      TORCH_CHECK(!buffers[j].defined() || !overlaps(buffers[i], buffers[j]), kName, ": ", names[i], " overlaps ",
                  names[j]);
    }
  }
  // All three are computed before any is written, so a buffer may share memory with an operand.
  const at::NoGradGuard no_grad;
  const std::array results{buffers[0].defined() ? b.input_gradient(buffers[0]) : Tensor(),
                           buffers[1].defined() ? b.weight_gradient(buffers[1]) : Tensor(),
                           buffers[2].defined() ? b.bias_gradient(buffers[2]) : Tensor()};
  for (int i = 0; i < 3; i++) {
    if (buffers[i].defined() && accumulate[i]) buffers[i].add_(results[i]);
    if (buffers[i].defined() && !accumulate[i]) buffers[i].copy_(results[i]);
  }
}

}  // namespace

Tensor convolve_with_history(const Geometry& g, const ConvolutionPass& pass, const std::array<Tensor, 3>& operands) {
  const auto symbolic = [](at::IntArrayRef values) { return c10::fromIntArrayRefKnownNonNegative(values); };
  const PublicCall call{
      "convolution",        symbolic(g.x), symbolic(g.weight), symbolic(g.padding), symbolic(g.stride),
      symbolic(g.dilation), g.groups};
  return call.run(pass, operands[pass.pass == Pass::forward], operands[pass.pass == Pass::weight_gradient ? 1 : 2]);
}

TORCH_LIBRARY_FRAGMENT(mkldnn_ext, m) {
  const auto define = [&](const char* before, const char* after, auto function) {
    const auto schema =
        c10::str(before, ", SymInt[] padding, SymInt[] stride, SymInt[] dilation, SymInt groups", after);
    m.def(schema.c_str(), torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, function),
          {at::Tag::pt2_compliant_tag});
  };
  define("mkldnn_convolution(Tensor self, Tensor weight, Tensor? bias", ") -> Tensor", &forward);
  define("mkldnn_convolution_backward(Tensor self, Tensor grad_output, Tensor weight",
         ", bool[3] output_mask) -> (Tensor, Tensor, Tensor)", &backward);
  define("mkldnn_convolution_backward_input(SymInt[] self_size, Tensor grad_output, Tensor weight",
         ", bool bias_defined) -> Tensor", &backward_input);
  define("mkldnn_convolution_backward_weights(Tensor weight, Tensor grad_output, Tensor self",
         ", bool bias_defined) -> (Tensor, Tensor)", &backward_weights);
  define("mkldnn_convolution_backward_into(Tensor self, Tensor grad_output, Tensor weight",
         ", Tensor(a!)? grad_input, Tensor(b!)? grad_weight, Tensor(c!)? grad_bias, bool[3] accumulate) -> ()",
         &backward_into);
}

TORCH_LIBRARY_FRAGMENT(_mkldnn_ext, m) {
  m.def(
      "convolve(int which, Tensor first, Tensor second, Tensor? bias, SymInt[] x_size, SymInt[] weight_size, "
      "SymInt[] padding, SymInt[] stride, SymInt[] dilation, SymInt groups, ScalarType dtype, bool winograd, "
      "bool channels_last, bool onednn=False) -> Tensor",
      {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  m.impl("convolve", c10::DispatchKey::CPU, &convolve_cpu);
}

}  // namespace mkldnn_ext
