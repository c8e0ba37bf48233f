// Batch, instance and group norm on channels-last memory. The three differ only in which per-channel moments are
// pooled.
#include "ops/norm.h"

#include <ATen/ops/batch_norm.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/instance_norm.h>
#include <torch/csrc/autograd/graph_task.h>

#include "lazy/scope.h"
#include "ops/conv/factor.h"
#include "ops/node.h"

namespace mkldnn_ext {
namespace {

// Statistics for each of `sets` (the batch, or each sample) and each channel. The channels of a group repeat them.
struct Statistics {
  int64_t sets, channels, group_size;
  double count;  // values in one group of one set
  double eps;
  bool from_input;  // rather than running statistics
  std::vector<double> mean = {}, variance = {};
  std::vector<double> own_mean = {};  // of each channel, if a group has several
  bool zeroes_constants = false;      // with eps 0, where the formula gives NaN

  double inverse_deviation(int64_t i) const {
    return zeroes_constants && variance[i] + eps == 0 ? 0 : 1 / std::sqrt(variance[i] + eps);
  }
};

enum class Kind { batch, instance, group };

const char* name_of(Kind kind) {
  return std::array{"batch_norm", "instance_norm", "group_norm"}[static_cast<int>(kind)];
}

// torch's own norm. `given` is x, the weight, the bias, and the running statistics if they are to be used.
Tensor dense_norm(Kind kind, const Statistics& s, std::array<Tensor, 5> given) {
  for (Tensor& t : given) t = t.defined() ? t.to(given[0].scalar_type()) : t;
  const auto& [x, weight, bias, mean, variance] = given;
  if (kind == Kind::group) return at::group_norm(x, s.channels / s.group_size, weight, bias, s.eps);
  if (kind == Kind::batch) return at::batch_norm(x, weight, bias, mean, variance, s.from_input, 0, s.eps, false);
  // Flattening orders the gradient, which torch's instance norm misreads if it is channels-last at batch 1.
  return at::instance_norm(x, weight, bias, mean, variance, s.from_input, 0, s.eps, false).flatten().view(x.sizes());
}

// Gives each of `count` entries, `step` apart, the moments of them all.
void pool_moments(Statistics& s, int64_t first, int64_t count, int64_t step) {
  double mean = 0, variance = 0;
  for (int64_t i = 0; i < count; i++) mean += s.mean[first + i * step];
  mean /= count;
  for (int64_t i = 0; i < count; i++)
    variance += s.variance[first + i * step] + std::pow(s.mean[first + i * step] - mean, 2);
  for (int64_t i = 0; i < count; i++) s.mean[first + i * step] = mean, s.variance[first + i * step] = variance / count;
}

// The kernels square in f32, which overflows from 1e19 on.
kernels::Moments wide_moments(const Tensor& x, bool per_sample) {
  const Undisturbed undisturbed;
  const Tensor rows = x.movedim(1, -1).reshape({per_sample ? x.size(0) : 1, -1, x.size(1)}).to(at::kDouble);
  const auto listed = [](const Tensor& t) {
    const Tensor values = t.contiguous();
    return std::vector(values.const_data_ptr<double>(), values.const_data_ptr<double>() + values.numel());
  };
  const Tensor mean = rows.mean(1, /*keepdim=*/true);
  return {listed(mean), listed(rows.sub_(mean).square_().mean(1))};
}

Statistics measure(Kind kind, const Tensor& x, const KnownMoments* known, int64_t group_size, double eps) {
  const bool per_sample = kind != Kind::batch;
  const int64_t sets = per_sample ? x.size(0) : 1, channels = x.size(1);
  Statistics s{sets, channels, group_size, 1.0 * (x.numel() / sets / channels) * group_size, eps, true};
  const bool serves = known && std::ssize(known->moments.mean) >= sets * channels;
  kernels::Moments moments = serves ? known->moments : kernels::table().moments(image_of(x), per_sample);
  if (!std::ranges::all_of(moments.variance, [](double v) { return std::isfinite(v); }))
    moments = wide_moments(x, per_sample);
  s.zeroes_constants = kind != Kind::group;
  s.mean = std::move(moments.mean), s.variance = std::move(moments.variance);
  if (std::ssize(s.mean) > sets * channels) {
    for (int64_t c = 0; c < channels; c++) pool_moments(s, c, x.size(0), channels);
    s.mean.resize(channels), s.variance.resize(channels);
  }
  if (group_size > 1) s.own_mean = s.mean;
  for (int64_t first = 0; group_size > 1 && first < sets * channels; first += group_size)
    pool_moments(s, first, group_size, 1);
  return s;
}

std::shared_ptr<const KnownMoments> known_moments(const Tensor& x) {
  return recipe_of(x).value_or(Recipe{}).known<KnownMoments>();
}

Statistics running_statistics(const Tensor& mean, const Tensor& variance, double eps) {
  const int64_t channels = mean.numel();
  const auto widen = [&](const Tensor& t) {
    const std::vector<float> values = channel_values(t, channels);
    return std::vector<double>(values.begin(), values.begin() + channels);
  };
  return {1, channels, 1, 1, eps, false, widen(mean), widen(variance)};
}

Affine empty_affine(const Statistics& s) {
  const std::vector<float> zeros(s.sets * s.channels + kernels::kChannelSlack);
  return {zeros, zeros, zeros, s.sets > 1 ? s.channels : 0};
}

// The bytes that norms have read so far in this backward pass, which have been freed since. A gradient that is left as
// a formula holds on to its x, and until then that would add to the step's peak.
size_t bytes_passed(size_t own) {
  thread_local int task = -1;
  thread_local size_t bytes = 0;
  if (const int current = torch::autograd::get_current_graph_task_id(); current != task) task = current, bytes = 0;
  return std::exchange(bytes, bytes + own);
}

// Inputs: x, weight, bias. Saved: x, the weight, and the running statistics if they were used. As in torch, it is
// their values at the time of the backward pass that count.
class NormBackward final : public KernelNode {
 public:
  NormBackward(Kind kind, Statistics statistics, const Operand& normalized, Strides strides,
               at::ArrayRef<Tensor> inputs)
      : KernelNode(name_of(kind), inputs),
        kind_(kind),
        measured_(std::move(statistics)),
        affine_(normalized.affine),
        memory_(normalized.data.const_data_ptr()),
        bias_dtype_(inputs[2].defined() ? inputs[2].scalar_type() : at::kFloat),
        strides_(std::move(strides)) {}

