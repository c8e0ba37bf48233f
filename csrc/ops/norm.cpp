// Batch, instance and group norm on channels-last memory. All three begin with the moments of each channel, and differ
// only in which of those they merge. The result and the input's gradient are expressions, so the only passes over
// memory here are those that find the moments and the gradient's sums.
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/instance_norm.h>
#include <torch/csrc/autograd/graph_task.h>

#include "lazy/scope.h"
#include "ops/node.h"

namespace mkldnn_ext {
namespace {

using kernels::Op;

// Laid out [set][channel], where a set is the batch or one sample. All channels of a group have the same entries.
struct Statistics {
  int64_t sets, channels, group_size;
  double count;  // of the values in one group of one set
  double eps;
  bool from_input;  // or else they are the running statistics
  std::vector<double> mean = {}, variance = {};
  std::vector<double> channel_mean = {};  // of each channel alone; empty if a group has only one
  // With an eps of 0, the formula gives NaN for a constant channel. torch's batch and instance norm give 0 there.
  bool zeroes_constants = false;

  double inverse_deviation(int64_t i) const {
    return zeroes_constants && variance[i] + eps == 0 ? 0 : 1 / std::sqrt(variance[i] + eps);
  }

  // Gives `entries` entries that lie `step` apart the moments of all their values together.
  void merge(int64_t first, int64_t entries, int64_t step) {
    const int64_t end = first + entries * step;
    double merged_mean = 0;
    for (int64_t i = first; i < end; i += step) merged_mean += mean[i];
    merged_mean /= entries;
    double merged_variance = 0;
    for (int64_t i = first; i < end; i += step) merged_variance += variance[i] + std::pow(mean[i] - merged_mean, 2);
    merged_variance /= entries;
    for (int64_t i = first; i < end; i += step) {
      mean[i] = merged_mean;
      variance[i] = merged_variance;
    }
  }
};

enum class NormKind { batch, instance, group };

const char* name_of(NormKind kind) {
  return std::array{"batch_norm", "instance_norm", "group_norm"}[static_cast<int>(kind)];
}

// Runs torch's own norm. `operands` are x, the weight, the bias, and the running statistics if they are to be used.
Tensor dense_norm(NormKind kind, const Statistics& stats, std::array<Tensor, 5> operands) {
  for (Tensor& t : operands) t = t.defined() ? t.to(operands[0].scalar_type()) : t;
  const auto& [x, weight, bias, mean, variance] = operands;
  if (kind == NormKind::group) return at::group_norm(x, stats.channels / stats.group_size, weight, bias, stats.eps);
  if (kind == NormKind::batch)
    return at::batch_norm(x, weight, bias, mean, variance, stats.from_input, /*momentum=*/0, stats.eps,
                          /*cudnn_enabled=*/false);
  const Tensor result = at::instance_norm(x, weight, bias, mean, variance, stats.from_input, /*momentum=*/0, stats.eps,
                                          /*cudnn_enabled=*/false);
  // Flattening makes the gradient contiguous. torch's instance norm misreads a channels-last one at batch 1.
  return result.flatten().view(x.sizes());
}

// The moments in float64 arithmetic. The kernels square in f32, which overflows from 1e19 on.
kernels::Moments wide_moments(const Expression& x, bool per_sample) {
  const BelowAutogradGuard below_autograd;
  const Tensor rows =
      evaluated(x, at::kDouble).movedim(1, -1).reshape({per_sample ? x->sizes()[0] : 1, -1, x->sizes()[1]});
  const auto as_vector = [](const Tensor& t) {
    const Tensor values = t.contiguous();
    return std::vector(values.const_data_ptr<double>(), values.const_data_ptr<double>() + values.numel());
  };
  const Tensor mean = rows.mean(1, /*keepdim=*/true);
  return {as_vector(mean), as_vector(rows.sub_(mean).square_().mean(1))};
}

Statistics measure_statistics(NormKind kind, const Expression& x, int64_t group_size, double eps) {
  const bool per_sample = kind != NormKind::batch;
  const int64_t samples = x->sizes()[0], channels = x->sizes()[1];
  const int64_t sets = per_sample ? samples : 1;
  kernels::Moments moments = *moments_of(x, per_sample);
  if (!std::ranges::all_of(moments.variance, [](double v) { return std::isfinite(v); }))
    moments = wide_moments(x, per_sample);
  Statistics stats{.sets = sets,
                   .channels = channels,
                   .group_size = group_size,
                   .count = 1.0 * (x->grid.numel() / sets / channels) * group_size,
                   .eps = eps,
                   .from_input = true,
                   .mean = std::move(moments.mean),
                   .variance = std::move(moments.variance),
                   .zeroes_constants = kind != NormKind::group};
  // The moments may be those of each sample even where the batch's were asked for.
  if (std::ssize(stats.mean) > sets * channels) {
    for (int64_t c = 0; c < channels; c++) stats.merge(c, samples, channels);
    stats.mean.resize(channels);
    stats.variance.resize(channels);
  }
  if (group_size > 1) {
    stats.channel_mean = stats.mean;
    for (int64_t first = 0; first < sets * channels; first += group_size) stats.merge(first, group_size, 1);
  }
  return stats;
}

Statistics running_statistics(const Tensor& mean, const Tensor& variance, double eps) {
  const int64_t channels = mean.numel();
  const auto widen = [&](const Tensor& t) {
    const std::vector<float> values = channel_values(t, channels);
    return std::vector<double>(values.begin(), values.begin() + channels);
  };
  return {.sets = 1,
          .channels = channels,
          .group_size = 1,
          .count = 1,
          .eps = eps,
          .from_input = false,
          .mean = widen(mean),
          .variance = widen(variance)};
}

// (x - mean) * scale + shift, with coefficients that are laid out like Statistics.
Expression affine(Expression x, at::ScalarType dtype, const std::array<std::vector<float>, 3>& coefficients) {
  const Grid grid{x->grid.sizes};
  const auto& [mean, scale, shift] = coefficients;
  return step(grid, dtype, Op::normalize,
              {std::move(x), per_channel(mean, grid), per_channel(scale, grid), per_channel(shift, grid)});
}

// The input of a norm, as an expression that is short enough to take the norm's steps.
Expression norm_input(const Tensor& x) {
  Expression values = readable(expression_of(x));
  make_room(values);
  return values;
}

// Whether to write out a norm's input gradient at once. As an expression, the gradient keeps the norm's input alive. A
// step's memory peaks when the backward pass begins, so that would add to the peak, until the pass has freed the inputs
// of a few other norms. Each norm's backward pass calls this once.
bool is_near_memory_peak(size_t input_bytes) {
  constexpr size_t kFreedInputs = 3;
  thread_local int backward_pass = -1;
  thread_local size_t freed_bytes = 0;
  if (const int current = torch::autograd::get_current_graph_task_id(); current != backward_pass) {
    backward_pass = current;
    freed_bytes = 0;
  }
  const bool is_near = freed_bytes <= kFreedInputs * input_bytes;
  freed_bytes += input_bytes;
  return is_near;
}

// With g = grad * weight and n = the normalised x, the gradient of x is (g - mean(g) - n * mean(g * n)) / deviation,
// where the means are over a group. That is grad * scale + (x - centre) * slope + offset, with coefficients for each
// channel. The centre is the mean rounded to f32. With running statistics, only the first term remains.
struct NormGradients {
  // `sums` may be null if the statistics are not the input's and the parameters need no gradient.
  NormGradients(const Statistics& stats, const std::vector<float>& centre, const std::vector<float>& weight,
                const GradientSums* sums)
      : grad_weight(stats.channels),
        grad_bias(stats.channels),
        scale(centre.size()),
        slope(centre.size()),
        offset(centre.size()) {
    for (int64_t i = 0; i < stats.sets * stats.channels; i++)
      scale[i] = weight[i % stats.channels] * stats.inverse_deviation(i);
    if (!sums) return;
    for (int64_t first = 0; first < stats.sets * stats.channels; first += stats.group_size) {
      const double* const set_sums = &sums->values[first / stats.channels * kernels::kSums * stats.channels];
      const double inverse = stats.inverse_deviation(first);
      const double centre_error = centre[first] - stats.mean[first];
      const int64_t first_channel = first % stats.channels;
      double mean_g = 0, mean_gn = 0;
      for (int64_t c = first_channel; c < first_channel + stats.group_size; c++) {
        const double sum = set_sums[kernels::kSumOut * stats.channels + c];
        const double dot = (set_sums[kernels::kSumOutTimesCentred * stats.channels + c] + centre_error * sum) * inverse;
        grad_bias[c] += sum;
        grad_weight[c] += dot;
        mean_g += weight[c] * sum / stats.count;
        mean_gn += weight[c] * dot / stats.count;
      }
      std::fill_n(&slope[first], stats.group_size, -mean_gn * inverse * inverse);
      std::fill_n(&offset[first], stats.group_size, -(mean_g + centre_error * mean_gn * inverse) * inverse);
    }
  }

