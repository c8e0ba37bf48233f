// Batch, instance and group norm on channels-last memory. The three differ only in which per-channel moments are
// pooled.
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/instance_norm.h>
#include <torch/csrc/autograd/graph_task.h>

#include "lazy/scope.h"
#include "ops/node.h"

namespace mkldnn_ext {
namespace {

using kernels::Op;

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
kernels::Moments wide_moments(const Expression& x, bool per_sample) {
  const BelowAutogradGuard below_autograd;
  const Tensor rows =
      evaluated(x, at::kDouble).movedim(1, -1).reshape({per_sample ? x->sizes()[0] : 1, -1, x->sizes()[1]});
  const auto listed = [](const Tensor& t) {
    const Tensor values = t.contiguous();
    return std::vector(values.const_data_ptr<double>(), values.const_data_ptr<double>() + values.numel());
  };
  const Tensor mean = rows.mean(1, /*keepdim=*/true);
  return {listed(mean), listed(rows.sub_(mean).square_().mean(1))};
}

Statistics measure(Kind kind, const Expression& x, int64_t group_size, double eps) {
  const bool per_sample = kind != Kind::batch;
  const int64_t samples = x->sizes()[0], sets = per_sample ? samples : 1, channels = x->sizes()[1];
  Statistics s{sets, channels, group_size, 1.0 * (x->grid.numel() / sets / channels) * group_size, eps, true};
  kernels::Moments moments = *moments_of(x, per_sample);
  if (!std::ranges::all_of(moments.variance, [](double v) { return std::isfinite(v); }))
    moments = wide_moments(x, per_sample);
  s.zeroes_constants = kind != Kind::group;
  s.mean = std::move(moments.mean), s.variance = std::move(moments.variance);
  if (std::ssize(s.mean) > sets * channels) {
    for (int64_t c = 0; c < channels; c++) pool_moments(s, c, samples, channels);
    s.mean.resize(channels), s.variance.resize(channels);
  }
  if (group_size > 1) s.own_mean = s.mean;
  for (int64_t first = 0; group_size > 1 && first < sets * channels; first += group_size)
    pool_moments(s, first, group_size, 1);
  return s;
}

Statistics running_statistics(const Tensor& mean, const Tensor& variance, double eps) {
  const int64_t channels = mean.numel();
  const auto widen = [&](const Tensor& t) {
    const std::vector<float> values = channel_values(t, channels);
    return std::vector<double>(values.begin(), values.begin() + channels);
  };
  return {1, channels, 1, 1, eps, false, widen(mean), widen(variance)};
}

// (x - mean) * scale + shift, with coefficients that are laid out like Statistics.
Expression affine(Expression x, at::ScalarType dtype, const std::array<std::vector<float>, 3>& coefficients) {
  const Grid grid{x->grid.sizes};
  const auto& [mean, scale, shift] = coefficients;
  return step(grid, dtype, Op::normalize,
              {std::move(x), per_channel(mean, grid), per_channel(scale, grid), per_channel(shift, grid)});
}

// The input of a norm, with room for the steps that follow.
Expression input_of(const Tensor& x) {
  Expression values = readable(expression_of(x));
  make_room(values);
  return values;
}

// The bytes that norms have read so far in this backward pass, which have been freed since. A gradient that is left as
// an expression holds on to its x, and until then that would add to the step's peak.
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
  NormBackward(Kind kind, Statistics statistics, Strides strides, at::ArrayRef<Tensor> inputs)
      : KernelNode(name_of(kind), inputs),
        kind_(kind),
        measured_(std::move(statistics)),
        bias_dtype_(inputs[2].defined() ? inputs[2].scalar_type() : at::kFloat),
        strides_(std::move(strides)) {}