 private:
  bool made(const Operand& operand) const override {
    return operand.affine == affine_ && operand.act.kind == kernels::Act::none;
  }

  variable_list gradients(Tensor given, const variable_list& saved) override {
    const Trace trace(operator_name_, "backward", "fused", saved[0]);
    auto sums = recipe_of(given).value_or(Recipe{}).known<GradientSums>();
    const Operand grad = consume(given), input = memory_of(saved[0]);
    const Tensor x = readable(input.data), &weight = saved[1];
    // A checkpoint recomputes x, perhaps from other weights, and torch's statistics with it.
    std::optional<Statistics> renewed;
    if (!measured_.from_input) {
      renewed = running_statistics(saved[2], saved[3], measured_.eps);
    } else if (hooked_) {
      renewed = measure(kind_, x, known_moments(saved[0]).get(), measured_.group_size, measured_.eps);
    }
    const Statistics& s = renewed ? *renewed : measured_;
    if (!sums || sums->affine != affine_ || input.borrowed || input.data.const_data_ptr() != memory_) {
      const bool needed = s.from_input || wanted(1) || wanted(2);
      sums = needed ? sweep_with_sums({image_of(grad.data), {}, {}, {}}, {x, affine_}) : nullptr;
    }

    // With g = grad * weight and n = the normalised x:  grad_x = (g - mean(g) - n * mean(g * n)) / deviation.
    const std::vector<float> gain = channel_values_or(weight, s.channels, 1);
    std::vector<double> grad_weight(s.channels), grad_bias(s.channels);
    auto through_moments = std::make_shared<Affine>(empty_affine(s));
    for (int64_t first = 0; sums && first < s.sets * s.channels; first += s.group_size) {
      const double* totals = &sums->values[first / s.channels * kernels::kSums * s.channels];
      const double inverse = s.inverse_deviation(first), rounding = affine_->mean[first] - s.mean[first];
      double mean_g = 0, mean_gn = 0;
      for (int64_t start = first % s.channels, c = start; c < start + s.group_size; c++) {
        const double sum = totals[kernels::kSumOut * s.channels + c];
        const double dot = (totals[kernels::kSumOutTimesCentred * s.channels + c] + rounding * sum) * inverse;
        grad_bias[c] += sum;
        grad_weight[c] += dot;
        mean_g += gain[c] * sum / s.count;
        mean_gn += gain[c] * dot / s.count;
      }
      for (int64_t i = first; i < first + s.group_size; i++) {
        through_moments->mean[i] = affine_->mean[i];
        through_moments->scale[i] = -mean_gn * inverse * inverse;
        through_moments->shift[i] = -(mean_g + rounding * mean_gn * inverse) * inverse;
      }
    }

    variable_list result(3);
    if (wanted(1)) result[1] = channel_tensor(grad_weight, weight.scalar_type());
    if (wanted(2)) result[2] = channel_tensor(grad_bias, bias_dtype_);
    if (!wanted(0)) return result;
    auto scaling = std::make_shared<Affine>(empty_affine(s));
    for (int64_t first = 0; first < s.sets * s.channels; first += s.channels) {
      for (int64_t c = 0; c < s.channels; c++) scaling->scale[first + c] = gain[c] * s.inverse_deviation(first + c);
    }
    // The result's own sums follow from those of the gradient.
    std::vector<double> totals(sums ? sums->values.size() : 0);
    for (int64_t i = 0; sums && i < s.sets * s.channels; i++) {
      const int64_t at = (i / s.channels * kernels::kSums + kernels::kSumOut) * s.channels + i % s.channels;
      totals[at] = scaling->scale[i] * sums->values[at];
      if (!s.from_input) continue;
      const double offset = (s.group_size > 1 ? s.own_mean : s.mean)[i] - through_moments->mean[i];
      totals[at] += (offset * through_moments->scale[i] + through_moments->shift[i]) * s.count / s.group_size;
    }
    const bool has_room = bytes_passed(x.nbytes()) > 3 * x.nbytes();
    const auto fact = sums ? std::make_shared<GradientSums>(nullptr, std::move(totals)) : nullptr;
    const auto formula = [&] {
      return s.from_input ? Recipe{{x, through_moments}, {grad.data, scaling}, fact} : Recipe{{grad.data, scaling}};
    };
    if (s.from_input && next_reads_formulas(0) && !input.borrowed && !grad.borrowed && may_be_lazy() && has_room) {
      result[0] = deferred(formula(), strides_);
    } else {
      Tensor out = reuse_or_allocate(grad);
      kernels::table().apply(Factor(formula()).source(), {}, {}, image_of(out));
      result[0] = deferred({{std::move(out)}, {}, fact}, strides_);
    }
    return result;
  }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    const Tensor bias = next_edge(2).is_valid() ? pooled({measured_.channels}, bias_dtype_).zero_() : Tensor();
    return differentiate(grad, {saved[0], saved[1], bias}, [&](const variable_list& in) {
      return dense_norm(kind_, measured_, {in[0], in[1], in[2], saved[2], saved[3]});
    });
  }

