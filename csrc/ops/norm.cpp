// Batch, instance and group norm on channels-last memory. The three differ only in which per-channel moments are
// pooled.
#include "ops/norm.h"

#include <ATen/ops/var_mean.h>

#include "ops/node.h"
#include "runtime/report.h"
#include "runtime/routes.h"

namespace mkldnn_ext {
namespace {

// Statistics for each of `sets` (the batch, or each sample) and each channel. The channels of a group repeat them.
struct Statistics {
  int64_t sets, channels, group_size;
  double count;  // values in one group of one set
  double eps;
  bool from_input;  // rather than running statistics
  std::vector<double> mean = {}, variance = {};

  double inverse_deviation(int64_t i) const { return 1 / std::sqrt(variance[i] + eps); }

  Tensor dense_normalize(const Tensor& x, const Tensor& weight, const Tensor& bias) const {
    // Groups are laid out [set][group][values].
    const Tensor rows = x.reshape({x.size(0), channels, -1});
    const Tensor grouped = (sets == x.size(0) ? rows : rows.transpose(0, 1)).reshape({sets, channels / group_size, -1});
    const auto fixed = [&](const std::vector<double>& v) {
      return channel_tensor(v, x.scalar_type()).view({1, -1, 1});
    };
    const auto [spread, centre] =
        from_input ? at::var_mean(grouped, 2, /*unbiased=*/false, true) : std::tuple(fixed(variance), fixed(mean));
    Tensor y = (grouped - centre) * (spread + eps).rsqrt();
    y = sets == x.size(0) ? y.reshape(rows.sizes()) : y.reshape({channels, x.size(0), -1}).transpose(0, 1);
    if (weight.defined()) y = y * weight.unsqueeze(1);
    if (bias.defined()) y = y + bias.unsqueeze(1);
    return y.reshape(x.sizes());
  }
};

Statistics measure(const Tensor& x, bool per_sample, int64_t group_size, double eps) {
  const int64_t sets = per_sample ? x.size(0) : 1, channels = x.size(1);
  Statistics s{sets, channels, group_size, 1.0 * (x.numel() / sets / channels) * group_size, eps, true};
  const auto known = std::dynamic_pointer_cast<const KnownMoments>(note_of(x));
  const bool applies =
      known && sets == 1 && x.nbytes() == x.storage().nbytes() && std::ssize(known->moments.mean) == channels;
  kernels::Moments moments = applies ? known->moments : kernels::table().moments(image_of(x), per_sample);
  s.mean = std::move(moments.mean), s.variance = std::move(moments.variance);
  for (int64_t first = 0; group_size > 1 && first < sets * channels; first += group_size) {
    double mean = 0, variance = 0;
    for (int64_t i = first; i < first + group_size; i++) mean += s.mean[i] / group_size;
    for (int64_t i = first; i < first + group_size; i++)
      variance += (s.variance[i] + std::pow(s.mean[i] - mean, 2)) / group_size;
    std::fill_n(&s.mean[first], group_size, mean);
    std::fill_n(&s.variance[first], group_size, variance);
  }
  return s;
}

Affine empty_affine(const Statistics& s) {
  const std::vector<float> zeros(s.sets * s.channels + kernels::kChannelSlack);
  return {zeros, zeros, zeros, s.sets > 1 ? s.channels : 0};
}

std::vector<float> values_or(const Tensor& tensor, int64_t channels, float missing) {
  return tensor.defined() ? channel_values(tensor, channels) : std::vector<float>(channels, missing);
}

// Inputs: x, weight, bias. Saved: x and weight.
class NormBackward final : public KernelNode {
 public:
  NormBackward(const char* name, Statistics statistics, std::shared_ptr<const Affine> affine,
               at::ArrayRef<Tensor> inputs)
      : KernelNode(name, inputs),
        s_(std::move(statistics)),
        affine_(std::move(affine)),
        bias_dtype_(inputs[2].defined() ? inputs[2].scalar_type() : at::kFloat) {}