 private:
  // With g = grad * weight and n = the normalised x:  grad_x = (g - mean(g) - n * mean(g * n)) / deviation.
  variable_list gradients(Tensor given, const variable_list& saved) override {
    Expression x = input_of(saved[0]), grad = as_image(expression_of(given));
    given.reset();
    const Grid grid{x->grid.sizes};
    const auto dtype = x->dtype;
    // A checkpoint recomputes x, perhaps from other weights, and torch's statistics with it.
    std::optional<Statistics> renewed;
    if (!measured_.from_input) {
      renewed = running_statistics(saved[2], saved[3], measured_.eps);
    } else if (hooked_) {
      renewed = measure(kind_, x, measured_.group_size, measured_.eps);
    }
    const Statistics& s = renewed ? *renewed : measured_;
    const std::vector<float> centre(s.mean.begin(), s.mean.end()), gain = channel_values(saved[1], s.channels, 1);
    const auto sums = s.from_input || wanted(1) || wanted(2) ? gradient_sums(grad, x, centre) : nullptr;

    std::vector<double> grad_weight(s.channels), grad_bias(s.channels);
    std::vector<float> slope(centre.size()), offset(centre.size()), scale(centre.size());
    for (int64_t first = 0; sums && first < s.sets * s.channels; first += s.group_size) {
      const double* totals = &sums->values[first / s.channels * kernels::kSums * s.channels];
      const double inverse = s.inverse_deviation(first), rounding = centre[first] - s.mean[first];
      double mean_g = 0, mean_gn = 0;
      for (int64_t start = first % s.channels, c = start; c < start + s.group_size; c++) {
        const double sum = totals[kernels::kSumOut * s.channels + c];
        const double dot = (totals[kernels::kSumOutTimesCentred * s.channels + c] + rounding * sum) * inverse;
        grad_bias[c] += sum;
        grad_weight[c] += dot;
        mean_g += gain[c] * sum / s.count;
        mean_gn += gain[c] * dot / s.count;
      }
      std::fill_n(&slope[first], s.group_size, -mean_gn * inverse * inverse);
      std::fill_n(&offset[first], s.group_size, -(mean_g + rounding * mean_gn * inverse) * inverse);
    }

    variable_list result(3);
    if (wanted(1)) result[1] = channel_tensor(grad_weight, saved[1].scalar_type());
    if (wanted(2)) result[2] = channel_tensor(grad_bias, bias_dtype_);
    if (!wanted(0)) return result;
    // The result's own sums follow from those of the gradient.
    std::vector<double> totals(sums ? sums->values.size() : 0);
    for (int64_t i = 0; i < s.sets * s.channels; i++) {
      scale[i] = gain[i % s.channels] * s.inverse_deviation(i);
      if (!sums) continue;
      const int64_t at = (i / s.channels * kernels::kSums + kernels::kSumOut) * s.channels + i % s.channels;
      totals[at] = scale[i] * sums->values[at];
      const double distance = (s.group_size > 1 ? s.own_mean : s.mean)[i] - centre[i];
      if (s.from_input) totals[at] += (distance * slope[i] + offset[i]) * s.count / s.group_size;
    }
    make_room({grad, x});
    Expression values = s.from_input
                            ? step(grid, dtype, Op::multiply_add,
                                   {grad, per_channel(scale, grid), affine(x, at::kFloat, {centre, slope, offset})})
                            : step(grid, dtype, Op::multiply, {grad, per_channel(scale, grid)});
    grad.reset(), x.reset();
    if (sums) values->facts.sums = std::make_shared<GradientSums>(std::move(totals));
    if (const size_t bytes = saved[0].nbytes(); bytes_passed(bytes) <= 3 * bytes && s.from_input) materialized(values);
    result[0] = lazy(std::move(values), strides_);
    return result;
  }

  bool has_fused_derivatives() const override { return measured_.from_input && measured_.eps > 0; }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    if (has_fused_derivatives() && grad.scalar_type() != at::kDouble && is_ordinary(grad) && is_ordinary(saved[0])) {
      const bool is_copy = kind_ == Kind::instance && saved[1].defined();
      return pointwise_gradients(grad.to(at::kFloat), saved[0].to(at::kFloat),
                                 is_copy ? as_input(1, saved[1]) : saved[1]);
    }
    const Tensor bias = next_edge(2).is_valid() ? pooled({measured_.channels}, bias_dtype_).zero_() : Tensor();
    return differentiate(grad, {saved[0], saved[1], bias}, [&](const variable_list& in) {
      return dense_norm(kind_, measured_, {in[0], in[1], in[2], saved[2], saved[3]});
    });
  }