  Terms terms(size_t index, int64_t size, const Tensor& grad, const variable_list& saved) const override {
    Terms result = KernelNode::terms(index, size, grad, saved);
    const auto widen = [](const std::vector<float>& v) {
      return channel_tensor(std::vector<double>(v.begin(), v.end()), at::kFloat);
    };
    if (index == 0) result.magnitude *= root_mean_square(widen(affine_->scale).slice(0, 0, measured_.mean.size()));
    return result;
  }

  const Kind kind_;
  const bool hooked_ = has_saved_tensor_hooks();
  const Statistics measured_;
  const std::shared_ptr<const Affine> affine_;
  const void* const memory_;  // of x in the forward pass
  const at::ScalarType bias_dtype_;
  const Strides strides_;
};

struct Norm {
  Kind kind;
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
    if (kind != Kind::batch && input.numel() < 16 * input.size(0) * input.size(1)) return "a sample has few pixels";
    // A recipe cannot be left over a user's memory, so there a change of order would gain nothing.
    const bool reorder_pays = input.dim() != 3 && input.size(1) >= 8 && (is_lazy(input) || !in_model());
    if (!reorder_pays && !lies_channels_last(input, /*sliced=*/true) && !has_saved_tensor_hooks())
      return "not channels-last";
    return nullptr;
  }

  // Of the result, and of the input's gradient.
  Strides strides() const {
    const bool contiguous = kind == Kind::instance || (kind == Kind::batch && input.is_contiguous());
    return contiguous ? contiguous_strides(input.sizes()) : suggested_strides(input.sizes(), input);
  }