 private:
  variable_list gradients(Tensor grad, const Operands& saved) override {
    const Trace trace(operator_name_, "backward", "fused", saved[0].data);
    grad = readable(grad);
    const Tensor x = readable(saved[0].data), &weight = saved[1].data;
    auto sums = std::dynamic_pointer_cast<const GradientSums>(note_of(grad));
    if (!sums || sums->affine != affine_ || grad.nbytes() != grad.storage().nbytes()) {
      const bool needed = s_.from_input || wanted(1) || wanted(2);
      sums = needed ? sweep_with_sums({image_of(grad), {}, {}, {}}, {x, affine_}) : nullptr;
    }

    // With g = grad * weight and n = the normalised x:  grad_x = (g - mean(g) - n * mean(g * n)) / deviation.
    const std::vector<float> gain = values_or(weight, s_.channels, 1);
    std::vector<double> grad_weight(s_.channels), grad_bias(s_.channels);
    auto through_moments = std::make_shared<Affine>(empty_affine(s_));
    for (int64_t first = 0; sums && first < s_.sets * s_.channels; first += s_.group_size) {
      const double* totals = &sums->values[first / s_.channels * kernels::kSums * s_.channels];
      const double inverse = s_.inverse_deviation(first), rounding = affine_->mean[first] - s_.mean[first];
      double mean_g = 0, mean_gn = 0;
      for (int64_t start = first % s_.channels, c = start; c < start + s_.group_size; c++) {
        const double sum = totals[kernels::kSumOut * s_.channels + c];
        const double dot = (totals[kernels::kSumOutTimesCentred * s_.channels + c] + rounding * sum) * inverse;
        grad_bias[c] += sum;
        grad_weight[c] += dot;
        mean_g += gain[c] * sum / s_.count;
        mean_gn += gain[c] * dot / s_.count;
      }
      for (int64_t i = first; i < first + s_.group_size; i++) {
        through_moments->mean[i] = affine_->mean[i];
        through_moments->scale[i] = -mean_gn * inverse * inverse;
        through_moments->shift[i] = -(mean_g + rounding * mean_gn * inverse) * inverse;
      }
    }

    variable_list result(3);
    if (wanted(1)) result[1] = channel_tensor(grad_weight, weight.scalar_type());
    if (wanted(2)) result[2] = channel_tensor(grad_bias, bias_dtype_);
    if (!wanted(0)) return result;
    result[0] = tagged_if_reordered(reuse_or_allocate(grad));
    if (s_.from_input) {
      kernels::table().norm_input_gradient(image_of(grad), affine_->scale.data(), Operand{x, through_moments}.source(),
                                           output_image(result[0]));
    } else {
      auto scaling = std::make_shared<Affine>(empty_affine(s_));
      scaling->scale = affine_->scale;
      Recipe(Operand{grad, scaling}).write({}, output_image(result[0]));
    }
    return result;
  }

  variable_list dense_gradients(const Tensor& grad, const Operands& saved) override {
    const Tensor bias = next_edge(2).is_valid() ? pooled({s_.channels}, bias_dtype_).zero_() : Tensor();
    return differentiate(grad, {saved[0], saved[1], {bias}},
                         [&](const variable_list& in) { return s_.dense_normalize(in[0], in[1], in[2]); });
  }

  Terms terms(size_t index, int64_t size, const Tensor& grad, const Operands& saved) const override {
    Terms result = KernelNode::terms(index, size, grad, saved);
    const auto widen = [](const std::vector<float>& v) {
      return channel_tensor(std::vector<double>(v.begin(), v.end()), at::kFloat);
    };
    if (index == 0) result.magnitude *= root_mean_square(widen(affine_->scale).slice(0, 0, s_.sets * s_.channels));
    return result;
  }

  const Statistics s_;
  const std::shared_ptr<const Affine> affine_;
  const at::ScalarType bias_dtype_;
};

struct Norm {
  const char* name;
  Tensor input, weight, bias, running_mean = {}, running_variance = {};

  const char* obstacle() const {
    if (!is_f32_or_bf16(input)) return "the dtype is not float32 or bfloat16";
    if (input.dim() < 2 || input.dim() > 5 || input.numel() == 0) return "the input is empty or has an unusual rank";
    for (const Tensor* t : {&weight, &bias, &running_mean, &running_variance}) {
      if (!t->defined()) continue;
      if (t->dim() != 1 || t->size(0) != input.size(1)) return "a parameter does not match the channels";
      if (t->scalar_type() != at::kFloat && t->scalar_type() != input.scalar_type()) return "the dtypes are mixed";
    }
    if (running_mean.defined() != running_variance.defined() || needs_history({running_mean, running_variance})) {
      return "the running statistics are unusual";
    }
    if (input.dim() == 3 && !is_channels_last(input)) return "a sequence that is not channels-last";
    return nullptr;
  }