  // The sums of x's gradient follow from the same coefficients. They save the bias of the layer before a pass.
  std::shared_ptr<GradientSums> input_gradient_sums(const Statistics& stats, const std::vector<float>& centre,
                                                    const GradientSums& sums) const {
    std::vector<double> totals(sums.values.size());
    for (int64_t i = 0; i < stats.sets * stats.channels; i++) {
      const int64_t at = (i / stats.channels * kernels::kSums + kernels::kSumOut) * stats.channels + i % stats.channels;
      totals[at] = scale[i] * sums.values[at];
      const double mean_distance = (stats.group_size > 1 ? stats.channel_mean : stats.mean)[i] - centre[i];
      if (stats.from_input) totals[at] += (mean_distance * slope[i] + offset[i]) * stats.count / stats.group_size;
    }
    return std::make_shared<GradientSums>(std::move(totals));
  }

  std::vector<double> grad_weight, grad_bias;
  std::vector<float> scale, slope, offset;  // laid out like Statistics
};

// Inputs: x, weight, bias. Saved: x, the weight, and the running statistics if they were used. As in torch, it is
// their values at the time of the backward pass that count.
class NormBackward final : public KernelNode {
 public:
  NormBackward(NormKind kind, Statistics statistics, Strides strides, at::ArrayRef<Tensor> inputs)
      : KernelNode(name_of(kind), inputs),
        kind_(kind),
        measured_(std::move(statistics)),
        bias_dtype_(inputs[2].defined() ? inputs[2].scalar_type() : at::kFloat),
        strides_(std::move(strides)) {}