  // `statistics` maps the readable input, and its moments if they are known, to its Statistics.
  Tensor run(const std::function<Statistics(const Tensor&, const KnownMoments*)>& statistics) {
    // Stock saves these copies and not the input, which may then be written.
    if (kind != Kind::batch)
      input = input.contiguous(kind == Kind::group ? input.suggest_memory_format() : at::MemoryFormat::Contiguous);
    const char* const name = name_of(kind);
    std::optional<Trace> trace(std::in_place, name, "forward", "fused", input);
    const auto known = known_moments(input);
    Operand normalized = memory_of(input).prepared();
    const Tensor& x = normalized.data;
    Statistics s = statistics(x, known.get());
    const auto affine = std::make_shared<Affine>(empty_affine(s));
    const std::vector<float> gain = channel_values_or(weight, s.channels, 1),
                             offset = channel_values_or(bias, s.channels, 0);
    for (int64_t set = 0, i = 0; set < s.sets; set++) {
      for (int64_t c = 0; c < s.channels; c++, i++) {
        const double scale = gain[c] * s.inverse_deviation(i);
        affine->mean[i] = s.mean[i];
        affine->scale[i] = scale;
        affine->shift[i] = offset[c] + (affine->mean[i] - s.mean[i]) * scale;  // makes up for rounding the mean
      }
    }
    normalized.affine = affine;
    trace.reset();
    const Tensor mean = s.from_input ? Tensor() : running_mean, variance = s.from_input ? Tensor() : running_variance;
    if (verifying(name)) {
      const at::NoGradGuard no_grad;
      verify(name, "forward", {x}, normalized.values(),
             dense_norm(kind, s, {x.to(at::kDouble), weight, bias, mean, variance}),
             {weight.defined() ? root_mean_square(weight) : 1});
    }
    Tensor result = deferred({normalized}, strides());
    if (!needs_history({input, weight, bias})) return result;
    const auto node = c10::make_intrusive<NormBackward>(kind, std::move(s), normalized, strides(),
                                                        at::ArrayRef<Tensor>{input, weight, bias});
    node->save(input);
    for (const Tensor& t : {weight, mean, variance}) {
      node->save(kind == Kind::instance && t.defined() ? t.detach().clone()
                                                       : t);  // torch's repeats them for each sample
    }
    node->attach(result);
    return result;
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
      check_allocated(t);
      t.scalar_type() == at::kFloat ? blend(t.mutable_data_ptr<float>(), t.stride(0), values, factor)
                                    : blend(t.mutable_data_ptr<at::BFloat16>(), t.stride(0), values, factor);
    };
    update(running_mean, s.mean, 1);
    update(running_variance, s.variance, s.count / (s.count - 1));
  }
};

template <bool PerSample>
Routed batch_or_instance_norm(Arguments a) {
  Norm norm{PerSample ? Kind::instance : Kind::batch,
            a[0].toTensor(),
            optional_tensor(a[1]),
            optional_tensor(a[2]),
            optional_tensor(a[3]),
            optional_tensor(a[4])};
  const bool training = a[5].toBool();
  const double momentum = a[6].toDouble(), eps = a[7].toDouble();
  if (const char* obstacle = norm.obstacle()) return obstacle;
  if (!training && !norm.running_mean.defined()) return "there are no running statistics";
  return norm.run([&](const Tensor& x, const KnownMoments* known) {
    if (!training) return running_statistics(norm.running_mean, norm.running_variance, eps);
    Statistics s = measure(norm.kind, x, known, 1, eps);
    if (norm.running_mean.defined()) norm.update_running_statistics(s, momentum);
    return s;
  });
}

Routed group_norm(Arguments a) {
  Norm norm{Kind::group, a[0].toTensor(), optional_tensor(a[2]), optional_tensor(a[3])};
  const int64_t groups = a[1].toInt();
  if (const char* obstacle = norm.obstacle()) return obstacle;
  if (groups <= 0 || norm.input.size(1) % groups) return "the groups do not divide the channels";
  return norm.run([&](const Tensor& x, const KnownMoments* known) {
    return measure(Kind::group, x, known, x.size(1) / groups, a[4].toDouble());
  });
}

const RegisterRoutes norm_routes{
    {"aten::batch_norm", {batch_or_instance_norm<false>}},
    {"aten::instance_norm", {batch_or_instance_norm<true>}},
    {"aten::group_norm", {group_norm}},
};

}  // namespace

std::shared_ptr<GradientSums> sweep_with_sums(kernels::GradientSweep sweep, const Operand& norm) {
  if (norm.affine) sweep.x = norm.source();
  sweep.per_sample = sweep.x.sample_stride || sweep.input.sample_stride;
  const int64_t sets = sweep.per_sample ? sweep.grad.batch : 1;
  auto sums =
      std::make_shared<GradientSums>(norm.affine, std::vector<double>(sets * kernels::kSums * sweep.grad.channels));
  sweep.sums = sums->values.data();
  kernels::table().gradient_sweep(sweep);
  return sums;
}

}  // namespace mkldnn_ext