  // The same gradients from pointwise operators and sums, whose own derivatives are captured in turn.
  variable_list pointwise_gradients(const Tensor& grad, const Tensor& x, const Tensor& weight) const {
    const Statistics& s = measured_;
    at::DimVector dims, shape(x.dim(), 1);
    for (int64_t d = 0; d < x.dim(); d++) {
      if (d > 1 || (d == 0 && kind_ == Kind::batch)) dims.push_back(d);
    }
    shape[0] = -1, shape[1] = s.channels;
    const auto group_mean = [&](const Tensor& sums) {
      if (s.group_size == 1) return sums / s.count;
      return (sums.view({-1, s.group_size}).sum(1, true) / s.count).expand({-1, s.group_size}).reshape(shape);
    };
    const Tensor mean = group_mean(x.sum(dims, true)), centred = x - mean;
    const Tensor inverse = (group_mean((centred * centred).sum(dims, true)) + s.eps).rsqrt();
    const Tensor sums = grad.sum(dims, true), dots = (grad * centred).sum(dims, true);
    const Tensor gain = weight.defined() ? weight.to(at::kFloat).view(shape) : weight;
    // The weight may be changed through `.data` before a second derivative, so it has to enter where it does in torch:
    // last in a batch norm, and in a group norm first, before the sums are centred.
    const bool gain_is_last = gain.defined() && kind_ == Kind::batch;
    const auto weighted = [&](const Tensor& t) { return gain.defined() && !gain_is_last ? t * gain : t; };
    variable_list result(3);
    if (wanted(0)) {
      const Tensor level = group_mean(weighted(sums)), zero = kind_ == Kind::group ? mean - mean.detach() : Tensor();
      const Tensor slope =
          zero.defined() ? group_mean(weighted(dots + sums * zero)) - level * zero : group_mean(weighted(dots));
      Tensor& values = result[0];
      values = grad * weighted(inverse) - centred * (slope * inverse * inverse * inverse) - level * inverse;
      if (gain_is_last) values = values * gain;
      if (kind_ != Kind::group && values.strides() != at::IntArrayRef(strides_)) {
        const bool is_contiguous = strides_ == contiguous_strides(x.sizes());
        values = values.contiguous(is_contiguous ? at::MemoryFormat::Contiguous : x.suggest_memory_format());
      }
    }
    if (wanted(1)) result[1] = (dots * inverse).sum(0).view(-1);
    if (wanted(2)) result[2] = sums.sum(0).view(-1);
    return result;
  }

  Terms terms(size_t index, int64_t size, const Tensor& grad, const variable_list& saved) const override {
    Terms result = KernelNode::terms(index, size, grad, saved);
    if (index > 0) return result;
    const std::vector<float> gain = channel_values(saved[1], measured_.channels, 1);
    std::vector<double> scales;
    for (size_t i = 0; i < measured_.mean.size(); i++)
      scales.push_back(gain[i % measured_.channels] * measured_.inverse_deviation(i));
    result.magnitude *= root_mean_square(channel_tensor(scales, at::kFloat));
    return result;
  }

  const Kind kind_;
  const bool hooked_ = has_saved_tensor_hooks();
  const Statistics measured_;
  const at::ScalarType bias_dtype_;
  const Strides strides_;
};

// Arguments of a group norm: x, the groups, weight, bias, eps. Of the others: x, weight, bias, the running mean and
// variance, whether to measure, the momentum, eps.
template <Kind K>
class Norm final : public Route {
 public:
  explicit Norm(const RouteCall& call) : Route(call, name_of(K), Saves::own) {}

  Acceptance accepts() override {
    if (!is_f32_or_bf16(x_)) return "the dtype is not float32 or bfloat16";
    if (x_.dim() < 2 || x_.dim() > 5 || x_.numel() == 0) return "the input is empty or has an unusual rank";
    for (const Tensor* t : {&weight_, &bias_, &running_mean_, &running_variance_}) {
      if (!t->defined()) continue;
      if (t->dim() != 1 || t->size(0) != x_.size(1)) return "a parameter does not match the channels";
      if (t->scalar_type() != at::kFloat && t->scalar_type() != x_.scalar_type()) return "the dtypes are mixed";
    }
    if (running_mean_.defined() != running_variance_.defined() || needs_history({running_mean_, running_variance_}))
      return "the running statistics are unusual";
    if (x_.dim() == 2 && K == Kind::batch) return "torch's kernel is as fast on a matrix";
    if (K != Kind::batch && x_.numel() < 16 * x_.size(0) * x_.size(1)) return "a sample has few pixels";
    // An expression cannot be left over a user's memory, so there a change of order would gain nothing.
    const bool reorder_pays = x_.dim() != 3 && x_.size(1) >= 8 && (is_lazy(x_) || !in_model());
    if (may_choose() && !reorder_pays && !lies_channels_last(x_, /*sliced=*/true)) return "not channels-last";
    if (!measures_ && !running_mean_.defined()) return "there are no running statistics";
    if (kIsGroup && (a[1].toInt() <= 0 || x_.size(1) % a[1].toInt())) return "the groups do not divide the channels";
    return {};
  }