  // `statistics` maps the channels-last input to its Statistics.
  Tensor run(const std::function<Statistics(const Tensor&)>& statistics) const {
    settle(input);
    const bool history = needs_history({input, weight, bias});
    std::optional<Trace> trace(std::in_place, name, "forward", "fused", input);
    const Tensor x = readable(input);
    const Statistics s = statistics(x);
    auto affine = std::make_shared<Affine>(empty_affine(s));
    affine->input_is_saved = history;
    const std::vector<float> gain = values_or(weight, s.channels, 1), offset = values_or(bias, s.channels, 0);
    for (int64_t set = 0, i = 0; set < s.sets; set++) {
      for (int64_t c = 0; c < s.channels; c++, i++) {
        const double scale = gain[c] * s.inverse_deviation(i);
        affine->mean[i] = s.mean[i];
        affine->scale[i] = scale;
        affine->shift[i] = offset[c] + (affine->mean[i] - s.mean[i]) * scale;  // makes up for rounding the mean
      }
    }
    trace.reset();
    if (verifying(name)) {
      const at::NoGradGuard no_grad;
      verify(name, "forward", {x}, Operand{x, affine}.values(), s.dense_normalize(x.to(at::kDouble), weight, bias),
             {weight.defined() ? root_mean_square(weight) : 1});
    }
    Tensor result = pooled_channels_last(x.sizes(), x.scalar_type());
    defer(result, Recipe({x, affine}));
    if (history) {
      const auto node = c10::make_intrusive<NormBackward>(name, s, affine, at::ArrayRef<Tensor>{input, weight, bias});
      node->save(x);
      node->save(weight);
      node->attach(result);
    }
    return tagged_if_reordered(std::move(result));
  }

  Statistics running_statistics(double eps) const {
    const int64_t channels = input.size(1);
    const auto widen = [&](const Tensor& t) {
      const std::vector<float> values = channel_values(t, channels);
      return std::vector<double>(values.begin(), values.begin() + channels);
    };
    return {1, channels, 1, 1, eps, false, widen(running_mean), widen(running_variance)};
  }

  // As in torch, this does not count as a write that invalidates earlier graphs.
  void update_running_statistics(const Statistics& s, double momentum) const {
    const auto blend = [&]<class T>(T* running, int64_t step, const std::vector<double>& values, double factor) {
      for (int64_t c = 0; c < s.channels; c++) {
        double sum = 0;
        for (int64_t set = 0; set < s.sets; set++) sum += values[set * s.channels + c];
        running[c * step] = (1 - momentum) * running[c * step] + momentum * factor * sum / s.sets;
      }
    };
    const auto update = [&](const Tensor& t, const std::vector<double>& values, double factor) {
      t.scalar_type() == at::kFloat ? blend(t.mutable_data_ptr<float>(), t.stride(0), values, factor)
                                    : blend(t.mutable_data_ptr<at::BFloat16>(), t.stride(0), values, factor);
    };
    update(running_mean, s.mean, 1);
    update(running_variance, s.variance, s.count / (s.count - 1));
  }
};

template <bool PerSample>
Routed batch_or_instance_norm(Arguments a) {
  const Norm norm{PerSample ? "instance_norm" : "batch_norm",
                  a[0].toTensor(),
                  optional_tensor(a[1]),
                  optional_tensor(a[2]),
                  optional_tensor(a[3]),
                  optional_tensor(a[4])};
  const bool training = a[5].toBool();
  const double momentum = a[6].toDouble(), eps = a[7].toDouble();
  if (const char* obstacle = norm.obstacle()) return obstacle;
  if (!training && !norm.running_mean.defined()) return "there are no running statistics";
  return norm.run([&](const Tensor& x) {
    if (!training) return norm.running_statistics(eps);
    Statistics s = measure(x, PerSample, 1, eps);
    if (norm.running_mean.defined()) norm.update_running_statistics(s, momentum);
    return s;
  });
}

Routed group_norm(Arguments a) {
  const Norm norm{"group_norm", a[0].toTensor(), optional_tensor(a[2]), optional_tensor(a[3])};
  const int64_t groups = a[1].toInt();
  if (const char* obstacle = norm.obstacle()) return obstacle;
  if (groups <= 0 || norm.input.size(1) % groups) return "the groups do not divide the channels";
  return norm.run([&](const Tensor& x) { return measure(x, true, x.size(1) / groups, a[4].toDouble()); });
}

const RegisterRoutes registered{
    {"aten::batch_norm", {batch_or_instance_norm<false>}},
    {"aten::instance_norm", {batch_or_instance_norm<true>}},
    {"aten::group_norm", {group_norm}},
};

}  // namespace

std::shared_ptr<GradientSums> sweep_with_sums(kernels::GradientSweep sweep, const Operand& norm) {
  auto sums = std::make_shared<GradientSums>();
  sums->affine = norm.affine;
  if (norm.affine) sweep.x = norm.source();
  sweep.per_sample = sweep.x.sample_stride || sweep.gate.sample_stride;
  sums->values.resize((sweep.per_sample ? sweep.grad.batch : 1) * kernels::kSums * sweep.grad.channels);
  sweep.sums = sums->values.data();
  kernels::table().gradient_sweep(sweep);
  return sums;
}

}  // namespace mkldnn_ext