 private:
  variable_list gradients(Tensor grad_tensor, const variable_list& saved) override {
    Expression x = norm_input(saved[0]);
    Expression grad = as_image(expression_of(grad_tensor));
    grad_tensor.reset();  // so that its memory may be reused
    const Grid grid{x->grid.sizes};
    const auto dtype = x->dtype;
    // A checkpoint recomputes x, perhaps from other weights, and torch's statistics with it.
    std::optional<Statistics> renewed;
    if (!measured_.from_input) {
      renewed = running_statistics(saved[2], saved[3], measured_.eps);
    } else if (is_saved_by_hooks_) {
      renewed = measure_statistics(kind_, x, measured_.group_size, measured_.eps);
    }
    const Statistics& stats = renewed ? *renewed : measured_;
    const std::vector<float> centre(stats.mean.begin(), stats.mean.end());
    const std::vector<float> weight = channel_values(saved[1], stats.channels, /*missing=*/1);
    const auto sums = stats.from_input || wanted(1) || wanted(2) ? gradient_sums(grad, x, centre) : nullptr;
    const NormGradients coefficients(stats, centre, weight, sums.get());

    variable_list result(3);
    if (wanted(1)) result[1] = channel_tensor(coefficients.grad_weight, saved[1].scalar_type());
    if (wanted(2)) result[2] = channel_tensor(coefficients.grad_bias, bias_dtype_);
    if (!wanted(0)) return result;
    make_room({grad, x});
    Expression grad_x = stats.from_input
                            ? step(grid, dtype, Op::multiply_add,
                                   {grad, per_channel(coefficients.scale, grid),
                                    affine(x, at::kFloat, {centre, coefficients.slope, coefficients.offset})})
                            : step(grid, dtype, Op::multiply, {grad, per_channel(coefficients.scale, grid)});
    grad.reset();
    x.reset();
    if (sums) grad_x->facts.sums = coefficients.input_gradient_sums(stats, centre, *sums);
    const bool is_near_peak = is_near_memory_peak(saved[0].nbytes());
    if (is_near_peak && stats.from_input) materialized(grad_x);
    result[0] = lazy(std::move(grad_x), strides_);
    return result;
  }

  bool has_fused_derivatives() const override { return measured_.from_input && measured_.eps > 0; }

  variable_list dense_gradients(const Tensor& grad, const variable_list& saved) override {
    if (has_fused_derivatives() && grad.scalar_type() != at::kDouble && is_ordinary(grad) && is_ordinary(saved[0])) {
      // An instance norm has saved a copy of its weight, which has no history.
      const bool is_copy = kind_ == NormKind::instance && saved[1].defined();
      return pointwise_gradients(grad.to(at::kFloat), saved[0].to(at::kFloat),
                                 is_copy ? as_input(1, saved[1]) : saved[1]);
    }
    const Tensor bias = next_edge(2).is_valid() ? pooled({measured_.channels}, bias_dtype_).zero_() : Tensor();
    return differentiate(grad, {saved[0], saved[1], bias}, [&](const variable_list& inputs) {
      return dense_norm(kind_, measured_, {inputs[0], inputs[1], inputs[2], saved[2], saved[3]});
    });
  }