 private:
  static constexpr bool kIsGroup = K == Kind::group;

  Tensor run() override {
    // Stock saves these copies and not the input, which may then be written.
    const Tensor input =
        K == Kind::batch ? x_ : x_.contiguous(kIsGroup ? x_.suggest_memory_format() : at::MemoryFormat::Contiguous);
    const Strides strides = strides_in(input.sizes(), stock_format(input));
    Expression x = input_of(input);
    const double eps = a[kIsGroup ? 4 : 7].toDouble();
    Statistics s = measures_ ? measure(K, x, kIsGroup ? x_.size(1) / a[1].toInt() : 1, eps)
                             : running_statistics(running_mean_, running_variance_, eps);
    if (measures_ && running_mean_.defined()) update_running_statistics(s, a[6].toDouble());
    const std::vector<float> gain = channel_values(weight_, s.channels, 1), offset = channel_values(bias_, s.channels);
    const std::vector<float> mean(s.mean.begin(), s.mean.end());
    std::vector<float> scale(mean.size()), shift(mean.size());
    for (int64_t set = 0, i = 0; set < s.sets; set++) {
      for (int64_t c = 0; c < s.channels; c++, i++) {
        const double exact = gain[c] * s.inverse_deviation(i);
        scale[i] = exact, shift[i] = offset[c] + (mean[i] - s.mean[i]) * exact;  // makes up for rounding the mean
      }
    }
    Tensor result = lazy(affine(std::move(x), input.scalar_type(), {mean, scale, shift}), strides);
    if (!needs_history({input, weight_, bias_})) return result;
    const auto node =
        c10::make_intrusive<NormBackward>(K, std::move(s), strides, at::ArrayRef<Tensor>{input, weight_, bias_});
    node->save(input);
    // torch's instance norm saves copies, which it has repeated for each sample.
    for (const Tensor& t : {weight_, measures_ ? Tensor() : running_mean_, measures_ ? Tensor() : running_variance_})
      node->save(K == Kind::instance && t.defined() ? t.detach().clone() : t);
    node->attach(result);
    return result;
  }

  // A dimension of size 1 may have a stride that suggests another format than the one in which the elements lie. A
  // batch norm goes by the elements.
  static at::MemoryFormat stock_format(const Tensor& input) {
    using Format = at::MemoryFormat;
    if (K == Kind::instance) return Format::Contiguous;
    for (const Format format : {Format::Contiguous, Format::ChannelsLast, Format::ChannelsLast3d}) {
      if (K == Kind::batch && input.is_contiguous(format)) return format;
    }
    return input.suggest_memory_format();
  }

  Terms terms() const override { return {weight_.defined() ? root_mean_square(weight_) : 1}; }

  // As in torch, this does not count as a write that invalidates earlier graphs.
  void update_running_statistics(const Statistics& s, double momentum) const {
    const auto blend = [&]<class T>(T* running, int64_t stride, const std::vector<double>& values, double factor) {
      for (int64_t c = 0; c < s.channels; c++) {
        double sum = 0;
        for (int64_t set = 0; set < s.sets; set++) sum += values[set * s.channels + c];
        running[c * stride] = (1 - momentum) * running[c * stride] + momentum * factor * sum / s.sets;
      }
    };
    const auto update = [&](const Tensor& t, const std::vector<double>& values, double factor) {
      check_allocated(t);
      t.scalar_type() == at::kFloat ? blend(t.mutable_data_ptr<float>(), t.stride(0), values, factor)
                                    : blend(t.mutable_data_ptr<at::BFloat16>(), t.stride(0), values, factor);
    };
    update(running_mean_, s.mean, 1);
    update(running_variance_, s.variance, s.count / (s.count - 1));
  }

  const Tensor x_ = a[0].toTensor(), weight_ = optional_tensor(a[1 + kIsGroup]),
               bias_ = optional_tensor(a[2 + kIsGroup]), running_mean_ = kIsGroup ? Tensor() : optional_tensor(a[3]),
               running_variance_ = kIsGroup ? Tensor() : optional_tensor(a[4]);
  const bool measures_ = kIsGroup || a[5].toBool();
};

const RegisterRoute<Norm<Kind::batch>> batch_norm_route("batch_norm");
const RegisterRoute<Norm<Kind::instance>> instance_norm_route("instance_norm");
const RegisterRoute<Norm<Kind::group>> group_norm_route("group_norm");

}  // namespace
}  // namespace mkldnn_ext