  // The same gradients from pointwise operators and sums, whose own derivatives are captured in turn.
  variable_list pointwise_gradients(const Tensor& grad, const Tensor& x, const Tensor& weight) const {
    const Statistics& stats = measured_;
    at::DimVector dims, shape(x.dim(), 1);
    for (int64_t d = 0; d < x.dim(); d++) {
      if (d > 1 || (d == 0 && kind_ == NormKind::batch)) dims.push_back(d);
    }
    shape[0] = -1;
    shape[1] = stats.channels;
    const auto group_mean = [&](const Tensor& sums) {
      if (stats.group_size == 1) return sums / stats.count;
      return (sums.view({-1, stats.group_size}).sum(1, /*keepdim=*/true) / stats.count)
          .expand({-1, stats.group_size})
          .reshape(shape);
    };
    const Tensor mean = group_mean(x.sum(dims, /*keepdim=*/true));
    const Tensor centred = x - mean;
    const Tensor inverse = (group_mean((centred * centred).sum(dims, /*keepdim=*/true)) + stats.eps).rsqrt();
    const Tensor sums = grad.sum(dims, /*keepdim=*/true);
    const Tensor dots = (grad * centred).sum(dims, /*keepdim=*/true);
    const Tensor shaped_weight = weight.defined() ? weight.to(at::kFloat).view(shape) : weight;
    // The weight may be changed through `.data` before a second derivative, so it has to enter where it does in torch:
    // last in a batch norm, and in a group norm first, before the sums are centred.
    const bool weight_is_last = shaped_weight.defined() && kind_ == NormKind::batch;
    const auto weighted = [&](const Tensor& t) {
      return shaped_weight.defined() && !weight_is_last ? t * shaped_weight : t;
    };
    variable_list result(3);
    if (wanted(0)) {
      const Tensor mean_g = group_mean(weighted(sums));
      // This is zero, but has the mean's derivative. It makes a group norm's sums depend on the mean as torch's do.
      const Tensor zero = kind_ == NormKind::group ? mean - mean.detach() : Tensor();
      const Tensor slope =
          zero.defined() ? group_mean(weighted(dots + sums * zero)) - mean_g * zero : group_mean(weighted(dots));
      Tensor& values = result[0];
      values = grad * weighted(inverse) - centred * (slope * inverse * inverse * inverse) - mean_g * inverse;
      if (weight_is_last) values = values * shaped_weight;
      if (kind_ != NormKind::group && values.strides() != at::IntArrayRef(strides_)) {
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
    const std::vector<float> weight = channel_values(saved[1], measured_.channels, 1);
    std::vector<double> scales;
    for (size_t i = 0; i < measured_.mean.size(); i++)
      scales.push_back(weight[i % measured_.channels] * measured_.inverse_deviation(i));
    result.magnitude *= root_mean_square(channel_tensor(scales, at::kFloat));
    return result;
  }

  const NormKind kind_;
  const bool is_saved_by_hooks_ = has_saved_tensor_hooks();
  const Statistics measured_;
  const at::ScalarType bias_dtype_;
  const Strides strides_;
};

// Arguments of a group norm: x, the groups, weight, bias, eps. Of the others: x, weight, bias, the running mean and
// variance, whether to measure, the momentum, eps.
template <NormKind Kind>
class Norm final : public Route {
 public:
  explicit Norm(const RouteCall& call) : Route(call, name_of(Kind), Saves::other_tensors) {}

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
    if (x_.dim() == 2 && Kind == NormKind::batch) return "torch's kernel is as fast on a matrix";
    // Each sample has its own coefficients, in double precision, whose cost has to be shared among some pixels.
    if (Kind != NormKind::batch && x_.numel() < 16 * x_.size(0) * x_.size(1)) return "a sample has few pixels";
    // An expression over a user's memory is written at once. So for a plain tensor inside a model, changing the order
    // of memory would gain nothing.
    const bool reorder_pays = x_.dim() != 3 && x_.size(1) >= 8 && (is_lazy(x_) || !in_model());
    if (may_choose() && !reorder_pays && !lies_channels_last(x_, /*sliced=*/true)) return "not channels-last";
    if (!measures_ && !running_mean_.defined()) return "there are no running statistics";
    if (kIsGroup && (arguments[1].toInt() <= 0 || x_.size(1) % arguments[1].toInt()))
      return "the groups do not divide the channels";
    return {};
  }

 private:
  static constexpr bool kIsGroup = Kind == NormKind::group;

  Tensor run() override {
    // Stock's instance and group norm save a contiguous copy of any other input, which may then be written.
    const Tensor input = Kind == NormKind::batch
                             ? x_
                             : x_.contiguous(kIsGroup ? x_.suggest_memory_format() : at::MemoryFormat::Contiguous);
    const Strides strides = strides_in(input.sizes(), stock_format(input));
    Expression x = norm_input(input);
    const double eps = arguments[kIsGroup ? 4 : 7].toDouble();
    Statistics stats = measures_ ? measure_statistics(Kind, x, kIsGroup ? x_.size(1) / arguments[1].toInt() : 1, eps)
                                 : running_statistics(running_mean_, running_variance_, eps);
    if (measures_ && running_mean_.defined()) update_running_statistics(stats, arguments[6].toDouble());
    const std::vector<float> weight = channel_values(weight_, stats.channels, /*missing=*/1);
    const std::vector<float> bias = channel_values(bias_, stats.channels);
    const std::vector<float> mean(stats.mean.begin(), stats.mean.end());
    std::vector<float> scale(mean.size()), shift(mean.size());
    for (int64_t set = 0; set < stats.sets; set++) {
      for (int64_t c = 0; c < stats.channels; c++) {
        const int64_t i = set * stats.channels + c;
        const double exact_scale = weight[c] * stats.inverse_deviation(i);
        scale[i] = exact_scale;
        shift[i] = bias[c] + (mean[i] - stats.mean[i]) * exact_scale;  // the second term makes up for rounding the mean
      }
    }
    Tensor result = lazy(affine(std::move(x), input.scalar_type(), {mean, scale, shift}), strides);
    if (!needs_history({input, weight_, bias_})) return result;
    const auto node =
        c10::make_intrusive<NormBackward>(Kind, std::move(stats), strides, at::ArrayRef<Tensor>{input, weight_, bias_});
    node->save(input);
    // torch's instance norm saves copies, which it has repeated for each sample.
    for (const Tensor& t : {weight_, measures_ ? Tensor() : running_mean_, measures_ ? Tensor() : running_variance_})
      node->save(Kind == NormKind::instance && t.defined() ? t.detach().clone() : t);
    node->attach(result);
    return result;
  }

  // A dimension of size 1 may have a stride that suggests another format than the one in which the elements lie. A
  // batch norm goes by the elements.
  static at::MemoryFormat stock_format(const Tensor& input) {
    using Format = at::MemoryFormat;
    if (Kind == NormKind::instance) return Format::Contiguous;
    for (const Format format : {Format::Contiguous, Format::ChannelsLast, Format::ChannelsLast3d}) {
      if (Kind == NormKind::batch && input.is_contiguous(format)) return format;
    }
    return input.suggest_memory_format();
  }

  Terms terms() const override { return {weight_.defined() ? root_mean_square(weight_) : 1}; }

  // As in torch, this does not count as a write that invalidates earlier graphs.
  void update_running_statistics(const Statistics& stats, double momentum) const {
    const auto blend = [&]<class T>(T* running, int64_t stride, const std::vector<double>& values, double factor) {
      for (int64_t c = 0; c < stats.channels; c++) {
        double sum = 0;
        for (int64_t set = 0; set < stats.sets; set++) sum += values[set * stats.channels + c];
        running[c * stride] = (1 - momentum) * running[c * stride] + momentum * factor * sum / stats.sets;
      }
    };
    const auto update = [&](const Tensor& t, const std::vector<double>& values, double factor) {
      check_allocated(t);
      if (t.scalar_type() == at::kFloat) {
        blend(t.mutable_data_ptr<float>(), t.stride(0), values, factor);
      } else {
        blend(t.mutable_data_ptr<at::BFloat16>(), t.stride(0), values, factor);
      }
    };
    update(running_mean_, stats.mean, 1);
    update(running_variance_, stats.variance, stats.count / (stats.count - 1));  // the running variance is unbiased
  }

  const Tensor x_ = arguments[0].toTensor();
  const Tensor weight_ = optional_tensor(arguments[kIsGroup ? 2 : 1]);
  const Tensor bias_ = optional_tensor(arguments[kIsGroup ? 3 : 2]);
  const Tensor running_mean_ = kIsGroup ? Tensor() : optional_tensor(arguments[3]);
  const Tensor running_variance_ = kIsGroup ? Tensor() : optional_tensor(arguments[4]);
  const bool measures_ = kIsGroup || arguments[5].toBool();
};

const RegisterRoute<Norm<NormKind::batch>> batch_norm_route("batch_norm");
const RegisterRoute<Norm<NormKind::instance>> instance_norm_route("instance_norm");
const RegisterRoute<Norm<NormKind::group>> group_norm_route("group_norm");

}  // namespace
}  // namespace mkldnn_ext
